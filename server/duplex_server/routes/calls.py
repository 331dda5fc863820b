"""POST /v1/calls places a phone call. Once it is answered, Twilio brings it to /v1/twilio like any other."""

import asyncio
import contextlib
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import httpx2
import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from duplex.errors import DuplexError
from duplex.streaming import wire
from duplex.streaming.twilio import OPTION_PREFIX, PHONE_FIELDS, e164, sip_address
from duplex_server.access import check_key
from duplex_server.gateway import Gateway
from duplex_server.protocols.twilio import parameters
from duplex_server.protocols.twilio.twiml import A_NUMBER
from duplex_server.routes.http import read_body, refusal_response
from duplex_server.routes.signatures import route_url
from duplex_server.settings import Settings

PATH = "/v1/calls"
MAX_BODY_BYTES = 2**14
MAX_URL_CHARS = 4000  # Twilio's limit
API_S = 15.0
MACHINE_DETECTION = {"quick": "Enable", "message_end": "DetectMessageEnd", "off": None}
STATUSES = {"calls_unsupported": 501, "carrier_refused": 502, "carrier_unreachable": 502}  # a proxy repeats a 503


class Order(msgspec.Struct, forbid_unknown_fields=True):
    to: str
    from_: str = msgspec.field(name="from")
    metadata: dict[str, str] = {}
    options: dict[str, str | bool] = {}
    machine_detection: Literal["quick", "message_end", "off"] = "quick"
    status_callback: Annotated[str, Meta(pattern="^https?://")] | None = None


async def place_call(gateway: Gateway, request: Request) -> Response:
    settings = gateway.settings
    try:
        check_key(request, settings)
        if not settings.twilio_account_sid:  # which `Settings` takes only along with an API key
            raise DuplexError("calls_unsupported", "This server places no calls. Give it --twilio-account-sid.")
        order = wire.typed(wire.parse(await read_body(request, MAX_BODY_BYTES), None), Order)
        form = _form(order, route_url(request, settings))
        gateway.admit({})
        gateway.connections += 1
        try:
            return JSONResponse(await _create(settings, form), 201)
        finally:
            gateway.connections -= 1
    except DuplexError as error:
        response = refusal_response(error)
        response.status_code = STATUSES.get(error.code, response.status_code)
        return response


def _form(order: Order, webhook: str) -> dict[str, str]:
    """All that the call needs is in its webhook's URL, so any worker can take it."""
    to, from_ = e164(order.to) or sip_address(order.to), e164(order.from_)
    if not (to and from_):
        raise DuplexError("invalid_message", f"to and from each take {A_NUMBER}, and to also a sip: address.")
    if own := [name for name in order.metadata if name in PHONE_FIELDS or name.startswith((OPTION_PREFIX, "duplex."))]:
        raise DuplexError("invalid_option", f"{own[0][:40]!a} has a meaning of its own, so metadata cannot have it.")
    query = {f"metadata.{name}": value for name, value in order.metadata.items()}
    query |= {OPTION_PREFIX + name: str(value) for name, value in order.options.items()}
    try:
        url = webhook + (f"?{urlencode(query)}" if query else "")
    except UnicodeEncodeError:
        raise DuplexError("invalid_message", "The text is not valid Unicode.") from None
    if len(url) > MAX_URL_CHARS:
        raise DuplexError("too_large", "metadata and options hold too much. Set a long prompt in an agent.")
    parameters.from_webhook(query, {})  # better refused now than when someone has picked up
    more = {"MachineDetection": MACHINE_DETECTION[order.machine_detection], "StatusCallback": order.status_callback}
    return {"To": to, "From": from_, "Url": url} | {name: value for name, value in more.items() if value}


async def _create(settings: Settings, form: dict[str, str]) -> dict[str, Any]:
    """It is never repeated, since that could ring someone twice."""
    account = settings.twilio_account_sid or ""
    url, auth = f"{settings.twilio_api_url}/2010-04-01/Accounts/{account}/Calls.json", settings.twilio_auth_tokens[0]
    client = await asyncio.to_thread(httpx2.AsyncClient, timeout=None)  # loading certificates would hold up calls
    try:
        async with client, asyncio.timeout(API_S):
            response = await client.post(url, data=form, auth=(account, auth))
    except (httpx2.HTTPError, TimeoutError) as error:
        message = f"Twilio's API did not answer ({type(error).__name__}). The call may still have been placed."
        raise DuplexError("carrier_unreachable", message) from None
    body: dict[str, Any] = {}
    with contextlib.suppress(DuplexError):
        body = wire.parse(response.content, None)
    if response.is_success and isinstance(body.get("sid"), str):
        return {"call_sid": body["sid"], "status": body.get("status")}
    reason = f", with error {body.get('code')}: {body['message']}"[:500] if "message" in body else "."
    raise DuplexError("carrier_refused", f"Twilio answered HTTP {response.status_code}{reason}")
