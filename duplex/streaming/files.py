"""Audio files, read as a stream of mono samples at the model's rate."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler, converter, import_av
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
        self._source, self._channel = source, channel
        self._name = name or ("the audio" if isinstance(source, bytes) else str(source))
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
                is_big_endian = file.read(4) == b"RIFX"  # as `sox -B` writes. FFmpeg would read its samples as noise
                file.seek(0)
                for rate, block in self._through_libsndfile(file) if is_big_endian else self._through_ffmpeg(file):
                    if rate not in RATES:
                        problem = f"it claims {rate} Hz, and rates go from {RATES[0]} to {RATES[-1]}"
                        raise DuplexError("invalid_audio", f"Cannot decode {self._name}: {problem}.")
                    if (seconds := seconds + block.shape[1] / rate) > max_seconds:
                        raise DuplexError("invalid_audio", f"Only {max_seconds:g} s fit, and {self._name} is longer.")
                    yield rate, np.nan_to_num(block, posinf=0, neginf=0)
        except (av.FFmpegError, ValueError):
            problem = (
                f"is damaged after {seconds:.1f} s" if seconds else "is not WAV, FLAC, MP3, Ogg, M4A or WebM audio"
            )
            raise DuplexError("invalid_audio", f"Cannot decode {self._name}: it {problem}.") from None
        except OSError as error:
            raise DuplexError("invalid_audio", f"Cannot read {self._name}: {error.strerror}.") from None

    def _through_ffmpeg(self, file: BinaryIO) -> Iterator[tuple[int, Pcm]]:
        av, to_float = import_av(), converter("flt")
        with av.open(file, "r", options=SAFE_OPEN, metadata_errors="ignore") as container:
            self.seconds = container.duration and container.duration / av.time_base
            for packet in container.demux(audio=0) if container.streams.audio else ():
                pause_thread()  # a caller's clip can be made of a million tiny packets
                for frame in packet.decode():
                    for floats in to_float.resample(frame):
                        yield floats.sample_rate, floats.to_ndarray().reshape(floats.samples, -1).T

    def _through_libsndfile(self, file: BinaryIO) -> Iterator[tuple[int, Pcm]]:
        import soundfile

        data = bytearray(file.read())
        if data[20:22] == b"\xff\xfe":  # "extensible", in a form that only sox reads. It has the plain format's tag too
            data[20:22] = data[44:46]
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                self.seconds = sound.frames / sound.samplerate
                for block in sound.blocks(2**16 // sound.channels, dtype="float32", always_2d=True):
                    yield sound.samplerate, block.T
        except soundfile.SoundFileError as error:
            raise ValueError(error) from None

    def _open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source.open("rb")
