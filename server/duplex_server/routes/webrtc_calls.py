"""A WebRTC call's life. It begins with a request, and runs on in a task of its own."""

import asyncio

from starlette.requests import Request

from duplex.errors import DuplexError
from duplex.system.share import Share
from duplex_server.driver import run_call
from duplex_server.gateway import Gateway
from duplex_server.protocols.live.protocol import LiveProtocol
from duplex_server.protocols.realtime.protocol import RealtimeProtocol
from duplex_server.transports.base import FLUSH_S
from duplex_server.transports.webrtc import ice
from duplex_server.transports.webrtc.connection import Connection
from duplex_server.transports.webrtc.offer import read_offer


class Calls:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._servers = ice.read_servers(gateway.settings.ice_servers)
        self._addresses = [ice.own_address(each) for each in gateway.settings.ice_addresses]
        self._running: dict[asyncio.Task[None], tuple[Connection, RealtimeProtocol | LiveProtocol]] = {}

    async def answer(self, request: Request, sdp: str, protocol: RealtimeProtocol | LiveProtocol) -> str | DuplexError:
        """The call opens first, so that an agent's refusal is the request's own answer. That has been counted."""
        gateway, offer = self._gateway, read_offer(sdp, behind_nat=bool(self._servers))
        gateway.admit(protocol.expected_options())
        connection = Connection(gateway, offer, self._servers, self._addresses or [_address_asked(request)])
        gateway.connections += 1
        task = asyncio.create_task(Share(gateway.shares).run(self._serve(connection, protocol)))
        self._running[task] = connection, protocol
        task.add_done_callback(self._running.pop)
        return await asyncio.shield(connection.answer)

    def hang_up(self, call_id: str) -> None:
        for connection, protocol in self._running.values():
            if connection.is_answered and protocol.id == call_id:
                return protocol.hang_up() if connection.connected else connection.abandon()
        raise DuplexError("not_found", "There is no WebRTC call with that id on this server. It may have ended.")

    async def _serve(self, connection: Connection, protocol: RealtimeProtocol | LiveProtocol) -> None:
        try:
            await run_call(connection, protocol)
        finally:
            connection.answer.cancel()
            try:
                await asyncio.wait_for(connection.release(), FLUSH_S)
            finally:
                self._gateway.connections -= 1


def _address_asked(request: Request) -> str:
    """The caller has just reached this address, so unless a proxy is between, it can again."""
    try:
        return ice.own_address((request.scope.get("server") or ("",))[0])
    except DuplexError:
        raise DuplexError("cannot_listen", "The server has no IP address for media. Set its --ice-address.") from None
