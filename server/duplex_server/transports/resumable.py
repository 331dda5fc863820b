"""The transport of /v1/duplex: one WebSocket after another, so that a call can outlive its socket."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from duplex.errors import DuplexError
from duplex.runtime.handle import CallHandle
from duplex.streaming import wire
from duplex.streaming.buffers import INBOX_ITEMS
from duplex.system.signal import Signal
from duplex_server.gateway import HungUp
from duplex_server.transports.base import FLUSH_S, Transport, first_to_finish
from duplex_server.transports.websocket import Socket

KEPT_MESSAGES = 1024  # sent, and not yet known to have arrived
DELIBERATE_CLOSES = (1000, 1001, 1009)

T = TypeVar("T")


class ResumableSocket(Transport):
    """Each side counts the other's messages, so that after a drop each knows what to send again.

    Between two sockets, `receive` and `send` just wait. The handler of each socket waits in `attend`.
    """

    running: asyncio.Task[None]  # its `run_call`
    _call: CallHandle

    def __init__(self, socket: Socket, start: wire.Start) -> None:
        super().__init__(socket.gateway)
        self._socket, self._encoding = socket, start.encoding
        self._token = secrets.token_urlsafe(24) if start.resumable is True else None
        self._up, self._closed = True, False
        self._successor: Socket | None = None
        self._changed = Signal()
        self._waiting: set[asyncio.Task[Any]] = set()  # on the socket
        self._received = self._sent = 0
        self._kept: deque[str | bytes] = deque(maxlen=KEPT_MESSAGES if self._token else 0)  # the latest that were sent
        self._unacknowledged = 0.0  # 1 is as many messages, or as much audio, as is worth an ack
        self._ack_due = asyncio.Event()

    async def connect(self, call: CallHandle) -> None:
        self._call, self._socket.limit.realtime, info = call, call.options.realtime, self.gateway.info
        self._bytes_per_ack = wire.sample_bytes(self._encoding) * call.options.input_rate * wire.ACK_SECONDS
        ready = {name: getattr(info, name) for name in ("precision", "device", "batch_invariant")}
        ready |= {"session_id": call.id, "model": info.name, "mode": call.options.mode}
        ready |= {"transcribes": call.setup.transcribed}
        if self._token:
            self.gateway.resumable[self._token] = self
        await self._socket.send(wire.message("ready", **ready, token=self._token, worker=self.gateway.name))

    async def receive(self) -> str | bytes:
        if self._unacknowledged >= 1:  # the last message has been dealt with by now
            self._unacknowledged = 0
            self._ack_due.set()
        while True:
            await self._wait_until_up()
            if (data := await self._unless_dropped(self._socket.receive())) is None:
                continue
            if (count := wire.acknowledged(data)) is not None:
                self._forget(count)
                continue
            self._received += 1
            audio = len(data) / self._bytes_per_ack if isinstance(data, bytes) else 0
            self._unacknowledged += max(1 / wire.ACK_MESSAGES, audio)
            return data

    async def send(self, data: str | bytes) -> None:
        await self._wait_until_up()
        self._kept.append(data)
        self._sent += 1
        await self._unless_dropped(self._socket.send(data))

    async def watch(self, hear: object) -> None:
        while True:
            with contextlib.suppress(HungUp):
                replaced = self._changed.wait_until(lambda: self._successor or not self._up)
                await first_to_finish(replaced, self._socket.watch(), self._acknowledge())
            self._drop()
            if not self._token or (not self._successor and await self._socket.close_code() in DELIBERATE_CLOSES):
                raise HungUp
            await self._resume()

    async def linger(self) -> None:
        """A client that has it all hangs up. One that was dropped may still resume."""
        while self._token:
            await self._wait_until_up()
            socket = self._socket
            await asyncio.sleep(FLUSH_S)
            if self._up and socket is self._socket:
                return

    async def close(self, last: Sequence[str | bytes], error: DuplexError | None) -> None:
        self.gateway.resumable.pop(self._token or "", None)
        try:
            await self._socket.close(last, error)
        finally:
            self._closed = True
            self._changed.notify()

    async def adopt(self, socket: Socket, received: Any) -> None:
        """Carry on over `socket`, and return when the call has done with it."""
        if type(received) is not int or not self._sent - len(self._kept) <= received <= self._sent:
            raise DuplexError("resume_failed", "The messages that were missed are no longer kept.")
        socket.limit.realtime = self._socket.limit.realtime
        self._forget(received)
        self._successor = socket
        self._changed.notify()
        await self.attend(socket)

    async def attend(self, socket: Socket) -> None:
        """Returns when the call has closed `socket`, and raises if the call has left it for another."""
        try:
            await self._changed.wait_until(lambda: self._closed or socket not in (self._successor, self._socket))
        except asyncio.CancelledError:
            self.running.cancel()
            raise
        if socket is self._socket:
            return
        if self._closed:
            raise DuplexError("resume_failed", "The call has just ended.")
        raise DuplexError("resumed_elsewhere", "The call was resumed over another connection.")

    async def _wait_until_up(self) -> None:
        if not self._up:
            await self._changed.wait_until(lambda: self._up)

    async def _unless_dropped(self, work: Awaitable[T]) -> T | None:
        """A socket that has been given up may never answer, so `_drop` cancels the wait. The task goes on."""
        task = asyncio.current_task()
        assert task
        self._waiting.add(task)
        try:
            return await work
        except HungUp:
            self._waiting.discard(task)
            self._drop()
        except asyncio.CancelledError:
            if task in self._waiting or task.uncancel():  # it is not ours, or not only ours
                raise
        finally:
            self._waiting.discard(task)
        return None

    def _drop(self) -> None:
        self._up = False
        while self._waiting:
            self._waiting.pop().cancel()
        self._changed.notify()

    async def _resume(self) -> None:
        self._call.set_away(True)
        try:
            await asyncio.wait_for(self._changed.wait_until(lambda: self._successor), self.gateway.settings.resume_s)
        except TimeoutError:
            raise HungUp from None
        assert self._successor
        self._socket, self._successor = self._successor, None
        self._changed.notify()
        self._call.set_away(False)
        with contextlib.suppress(HungUp):  # the next read finds that out too
            for data in [wire.message("resumed", messages=self._received), *self._kept]:
                await self._socket.send(data)
        self._up = True
        self._changed.notify()

    def _forget(self, received: int) -> None:
        while self._kept and self._sent - len(self._kept) < received:
            self._kept.popleft()

    async def _acknowledge(self) -> None:
        while await self._ack_due.wait():
            with contextlib.suppress(DuplexError):  # the call has ended, and its events will say so
                await self._call.wait_for_room(INBOX_ITEMS)
            self._ack_due.clear()
            await self._socket.send(wire.message("ack", messages=self._received))
