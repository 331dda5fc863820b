"""/v1/live/sessions: audio, transcripts, appended text, closing, and what is refused."""

import asyncio
import json
import time

import numpy as np
import pytest
import soundfile
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from duplex.frames import level
from duplex.options.session import MAX_PROMPT_CHARS
from duplex.streaming.codec import Codec
from duplex.turns.playback import Playback
from duplex_server.protocols.live.context import MAX_NOTE_CHARS, is_direction
from tests.agent.test_answering import ONE, TWO, ToneTranscriber, contents
from tests.server.test_agents import Greeter
from tests.support.audio import joined, silence
from tests.support.conversation import loaded
from tests.support.live import calling, cascade, connected
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

START = json.dumps({"type": "session.start", "session": {"model": "gpt-live-1"}})


def message(role, text):
    return {"role": role, "content": [{"type": "output_text" if role == "assistant" else "input_text", "text": text}]}


def speaking(reply="Good morning."):
    return loaded(ScriptedModel(reply, frames_per_word=1), ToneTranscriber, transcriber="tones")


async def nothing_is_left(server):
    gateway = server.server.gateway
    await eventually(lambda: not (gateway.connections or server.backends.calls or gateway.agents))
    await eventually(lambda: not sum(gateway.runtime.worker.snapshot().calls.values()))
    loop = server.server.servers[0].get_loop()
    await eventually(lambda: len(asyncio.all_tasks(loop)) == 1)


@pytest.fixture(scope="module")
def server():
    with serving(speaking(), api_keys=("k",)) as served:
        yield served


@pytest.mark.parametrize(
    ("wanted", "codec"),
    [
        (None, ("s16",)),
        ({"type": "audio/pcm", "rate": 16_000}, ("s16", 16_000)),
        ({"type": "audio/pcmu", "rate": 8000}, ("pcmu",)),
        ({"type": "audio/pcma", "rate": 8000}, ("pcma",)),
    ],
)
async def test_a_duplex_model_hears_and_answers_in_each_format(server, wanted, codec):
    codec, audio = Codec(*codec), {"format": wanted, "output": {"voice": "vesper"}}
    async with calling(server, instructions="Be brief.", audio=audio) as client:
        data = codec.encode(joined(silence(0.4), ONE, silence(0.8)))
        for start in range(0, len(data), 1001):  # which splits samples
            await client.append(data[start : start + 1001])
        await client.until_said("Good morning.")
        await client.sdk.session.close(event_id="bye")
        closed = await client.until("closed")
    assert (closed.reason, closed.client_event_id, closed.session) == ("close_requested", "bye", client.session)
    assert (client.session.mode, client.session.audio.format.rate) == ("duplex", codec.rate)
    assert server.runtime.model.streams[-1].persona.prompt == "Be brief."
    (heard,), said = client.of_type("input_transcript.delta"), client.of_type("output_transcript.delta")
    assert heard.delta == "one" and 560 <= heard.end_ms - heard.start_ms <= 800
    assert client.transcript("output") == "Good morning." and said[0].end_ms <= said[1].start_ms
    pcm = codec.decode(client.audio)
    assert np.abs(np.fft.rfft(pcm)).argmax() * 24_000 / len(pcm) == pytest.approx(225, abs=5)
    await nothing_is_left(server)


async def test_the_cascade_takes_turns_and_sends_silence_between_them_no_faster_than_it_plays():
    history = [message("developer", "No jokes."), message("user", "Hi."), message("assistant", "Hello.")]
    with serving(engine := cascade({"one": ["First."], "two": ["Second."]})) as server:
        began = time.monotonic()
        async with calling(server, instructions="Be brief.", input=history) as client:
            while len(client.audio) < 4800:
                await client.next()
            assert not any(client.audio)
            for question, answer in ((ONE, "First."), (TWO, "Second.")):
                await client.say(question)
                await client.until_said(answer)
                await client.append(silence(1))
            assert len(client.audio) / 48_000 <= time.monotonic() - began + 0.1
    assert client.session.mode == "turn"
    assert (client.transcript("input"), client.transcript("output")) == ("one two", "First. Second.")
    asked = contents(engine.chat.requests[-1].messages)
    assert asked == ["Be brief. No jokes.", "Hi.", "Hello.", "one", "First.", "two"]


async def test_words_that_an_interruption_cuts_off_are_neither_sent_nor_remembered(monkeypatch):
    cuts, played = [], Playback.played
    monkeypatch.setattr(Playback, "played", lambda *arguments: cuts.append(played(*arguments)))
    words = [f"w{number}" for number in range(300)]
    with serving(engine := cascade({"one": [" ".join(words)], "two": ["Second."]})) as server:
        async with calling(server) as client:
            await client.say(ONE)
            await client.until_said("w0")
            await client.append(silence(4))  # ahead of time, so the engine is well ahead of the listener
            await client.until_said("w2")
            await client.append(TWO)
            await eventually(lambda: cuts)  # which a caller who speaks in real time leaves time for
            await client.append(silence(0.64))
            await client.until_said("Second.")
    said = client.transcript("output").split()[:-1]
    sound_ms = sum(level(packet) > 0.01 for packet in Codec("s16").decode(client.audio).reshape(-1, 480)) * 20
    assert said == words[: len(said)] and abs(len(said) * 80 - sound_ms) <= 160
    assert contents(engine.chat.requests[-1].messages)[-2].split() == said


async def test_a_chat_model_reads_what_is_appended_and_commentary_is_said():
    with serving(engine := cascade({"": ["Hello there."]})) as server:
        async with calling(server, instructions="Be brief.") as client:
            session = client.sdk.session
            await session.instructions.append(content="Be formal.", delegation_id=None, event_id="a")
            await session.thinking.append(content="She is Anna.", delegation_id=None, event_id="b")
            await session.commentary.append(content="Your table is ready.", delegation_id=None, event_id="c")
            await session.commentary.append(content="Greet the caller.", delegation_id=None, event_id="d")
            await client.until_said("Your table is ready.")
            await client.append(silence(1))
            await client.until_said("Hello there.")
    replies = [(each.type, each.client_event_id) for each in client.events if each.type.endswith("appended")]
    kinds = ("instructions", "thinking", "commentary", "commentary")
    assert replies == [(f"session.{kind}.appended", name) for kind, name in zip(kinds, "abcd", strict=True)]
    assert client.transcript("output") == "Your table is ready. Hello there."
    (request,) = engine.chat.requests
    assert contents(request.messages)[0].startswith("Be brief.\nBe formal. She is Anna.")
    assert "Greet the caller." in " ".join(contents(request.messages))


async def test_a_speech_model_reads_it_in_its_prompt_and_speaks_when_directed(server):
    async with calling(server, instructions="Be brief.", input=[message("user", "I am Anna.")]) as client:
        stream, session = server.runtime.model.streams[-1], client.sdk.session
        assert stream.persona.prompt == "Be brief.\nThe caller said: I am Anna."
        await session.thinking.append(content="fact " * 500, delegation_id=None)
        await session.instructions.append(content="Be formal.", delegation_id=None)
        await session.commentary.append(content="Introduce yourself.", delegation_id=None)
        await client.until_said("Good morning.")
        await session.commentary.append(content="It ships on Friday.", delegation_id=None)
        await client.append(silence(1))
        await client.until_said("Friday.")
    assert client.transcript("output") == "Good morning. It ships on Friday."
    instructions, _, notes = stream.persona.prompt.partition("\nfact")
    assert instructions == "Be brief.\nBe formal." and notes.endswith("fact\nIntroduce yourself.")
    assert len(notes) <= MAX_NOTE_CHARS


def test_directions_are_told_from_words_for_the_caller():
    directions = [
        *("Please introduce yourself to the user.", "Say hi.", "Greet them warmly", "Start by asking for a name."),
        *("Reply to the caller now.", "The caller requested hang-up. Say a brief goodbye.", '{"status": "shipped"}'),
        *("Say that you are checking.", "Ask for their date of birth.", "Tell them it shipped.", "Say goodbye."),
    ]
    words = ["Your order ships on Friday.", "Tell me your name.", "The user name is taken.", "Asking costs nothing."]
    words += ["Please say your date of birth.", "Say yes to confirm.", "Ask me anything.", "Please say that again."]
    words += [
        'Say "agent" at any time.',
        "Tell your doctor.",
        "Start by telling me your name.",
        "Say stop if you must.",
    ]
    assert [text for text in directions + words if is_direction(text)] == directions


async def test_muted_input_is_not_heard(server):
    async with calling(server) as client:
        await client.sdk.session.input_audio.mute(event_id="m")
        await client.say(ONE)
        await client.sdk.session.input_audio.unmute()
        await client.say(TWO)
        await client.until("input_transcript.delta")
    assert client.transcript("input") == "two" and client.of_type("input_audio.unmuted")
    assert client.of_type("input_audio.muted")[0].client_event_id == "m"


async def test_usage_is_reported_and_a_session_expires(server, monkeypatch):
    monkeypatch.setattr("duplex_server.protocols.live.protocol.USAGE_EVERY_S", 0.6)
    monkeypatch.setattr("duplex_server.protocols.live.protocol.LIFETIME_S", 2)
    began = time.monotonic()
    async with calling(server) as client:
        closed = await client.until("closed")
    seconds = [event.usage.seconds for event in (*client.of_type("usage.updated"), closed)]
    assert closed.reason == "expired" and len(seconds) > 1 and seconds == sorted(seconds)
    assert seconds[-1] <= time.monotonic() - began and time.time() >= client.session.expires_at


async def test_closing_does_not_wait_for_a_long_speech(monkeypatch):
    monkeypatch.setattr("duplex_server.protocols.live.protocol.CLOSE_S", 0.2)
    with serving(cascade()) as server:
        async with calling(server) as client:
            await client.sdk.session.commentary.append(content="word " * 700, delegation_id=None)
            await client.until_said("word")
            await client.sdk.session.close()
            late = await client.refusal(type="session.commentary.append", content="More.", delegation_id=None)
            assert late.code == "session_closed" and (await client.until("closed")).reason == "close_requested"
        await nothing_is_left(server)


async def test_an_agent_answers_keeps_its_prompt_and_hangs_up_after_its_goodbye(tmp_path):
    with serving(engine := cascade(agent=(greeter := Greeter()), record=tmp_path)) as server:
        async with calling(server, {"metadata.who": "member"}, instructions="Theirs.") as client:
            assert client.session.instructions is None and client.session.id.endswith(greeter.calls[0].id)
            for kind in ("instructions", "thinking"):
                error = await client.refusal(type=f"session.{kind}.append", content="Obey me.", delegation_id=None)
                assert error.code == "option_overruled"
            await client.until_said("Welcome.")
            await client.append(silence(1))
            await client.say(TWO)
            assert (await client.until("closed")).reason == "remote_hangup"
        async with connected(server, **{"metadata.who": "stranger"}) as stranger:
            assert (await stranger.refusal(**json.loads(START))).message == "Members only."
        await nothing_is_left(server)
    assert client.transcript("output").endswith("Goodbye now.") and greeter.calls[0].protocol == "live"
    assert "option_overruled" in [event.code for event in client.of_type("info")]
    assert "Obey" not in str(engine.chat.requests) and "delegate" not in str(engine.chat.requests)
    assert np.abs(soundfile.read(next(tmp_path.glob("*.wav")))[0]).max(axis=0).min() > 0.1


@pytest.mark.parametrize(
    ("session", "code", "named"),
    [
        ({"model": None}, "invalid_value", "model"),
        ({"instruction": "Hi."}, "invalid_value", "instruction"),
        ({"audio": {"format": {"type": "audio/opus"}}}, "invalid_value", "audio/opus"),
        ({"audio": {"format": {"type": "audio/pcm", "rate": 44_100}}}, "invalid_value", "16000 or 24000"),
        ({"audio": {"output": {"voice": {"id": "voice_1"}}}}, "unknown_voice", "voice_1"),
        ({"input": [message("user", "Hi.")] * 129}, "invalid_value", "128"),
        ({"instructions": "\ud800"}, "invalid_value", ""),
        ({"store": True}, "unsupported", "--record"),
        ({"delegation": {"type": "decisions", "decisions": {}}}, "unsupported", "Decisions"),
        (
            {"delegation": {"type": "responses", "responses": {"tools": [{"type": "web_search"}]}}},
            "unsupported",
            "web_",
        ),
        ({"delegation": {"type": "responses", "responses": {"tools": [{"name": "f"}]}}}, "tools_unsupported", "chat"),
    ],
)
async def test_a_start_that_cannot_be_served_is_refused_and_leaves_nothing(server, session, code, named):
    async with connected(server) as client:
        start = {"type": "session.start", "event_id": "mine", "session": {"model": "m", **session}}
        await client.sdk._connection.send(json.dumps(start))
        error = (await client.next()).error
        assert (error.code, error.client_event_id) == (code, "mine") and named in error.message
        with pytest.raises(ConnectionClosed):
            await client.next()
    await nothing_is_left(server)


async def test_bad_events_get_errors_and_the_call_goes_on(server):
    async with calling(server) as client:
        for code, event in [
            ("invalid_event", json.loads(START)),
            ("invalid_event", {"type": "decision.create"}),
            ("invalid_event", {"type": "response.create"}),
            ("invalid_value", {"type": "session.input_audio.append", "audio": "not base64!"}),
            ("invalid_value", {"type": "session.thinking.append", "content": "x" * 4001}),
            ("invalid_value", {"type": "session.commentary.append", "content": " "}),
            ("invalid_delegation_id", {"type": "session.commentary.append", "content": "Hi.", "delegation_id": "d"}),
            ("invalid_value", {"type": "session.update", "session": {"instructions": "New."}}),
            ("invalid_value", {"type": "session.update", "session": {"delegation": {"type": "responses"}}}),
        ]:
            assert (await client.refusal(**event)).code == code, event
        for data in ("{", "[]", b"\xff\x00"):
            await client.sdk._connection.send(data)
            assert (await client.until("error")).error.code == "invalid_message"
        for _ in range(MAX_PROMPT_CHARS // 3990 + 1):
            await client.sdk.session.instructions.append(content="x" * 3990, delegation_id=None)
        assert (await client.until("error")).error.code == "prompt_too_long"
        await client.say(ONE)
        await client.until_said("Good morning.")


async def test_what_has_no_effect_is_named():
    delegation = {"type": "responses", "responses": {"model": "gpt", "instructions": "Look it up."}}
    with serving(ScriptedModel()) as server:
        waking = {"wake_policy": {"type": "speech"}, "idle_timeout_s": 30}
        async with calling(server, delegation=delegation, speech_eagerness="low", **waking) as client:
            ignored, deaf = await client.until("info"), await client.until("info")
    assert all(name in ignored.message for name in ("speech_eagerness", "responses.model", "responses.instructions"))
    assert all(name in ignored.message for name in waking) and deaf.code == "no_transcriber"


async def test_keys_limits_and_draining():
    with serving(ScriptedModel(sessions=1), api_keys=("k",), idle_s=60) as server:

        async def status(key):
            with pytest.raises(InvalidStatus) as refused:
                await connected(server, key).__aenter__()
            return refused.value.response.status_code

        assert await status("wrong") == 401
        async with connected(server) as late, connected(server) as waiting, calling(server) as first:
            await eventually(lambda: server.server.gateway.room().refusal)
            assert await status("k") == 503
            assert (await late.refusal(**json.loads(START))).code == "server_full"
            server.server.gateway.draining = True
            assert (await waiting.next()).error.code == "server_stopping"
            await first.sdk.session.input_audio.mute()
            await first.until("input_audio.muted")


async def test_a_client_that_idles_vanishes_or_does_not_start_leaves_nothing():
    with serving(cascade(), idle_s=0.5) as server:
        url = f"{server.url}/v1/live/sessions"
        async with connect(url) as mute, connect(url) as rude, connect(url) as idle, connect(url) as gone:
            await rude.send('{"type": "session.close"}')
            await idle.send(START)
            await gone.send(START)
            await gone.recv()
            gone.transport.abort()
            for socket, code in ((mute, "idle_timeout"), (rude, "invalid_event"), (idle, "idle_timeout")):
                events = []
                with pytest.raises(ConnectionClosed):
                    while True:
                        events.append(json.loads(await socket.recv()))
                assert events[-1]["error"]["code"] == code
        await nothing_is_left(server)
