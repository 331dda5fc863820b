"""One clause to be synthesised, and its audio as that arrives."""

import contextlib
import itertools
import math
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm

Voice = Path | str  # a Piper voice's file, or a server's name for one

QUIET = 0.004
MARGIN = SAMPLE_RATE // 30  # kept around the sound, for soft consonants
URGENT_S = 1.0  # of audio in hand, which is about what starting another reply takes on a busy CPU
LETTERS_PER_S = 15  # spaces included; a guess at a voice's pace until its clause is whole


@dataclass(frozen=True)
class Clause:
    """Everything that decides how it sounds."""

    text: str
    voice: Voice
    speed: float = 1.0
    seed: int | None = None
    greedy: bool = False


@dataclass(frozen=True)
class Need:
    """What a job's claim on the synthesiser depends on."""

    in_s: float = 0.0  # its listener has this much left to hear
    live: bool = True
    continues: bool = False  # a reply that has begun to sound
    held_s: float = 0.0  # its call has thrown away too much speech, and must wait this long


class SynthesisJob(Future[None]):
    """A synthesiser's thread calls `add`, then `finish`. The worker takes `chunks`, and may `cancel` at any time.

    Voices leave uneven silence around a clause. That is cut off here, and the stream puts in its own pauses.
    """

    def __init__(self, clause: Clause) -> None:
        super().__init__()
        self.clause = clause
        self.chunks: deque[Pcm] = deque()
        self.length = 0  # of all the chunks so far
        self.starts: list[float] | None = None  # of the words, in the samples given to `add`, if the voice tells
        self.need: Need | None = None  # None while it is only anticipated
        self.begun = False  # the synthesiser has spent time on it
        self._asked_at = math.inf
        self._letters = [0, *itertools.accumulate(len(word) + 1 for word in clause.text.split())]
        self._skipped = 0
        self._quiet: list[Pcm] = []  # since the last sound; it is kept only if more follows

    def ask(self, need: Need) -> None:
        self._asked_at, self.need = time.monotonic(), need

    @property
    def held_until(self) -> float:
        return self._asked_at + self.need.held_s if self.need else -math.inf

    def rank(self, now: float) -> tuple[int, float]:
        """The lowest is worked on first. Among equals, it is the one whose listener will run dry soonest.

        A reply that is about to break off comes before one that has not begun, so overload delays only starts.
        """
        if not self.need:
            return 3, 0
        runs_dry_at = self._asked_at + self.need.in_s + self.length / SAMPLE_RATE
        is_urgent = (self.need.continues or self.length) and runs_dry_at - now < URGENT_S
        return 2 if not self.need.live else 0 if is_urgent else 1, runs_dry_at

    @property
    def is_whole(self) -> bool:
        return self.done() and not self.cancelled() and not self.exception()

    @property
    def expected_length(self) -> float:
        guess = self._letters[-1] / (LETTERS_PER_S * self.clause.speed) * SAMPLE_RATE
        return self.length if self.is_whole else max(self.length, guess)

    def start_of(self, word: int) -> float:
        """The sample at which a word begins. If the voice gives no times, its share of the letters decides."""
        if self.starts and word < len(self.starts):
            start = max(0, self.starts[word] - self._skipped)
            return min(start, self.length) if self.is_whole else start
        if self.starts and not self.done():  # it is in a later phrase
            return math.inf
        return self.expected_length * self._letters[word] / max(1, self._letters[-1])

    def add(self, pcm: Pcm) -> None:
        loud = np.flatnonzero(np.abs(pcm) > QUIET)
        if not len(loud):
            return self._quiet.append(pcm)
        sound, self._quiet = np.concatenate([*self._quiet, pcm[: loud[-1] + 1]]), [pcm[loud[-1] + 1 :]]
        if not self.length:
            self._skipped = max(0, len(sound) - int(loud[-1] + 1 - loud[0]) - MARGIN)
            sound = sound[self._skipped :]
        self._keep(sound)

    def finish(self, error: Exception | None = None) -> None:
        if self.length:
            self._keep(np.concatenate(self._quiet)[:MARGIN])
        elif not error and any(map(str.isalnum, self.clause.text)):
            error = DuplexError("speech_failed", f"The voice made no sound for {self.clause.text[:200]!r}.")
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            self.set_exception(error) if error else self.set_result(None)

    def _keep(self, pcm: Pcm) -> None:
        self.length += len(pcm)
        self.chunks.append(pcm)
