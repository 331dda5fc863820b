"""Silero's verdict on each call's next frame."""

import itertools
from collections.abc import Sequence

import numpy as np

from duplex.frames import FRAME_MS, Pcm
from duplex.runtime.silero_network import CHUNK, STATE, WINDOW, Network

START, STOP = 0.5, 0.35
FLOOR = 0.001  # Silero lingers for about 100 ms after speech, even on a silent line
SETTLED_CHUNKS = 8  # after this many below the floor, a muted or gated line is not scored until it has sound
CHUNK_BYTES, WINDOW_BYTES = 4 * CHUNK, 4 * WINDOW


class SileroStream:
    def __init__(self) -> None:
        self.state = np.zeros((2, STATE), np.float32)
        self._unscored = bytes(WINDOW_BYTES - CHUNK_BYTES)  # not an array: NumPy gives up the GIL for every copy
        self._speaking = False
        self._silent_chunks = 0

    @property
    def settled(self) -> bool:
        return self._silent_chunks >= SETTLED_CHUNKS

    def cut(self, frame: Pcm) -> list[bytes]:
        """A frame is two and a half chunks, so it completes two or three windows."""
        samples = self._unscored + frame.tobytes()
        starts = range(0, len(samples) - WINDOW_BYTES + 1, CHUNK_BYTES)
        self._unscored = samples[len(starts) * CHUNK_BYTES :]
        return [samples[start : start + WINDOW_BYTES] for start in starts]

    def speech_ms(self, scores: list[float], sounding: list[bool]) -> int:
        spoken = 0
        for score, has_sound in zip(scores, sounding, strict=True):
            self._speaking = score >= (STOP if self._speaking else START)
            self._silent_chunks = 0 if has_sound else self._silent_chunks + 1
            spoken += self._speaking and has_sound
        self._speaking &= not self.settled
        return FRAME_MS * spoken // len(scores)


class SileroDetector:
    hears_voices = True

    def __init__(self) -> None:
        self._network = Network()
        # A settled stream goes on from here. Left as its last words had it, it would grow deafer with every pause.
        silence = np.zeros((SETTLED_CHUNKS, WINDOW), np.float32)
        _, [self._rested] = self._network.score(silence, [SETTLED_CHUNKS], self.open().state[None])

    def open(self) -> SileroStream:
        return SileroStream()

    def detect(self, streams: Sequence[SileroStream], frames: Sequence[Pcm]) -> list[int]:
        cuts = [stream.cut(frame) for stream, frame in zip(streams, frames, strict=True)]
        chunks = _stack(cuts)[:, -CHUNK:]
        energies = iter(np.einsum("ij,ij->i", chunks, chunks).tolist())
        sounding = [[next(energies) > CHUNK * FLOOR**2 for _ in cut] for cut in cuts]

        heard = [0] * len(streams)
        if awake := [i for i, stream in enumerate(streams) if any(sounding[i]) or not stream.settled]:
            cuts, states = [cuts[i] for i in awake], np.array([streams[i].state for i in awake])
            scores, states = self._network.score(_stack(cuts), list(map(len, cuts)), states)
            for i, own_scores, state in zip(awake, scores, states, strict=True):
                heard[i] = streams[i].speech_ms(own_scores, sounding[i])
                streams[i].state = self._rested if streams[i].settled else state
        return heard


def _stack(cuts: list[list[bytes]]) -> Pcm:
    return np.frombuffer(b"".join(itertools.chain(*cuts)), np.float32).reshape(-1, WINDOW)
