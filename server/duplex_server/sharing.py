"""Gives each connection its share of the server's time, and reads from it no faster than that allows."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from duplex.system.share import Share, Shares, due_wait, pause
from duplex_server.bounds import BoundedWebSocket

SHARE = "duplex.share"  # in a request's `state`
SLICE_BYTES = 8192  # of the smallest frames or chunks, which take some 10 ms to parse
MAX_QUERY_FIELDS = 512
PROBE_S = 0.25


class SharingMiddleware:
    """Charges a request to its connection's share. Under another program's HTTP server, each request gets its own."""

    def __init__(self, app: ASGIApp, shares: Shares) -> None:
        self._app, self._shares = app, shares

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        share = scope.get("state", {}).get(SHARE) or Share(self._shares)
        await share.run(self._serve(scope, receive, send))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        await pause()
        app = self._app
        if scope["query_string"].count(b"&") >= MAX_QUERY_FIELDS:
            app = JSONResponse({"code": "too_large", "message": f"A URL has at most {MAX_QUERY_FIELDS} fields."}, 414)
        await app(scope, receive, send)


def paced(http: Callable[..., asyncio.Protocol], shares: Shares) -> Any:
    """For uvicorn's `http`. Much that a caller can send, such as pings, costs time and never reaches the app."""

    def connect(app_state: dict[str, Any], **arguments: Any) -> PacedConnection:
        share = Share(shares)
        return PacedConnection(http(app_state={**app_state, SHARE: share}, **arguments), share)

    return connect


class PacedConnection(asyncio.Protocol):
    """Stands between a transport and its protocol, and hands the protocol its input a slice at a time.

    To the protocol it is the transport, so it stays in place when HTTP is upgraded to a WebSocket.
    """

    _transport = cast(asyncio.Transport, None)  # uvloop looks for attributes before there is a connection

    def __init__(self, protocol: asyncio.Protocol, share: Share) -> None:
        self._protocol, self._share = protocol, share
        self._slices: deque[bytes] = deque()
        self._timer: asyncio.Handle | None = None
        self._wanted = self._reading = True  # by the protocol; from the transport
        self._upgraded = self._probing = False

    # As the transport's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.write, self.is_closing = self._transport.write, self._transport.is_closing
        self._protocol.connection_made(cast(asyncio.Transport, self))

    def data_received(self, data: bytes) -> None:
        self._slices += (data[start : start + SLICE_BYTES] for start in range(0, len(data), SLICE_BYTES))
        self._read_if_wanted() if self._timer else self._feed()

    def _feed(self) -> None:
        self._timer = wait = None
        try:
            with self._share:
                while wait is None and self._slices and self._wanted and not self.is_closing():
                    self._protocol.data_received(self._slices.popleft())
                    wait = due_wait() if self._slices else None  # it reads the CPU clock, which is slow
        except Exception:
            self._transport.abort()  # as the transport does when it is the caller
            raise
        if wait is not None or (wait := self._share.delay()):
            self._timer = asyncio.get_running_loop().call_later(wait, self._feed)
        self._read_if_wanted()

    def _read_if_wanted(self) -> None:
        reading = self._wanted and not self._slices and not self._timer
        if reading != self._reading and not self.is_closing():
            self._reading = reading
            self._transport.resume_reading() if reading else self._transport.pause_reading()
        if not reading and self._upgraded and not self._probing:
            self._probing = True
            asyncio.get_running_loop().call_later(PROBE_S, self._probe)

    def _probe(self) -> None:
        """A caller's hang-up waits behind all of its unread input. Writing to it finds out sooner."""
        self._probing = False
        if not (self._reading or self.is_closing()):
            cast(BoundedWebSocket, self._protocol).send_heartbeat()
            self._read_if_wanted()

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        if self._upgraded:
            self._share.hung_up.set()
        self._slices.clear()
        self._protocol.connection_lost(error)
        self._protocol = asyncio.Protocol()  # it refers to this object, and a cycle would keep its buffers alive

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    # As the protocol's transport

    def pause_reading(self) -> None:
        self._wanted = False
        self._read_if_wanted()

    def resume_reading(self) -> None:
        self._wanted = True
        if self._slices and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._share.delay(), self._feed)
        self._read_if_wanted()

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self._protocol, self._upgraded = protocol, True

    def get_protocol(self) -> asyncio.Protocol:
        return self._protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
