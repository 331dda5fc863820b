"""/v1/duplex, our own protocol: JSON for control, and binary audio. A call can outlive its socket."""

import asyncio
import contextlib
import secrets
from collections import deque
from typing import Any

from starlette.websockets import WebSocket

from duplex.errors import DuplexError
from duplex.events import WireEvent
from duplex.hosting import HostedSession
from duplex.options import Mode
from duplex.streaming import wire
from duplex.streaming.buffers import INBOX_ITEMS, Signal
from duplex.streaming.reading import pieces, read_json
from duplex.system.share import metered
from duplex_server.gateway import Gateway, HungUp
from duplex_server.transports.websocket import FLUSH_S, Peer, Protocol, first_to_finish

# Acks stop at INBOX_ITEMS. This leaves room for a client's whole window beyond that, so the socket is always read.
MAX_ITEMS = INBOX_ITEMS + wire.WINDOW_MESSAGES + 128
KEPT_MESSAGES = 1024  # sent, and not yet known to have arrived
DELIBERATE_CLOSES = (1000, 1001, 1009)


async def serve_native(peer: Peer, gateway: Gateway) -> None:
    try:
        first = await asyncio.wait_for(peer.receive(), gateway.settings.handshake_s)
    except TimeoutError:
        raise DuplexError("timeout", f"No start message came within {gateway.settings.handshake_s:g} s.") from None
    opening = wire.decode_opening(await read_json(first) if isinstance(first, str) else {"type": "audio"})
    if isinstance(opening, wire.Resume):
        call: NativeCall | None = gateway.resumable.get(str(opening.token))
        if call is None:
            raise DuplexError("resume_failed", "The call is gone: it ended, waited too long, or its server stopped.")
        return await call.adopt(peer, opening.received)

    opened: asyncio.Future[NativeCall] = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(metered(_run_call(peer, gateway, opening, opened)))
    try:
        either: list[asyncio.Future[Any]] = [opened, task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        task.cancel()
        raise
    await (opened.result().attend(peer) if opened.done() else task)


async def _run_call(peer: Peer, gateway: Gateway, start: wire.Start, opened: "asyncio.Future[NativeCall]") -> None:
    """In a task of its own, so that the first socket's handler can return when another socket takes over."""
    async with gateway.call(wire.PATH, start.options, MAX_ITEMS) as session:
        peer.realtime = session.options.realtime
        token = secrets.token_urlsafe(24) if start.resumable is True else None
        info = gateway.host.info
        ready = {
            "session_id": session.id,
            "model": info.name,
            "precision": info.precision,
            "device": info.device,
            "batch_invariant": info.batch_invariant,
            "mode": session.options.mode,
        }
        await peer.send(wire.message("ready", **ready, token=token, worker=gateway.name))
        call = NativeCall(peer, session, start.encoding, gateway.settings.resume_s if token else 0)
        opened.set_result(call)
        if token:
            gateway.resumable[token] = call
        try:
            await call.run()
        finally:
            gateway.resumable.pop(token or "", None)


def _mode(socket: WebSocket, default: Mode) -> Mode | None:
    """Options come after the handshake. With no hint in the URL, assume the mode that is easier to admit."""
    if "worker" in socket.query_params:  # only a resume names one
        return None
    modes: dict[str, Mode] = {"default": default, "duplex": "duplex"}
    return modes.get(socket.query_params.get("mode", ""), "turn")


PROTOCOL = Protocol(serve_native, wire.fatal, _mode)


class NativeCall:
    """Each side counts the other's messages, so that after a drop each knows what to send again.

    Make it in the task that will `run` it. The handler of each of its sockets waits in `attend`.
    """

    def __init__(self, peer: Peer, session: HostedSession, encoding: str, resume_s: float) -> None:
        self._peer, self._session, self._encoding, self._resume_s = peer, session, encoding, resume_s
        self._bytes_per_s = wire.sample_bytes(encoding) * session.options.input_rate
        self._received = self._sent = 0
        self._kept: deque[str | bytes] = deque(maxlen=KEPT_MESSAGES if resume_s else 0)  # the latest that were sent
        self._handling: asyncio.Future[None] | None = None
        self._ack_due = asyncio.Event()
        self._successor: Peer | None = None
        self._changed = Signal()
        task = asyncio.current_task()
        assert task
        self._task: asyncio.Task[None] = task
        task.add_done_callback(lambda _: self._changed.notify())

    async def run(self) -> None:
        try:
            while not await self._talk():
                await self._await_successor()
        finally:
            if self._handling:
                self._handling.cancel()

    async def adopt(self, peer: Peer, received: Any) -> None:
        """Carry on over `peer`, and return when the call has done with it."""
        if type(received) is not int or not self._sent - len(self._kept) <= received <= self._sent:
            raise DuplexError("resume_failed", "The messages that were missed are no longer kept.")
        peer.realtime = self._peer.realtime
        self._forget(received)
        self._successor = peer
        self._changed.notify()
        await self.attend(peer)

    async def attend(self, peer: Peer) -> None:
        """End as the call does, or sooner if another socket takes over from `peer`."""
        try:
            await self._changed.wait_until(lambda: self._task.done() or peer not in (self._successor, self._peer))
        except asyncio.CancelledError:
            self._task.cancel()
            raise
        if peer is self._peer:
            return await self._task
        if not self._task.done():
            raise DuplexError("resumed_elsewhere", "The call was resumed over another connection.")
        raise DuplexError("resume_failed", "The call has just ended.")

    def _forget(self, received: int) -> None:
        while self._kept and self._sent - len(self._kept) < received:
            self._kept.popleft()

    async def _talk(self) -> bool:
        """Returns whether the call is over, as opposed to its socket."""
        replaced = self._changed.wait_until(lambda: self._successor)  # the client may notice a drop before we do
        try:
            await first_to_finish(
                self._write(), self._read(), self._acknowledge(), self._peer.watch(self._session), replaced
            )
        except HungUp:
            if not self._resume_s or await self._peer.close_code() in DELIBERATE_CLOSES:
                raise
            return False
        return not self._successor

    async def _await_successor(self) -> None:
        self._session.suspend(True)  # so that the caller misses nothing, and does not come back to stale audio
        try:
            async with asyncio.timeout(self._resume_s):
                await first_to_finish(self._changed.wait_until(lambda: self._successor), self._session.failure())
        except TimeoutError:
            raise HungUp from None
        if self._successor is None:
            raise await self._session.failure()
        self._peer, self._successor = self._successor, None
        self._changed.notify()
        self._session.suspend(False)
        if self._handling and not (await asyncio.wait([self._handling], timeout=self._resume_s))[0]:
            raise DuplexError("resume_failed", "The call was cut off in the middle of a long message.")
        with contextlib.suppress(HungUp):  # the next read finds that out too
            await self._peer.send(wire.message("resumed", messages=self._received))
            for data in list(self._kept):
                await self._peer.send(data)

    async def _write(self) -> None:
        while event := await self._session.receive():
            if not isinstance(event, WireEvent):
                continue
            data = wire.encode_event(event, self._encoding)
            self._kept.append(data)
            self._sent += 1
            await self._peer.send(data)
        await self._peer.send(wire.message("done"))
        if self._resume_s:
            await asyncio.sleep(FLUSH_S)  # a client that has it all hangs up; one that was dropped may still resume

    async def _read(self) -> None:
        messages, seconds = 0, 0.0
        while True:
            data = await self._peer.receive()
            length_s = len(data) / self._bytes_per_s if isinstance(data, bytes) else 0
            seconds += length_s
            if 0 < length_s <= 1 and self._session.backlog < INBOX_ITEMS:
                await self._handle(data)  # there is room for it, so this does not wait
            else:  # shielded, so that a drop cannot leave a message half taken
                self._handling = asyncio.create_task(metered(self._handle(data)))
                await asyncio.shield(self._handling)
            messages += 1
            if messages >= wire.ACK_MESSAGES or seconds >= wire.ACK_SECONDS:
                messages, seconds = 0, 0.0
                self._ack_due.set()

    async def _handle(self, data: str | bytes) -> None:
        session = self._session
        try:
            if isinstance(data, bytes):
                wire.check_whole_samples(data, self._encoding)
                async for piece in pieces(data, self._bytes_per_s):
                    await session.send(wire.decode_pcm(piece, self._encoding), in_range=self._encoding == "s16")
            elif isinstance(command := wire.decode_command(await read_json(data)), wire.Ack):
                return self._forget(command.messages)
            else:
                await session.submit(command)
        except DuplexError as error:
            with contextlib.suppress(DuplexError):  # the call has ended, and the writer has the last word
                await session.report(error)
        self._received += 1
        self._peer.mark_active()

    async def _acknowledge(self) -> None:
        while True:
            await self._ack_due.wait()
            await self._session.backlog_below(INBOX_ITEMS)
            self._ack_due.clear()
            await self._peer.send(wire.message("ack", messages=self._received))
