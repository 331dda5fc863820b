"""Turns that are cut against the delay at true ends, for semantic endpointing beside plain silence.

The folder has one recording for each turn, with over 2 s of quiet after it, and `turns.json`:

    [{"file": "one.flac", "speech_end_s": 2.95, "true_end": true}, ...]

A turn is cut if it is ended before `speech_end_s`. `true_end` says that a reply was due, so the delay counts.
A turn may also have `agent_before`, which the agent says first, and its `speaker`.
"""

import argparse
import asyncio
import json
import statistics
import time
from pathlib import Path

from duplex import Engine, TurnEvent
from duplex.commands import Barrier
from duplex.engine import runtime_of
from duplex.frames import FRAME_S, FRAME_SAMPLES, SILENT_FRAME
from duplex.streaming.files import AudioFile
from tests.support.scripted import ScriptedModel

GIVE_UP_S = 5


async def ended_live(session, frames):
    """Seconds on the wall clock from the recording's start to the end of its first turn, so compute is included."""

    async def speak():
        for count, frame in enumerate(frames, 1):
            await asyncio.sleep(started + count * FRAME_S - time.monotonic())
            await session.send(frame)
        await session.end()

    started = time.monotonic()
    speaking = asyncio.create_task(speak())
    try:
        async for event in session:
            if is_end(event):
                return time.monotonic() - started
    finally:
        speaking.cancel()


async def ended_offline(session, frames):
    """The same on the recording's own timeline. A barrier comes back after the events of the frame before it."""
    for count, frame in enumerate(frames, 1):
        await session.send(frame)
        await session._link.command(Barrier())
        while not isinstance(event := await session._link.receive(), Barrier):
            if is_end(event):
                return count * FRAME_S


def is_end(event):
    return isinstance(event, TurnEvent) and event.kind == "user_ended"


async def measure(engine, turns, live, **options):
    """The turns that were cut, the delays in ms at the true ends of the rest, and the turns that were not heard."""
    cut, delays, unheard = [], [], []
    for turn in turns:
        async with engine.session(mode="turn", auto_respond=False, realtime=live, **options) as session:
            if asked := turn.get("agent_before"):
                await session.say(asked, wait=True)
            ended_s = await (ended_live if live else ended_offline)(session, turn["frames"])
        if ended_s is None:
            unheard.append(turn["file"])
        elif ended_s < turn["speech_end_s"]:
            cut.append(turn["file"])
        elif turn["true_end"]:
            delays.append((ended_s - turn["speech_end_s"]) * 1000)
    return cut, delays, unheard


def read_turns(folder):
    turns = json.loads((folder / "turns.json").read_text())
    for turn in turns:
        pcm = AudioFile(folder / turn["file"]).read()
        frames = list(pcm[: len(pcm) - len(pcm) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES))
        turn["frames"] = frames + [SILENT_FRAME] * (round((turn["speech_end_s"] + GIVE_UP_S) / FRAME_S) - len(frames))
    return turns


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--turn-model")
    parser.add_argument("--transcriber", help="without one, no words are used")
    parser.add_argument("--silence", type=int, nargs="*", default=[480, 640, 800, 1200, 1760], metavar="MS")
    parser.add_argument("--semantic", type=int, nargs="*", default=[320, 480, 960], metavar="SHORTEST_MS")
    parser.add_argument("--live", action="store_true", help="in real time, so that delays include compute")
    parser.add_argument("--names", action="store_true", help="list the turns that were cut")
    arguments = parser.parse_args()
    turns, words = read_turns(arguments.folder), bool(arguments.transcriber)
    detectors = {"turn_model": arguments.turn_model, "transcriber": arguments.transcriber}
    async with Engine(ScriptedModel(), **detectors) as engine:  # it is never asked to speak
        by = runtime_of(engine).backends.turn_model.capabilities(words).ends_turns_by
        by += " and words" if words and by == "model" else ""
        rows = [(f"silence, {ms} ms", {"endpointing": "vad", "silence_ms": ms}) for ms in arguments.silence]
        for ms in arguments.semantic:
            rows.append((f"{by}, {ms} ms or more", {"endpointing": "semantic", "silence_ms": ms, "transcribe": words}))
        print(f"| Ended by | Cut, of {len(turns)} | True ends | Mean delay, ms | Quartiles | Longest |")
        print("|---|---|---|---|---|---|")
        for label, options in rows:
            cut, delays, unheard = await measure(engine, turns, arguments.live, **options)
            low, _, high = statistics.quantiles(delays) if len(delays) > 1 else [float("nan")] * 3
            mean = statistics.fmean(delays or [float("nan")])
            spread = f"{mean:.0f} | {low:.0f} to {high:.0f} | {max(delays, default=float('nan')):.0f}"
            print(f"| {label} | {len(cut)} | {len(delays)} | {spread} |", *cut * arguments.names, flush=True)
            if unheard:
                print("No speech was found in", *unheard)


if __name__ == "__main__":
    asyncio.run(main())
