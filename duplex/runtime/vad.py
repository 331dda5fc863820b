"""Speech detection, batched over calls."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import FRAME_MS, Pcm


class SpeechDetector(Protocol):
    hears_voices: bool  # it can tell speech from other sounds

    def open(self) -> Any:
        """The state for one stream."""

    def detect(self, streams: Sequence[Any], frames: Sequence[Pcm]) -> list[int]:
        """The milliseconds of speech in each stream's next frame."""


class EnergyDetector:
    """Takes anything above -40 dBFS for speech. For quiet lines, and for machines without Silero."""

    hears_voices = False
    BLOCKS = 4
    THRESHOLD = 0.01

    def open(self) -> None:
        return None

    def detect(self, streams: Sequence[Any], frames: Sequence[Pcm]) -> list[int]:
        power = np.square(np.stack(frames).reshape(len(frames), self.BLOCKS, -1)).mean(-1)
        return list(map(int, (power > self.THRESHOLD**2).sum(-1) * (FRAME_MS // self.BLOCKS)))


class OneAtATime:
    """For `batch_invariant`: in a batch, other calls could change the rounding of a score near the threshold."""

    def __init__(self, detector: SpeechDetector) -> None:
        self._detector, self.hears_voices = detector, detector.hears_voices

    def open(self) -> Any:
        return self._detector.open()

    def detect(self, streams: Sequence[Any], frames: Sequence[Pcm]) -> list[int]:
        return [self._detector.detect([stream], [frame])[0] for stream, frame in zip(streams, frames, strict=True)]


def load_detector(name: str | None) -> SpeechDetector:
    if name == "energy":
        return EnergyDetector()
    try:
        from duplex.runtime.silero import SileroDetector

        return SileroDetector()
    except (ImportError, FileNotFoundError) as error:
        if name == "silero":
            raise DuplexError("missing_dependency", f"Silero needs silero-vad and ONNX ({error}).") from None
        logging.getLogger("duplex").warning("Silero is missing (%s), so speech is detected by loudness alone.", error)
        return EnergyDetector()
