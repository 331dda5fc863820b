"""/v1/duplex and DuplexSession, over real sockets."""

import asyncio
import json
import random
import threading

import numpy as np
import psutil
import pytest
import torch
from websockets.asyncio.client import connect

from duplex import DuplexError, DuplexSession
from duplex.commands import End
from duplex.runtime import call
from duplex.streaming import client
from duplex_server.gateway import Caller, CallRequest
from tests.support.audio import joined, silence, tone
from tests.support.checkpoints import CONFORMING, TINY, USER
from tests.support.conversation import audio_of, converse, of_type, until
from tests.support.relay import Relay
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import eventually, serving

TURN = joined(tone(0.8), silence(0.8))


@pytest.fixture
def server():
    with serving(ScriptedModel()) as served:
        yield served


async def started(server, **start):
    socket = await connect(f"{server.url}/v1/duplex", max_queue=4)
    await socket.send(json.dumps({"type": "start", **start}))
    return socket, json.loads(await socket.recv())


async def next_json(socket, kind):
    async for data in socket:
        if isinstance(data, str) and json.loads(data)["type"] == kind:
            return json.loads(data)


@pytest.mark.parametrize("chunks", [[160], [0, 1, 161]])
async def test_8_khz_audio_in_any_chunking_gives_the_same_samples(tiny, chunks):
    pcm, options = tone(0.6, rate=8000), {**CONFORMING, "input_rate": 8000, "output_rate": 8000}
    edges = np.cumsum(chunks * 30)
    with serving(tiny) as server:
        whole = await converse(DuplexSession.connect(server.url, **options), pcm)
        async with DuplexSession.connect(server.url, **options) as session:
            for piece in np.split(pcm, edges[edges < len(pcm)]):
                await session.send(piece)
            await session.end()
            pieces = [event async for event in session]
    assert {len(event.pcm) for event in of_type(whole, "audio")} == {640}
    np.testing.assert_array_equal(audio_of(pieces), audio_of(whole))


@pytest.mark.parametrize(
    "convert",
    [
        lambda pcm: (pcm * 32767).astype(np.int16),
        lambda pcm: np.stack([pcm, pcm], 1).astype(np.float64),
        lambda pcm: torch.from_numpy(np.stack([pcm, pcm])),
    ],
)
async def test_send_takes_samples_as_people_have_them(server, convert):
    async with DuplexSession.connect(server.url, mode="turn", realtime=False) as session:
        await session.send(convert(TURN))
        assert (await until(session, "user_ended"))[-1].at_ms == 800


async def test_a_streamed_say_and_an_update_cross_the_socket(server):
    async def words():
        for piece in ("Hel", "lo <b>", "there"):
            yield piece

    async with DuplexSession.connect(server.url, mode="turn", realtime=False) as session:
        await session.update(prompt="new")
        await session.say(words())
        await session.end()
        assert (await until(session, "transcript"))[-1].text == "Hello <b>there"
    assert server.runtime.model.streams[-1].persona.prompt == "new"


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        ({"voice": "../../etc/passwd"}, "unknown_voice", "(alto)"),
        ({"voice": {"base64": "AAAA"}}, "invalid_voice", "Cannot decode"),
        ({"text_temperature": float("nan")}, "invalid_option", "from 0 to 100"),
        ({"promt": "x"}, "invalid_option", "Did you mean 'prompt'"),
        ({"prompt": "x" * 100_001}, "invalid_option", "at most 100000"),
        ({"prompt": "\ud800"}, "invalid_option", "must be text"),
    ],
)
async def test_a_bad_start_is_refused_by_name(tiny, options, code, said):
    with serving(tiny) as server:
        _, reply = await started(server, options=options)
    assert (reply["type"], reply["code"]) == ("fatal", code) and said in reply["message"]


async def test_nan_samples_and_a_huge_top_k_touch_no_other_call(tiny):
    with serving(tiny) as server:
        odd = DuplexSession.connect(server.url, realtime=False, text_top_k=10**9, audio_top_k=10**9)
        good, bad = await asyncio.gather(
            converse(DuplexSession.connect(server.url, **CONFORMING), USER), converse(odd, USER * np.float32("nan"))
        )
    np.testing.assert_allclose(audio_of(good)[: len(USER)], TINY["free_pcm"], atol=1e-4)
    assert [event.code for event in of_type(bad, "warning")] == ["invalid_samples"]
    assert np.isfinite(audio_of(bad)).all()


async def test_bad_messages_get_errors_and_the_call_goes_on(server):
    socket, _ = await started(server, options={"mode": "turn", "realtime": False}, encoding="s16")
    for junk in (
        "{",
        "[]",
        '{"type": "fly"}',
        '{"type": "say"}',
        '{"type": "played", "turn_id": "x", "ms": 1}',
        b"odd",
    ):
        await socket.send(junk)
        assert (await next_json(socket, "error"))["code"].startswith("invalid_")
    await socket.send((joined(TURN, silence(4)) * 32767).astype("<i2").tobytes())
    assert (await next_json(socket, "transcript"))["text"] == REPLY
    await socket.close()


async def test_sockets_that_drop_mid_answer_leave_nothing_behind():
    with serving(ScriptedModel(), resume_s=0.1) as server:

        async def drop(resumable):
            socket, _ = await started(server, options={"mode": "turn", "greeting": True}, resumable=resumable)
            await next_json(socket, "text")
            socket.transport.abort()
            await socket.wait_closed()

        def idle():
            return not server.runtime.worker.calls and not server.server.gateway.connections

        def resources():
            threads = [thread for thread in threading.enumerate() if not thread.name.startswith("asyncio_")]
            return len(asyncio.all_tasks(server.server.servers[0].get_loop())), len(threads), psutil.Process().num_fds()

        await drop(False)
        await eventually(idle)
        await asyncio.sleep(0.1)
        before = resources()
        for _ in range(4):
            await asyncio.gather(*(drop(i % 2 == 0) for i in range(10)))
            await eventually(idle)
        await eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
        residency = server.runtime.worker.core.scheduler.residency
        assert residency.pool.free + len(residency.prefixes) == residency.pool.size
        assert not server.server.gateway.resumable


async def test_a_client_that_stops_reading_is_the_only_one_closed(server, monkeypatch):
    monkeypatch.setattr(call, "SLOW_READER_S", 0.3)
    async with DuplexSession.connect(server.url, mode="turn", realtime=False) as other:
        deaf, ready = await started(server, options={"realtime": False, "input_rate": 8000, "output_rate": 192_000})
        (line,) = [
            each.mailbox for each in server.runtime.worker.calls.values() if each.mailbox.id == ready["session_id"]
        ]
        await deaf.send(silence(100, 8000).tobytes())
        await eventually(lambda: line.outbox.closed)
        assert line.outbox.error.code == "slow_reader" and len(line.outbox) < 760
        deaf.transport.abort()
        await other.send(TURN)
        await until(other, "agent_started")


@pytest.mark.parametrize("seed", range(3))
async def test_a_call_resumes_through_drops_with_nothing_lost_or_repeated(tiny, seed):
    rng = random.Random(seed)
    with serving(tiny) as server:
        async with Relay(server.port) as relay, DuplexSession.connect(relay.url, **CONFORMING) as session:
            for piece in np.array_split(USER, 24):
                await session.send(piece)
                await asyncio.sleep(rng.random() / 50)
                if relay.losing:
                    relay.cut()
                relay.losing = rng.random() < 0.3
            relay.cut()
            await session.end()
            events = [event async for event in session]
            assert relay.connections > 2
    assert [event.index for event in of_type(events, "audio")] == list(range(49))
    np.testing.assert_allclose(audio_of(events)[: len(USER)], TINY["free_pcm"], atol=1e-4)


async def test_an_answer_waits_for_a_caller_who_is_away(server):
    async with Relay(server.port) as relay, DuplexSession.connect(relay.url, mode="turn", greeting=True) as session:
        events = await until(session, "text")
        relay.refusing = True
        relay.cut()
        job = server.runtime.worker.core.seats[session.id].job
        await eventually(lambda: server.runtime.worker.calls[session.id].mailbox.away)
        await asyncio.sleep(0.1)
        length = job.table.length
        await asyncio.sleep(0.4)
        assert job.table.length == length
        relay.refusing = False
        events += await until(session, "agent_ended")
    assert "".join(event.text for event in of_type(events, "text")).strip() == REPLY


async def test_resuming_needs_the_token_and_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(client, "RESUME_S", 20)
    with serving(ScriptedModel(), resume_s=0.2) as server:
        async with Relay(server.port) as relay, DuplexSession.connect(relay.url) as session:
            async with connect(f"{server.url}/v1/duplex") as stranger:
                await stranger.send(
                    json.dumps({"type": "resume", "token": session._link._ready["session_id"], "received": 0})
                )
                assert (await next_json(stranger, "fatal"))["code"] == "resume_failed"
            relay.refusing = True
            relay.cut()
            await eventually(lambda: not server.runtime.worker.calls)
            relay.refusing = False
            with pytest.raises(DuplexError, match="The call is gone") as caught:
                await until(session, "nothing")
    assert caught.value.code == "connection_lost"


async def test_hanging_up_frees_the_call_at_once(server):
    async with DuplexSession.connect(server.url):
        assert server.runtime.worker.calls
    await eventually(lambda: not server.runtime.worker.calls, seconds=10)  # well short of the wait for a resume


async def test_a_call_dropped_inside_a_long_message_still_expires():
    with serving(ScriptedModel(), resume_s=0.2) as server:
        socket, _ = await started(server, options={"realtime": False}, encoding="s16", resumable=True)
        await socket.send(bytes(340 * 48_000))
        await socket.recv()
        await eventually(lambda: server.runtime.worker.core.stats.frames > 100)
        socket.transport.abort()
        await eventually(lambda: not server.runtime.worker.calls)


async def test_a_client_that_only_acknowledges_idles_out():
    with serving(ScriptedModel(), idle_s=2) as server:
        async with DuplexSession.connect(server.url, mode="duplex") as session:
            with pytest.raises(DuplexError) as caught:
                await asyncio.wait_for(until(session, "nothing"), 15)
    assert caught.value.code == "idle_timeout"


async def received(handle):
    while event := await handle.receive():
        yield event


async def test_a_call_is_admitted_without_a_socket(server):
    request = CallRequest("test", "test", {"mode": "turn", "greeting": "Hello.", "realtime": False})
    async with server.server.gateway.call(Caller(trusted=True), request, lambda options: False) as handle:
        handle.set_away(False)
        await handle.from_caller(End())
        events = [event async for event in received(handle)]
    assert of_type(events, "transcript")[-1].text == "Hello."


async def test_a_call_resumes_on_a_server_that_is_at_its_limit_of_connections():
    with serving(ScriptedModel(), max_connections=1) as server:
        async with Relay(server.port) as relay, DuplexSession.connect(relay.url, mode="turn", greeting=True) as session:
            await until(session, "text")
            relay.cut()
            await asyncio.wait_for(until(session, "agent_ended"), 15)
