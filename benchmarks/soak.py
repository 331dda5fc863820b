"""Good callers beside callers who drop their sockets and send junk. Nothing may grow, and no good frame may be lost."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import time

import httpx
import numpy as np
import psutil
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from duplex import DuplexError, DuplexSession
from duplex.frames import FRAME_S
from duplex_clients.harness.scenarios import Speech
from tests.support.cli import REAL, served
from tests.support.relay import Relay

SPEECH = np.tile(Speech().interruption, 4)
RESUME_S = 32  # for abandoned calls to expire


async def good_caller(server, rng, tally):
    """Every frame must come back. Half of these calls are cut in the middle, and resume."""
    frames, cut_at = rng.randint(20, 120), rng.choice([None, 10])
    async with (
        Relay(server.port) as relay,
        DuplexSession.connect(relay.url, realtime=False, prompt=f"Persona {rng.randrange(20)}") as session,
    ):
        for i, frame in enumerate(SPEECH[: frames * 1920].reshape(-1, 1920)):
            await session.send(frame)
            await asyncio.sleep(FRAME_S)
            if i == cut_at:
                relay.cut()
        await session.end()
        indexes = [event.index async for event in session if event.type == "audio"]
    tally["good calls"] += 1
    tally["broken good calls"] += indexes != list(range(frames + 1))


async def bad_caller(server, rng, tally):
    tally["bad calls"] += 1
    with contextlib.suppress(WebSocketException, OSError):
        socket = await connect(server.url + rng.choice(["/v1/duplex", "/api/chat", "/v1/realtime"]), max_queue=None)
        try:
            start = {"type": "start", "options": {"mode": "turn", "greeting": True}, "resumable": rng.random() < 0.1}
            await socket.send(json.dumps(start))
            for _ in range(rng.randint(0, 30)):
                await socket.send(
                    rng.choice(
                        [rng.randbytes(rng.randint(0, 9000)), b"\1OggS" + rng.randbytes(99), "{", '{"type":"x"}']
                    )
                )
                await asyncio.sleep(0.02)
        finally:
            socket.transport.abort()
    await asyncio.sleep(0.5)


def resources(server):
    process, metrics = psutil.Process(server.process.pid), httpx.get(f"{server.http}/metrics").text
    pages = next(line.split()[1] for line in metrics.splitlines() if line.startswith('duplex_pages_used{place="device'))
    calls = httpx.get(f"{server.http}/health").json()["calls"]
    held = f"{process.memory_info().rss / 1e6:.0f} MB, {process.num_threads()} threads, {process.num_fds()} files"
    return f"{held}, {pages} pages, {calls} calls"


async def soak(server, minutes):
    tally, until = (
        dict.fromkeys(("good calls", "broken good calls", "refusals", "bad calls"), 0),
        time.monotonic() + 60 * minutes,
    )

    async def repeat(caller, seed):
        rng = random.Random(seed)
        while time.monotonic() < until:
            try:
                await caller(server, rng, tally)
            except DuplexError as error:
                tally["refusals" if error.retry_after else "broken good calls"] += 1
                await asyncio.sleep(1)

    callers = asyncio.gather(*(repeat(caller, i) for i, caller in enumerate([good_caller] * 4 + [bad_caller] * 2)))
    for minute in itertools.count(1):
        if (await asyncio.wait([callers], timeout=60))[0]:
            break
        print(f"{minute:3} min: {resources(server)}", flush=True)
    await callers
    await asyncio.sleep(RESUME_S)
    print(f"At rest: {resources(server)}\n{tally}")
    return tally["broken good calls"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    # glibc then fills what it allocates. Otherwise the cache would seem to grow as its pages are first touched.
    variables = {"OMP_NUM_THREADS": 1, "MALLOC_PERTURB_": 1}
    with served("--model=seeded:tiny", "--max-sessions=24", "--log-level=warning", command=REAL, **variables) as server:
        broken = asyncio.run(soak(server, minutes))
    print("".join(server.log[1:]), end="")
    sys.exit(bool(broken or server.log[1:]))
