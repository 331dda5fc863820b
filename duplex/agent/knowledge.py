"""A folder of text or Markdown, searched by meaning."""

import logging
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duplex.agent.passages import split
from duplex.backends.embedder import Embedder, Vectors
from duplex.errors import DuplexError
from duplex.system.textfile import read_text

SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".text")
MAX_MIB, MAX_ENTRIES, MAX_PASSAGES = 4, 5000, 20_000  # in one folder
MAX_FOLDERS = 16
MAX_FOUND = 3
MAX_QUESTION = 500  # characters, from its end
MIN_SIMILARITY = 0.35

Listing = dict[str, tuple[int, ...]]  # for each file, its size, and whatever else an edit changes

log = logging.getLogger("duplex")


class Passage(NamedTuple):
    source: str  # the file's path within the folder
    text: str  # its first line is the heading


class Knowledge:
    """One folder as it was when it was opened. It never changes, so any thread may search it."""

    def __init__(self, passages: list[Passage], embedder: Embedder, earlier: "Knowledge | None" = None) -> None:
        """Whatever `earlier` has embedded is not embedded again."""
        known = dict(zip(earlier._passages, earlier._vectors, strict=True)) if earlier else {}
        self._passages, self._embedder = passages, embedder
        self._vectors: Vectors = np.stack([known[p] if p in known else embedder.embed(p.text) for p in passages])

    def search(self, question: str) -> list[Passage]:
        """The best passages first, and none if none is relevant. It blocks for a few milliseconds."""
        scores = np.einsum("pc,c->p", self._vectors, self._embedder.embed(question[-MAX_QUESTION:]))  # `@` has threads
        return [self._passages[at] for at in np.argsort(-scores)[:MAX_FOUND] if scores[at] >= MIN_SIMILARITY]


class Libraries:
    """An engine's indexed folders."""

    def __init__(self) -> None:
        self._indexed: dict[Path, tuple[Listing, Knowledge]] = {}  # the least recently opened first
        self._embedder: Embedder | None = None
        self._lock = threading.Lock()  # for `_indexed`
        self._indexing = threading.Lock()  # one folder at a time, which leaves the other cores to calls

    def open(self, folder: str) -> Knowledge:
        """Blocks while it indexes whatever has changed since the folder was last opened."""
        root = Path(os.path.realpath(os.path.expanduser(folder)))
        listing = _list(root)
        indexed, knowledge = self._recall(root)
        if knowledge and indexed == listing:
            return knowledge
        with self._indexing:
            indexed, knowledge = self._recall(root)  # another call may have done it meanwhile
            if knowledge and indexed == listing:
                return knowledge
            passages = _read(root, listing)
            self._embedder = self._embedder or Embedder()
            knowledge = Knowledge(passages, self._embedder, knowledge)
            with self._lock:
                self._indexed[root] = listing, knowledge
                if len(self._indexed) > MAX_FOLDERS:
                    del self._indexed[next(iter(self._indexed))]
            return knowledge

    def _recall(self, root: Path) -> tuple[Listing, Knowledge | None]:
        with self._lock:
            if root not in self._indexed:
                return {}, None
            self._indexed[root] = self._indexed.pop(root)
            return self._indexed[root]


def _list(root: Path) -> Listing:
    try:
        return {
            path.relative_to(root).as_posix(): (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            for path, status in _walk(root)
        }
    except OSError as error:
        raise DuplexError("invalid_file", f"Cannot read {error.filename} for knowledge: {error.strerror}.") from None


def _walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Links are followed, as a Kubernetes volume is made of them, but no folder is entered twice."""
    folders, entered, entries = [root], {root}, 0
    for folder in folders:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        if (entries := entries + len(paths)) > MAX_ENTRIES:
            raise DuplexError("invalid_file", f"{root} has over {MAX_ENTRIES} files, which is too many for knowledge.")
        for path in paths:
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                yield path, status
            elif stat.S_ISDIR(status.st_mode) and path.resolve() not in entered:
                entered.add(path.resolve())
                folders.append(path)


def _read(root: Path, listing: Listing) -> list[Passage]:
    sizes = {name: size for name, (size, *_) in listing.items() if size and name.lower().endswith(SUFFIXES)}
    if others := [name for name in listing if name not in sizes]:
        log.warning("Knowledge leaves out %d empty or non-text files in %s: %s", len(others), root, others[:10])
    if sum(sizes.values()) > MAX_MIB << 20:
        raise DuplexError("invalid_file", f"{root} has over {MAX_MIB} MiB of text, which is too much for knowledge.")
    passages: dict[str, Passage] = {}  # by text, so that copies do not crowd out the rest
    for name in sizes:
        for heading, body in split(read_text(root / name, MAX_MIB), Path(name).stem):
            passages.setdefault(text := f"{heading}\n{body}", Passage(name, text))
            if len(passages) > MAX_PASSAGES:
                raise DuplexError("invalid_file", f"{root} makes over {MAX_PASSAGES} passages, which is too many.")
    if not passages:
        raise DuplexError("invalid_file", f"{root} has no text in a .md or .txt file, so it holds no knowledge.")
    return list(passages.values())
