"""One call of an hour, faster than real time: memory and step time every ten minutes of it."""

import argparse
import asyncio
import statistics

import numpy as np
import psutil
import torch

from duplex import Engine


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="seeded:tiny")
    parser.add_argument("--minutes", type=int, default=60)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    noise = np.random.default_rng(0).normal(0, 0.05, 24_000).astype(np.float32)

    async with (
        Engine(arguments.model, max_sessions=1, detector="energy") as engine,
        engine.session(realtime=False) as session,
    ):

        async def send():
            for _ in range(arguments.minutes * 60):
                await session.send(noise)
            await session.end()

        sending, worker = asyncio.create_task(send()), engine._runtime.worker
        async for event in session:
            if event.type == "audio" and event.at_ms and event.at_ms % 600_000 == 0:
                megabytes = psutil.Process().memory_info().rss / 1e6
                step_ms = statistics.median(seconds for _, seconds in list(worker.core.stats.recent_steps)) * 1000
                print(
                    f"{event.at_ms // 60_000:3} min  {megabytes:6.1f} MB  {step_ms:.1f} ms a step",
                    flush=True,
                )
        await sending


if __name__ == "__main__":
    asyncio.run(main())
