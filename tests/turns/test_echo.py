"""The agent's voice, come back through a room."""

import numpy as np
import pytest
from scipy.signal import fftconvolve

from duplex.frames import FRAME_S, FRAME_SAMPLES, SAMPLE_RATE, level
from duplex.runtime.silero import SileroDetector
from duplex_clients.harness.scenarios import Speech
from tests.support.audio import joined, silence, speech
from tests.turns.test_barge_in import answering

AGENT = joined(*Speech().questions)


@pytest.fixture(scope="module")
def silero():
    return SileroDetector()


def room(decibels, direct, seed=0):
    """240 ms late, and 60 dB down after 0.3 s more. `direct` is the straight path's level against the reflections'."""
    seconds = np.arange(round(0.3 * SAMPLE_RATE)) / SAMPLE_RATE
    response = np.random.default_rng(seed).normal(size=len(seconds)) * 10 ** (-3 * seconds / 0.3)
    response[0] += direct * np.linalg.norm(response)
    response *= 10 ** (decibels / 20) * level(AGENT) / level(fftconvolve(AGENT, response)[: len(AGENT)])
    return np.pad(response, (round(0.24 * SAMPLE_RATE), 0))


def call_in(response, detector, seconds, user=None):
    rig, caller = answering(detector, AGENT)
    microphone, echoed = joined(silence(0) if user is None else user, silence(seconds + 1)), 0

    def capture(index):
        nonlocal echoed
        for event in caller.audio[echoed:]:
            echo = fftconvolve(event.pcm, response)
            microphone[event.at_ms * 24 :][: len(echo)] += echo
        echoed = len(caller.audio)
        caller.deliver(microphone[index * FRAME_SAMPLES :][:FRAME_SAMPLES].copy())

    for index in range(int(seconds / FRAME_S)):
        rig.at((index + 1) * FRAME_S, lambda index=index: capture(index))
    rig.run(seconds)
    return caller


@pytest.mark.parametrize("direct", [0, 1])
@pytest.mark.parametrize("decibels", [-15, -6])
def test_echo_is_neither_a_backchannel_nor_an_interruption(silero, decibels, direct):
    assert call_in(room(decibels, direct), silero, 8.5).kinds == ["agent_started", "agent_ended"]


@pytest.mark.parametrize("at_s", [0.8, 3])
@pytest.mark.parametrize(("decibels", "user_decibels"), [(-6, 0), (-15, -6), (-90, -18)])
def test_a_caller_is_heard_over_it(silero, decibels, user_decibels, at_s):
    user = speech("No I meant another day")
    user = user * np.float32(level(AGENT) / level(user) * 10 ** (user_decibels / 20))
    caller = call_in(room(decibels, direct=1), silero, at_s + 1.5, joined(silence(at_s), user))
    assert 0 < caller.first("interrupted").at_ms - at_s * 1000 <= 960
