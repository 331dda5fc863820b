"""A core in its own process, on a device that costs nothing: its CPU time for a row, and what the boundary adds.

The model is PersonaPlex with its network taken out, so all of the host's work for a row is there. The callers are
`duplex check`'s, in a front end that does nothing else. Each has a cache of about 2,000 frames.
"""

import argparse
import asyncio
import math
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from duplex.check.callers import Caller, recorded_speech
from duplex.core.messages import Failed, Open
from duplex.core.service import CoreService
from duplex.frames import FRAME_S, FRAME_SAMPLES
from duplex.models.personaplex.load import load_plain
from duplex.models.personaplex.network import StepOutputs
from duplex.models.personaplex.runner import Runner, bucket_sizes, piggyback_sizes
from duplex.options import EngineOptions, SessionOptions
from duplex.prefill.columns import PAD, STREAMS
from duplex.runtime.cores import RemoteCores
from duplex.scheduler.costs import Cost, Costs

FRONT_ENDS, GATHER_S = 6, 0.004  # so many connections, each with a batch this often
WARM_UP_S = 12


@torch.inference_mode()
def run_core(address, step_s):
    torch.set_num_threads(1)
    model = load_plain("seeded:tiny", EngineOptions(device="cpu", max_sessions=256, cache_gb=4, cache_bits=8)).model
    network, packed = model.network, torch.full((257, FRAME_SAMPLES + STREAMS), float(PAD))
    network.step = lambda ops, memory, inputs, others: StepOutputs(packed[: len(inputs.pcm) + 1], [])
    network.prefill = lambda *arguments: None
    model.encode_segments = lambda state, segments, pcm: np.zeros((len(pcm) // FRAME_SAMPLES, 8), np.int64)
    runner = model.runner = Runner(network, model.memory, model.runner.ops, None, bucket_sizes(256))
    runner.add_piggybacks(piggyback_sizes(model.capacity))
    launch = runner.launch

    def launch_on_device(*arguments):
        wait, ends = launch(*arguments), time.monotonic() + step_s
        return lambda: (time.sleep(max(0, ends - time.monotonic())), wait())[1]

    runner.launch, free = launch_on_device if step_s else launch, [Cost(1e-4, 1e-7) for _ in range(3)]
    model.costs = Costs(Cost(step_s, 1e-7), *free, 0, bool(step_s), runner.sizes, runner.piggybacks, core=1e-6)
    model.costs.handling_seconds = no_time  # so that admission takes them all on any machine
    CoreService(model, address).run()


def no_time(rows):
    return 0


async def measure(address, pid, mode, calls, seconds):
    """The core's seconds for a row, and for each step how much longer the front end waited than the model took."""
    links, rng, speech = [], random.Random(0), list(recorded_speech()[:25])
    callers, sent_at, waits, rows = {}, {}, [], 0

    def take(reports):
        nonlocal rows
        for report in reports:
            assert not isinstance(report, Failed), report.error
            caller = callers[report.call_id]
            caller.ready |= report.ready
            if result := report.result:
                caller.stepping, rows = False, rows + 1
                waits.append(time.monotonic() - sent_at[caller.id] - (result.ended - result.started))

    for _ in range(FRONT_ENDS):
        links.append(await asyncio.to_thread(RemoteCores, [address]))
        await links[-1].start(take)
    persona = await asyncio.to_thread(links[0].prepare, "a " * 1000, None)
    for index in range(calls):
        caller = callers[str(index)] = Caller(str(index), mode, speech, rng)
        caller.next_frame = time.monotonic() + 1 + rng.uniform(0, FRAME_S)
        links[index % FRONT_ENDS].receive([Open(caller.id, persona, SessionOptions(mode=mode))])

    async def front_end(link, own):
        await asyncio.sleep(rng.uniform(0, GATHER_S))
        while True:
            now, requests = time.monotonic(), []
            for caller in [each for each in own if each.ready and not each.stepping and each.next_frame <= now]:
                requests += filter(None, [next(caller.requests)])
                sent_at[caller.id], caller.next_frame = now, caller.next_frame + FRAME_S
            link.receive(requests)
            await asyncio.sleep(GATHER_S)

    tasks = [asyncio.create_task(front_end(link, [*callers.values()][i::FRONT_ENDS])) for i, link in enumerate(links)]
    await asyncio.sleep(WARM_UP_S if mode == "turn" else 3)
    rounds = []
    for _ in range(3):
        before, rows, waits = sum(psutil.Process(pid).cpu_times()[:2]), 0, []
        await asyncio.sleep(seconds)
        rounds.append(((sum(psutil.Process(pid).cpu_times()[:2]) - before) / rows, np.percentile(waits, [50, 99])))
    assert not any(task.done() for task in tasks)
    return rounds


def run(mode, calls, step_s, seconds):
    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "core")
        (core := multiprocessing.get_context("spawn").Process(target=run_core, args=(address, step_s))).start()
        try:
            while core.is_alive() and not address.exists():
                time.sleep(0.1)
            return asyncio.run(measure(address, core.pid, mode, calls, seconds))
        finally:
            core.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5, help="for each of three rounds")
    parser.add_argument(
        "--only", nargs="+", choices=["duplex", "turn", "boundary"], default=["duplex", "turn", "boundary"]
    )
    given = parser.parse_args()
    for mode, calls in (("duplex", 128), ("turn", 256)):
        if mode in given.only:
            times = ", ".join(f"{math.ceil(row_s * 1e6)}" for row_s, _ in run(mode, calls, 0.025, given.seconds))
            print(f"{calls} {mode} calls, with steps of 25 ms: {times} µs of the core's for each row", flush=True)
    if "boundary" in given.only:
        waits = ", ".join(
            f"{p50 * 1000:.1f} and {p99 * 1000:.1f}" for _, (p50, p99) in run("duplex", 100, 0, given.seconds)
        )
        print(f"100 duplex calls, there and back: {waits} ms at the median and at p99")


if __name__ == "__main__":
    main()
