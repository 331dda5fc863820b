"""Tells a phone's tones from a voice, which the speech detector sometimes does not."""

import numpy as np

from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE, Pcm

LOWEST_HZ = 330  # a dial tone has 350. A hum can be as pure, but it is lower
PURE = 0.99  # of a frame's power
_WINDOW = np.hanning(FRAME_SAMPLES).astype(np.float32)
_SPREAD = 2  # the bins on either side that the window smears a pitch over


def is_tone(pcm: Pcm) -> bool:
    """Whether the frame is one or two steady pitches, as keys, ringing and beeps are."""
    power = np.abs(np.fft.rfft(pcm * _WINDOW)) ** 2
    total, above = power.sum(), power[LOWEST_HZ * FRAME_SAMPLES // SAMPLE_RATE :]
    for _ in range(2):
        peak = int(above.argmax())
        above[max(0, peak - _SPREAD) : peak + _SPREAD + 1] = 0
    return bool(power.sum() < (1 - PURE) * total)
