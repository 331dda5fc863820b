"""What every transcriber offers: one stretch of speech in, its words and their language out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duplex.backends.base import Backend
from duplex.events import WarningEvent
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler

RATE = 16_000  # every transcriber's
SHORT_S = 0.7  # of speech: a word or two, which is too little to tell a language by
MAX_PROMPT_BYTES = 400  # Whisper takes 223 tokens, and rare names have two or three bytes to a token


class Transcription(NamedTuple):
    text: str
    language: str | None  # a code such as "de". None when there are no words


@dataclass(frozen=True)
class Hints:
    """What a call knows about the speech before it is transcribed."""

    language: str | None = None  # None: the transcriber finds it
    likely_language: str = "en"  # it stands unless the speech is clearly in another: "nine" alone could be German
    vocabulary: tuple[str, ...] = ()

    def language_for(self, pcm: Pcm) -> str | None:
        """For a transcriber that, left to itself, takes one short word for any language at all."""
        return self.language or (self.likely_language if speech_seconds(pcm) < SHORT_S else None)


class Transcriber(Backend, ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        """`pcm` is at most 30 s. Silence and noise give no words."""

    @abstractmethod
    def check(self, language: str | None, vocabulary: tuple[str, ...]) -> list[WarningEvent]:
        """Raises for a call's options that would give wrong words, and warns of those that it follows in part."""


def downsample(pcm: Pcm) -> Pcm:
    resampler = Resampler(SAMPLE_RATE, RATE)
    return np.concatenate([resampler.push(pcm), resampler.flush()])


def speech_seconds(pcm: Pcm) -> float:
    """How long it is within 20 dB of its loudest. A turn comes with silence at both ends."""
    step = SAMPLE_RATE // 50
    energy = np.square(pcm[: len(pcm) // step * step]).reshape(-1, step).sum(1)
    return int(np.count_nonzero(energy > energy.max(initial=0) / 100)) * step / SAMPLE_RATE


def prompt_for(vocabulary: tuple[str, ...]) -> str:
    """Whisper and the servers take a vocabulary as text that was said just before."""
    terms = _terms_that_fit(vocabulary)
    return f"{', '.join(terms)}." if terms else ""


def check_prompt(vocabulary: tuple[str, ...]) -> list[WarningEvent]:
    used = len(_terms_that_fit(vocabulary))
    message = f"Only the first {used} terms are used: this transcriber takes {MAX_PROMPT_BYTES} bytes of vocabulary."
    return [WarningEvent(code="vocabulary_too_long", message=message)] if used < len(vocabulary) else []


def _terms_that_fit(vocabulary: tuple[str, ...]) -> tuple[str, ...]:
    ends = np.cumsum([len(f"{term}, ".encode()) for term in vocabulary])
    return vocabulary[: np.count_nonzero(ends <= MAX_PROMPT_BYTES)]
