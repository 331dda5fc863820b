"""Where a call's packets may come from and go to."""

import functools
import ipaddress
import re
from collections.abc import Sequence
from urllib.parse import unquote

from aiortc import RTCIceCandidate, RTCIceServer, RTCIceTransport
from aiortc.rtcicetransport import parse_stun_turn_uri

from duplex.errors import DuplexError

MAX_CANDIDATES = 8
SERVER_FORMS = "stun:HOST:PORT, or turn:USER:PASSWORD@HOST:PORT with an optional ?transport=tcp, or the same with turns"


def read_servers(urls: Sequence[str]) -> list[RTCIceServer]:
    """aiortc would pass over any but the first of each kind, and kinds that it lacks, without a word."""
    servers: dict[str, RTCIceServer] = {}
    for url in urls:
        login = re.fullmatch(r"(turns?:)([^:]+):(.+)@(.+)", url)
        server = RTCIceServer(login[1] + login[4], unquote(login[2]), unquote(login[3])) if login else RTCIceServer(url)
        try:
            parsed = parse_stun_turn_uri(str(server.urls))
        except ValueError:
            parsed = {}
        usable = [("turn", "udp"), ("turn", "tcp"), ("turns", "tcp")] if login else [("stun", None)]
        if (parsed.get("scheme"), parsed.get("transport")) not in usable or not 0 < parsed["port"] < 2**16:
            raise DuplexError("invalid_option", f"An ICE server is {SERVER_FORMS}.")  # not quoted: it has a password
        if servers.setdefault(url[:4], server) is not server:
            raise DuplexError("invalid_option", "Give at most one STUN server and one TURN server.")
    return list(servers.values())


def own_address(text: str) -> str:
    try:
        address = ipaddress.ip_address(text)
        address = getattr(address, "ipv4_mapped", None) or address
        if not address.is_unspecified:
            return str(address)
    except ValueError:
        pass
    raise DuplexError("invalid_option", f"An ICE address is one of this machine's IP addresses, and {text!a} is not.")


def listen_on(transport: RTCIceTransport, addresses: Sequence[str]) -> None:
    """Left alone, aioice opens a port on every interface except loopback. It has no setting for this."""
    ice = transport._connection
    gather = functools.partial(type(ice).get_component_candidates, ice, addresses=list(addresses))
    ice.get_component_candidates = lambda component, addresses: gather(component)  # type: ignore[method-assign,assignment,misc]


def worth_probing(candidates: Sequence[RTCIceCandidate]) -> list[RTCIceCandidate]:
    """Those of a caller's candidates that a server behind NAT may send to first, to open a way back.

    A caller can name any address. So never a private, loopback, link-local or multicast one, nor a well-known port,
    nor a name, which would be looked up by multicast on the server's own network.
    """
    return [each for each in candidates if _is_public(each)][:MAX_CANDIDATES]


def _is_public(candidate: RTCIceCandidate) -> bool:
    try:
        address = ipaddress.ip_address(candidate.ip)
    except ValueError:
        return False
    # An IPv6 address can wrap a private IPv4 one in several ways, and aioice reaches STUN and TURN over IPv4 only.
    public = address.version == 4 and address.is_global and not address.is_multicast
    return public and candidate.port >= 1024 and candidate.protocol.lower() == "udp" and candidate.component == 1
