"""A Live session over a WebSocket."""

import asyncio
import time
from typing import Any

from duplex.errors import DuplexError
from duplex.streaming.reading import read_json
from duplex_server.gateway import Gateway
from duplex_server.protocols.live.call import open_call
from duplex_server.protocols.live.config import read_config
from duplex_server.protocols.live.outgoing import Refused, event_id_of, fatal
from duplex_server.transports.websocket import Peer, Protocol, first_to_finish

POLL_S = 0.25


async def serve_live(peer: Peer, gateway: Gateway) -> None:
    first, started = await _first_event(peer, gateway), False
    try:
        if first["type"] != "session.start":
            raise DuplexError("invalid_event", "The first event must be session.start.")
        async with open_call(gateway, read_config(first.get("session")), peer.metadata) as call:
            started = True
            await call.run(peer, start_event_id=event_id_of(first))
    except DuplexError as error:
        raise (error if started else Refused(error, event_id_of(first))) from None


async def _first_event(peer: Peer, gateway: Gateway) -> dict[str, Any]:
    """Pipecat connects when its pipeline starts, and sends this only when its user joins. So it may take long."""
    first: dict[str, Any] = {}

    async def read() -> None:
        first.update(await read_json(await peer.receive()))

    async def give_up() -> None:
        idle_s, opened = gateway.settings.idle_s, time.monotonic()
        while time.monotonic() - opened < idle_s:
            gateway.raise_if_draining()
            await asyncio.sleep(POLL_S)
        raise DuplexError("idle_timeout", f"No session.start came within {idle_s:g} s.")

    await first_to_finish(read(), give_up())
    return first


PROTOCOL = Protocol(serve_live, fatal, mode=lambda socket, default: default)
