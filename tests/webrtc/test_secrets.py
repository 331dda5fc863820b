"""Client secrets, and calling from another site's page."""

import random
import sys
import time

import httpx
import openai
import pytest
from openai.types.realtime import ClientSecretCreateResponse

from duplex import DuplexError, DuplexSession
from duplex_server import client_secrets
from duplex_server.serve import Server
from duplex_server.settings import Settings
from tests.server.test_access import ROUTES, status
from tests.support.conversation import loaded
from tests.support.scripted import ScriptedModel
from tests.support.server import serving


def post(server, path, key="k", **request):
    return httpx.post(f"{server.http}/v1/{path}", headers={"Authorization": f"Bearer {key}"}, **request)


def secret_from(server, key="k", **body):
    response = post(server, "realtime/client_secrets", key, json=body)
    return ClientSecretCreateResponse.model_validate(response.json())


async def opens(server, secret, route="/v1/realtime"):
    return await status(server.url + route, subprotocols=["realtime", f"openai-insecure-api-key.{secret}"]) == 101


async def test_a_secret_opens_calls_on_any_worker_with_its_key_and_does_nothing_else():
    with serving(ScriptedModel(), api_keys=("old", "k")) as first:
        made, of_old_key = secret_from(first), secret_from(first, "old").value
    assert made.value.startswith("ek_") and 0 <= time.time() + 600 - made.expires_at < 60
    with serving(ScriptedModel(), api_keys=("k",)) as second:
        assert all([await opens(second, made.value, route) for route in ROUTES])
        async with DuplexSession.connect(second.url, api_key=made.value):
            pass
        assert not await opens(second, of_old_key)
        assert "not made with" in post(second, "realtime/calls", of_old_key).json()["error"]["message"]
        for path in ("realtime/client_secrets", "realtime/calls/any/hangup", "live/sessions/any/hangup"):
            assert post(second, path, made.value).status_code == 401
        for path in ("/metrics", "/v1/models"):
            assert httpx.get(second.http + path, headers={"Authorization": f"Bearer {made.value}"}).status_code == 401


async def test_a_secrets_session_is_in_force_from_the_start_and_holds_it_to_realtime():
    with serving(ScriptedModel(), api_keys=("k",)) as server:
        made = secret_from(server, session={"type": "realtime", "instructions": "Be brief.", "tracing": "auto"})
        assert (made.session.instructions, made.session.tracing) == ("Be brief.", None)
        async with openai.AsyncOpenAI(api_key=made.value, base_url=f"{server.http}/v1") as sdk:
            async with sdk.realtime.connect(model="any") as connection:
                assert (await connection.recv()).session.instructions == "Be brief."
            async with sdk.realtime.connect(call_id="rtc_1") as connection:
                assert "cannot join" in (await connection.recv()).error.message
        assert not await opens(server, made.value, "/v1/duplex")


@pytest.mark.parametrize("keys", [("k",), ()])
async def test_a_secret_expires_and_a_call_outlives_it(keys, monkeypatch):
    with serving(ScriptedModel(), api_keys=keys) as server:
        made = secret_from(server, expires_after={"anchor": "created_at", "seconds": 100})
        async with DuplexSession.connect(server.url, api_key=made.value, mode="turn") as session:
            monkeypatch.setattr(client_secrets, "time", type("Later", (), {"time": lambda: time.time() + 101}))
            refusal = post(server, "realtime/calls", made.value)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "secret_expired")
            assert not await opens(server, made.value)
            await session.say("Here.")
            assert (await session.reply()).text == "Here."


def test_a_changed_secret_opens_nothing():
    rng, secret = (
        random.Random(0),
        client_secrets.seal("k", 2**40, client_secrets.Secret({"instructions": "x"})).encode(),
    )
    assert client_secrets.unseal(secret, ["other", "k"]) == ({"instructions": "x"}, {})
    for place in range(len(secret) - 1):  # the last character has bits that base64 does not use
        other = rng.choice([each for each in b"aZ09\xff" if each != secret[place]])
        assert client_secrets.unseal(secret[:place] + bytes([other]) + secret[place + 1 :], ["k"]) is None
        assert client_secrets.unseal(secret[:place], ["k"]) is None


def test_a_bad_request_for_a_secret_says_why():
    cases = {
        "seconds": {"expires_after": {"seconds": 9}},
        "transcription": {"session": {"type": "transcription"}},
        "tool_choice": {"session": {"tool_choice": {"type": "function", "name": "missing"}}},
        "too long": {"session": {"instructions": random.Random(0).randbytes(9000).hex()}},
        "JSON object": [],
    }
    with serving(ScriptedModel(), api_keys=("k",)) as server:
        assert post(server, "realtime/client_secrets").status_code == 200
        assert post(server, "realtime/client_secrets", "wrong").status_code == 401
        for words, body in cases.items():
            response = post(server, "realtime/client_secrets", json=body)
            assert response.status_code in (400, 413) and words in response.json()["error"]["message"]


def test_only_an_allowed_sites_page_may_post():
    def ask(method, origin):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization,x-openai-agents-sdk"}
        return httpx.request(method, f"{server.http}/v1/realtime/calls", headers=headers)

    with serving(ScriptedModel(), api_keys=("k",), allowed_origins=("https://app.example",)) as server:
        preflight, refusal = ask("OPTIONS", "https://app.example"), ask("POST", "https://app.example")
        assert (preflight.status_code, refusal.status_code) == (204, 401)
        assert "authorization" in preflight.headers["access-control-allow-headers"]
        assert refusal.headers["access-control-allow-origin"] == "https://app.example"  # so the page can read why
        for response in (ask("OPTIONS", "https://other.example"), ask("POST", "https://other.example")):
            assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


async def test_without_the_extra_secrets_work_and_calls_name_it(monkeypatch):
    for name in ("aiortc", "aioice"):
        monkeypatch.setitem(sys.modules, name, None)
    with serving(ScriptedModel(), api_keys=("k",)) as server:
        assert await opens(server, secret_from(server).value)
        refusal = post(server, "realtime/calls")
        assert refusal.status_code == 501 and "[webrtc]" in refusal.json()["error"]["message"]
    async with loaded(ScriptedModel()) as engine:
        with pytest.raises(DuplexError, match="webrtc extra"):
            Server(engine, Settings(ice_addresses=("127.0.0.1",)))
