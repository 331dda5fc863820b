"""G.711, the telephone's codec: one byte a sample at 8 kHz. It has no state, so audio may be split anywhere."""

import functools
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from duplex.frames import Pcm

RATE = 8000

Law = Literal["pcmu", "pcma"]  # µ-law and A-law, as RTP names them


def decode(data: bytes, law: Law) -> Pcm:
    return _levels(law)[np.frombuffer(data, np.uint8)]


def encode(pcm: Pcm, law: Law) -> bytes:
    """Each sample becomes the code of the nearest level."""
    codes, midpoints = _ladder(law)
    return codes[np.searchsorted(midpoints, pcm, side="right")].tobytes()


@functools.cache
def _levels(law: Law) -> Pcm:
    """What each code stands for. A code is a sign, three bits of exponent and four of mantissa, some inverted."""
    bits = np.arange(256) ^ (0xFF if law == "pcmu" else 0xD5)
    exponent, mantissa = bits >> 4 & 7, bits & 15
    if law == "pcmu":
        size = ((2 * mantissa + 33 << exponent) - 33) * 4
    else:
        size = np.where(exponent, (2 * mantissa + 33 << exponent) * 4, (2 * mantissa + 1) * 8)
    return np.asarray(np.where(bits & 0x80, -size, size) / 32768, np.float32)


@functools.cache
def _ladder(law: Law) -> tuple[NDArray[np.uint8], Pcm]:
    """The codes from the lowest level to the highest, and the boundaries between them."""
    codes = np.argsort(_levels(law), kind="stable").astype(np.uint8)
    levels = _levels(law)[codes]
    return codes, (levels[:-1] + levels[1:]) / np.float32(2)
