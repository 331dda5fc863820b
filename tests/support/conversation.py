"""Conversations with a real model, driven directly or through a session."""

import asyncio
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import numpy as np

from duplex import Engine
from duplex.backends import pool
from duplex.engine import runtime_of
from duplex.models.base import Directive
from duplex.models.personaplex.stepper import Stepper
from tests.support.checkpoints import PROMPT, USER_FRAMES


class Run(NamedTuple):
    tokens: np.ndarray  # [outputs, 9]
    pcm: np.ndarray
    logits: list  # for each step: text, then each code


def opened(stepper, prompt=PROMPT, voice="alto", **options):
    return stepper.open(stepper.model.prepare(prompt, voice), **{"greedy": True, **options})


def step_through(stepper, call, frames, steer=lambda output: Directive.FREE):
    """One step for each of `frames`. `steer` gives the directive for the step that makes each output."""
    tokens, pcm, logits = [], [], []
    for index, frame in enumerate(frames):
        (output,) = stepper.step([call], [frame], steer(index))
        tokens.append(call.stream.tape.previous[:9])
        pcm.append(output.pcm)
        logits.append([each[0].float().cpu().numpy().copy() for each in stepper.model.runner.logits])
    return Run(np.array(tokens), np.concatenate(pcm), logits)


def free_run(model, chunk=512, frames=USER_FRAMES, **options):
    """Outputs 0 to len(frames)."""
    stepper = Stepper(model)
    call = opened(stepper, **options)
    stepper.prefill([call], chunk)
    return step_through(stepper, call, [None, *frames])


def loaded(model, stand_in=None, detector="energy", **options):
    """An engine on a model that is already loaded, with its parts in reach. `stand_in` makes its transcriber."""
    engine = model if isinstance(model, Engine) else Engine(model, detector=detector, **options)
    engine.runtime = runtime_of(engine)
    with mock.patch.object(pool, "make_transcriber", lambda *given: stand_in()) if stand_in else nullcontext():
        engine.runtime.load()
    engine.backends = engine.runtime.backends
    return engine


def running(model, detector="energy"):
    return loaded(model, detector=detector)


async def converse(session, pcm, chunk=None):
    """Send `pcm`, end, and return every event."""

    async def send():
        for start in range(0, len(pcm), chunk or len(pcm)):
            await session.send(pcm[start : start + (chunk or len(pcm))])
        await session.end()

    async with session:
        sending = asyncio.create_task(send())
        events = [event async for event in session]
        await sending
    return events


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def audio_of(events):
    return np.concatenate([event.pcm for event in of_type(events, "audio")])


async def until(session, wanted):
    """Events up to and including the first that is a turn of kind `wanted`, or has that type."""
    events = []
    async for event in session:
        events.append(event)
        if wanted in (event.type, getattr(event, "kind", None)):
            return events
    raise AssertionError(f"the call ended before {wanted}")
