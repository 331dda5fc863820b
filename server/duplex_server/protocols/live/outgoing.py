"""The events that wait to be sent to a client."""

import base64
from collections import deque
from typing import Any

from duplex.errors import DuplexError
from duplex.events import ErrorEvent
from duplex.streaming import wire
from duplex.streaming.buffers import Signal
from duplex_server.protocols.live.messages import Selector
from duplex_server.protocols.realtime.items import error_fields, message
from duplex_server.transports.websocket import Peer

MAX_EVENTS = 64
MAX_AUDIO_BYTES = 48_000  # in one event


class Refused(DuplexError):
    """An error that ends the connection, and the client's event that caused it."""

    def __init__(self, error: DuplexError, event_id: str | None) -> None:
        super().__init__(error.code, error.message, error.retry_after)
        self.event_id = event_id


def event_id_of(fields: dict[str, Any]) -> str | None:
    return given[:512] if isinstance(given := fields.get("event_id"), str) else None


def fatal(error: DuplexError) -> str:
    return message("error", **_error(error, error.event_id if isinstance(error, Refused) else None))


def _error(error: DuplexError | ErrorEvent, event_id: str | None) -> dict[str, Any]:
    cause = {"client_event_id": event_id} if event_id else {}
    return {"error": error_fields(error) | cause, **cause}


class Outgoing:
    """Anyone may add events without waiting. Each loop that does so awaits `room` once a round."""

    def __init__(self) -> None:
        self.allowed: list[Selector] | None = None  # None: every event
        self._events: deque[str | bytearray] = deque()
        self._changed = Signal()

    def send(self, kind: str, reply_to: str | None = None, **fields: Any) -> None:
        inner = fields["event"]["type"] if kind == "response.event" else None
        if self.allowed is None or Selector(kind, inner) in self.allowed:
            self._put(message(kind, **fields | ({"client_event_id": reply_to} if reply_to else {})))

    def error(self, error: DuplexError | ErrorEvent, reply_to: str | None = None) -> None:
        self.send("error", **_error(error, reply_to))

    def info(self, code: str, text: str, reply_to: str | None = None) -> None:
        self.send("info", reply_to, code=code, message=text)

    def audio(self, data: bytes) -> None:
        """Packets that are ready together leave as one event."""
        last = self._events[-1] if self._events else None
        if isinstance(last, bytearray) and len(last) < MAX_AUDIO_BYTES:
            last.extend(data)
        else:
            self._put(bytearray(data))

    def _put(self, event: str | bytearray) -> None:
        self._events.append(event)
        self._changed.notify()

    async def room(self) -> None:
        await self._changed.wait_until(lambda: len(self._events) < MAX_EVENTS)

    async def flush(self, peer: Peer) -> None:
        while self._events:
            event = self._events.popleft()
            self._changed.notify()
            if not isinstance(event, str):
                event = wire.message("session.output_audio.delta", delta=base64.b64encode(event).decode())
            await peer.send(event)

    async def write(self, peer: Peer) -> None:
        while True:
            await self._changed.wait_until(lambda: self._events)
            await self.flush(peer)
