"""uvicorn's protocols, with bounds on what a caller can make them gather, and on how long it can hold them.

Closing a transport waits until its buffer has been sent, which is never if the peer does not read. Aborting does not.
"""

import asyncio

import h11
import websockets.http11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame
from websockets.protocol import State

from duplex_server.reading import MAX_JSON_CHARS, Undecoded

MAX_HEAD_BYTES = 2**18  # /api/chat has its prompt in the URL, where a character takes up to 12 bytes
MAX_HEADERS = 128
MAX_FRAGMENTS = 2**15  # of a message. Clients that split one use 1 KiB or more
MAX_UNSENT_BYTES = 2**20  # beyond which pings go unanswered
LINGER_S = 10.0  # for a peer to read a finished call's last messages


def allow_long_urls() -> None:
    """The `websockets` library has this setting only for the whole process."""
    websockets.http11.MAX_LINE_LENGTH = max(websockets.http11.MAX_LINE_LENGTH, MAX_HEAD_BYTES)


def bounded_http(seconds: float) -> type[H11Protocol]:
    """On its own, uvicorn waits for ever for a request to finish arriving, and for a response to be read."""

    class BoundedHttp(H11Protocol):
        _drained = False  # since the last check

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._check_later()

        def handle_events(self) -> None:
            if self.conn.their_state is h11.IDLE:  # h11 parses a request's head all at once, when it is whole
                head = self.conn.trailing_data[0].partition(b"\r\n\r\n")[0]
                if len(head) > MAX_HEAD_BYTES or head.count(b"\n") > MAX_HEADERS:
                    limits = f"{MAX_HEADERS} headers, and {MAX_HEAD_BYTES >> 10} KiB in them and its URL"
                    return self.send_400_response(f"A request has at most {limits}.")
            super().handle_events()

        def resume_writing(self) -> None:
            self._drained = True
            super().resume_writing()

        def _check_later(self) -> None:
            self._drained = False
            self.loop.call_later(seconds, self._check, self.cycle, self.transport.get_write_buffer_size())

        def _check(self, cycle_before: object, unsent_before: int) -> None:
            if self not in self.connections:  # closed, or a WebSocket by now
                return
            unsent = self.transport.get_write_buffer_size()
            if 0 < unsent_before <= unsent and not self._drained:
                return self.transport.abort()
            if self.cycle is cycle_before and (self.cycle is None or self.cycle.response_complete):
                self.transport.close()
            self._check_later()

    return BoundedHttp


class BoundedWebSocket(WebSocketsSansIOProtocol):
    _lingering: asyncio.TimerHandle | None = None
    _fragments = 1

    async def run_asgi(self) -> None:
        try:
            await super().run_asgi()
        finally:
            if self in self.connections:
                self._lingering = self.loop.call_later(LINGER_S, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._lingering:
            self._lingering.cancel()
        super().connection_lost(exc)

    def handle_cont(self, event: Frame) -> None:
        self._fragments += 1
        if self._fragments <= MAX_FRAGMENTS:
            self._fragments = 1 if event.fin else self._fragments
            super().handle_cont(event)
        elif not self.transport.is_closing():
            self.conn.fail(CloseCode.MESSAGE_TOO_BIG, f"over {MAX_FRAGMENTS} fragments")
            self.handle_parser_exception()

    def send_receive_event_to_app(self) -> None:
        if self.curr_msg_data_type != "text" or self.close_sent or sum(map(len, self.frames)) <= MAX_JSON_CHARS:
            return super().send_receive_event_to_app()
        text, self.frames = Undecoded(b"".join(self.frames), "latin-1"), []
        self.queue.put_nowait({"type": "websocket.receive", "text": text})
        if not self.read_paused:
            self.read_paused = True
            self.transport.pause_reading()

    def handle_ping(self) -> None:
        """The pongs for a peer that does not read would pile up."""
        if self.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
            super().handle_ping()
        else:
            self.conn.data_to_send()

    def send_heartbeat(self) -> None:
        """A pong that nobody asked for, which needs no answer."""
        if self.conn.state is State.OPEN and not self.transport.get_write_buffer_size():
            self.conn.send_pong(b"")
            self.transport.write(b"".join(self.conn.data_to_send()))
