"""Any front end may be handed any connection. A request that is about another's call is passed on to that one."""

import asyncio
import contextlib
import re
from pathlib import Path
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duplex.streaming import twilio, wire
from duplex.system.channel import framed, read_value
from duplex_server.gateway import Gateway
from duplex_server.transports.base import FLUSH_S, first_to_finish

HANG_UP = re.compile(r"/v1/(?:realtime/calls|live/sessions)/[a-z]+_([0-9a-f]+)_[^/]*/hangup")
PHONE_CALL = re.compile(rf"{twilio.PATH}/([^/]+)")
CARRIED = "type asgi http_version method scheme path raw_path root_path query_string headers client server subprotocols"
GONE: dict[str, Message] = {
    "http": {"type": "http.disconnect"},
    "websocket": {"type": "websocket.disconnect", "code": 1006},
}


class Forwarding:
    """It carries the ASGI messages themselves, so the other front end sees the caller's own address and headers."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._gateway = app, gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if address := self._gateway.siblings.address(self._owner(scope)):
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):  # it has gone, and its calls with it
                return await _carry(address, scope, receive, send)
        await self._app(scope, receive, send)

    def _owner(self, scope: Scope) -> str | None:
        path, siblings = scope["path"], self._gateway.siblings
        if scope["type"] == "websocket":
            query = scope["query_string"][:1024].decode("latin-1") if path == wire.PATH else ""
            if resumed := parse_qs(query).get("worker"):
                return resumed[0]
            if (phone := PHONE_CALL.fullmatch(path)) and (holder := siblings.holder(phone[1])):
                return holder  # its caller is back from a transfer
        elif scope["method"] != "POST":
            return None
        elif named := HANG_UP.fullmatch(path):
            return named[1]
        elif phone := PHONE_CALL.fullmatch(path):
            return siblings.holder(phone[1])
        # A new call can come here however full this one is, as on a connection that a proxy keeps open.
        return siblings.roomiest if self._gateway.room().refusal else None

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The other end of `_carry`."""

        async def receive() -> Message:
            try:
                message: Message = await read_value(reader)
            except (EOFError, OSError):
                return dict(GONE[scope["type"]])
            return message

        async def send(message: Message) -> None:
            writer.write(framed(message))
            await writer.drain()

        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            scope = await read_value(reader)
            await self._app(scope, receive, send)


async def _carry(address: Path, scope: Scope, receive: Receive, send: Send) -> None:
    reader, writer = await asyncio.open_unix_connection(address)

    async def inward() -> None:
        with contextlib.suppress(OSError):  # its last words may still be on their way out
            while True:
                writer.write(framed(message := await receive()))
                await writer.drain()
                if message["type"].endswith("disconnect"):
                    return await asyncio.sleep(FLUSH_S)  # for it to read the close code before this connection goes
        await asyncio.Future()

    async def outward() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = await read_value(reader)
                with contextlib.suppress(OSError, RuntimeError):  # the caller has gone, and `inward` will say how
                    await send(message)

    with contextlib.closing(writer):
        carried = {name: scope[name] for name in CARRIED.split() if name in scope}
        writer.write(framed(carried | {"extensions": dict.fromkeys(scope.get("extensions") or (), {})}))  # noqa: RUF024
        await first_to_finish(inward(), outward())
