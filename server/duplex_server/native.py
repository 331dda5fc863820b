"""/v1/duplex, our own protocol: JSON for control, and binary audio."""

import asyncio

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.errors import DuplexError
from duplex.serving.local import LocalLink
from duplex.serving.runtime import Runtime
from duplex.streaming import wire
from duplex.streaming.buffers import INBOX_ITEMS
from duplex_server.sockets import MAX_EVENTS, START_TIMEOUT_S, first_to_finish, receive, say_goodbye, send

# Acks stop at INBOX_ITEMS. This leaves room for a client's whole window beyond that, so the socket is always read.
MAX_ITEMS = INBOX_ITEMS + wire.WINDOW_MESSAGES + 128
FLUSH_S = 2.0


async def serve_native(socket: WebSocket, runtime: Runtime) -> None:
    await socket.accept()
    try:
        try:
            options, encoding = wire.decode_start(await asyncio.wait_for(receive(socket), START_TIMEOUT_S))
        except TimeoutError:
            raise DuplexError("timeout", f"No start message came within {START_TIMEOUT_S:g} s.") from None
        link = LocalLink(runtime, options, MAX_EVENTS, MAX_ITEMS)
        try:
            await link.open()
            ready = wire.message(
                "ready", session_id=link.line.id, model=runtime.model.info.name, mode=link.options.mode
            )
            await send(socket, ready)
            await NativeCall(socket, link, encoding).run()
        finally:
            await link.close()
        await say_goodbye(socket, wire.message("done"))
    except DuplexError as error:
        await say_goodbye(socket, wire.fatal(error), 1013 if error.retry_after else 1008)
    except WebSocketDisconnect:
        pass


class NativeCall:
    def __init__(self, socket: WebSocket, link: LocalLink, encoding: str) -> None:
        self._socket, self._link, self._encoding = socket, link, encoding
        self._received = 0
        self._ack_due = asyncio.Event()

    async def run(self) -> None:
        await first_to_finish(self._write(), self._read(), self._acknowledge(), self._watch())

    async def _write(self) -> None:
        while event := await self._link.receive():
            await send(self._socket, wire.encode_event(event, self._encoding))

    async def _read(self) -> None:
        link, messages, seconds = self._link, 0, 0.0
        while True:
            data = await receive(self._socket)
            try:
                if isinstance(data, bytes):
                    pcm = wire.decode_pcm(data, self._encoding)
                    seconds += len(pcm) / link.options.input_rate
                    await link.send(pcm)
                else:
                    await link.command(wire.decode_command(wire.parse(data)))
            except DuplexError as error:
                if not link.outbox.closed:  # otherwise the writer has the last word
                    await link.report(error)
            self._received += 1
            messages += 1
            if messages >= wire.ACK_MESSAGES or seconds >= wire.ACK_SECONDS:
                messages, seconds = 0, 0.0
                self._ack_due.set()

    async def _acknowledge(self) -> None:
        inbox = self._link.line.inbox
        while True:
            await self._ack_due.wait()
            await inbox.changed.wait_until(lambda: len(inbox) < INBOX_ITEMS)
            self._ack_due.clear()
            await send(self._socket, wire.message("ack", messages=self._received))

    async def _watch(self) -> None:
        """End a failed call even if its client has stopped reading, and the writer is stuck."""
        line = self._link.line
        await line.closing.wait_until(lambda: line.outbox.error)
        await asyncio.sleep(FLUSH_S)
        self._link.raise_if_closed()
