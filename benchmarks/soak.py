"""Good calls on every route, beside the callers of `extremes.py` and callers who send junk and drop their sockets.

The cascade's processes are killed meanwhile. No good call may be lost. The run has three rounds, and at rest after the
last the server may hold no more than it did after the first.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import time
from collections import Counter
from typing import NamedTuple

import httpx
import numpy as np
import psutil
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from benchmarks import extremes, neighbours
from duplex import DuplexError, DuplexSession
from duplex.frames import FRAME_S, FRAME_SAMPLES, SILENT_FRAME
from duplex_clients.harness.load import Call, Load
from duplex_clients.harness.scenarios import Scenario, Speech
from duplex_clients.harness.trace import Trace
from tests.support.relay import Relay
from tests.support.webrtc import Caller

ROUNDS = 3
SOCKETS = ("/v1/duplex", "/api/chat", "/v1/realtime", "/v1/live/sessions", "/v1/twilio")
SPEECH = Speech()
REPLY_S = 90  # a killed process has to load its model again, on a busy machine
SETTLE_S = 90  # for abandoned calls to expire, and killed processes to be replaced
MAX_GROWTH = 1.1  # of memory


def frames_of(pcm):
    return np.pad(pcm, (0, -len(pcm) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)


async def eventually(condition, seconds):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.1)


# Each kind of good call returns once it has been answered, or raises.


async def question_on(path, server, rng):
    """It asks once, and must hear an answer."""
    trace, question = Trace(dialled=time.monotonic()), frames_of(rng.choice(SPEECH.questions))
    script = Scenario(lambda actor: itertools.chain(question, itertools.repeat(SILENT_FRAME)))
    call = asyncio.create_task(Call(Load(server.url + path, speech=SPEECH), script, trace, rng).run(REPLY_S))

    def answered():
        return len(trace.sent) > len(question) and trace.last_sound > trace.sent[len(question)]

    try:
        await eventually(lambda: call.done() or answered(), 2 * REPLY_S)
    finally:
        call.cancel()
        await asyncio.wait([call])
    if trace.failure or not answered():
        code, _, message = (trace.failure or "no_answer").partition(": ")
        raise DuplexError(code, message)


async def resumed_call(server, rng):
    """It is cut off in the middle of its question. Every frame of the answer must come, in order."""
    async with (
        Relay(server.port) as relay,
        DuplexSession.connect(relay.url, realtime=False, prompt=f"You are agent {rng.randrange(20)}.") as session,
    ):
        question = frames_of(rng.choice(SPEECH.questions))
        for index, frame in enumerate([*question, *[SILENT_FRAME] * 30]):
            await session.send(frame)
            await asyncio.sleep(FRAME_S / 2)
            if index == 10:
                relay.cut()
        await session.end()
        async with asyncio.timeout(2 * REPLY_S):
            events = [event async for event in session]
    if error := next((event for event in events if event.type == "error"), None):
        raise DuplexError(error.code, error.message)
    indexes = [event.index for event in events if event.type == "audio"]
    if not indexes or indexes != list(range(len(indexes))):
        raise DuplexError("frames_lost", f"It got {len(indexes)}.")


async def webrtc_call(server, rng):
    async with Caller() as caller:
        if not (response := await caller.post(server)).is_success:
            raise DuplexError(response.json()["error"]["code"], response.text)
        await caller.accept(response.text)
        caller.say(rng.choice(SPEECH.questions))
        await eventually(lambda: caller.heard_s > 0.2 or caller.kinds("error"), REPLY_S)
        if not caller.heard_s:
            raise DuplexError("no_answer", str(caller.events[-1]))


GOOD_CALLS = {
    **{path: lambda server, rng, path=path: question_on(path, server, rng) for path in SOCKETS},
    "resumed": resumed_call,
    "WebRTC": webrtc_call,
}


class Held(NamedTuple):
    megabytes: int
    threads: int
    descriptors: int
    processes: int
    megabytes_in_children: int


class Soak:
    def __init__(self, server, pool):
        self.server, self.pool, self.rng = server, pool, random.Random(0)
        self.tally, self.lost = Counter(), []
        self._good_calls = itertools.cycle(GOOD_CALLS.items())

    async def round(self, seconds, kill_every_s):
        async def repeat(action):
            while not disturbing.done():
                await action()

        async def kill_now_and_then():
            while not (await asyncio.wait([disturbing], timeout=kill_every_s))[0]:
                self.kill()

        disturbing = asyncio.create_task(self.disturb(seconds))
        callers = (self.good_call, self.good_call, self.junk_call)
        await asyncio.gather(disturbing, kill_now_and_then(), *map(repeat, callers))

    async def good_call(self):
        name, call = next(self._good_calls)
        try:
            await call(self.server, self.rng)
            self.tally[f"answered on {name}"] += 1
        except (DuplexError, TimeoutError) as error:
            if getattr(error, "code", None) == "server_full":  # it never began
                self.tally["good calls refused"] += 1
            else:
                self.lost.append(f"{name}: {getattr(error, 'code', 'timeout')} {error}")
                print(f"Lost on {self.lost[-1]}", flush=True)
            await asyncio.sleep(1)

    async def junk_call(self):
        rng = self.rng
        self.tally["junk calls"] += 1
        with contextlib.suppress(WebSocketException, OSError):
            socket = await connect(self.server.url + rng.choice(SOCKETS), max_queue=None, proxy=None)
            try:
                options = {"mode": "turn", "greeting": "Hello."}
                await socket.send(json.dumps({"type": "start", "options": options, "resumable": rng.random() < 0.05}))
                for _ in range(rng.randint(0, 30)):
                    junk = [rng.randbytes(rng.randint(0, 9000)), b"\1OggS" + rng.randbytes(99), "{", '{"type":"x"}']
                    await socket.send(rng.choice(junk))
                    await asyncio.sleep(0.02)
            finally:
                socket.transport.abort()
        await asyncio.sleep(1)

    async def disturb(self, seconds):
        """Every case has its turn."""
        loop, until = asyncio.get_running_loop(), time.monotonic() + seconds
        for done, name in enumerate(extremes.CASES):
            await loop.run_in_executor(self.pool, neighbours.prepare, name)
            own_s = max(0.3, (until - time.monotonic()) / (len(extremes.CASES) - done))
            answers = await loop.run_in_executor(self.pool, neighbours.misbehave, name, self.server.port, own_s)
            self.tally["neighbours' messages"] += answers["sent"]
            if answers["internal_error"]:
                self.lost.append(f"{name}: internal_error")

    def kill(self):
        """The oldest of the server's own children, so that each has its turn."""
        if children := neighbours.family(self.server)[1:]:
            min(children, key=psutil.Process.create_time).kill()
            self.tally["processes killed"] += 1

    async def at_rest(self):
        def is_idle():
            with httpx.Client(base_url=self.server.http, trust_env=False, timeout=30) as http:
                return not http.get("/health").json()["calls"] and http.get("/ready").is_success

        await eventually(is_idle, SETTLE_S)
        await asyncio.sleep(12)  # for closed sockets to stop lingering
        main, *children = neighbours.family(self.server)
        own, theirs = main.memory_info().rss, sum(child.memory_info().rss for child in children)
        return Held(own // 10**6, main.num_threads(), main.num_fds(), len(children), theirs // 10**6)


def growth(first, last):
    return [
        f"{name} grew from {before} to {after}"
        for name, before, after in zip(Held._fields, first, last, strict=True)
        if after > before * (MAX_GROWTH if name.startswith("megabytes") else 1)
    ]


async def main(server, minutes, kill_every_s):
    with neighbours.neighbour_process() as pool:
        soak, held = Soak(server, pool), []
        for number in range(1, ROUNDS + 1):
            await soak.round(60 * minutes / ROUNDS, kill_every_s)
            held.append(await soak.at_rest())
            print(f"At rest after round {number}: {held[-1]}", flush=True)
    print(*(f"{count:8} {what}" for what, count in sorted(soak.tally.items())), sep="\n")
    untried = [f"no call was answered on {name}" for name in GOOD_CALLS if not soak.tally[f"answered on {name}"]]
    return [*soak.lost, *untried, *growth(held[0], held[-1])]


if __name__ == "__main__":
    from tests.support.cli import REAL, served

    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `duplex serve`.")
    parser.add_argument("--minutes", type=float, default=10, help="of calls; the rests add about two")
    parser.add_argument("--model", default="cascade", help="or seeded:tiny")
    parser.add_argument("--kill-every-s", type=float, default=45)
    arguments, flags = parser.parse_known_args()
    flags = [f"--model={arguments.model}", "--log-level=warning", *neighbours.FLAGS.get(arguments.model, []), *flags]
    # glibc then fills what it allocates. Otherwise the cache would seem to grow as its pages are first touched.
    with served("--max-sessions=24", *flags, command=REAL, OMP_NUM_THREADS=1, MALLOC_PERTURB_=1) as server:
        faults = asyncio.run(main(server, arguments.minutes, arguments.kill_every_s))
    for line, count in Counter(server.log[1:]).most_common(40):
        print(f"Logged {count:4} times: {line}", end="")
    faults += ["the server logged a traceback"] * any("Traceback" in line for line in server.log)
    print(*(f"Fault: {fault}" for fault in faults), "Failed." if faults else "Passed.", sep="\n")
    sys.exit(bool(faults))
