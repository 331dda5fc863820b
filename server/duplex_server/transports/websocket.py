"""A caller's socket, with the limits that every protocol shares."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.errors import DuplexError
from duplex.hosting import HostedSession
from duplex.options import Mode
from duplex.system.share import TokenBucket, current_share, metered, pause
from duplex_server.access import check_caller, check_origin
from duplex_server.gateway import Gateway, HungUp
from duplex_server.settings import Settings

STATUSES = {
    "invalid_message": 400,
    "invalid_option": 400,
    "unauthorized": 401,
    "secret_expired": 401,
    "forbidden_origin": 403,
    "invalid_signature": 403,
    "timeout": 408,
    "too_large": 413,
}
SUBPROTOCOLS = ("duplex", "realtime")
FLUSH_S = 2.0
LAST_MESSAGES_S = 0.25
BODY_S = 10.0
MESSAGES_PER_S, MESSAGE_BURST = 1000, 5000  # a browser's audio thread, unbuffered, sends 375 a second
BYTES_PER_S, BYTE_BURST = 2 * 2**20, 40 * 2**20  # 192 kHz in float32 is 0.73 MiB a second

log = logging.getLogger("duplex")


class RateLimit:
    """For one call's input, whatever carries it."""

    def __init__(self) -> None:
        self._messages, self._bytes = TokenBucket(MESSAGES_PER_S, MESSAGE_BURST), TokenBucket(BYTES_PER_S, BYTE_BURST)

    async def admit(self, data: str | bytes, realtime: bool = True) -> None:
        """Returns when it is this message's turn. A caller who is not `realtime` is slowed instead of refused."""
        overdrawn = max(self._messages.spend(1), self._bytes.spend(len(data)) if realtime else 0)
        if overdrawn and realtime:
            raise DuplexError(
                "rate_limited", f"Input came too fast. The limits are {MESSAGES_PER_S} messages and 2 MiB a second."
            )
        if overdrawn:
            await asyncio.sleep(overdrawn)
        await pause()


class Peer:
    def __init__(self, socket: WebSocket, idle_s: float) -> None:
        self.socket = socket
        self.realtime = True
        self._idle_s, self._limit = idle_s, RateLimit()
        self._active_at = time.monotonic()
        self._close_code, self._share = 1006, current_share()

    async def receive(self) -> str | bytes:
        message = await self.socket.receive()
        if message["type"] == "websocket.disconnect":
            self._close_code = message.get("code", 1006)
            raise HungUp(self._close_code)
        data: str | bytes = message["text"] if message.get("text") is not None else message["bytes"]
        await self._limit.admit(data, self.realtime)
        return data

    @property
    def metadata(self) -> dict[str, str]:
        """For protocols that have no place for it: `?metadata.NAME=VALUE` in the URL."""
        query = self.socket.query_params
        return {name.removeprefix("metadata."): query[name] for name in query if name.startswith("metadata.")}

    def mark_active(self) -> None:
        """The caller did something. Acks and pings, which a client sends by itself, do not count."""
        self._active_at = time.monotonic()

    async def send(self, data: str | bytes) -> None:
        if not self.realtime:  # it may well have sent everything, and be waiting for the rest of the answer
            self.mark_active()
        try:
            await (self.socket.send_text(data) if isinstance(data, str) else self.socket.send_bytes(data))
        except (WebSocketDisconnect, RuntimeError):  # how Starlette and uvicorn say that the socket has closed
            raise HungUp from None

    async def close_code(self) -> int:
        """After `HungUp`. A failed send cannot tell a drop from a hang-up: that comes behind the unread messages."""
        with contextlib.suppress(TimeoutError, RuntimeError):  # Starlette refuses to read past the end
            async with asyncio.timeout(FLUSH_S):
                while (message := await self.socket.receive())["type"] != "websocket.disconnect":
                    await pause()
                self._close_code = message.get("code", 1006)
        return self._close_code

    async def watch(self, session: HostedSession) -> None:
        """Raise when the caller has gone or been idle too long, or its call has failed and it is not reading."""
        await first_to_finish(self._watch_call(session), self._watch_socket())

    async def _watch_socket(self) -> None:
        """The reader usually knows first. But it may have minutes of work left in one long message."""
        await (self._share.hung_up.wait() if self._share else asyncio.Future())
        await asyncio.sleep(LAST_MESSAGES_S)
        raise HungUp

    async def _watch_call(self, session: HostedSession) -> None:
        self.mark_active()
        while (left := self._active_at + self._idle_s - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                error = await asyncio.wait_for(session.failure(), left)
                await asyncio.sleep(FLUSH_S)
                raise error
        raise DuplexError("idle_timeout", f"Nothing was sent for {self._idle_s:g} s.")

    async def say_goodbye(self, last: str | bytes | None, code: int = 1000, reason: str = "") -> None:
        """A last message and a close, without waiting long for a client that has stopped reading."""
        with contextlib.suppress(TimeoutError, HungUp, WebSocketDisconnect, RuntimeError):
            async with asyncio.timeout(FLUSH_S):
                if last is not None:
                    await self.send(last)
                await self.socket.close(code, reason)


def _check_access(socket: WebSocket, settings: Settings) -> None:
    check_origin(socket, settings)
    check_caller(socket, settings)


class Protocol(NamedTuple):
    serve: Callable[[Peer, Gateway], Awaitable[None]]
    fatal: Callable[[DuplexError], str | bytes | None]
    mode: Callable[[WebSocket, Mode], Mode | None]  # of the call, given the model's default; None if it is not new
    check: Callable[[WebSocket, Settings], None] = _check_access


def refusal_response(error: DuplexError, **extra: object) -> JSONResponse:
    headers = {"Retry-After": f"{error.retry_after:.0f}"} if error.retry_after else {}
    body = {**extra, "code": error.code, "message": error.message, "retry_after": error.retry_after}
    return JSONResponse(body, STATUSES.get(error.code, 503), headers)


async def serve_socket(gateway: Gateway, protocol: Protocol, socket: WebSocket) -> None:
    """Refusals are HTTP statuses where they can be, so that a load balancer can try another worker."""
    try:
        protocol.check(socket, gateway.settings)
        gateway.admit(protocol.mode(socket, gateway.host.info.modes[0]))
    except DuplexError as error:
        gateway.count_refusal(error)
        return await socket.send_denial_response(refusal_response(error))
    subprotocol = next((name for name in SUBPROTOCOLS if name in socket.scope["subprotocols"]), None)
    peer = Peer(socket, gateway.settings.idle_s)
    gateway.connections += 1
    try:
        await socket.accept(subprotocol, [(b"x-duplex-worker", gateway.name.encode())])
        await protocol.serve(peer, gateway)
        await peer.say_goodbye(None)
    except DuplexError as error:
        await peer.say_goodbye(protocol.fatal(error), 1013 if error.retry_after else 1008, error.code)
    except (HungUp, WebSocketDisconnect):
        pass
    except Exception:
        log.exception("A connection failed")
        await peer.say_goodbye(protocol.fatal(DuplexError("internal_error", "The server's log says why.")), 1011)
    finally:
        gateway.connections -= 1


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_S):
            async for piece in request.stream():
                body += piece
                if len(body) > max_bytes:
                    raise DuplexError("too_large", f"The request's body is over {max_bytes} bytes.")
                await pause()
    except (TimeoutError, ClientDisconnect):
        raise DuplexError("timeout", f"The request's body did not arrive within {BODY_S:g} s.") from None
    return bytes(body)


async def first_to_finish(*work: Coroutine[Any, Any, object]) -> None:
    """Run coroutines until one returns or raises, and leave none of them behind."""
    tasks = [asyncio.create_task(metered(coroutine)) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
