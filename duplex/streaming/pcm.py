"""Samples as people have them, into mono float32 frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler

MAX_CHANNELS = 8
FADE_SAMPLES = SAMPLE_RATE // 100  # 10 ms; a hard cut clicks


def as_mono(samples: Any) -> Pcm:
    """A copy of `samples`, which are float or int16, in a NumPy array or a torch tensor."""
    if hasattr(samples, "detach"):  # a tensor, told without importing torch
        samples = samples.detach().cpu()
        samples = (samples.float() if samples.is_floating_point() else samples).numpy()
    if not isinstance(samples, np.ndarray):
        raise DuplexError(
            "invalid_audio",
            f"Audio must be a NumPy array or a torch tensor, not {type(samples).__name__}. "
            "For 16-bit bytes, use numpy.frombuffer(data, numpy.int16).",
        )
    if samples.dtype.kind == "i" and samples.dtype.itemsize == 2:
        pcm = from_int16(samples)
    elif samples.dtype.kind == "f":
        pcm = samples.astype(np.float32)
    else:
        raise DuplexError("invalid_audio", f"Audio must be float32 or int16, not {samples.dtype}.")

    if pcm.ndim == 1 or pcm.shape == (1, 1) or pcm.size == 0:
        return pcm.ravel()
    if pcm.ndim != 2 or not min(pcm.shape) <= MAX_CHANNELS < max(pcm.shape):
        raise DuplexError(
            "invalid_audio", f"Cannot tell the channels from the samples in shape {pcm.shape}. Send mono."
        )
    return np.asarray(pcm.mean(int(np.argmin(pcm.shape))))


def from_int16(samples: NDArray[np.int16]) -> Pcm:
    pcm: Pcm = np.multiply(samples, 1 / 32768, dtype=np.float32)
    return pcm


def to_int16(pcm: Pcm) -> bytes:
    samples = np.empty(pcm.shape, "<i2")
    np.rint(pcm * np.float32(32768)).clip(-32768, 32767, out=samples, casting="unsafe")
    return samples.tobytes()


def faded(pcm: Pcm, before: float, after: float) -> Pcm:
    """`pcm` at gain `after`, which it reaches from `before` in its first 10 ms."""
    if before == after:
        return pcm if after == 1 else pcm * np.float32(after)
    gains = np.full(len(pcm), after, np.float32)
    gains[:FADE_SAMPLES] = np.linspace(before, after, FADE_SAMPLES)
    return pcm * gains


def fading_tail(pcm: Pcm) -> Pcm | None:
    """A frame that carries `pcm` smoothly down to silence. None if it stops at a zero crossing, which is no click."""
    onward = 2 * pcm[-1] - pcm[-2 : -FADE_SAMPLES - 2 : -1]  # turned about its last sample: same value, same slope
    if abs(onward[0]) < 5e-4:
        return None
    return faded(np.pad(onward.clip(-1, 1), (0, FRAME_SAMPLES - FADE_SAMPLES)), 1, 0)


class Framer:
    """Audio at any rate and in any chunking, into whole frames at the model's rate."""

    def __init__(self, rate: int) -> None:
        self._resampler = Resampler(rate, SAMPLE_RATE)
        self._rest: Pcm = np.zeros(0, np.float32)

    def push(self, pcm: Pcm) -> list[Pcm]:
        """One whole frame is kept as it is, unless it is a view, which would keep a long recording alive."""
        pcm = self._resampler.push(pcm)
        if len(pcm) == FRAME_SAMPLES and pcm.base is None and not len(self._rest):
            return [pcm]
        return self._split(np.concatenate([self._rest, pcm]))

    def flush(self) -> list[Pcm]:
        """All that is left, padded with silence to a whole frame."""
        rest = np.concatenate([self._rest, self._resampler.flush()])
        return self._split(np.pad(rest, (0, -len(rest) % FRAME_SAMPLES)))

    def _split(self, pcm: Pcm) -> list[Pcm]:
        whole = len(pcm) - len(pcm) % FRAME_SAMPLES
        self._rest = pcm[whole:]
        return list(pcm[:whole].reshape(-1, FRAME_SAMPLES))
