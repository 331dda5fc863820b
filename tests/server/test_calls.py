"""POST /v1/calls, against a stand-in for Twilio's API."""

import asyncio
import base64
from types import SimpleNamespace
from urllib.parse import parse_qsl

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from duplex import DuplexError
from duplex_server.routes import calls
from duplex_server.settings import Settings
from tests.agent.test_tools import with_chat
from tests.server.test_twilio import Listener, assert_nothing_is_left
from tests.support.carrier import ACCOUNT, CALLED, CALLER, PUBLIC_URL, SIGNED, TOKEN, Carrier
from tests.support.chat_server import running_app
from tests.support.server import eventually, serving

ORDER = {"to": "+1 (202) 555-0100", "from": CALLED}
UNVERIFIED, GARBLED, SLOW = "+12025550101", "+12025550102", "+12025550103"


@pytest.fixture(scope="module")
def site():
    forms, agent = [], Listener(auto_respond=False)

    async def create(request):
        assert request.headers["authorization"] == "Basic " + base64.b64encode(f"{ACCOUNT}:{TOKEN}".encode()).decode()
        forms.append(form := dict(parse_qsl((await request.body()).decode())))
        if form["To"] == UNVERIFIED:
            return JSONResponse({"code": 21219, "message": "The number is unverified.", "status": 400}, 400)
        while form["To"] == SLOW and not await request.is_disconnected():
            await asyncio.sleep(0.01)
        return Response("<html>") if form["To"] == GARBLED else JSONResponse({"sid": "CA1", "status": "queued"}, 201)

    api = Starlette(routes=[Route(f"/2010-04-01/Accounts/{ACCOUNT}/Calls.json", create, methods=["POST"])])
    with running_app(api) as port, httpx.Client(verify=False) as http:
        settings = {"twilio_account_sid": ACCOUNT, "twilio_api_url": f"http://127.0.0.1:{port}", **SIGNED}
        with serving(with_chat({}, agent=agent), api_keys=("key",), **settings) as server:

            def post(body, key="key", path="/v1/calls"):
                return http.post(server.http + path, json=body, headers={"Authorization": f"Bearer {key}"})

            yield SimpleNamespace(server=server, forms=forms, agent=agent, post=post)


async def test_a_placed_call_reaches_the_agent_with_its_metadata_and_who_answered(site):
    extra = {"metadata": {"name": "Zoë & co?=#"}, "options": {"barge_in": False}, "status_callback": "https://a.test/"}
    response = site.post(ORDER | extra)
    assert (response.status_code, response.json()) == (201, {"call_sid": "CA1", "status": "queued"})
    query = (form := site.forms.pop()).pop("Url").removeprefix(f"{PUBLIC_URL}/v1/twilio")
    assert form == {"To": CALLER, "From": CALLED, "MachineDetection": "Enable", "StatusCallback": "https://a.test/"}
    fields = {"From": CALLED, "To": CALLER, "Direction": "outbound-api", "AnsweredBy": "machine_start"}
    async with Carrier(site.server.http, query, **fields) as phone:
        await eventually(lambda: phone.answered)
    [call] = site.agent.calls
    assert (call.identity["answered_by"], call.identity["to"]) == ("machine_start", CALLER)
    assert (call.metadata["name"], call.options["barge_in"]) == ("Zoë & co?=#", False)
    assert site.post(ORDER | {"machine_detection": "off"}).is_success and "MachineDetection" not in site.forms.pop()


def test_only_a_key_places_a_call(site):
    secret = site.post({}, path="/v1/realtime/client_secrets").json()["value"]
    assert [site.post(ORDER, key).status_code for key in (secret, "wrong")] == [401, 401] and not site.forms


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"to": "555 0100"}, "country code"),
        ({"form": CALLED}, "unknown field"),
        ({"metadata": {"answered_by": "human"}}, "meaning of its own"),
        ({"options": {"tools": "all"}}, "cannot be set here"),
        ({"options": {"prompt": "é" * 1000}}, "too much"),
    ],
)
def test_a_bad_request_rings_nobody(site, change, cause):
    response = site.post(ORDER | change)
    assert response.is_client_error and cause in response.json()["message"] and not site.forms


@pytest.mark.parametrize(
    ("to", "code", "cause"),
    [
        (UNVERIFIED, "carrier_refused", "21219: The number is unverified."),
        (GARBLED, "carrier_refused", "HTTP 200"),
        (SLOW, "carrier_unreachable", "may still have been placed"),
    ],
)
async def test_a_carrier_that_fails_is_named_and_not_asked_twice(site, to, code, cause, monkeypatch):
    monkeypatch.setattr(calls, "API_S", 0.5 if to == SLOW else 15)
    response = site.post(ORDER | {"to": to})
    assert (response.status_code, response.json()["code"]) == (502, code) and cause in response.json()["message"]
    await eventually(lambda: site.forms)
    assert site.forms.pop() and not site.forms and TOKEN not in response.text
    await assert_nothing_is_left(site.server)


def test_a_server_places_calls_only_if_it_was_set_up_to():
    with serving(with_chat({}), **SIGNED) as server:
        assert httpx.post(f"{server.http}/v1/calls", json=ORDER, verify=False).json()["code"] == "calls_unsupported"
    for settings in (SIGNED, {"api_keys": ("key",)}, SIGNED | {"api_keys": ("k",), "twilio_api_url": "http://a.test"}):
        with pytest.raises(DuplexError, match=r"--api-key|https"):
            Settings(twilio_account_sid=ACCOUNT, **settings)
