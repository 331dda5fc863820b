"""The events that a client is sent, as far as its permissions allow them."""

from collections import deque
from typing import Any

from duplex.errors import DuplexError
from duplex.events import ErrorEvent
from duplex_server.protocols.live.messages import Selector
from duplex_server.protocols.realtime.items import error_fields, message


class Outgoing:
    def __init__(self, queue: deque[str | bytes]) -> None:
        self.allowed: list[Selector] | None = None  # None: every event
        self._queue = queue

    def send(self, kind: str, reply_to: str | None = None, **fields: Any) -> None:
        inner = fields["event"]["type"] if kind == "response.event" else None
        if self.allowed is None or Selector(kind, inner) in self.allowed:
            self._queue.append(message(kind, **fields | _cause(reply_to)))

    def error(self, error: DuplexError | ErrorEvent, reply_to: str | None = None) -> None:
        self.send("error", reply_to, error=error_fields(error) | _cause(reply_to))

    def info(self, code: str, text: str, reply_to: str | None = None) -> None:
        self.send("info", reply_to, code=code, message=text)


def _cause(event_id: str | None) -> dict[str, str]:
    return {"client_event_id": event_id} if event_id else {}
