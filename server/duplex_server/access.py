"""Who may use the server: API keys, client secrets, and which pages a browser may call from."""

import base64
import contextlib
import hmac
import ipaddress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from duplex.errors import DuplexError
from duplex_server import client_secrets
from duplex_server.gateway import Caller
from duplex_server.settings import Settings

REALTIME_PATHS = ("/v1/realtime", "/v1/realtime/calls")
PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via", "cf-connecting-ip", "true-client-ip")


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def check_key(connection: HTTPConnection, settings: Settings) -> str:
    """The key that was given, or "" on a server that has none."""
    offered = _offered(connection)
    matches = [key for given in offered for key in settings.api_keys if hmac.compare_digest(given, key.encode())]
    if settings.api_keys and not matches:
        hint = " A client secret only opens calls." if any(given.startswith(b"ek_") for given in offered) else ""
        raise DuplexError("unauthorized", f"This server needs an API key, and that one is missing or wrong.{hint}")
    return matches[0] if matches else ""


def is_local(connection: HTTPConnection) -> bool:
    """Straight from this machine. A proxy on it connects from loopback too, on behalf of anyone."""
    proxied = any(name.startswith(PROXY_HEADERS) for name in connection.headers)
    return connection.client is not None and is_loopback(connection.client.host) and not proxied


def is_trusted(connection: HTTPConnection, settings: Settings) -> bool:
    """For a connection that has passed `check_key`."""
    return bool(settings.api_keys) or is_local(connection)


class Admitted(NamedTuple):
    caller: Caller
    granted: dict[str, Any]  # the Realtime session that its secret's maker set
    asked: dict[str, Any]  # likewise, where anyone could have made the secret


def check_caller(connection: HTTPConnection, settings: Settings) -> Admitted:
    """A call opens with a key or a client secret."""
    offered = next((given for given in _offered(connection) if given.startswith(b"ek_")), b"")
    if (secret := client_secrets.unseal(offered, settings.api_keys or [""])) is None:
        try:
            check_key(connection, settings)
        except DuplexError as error:
            unknown = DuplexError("unauthorized", "This client secret was not made with any of this server's keys.")
            raise unknown if offered else error from None
        return Admitted(Caller(is_trusted(connection, settings)), {}, {})
    if secret.session.keys() - {"type", "model"} and not connection.scope["path"].endswith(REALTIME_PATHS):
        raise DuplexError("unauthorized", "This client secret has a Realtime session, so it opens only Realtime calls.")
    if is_trusted(connection, settings):
        return Admitted(Caller(identity=secret.identity), secret.session, {})
    return Admitted(Caller(), {}, secret.session)


def _offered(connection: HTTPConnection) -> list[bytes]:
    """A browser cannot set a WebSocket's headers, so it sends its key as a subprotocol."""
    scheme, _, credentials = connection.headers.get("authorization", "").partition(" ")
    keys = [credentials.strip().encode("latin-1")] if scheme.lower() == "bearer" else []
    for protocol in connection.scope.get("subprotocols", ()):
        kind, _, key = protocol.partition(".")
        if kind == "openai-insecure-api-key":
            keys.append(key.encode())
        elif kind == "duplex-key" and len(key) % 2 == 0 and set(key) <= set("0123456789abcdef"):
            keys.append(bytes.fromhex(key))
    if connection.scope["path"].endswith("/api/chat"):  # its clients can change nothing but the URL
        keys += [key.encode() for key in connection.query_params.getlist("api_key")]
    # Asterisk can send only a user name and a password. Not elsewhere: a browser would repeat them for any page.
    if scheme.lower() == "basic" and connection.scope["path"].endswith("/v1/asterisk"):
        with contextlib.suppress(ValueError):
            keys.append(base64.b64decode(credentials).partition(b":")[2])
    return keys


def check_origin(connection: HTTPConnection, settings: Settings) -> None:
    """Browsers let any site open a WebSocket to any server, and only say which site it was."""
    origin = connection.headers.get("origin")
    if origin is None or {"*", origin.lower()} & {each.lower().rstrip("/") for each in settings.allowed_origins}:
        return
    try:
        page = urlsplit(origin)
        # A site can point its own name at 127.0.0.1. So on a local server with no key, matching names prove nothing.
        names_count = bool(settings.api_keys) or not settings.loopback_only
        if is_loopback(page.hostname) or (
            names_count and page.netloc.lower() == connection.headers.get("host", "?").lower()
        ):
            return
    except ValueError:
        pass
    raise DuplexError("forbidden_origin", "Pages from that origin may not use this server. See --allow-origin.")
