"""/v1/twilio: Twilio makes a request when a call rings, opens its stream, and makes another when that has ended."""

import asyncio
import contextlib
import logging
import re
from functools import partial
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket

from duplex.errors import DuplexError
from duplex.streaming.twilio import PATH, TEST_HEADER, sign_twilio_stream
from duplex_server.access import check_key, is_local, is_trusted
from duplex_server.driver import run_call
from duplex_server.gateway import Caller, Gateway
from duplex_server.protocols.twilio import parameters, twiml
from duplex_server.protocols.twilio.protocol import TwilioProtocol
from duplex_server.protocols.twilio.testing import TestedProtocol
from duplex_server.routes.http import read_body
from duplex_server.routes.signatures import check_signature, route_url
from duplex_server.routes.sockets import serve_socket
from duplex_server.siblings import Siblings
from duplex_server.transports.websocket import Socket

MAX_FORM_BYTES, MAX_FIELDS = 2**16, 256
NEXT_STEP_S, KEPT_S = 5.0, 60.0  # that a call waits for Twilio to ask what follows, and that the answer is kept
STREAM_WITHIN_S = 60.0

log = logging.getLogger("duplex")


class NextSteps:
    """TwiML for calls whose streams have just ended, until Twilio comes to ask for it."""

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._waiting: dict[str, tuple[bytes, asyncio.Event]] = {}

    def offer(self, call_sid: str, document: bytes) -> None:
        self._waiting[call_sid] = document, (taken := asyncio.Event())
        self._siblings.claim(call_sid)  # so that its request is passed on to this front end
        asyncio.get_running_loop().call_later(KEPT_S, self._forget, call_sid, taken)

    def take(self, call_sid: str, form: dict[str, str]) -> bytes:
        if call_sid in self._waiting:
            document, taken = self._waiting[call_sid]
            taken.set()
            self._forget(call_sid, taken)
            return document
        if form.get("CallStatus") == "completed":  # the caller hung up
            return twiml.hang_up()
        log.warning("A phone caller was given an apology: their stream was refused or lost, or was on another worker.")
        return twiml.apologise()

    def _forget(self, call_sid: str, taken: asyncio.Event) -> None:
        if call_sid in self._waiting and self._waiting[call_sid][1] is taken:  # a call can have a second stream
            del self._waiting[call_sid]
            self._siblings.release(call_sid)

    async def wait_until_taken(self, call_sid: str) -> bool:
        """False if there is an offer and Twilio does not come."""
        with contextlib.suppress(TimeoutError):
            return call_sid not in self._waiting or await asyncio.wait_for(
                self._waiting[call_sid][1].wait(), NEXT_STEP_S
            )
        return False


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
        return kind(gateway, caller, socket.path_params.get("call_sid"), seals, next_steps.offer)

    async def run(socket: Socket, protocol: TwilioProtocol) -> None:
        """The call counts as a connection until Twilio has its next step, so a draining server waits too."""
        await run_call(socket, protocol)
        will_ask = protocol.transfer or protocol.signed_sid  # other people's TwiML may have no `action`
        if will_ask and not await next_steps.wait_until_taken(protocol.call_sid) and protocol.transfer:
            log.warning("A transfer failed: Twilio did not ask this worker what follows the stream. See docs/phone.md.")

    return [
        route
        for path in (PATH, f"{PATH}/", f"{PATH}/{{call_sid}}")
        for route in (
            Route(path, partial(serve_webhook, gateway, next_steps), methods=["GET", "POST"]),
            WebSocketRoute(path, partial(serve_socket, gateway, protocol_for, run)),
        )
    ]


async def serve_webhook(gateway: Gateway, next_steps: NextSteps, request: Request) -> Response:
    try:
        fields = await _form(request)
        check_signature(request, gateway.settings, fields)
        call_sid = request.path_params.get("call_sid")
        document = next_steps.take(call_sid, dict(fields)) if call_sid else _connect(gateway, request, dict(fields))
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
    for token in gateway.settings.twilio_auth_tokens[:1]:
        custom = sign_twilio_stream(token, call_sid, custom, STREAM_WITHIN_S)
    return twiml.connect(f"{route_url(request, gateway.settings)}/{call_sid}", custom)
