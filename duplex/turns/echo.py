"""Tells the agent's own voice, come back through the microphone, from the user's."""

from collections import deque

import numpy as np

from duplex.frames import Pcm, level

HISTORY_FRAMES = 10  # echo may be up to about 700 ms late
DECIMATION = 6
FFT_SIZE = 4096  # holds the decimated history with a frame of padding at each end
ROUNDING = 1e-5
LOUDEST_ECHO = 0.5  # of the agent's recent level
FAINT = 0.03  # below this share of it, anything is taken for echo
ALIKE = 0.6  # normalised correlation


class EchoGate:
    """Echo is quieter than what was played, and has its shape. A quiet user has only the first in common with it."""

    def __init__(self) -> None:
        self._played: deque[tuple[Pcm, float]] = deque(maxlen=HISTORY_FRAMES)

    def played(self, pcm: Pcm, loudness: float) -> None:
        """One frame of output for each frame of input, silence included."""
        self._played.append((pcm, loudness))

    def is_echo(self, heard: Pcm) -> bool:
        reference = max((loudness for _, loudness in self._played), default=0.0)
        loudness = level(heard)
        if loudness >= reference * LOUDEST_ECHO:
            return False
        if loudness < reference * FAINT:
            return True
        frame = _decimate(heard)
        played = np.pad(_decimate(np.concatenate([pcm for pcm, _ in self._played])), len(frame))
        energies = np.concatenate([[0], np.cumsum(np.square(played, dtype=np.float64))])
        norms = np.sqrt((energies[len(frame) :] - energies[: -len(frame)]) * frame.dot(frame))
        likeness = np.fft.irfft(np.fft.rfft(played, FFT_SIZE) * np.fft.rfft(frame, FFT_SIZE).conj())[: len(norms)]
        return bool((np.abs(likeness) > ALIKE * norms + ROUNDING * norms.max()).any())


def _decimate(pcm: Pcm) -> Pcm:
    return pcm.reshape(-1, DECIMATION) @ np.full(DECIMATION, 1 / DECIMATION, np.float32)
