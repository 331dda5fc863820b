"""The unit of everything: one 80 ms frame of mono audio."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 1920
FRAME_MS = 80
FRAME_S = FRAME_MS / 1000
AUDIBLE = 0.004  # a frame's level: about -48 dBFS

Pcm = NDArray[np.float32]
Tokens = NDArray[np.int64]

SILENT_FRAME: Pcm = np.zeros(FRAME_SAMPLES, np.float32)
SILENT_FRAME.flags.writeable = False


def frames_in(ms: int) -> int:
    """How many frames it takes to cover `ms`."""
    return -(-ms // FRAME_MS)


def level(pcm: Pcm) -> float:
    """Root mean square."""
    return math.sqrt(float(pcm.dot(pcm)) / max(len(pcm), 1))


class Said(NamedTuple):
    """Some of the agent's text in a recording."""

    frame: int
    text: str | int  # a word, a piece of one, or a token
    is_word: bool = False
