"""The WebSocket routes that take an API key or a client secret."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.errors import DuplexError
from duplex.streaming import wire
from duplex.system.share import metered
from duplex_server.access import Admitted, check_caller, check_key, check_origin, is_trusted
from duplex_server.driver import Driver, farewell, run_call
from duplex_server.gateway import Gateway
from duplex_server.protocols import asterisk, chat
from duplex_server.protocols.base import Protocol
from duplex_server.protocols.live import protocol as live
from duplex_server.protocols.native import NativeProtocol
from duplex_server.protocols.realtime import protocol as realtime
from duplex_server.routes.http import metadata_of, refusal_response
from duplex_server.transports.resumable import ResumableSocket
from duplex_server.transports.websocket import Socket

SUBPROTOCOLS = ("duplex", "realtime")
BETA_OFFERS = {"realtime=v1", "openai-beta.realtime-v1"}

P = TypeVar("P", bound=Protocol)


def routes(gateway: Gateway) -> list[WebSocketRoute]:
    def allowed(socket: WebSocket) -> Admitted:
        check_origin(socket, gateway.settings)
        return check_caller(socket, gateway.settings)

    def for_native(socket: WebSocket) -> NativeProtocol:
        return NativeProtocol(gateway, allowed(socket).caller, socket.query_params)

    def for_chat(socket: WebSocket) -> Protocol:
        return chat.ChatProtocol(gateway, allowed(socket).caller, socket.query_params, metadata_of(socket))

    def for_realtime(socket: WebSocket) -> Protocol:
        is_beta = bool(BETA_OFFERS & {socket.headers.get("openai-beta"), *socket.scope["subprotocols"]})
        caller, granted, asked = allowed(socket)
        return realtime.RealtimeProtocol(
            gateway, caller, socket.query_params, metadata_of(socket), granted, asked, is_beta
        )

    def for_live(socket: WebSocket) -> Protocol:
        return live.LiveProtocol(gateway, allowed(socket).caller, metadata_of(socket))

    def for_asterisk(socket: WebSocket) -> Protocol:
        check_origin(socket, gateway.settings)
        check_key(socket, gateway.settings)  # not a client secret, whose holder could then claim any number
        return asterisk.AsteriskProtocol(gateway, is_trusted(socket, gateway.settings), metadata_of(socket))

    return [
        WebSocketRoute(wire.PATH, partial(serve_socket, gateway, for_native, _run_or_resume)),
        WebSocketRoute(chat.PATH, partial(serve_socket, gateway, for_chat, run_call)),
        WebSocketRoute(realtime.PATH, partial(serve_socket, gateway, for_realtime, run_call)),
        WebSocketRoute(live.PATH, partial(serve_socket, gateway, for_live, run_call)),
        WebSocketRoute(asterisk.PATH, partial(serve_socket, gateway, for_asterisk, run_call)),
    ]


async def serve_socket(
    gateway: Gateway,
    protocol_for: Callable[[WebSocket], P],
    run: Callable[[Socket, P], Awaitable[None]],
    socket: WebSocket,
) -> None:
    """`protocol_for` checks who is asking. A refusal is an HTTP status, so a load balancer can try elsewhere."""
    try:
        protocol = protocol_for(socket)
        gateway.admit(protocol.expected_options())
    except DuplexError as error:
        gateway.count_refusal(error)
        return await socket.send_denial_response(refusal_response(error))
    subprotocol = next((name for name in SUBPROTOCOLS if name in socket.scope["subprotocols"]), None)
    gateway.connections += 1
    try:
        with contextlib.suppress(WebSocketDisconnect):
            await socket.accept(subprotocol, [(b"x-duplex-worker", gateway.name.encode())])
            await run(Socket(gateway, socket), protocol)
    finally:
        gateway.connections -= 1


async def _run_or_resume(socket: Socket, protocol: NativeProtocol) -> None:
    """A new call runs in a task of its own, so that its first socket's handler can return when another takes over."""
    async with farewell(socket, NativeProtocol(socket.gateway, protocol.caller, {})):
        await Driver(socket, protocol).start()
        if isinstance(opening := protocol.opening, wire.Resume):
            if not (call := socket.gateway.resumable.get(str(opening.token))):
                raise DuplexError(
                    "resume_failed", "The call is gone: it ended, waited too long, or its server stopped."
                )
            assert isinstance(call, ResumableSocket)
            return await call.adopt(socket, opening.received)
        transport = ResumableSocket(socket, opening)
        transport.running = asyncio.create_task(metered(run_call(transport, protocol)))
        await transport.attend(socket)
