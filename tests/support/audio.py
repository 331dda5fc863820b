"""Sounds to send. Tones are speech to the energy detector; Silero and Whisper need `speech`."""

import functools
import shutil
import subprocess

import numpy as np
import pytest

from duplex.frames import SAMPLE_RATE
from duplex.streaming.files import AudioFile


def silence(seconds, rate=SAMPLE_RATE):
    return np.zeros(round(seconds * rate), np.float32)


def tone(seconds, rate=SAMPLE_RATE, hertz=330, amplitude=0.3):
    return (amplitude * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def joined(*parts):
    return np.concatenate(parts)


def require_program(name):
    """The program's path. Skips the test if it is not installed."""
    return shutil.which(name) or pytest.skip(f"needs {name}")


@functools.cache
def speech(text, voice="en-us"):
    """`text` spoken by espeak-ng, without the silence around it."""
    command = [require_program("espeak-ng"), "-v", voice, "-s", "150", "--stdout", text]
    pcm = AudioFile(subprocess.run(command, capture_output=True, check=True).stdout).read()
    loud = np.flatnonzero(np.abs(pcm) > 0.01)
    return pcm[loud[0] : loud[-1]]
