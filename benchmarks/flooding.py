"""Callers who send as fast as a server on loopback takes it, and count how they are answered."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from tests.support.webrtc import Caller


class Raw(bytes):
    """Written to the socket as it is."""


def outcome(data):
    """A short name for a message from the server, if it says how the input was taken."""
    if isinstance(data, bytes):
        return "error" if data[:1] == b"\5" else None
    if data.startswith(('{"type": "error"', '{"type": "fatal"')):
        fields = json.loads(data)
        return fields.get("error", fields)["code"]
    return "ready" if data.startswith('{"type": "ready"') else None


@dataclass(frozen=True)
class Socket:
    """Sends `opening`, then `messages` again and again. Whenever the call ends, it calls again."""

    path: str
    messages: Callable[[], list] = list
    opening: Callable[[], list] = list
    stay_s: float | None = None  # then it hangs up
    callers: int = 1

    def prepare(self):
        self.opening()
        return self.messages()

    async def call(self, port, messages, tally):
        try:
            async with asyncio.timeout(self.stay_s):
                await self._talk(port, messages, tally)
        except InvalidStatus as refusal:
            tally[refusal.response.status_code] += 1
        except (WebSocketException, OSError):
            pass

    async def _talk(self, port, messages, tally):
        socket = await connect(f"ws://127.0.0.1:{port}{self.path}", max_size=None, ping_interval=None, proxy=None)
        tally["calls"] += 1
        reading = asyncio.create_task(self._read(socket, tally))
        try:
            for data in itertools.chain(self.opening(), itertools.cycle(messages)):
                if isinstance(data, Raw):
                    async with socket.send_context():
                        socket.transport.write(data)
                else:
                    await socket.send(data)
                tally["sent"] += 1
                await asyncio.sleep(0)
            await reading
        finally:
            reading.cancel()
            socket.transport.abort()

    async def _read(self, socket, tally):
        with contextlib.suppress(ConnectionClosed):
            async for data in socket:
                if name := outcome(data):
                    tally[name] += 1
                if name == "ready" and not self.stay_s and self.messages is list:
                    return  # the opening was the point


@dataclass(frozen=True)
class Request:
    """One HTTP request, again and again on a connection that is kept open."""

    build: Callable[[], bytes]
    callers: int = 1

    def prepare(self):
        return self.build()

    async def call(self, port, request, tally):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    writer.write(request)
                    tally["sent"] += 1
                    head = (await reader.readuntil(b"\r\n\r\n")).lower()
                    tally[int(head.split()[1])] += 1
                    await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 2**20))
        finally:
            writer.transport.abort()


@dataclass(frozen=True)
class Channel:
    """A WebRTC call that repeats one event. With None for the event, it sends the shortest RTP packets."""

    build: Callable[[], str | None]
    callers: int = 1

    def prepare(self):
        return self.build()

    async def call(self, port, event, tally):
        async with Caller() as caller:
            response = await caller.post(SimpleNamespace(http=f"http://127.0.0.1:{port}"))
            tally[response.status_code] += 1
            if response.is_success:
                await caller.accept(response.text)
            with contextlib.suppress(ConnectionError):
                while caller.mailbox.readyState == "open":
                    if event is None:
                        await caller.ice._send(b"\x80" * 20)
                    elif caller.channel.bufferedAmount < 2**16:
                        caller.channel.send(event)
                    tally["sent"] += 1
                    await asyncio.sleep(0.002)  # just within the limit on packets


def offer():
    async def make():
        async with Caller() as caller:
            return caller.offer.encode()

    with ThreadPoolExecutor(1) as thread:  # this one may have an event loop running
        return thread.submit(asyncio.run, make()).result()


async def run(case, port, seconds, prepared=None):
    """Returns a count of what was sent and of how it was answered."""
    tally, prepared, until = Counter(), prepared or case.prepare(), time.monotonic() + seconds

    async def repeat():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while time.monotonic() < until:
                    await case.call(port, prepared, tally)

    await asyncio.gather(*(repeat() for _ in range(case.callers)))
    return tally
