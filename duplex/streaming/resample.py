"""A streaming resampler. FFmpeg's holds back at most 2 ms, where soxr holds back 20 to 75."""

from typing import Any

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import Pcm


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise DuplexError("missing_dependency", "Audio files, Opus and resampling need PyAV: pip install av.") from None
    return av


def converter(*target: Any) -> Any:
    """Left to itself, each would start a thread for every core, and keep them until the garbage collector came."""
    return import_av().AudioResampler(*target, threads=1)


class Resampler:
    """Gives the same samples however its input is chunked."""

    def __init__(self, source_rate: int, target_rate: int) -> None:
        self._rates = source_rate, target_rate
        self._av = import_av() if source_rate != target_rate else None
        self._resampler: Any = None

    def push(self, pcm: Pcm) -> Pcm:
        if self._av is None or not len(pcm):
            return pcm
        self._resampler = self._resampler or converter("flt", "mono", self._rates[1])
        frame = self._av.AudioFrame.from_ndarray(np.ascontiguousarray(pcm)[None], "flt", "mono")
        frame.sample_rate = self._rates[0]
        return _joined(self._resampler.resample(frame))

    def flush(self) -> Pcm:
        """What was held back. The next push starts a new stream."""
        resampler, self._resampler = self._resampler, None
        return _joined(resampler.resample(None) if resampler else [])


class SteadyResampler:
    """Gives as much time as it takes, by starting with silence in place of what the filter holds back.

    Otherwise four packets of 20 ms would come to just under a frame, and every frame would wait for a fifth.
    """

    def __init__(self, source_rate: int, target_rate: int) -> None:
        self._resampler, self._ratio = Resampler(source_rate, target_rate), target_rate / source_rate
        self._flowing = False

    def push(self, pcm: Pcm) -> Pcm:
        out = self._resampler.push(pcm)
        if self._flowing:
            return out
        self._flowing = bool(len(out))
        return np.pad(out, (max(0, round(len(pcm) * self._ratio) - len(out)), 0))


def _joined(frames: list[Any]) -> Pcm:
    return np.concatenate([np.zeros(0, np.float32), *(frame.to_ndarray()[0] for frame in frames)])
