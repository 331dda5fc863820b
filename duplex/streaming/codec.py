"""Headerless audio as other people's protocols carry it: 16-bit PCM or G.711, at their own rates."""

from typing import Literal

import numpy as np

from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming import g711
from duplex.streaming.pcm import from_int16, to_int16
from duplex.streaming.resample import SteadyResampler

Encoding = Literal["s16"] | g711.Law


class Codec:
    """Between the wire's bytes and the model's samples. Each direction is one stream, which may be split anywhere."""

    def __init__(self, encoding: Encoding, rate: int | None = None) -> None:
        self.rate = rate or (SAMPLE_RATE if encoding == "s16" else g711.RATE)
        self._encoding = encoding
        self._up, self._down = SteadyResampler(self.rate, SAMPLE_RATE), SteadyResampler(SAMPLE_RATE, self.rate)
        self._odd_byte = b""

    def decode(self, data: bytes) -> Pcm:
        if self._encoding != "s16":
            return self._up.push(g711.decode(data, self._encoding))
        data = self._odd_byte + data
        self._odd_byte = data[len(data) - len(data) % 2 :]
        return self._up.push(from_int16(np.frombuffer(data, "<i2", len(data) // 2)))

    def encode(self, pcm: Pcm) -> bytes:
        pcm = self._down.push(pcm)
        return to_int16(pcm) if self._encoding == "s16" else g711.encode(pcm, self._encoding)
