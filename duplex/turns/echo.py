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
_MEAN = np.full(DECIMATION, 1 / DECIMATION, np.float32)


class EchoGate:
    """Echo is quieter than what was played, and has its shape. A quiet user has only the first in common with it."""

    def __init__(self) -> None:
        self._played: deque[tuple[bytes, float]] = deque(maxlen=HISTORY_FRAMES)

    def played(self, pcm: Pcm, loudness: float) -> None:
        """One frame of output for each frame of input, silence included."""
        self._played.append((pcm.tobytes(), loudness))  # a copy: the event's samples are the app's to change

    def is_echo(self, heard: Pcm) -> bool:
        reference = max((loudness for _, loudness in self._played), default=0.0)
        loudness = level(heard)
        if loudness >= reference * LOUDEST_ECHO:
            return False
        if loudness < reference * FAINT:
            return True
        history = np.frombuffer(b"".join(pcm for pcm, _ in self._played), np.float32)
        size = len(heard) // DECIMATION
        both = np.zeros((2, FFT_SIZE))
        frame, played = both[0, :size], both[1, : len(history) // DECIMATION + 2 * size]
        frame[:], played[size:-size] = _decimate(heard), _decimate(history)
        spectra, energies = np.fft.rfft(both), np.square(played).cumsum()
        # For each delay: the two signals' product, and the most that it could be. Both are squared.
        possible = (energies[size:] - energies[:-size]) * frame.dot(frame)
        likeness = np.square(np.fft.irfft(spectra[1] * spectra[0].conj())[1 : len(possible) + 1])
        return bool((likeness - ALIKE**2 * possible).max() > ROUNDING**2 * possible.max())


def _decimate(pcm: Pcm) -> Pcm:
    return pcm.reshape(-1, DECIMATION) @ _MEAN
