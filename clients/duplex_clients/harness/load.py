"""Callers on the wall clock. The loop is open: a slow server does not slow them."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from duplex.errors import DuplexError
from duplex.frames import FRAME_S, SILENT_FRAME
from duplex.streaming.client import endpoint, hang_up
from duplex_clients.harness.dialects import Access, Chat, Dialect, Native, Realtime
from duplex_clients.harness.live import Live
from duplex_clients.harness.scenarios import SCENARIOS, Actor, Scenario, Speech
from duplex_clients.harness.trace import Trace
from duplex_clients.harness.twilio import Twilio

READY_WAIT_S = 60.0
TAIL_S = 2.0  # for the last frames
STAGGER_S = FRAME_S * 0.618  # the golden ratio spreads any number of callers evenly over a frame
STALL_EVERY_S = 5.0
DIALECTS: tuple[type[Dialect], ...] = (Chat, Realtime, Live, Twilio)


@dataclass(frozen=True)
class Load:
    url: str
    scenario: str = "steady"
    sessions: int = 1
    duration_s: float = 30
    playout_ms: float = 80
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)  # of each session
    speech: Speech = field(default_factory=Speech)
    api_key: str | None = field(default=None, repr=False)
    twilio_auth_token: str | None = field(default=None, repr=False)
    public_url: str | None = None


def dialect_for(url: str) -> type[Dialect]:
    """By the URL's path. With no known one, it is the address of a Duplex server."""
    path = urlsplit(endpoint(url)).path.removesuffix(Native.path)
    return next((each for each in DIALECTS if path.endswith(each.path)), Native)


def _clock() -> Callable[[], float]:
    """The loop's own, unless it is uvloop's, which stands still while callbacks run and would flatter the server."""
    loop = asyncio.get_running_loop()
    return loop.time if isinstance(loop, asyncio.BaseEventLoop) else time.monotonic


async def run_load(load: Load, progress: Callable[[list[Trace]], None] = lambda traces: None) -> list[Trace]:
    scenario, clock = SCENARIOS[load.scenario], _clock()
    traces: list[Trace] = []
    dialect_for(load.url)(Trace(clock()), {})  # a library that it lacks is one error, and not one for each caller

    async def caller(number: int) -> None:
        rng, left = random.Random(f"{load.seed} {number}"), load.duration_s
        await asyncio.sleep(number * STAGGER_S)
        while left > 0:
            seconds = rng.uniform(*scenario.call_s) if scenario.call_s else left
            seconds = left if left - seconds < 1 else seconds
            traces.append(trace := Trace(dialled=clock()))
            await Call(load, scenario, trace, rng).run(seconds)
            left -= seconds
            if trace.failure:
                return

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(caller(number)) for number in range(load.sessions)]
        while (await asyncio.wait(callers, timeout=0.5))[1]:
            progress(traces)
    return traces


class Call:
    def __init__(self, load: Load, scenario: Scenario, trace: Trace, rng: random.Random) -> None:
        self._load, self._scenario, self._trace, self._rng = load, scenario, trace, rng
        defaults: dict[str, Any] = {"mode": "turn", "barge_in": True} if scenario.takes_turns else {}
        dialect = dialect_for(load.url)
        if scenario.hesitates and dialect.asks_for_endpointing:
            defaults["endpointing"] = "semantic"
        self._dialect: Dialect = dialect(trace, defaults | load.options)
        self._clock = _clock()

    async def run(self, seconds: float) -> None:
        load, trace, dialect, socket = self._load, self._trace, self._dialect, None
        try:
            async with asyncio.timeout(READY_WAIT_S):
                socket = await dialect.connect(load.url, Access(load.api_key, load.twilio_auth_token, load.public_url))
                for message in dialect.opening():
                    await socket.send(message)
                while trace.ready is None:
                    dialect.take(await socket.recv(), self._clock())
            async with asyncio.timeout(seconds + READY_WAIT_S):
                await self._converse(socket, seconds)
        except DuplexError as error:
            trace.failure = f"{error.code}: {error.message[:200]}"
        except ConnectionClosed as closed:
            reason = closed.rcvd.reason[:60] if closed.rcvd else ""  # Twilio's protocol has no other place for it
            trace.failure = "dropped: the server closed the connection" + (reason and f" ({reason})")
            if reason and trace.ready is None:
                trace.failure = f"{reason}: the server refused the call"
        except TimeoutError:
            trace.failure = (
                "timeout: the server was never ready" if trace.ready is None else "timeout: it stopped reading"
            )
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            trace.failure = f"protocol: a message could not be understood ({type(error).__name__})"
        finally:
            trace.ended = self._clock()
            if socket:
                await hang_up(socket)

    async def _converse(self, socket: ClientConnection, seconds: float) -> None:
        speaking, listening = (
            asyncio.create_task(self._speak(socket, seconds)),
            asyncio.create_task(self._listen(socket)),
        )
        try:
            await asyncio.wait([speaking, listening], return_when=asyncio.FIRST_COMPLETED)
            if listening.done():
                listening.result()
            if not speaking.done():
                raise DuplexError("dropped", "the server ended the call early")
            speaking.result()
            if self._trace.continuous:
                if self._dialect.farewell:
                    await socket.send(self._dialect.farewell)
                if (await asyncio.wait([listening], timeout=TAIL_S))[0]:
                    listening.result()
        finally:
            speaking.cancel()
            listening.cancel()
            await asyncio.gather(speaking, listening, return_exceptions=True)

    async def _listen(self, socket: ClientConnection) -> None:
        while not self._dialect.done:
            self._dialect.take(await socket.recv(), self._clock())

    async def _speak(self, socket: ClientConnection, seconds: float) -> None:
        trace, scenario = self._trace, self._scenario
        assert trace.ready is not None
        frames, due = scenario.script(Actor(trace, self._load.speech, self._rng)), trace.ready
        blocked = 0.0
        for count in itertools.count(1):
            spoken, in_time = count * FRAME_S, count <= max(1, round(seconds / FRAME_S))
            # A caller who is still waiting stays on the line. Otherwise the slowest replies would never be counted.
            if not (in_time or (scenario.expects_replies(trace) and trace.awaits_reply(trace.sent[-1]))):
                return
            stalled = max(0, scenario.stall_s - spoken % STALL_EVERY_S) if spoken >= STALL_EVERY_S else 0
            due = max(due, trace.ready + spoken + stalled + self._rng.uniform(0, scenario.jitter_s))
            await asyncio.sleep(due - self._clock())
            trace.lateness.append(max(0, self._clock() - due - blocked))
            data = self._dialect.encode(next(frames) if in_time else SILENT_FRAME)
            trace.sent.append(due)
            before = self._clock()
            for message in data if isinstance(data, list) else [data]:
                await socket.send(message)
            # Time spent on a socket that the server is not reading is its delay, and not the harness's.
            blocked = max(0, blocked - FRAME_S) + (waited if (waited := self._clock() - before) > FRAME_S else 0)
