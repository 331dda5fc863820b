"""Twilio cannot send our key. It signs each request instead, over the URL that it asked for."""

import hmac
from collections.abc import Sequence
from urllib.parse import SplitResult, urlsplit

from starlette.requests import HTTPConnection

from duplex.errors import DuplexError
from duplex.streaming.twilio import PATH, SIGNATURE_HEADER, signature
from duplex_server.access import check_origin
from duplex_server.settings import Settings

SHA256_CHARS = 44  # in base64. A shared key may sign with it, where an auth token uses SHA-1


def route_url(connection: HTTPConnection, settings: Settings) -> str:
    """Where Twilio finds /v1/twilio. A server that checks signatures always has a public URL, and trusts no header."""
    if settings.public_url:
        return settings.public_url + PATH
    mounted_at = connection.scope.get("root_path", "")
    # Twilio streams only over TLS, whatever the last hop was. It signs every request, so that shows who is asking.
    is_secure = connection.url.is_secure or SIGNATURE_HEADER in connection.headers
    return f"{'https' if is_secure else 'http'}://{connection.url.netloc}{mounted_at}{PATH}"


def check_signature(connection: HTTPConnection, settings: Settings, form: Sequence[tuple[str, str]] = ()) -> None:
    if not settings.twilio_auth_tokens:
        if settings.api_keys:
            message = "A server with an API key takes only signed calls. Give it --twilio-auth-token and --public-url."
            raise DuplexError("invalid_signature", message)
        return check_origin(connection, settings)

    url = route_url(connection, settings)
    if call_sid := connection.path_params.get("call_sid"):
        url += f"/{call_sid}"
    if connection.scope["type"] == "websocket":
        url = url.replace("http", "ws", 1)
    given = connection.headers.get(SIGNATURE_HEADER, "")
    digest = "sha256" if len(given) == SHA256_CHARS else "sha1"
    query = connection.scope["query_string"].decode("latin-1")
    if not any(
        hmac.compare_digest(given.encode(), signature(token, spelling + (query and f"?{query}"), form, digest).encode())
        for token in settings.twilio_auth_tokens
        for spelling in _spellings(urlsplit(url))
    ):
        message = f"{SIGNATURE_HEADER} is missing, or was not made with this server's auth token for {url[:200]}."
        raise DuplexError("invalid_signature", message)


def _spellings(url: SplitResult) -> set[str]:
    """Twilio signs some requests with the port and some without, and may add a slash to a stream's URL."""
    host, _, port = url.netloc.rpartition(":") if url.netloc.rpartition(":")[2].isdigit() else (url.netloc, "", "")
    port = port or ("443" if url.scheme in ("https", "wss") else "80")
    return {f"{url.scheme}://{netloc}{url.path}{end}" for netloc in (host, f"{host}:{port}") for end in ("", "/")}
