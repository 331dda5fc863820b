"""/v1/twilio: Twilio makes a request when a call rings, opens its stream, and makes another when that has ended."""

import re
from functools import partial
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket

from duplex.errors import DuplexError
from duplex.streaming.twilio import PATH, TEST_HEADER
from duplex_server.access import check_key, is_local, is_trusted
from duplex_server.driver import Driver, farewell, run_call
from duplex_server.gateway import Caller, Gateway
from duplex_server.protocols.twilio import parameters
from duplex_server.protocols.twilio.protocol import TwilioProtocol
from duplex_server.protocols.twilio.testing import TestedProtocol
from duplex_server.routes import calls
from duplex_server.routes.http import read_body
from duplex_server.routes.signatures import check_signature, route_url
from duplex_server.routes.sockets import serve_socket
from duplex_server.routes.twilio_line import STREAM_WITHIN_S, Line, NextSteps, connect
from duplex_server.transports.websocket import Socket

MAX_FORM_BYTES, MAX_FIELDS = 2**16, 256


def routes(gateway: Gateway) -> list[BaseRoute]:
    """A call's stream, and the request that follows it, have its id in their path so that a proxy can pair them."""
    next_steps, seals = (
        NextSteps(gateway.siblings),
        parameters.Seals(gateway.settings.twilio_auth_tokens, gateway.siblings),
    )

    def protocol_for(socket: WebSocket) -> TwilioProtocol:
        check_signature(socket, gateway.settings)
        caller = Caller(trusted=not gateway.settings.twilio_auth_tokens and is_local(socket))
        if is_test := TEST_HEADER in socket.headers:
            check_key(socket, gateway.settings)
            if not is_trusted(socket, gateway.settings):
                raise DuplexError("unauthorized", "Only a server with an API key takes a test's call from elsewhere.")
        kind = TestedProtocol if is_test else TwilioProtocol
        call_sid, url = socket.path_params.get("call_sid"), route_url(socket, gateway.settings)
        return kind(gateway, caller, call_sid, seals, url, is_back=call_sid in next_steps.away)

    async def run(socket: Socket, protocol: TwilioProtocol) -> None:
        if not (protocol.is_back and (line := next_steps.away.get(protocol.signed_sid or ""))):
            protocol.is_back = False
            return await run_call(Line(socket, protocol, next_steps), protocol)
        async with farewell(socket, protocol):
            await Driver(socket, protocol).start()
            await line.adopt(socket, protocol.stream_sid)

    return [
        Route(calls.PATH, partial(calls.place_call, gateway), methods=["POST"]),
        *(
            route
            for path in (PATH, f"{PATH}/", f"{PATH}/{{call_sid}}")
            for route in (
                Route(path, partial(serve_webhook, gateway, next_steps), methods=["GET", "POST"]),
                WebSocketRoute(path, partial(serve_socket, gateway, protocol_for, run)),
            )
        ),
    ]


async def serve_webhook(gateway: Gateway, next_steps: NextSteps, request: Request) -> Response:
    try:
        fields = await _form(request)
        check_signature(request, gateway.settings, fields)
        if call_sid := request.path_params.get("call_sid"):
            document = next_steps.take(call_sid, request.query_params.get("step"), dict(fields))
        else:
            document = _connect(gateway, request, dict(fields))
    except DuplexError as error:
        gateway.count_refusal(error)
        raise
    return Response(document, media_type="text/xml")


async def _form(request: Request) -> list[tuple[str, str]]:
    if request.method != "POST":
        raise DuplexError("invalid_message", "This is Twilio's voice webhook. Set its method to HTTP POST.")
    body = await read_body(request, MAX_FORM_BYTES)
    try:
        return parse_qsl(body.decode(errors="replace"), keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise DuplexError("invalid_message", f"The form has over {MAX_FIELDS} fields.") from None


def _connect(gateway: Gateway, request: Request, form: dict[str, str]) -> bytes:
    """A server with no room answers 503, so that a proxy tries another worker, and Twilio its fallback URL."""
    if not re.fullmatch(r"[\w-]{1,64}", call_sid := form.get("CallSid", ""), re.ASCII):
        raise DuplexError("invalid_message", "The body must be Twilio's form for a voice call, with a CallSid.")
    custom = parameters.from_webhook(request.query_params, form)
    gateway.admit({})
    return connect(gateway, f"{route_url(request, gateway.settings)}/{call_sid}", call_sid, custom, STREAM_WITHIN_S)
