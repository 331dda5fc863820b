"""Signatures, and requests and messages that Twilio should never send."""

import asyncio
import json
import random

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from twilio.request_validator import RequestValidator
from websockets.exceptions import InvalidStatus

from duplex import DuplexError, Engine, sign_twilio_stream
from duplex_server.protocols.twilio.packets import FRAME_BYTES, KEPT_FRAMES, QUIET, Packets
from duplex_server.protocols.twilio.twiml import APOLOGY
from duplex_server.settings import Settings
from tests.agent.test_answering import ONE
from tests.agent.test_tools import with_chat
from tests.server.test_twilio import Listener, assert_nothing_is_left, outline
from tests.support.carrier import PUBLIC_URL, SIGNED, TOKEN, Carrier
from tests.support.chat_server import running_app
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

WEBHOOK, STREAM = f"{PUBLIC_URL}/v1/twilio", "wss://voice.example.com/v1/twilio"


@pytest.fixture(scope="module")
def module_server():
    with serving(with_chat({}, agent=Listener(auto_respond=False)), **SIGNED) as served:
        yield served


@pytest.fixture
async def server(module_server):
    yield module_server
    await assert_nothing_is_left(module_server)


async def upgrade_status(carrier, url):
    try:
        async with carrier.dial(url):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


@pytest.mark.parametrize(
    "changes", [{"token": None}, {"token": "another"}, {"public_url": "https://other.example.com"}]
)
async def test_a_missing_or_wrong_signature_is_refused_at_every_door(server, changes):
    carrier, before = Carrier(server.http, **changes), server.server.gateway.refusals["invalid_signature"]
    webhook = f"{changes.get('public_url', PUBLIC_URL)}/v1/twilio"
    for url in (webhook, f"{webhook}/{carrier.call_sid}"):
        response = await carrier.post(url)
        assert (response.status_code, response.json()["code"]) == (403, "invalid_signature")
        assert WEBHOOK in response.json()["message"]
        assert await upgrade_status(carrier, url.replace("http", "ws")) == 403
    assert server.server.gateway.refusals["invalid_signature"] == before + 4


async def test_a_signature_covers_the_form_the_query_and_the_call(server):
    carrier = Carrier(server.http)
    headers, url = carrier.headers(WEBHOOK, carrier.form), f"{server.http}/v1/twilio"
    async with httpx.AsyncClient(headers=headers) as client:
        assert (await client.post(url, data=carrier.form)).status_code == 200
        assert (await client.post(url, data=carrier.form | {"From": "+12025550111"})).status_code == 403
        assert (await client.post(f"{url}?option.prompt=Mine", data=carrier.form)).status_code == 403
        assert (await client.post(url, headers={"X-Twilio-Signature": b"\xe9" * 28})).status_code == 403
    await carrier.start(f"{STREAM}/CAanother", {})
    await carrier.socket.wait_closed()
    assert (carrier.socket.close_code, carrier.socket.close_reason) == (1008, "invalid_signature")


@pytest.mark.parametrize("algorithm", ["HMAC_SHA1", "HMAC_SHA256"])
@pytest.mark.parametrize("spelling", ["{}://voice.example.com:443/v1/twilio", "{}://voice.example.com/v1/twilio/"])
async def test_twilios_ways_of_signing_are_accepted(server, spelling, algorithm):
    carrier = Carrier(server.http, CallerName="Zoë + Ann & co")

    def headers(url, form=None):
        signed = RequestValidator(TOKEN).compute_signature(spelling.format(url.partition(":")[0]), form, algorithm)
        return {"X-Twilio-Signature": signed, "X-Twilio-Webhooks-Signature-Settings": f"key=k,algorithm={algorithm}"}

    carrier.headers = headers
    assert (await carrier.post()).status_code == 200 and await upgrade_status(carrier, STREAM) == 101


async def test_a_server_with_a_key_and_no_token_takes_no_phone_call():
    with serving(ScriptedModel(), api_keys=("key",)) as server:
        carrier = Carrier(server.http, token=None)
        assert "--twilio-auth-token" in (await carrier.post()).json()["message"]
        assert await upgrade_status(carrier, STREAM) == 403


@pytest.mark.parametrize("signed", [True, False])
async def test_a_mounted_app_takes_calls_under_its_prefix(signed):
    settings = {"twilio_auth_tokens": [TOKEN], "public_url": f"{PUBLIC_URL}/voice", "api_keys": ["k"]} if signed else {}
    async with with_chat({}) as engine:
        with running_app(Starlette(routes=[Mount("/voice", engine.asgi(**settings))])) as port:
            address = f"http://127.0.0.1:{port}/voice"
            access = {"public_url": settings["public_url"]} if signed else {"public_url": address, "token": None}
            async with Carrier(address, "?option.greeting=Hello.", **access) as phone:
                await eventually(lambda: phone.heard)


@pytest.mark.parametrize("url", [f" {PUBLIC_URL}/\r\n", "HTTPS://Voice.Example.com", WEBHOOK, f"{WEBHOOK}/"])
def test_a_public_url_may_be_pasted_in_any_usual_form(url):
    assert Settings(public_url=url).public_url == PUBLIC_URL


@pytest.mark.parametrize(
    "settings",
    [
        {"twilio_auth_tokens": [TOKEN]},
        {"twilio_auth_tokens": [" "], "public_url": PUBLIC_URL},
        {"twilio_auth_tokens": TOKEN, "public_url": PUBLIC_URL},
        *({"public_url": url} for url in ("", "voice.example.com", "https://me:pw@example.com", f"{PUBLIC_URL}?a=1")),
    ],
)
def test_settings_that_could_not_check_a_signature_are_refused(settings):
    with pytest.raises(DuplexError) as caught:
        Engine("seeded:tiny").asgi(**settings)
    assert caught.value.code == "invalid_option" and TOKEN not in caught.value.message


@pytest.mark.parametrize(
    ("query", "form", "status", "said"),
    [
        ("", {"CallSid": '"><Dial>'}, 400, "CallSid"),
        ("?option.input_rate=8000", {}, 400, "These can"),
        ("?option.mode=loud", {}, 400, "mode must be"),
        ("", {f"field{number}": "" for number in range(300)}, 400, "fields"),
        ("", {"CallerName": "a" * 70_000}, 413, "bytes"),
    ],
)
async def test_a_bad_webhook_request_is_told_why(server, query, form, status, said):
    response = await Carrier(server.http, query, **form).post()
    assert response.status_code == status and said in response.json()["message"]
    assert "POST" in httpx.get(f"{server.http}/v1/twilio").json()["message"]


async def test_a_full_server_refuses_before_the_call_is_answered():
    with serving(ScriptedModel(sessions=1), **SIGNED) as server:
        async with Carrier(server.http) as phone:
            await eventually(lambda: phone.heard)
            response = await Carrier(server.http).post()
            assert (response.status_code, response.json()["code"]) == (503, "server_full")
            assert await upgrade_status(Carrier(server.http), STREAM) == 503 and phone.connected


async def test_a_caller_whose_stream_is_refused_after_the_webhook_hears_an_apology():
    with serving(ScriptedModel(sessions=1), **SIGNED) as server:
        late = Carrier(server.http)
        [verb] = await late.twiml()
        async with Carrier(server.http) as phone:
            await eventually(lambda: phone.heard)
            assert await upgrade_status(late, verb[0].get("url")) == 503
            assert outline(await late.twiml(verb.get("action"))) == [("Say", APOLOGY), ("Hangup", None)]
        phone.form["CallStatus"] = "completed"
        assert outline(await phone.next_verbs()) == [("Hangup", None)]


async def test_a_proxy_that_ends_tls_needs_no_public_url():
    with serving(ScriptedModel()) as server:
        async with Carrier(server.http, public_url=server.http.replace("http", "https")) as carrier:
            await eventually(lambda: carrier.heard)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"mediaFormat": {"encoding": "audio/x-alaw", "sampleRate": 8000, "channels": 1}}, "unsupported_codec"),
        ({"mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 16000, "channels": 1}}, "unsupported_codec"),
        ({"streamSid": None}, "invalid_message"),
        ({"customParameters": {"a": ["b"]}}, "invalid_message"),
        ({"customParameters": {"duplex.packed.1": "e30="}}, "invalid_message"),
        ({"customParameters": {"duplex.packed.0": "WzFd"}}, "invalid_message"),
        ({"customParameters": {"a": "b" * 30_000}}, "invalid_option"),
        ({"customParameters": {"option.voice": "nobody"}}, "unknown_voice"),
    ],
)
async def test_a_bad_start_closes_the_stream_and_names_the_cause(server, changes, code):
    carrier = Carrier(server.http)
    if code == "unknown_voice":  # only signed parameters can choose one
        changes = {"customParameters": sign_twilio_stream(TOKEN, carrier.call_sid, changes["customParameters"])}
    await carrier.start(STREAM, {}, **changes)
    await carrier.socket.wait_closed()
    assert (carrier.socket.close_code, carrier.socket.close_reason) == (1008, code)


async def test_a_stream_that_never_starts_or_falls_silent_is_closed():
    with serving(ScriptedModel(), handshake_s=0.5, idle_s=0.2, **SIGNED) as server:
        carrier = Carrier(server.http)
        mute = await carrier.dial(STREAM)
        await carrier.start(STREAM, {})
        await asyncio.gather(mute.wait_closed(), carrier.socket.wait_closed())
        assert (mute.close_reason, carrier.socket.close_reason) == ("timeout", "idle_timeout")
        await assert_nothing_is_left(server)


JUNK = [
    b"\xff\x00",
    "{",
    "[]",
    *map(json.dumps, [
        {"event": "media"},
        {"event": "media", "media": {"payload": "not base64!"}},
        {"event": "media", "media": {"payload": "AAAA" * 20_000}},
        {"event": "media", "media": {"payload": "AAAA" * 2000, "track": "outbound"}},
        {"event": "media", "media": {"payload": "", "chunk": "9" * 12}},
        {"event": "media", "media": {"payload": "", "chunk": "9" * 5000}},
        {"event": "mark", "mark": {"name": "\ud800"}},
        {"event": "mark", "mark": {"name": "someone else's"}},
        {"event": "dtmf", "dtmf": {"digit": "12"}},
        {"event": "start", "start": {}},
        {"event": "something new"},
    ]),
]  # fmt: skip


async def test_junk_is_ridden_out_until_there_is_too_much_and_touches_no_other_call(server):
    agent = server.server.gateway.agent
    agent.events.clear()
    async with Carrier(server.http) as phone, Carrier(server.http) as neighbour:
        for message in JUNK:
            await phone.socket.send(message)
        phone.say(ONE)
        await eventually(lambda: agent.said("user"))
        assert agent.said("user") == ["one"] and "dtmf" not in [event.type for event in agent.events]
        await asyncio.gather(*(phone.socket.send("{") for _ in range(100)), return_exceptions=True)
        assert [verb.tag for verb in await phone.next_verbs()] == ["Say", "Hangup"]
        assert phone.socket.close_reason == "invalid_message"
        await neighbour.press("#")
        assert [verb.tag for verb in await neighbour.next_verbs()] == ["Hangup"] and neighbour.heard


async def test_a_dropped_connection_ends_the_call_with_an_apology(server):
    async with Carrier(server.http) as phone:
        await eventually(lambda: phone.answered)
        phone.socket.transport.abort()
        assert outline(await phone.next_verbs()) == [("Say", APOLOGY), ("Hangup", None)]
        await assert_nothing_is_left(server)


@pytest.mark.parametrize("seed", range(5))
def test_late_lost_and_repeated_packets_leave_the_rest_in_their_places(seed):
    rng, packets, audio = random.Random(seed), Packets(), b""
    arrivals = [
        (number + rng.choice([0, 0, 0, 2.5]), number)
        for number in range(2, 200)
        for _ in range(rng.choice([0, 1, 1, 2]))
    ]
    order = [1, *(number for _, number in sorted(arrivals)), 200]
    for number in order:
        packets.put(bytes([number]) * 160, number)
        audio += packets.take_frames()
    in_time = {number for place, number in enumerate(order) if number > max(order[:place], default=0)}
    assert 50 < len(in_time) < 200
    assert audio == b"".join((bytes([number]) if number in in_time else QUIET) * 160 for number in range(1, 201))


def test_audio_that_nobody_takes_is_bounded_and_its_leading_silence_is_skipped():
    packets = Packets()
    for number in range(1000):
        packets.put((QUIET if number < 992 else b"\x20") * 160, number)
    assert len(packets._audio) == KEPT_FRAMES * FRAME_BYTES
    packets.skip_silence()
    assert packets.take_frames() == b"\x20" * 2 * FRAME_BYTES
