"""Offers, packets and callers that go wrong. Each leaves nothing behind, and harms no other call."""

import asyncio
import contextlib
import gc
import random
import re
import socket
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from aioice import stun
from aiortc.rtp import is_rtcp
from aiortc.sdp import candidate_from_sdp

from duplex import DuplexError
from duplex.frames import level
from duplex.streaming.opus import PacketDecoder, PacketEncoder
from duplex_server.transports.webrtc import ice
from duplex_server.transports.webrtc.audio import MAX_CONCEALED, MAX_HELD, Reorderer
from duplex_server.transports.webrtc.offer import read_offer
from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import with_chat
from tests.support.audio import joined, silence, tone
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving
from tests.support.webrtc import Caller, calling
from tests.webrtc.test_calls import TRANSCRIBED


def held(server):
    """What a call takes: a connection, a slot, ports, threads, and tasks on the server's loop."""
    tasks = asyncio.all_tasks(server.server.servers[0].get_loop())
    threads = [each for each in threading.enumerate() if "decoder" in each.name]
    slots = sum(server.server.gateway.runtime.worker.snapshot().calls.values())
    return server.server.gateway.connections, slots, len(psutil.Process().net_connections("udp")), threads, len(tasks)


@contextlib.asynccontextmanager
async def left_clean(caplog, model=None, **settings):
    with serving(model or ScriptedModel(frames_per_word=1), **settings) as server:
        before = held(server)
        yield server
        with contextlib.suppress(TimeoutError):
            await eventually(lambda: held(server) == before)
        assert held(server) == before
    gc.collect()  # so that an exception that nobody retrieved is logged
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.fixture
async def offer():
    async with Caller() as caller:
        pass
    return caller.offer


def without(offer, start):
    return re.sub(rf"^{start}.*\n", "", offer, flags=re.M)


async def test_a_bad_offer_is_refused_with_its_cause(offer, caplog):
    audio = offer[offer.index("m=audio") : offer.index("m=application")]
    async with Caller("G722") as wideband:
        pass
    cases = [
        (b"", "invalid_offer", "v=0"),
        (b'{"sdp": "v=0"}', "invalid_offer", "v=0"),
        (b"v=0\xff\x00", "invalid_offer", "not valid SDP"),
        (offer.replace("m=audio", "m=video"), "invalid_offer", "Video"),
        (offer + audio, "invalid_offer", "one audio track"),
        (offer.replace(audio, ""), "invalid_offer", "one audio track"),
        (offer.replace("a=sendrecv", "a=sendonly"), "invalid_offer", "receive audio"),
        (without(offer, "a=group"), "invalid_offer", "BUNDLE"),
        (without(offer, "a=fingerprint"), "invalid_offer", "a=fingerprint"),
        (without(offer, "a=ice-ufrag"), "invalid_offer", "ICE username"),
        (without(offer, "a=rtcp-mux"), "invalid_offer", "RTCP mux"),
        (offer + "a=x\r\n" * 400, "invalid_offer", "400 lines"),
        (offer + "x" * 2**18, "too_large", "bytes"),
        (wideband.offer, "unsupported_codec", "Opus, PCMU and PCMA"),
    ]
    async with left_clean(caplog) as server, httpx.AsyncClient(base_url=f"{server.http}/v1") as http:

        async def refusal(path="/realtime/calls", **request):
            response = await http.post(path, **request)
            assert response.status_code in (400, 413), response.text
            return response.json()["error"]

        for body, code, words in cases:
            error = await refusal(content=body)
            assert error["code"] == code and words in error["message"]
        for session, words in [("[", "JSON object"), ('{"audio": {"output": {"voice": "Nobody"}}}', "Unknown voice")]:
            assert words in (await refusal(files={"sdp": ("a.sdp", offer), "session": (None, session)}))["message"]
        assert "sdp part" in (await refusal(files={"offer": (None, offer)}))["message"]
        form = {"Content-Type": "multipart/form-data; boundary=x"}
        assert "malformed" in (await refusal(content=offer, headers=form))["message"]
        assert "transport" in (await refusal("/live/sessions", json={"session": {"model": "m"}}))["message"]


async def test_an_offer_saved_by_an_editor_reads_the_same(offer):
    assert read_offer("\ufeff" + offer.replace("\r\n", "\n") + "\n", False) == read_offer(offer, False)


@pytest.mark.slow
async def test_a_damaged_offer_is_answered_or_refused_and_never_a_fault(offer, caplog):
    rng, statuses = random.Random(0), set()
    async with left_clean(caplog, ScriptedModel(sessions=256), handshake_s=1) as server:
        for _ in range(150):
            words = re.split(r"([ :/]|\r\n)", offer)
            for _ in range(rng.randint(1, 3)):
                words[rng.randrange(len(words))] = rng.choice(["", "0", "-1", "9" * 30, "é", "\r\n", rng.choice(words)])
            statuses.add(httpx.post(f"{server.http}/v1/realtime/calls", content="".join(words)).status_code)
    assert statuses == {201, 400}


async def test_an_offer_that_never_connects_gives_its_slot_back_and_its_candidates_get_no_packet(offer, caplog):
    caplog.set_level("INFO", "duplex")
    with socket.socket(type=socket.SOCK_DGRAM) as bystander:
        bystander.bind(("127.0.0.1", 0))
        bystander.setblocking(False)
        offer = re.sub(r"\d+ typ host", f"{bystander.getsockname()[1]} typ host", offer)
        async with left_clean(caplog, ScriptedModel(sessions=1), handshake_s=1) as server:
            assert httpx.post(f"{server.http}/v1/realtime/calls", content=offer).status_code == 201
        with pytest.raises(BlockingIOError):
            bystander.recv(1)
    assert [each.fields["reason"] for each in caplog.records if each.msg == "call ended"] == ["ice_timeout"]


async def test_a_full_server_says_when_to_retry_and_a_call_can_be_hung_up_before_it_connects(offer, caplog):
    async with left_clean(caplog, ScriptedModel(sessions=1), handshake_s=600) as server:
        first, second = (httpx.post(f"{server.http}/v1/realtime/calls", content=offer) for _ in range(2))
        assert (second.status_code, second.headers["retry-after"]) == (503, "5")
        assert httpx.post(f"{server.http}{first.headers['location']}/hangup").status_code == 200


def test_only_public_candidates_are_ever_probed():
    """These are only read. Nothing is sent to them."""

    def candidates(*places):
        return [candidate_from_sdp(f"1 1 {protocol} 9 {ip} {port} typ host") for protocol, ip, port in places]

    hosts = "127.0.0.1 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.251 255.255.255.255"
    hosts += " ::1 fe80::1 ::ffff:10.0.0.1 64:ff9b::a00:1 printer.local localhost 2130706433 0177.0.0.1"
    others = [("udp", "93.184.216.34", 53), ("tcp", "93.184.216.34", 5000)]
    assert not ice.worth_probing(candidates(*(("udp", host, 5000) for host in hosts.split()), *others))
    public = candidates(*(("UDP", "93.184.216.34", 5000 + i) for i in range(50)))
    assert ice.worth_probing(public) == public[:8]


async def test_a_configured_stun_server_gives_the_answer_its_public_address(offer, caplog):
    class Stun(asyncio.DatagramProtocol):
        def datagram_received(self, data, sender):
            reply = stun.Message(stun.Method.BINDING, stun.Class.RESPONSE, stun.parse_message(data).transaction_id)
            reply.attributes["XOR-MAPPED-ADDRESS"] = ("127.0.0.9", 4000)
            transport.sendto(bytes(reply), sender)

    transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(Stun, ("127.0.0.1", 0))
    with contextlib.closing(transport):
        url = f"stun:127.0.0.1:{transport.get_extra_info('sockname')[1]}"
        async with left_clean(caplog, ice_servers=(url,)) as server, calling(server) as caller:
            assert "127.0.0.9 4000 typ srflx" in caller.pc.remoteDescription.sdp


def test_ice_settings_are_checked():
    (turn,) = ice.read_servers(["turns:17%3Aann:p@ss@relay.example:443"])
    assert (turn.urls, turn.username, turn.credential) == ("turns:relay.example:443", "17:ann", "p@ss")
    assert ice.read_servers([]) == [] and ice.own_address("::ffff:127.0.0.1") == "127.0.0.1"
    for urls in (["a.example"], ["stuns:a"], ["turn:a"], ["turn:u:secret@a?transport=x"], ["stun:a", "stun:b"]):
        with pytest.raises(DuplexError, match=r"ICE server is|at most one") as caught:
            ice.read_servers(urls)
        assert "secret" not in caught.value.message
    for address in ("0.0.0.0", "eth0"):
        with pytest.raises(DuplexError, match="ICE address"):
            ice.own_address(address)


@pytest.mark.parametrize("seed", range(20))
def test_packets_come_out_once_and_in_order_and_each_loss_keeps_its_place(seed):
    rng, order, first = random.Random(seed), Reorderer(), 2**16 - 100
    sent = [i for i in range(1, 300) if rng.random() > 0.1]
    arriving = sorted([*sent, *rng.sample(sent, 30)], key=lambda i: i + rng.expovariate(1))
    out = [each for i in [0, *arriving, *range(300, 304)] for each in order.add(7, (first + i) % 2**16, b"%d" % i)]
    assert len(out) == 304 and all(each in (None, b"%d" % i) for i, each in enumerate(out))
    for place, i in enumerate(arriving):
        overtaken = len({other for other in arriving[:place] if other > i})
        assert out[i] or overtaken > MAX_HELD


def test_a_packet_in_order_never_waits_and_a_long_gap_or_a_new_source_is_not_filled():
    order = Reorderer()
    assert [order.add(1, number, b"a") for number in (5, 6)] == [[b"a"], [b"a"]]
    assert [len(order.add(1, 8 + MAX_CONCEALED + i, b"b")) for i in range(3)] == [0, 0, 3]
    assert order.add(2, 0, b"c") == [b"c"]


def test_a_lost_packet_is_bridged_with_sound_and_repeated_silence_is_silent():
    encoder, decoder = PacketEncoder(), PacketDecoder()
    assert not len(decoder.conceal()) and decoder.decode(b"\xff") is None
    for pcm in tone(0.2).reshape(-1, 480):
        assert len(decoder.decode(encoder.encode(pcm))) == 480
    assert len(bridge := decoder.conceal()) == 480 and level(bridge) > 0.05
    heard = [decoder.decode(encoder.encode(pcm)) for pcm in joined(silence(2), tone(0.1)).reshape(-1, 480)]
    assert np.abs(heard[10:100]).max() < 1e-3 and level(heard[-1]) > 0.15


@pytest.mark.slow
async def test_speech_survives_lost_late_repeated_and_garbled_packets(caplog):
    rng, state = random.Random(1), SimpleNamespace(late=None, faults=0)
    async with left_clean(caplog, with_chat({})) as server, calling(server) as caller:
        send = caller.ice._send

        async def through_a_bad_network(data):
            fate = rng.choice(["ok", "ok", "ok", "ok", "ok", "ok", "lost", "late", "twice", "garbled"])
            if data[0] < 128 or is_rtcp(data):
                return await send(data)
            late, state.late = state.late, data if fate == "late" else None
            state.faults += fate != "ok"
            for each in [*{"ok": [data], "twice": [data, data], "garbled": [data[:-1]]}.get(fate, []), late]:
                each and await send(each)

        caller.ice._send = through_a_bad_network
        caller.send("session.update", session={"audio": {"input": {"transcription": {}}}})
        caller.say(joined(ONE, ONE, TWO, TWO))
        heard = await caller.until(TRANSCRIBED)
        await eventually(lambda: caller.heard_s)
    assert heard["transcript"] == "one two" and state.faults > 30


@pytest.mark.parametrize("fault", ["flood", "huge"])
async def test_a_flood_or_a_huge_message_ends_only_its_own_call(fault, caplog):
    caplog.set_level("INFO", "duplex")
    async with left_clean(caplog) as server, calling(server) as other, calling(server) as caller:
        caller.channel.send("not JSON")
        caller.send("input_audio_buffer.append", audio="AAAA")
        assert [(await caller.until("error"))["error"]["code"] for _ in range(2)] == [
            "invalid_message",
            "invalid_event",
        ]
        if fault == "huge":
            caller.pc.sctp._remote_max_message_size = 0
            caller.channel.send(" " * 2**21)
        with contextlib.suppress(ConnectionError):
            while fault == "flood" and server.server.gateway.connections > 1:
                for _ in range(50):
                    await caller.ice._send(b"\x80" * 20)
                await asyncio.sleep(0.001)
        await eventually(lambda: server.server.gateway.connections == 1)
        other.send("response.create")
        await eventually(lambda: other.heard_s)
    reasons = [each.fields["reason"] for each in caplog.records if each.msg == "call ended"]
    assert reasons == [{"flood": "rate_limited", "huge": "too_large"}[fault], "hung_up"]


@pytest.mark.slow
async def test_a_caller_who_vanishes_is_given_up(caplog, monkeypatch):
    monkeypatch.setattr("aioice.ice.CONSENT_INTERVAL", 0.2)
    monkeypatch.setattr("aioice.ice.CONSENT_FAILURES", 3)
    async with left_clean(caplog) as server, calling(server) as caller:
        await caller.ice._connection.close()  # its port closes, with no word to the server
        await eventually(lambda: not server.server.gateway.connections)
