"""Keys, origins, TLS and limits."""

import asyncio
import json
import ssl

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from duplex import DuplexError, DuplexSession
from duplex.streaming.wire import MAX_MESSAGE_BYTES
from duplex_server.tls import certificate_in
from tests.server.test_native import next_json, started
from tests.support.conversation import until
from tests.support.scripted import ScriptedModel
from tests.support.server import serving

ROUTES = ["/v1/duplex", "/api/chat", "/v1/realtime"]


async def status(url, **options):
    try:
        async with connect(url, **options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


@pytest.mark.parametrize("route", ROUTES)
async def test_every_route_needs_a_key(route):
    with serving(ScriptedModel(), api_keys=("first", "sec/ret=")) as server:
        url = server.url + route
        assert await status(url) == 401
        assert await status(url, additional_headers={"Authorization": "Bearer firs"}) == 401
        assert await status(url, subprotocols=["duplex", "duplex-key.zz"]) == 401
        assert await status(url, additional_headers={"Authorization": "Bearer first"}) == 101
        assert await status(url, subprotocols=["duplex", f"duplex-key.{b'sec/ret='.hex()}"]) == 101
        assert await status(url, subprotocols=["realtime", "openai-insecure-api-key.first"]) == 101
        assert await status(f"{url}?api_key=first") == (101 if route == "/api/chat" else 401)


async def test_probes_are_open_and_the_rest_needs_the_key():
    with serving(ScriptedModel(), api_keys=("key",)) as server:
        paths = ("/health", "/ready", "/metrics", "/v1/models")
        assert [httpx.get(server.http + path).status_code for path in paths] == [200, 200, 401, 401]
        assert httpx.get(f"{server.http}/v1/models", headers={"Authorization": "Bearer key"}).json()["data"][0][
            "voices"
        ]
        with pytest.raises(DuplexError) as caught:
            await DuplexSession.connect(server.url, api_key="wrong").__aenter__()
        assert caught.value.code == "unauthorized"


@pytest.mark.parametrize(
    ("origin", "host", "settings", "wanted"),
    [
        ("https://other.example", "localhost", {}, 403),
        ("null", "localhost", {}, 403),
        ("http://[", "localhost", {}, 403),
        ("http://localhost.other.example", "localhost", {}, 403),
        ("http://rebound.example", "rebound.example", {}, 403),
        ("http://localhost:5173", "localhost", {}, 101),
        ("https://app.example", "localhost", {"allowed_origins": ("https://app.example/",)}, 101),
        ("http://gpu.example", "gpu.example", {"loopback_only": False}, 101),
        ("http://other.example", "gpu.example", {"loopback_only": False}, 403),
    ],
)
async def test_another_sites_page_cannot_use_the_server(origin, host, settings, wanted):
    with serving(ScriptedModel(), **settings) as server:
        # The name goes only in the Host header. The connection itself is to loopback.
        address = {"host": "127.0.0.1", "port": server.port, "proxy": None}
        assert await status(f"ws://{host}/api/chat", origin=origin, **address) == wanted


async def test_a_generated_certificate_is_kept_and_can_be_trusted(tmp_path, monkeypatch):
    certificate, key = certificate_in(tmp_path / "tls", "127.0.0.1")
    before = certificate.read_bytes()
    assert key.stat().st_mode & 0o077 == 0
    with serving(ScriptedModel(), certificate=certificate_in(tmp_path / "tls", "127.0.0.1")) as server:
        url = f"https://127.0.0.1:{server.port}"
        with pytest.raises(DuplexError, match="certificate"):
            await DuplexSession.connect(url).__aenter__()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        async with DuplexSession.connect(url) as session:
            await until(session, "audio")
        assert httpx.get(f"{url}/ready", verify=ssl.create_default_context()).is_success
    assert certificate.read_bytes() == before
    key.write_text("junk")
    with pytest.raises(DuplexError, match="matching pair"):
        certificate_in(tmp_path / "tls", "127.0.0.1")


@pytest.mark.parametrize(("model", "settings"), [({"sessions": 1}, {}), ({}, {"max_connections": 1})])
async def test_a_full_server_refuses_before_the_upgrade_and_says_when_to_retry(model, settings):
    with serving(ScriptedModel(**model), **settings) as server:
        async with DuplexSession.connect(server.url):
            assert [await status(server.url + route) for route in ROUTES] == [503] * 3
            with pytest.raises(DuplexError) as caught:
                await DuplexSession.connect(server.url).__aenter__()
            assert (caught.value.code, caught.value.retry_after) == ("server_full", 5)
            assert 'duplex_refusals_total{reason="server_full"} 4.0' in httpx.get(f"{server.http}/metrics").text


async def test_slow_handshakes_and_idle_calls_are_ended():
    with serving(ScriptedModel(), handshake_s=1, idle_s=1.5) as server:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"GET /health HTTP/1.1\r\nHost: lo")
        assert await reader.read() == b""
        writer.close()
        async with connect(f"{server.url}/v1/duplex") as mute:
            assert (await next_json(mute, "fatal"))["code"] == "timeout"
        idle, _ = await started(server)
        assert (await next_json(idle, "fatal"))["code"] == "idle_timeout"


async def test_a_flood_or_a_huge_message_ends_only_its_own_call():
    with serving(ScriptedModel()) as server:
        async with DuplexSession.connect(server.url, mode="turn") as other:
            flood, _ = await started(server, options={"mode": "turn", "endpointing": "manual"})
            refusal = asyncio.create_task(next_json(flood, "fatal"))
            with pytest.raises(ConnectionClosed):
                while True:
                    await flood.send(json.dumps({"type": "ack", "messages": 0, "padding": " " * 2**20}))
                    await asyncio.sleep(0)
            assert (await refusal)["code"] == "rate_limited"

            huge, _ = await started(server)
            with pytest.raises(ConnectionClosed):
                await huge.send(bytes(MAX_MESSAGE_BYTES + 4))
                await next_json(huge, "nothing")
            await other.say("Still here.")
            await until(other, "text")
