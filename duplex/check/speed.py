"""Step times, against what this machine's memory could deliver."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from duplex.cache.pages import PAGE, pages_for
from duplex.frames import FRAME_S, SILENT_FRAME
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.columns import CARD, CODES
from duplex.prefill.persona import Persona, voice_from_codes
from duplex.scheduler.job import Move

HALF_MINUTE = 375
PERSONA_FRAMES = 250
MAX_ROUNDS = 20


class Timing(NamedTuple):
    calls: int
    frames: int
    step_ms: float
    floor_ms: float  # to read the weights and those calls' caches once


def median_seconds(work: Callable[[], object]) -> float:
    """`work` must return only when the device is done."""
    work()
    times: list[float] = []
    while len(times) < 3 or (len(times) < MAX_ROUNDS and sum(times) < 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_steps(stepper: Stepper, bytes_per_s: float) -> Iterator[Timing]:
    """Batches double until memory or real time runs out."""
    model, capacity = stepper.model, stepper.model.capacity
    for frames in dict.fromkeys((min(HALF_MINUTE, capacity.context), capacity.context)):
        most = min(capacity.sessions, capacity.pages // min(capacity.window, pages_for(frames + MAX_ROUNDS) + 1))
        for count in [*(2**power for power in range((most - 1).bit_length())), most]:
            calls = stepper.aged(count, frames)
            seconds = median_seconds(lambda: stepper.step(calls, [SILENT_FRAME] * len(calls)))  # noqa: B023
            stepper.close(*calls)
            read = model.step_bytes + count * frames * model.page_bytes / PAGE
            yield Timing(count, frames, seconds * 1000, read / bytes_per_s * 1000)
            if seconds > FRAME_S:
                break


def host_link(model: PersonaPlex) -> dict[str, float]:
    """Bytes a second, in each direction, if calls can be parked."""
    pages = range(1, 1 + min(model.capacity.host_pages, model.capacity.window))

    def copy(to_host: bool) -> None:
        model.start_moves([Move(page, page, to_host) for page in pages])
        model.finish_moves()

    ways = {"park": True, "restore": False} if pages else {}
    return {
        way: len(pages) * model.page_bytes / median_seconds(partial(copy, to_host)) for way, to_host in ways.items()
    }


def time_lone_step(stepper: Stepper) -> float:
    call = stepper.open(stepper.model.prepare("", None), mode="turn")
    stepper.prefill([call])
    return median_seconds(lambda: stepper.step([call], [SILENT_FRAME])) * 1000


def time_persona(stepper: Stepper) -> float:
    frames = min(PERSONA_FRAMES, stepper.model.capacity.context // 2)
    persona = Persona(voice_from_codes(np.random.default_rng(0).integers(0, CARD, (frames, CODES))).frames)

    def connect() -> None:
        call = stepper.open(persona, mode="turn")  # it has no prefix keys, so nothing is cached
        stepper.prefill([call])
        stepper.close(call)

    return median_seconds(connect) * 1000
