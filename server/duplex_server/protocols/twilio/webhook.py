"""Twilio's two requests for each call: one when it rings, and one when its stream has ended."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response

from duplex.errors import DuplexError
from duplex_server.gateway import Gateway
from duplex_server.protocols.twilio import parameters, twiml
from duplex_server.protocols.twilio.signatures import check_signature, route_url
from duplex_server.transports.websocket import read_body

MAX_FORM_BYTES, MAX_FIELDS = 2**16, 256
NEXT_STEP_S = 5.0


class NextSteps:
    """TwiML for calls whose streams have just ended. A stream cannot carry it, so Twilio has to come and ask."""

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[bytes, asyncio.Event]] = {}

    async def offer(self, call_sid: str, document: bytes, close_stream: Awaitable[None]) -> bool:
        """Returns whether Twilio came. Until then the call counts as a connection, so a draining server waits too."""
        self._waiting[call_sid] = document, (taken := asyncio.Event())
        try:
            await close_stream
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(taken.wait(), NEXT_STEP_S)
            return taken.is_set()
        finally:
            self._waiting.pop(call_sid, None)

    def take(self, call_sid: str) -> bytes:
        if call_sid not in self._waiting:
            return twiml.hang_up()
        document, taken = self._waiting[call_sid]
        taken.set()
        return document


async def serve_webhook(gateway: Gateway, next_steps: NextSteps, request: Request) -> Response:
    try:
        fields = await _form(request)
        check_signature(request, gateway.settings, fields)
        call_sid = request.path_params.get("call_sid")
        document = next_steps.take(call_sid) if call_sid else _connect(gateway, request, dict(fields))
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
    gateway.admit(gateway.host.info.modes[0])
    return twiml.connect(f"{route_url(request, gateway.settings)}/{call_sid}", custom)
