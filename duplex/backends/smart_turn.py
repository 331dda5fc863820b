"""Smart Turn, which hears whether a speaker has finished. It runs in a `ModelProcess`."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, SILENT_FRAME, Pcm
from duplex.streaming.resample import Resampler
from duplex.system.hub import damaged_file

WINDOW_S = 8
RATE = 16_000
FFT_SIZE, HOP, BANDS = 400, 160, 80  # Whisper's


class SmartTurn:
    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the transcriber is at work on the same pause
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            self.finished(SILENT_FRAME)
        except DuplexError:
            raise
        except Exception:  # onnxruntime's errors share no other base
            raise damaged_file(path, "is not a Smart Turn 3 model") from None

    def finished(self, pcm: Pcm) -> float:
        """The probability that the turn which ends with `pcm` is complete."""
        resampler = Resampler(SAMPLE_RATE, RATE)
        pcm = np.concatenate([resampler.push(pcm), resampler.flush()])[-WINDOW_S * RATE :]
        features = log_mel(np.pad(pcm, (WINDOW_S * RATE - len(pcm), 0)))
        return float(self._session.run(None, {"input_features": features[None]})[0].item())


def _mel_filters() -> Pcm:
    """[frequencies, bands] triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mel."""
    per_mel = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / per_mel, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * per_mel))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(FFT_SIZE, 1 / RATE)[:, None]
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


_FILTERS = _mel_filters()
_HANN = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)


def log_mel(pcm: Pcm) -> Pcm:
    """Whisper's features, [bands, hops]. transformers has them too, but a PersonaPlex server need not have it."""
    pcm = (pcm - pcm.mean()) / np.sqrt(pcm.var() + 1e-7)
    windows = sliding_window_view(np.pad(pcm, FFT_SIZE // 2, "reflect"), FFT_SIZE)[::HOP][:-1]
    mel = np.log10((np.abs(np.fft.rfft(windows * _HANN)) ** 2 @ _FILTERS).clip(1e-10)).T
    return np.asarray((mel.clip(mel.max() - 8) + 4) / 4, np.float32)
