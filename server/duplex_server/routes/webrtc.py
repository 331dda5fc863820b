"""The requests that begin and end WebRTC calls. Only the secrets' route works without aiortc."""

import importlib.util
import time
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from duplex.errors import DuplexError
from duplex.streaming import wire
from duplex.system.share import pause
from duplex_server import client_secrets
from duplex_server.access import check_caller, check_key, is_trusted
from duplex_server.gateway import Gateway
from duplex_server.protocols.live import protocol as live
from duplex_server.protocols.live.config import read_config
from duplex_server.protocols.realtime import protocol as realtime
from duplex_server.reading import pieces, read_json
from duplex_server.routes.cors import post_route, refusal
from duplex_server.routes.http import metadata_of, read_body

if TYPE_CHECKING:
    from duplex_server.routes.webrtc_calls import Calls

MAX_BODY_BYTES = 2**18
INVALID = "invalid_value"
CALLS = f"{realtime.PATH}/calls"


class Expiry(Struct):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=10, le=7200)] = 600


class SecretRequest(Struct):
    expires_after: Expiry | None = None
    session: dict[str, Any] | None = None
    identity: Annotated[dict[str, str], Meta(max_length=32)] = {}


class WebRtcOffer(Struct):
    type: Literal["webrtc"]
    sdp: str


class LiveRequest(Struct):
    session: dict[str, Any]
    transport: WebRtcOffer


class Routes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._settings = gateway, gateway.settings
        for key in self._settings.api_keys or ("",):
            client_secrets.cipher(key)  # slow, so not while calls are running
        self._calls = _load_calls(gateway)
        if self._settings.ice_servers or self._settings.ice_addresses:
            self._require_calls()

    def __iter__(self) -> Iterator[Route]:
        handlers = {
            f"{realtime.PATH}/client_secrets": self._make_secret,
            CALLS: self._call_realtime,
            f"{CALLS}/{{id}}/hangup": self._hang_up,
            live.PATH: self._call_live,
            f"{live.PATH}/{{id}}/hangup": self._hang_up,
        }
        return (post_route(self._gateway, path, handle) for path, handle in handlers.items())

    def _require_calls(self) -> "Calls":
        if self._calls is None:
            raise DuplexError("missing_dependency", "WebRTC needs the server's webrtc extra: pip install '.[webrtc]'.")
        return self._calls

    async def _make_secret(self, request: Request) -> Response:
        key = check_key(request, self._settings)
        asked = wire.typed(await _json(await read_body(request, MAX_BODY_BYTES) or b"{}"), SecretRequest, INVALID)
        if asked.identity and not is_trusted(request, self._settings):
            raise DuplexError(
                "unauthorized", "An identity needs a server with an API key. Anyone can make this one's secrets."
            )
        session = realtime.preview(self._gateway, asked.session or {})
        expires_at = int(time.time()) + (asked.expires_after or Expiry()).seconds
        value = client_secrets.seal(key, expires_at, client_secrets.Secret(asked.session or {}, asked.identity))
        body = {"value": value, "expires_at": expires_at, "session": session}
        return JSONResponse(body, headers={"Cache-Control": "no-store"})

    async def _call_realtime(self, request: Request) -> Response:
        (caller, granted, asked), calls = check_caller(request, self._settings), self._require_calls()
        sdp, session = await _offer_and_session(request)
        protocol = realtime.RealtimeProtocol(
            self._gateway, caller, request.query_params, metadata_of(request), granted, asked | session, route=CALLS
        )
        if isinstance(answer := await calls.answer(request, sdp, protocol), DuplexError):
            return refusal(answer)
        return Response(answer, 201, {"Location": f"{request.url.path}/{protocol.id}"}, "application/sdp")

    async def _call_live(self, request: Request) -> Response:
        caller, calls = check_caller(request, self._settings).caller, self._require_calls()
        asked = wire.typed(await _json(await read_body(request, MAX_BODY_BYTES)), LiveRequest, INVALID)
        protocol = live.LiveProtocol(self._gateway, caller, metadata_of(request), read_config(asked.session))
        if isinstance(answer := await calls.answer(request, asked.transport.sdp, protocol), DuplexError):
            return refusal(answer)
        return JSONResponse({"session": {"id": protocol.id}, "transport": {"type": "webrtc", "sdp": answer}}, 201)

    async def _hang_up(self, request: Request) -> Response:
        check_key(request, self._settings)
        self._require_calls().hang_up(request.path_params["id"])
        return Response()


def _load_calls(gateway: Gateway) -> "Calls | None":
    if not (importlib.util.find_spec("aiortc") and importlib.util.find_spec("python_multipart")):
        return None
    from duplex_server.routes.webrtc_calls import Calls

    return Calls(gateway)


async def _json(data: str | bytes) -> dict[str, Any]:
    try:
        return await read_json(data, tag=None)
    except DuplexError:
        raise DuplexError(INVALID, "The request's body, or a form's session, must be a JSON object.") from None


async def _paced(body: bytes) -> AsyncGenerator[bytes, None]:
    for piece in pieces(body, 4096):
        yield piece
        await pause()


async def _offer_and_session(request: Request) -> tuple[str, dict[str, Any]]:
    """Browsers post the bare offer. The `openai` package posts a form if it has a session to go with it."""
    body = await read_body(request, MAX_BODY_BYTES)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return body.decode(errors="replace"), {}
    try:
        form = await MultiPartParser(request.headers, _paced(body), max_files=2, max_fields=2).parse()
    except (MultiPartException, ValueError):
        raise DuplexError(INVALID, "The form is malformed. It takes an sdp part and a session part.") from None
    parts = {
        name: part if isinstance(part, str) else (await part.read()).decode(errors="replace")
        for name, part in form.items()
    }
    await form.close()
    if "sdp" not in parts or parts.keys() - {"sdp", "session"}:
        raise DuplexError(INVALID, "The form takes an sdp part, and may have a session part.")
    return parts["sdp"], await _json(parts.get("session", "{}"))
