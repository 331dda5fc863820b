"""Tells the agent's own voice, come back through the microphone, from the user's."""

import math
import struct
from collections import deque

import numpy as np

from duplex.frames import FRAME_SAMPLES, SILENT_FRAME, Pcm

HISTORY_FRAMES = 12  # echo may be up to about 700 ms late, and rings on after that
LATE_FRAMES = 6  # the oldest of those
MEMORY_FRAMES = 40  # of the agent's speech, over which the room is judged
SILENT = 0.001
LOUDEST_ECHO = 0.5  # of what was played, until the microphone shows that it is less
FAINT = 0.03  # below this share of the agent's recent level, anything is taken for echo

# A room makes some pitches louder than others. One frame must beat the first margin, or two in a row the second.
CLEAR_MARGIN, NARROW_MARGIN = 6.0, 3.0
ONGOING_MARGIN, ONGOING_FRAMES = 1.5, 4  # less will do while the user is speaking
BANDS, BAND_BINS = 80, 4  # 50 Hz each, which keeps a voice's harmonics apart
_TAPER = np.sqrt(np.hanning(FRAME_SAMPLES)).astype(np.float32)
_LEVELS = struct.Struct(f"{1 + HISTORY_FRAMES}f")

DECIMATION = 6
FFT_SIZE = 4608  # holds the decimated history with a frame of padding at each end
ROUNDING = 1e-5
ALIKE = 0.8  # normalised correlation
_MEAN = np.full(DECIMATION, 1 / DECIMATION, np.float32)


class EchoGate:
    """A room smears the waveform, but adds no pitch that was not played, and makes nothing louder than it did before.

    The user only ever adds to what the microphone hears. So at each delay, the smallest recent ratio of heard to
    played is the most that the room returns, and with headphones that is soon nothing.
    """

    def __init__(self) -> None:
        self._played = deque([SILENT_FRAME.tobytes()] * HISTORY_FRAMES, HISTORY_FRAMES)
        self._powers = np.zeros((HISTORY_FRAMES, BANDS), np.float32)  # of what was played, when last needed
        self._played_since = 0
        self._levels = deque([0.0] * HISTORY_FRAMES, HISTORY_FRAMES)
        self._memory: deque[bytes] = deque(maxlen=MEMORY_FRAMES)  # the level heard, then `_levels`
        self._doubted_ms = 0  # in the last frame, which beat only the narrow margin
        self._frames_since = ONGOING_FRAMES  # the user was last heard

    def played(self, pcm: Pcm, loudness: float) -> None:
        """One frame of output for each frame of input, silence included."""
        self._played.append(pcm.tobytes())  # a copy: the event's samples are the app's to change
        self._levels.append(loudness)
        self._played_since += 1

    def hear(self, pcm: Pcm, loudness: float, speech_ms: int) -> int:
        """For every frame of the microphone's. Returns the user's speech in it, with any that was in doubt before."""
        reference = max(self._levels)
        if reference > SILENT:
            self._memory.append(_LEVELS.pack(loudness, *self._levels))
        margin = self._margin(pcm, loudness, reference) if speech_ms else 0
        doubted_ms, self._doubted_ms, self._frames_since = self._doubted_ms, 0, self._frames_since + 1
        needed = (
            ONGOING_MARGIN if self._frames_since <= ONGOING_FRAMES else NARROW_MARGIN if doubted_ms else CLEAR_MARGIN
        )
        if margin > needed:
            self._frames_since = 0 if margin > NARROW_MARGIN else self._frames_since
            return doubted_ms + speech_ms
        self._doubted_ms = speech_ms if margin > NARROW_MARGIN else 0
        return 0

    def _margin(self, pcm: Pcm, loudness: float, reference: float) -> float:
        """How many times louder than echo could be half of the frame's power is."""
        if loudness >= reference or reference <= SILENT:
            return math.inf
        if loudness < reference * FAINT:
            return 0
        known = self._powers[self._played_since :]
        fresh = b"".join([*list(self._played)[len(known) :], pcm.tobytes()])
        power = np.concatenate([known, _band_power(np.frombuffer(fresh, np.float32))])
        self._powers, self._played_since = power[:-1], 0
        heard, played = power[-1] + 1e-12, power[:-1] + 1e-12
        gains, late = self._gains() ** 2, played[:LATE_FRAMES]
        # A user who speaks early in the call hides whether a late echo would have come. But if a frame's strongest
        # pitches are missing from what is heard, little of that frame has come back.
        present = np.exp((late * np.log(heard / late)).sum(1) / late.sum(1))
        gains[:LATE_FRAMES] = np.minimum(gains[:LATE_FRAMES], NARROW_MARGIN * present)
        excess = heard / (gains[:, None] * played).max(0)
        order = excess.argsort()
        below = heard[order].cumsum()
        margin = math.sqrt(excess[order[below.searchsorted(below[-1] / 2)]])
        # What the gains say is out of date if the microphone has just been moved or unmuted.
        may_be_copy = margin > ONGOING_MARGIN and loudness < reference * LOUDEST_ECHO
        return 0 if may_be_copy and _is_copy(pcm, np.frombuffer(b"".join(self._played), np.float32)) else margin

    def _gains(self) -> Pcm:
        """One for each delay. What was played in one frame comes back across two."""
        memory = np.frombuffer(b"".join(self._memory), np.float32).reshape(len(self._memory), -1)
        returned = np.hypot(memory[:-1, :1], memory[1:, :1])
        ratios = (returned + 1e-6) / (memory[:-1, 1:] + 1e-9)
        return np.asarray(ratios.min(0, initial=LOUDEST_ECHO))


def _band_power(pcm: Pcm) -> Pcm:
    """[frames, bands]"""
    spectra = np.fft.rfft(pcm.reshape(-1, FRAME_SAMPLES) * _TAPER)[:, : BANDS * BAND_BINS]
    parts = spectra.view(spectra.real.dtype).reshape(len(spectra), BANDS, -1)
    return np.asarray(np.einsum("fbi,fbi->fb", parts, parts))


def _is_copy(heard: Pcm, history: Pcm) -> bool:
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
