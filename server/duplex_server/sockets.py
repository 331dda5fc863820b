"""A caller's socket, with the limits that every protocol shares."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.errors import DuplexError
from duplex.serving.line import Line

MAX_EVENTS = 750  # that wait for a caller's socket: 30 s or more of output
FLUSH_S = 2.0
MESSAGES_PER_S, MESSAGE_BURST = 1000, 5000  # a browser's audio thread, unbuffered, sends 375 a second
BYTES_PER_S, BYTE_BURST = 2 * 2**20, 40 * 2**20  # 192 kHz in float32 is 0.73 MiB a second


class Allowance:
    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._at = burst, time.monotonic()

    def spend(self, amount: float) -> float:
        """The seconds until it is no longer overdrawn, or 0."""
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._at) * self._per_second) - amount
        self._at = now
        return max(0, -self._left / self._per_second)


class Peer:
    def __init__(self, socket: WebSocket, idle_s: float) -> None:
        self.socket = socket
        self.realtime = True  # a caller who is not may send as fast as it likes, and is slowed instead of refused
        self._idle_s, self._count = idle_s, 0
        self._messages, self._bytes = Allowance(MESSAGES_PER_S, MESSAGE_BURST), Allowance(BYTES_PER_S, BYTE_BURST)
        self._active_at = time.monotonic()

    async def receive(self) -> str | bytes:
        self._count += 1
        if self._count % 8 == 0:
            await asyncio.sleep(0)  # messages that are already here must not keep other calls waiting
        message = await self.socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message.get("code", 1006))
        data: str | bytes = message["text"] if message.get("text") is not None else message["bytes"]
        self._active_at = time.monotonic()
        overdrawn = max(self._messages.spend(1), self._bytes.spend(len(data)) if self.realtime else 0)
        if overdrawn and self.realtime:
            raise DuplexError(
                "rate_limited", f"Input came too fast. The limits are {MESSAGES_PER_S} messages and 2 MiB a second."
            )
        if overdrawn:
            await asyncio.sleep(overdrawn)
        return data

    async def send(self, data: str | bytes) -> None:
        if not self.realtime:  # it may well have sent everything, and be waiting for the rest of the answer
            self._active_at = time.monotonic()
        try:
            await (self.socket.send_text(data) if isinstance(data, str) else self.socket.send_bytes(data))
        except RuntimeError:  # how Starlette and uvicorn say that the socket has already closed
            raise WebSocketDisconnect(1006) from None

    async def watch(self, line: Line) -> None:
        """Raise when the caller has been idle too long, or its call has failed and it is not reading the news."""
        while (left := self._active_at + self._idle_s - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await line.closing.wait_until(lambda: line.outbox.error)
            if line.outbox.error:
                await asyncio.sleep(FLUSH_S)
                raise line.outbox.error
        raise DuplexError("idle_timeout", f"Nothing was sent for {self._idle_s:g} s.")

    async def say_goodbye(self, last: str | bytes | None, code: int = 1000) -> None:
        """A last message and a close, without waiting long for a client that has stopped reading."""
        with contextlib.suppress(TimeoutError, WebSocketDisconnect, RuntimeError):
            async with asyncio.timeout(FLUSH_S):
                if last is not None:
                    await self.send(last)
                await self.socket.close(code)


async def first_to_finish(*work: Coroutine[Any, Any, None]) -> None:
    """Run coroutines until one returns or raises, and leave none of them behind."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
