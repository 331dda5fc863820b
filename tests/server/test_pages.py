"""What the server gives a web page: its client, the reason for a refusal, and the facts that it shows."""

import json

import httpx
import pytest
from websockets.asyncio.client import connect

from tests.agent.test_tools import with_chat
from tests.server.test_guests import Bank, secret
from tests.server.test_native import next_json
from tests.support.audio import joined, silence, tone
from tests.support.chat_server import call
from tests.support.server import serving

SITE, KEY = "https://app.example", {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def server():
    engine = with_chat({"balance": [call("balance", account="savings")]}, agent=Bank())
    with serving(engine, api_keys=("k",), allowed_origins=(SITE,)) as served:
        yield served


def test_the_client_is_served_with_no_key_to_the_sites_that_may_call(server):
    url = f"{server.http}/v1/js/"
    module = httpx.get(f"{url}duplex.js", headers={"Origin": SITE})
    assert "export class Call" in module.text and module.headers["content-type"].startswith("text/javascript")
    assert module.headers["access-control-allow-origin"] == SITE
    assert (
        "access-control-allow-origin" not in httpx.get(f"{url}duplex.js", headers={"Origin": "https://a.test"}).headers
    )
    assert {httpx.get(url + name).status_code for name in ("none.js", "package.json", "..%2Fpyproject.toml")} == {404}


def test_a_plain_request_says_why_a_socket_would_be_refused(server, monkeypatch):
    def ask(headers):
        return httpx.post(f"{server.http}/v1/duplex", headers={"Origin": SITE, **headers})

    refusal = ask({})
    assert (refusal.json()["code"], refusal.headers["access-control-allow-origin"]) == ("unauthorized", SITE)
    assert ask({"Authorization": f"Bearer {secret(server)}"}).status_code == 204
    assert ask(KEY | {"Origin": "https://a.test"}).json()["error"]["code"] == "forbidden_origin"
    monkeypatch.setattr(server.server.gateway, "connections", 10_000)
    assert ask(KEY).json()["code"] == "server_full"


async def started(server, key):
    socket = await connect(f"{server.url}/v1/duplex", additional_headers={"Authorization": f"Bearer {key}"})
    await socket.send(json.dumps({"type": "start"}))
    assert (await next_json(socket, "ready"))["transcribes"]
    return socket


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_tools_start_is_told_and_a_guest_does_not_see_its_arguments(server, trusted):
    async with await started(server, "k" if trusted else secret(server)) as socket:
        await socket.send(json.dumps({"type": "send_text", "text": "My balance?"}))
        start, end = await next_json(socket, "tool_started"), await next_json(socket, "tool")
    assert (start["id"], start["name"]) == (end["id"], "balance")
    assert start["arguments"] == ({"account": "savings"} if trusted else {})


async def test_a_guest_presses_only_real_keys(server):
    async with await started(server, secret(server)) as socket:
        for digit in ("", "12", "x", "1\n", 1):
            await socket.send(json.dumps({"type": "press_key", "digit": digit}))
            assert (await next_json(socket, "error"))["code"] == "invalid_argument"
        await socket.send(json.dumps({"type": "press_key", "digit": "#"}))
        assert (await next_json(socket, "dtmf"))["digit"] == "#"


async def test_a_boundary_says_how_much_audio_has_come_since(server):
    async with await started(server, "k") as socket:
        await socket.send(joined(tone(0.4), silence(0.56)).astype("<f4").tobytes())
        started_ago, ended_ago = [(await next_json(socket, "turn"))["ago_ms"] for _ in range(2)]
    assert (started_ago, ended_ago) == (960, 560)
