"""Audio files, read as a stream of mono samples at the model's rate."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler, converter, import_av
from duplex.streaming.rifx import read_rifx
from duplex.system.share import pause_thread

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm")
# FFmpeg also knows playlists, which name other files and hosts. A caller's upload must reach neither.
SAFE_OPEN = {"format_whitelist": "wav,w64,aiff,caf,flac,mp3,ogg,mov,matroska,aac", "protocol_whitelist": "none"}
RATES = range(1000, 768_001)  # a resampler's filter grows with the rate
SILENT_CHANNEL = 1e-4  # of the loudest channel's energy


class AudioFile:
    """`source` is a path or a file's contents. The format is told from the contents, not from the name.

    Its channels are mixed, unless `channel` picks one of a stereo file's two.
    """

    def __init__(self, source: Path | bytes, name: str | None = None, channel: int | None = None) -> None:
        self._source, self._name, self._channel = source, name or str(source), channel
        self.seconds: float | None = None  # as the header has it, once reading has begun

    def chunks(self, max_seconds: float = float("inf")) -> Iterator[Pcm]:
        mix, resampler, any_samples = None, None, False
        for rate, block in self._blocks(max_seconds):
            if mix is None or resampler is None:
                mix, resampler = self._mix(len(block), max_seconds), Resampler(rate, SAMPLE_RATE)
            any_samples |= block.size > 0
            yield resampler.push(mix @ block)
        if resampler is None or not any_samples:
            raise DuplexError("invalid_audio", f"There is no audio in {self._name}.")
        yield resampler.flush()

    def read(self, max_seconds: float = float("inf")) -> Pcm:
        return np.concatenate(list(self.chunks(max_seconds)))

    def _mix(self, channels: int, max_seconds: float) -> Pcm:
        """The mean of the channels that have sound, so that a dead one does not halve the level."""
        if self._channel is not None:
            if channels != 2:
                raise DuplexError("invalid_audio", f"{self._name} is not stereo, so it cannot hold both speakers.")
            return np.eye(2, dtype=np.float32)[self._channel, :]
        energy = np.ones(1)
        if channels > 1:
            energy = sum((np.square(block).sum(1) for _, block in self._blocks(max_seconds)), np.zeros(channels))
        live = energy >= energy.max() * SILENT_CHANNEL
        return np.asarray(live / live.sum(), np.float32)

    def _blocks(self, max_seconds: float) -> Iterator[tuple[int, Pcm]]:
        """The file's rate, and its samples as [channels, samples]."""
        av, seconds = import_av(), 0.0
        try:
            with self._open() as file:
                raw_format, options, left = read_rifx(file) or (None, {}, math.inf)
                with av.open(file, "r", raw_format, SAFE_OPEN | options, metadata_errors="ignore") as container:
                    if not container.streams.audio:
                        return
                    self.seconds = container.duration and container.duration / av.time_base
                    for rate, block in self._decoded(container):
                        block = block[:, : int(min(left, block.shape[1]))]
                        seconds, left = seconds + block.shape[1] / rate, left - block.shape[1]
                        if seconds > max_seconds:
                            message = f"Only {max_seconds:g} s fit, and {self._name} is longer."
                            raise DuplexError("invalid_audio", message)
                        yield rate, block
        except (av.FFmpegError, ValueError):
            problem = (
                f"is damaged after {seconds:.1f} s" if seconds else "is not WAV, FLAC, MP3, Ogg, M4A or WebM audio"
            )
            raise DuplexError("invalid_audio", f"Cannot decode {self._name}: it {problem}.") from None
        except OSError as error:
            raise DuplexError("invalid_audio", f"Cannot read {self._name}: {error.strerror}.") from None

    def _decoded(self, container: Any) -> Iterator[tuple[int, Pcm]]:
        to_float = converter("flt")
        for packet in container.demux(audio=0):
            pause_thread()  # a caller's clip can be made of a million tiny packets
            for frame in packet.decode():
                if frame.sample_rate not in RATES:
                    problem = f"it claims {frame.sample_rate} Hz, and rates go from {RATES[0]} to {RATES[-1]}"
                    raise DuplexError("invalid_audio", f"Cannot decode {self._name}: {problem}.")
                for floats in to_float.resample(frame):
                    block = floats.to_ndarray().reshape(floats.samples, -1).T
                    yield floats.sample_rate, np.nan_to_num(block, posinf=0, neginf=0)

    def _open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source.open("rb")
