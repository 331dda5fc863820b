"""A session's link to a server, over /v1/duplex."""

import asyncio
import contextlib
from collections import deque
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from duplex.commands import Command
from duplex.config import SessionOptions
from duplex.errors import DuplexError
from duplex.events import Event, TurnEvent
from duplex.frames import Pcm
from duplex.link import Link
from duplex.streaming import wire
from duplex.streaming.buffers import PATIENT_EVENTS, SLOW_READER_S, Outbox, slow_reader

ENCODING = "f32"


def endpoint(url: str) -> str:
    """A server's address, with or without its path, as a WebSocket URL."""
    try:
        parts = urlsplit(url if "://" in url else f"ws://{url}")
        scheme = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}[parts.scheme]
        _ = parts.port  # reading it checks it
    except (KeyError, ValueError):
        raise DuplexError("invalid_url", f"{url!r} is not a URL such as ws://localhost:8998.") from None
    path = parts.path.rstrip("/")
    return urlunsplit((scheme, parts.netloc, path if path.endswith(wire.PATH) else path + wire.PATH, parts.query, ""))


class RemoteLink(Link):
    def __init__(self, url: str, api_key: str | None, options: dict[str, Any]) -> None:
        super().__init__(Outbox(PATIENT_EVENTS))
        self._url, self._api_key, self._options = endpoint(url), api_key, options
        self._settings = SessionOptions(**options)
        self._socket: ClientConnection | None = None
        self._reader: asyncio.Task[None] | None = None
        self._acknowledged = 0
        self._in_flight: deque[float] = deque()  # seconds of audio in each message that awaits its ack

    async def open(self) -> None:
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        shown = urlsplit(self._url).netloc.rpartition("@")[2]
        try:
            self._socket = await connect(
                self._url, additional_headers=headers, compression=None, max_size=wire.MAX_MESSAGE_BYTES
            )
            await self._socket.send(wire.message("start", options=wire.pack_options(self._options), encoding=ENCODING))
            while self._handle(await self._socket.recv()) != "ready":
                pass
        except InvalidStatus as error:
            status = error.response.status_code
            raise DuplexError("connection_failed", f"{shown} answered HTTP {status}. Is it a Duplex server?") from None
        except (OSError, WebSocketException) as error:
            message = f"Cannot connect to {shown} ({str(error) or 'timed out'}). Is `duplex serve` running there?"
            raise DuplexError("connection_failed", message) from None
        self._reader = asyncio.create_task(self._read(self._socket))

    async def _read(self, socket: ClientConnection) -> None:
        try:
            while self._handle(await socket.recv()) != "done":
                if self.outbox.full:
                    async with asyncio.timeout(SLOW_READER_S):
                        await self.outbox.changed.wait_until(lambda: not self.outbox.full)
            self.outbox.close()
        except DuplexError as error:
            self.outbox.close(error)
        except TimeoutError:
            self.outbox.close(slow_reader())
        except ConnectionClosed:
            pass
        finally:
            self.outbox.close(DuplexError("connection_lost", "The connection to the server was lost."))

    def _handle(self, data: str | bytes) -> str:
        """Deal with a message from the server, and return its type."""
        if isinstance(data, bytes):
            self._deliver(wire.decode_audio(data, ENCODING))
            return "audio"
        message = wire.parse(data)
        if message["type"] == "fatal":
            raise DuplexError(str(message.get("code")), str(message.get("message")), message.get("retry_after"))
        if message["type"] == "ack":
            while self._in_flight and self._acknowledged < message["messages"]:
                self._in_flight.popleft()
                self._acknowledged += 1
            self.outbox.changed.notify()
        elif event := wire.decode_event(message):
            self._deliver(event)
        return str(message["type"])

    def _deliver(self, event: Event) -> None:
        if isinstance(event, TurnEvent) and event.kind == "interrupted":
            self.outbox.interrupted(event.turn_id, drop_audio=self._settings.realtime)
        self.outbox.put(event)

    async def send(self, pcm: Pcm) -> None:
        rate = self._settings.input_rate
        for start in range(0, len(pcm), rate):
            piece = pcm[start : start + rate]
            await self._send(wire.encode_pcm(piece, ENCODING), len(piece) / rate)

    async def command(self, command: Command) -> None:
        await self._send(wire.encode_command(command), 0)

    async def _send(self, data: str | bytes, seconds: float) -> None:
        def has_room() -> bool:
            audio_fits = not seconds or sum(self._in_flight) + seconds <= wire.WINDOW_SECONDS
            return audio_fits and len(self._in_flight) < wire.WINDOW_MESSAGES

        await self.outbox.changed.wait_until(lambda: self.outbox.closed or has_room())
        self.raise_if_closed()
        assert self._socket is not None
        self._in_flight.append(seconds)
        try:
            await self._socket.send(data)
        except ConnectionClosed:
            await self.outbox.changed.wait_until(lambda: self.outbox.closed)  # the reader learns why
            self.raise_if_closed()

    async def close(self) -> None:
        self.outbox.close()
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        if self._socket:
            # Unread messages would hold up the closing handshake, so they are read and thrown away.
            closing = asyncio.create_task(self._socket.close())
            with contextlib.suppress(ConnectionClosed):
                async for _ in self._socket:
                    pass
            await closing
