"""Model time in `turn` mode against `duplex` mode, on the same scripted conversation.

Each 10 s cycle is 4 s of the user, 4 s of the agent and 2 s of nobody. Seeded weights never stop talking, so
`max_turn_ms` ends each reply.
"""

import argparse
import asyncio

import numpy as np
import torch

from duplex import Engine
from duplex.frames import SAMPLE_RATE

USER_S, AGENT_S, IDLE_S = 4, 4, 2


def conversation(cycles):
    times = np.arange(USER_S * SAMPLE_RATE) / SAMPLE_RATE
    cycle = np.pad(0.3 * np.sin(2 * np.pi * 220 * times), (0, (AGENT_S + IDLE_S) * SAMPLE_RATE))
    return np.tile(cycle, cycles).astype(np.float32)


async def model_seconds(engine, mode, sessions, cycles, stagger_s):
    """Seconds of model time for each second of one call. Connecting is left out: it costs both modes the same."""
    options = {"mode": mode, "realtime": False, "max_turn_ms": AGENT_S * 1000, "seed": 1}
    runtime, calls = engine._runtime, [engine.session(**options) for _ in range(sessions)]
    await asyncio.gather(*(call.__aenter__() for call in calls))
    before = sum(runtime.worker.core.stats.seconds.values())

    async def talk(call, pcm):
        # A frame at a time on a shared timeline, or each `turn` call would rush ahead to its next reply.
        for frame in pcm.reshape(-1, 1920):
            await call.send(frame)
            await call._link.wait_for_room(1)
            await timeline.wait()
        await call.end()
        replies = [event async for event in call if event.type == "turn" and event.kind == "agent_started"]
        assert mode == "duplex" or len(replies) >= cycles

    timeline, whole = asyncio.Barrier(sessions), conversation(cycles)
    shifted = [np.roll(whole, round(i * stagger_s / 0.08) * 1920) for i in range(sessions)]
    await asyncio.gather(*map(talk, calls, shifted))
    return (sum(runtime.worker.core.stats.seconds.values()) - before) / (sessions * len(whole) / SAMPLE_RATE)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="seeded:small")
    parser.add_argument("--cycles", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    engine = await Engine(arguments.model, max_sessions=8, detector="energy").__aenter__()
    for sessions, stagger_s, label in ((1, 0, "1 call"), (8, 0, "8 calls in unison"), (8, 0.72, "8 calls, staggered")):
        duplex, turn = [
            await model_seconds(engine, mode, sessions, arguments.cycles, stagger_s) for mode in ("duplex", "turn")
        ]
        print(f"{label:20} duplex {duplex:.3f} s/s  turn {turn:.3f} s/s  ratio {turn / duplex:.2f}")
    await engine.__aexit__()


if __name__ == "__main__":
    asyncio.run(main())
