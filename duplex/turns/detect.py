"""Speech detection, batched over calls."""

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex.errors import DuplexError
from duplex.frames import FRAME_MS, SAMPLE_RATE, SILENT_FRAME, Pcm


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
BLOCK, REACH = 48, 12  # input samples that are resampled at a time, and how far the filter looks to each side


def _resampling_filter() -> Pcm:
    """A windowed sinc as a matrix, [BLOCK + 2 * REACH, outputs], so that one product resamples every stream."""
    ratio = RATE / SAMPLE_RATE
    distance = np.arange(-REACH, BLOCK + REACH)[:, None] - np.arange(round(BLOCK * ratio)) / ratio
    taps = np.sinc(distance * ratio * 0.95) * np.cos(np.pi / 2 * (distance / REACH).clip(-1, 1)) ** 2
    return np.asarray(taps / taps.sum(0), np.float32)


class SileroStream:
    def __init__(self) -> None:
        self.tail = np.zeros(2 * REACH, np.float32)  # of the last frame, for the resampling filter
        self.samples = np.zeros(CONTEXT, np.float32)
        self.state = np.zeros((2, 128), np.float32)
        self.speaking = False
        self.silent_chunks = 0


class SileroDetector:
    """Runs the ONNX graph in the silero-vad package. Importing that package would set torch to one thread."""

    START, STOP = 0.5, 0.35
    FLOOR = 0.001  # Silero lingers for about 100 ms after speech, even on a silent line
    SETTLED_CHUNKS = 8  # after this many below the floor, a muted or gated line is not scored until it has sound

    def __init__(self) -> None:
        import onnxruntime

        package = importlib.util.find_spec("silero_vad")
        if package is None or package.origin is None:
            raise ImportError("No module named 'silero_vad'")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        graph = Path(package.origin).with_name("data") / "silero_vad_16k_op15.onnx"
        self._session = onnxruntime.InferenceSession(graph.read_bytes(), settings, ["CPUExecutionProvider"])
        self._filter = _resampling_filter()
        self.detect([self.open()], [SILENT_FRAME])

    def open(self) -> SileroStream:
        return SileroStream()

    def detect(self, streams: Sequence[SileroStream], frames: Sequence[Pcm]) -> list[int]:
        joined = np.concatenate([np.array([stream.tail for stream in streams]), np.array(frames)], 1)
        blocks = sliding_window_view(joined, BLOCK + 2 * REACH, axis=1)[:, ::BLOCK]
        resampled = (np.ascontiguousarray(blocks) @ self._filter).reshape(len(streams), -1)
        for stream, tail, samples in zip(streams, joined[:, -2 * REACH :].copy(), resampled, strict=True):
            stream.tail, stream.samples = tail, np.concatenate([stream.samples, samples])
        verdicts: dict[SileroStream, list[bool]] = {stream: [] for stream in streams}
        # A frame is two and a half chunks, so some streams have a third round.
        while batch := [stream for stream in streams if len(stream.samples) >= CONTEXT + CHUNK]:
            chunks = np.array([stream.samples[: CONTEXT + CHUNK] for stream in batch])
            energies = np.einsum("ij,ij->i", chunks[:, CONTEXT:], chunks[:, CONTEXT:]).tolist()
            for stream, energy in zip(batch, energies, strict=True):
                stream.samples = stream.samples[CHUNK:]
                stream.silent_chunks = 0 if energy > CHUNK * self.FLOOR**2 else stream.silent_chunks + 1
            if rows := [i for i, stream in enumerate(batch) if stream.silent_chunks <= self.SETTLED_CHUNKS]:
                self._score([batch[i] for i in rows], chunks[rows])
            for stream in batch:
                verdicts[stream].append(stream.speaking and not stream.silent_chunks)
        return [FRAME_MS * sum(heard) // max(len(heard), 1) for heard in verdicts.values()]

    def _score(self, streams: list[SileroStream], chunks: Pcm) -> None:
        states = np.array([stream.state for stream in streams]).swapaxes(0, 1)
        scores, states = self._session.run(None, {"input": chunks, "state": states, "sr": np.array(RATE)})
        for i, (stream, score) in enumerate(zip(streams, scores[:, 0].tolist(), strict=True)):
            stream.state, stream.speaking = states[:, i], score >= (self.STOP if stream.speaking else self.START)


def load_detector(name: str | None) -> Detector:
    if name == "energy":
        return EnergyDetector()
    try:
        return SileroDetector()
    except (ImportError, FileNotFoundError) as error:
        if name == "silero":
            raise DuplexError("missing_dependency", f"Silero needs silero-vad and onnxruntime ({error}).") from None
        logging.getLogger("duplex").warning("Silero is missing (%s), so speech is detected by loudness alone.", error)
        return EnergyDetector()
