"""A WAV file that is still arriving. The standard library's reader needs true sizes, which a stream cannot know."""

import struct

import numpy as np

from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler

INTEGER, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
SAMPLE_TYPES = {(INTEGER, 16): "<i2", (INTEGER, 32): "<i4", (FLOAT, 32): "<f4"}
MAX_HEADER_BYTES = 2**16
UNKNOWN_SIZE = 2**32


class WavDecoder:
    """Bytes in any chunking, into mono samples at our rate. Raises ValueError, in words that follow "sent"."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._bytes = b""
        self._begun = False
        self._format: tuple[np.dtype[np.generic], int, int] | None = None  # a sample's type, the channels, the rate
        self._resampler = Resampler(SAMPLE_RATE, SAMPLE_RATE)
        self._data_left = 0

    def push(self, data: bytes) -> Pcm:
        self._bytes += data
        parts = [np.zeros(0, np.float32)]
        while True:
            left = len(self._bytes)
            parts.append(self._read_samples()) if self._data_left else self._read_header()
            if len(self._bytes) == left:
                return np.concatenate(parts)

    def flush(self) -> Pcm:
        return self._resampler.flush()

    def _read_header(self) -> None:
        if len(self._bytes) < 12:
            return
        name, size = struct.unpack_from("<4sI", self._bytes)
        if name == b"RIFF":  # not only at the start: some servers send a file for each sentence
            self._begun, used = True, 12
        elif not self._begun:
            raise ValueError("something other than the WAV audio that was asked for")
        elif name == b"data" and self._format:
            self._data_left, used = size or UNKNOWN_SIZE, 8
        elif size > MAX_HEADER_BYTES or not name.replace(b" ", b"").isalnum():
            raise ValueError("a WAV file whose sizes are wrong")
        elif len(self._bytes) < (used := 8 + size + size % 2):
            return
        elif name == b"fmt ":
            self._read_format(self._bytes[8:used].ljust(26, b"\0"))
        self._bytes = self._bytes[used:]

    def _read_format(self, chunk: bytes) -> None:
        kind, channels, rate, bits, extended_kind = struct.unpack_from("<HHI6xH8xH", chunk)
        sample = SAMPLE_TYPES.get((extended_kind if kind == EXTENSIBLE else kind, bits))
        if not sample or not 1 <= channels <= 2 or not 8000 <= rate <= 192_000:
            raise ValueError(f"WAV audio that is not supported (format {kind}, {bits} bits, {channels} x {rate} Hz)")
        if not self._format or self._format[2] != rate:
            self._resampler = Resampler(rate, SAMPLE_RATE)
        self._format = np.dtype(sample), channels, rate

    def _read_samples(self) -> Pcm:
        assert self._format
        sample, channels, rate = self._format
        width = sample.itemsize * channels
        if self._data_left < width:  # a size that stands for "unknown" need not be whole samples, but a true one is
            raise ValueError("a WAV file whose sizes are wrong")
        count = min(len(self._bytes), self._data_left) // width
        pcm = np.frombuffer(self._bytes, sample, count * channels).astype(np.float32)
        self._bytes, self._data_left = self._bytes[count * width :], self._data_left - count * width
        self.seconds += count / rate
        pcm = np.nan_to_num(pcm).clip(-1, 1) if sample.kind == "f" else pcm / np.float32(2 ** (8 * sample.itemsize - 1))
        return self._resampler.push(pcm.reshape(-1, channels).mean(1))
