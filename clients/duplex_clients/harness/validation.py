"""Whether a server's output was right, however fast it was."""

import asyncio
import dataclasses
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from duplex import AudioEvent, DuplexError, DuplexSession
from duplex.frames import FRAME_S
from duplex_clients.harness.load import STAGGER_S, Load, run_load
from duplex_clients.harness.scenarios import Scenario
from duplex_clients.harness.trace import Trace

MODEL_DELAY_FRAMES = 3  # Moshi's server drops its first input, and its model and Opus each hold one back
ONSET_SLACK_S = 0.5
PROBE_WAIT_S = 300.0
LOADED_S = 1.0  # a quick model can finish a probe between two of the others' frames, so it is repeated for this long


def faults(trace: Trace, scenario: Scenario, has_turn_events: bool) -> set[str]:
    if trace.failure:
        return {trace.failure}
    of_speech = _speech_faults(trace, scenario) if has_turn_events else ()
    return {*_frame_faults(trace, scenario), *_boundary_faults(trace), *of_speech}


def _frame_faults(trace: Trace, scenario: Scenario) -> Iterator[str]:
    numbered = [output for output in trace.outputs if output.number is not None]
    indexes = [output.number or 0 for output in numbered]
    if len(set(indexes)) < len(indexes):
        yield "repeated: an output frame came twice"
    elif indexes != sorted(indexes):
        yield "reordered: output frames came out of order"
    # A server may drop the frames that were still queued when it was interrupted.
    cuts = {each.outputs_before for each in trace.boundaries if each.event.kind == "interrupted"}
    ordered = sorted(set(indexes))
    if any(b - a > 1 and at not in cuts for at, (a, b) in enumerate(zip([-1, *ordered], ordered, strict=False))):
        yield "lost: an output frame is missing"
    if "speech_dropped" in trace.warnings:
        yield "lost: the server dropped speech to catch up"

    if not trace.outputs and trace.continuous:
        yield "lost: no audio came back"
    elif trace.continuous and not scenario.stall_s:  # after a stall, skipping silence is the right thing to do
        if numbered:
            missing = len(set(range(len(trace.sent))) - {output.input_index for output in numbered})
            missing = 0 if cuts else missing
        else:
            missing = len(trace.sent) - MODEL_DELAY_FRAMES - round(sum(out.seconds for out in trace.outputs) / FRAME_S)
        if missing > 0:
            yield "lost: input frames were skipped or never answered"


def _boundary_faults(trace: Trace) -> Iterator[str]:
    open_turns: dict[str, int] = {}
    agent_turns: dict[int, list[int]] = {}  # the outputs that each spans
    latest = 0
    for _, event, outputs_before in trace.boundaries:
        role, _, change = event.kind.partition("_")
        if change == "started":
            legal, latest = role not in open_turns and event.turn_id > latest, event.turn_id
            open_turns[role] = event.turn_id
        elif change == "ended":
            legal = open_turns.pop(role, None) == event.turn_id
        else:
            legal = event.turn_id in agent_turns
        if not legal:
            yield f"boundary: {event.kind[:30]} came when it could not"
            return
        if event.kind == "agent_started":
            agent_turns[event.turn_id] = [outputs_before, len(trace.outputs)]
        elif event.kind == "agent_ended":
            agent_turns[event.turn_id][1] = outputs_before

    for at, output in enumerate(trace.outputs):
        if output.turn_id is None:
            outside = output.number is not None and not trace.continuous
        else:
            outside = at not in range(*agent_turns.get(output.turn_id, [0, 0]))
        if outside:
            yield "boundary: audio came outside the agent's turn"
            return


def _speech_faults(trace: Trace, scenario: Scenario) -> Iterator[str]:
    if scenario.stall_s or trace.ready is None or not trace.server:  # made-up silence shifts the server's timeline
        return
    starts = [trace.ready + each.event.at_ms / 1000 for each in trace.boundaries if each.event.kind == "user_started"]
    if any(not any(mark.start - ONSET_SLACK_S <= at <= mark.end for mark in trace.marks) for at in starts):
        yield "boundary: a user's turn began where nobody spoke"
    if not starts and any(mark.end + 2 < trace.sent[-1] for mark in trace.marks):
        yield "boundary: the caller's speech opened no turn"


async def determinism(load: Load, server: dict[str, str]) -> dict[str, Any]:
    """A call alone, then the same among other callers. Audio stands for the codes that made it.

    A server that claims to be batch invariant must repeat a sampled call bit for bit. Any other gets a greedy one.
    """
    exact = "batch_invariant" in server
    choices = {"seed": load.seed % 2**64} if exact else {"greedy": True}

    async def probe() -> list[AudioEvent]:
        options = {**load.options, "mode": "duplex", **choices, "realtime": False}
        async with (
            asyncio.timeout(PROBE_WAIT_S),
            DuplexSession.connect(load.url, api_key=load.api_key, **options) as session,
        ):
            await session.send(load.speech.interruption)
            await session.end()
            return [event async for event in session if isinstance(event, AudioEvent)]

    others = dataclasses.replace(load, scenario="steady", sessions=max(1, load.sessions - 1), duration_s=PROBE_WAIT_S)
    crowd = None
    try:
        alone = await probe()
        crowd = asyncio.create_task(run_load(others))
        await asyncio.sleep(1 + others.sessions * STAGGER_S)
        loaded, until = [], time.monotonic() + LOADED_S
        while time.monotonic() < until:
            loaded.append(await probe())
    except (DuplexError, TimeoutError) as error:
        return {"checked": False, "reason": str(error)[:200] or "The call timed out."}
    finally:
        if crowd:
            crowd.cancel()
            await asyncio.wait([crowd])
    agreeing, frames = min(_agreeing(alone, repeat, exact) for repeat in loaded), max(map(len, [alone, *loaded]))
    required = exact or (server.get("precision") == "float32" and server.get("device", "cpu") == "cpu")
    return {"checked": True, "required": required, "exact": exact, "agreeing_frames": agreeing, "frames": frames}


def _agreeing(first: list[AudioEvent], second: list[AudioEvent], exact: bool) -> int:
    """How many frames come before the first that differs."""
    alike = np.array_equal if exact else partial(np.allclose, atol=1e-3)
    same = [
        a._trace.piece == b._trace.piece and a.pcm.shape == b.pcm.shape and alike(a.pcm, b.pcm)
        for a, b in zip(first, second, strict=False)
    ]
    return [*same, False].index(False)
