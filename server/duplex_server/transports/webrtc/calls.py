"""A WebRTC call's life. It begins with a request, and runs on in a task of its own."""

import asyncio
import contextlib
import logging
import typing
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from starlette.requests import Request

from duplex.errors import DuplexError
from duplex.frames import Pcm
from duplex.hosting import HostedSession
from duplex.streaming.playout import Playout
from duplex.system.share import Share
from duplex_server.gateway import Gateway, HungUp
from duplex_server.transports.webrtc import ice
from duplex_server.transports.webrtc.connection import Connection
from duplex_server.transports.webrtc.offer import read_offer
from duplex_server.transports.websocket import FLUSH_S, Peer, Protocol, first_to_finish

LAST_SOUND_S = 0.3  # for the caller's jitter buffer to play out, before the line goes dead

log = logging.getLogger("duplex")


class ProtocolCall(typing.Protocol):
    """What a protocol makes of a call."""

    id: str
    session: HostedSession

    async def hear(self, pcm: Pcm) -> None: ...

    async def run(self, peer: Peer, playout: Playout) -> None: ...

    def close(self) -> None:
        """Have `run` end the call."""


Opening = Callable[[dict[str, str]], AbstractAsyncContextManager[ProtocolCall]]  # given the call's metadata


class SdpAnswer(NamedTuple):
    call_id: str
    sdp: str


class Calls:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._servers = ice.read_servers(gateway.settings.ice_servers)
        self._addresses = [ice.own_address(each) for each in gateway.settings.ice_addresses]
        self._tasks: set[asyncio.Task[None]] = set()
        self._hang_ups: dict[str, Callable[[], object]] = {}  # by call id

    async def answer(self, request: Request, sdp: str, protocol: Protocol, opening: Opening) -> SdpAnswer:
        """The session opens first, so that a full server or an agent's refusal is the request's own answer."""
        offer = read_offer(sdp, behind_nat=bool(self._servers))
        addresses = self._addresses or [_address_asked(request)]
        connection = Connection(offer, self._servers, addresses, request.scope)  # it holds nothing yet
        self._gateway.admit(protocol.mode(connection.socket, self._gateway.host.info.modes[0]))
        answered: asyncio.Future[SdpAnswer] = asyncio.get_running_loop().create_future()
        self._gateway.connections += 1
        task = asyncio.create_task(
            Share(self._gateway.shares).run(self._serve(connection, protocol, opening, answered))
        )
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(answered)

    def hang_up(self, call_id: str) -> None:
        if call_id not in self._hang_ups:
            raise DuplexError("not_found", "There is no WebRTC call with that id on this server. It may have ended.")
        self._hang_ups[call_id]()

    async def _serve(
        self, connection: Connection, protocol: Protocol, opening: Opening, answered: asyncio.Future[SdpAnswer]
    ) -> None:
        peer = Peer(connection.socket, self._gateway.settings.idle_s)
        try:
            await connection.accept_offer()
            async with opening(peer.metadata) as call:
                call.session.suspend(True)  # a greeting must wait until there is someone to hear it
                answered.set_result(SdpAnswer(call.id, await connection.answer()))
                await self._connect(call, connection)
                self._hang_ups[call.id] = call.close
                call.session.suspend(False)
                await first_to_finish(
                    call.run(peer, connection.playout), connection.watch(), _listen(connection, call, peer)
                )
            await asyncio.sleep(LAST_SOUND_S)
            await peer.say_goodbye(None)
        except HungUp:
            await peer.say_goodbye(None)
        except Exception as error:
            if not isinstance(error, DuplexError):
                log.exception("A connection failed")
                error = DuplexError("internal_error", "The server's log says why.")
            await peer.say_goodbye(protocol.fatal(error)) if answered.done() else answered.set_exception(error)
        finally:
            if not answered.cancel() and not answered.exception():
                self._hang_ups.pop(answered.result().call_id, None)
            try:
                async with asyncio.timeout(FLUSH_S):
                    await connection.close()
            finally:
                self._gateway.connections -= 1

    async def _connect(self, call: ProtocolCall, connection: Connection) -> None:
        async def fail_with_session() -> None:
            raise await call.session.failure()

        self._hang_ups[call.id] = connection.abandon
        seconds = self._gateway.settings.handshake_s
        try:
            async with asyncio.timeout(seconds):
                await first_to_finish(connection.connected(), connection.watch(), fail_with_session())
        except TimeoutError:
            raise DuplexError("ice_timeout", f"The caller did not connect within {seconds:g} s.") from None


async def _listen(connection: Connection, call: ProtocolCall, peer: Peer) -> None:
    async def hear(pcm: Pcm) -> None:
        peer.mark_active()
        with contextlib.suppress(DuplexError):  # the session has ended, and `run` has yet to say why, or goodbye
            await call.hear(pcm)

    await connection.audio.feed(hear)


def _address_asked(request: Request) -> str:
    """The caller has just reached this address, so unless a proxy is between, it can again."""
    try:
        return ice.own_address((request.scope.get("server") or ("",))[0])
    except DuplexError:
        raise DuplexError("cannot_listen", "The server has no IP address for media. Set its --ice-address.") from None
