"""Speech detection, batched over calls."""

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from duplex.errors import DuplexError
from duplex.frames import FRAME_MS, SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler


class Detector(Protocol):
    def open(self) -> Any:
        """The state for one stream."""

    def detect(self, streams: Sequence[Any], frames: Sequence[Pcm]) -> list[int]:
        """The milliseconds of speech in each stream's next frame."""


class EnergyDetector:
    """Takes anything above -40 dBFS for speech. For quiet lines, and for machines without Silero."""

    BLOCKS = 4
    THRESHOLD = 0.01

    def open(self) -> None:
        return None

    def detect(self, streams: Sequence[Any], frames: Sequence[Pcm]) -> list[int]:
        power = np.square(np.stack(frames).reshape(len(frames), self.BLOCKS, -1)).mean(-1)
        return list(map(int, (power > self.THRESHOLD**2).sum(-1) * (FRAME_MS // self.BLOCKS)))


RATE = 16_000
CHUNK = 512  # Silero scores 32 ms at a time
CONTEXT = 64  # and wants the samples just before them too


class SileroStream:
    def __init__(self) -> None:
        self.resampler = Resampler(SAMPLE_RATE, RATE)
        self.samples = np.zeros(CONTEXT, np.float32)
        self.state = np.zeros((2, 128), np.float32)
        self.speaking = False


class SileroDetector:
    """Runs the ONNX graph in the silero-vad package. Importing that package would set torch to one thread."""

    START, STOP = 0.5, 0.35
    FLOOR = 0.001  # Silero lingers for about 100 ms after speech, even on a silent line

    def __init__(self) -> None:
        import onnxruntime

        package = importlib.util.find_spec("silero_vad")
        if package is None or package.origin is None:
            raise ImportError("No module named 'silero_vad'")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        graph = Path(package.origin).with_name("data") / "silero_vad.onnx"
        self._session = onnxruntime.InferenceSession(graph.read_bytes(), settings, ["CPUExecutionProvider"])
        self.detect([self.open()], [np.zeros(2 * CHUNK, np.float32)])

    def open(self) -> SileroStream:
        return SileroStream()

    def detect(self, streams: Sequence[SileroStream], frames: Sequence[Pcm]) -> list[int]:
        for stream, frame in zip(streams, frames, strict=True):
            stream.samples = np.concatenate([stream.samples, stream.resampler.push(frame)])
        verdicts: dict[SileroStream, list[bool]] = {stream: [] for stream in streams}
        # A frame is two and a half chunks, so some streams have a third round.
        while batch := [stream for stream in streams if len(stream.samples) >= CONTEXT + CHUNK]:
            chunks = np.stack([stream.samples[: CONTEXT + CHUNK] for stream in batch])
            states = np.stack([stream.state for stream in batch], 1)
            scores, states = self._session.run(None, {"input": chunks, "state": states, "sr": np.array(RATE)})
            audible = (np.square(chunks[:, CONTEXT:]).mean(1) > self.FLOOR**2).tolist()
            for i, (stream, score) in enumerate(zip(batch, scores[:, 0].tolist(), strict=True)):
                stream.samples, stream.state = stream.samples[CHUNK:], states[:, i]
                stream.speaking = score >= (self.STOP if stream.speaking else self.START)
                verdicts[stream].append(stream.speaking and audible[i])
        return [FRAME_MS * sum(heard) // max(len(heard), 1) for heard in verdicts.values()]


def load_detector(name: str | None) -> Detector:
    if name == "energy":
        return EnergyDetector()
    try:
        return SileroDetector()
    except (ImportError, DuplexError) as error:
        if name == "silero":
            raise DuplexError("missing_dependency", f"Silero needs silero-vad, onnxruntime and av ({error}).") from None
        logging.getLogger("duplex").warning("Silero is missing (%s), so speech is detected by loudness alone.", error)
        return EnergyDetector()
