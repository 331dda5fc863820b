"""A folder of text or Markdown, searched by meaning. benchmarks/knowledge.py compares this with other ways."""

import itertools
import logging
import os
import threading
from pathlib import Path

import numpy as np

from duplex.agent.documents import Listing, left_out, list_folder, read_folder
from duplex.agent.passages import NESTING, Passage
from duplex.backends.embedder import Embedder, Vectors, unit
from duplex.errors import DuplexError

__all__ = ["Knowledge", "Libraries", "Passage"]

MAX_FOUND = 3
MAX_QUESTION = 500  # characters, from the end of a turn
MAX_KEPT = 150_000  # vectors and file names in all of an engine's folders: about 230 MB
# These are cosines. Something among many sentences is like any turn, so a sentence must match better than a passage.
MIN_SCORE, SENTENCE_PENALTY = 0.35, 0.15
REPEAT_PENALTY = 0.1  # for each better passage under the same heading, so that one long answer does not take all places
MIN_SENTENCE_WORDS = 4  # "Yes, we do." would match a caller's "yes"

log = logging.getLogger("duplex")


class Knowledge:
    """One folder as it was when it was opened. It never changes, so any thread may search it."""

    def __init__(self, passages: list[Passage], embedder: Embedder, earlier: "Knowledge | None" = None) -> None:
        """Whatever `earlier` has embedded is not embedded again."""
        self.passages, self._embedder = passages, embedder
        known = (
            dict(zip(earlier.passages, np.split(earlier.vectors, earlier._starts[1:]), strict=True)) if earlier else {}
        )
        rows = [known[passage] if passage in known else self._embed(passage) for passage in passages]
        self.vectors: Vectors = np.concatenate(rows)
        self._starts: list[int] = [0, *itertools.accumulate(map(len, rows[:-1]))]
        self._penalties = np.full(len(self.vectors), SENTENCE_PENALTY, np.float32)
        self._penalties[self._starts] = 0
        self._sections = np.array([hash((passage.source, passage.heading)) for passage in passages])

    def search(self, question: str) -> list[Passage]:
        """The best passages first, and none if none is relevant. It blocks for a few milliseconds."""
        if not any(map(str.isalnum, question := question[-MAX_QUESTION:])):
            return []
        cosines = np.einsum("vc,c->v", self.vectors, self._embedder.embed(question))  # `@` would take every core
        scores = np.maximum.reduceat(cosines - self._penalties, self._starts)
        scores[scores < MIN_SCORE] = -np.inf
        found: list[Passage] = []
        while len(found) < MAX_FOUND and scores[best := scores.argmax()] > -np.inf:
            found.append(self.passages[best])
            scores[self._sections == self._sections[best]] -= REPEAT_PENALTY
            scores[best] = -np.inf
        return found

    def _embed(self, passage: Passage) -> Vectors:
        """The whole, half of which is its own heading, and then each sentence, for one fact among unrelated ones."""
        embed = self._embedder.embed
        whole = unit(embed(passage.text) + embed(passage.heading.rpartition(NESTING)[2]))
        return np.stack(
            [whole, *(embed(each) for each in passage.sentences if len(each.split()) >= MIN_SENTENCE_WORDS)]
        )


class Libraries:
    """An engine's indexed folders."""

    def __init__(self) -> None:
        self._indexed: dict[Path, tuple[Listing, Knowledge]] = {}  # the least recently opened first
        self._embedder: Embedder | None = None
        self._lock = threading.Lock()  # for `_indexed`
        self._indexing = threading.Lock()  # one folder at a time, which leaves the other cores to calls

    def open(self, folder: str) -> Knowledge:
        """Blocks while it indexes whatever has changed since the folder was last opened."""
        if not folder or "\0" in folder:  # an empty name would mean the whole working directory
            raise DuplexError("invalid_file", f"Knowledge needs the name of a folder, not {folder!r}.")
        root = Path(os.path.realpath(os.path.expanduser(folder)))
        listing = list_folder(root)
        indexed, knowledge = self._recall(root)
        if knowledge and indexed == listing:
            return knowledge
        with self._indexing:
            indexed, knowledge = self._recall(root)  # another call may have done it meanwhile
            if knowledge and indexed == listing:
                return knowledge
            passages = read_folder(root, listing)
            self._embedder = self._embedder or Embedder()
            knowledge = Knowledge(passages, self._embedder, knowledge)
            if others := [name for name in left_out(listing) if name not in indexed]:
                log.warning("Knowledge leaves out %d empty or non-text files in %s: %s", len(others), root, others[:10])
            self._keep(root, listing, knowledge)
            return knowledge

    def _keep(self, root: Path, listing: Listing, knowledge: Knowledge) -> None:
        with self._lock:
            self._indexed[root] = listing, knowledge
            sizes = {each: len(files) + len(known.vectors) for each, (files, known) in self._indexed.items()}
            for oldest in [each for each in sizes if each != root]:
                if sum(sizes.values()) > MAX_KEPT:
                    del self._indexed[oldest], sizes[oldest]

    def _recall(self, root: Path) -> tuple[Listing, Knowledge | None]:
        with self._lock:
            if root not in self._indexed:
                return {}, None
            self._indexed[root] = self._indexed.pop(root)
            return self._indexed[root]
