"""The cascade with a speech server for its voice, over real sockets."""

import asyncio
import contextlib
import io
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from duplex import DuplexError
from duplex.backends.tts.wav import WavDecoder
from duplex.options import SessionOptions, engine_options
from duplex.runtime.load import load_model
from duplex.streaming.pcm import to_int16
from duplex.text.apologies import APOLOGIES
from tests.support.audio import silence, tone
from tests.support.conversation import audio_of, converse, loaded, of_type, until
from tests.support.server import eventually, free_port
from tests.support.speech_server import HERTZ, WORD_S, SpeechServer, apologies_made, pitch, wav_header


@pytest.fixture
def server():
    with SpeechServer() as server:
        yield server


def speaker(url, **options):
    return contextlib.closing(load_model(None, engine_options({"tts_url": url, **options})))


@contextlib.asynccontextmanager
async def engine_for(server):
    """With no transcriber or chat model: these calls only `say`."""
    with speaker(server.url) as model:
        model.info = type(model.info)(**vars(model.info) | {"needs_answerer": False})
        async with loaded(model) as engine:
            yield engine


async def said(engine, text, **options):
    return await converse(engine.session(greeting=text, realtime=False, **options), silence(0.08))


@pytest.mark.parametrize("rate", [16_000, 24_000, 44_100])
async def test_speech_has_the_right_pitch_and_length_at_any_rate(rate):
    with SpeechServer(rate) as server:
        async with engine_for(server) as engine:
            events = await said(engine, "It costs $5 today.")
    pcm = audio_of(events)
    assert server.texts == ["It costs five dollars today."]
    assert of_type(events, "transcript")[0].text == "It costs $5 today."
    assert pitch(pcm) == pytest.approx(HERTZ, abs=2) and np.abs(np.diff(pcm[:36_000])).max() < 0.04
    assert len(pcm) / 24_000 == pytest.approx(5 * WORD_S, abs=0.16)  # without the server's silence around it


async def test_word_times_are_estimated_and_an_interruption_trims_by_them(server):
    async with engine_for(server) as engine, engine.session(realtime=False) as session:
        await session.say("aaa bbb ccc ddd eee fff")
        await session.send(silence(0.8))
        events = [event for _ in range(10) for event in await until(session, "audio")]
        await session.interrupt()
        heard = (await until(session, "transcript"))[-1].text
    starts = [event.at_ms for event in of_type(events, "text")]
    assert np.diff(starts) == pytest.approx([WORD_S * 1000] * 2, abs=80) and heard == "aaa bbb ccc"


@pytest.mark.parametrize("ending", ["interrupt", "hang up"])
async def test_speech_plays_before_its_clause_is_whole_and_stopping_cancels_the_request(server, ending, monkeypatch):
    monkeypatch.setattr("duplex.backends.tts.remote.TIMEOUT_S", 100)
    stalling = "This will stall before its end."
    async with engine_for(server) as engine:
        async with engine.session(greeting=stalling) as session:
            await until(session, "text")
            assert stalling not in server.ended
            if ending == "interrupt":
                await session.interrupt()
                await eventually(lambda: stalling in server.ended)
        await eventually(lambda: stalling in server.ended)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("refuse", "status 400"),
        ("drop", "hung up"),
        ("stall", "took over 1 s"),
        ("empty", "sent no audio"),
        ("mute", "sent only silence"),
        ("headless", "other than the WAV"),
        ("endless", "of audio for one clause"),
    ],
)
async def test_a_failure_costs_only_the_rest_of_that_reply(server, fault, message, monkeypatch):
    monkeypatch.setattr("duplex.backends.tts.remote.TIMEOUT_S", 1 if fault == "stall" else 20)
    async with engine_for(server) as engine, engine.session(realtime=False, endpointing="manual") as session:
        await apologies_made(engine)
        await session.say(f"First this. Now {fault}. Never this.")
        events = await until(session, "transcript")
        await session.say("Still here.")
        assert (await until(session, "transcript"))[-1].text == "Still here."
    (error,) = of_type(events, "error")
    assert (error.code, events[-1].text) == (
        "speech_failed",
        f"First this. {APOLOGIES['en']}",
    ) and message in error.message


async def test_many_calls_speak_at_once_and_a_stalled_one_holds_up_none(server):
    async with engine_for(server) as engine, engine.session(greeting="Please stall.") as stalled:
        await until(stalled, "text")
        calls = await asyncio.gather(*(said(engine, f"Hello {'a' * (i + 1)}.") for i in range(70)))
    assert [of_type(events, "transcript")[0].text for events in calls] == [f"Hello {'a' * (i + 1)}." for i in range(70)]


async def test_the_request_has_the_voice_and_speed_and_reuses_its_connection(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    async with engine_for(server) as engine:
        await apologies_made(engine)
        await said(engine, "One.")
        await said(engine, "Two.", voice="bm_george", speed=1.5, apology="")
        await said(engine, "Son 5 €.", language="es", apology="")
        await said(engine, "Son 5 €.", voice="ef_dora", apology="")
        assert of_type(await said(engine, "👍"), "transcript")[0].text == "👍"
    _, _, plain, fast, *spanish = server.requests
    assert (plain["model"], plain["voice"], plain["stream_format"]) == ("tts-1", "af_heart", "audio")
    assert (fast["voice"], fast["speed"], "stream_format" in fast) == ("bm_george", 1.5, False)
    assert [(each["voice"], each["input"]) for each in spanish] == [("ef_dora", "Son cinco euros.")] * 2
    assert {(each["port"], each["key"]) for each in server.requests} == {(plain["port"], None)}


SPEACHES = [
    {"id": "whisper", "task": "automatic-speech-recognition"},
    {"id": "piper", "task": "text-to-speech", "voices": [{"name": "hans", "language": "de_DE"}]},
]


@pytest.mark.parametrize(
    ("lists", "model", "voice"),
    [
        ({"/v1/models": {"data": SPEACHES}}, "piper", "hans"),
        ({"/v1/models": {"data": [{"id": "Qwen"}]}, "/v1/audio/voices": {"voices": ["vivian"]}}, "Qwen", "vivian"),
        ({"/v1/models": {"data": [{"id": "gpt-5"}, {"id": "tts-1-hd"}]}}, "tts-1-hd", "alloy"),
        ({"/v1/models": {"data": [{"id": "tts-1", "shutdown_date": "2027-01-06"}, {"id": "tts-2"}]}}, "tts-2", "alloy"),
        ({"/v1/models": 7, "/v1/audio/voices": {"voices": [None, {}]}}, "tts-1", "alloy"),
    ],
)
def test_the_model_and_voices_come_from_whatever_the_server_lists(lists, model, voice):
    with SpeechServer(lists=lists) as server, speaker(server.url.removesuffix("/v1")) as remote:
        assert (server.requests[0]["model"], remote.info.voices[0], remote.info.name) == (model, voice, "cascade")


def test_what_the_environment_holds_for_openai_is_not_sent(server, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: private")
    with speaker(server.url, tts_api_key="own"):
        assert "private" not in server.heads[0] and server.requests[0]["key"] == "Bearer own"


def test_a_refused_stream_format_is_left_out_and_any_other_refusal_is_logged(server, caplog):
    server.unknown_fields = {"stream_format"}
    with speaker(server.url) as model:
        assert model.prepare(None, "blend") == "blend"
    assert sum("stream_format" in request for request in server.requests) == 1
    server.unknown_fields = {"voice"}
    with pytest.raises(DuplexError, match="status 400"):
        speaker(server.url)
    assert "unknown field `voice`" in caplog.text


def test_the_server_judges_a_voice_that_it_does_not_list(server):
    with speaker(server.url) as model:
        assert model.prepare(None, "af_heart+bm_george") == "af_heart+bm_george"
        for voice in ("nobody", b"RIFF"):
            with pytest.raises(DuplexError, match="af_heart, bm_george, ef_dora") as raised:
                model.prepare(None, voice)
            assert raised.value.code == "unknown_voice"


def test_a_language_with_no_voice_is_warned_of(server):
    def warnings(**options):
        return [warning.code for warning in model.prepare_speech(SessionOptions(**options))]

    with speaker(server.url) as model:
        assert not warnings(language="es", speed=2) and not warnings(language="auto")
        assert warnings(language="fi") == warnings(language="es", voice="blend") == ["no_voice_for_language"]


def test_a_wrong_key_stops_the_start_and_is_not_quoted():
    with SpeechServer(key="right") as server:
        with pytest.raises(DuplexError, match="Check tts_api_key") as raised:
            speaker(server.url, tts_api_key="secret")
        assert "secret" not in raised.value.message
        with speaker(server.url, tts_api_key="right", tts_model="mine"):
            assert server.requests[-1]["model"] == "mine"


def test_the_server_may_start_after_duplex(caplog):
    port = free_port()
    with speaker(f"http://127.0.0.1:{port}") as model:
        assert "could not be reached" in caplog.text
        with pytest.raises(DuplexError, match="could not be reached"):
            model.prepare(None, None)
        with SpeechServer(port=port):
            assert model.prepare(None, None) == "af_heart"


def test_another_model_cannot_take_a_speech_server(server):
    with pytest.raises(DuplexError, match="has its own"):
        load_model("seeded:tiny", engine_options({"tts_url": server.url}))


@pytest.mark.slow
def test_it_imports_neither_torch_nor_piper(server):
    code = f"""
import sys
from duplex.runtime.load import load_model
from duplex.options import EngineOptions
from duplex.runtime.vad import load_detector
load_detector(None), load_model(None, EngineOptions(tts_url={server.url!r})).close()
print(sorted({{"torch", "piper"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


async def test_an_anticipated_opening_is_not_made_again_and_can_be_discarded(server):
    async with engine_for(server) as engine:
        model, options = engine.runtime.model, SessionOptions()
        voice = model.prepare(None, None)
        assert model.anticipate(voice, options, "It is $5", final=False) is None
        discard = model.anticipate(voice, options, "It is $5, and", final=False)
        await eventually(lambda: server.texts)
        assert of_type(await said(engine, "It is $5, and more."), "transcript")[0].text == "It is $5, and more."
        discard()
        discard = model.anticipate(voice, options, "Please stall.", final=True)
        await eventually(lambda: len(server.texts) == 3)
        discard()
        await eventually(lambda: "Please stall." in server.ended, seconds=6)
    assert server.texts == ["It is five dollars,", "and more.", "Please stall."]


def test_anticipation_is_bounded_by_the_number_of_calls(server):
    with speaker(server.url, max_sessions=2) as model:
        for name in "abcde":
            model.anticipate("af_heart", SessionOptions(), f"Hello {name}", final=True)
        assert [take.clause.text for take in model._anticipated] == ["Hello d", "Hello e"]


def written(pcm, **settings):
    soundfile.write(file := io.BytesIO(), pcm, 24_000, **{"format": "WAV", **settings})
    return file.getvalue()


PCM = tone(0.05)


@pytest.mark.parametrize("size", [1, 7, 100_000])
@pytest.mark.parametrize(
    "data",
    [
        wav_header(24_000) + to_int16(PCM),
        wav_header(24_000, size=0) + to_int16(PCM),
        written(PCM) + b"LIST\x04\0\0\0INFO",
        written(PCM[:500]) + written(PCM[500:]),
        written(np.stack([PCM, PCM], 1), subtype="FLOAT"),
        written(PCM, format="WAVEX", subtype="PCM_32"),
    ],
    ids=["unknown size", "zero size", "trailing chunk", "two files", "stereo float", "extensible"],
)
def test_wav_is_decoded_however_it_is_chunked(data, size):
    decoder = WavDecoder()
    pcm = np.concatenate([decoder.push(data[start : start + size]) for start in range(0, len(data), size)])
    np.testing.assert_allclose(pcm, PCM, atol=1e-4)


@pytest.mark.parametrize(
    "data",
    [b"ID3" + bytes(50), written(PCM, subtype="ULAW"), wav_header(0), wav_header(24_000, size=100) + to_int16(PCM)],
    ids=["mp3", "mu-law", "no rate", "more data than it says"],
)
def test_wav_that_would_be_played_wrongly_is_refused(data):
    with pytest.raises(ValueError, match="WAV"):
        WavDecoder().push(data)
