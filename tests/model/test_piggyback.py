"""Frames that go in another call's step give what they give in passes of their own."""

import random

import numpy as np
import pytest
import torch

from duplex.frames import FRAME_SAMPLES
from duplex.kernels.ops import fast_kernels
from duplex.models.base import Row
from duplex.models.personaplex.runner import Runner
from duplex.models.personaplex.stepper import Stepper
from duplex.scheduler.costs import Piggyback
from tests.model.test_fast_path import traced
from tests.support.checkpoints import USER, USER_FRAMES, load

ROOM = Piggyback(64)


def conversation(model, piggybacks):
    """Two calls speak while three listen at random. Returns all calls' tapes, and their audio when all then speak."""
    rng, stepper, loras = random.Random(0), Stepper(model), [None, *model.info.adapters]
    voices = [*model.info.voices, None]
    calls = [
        stepper.open(
            model.prepare("ab " * i, voices[i % len(voices)]),
            mode="turn",
            greedy=True,
            lora=loras[i % len(loras)],
            window_s=5 if i % 2 else None,
        )
        for i in range(5)
    ]
    speakers, listeners, audio = calls[:2], calls[2:], []
    stepper.prefill(speakers)
    for frame in USER_FRAMES[:20]:
        spans = [
            stepper.next_span(call, rng.randint(1, 21))
            for call in listeners
            if call.stream.to_prefill and rng.random() < 0.8
        ]
        spans = [span for span in spans if span.count]
        heard = [(call.stream, USER[: rng.randint(1, 16) * FRAME_SAMPLES]) for call in listeners if rng.random() < 0.6]
        if piggybacks:
            for call in speakers:
                stepper.residency.grow(call.job, 1)
            rows = [Row(call.stream, call.job.table, frame) for call in speakers]
            audio += model.start_piggybacked_step(rows, ROOM, heard, spans)()
        else:
            audio += stepper.step(speakers, [frame] * 2)
            if spans:
                model.prefill(spans)
            model.encode(heard)
    stepper.prefill(listeners)
    audio += [output for frame in USER_FRAMES[:3] for output in stepper.step(calls, [frame] * 5)]
    return np.concatenate([call.stream.tape.recent for call in calls]), np.stack([output.pcm for output in audio])


@pytest.mark.parametrize(
    ("device", "capture"),
    [
        ("cpu", None),
        pytest.param("cpu", traced, marks=pytest.mark.slow),
        pytest.param("cuda", None, marks=pytest.mark.gpu),
    ],
)
@torch.inference_mode()
def test_listeners_and_new_personas_in_a_step_change_nothing(window_folder, adapters, device, capture):
    model = load(window_folder(150), device=device, dtype="float32", lora=adapters)
    tapes, audio = conversation(model, piggybacks=False)
    if device == "cpu":
        model.network.adapters.routes_on_host = False
        model.runner = Runner(
            model.network, model.memory, fast_kernels(torch.device("cpu")), capture, [2] if capture else [4, 6]
        )
        model.runner.add_piggybacks([ROOM])
    together = conversation(model, piggybacks=True)
    np.testing.assert_array_equal(together[0], tapes)
    np.testing.assert_allclose(together[1], audio, atol=1e-3)
