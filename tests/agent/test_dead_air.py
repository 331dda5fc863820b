"""When a backend fails, the caller hears an apology, the next server is tried, and `/ready` tells the truth."""

import asyncio
import contextlib

import httpx
import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from duplex import DuplexError, DuplexSession, Engine, tool
from duplex.backends.tts.local import OTHER_LANGUAGES
from duplex.backends.tts.remote import KOKORO_LANGUAGES
from duplex.streaming.pcm import to_int16
from duplex.text.apologies import APOLOGIES
from tests.agent.test_tools import with_chat
from tests.support.audio import joined, silence
from tests.support.chat_server import call, running_app
from tests.support.conversation import audio_of, of_type, until
from tests.support.hearing import ONE
from tests.support.server import eventually, free_port, serving
from tests.support.speech_server import apologies_made, hum, wav_header

CODES = {"stt": "transcription_failed", "llm": "answer_failed", "tts": "speech_failed"}
SORRY = "Sorry. Again?"


class Backends:
    """All three on one port. `faults` has a fault for each of a kind's next requests, and `always` one for all."""

    def __init__(self):
        self.faults, self.always, self.asked = {kind: [] for kind in CODES}, {}, dict.fromkeys(CODES, 0)
        paths = {"stt": "audio/transcriptions", "llm": "chat/completions", "tts": "audio/speech"}
        routes = [Route(f"/v1/{path}", self._handler(kind), methods=["POST"]) for kind, path in paths.items()]
        self.app = Starlette(routes=[*routes, Route("/v1/models", lambda _: JSONResponse({"data": [{"id": "m"}]}))])

    def _handler(self, kind):
        async def handle(request):
            body = await request.body()
            self.asked[kind] += 1
            fault = self.faults[kind].pop() if self.faults[kind] else self.always.get(kind)
            while fault == "hang" and not await request.is_disconnected():
                await asyncio.sleep(0.01)
            if fault in ("500", "hang"):
                return JSONResponse({"error": {"message": body.decode("latin-1")}}, 500)
            if kind == "stt":
                return Response() if fault else JSONResponse({"text": "Card 4111 please."})
            if kind == "tts":
                return Response(wav_header(24_000) + (b"" if fault else to_int16(hum("a word", 24_000))))
            delta = "{}" if fault else '{"content": "Fine."}'
            chunk = f'data: {{"choices": [{{"delta": {delta}, "finish_reason": "stop"}}]}}\n\n'
            return StreamingResponse(iter([chunk]), media_type="text/event-stream")

        return handle


@contextlib.contextmanager
def cascade(*backends, first=(), llm_timeout_s=None):
    with contextlib.ExitStack() as stack:
        urls = [*first, *(f"http://127.0.0.1:{stack.enter_context(running_app(each.app))}" for each in backends)]
        options = {f"{kind}_url": urls for kind in CODES} | {
            "stt_model": "m",
            "llm_model": "m",
            "llm_timeout_s": llm_timeout_s,
        }
        yield Engine("cascade", detector="energy", speculate=False, **options)


async def turn(session):
    await session.send(joined(ONE, silence(0.5)))
    events = await until(session, "agent_ended")
    return [*events, *await until(session, "transcript")]


each_fault = pytest.mark.parametrize("fault", ["500", pytest.param("hang", marks=pytest.mark.slow), "empty"])
each_kind = pytest.mark.parametrize("kind", CODES)


@each_fault
@each_kind
async def test_one_failure_is_tried_again_and_two_get_the_apology(kind, fault, monkeypatch, caplog):
    if fault == "hang" and kind != "llm":
        monkeypatch.setattr(f"duplex.backends.{kind}.remote.TIMEOUT_S", 2)
    with cascade(backends := Backends(), llm_timeout_s=2 if (kind, fault) == ("llm", "hang") else None) as engine:
        async with engine, engine.session(apology=SORRY) as session:
            await apologies_made(engine)
            backends.faults[kind] = [fault]
            events = await turn(session)
            assert events[-1].text == "Fine." and not of_type(events, "error")
            backends.faults[kind] = [fault] * 2
            events = await turn(session)
            assert events[-1].text == SORRY and np.abs(audio_of(events)).max() > 0.05
            assert [error.code for error in of_type(events, "error")] == [CODES[kind]]
            assert engine._runtime.failures == dict.fromkeys(CODES, 0) | {kind: 1}
    assert {"stt": "transcriber failed", "llm": "chat model failed", "tts": "voice failed"}[kind] in caplog.text
    assert "nothing to say" not in caplog.text and "4111" not in caplog.text


@each_kind
async def test_the_next_server_takes_over(kind):
    with cascade(first := Backends(), second := Backends()) as engine:
        async with engine, engine.session() as session:
            await apologies_made(engine)
            first.always[kind], before = "500", second.asked[kind]
            events = await turn(session)
    assert events[-1].text == "Fine." and not of_type(events, "error") and second.asked[kind] == before + 1


async def test_a_first_server_that_is_not_there_stops_nothing():
    with cascade(Backends(), first=[f"http://127.0.0.1:{free_port()}"]) as engine:
        async with engine, engine.session() as session:
            assert (await turn(session))[-1].text == "Fine."


async def test_with_everything_down_the_apology_is_still_heard_and_the_third_failure_ends_the_call():
    with cascade(backends := Backends()) as engine:
        async with engine, engine.session() as session:
            await apologies_made(engine)
            for faults in ("500", "500", None, "500", "500"):  # an answer starts the count again
                backends.always = dict.fromkeys(CODES, faults)
                assert (await turn(session))[-1].text == (APOLOGIES["en"] if faults else "Fine.")
            with pytest.raises(DuplexError) as ended:
                await turn(session)
    assert ended.value.code == "backend_failed"


def test_each_known_voice_has_an_apology_in_its_language():
    assert {locale[:2] for locale in OTHER_LANGUAGES.values()} | {*KOKORO_LANGUAGES.values()} <= APOLOGIES.keys()


async def test_ready_fails_while_the_servers_are_dead_and_recovers_by_itself(monkeypatch):
    monkeypatch.setattr("duplex.backends.server.WATCH_S", 0.2)

    def ready():
        return httpx.get(f"{server.http}/ready")

    backends, port = Backends(), free_port()
    options = {f"{kind}_url": f"http://127.0.0.1:{port}" for kind in CODES}
    with contextlib.ExitStack() as up:
        up.enter_context(running_app(backends.app, port))
        with serving(Engine("cascade", detector="energy", **options)) as server:
            assert ready().status_code == 200
            up.close()
            await eventually(lambda: all(each.is_down for (each,) in server.runtime.servers.values()))
            assert (ready().status_code, ready().json()["code"]) == (503, "backend_down")
            assert httpx.post(f"{server.http}/v1/twilio", data={"CallSid": "CA1"}).status_code == 503
            assert 'duplex_server_up{backend="llm",server="0"} 0.0' in httpx.get(f"{server.http}/metrics").text
            with running_app(backends.app, port):
                await eventually(lambda: ready().status_code == 200)
                async with DuplexSession.connect(server.url) as session:
                    assert (await turn(session))[-1].text == "Fine."


async def test_a_server_that_answers_only_errors_is_down_until_a_real_request_works(monkeypatch):
    monkeypatch.setattr("duplex.backends.server.WATCH_S", 0.2)
    with cascade(backends := Backends()) as engine:
        async with engine:
            backends.always["llm"], [server] = "500", engine._runtime.servers["llm"]
            for _ in range(3):
                async with engine.session() as session:
                    await turn(session)
            tried = backends.asked["llm"]
            await eventually(lambda: backends.asked["llm"] > tried + 2)
            await eventually(lambda: server.is_down)
            backends.always.clear()
            await eventually(lambda: not server.is_down)


async def test_one_callers_failures_take_no_server_from_the_others(monkeypatch):
    monkeypatch.setattr("duplex.backends.server.WATCH_S", 0.2)
    with cascade(backends := Backends()) as engine:
        async with engine:
            [server] = engine._runtime.servers["llm"]
            for _ in range(3):
                server.note(server.failure("sent an empty answer"))
            tried = backends.asked["llm"]
            assert not server.is_down
            await eventually(lambda: backends.asked["llm"] > tried and not server._failures_running)
            assert not server.is_down


async def test_a_failed_transcript_does_not_spoil_a_reply_that_the_app_asks_for():
    async def fail(pcm):
        raise DuplexError("transcription_failed", "No.")

    engine = with_chat({})
    engine.backends.transcriber.words = fail
    async with engine, engine.session(auto_respond=False, realtime=False) as session:
        await session.send(joined(ONE, silence(1)))
        await until(session, "transcript")
        await session.respond()
        assert (await session.reply()).text == "Anything else?"


async def test_an_answerer_that_hangs_or_says_nothing_gets_the_apology(monkeypatch):
    monkeypatch.setattr("duplex.turns.failures.ANSWER_WAIT_MS", 400)
    engine = with_chat({"empty": [""]})
    async with engine, engine.session(apology=SORRY) as session:
        await session.send_text("empty")
        events = await until(session, "agent_ended") + await until(session, "transcript")

        async def hang(request):
            yield await asyncio.Future()

        engine.chat.stream = hang
        await session.send_text("hang")
        events += await until(session, "agent_ended") + await until(session, "transcript")
    assert [event.text for event in of_type(events, "transcript") if event.role == "agent"] == [SORRY] * 2
    assert [error.code for error in of_type(events, "error")] == ["answer_failed"] * 2


@pytest.mark.parametrize("mode", ["turn", "duplex"])
async def test_a_slow_tool_is_neither_idleness_nor_a_missing_response(monkeypatch, mode):
    for name in ("failures.ANSWER_WAIT_MS", "machine.SCRIPT_WAIT_MS", "machine.START_WAIT_MS"):
        monkeypatch.setattr(f"duplex.turns.{name}", 640)

    @tool(filler="")
    async def slow():
        await asyncio.sleep(2)
        return "booked"

    async with with_chat({"go": [call("slow")]}) as engine, engine.session(mode=mode, tools=[slow]) as session:
        await session.send_text("go")
        await eventually(lambda: engine.runtime.tools.running)
        await session.update(idle_ms=160)
        events = await until(session, "tool")
        while "booked" not in (events := events + await until(session, "transcript"))[-1].text:
            pass
    before = events[: events.index(of_type(events, "tool")[0])]
    assert "user_idle" not in [event.kind for event in of_type(before, "turn")] and not of_type(events, "warning")


async def test_a_late_transcript_gives_a_warning_while_it_is_late(monkeypatch):
    monkeypatch.setattr("duplex.agent.pipeline.SLOW_TRANSCRIPT_S", 0.1)
    engine = with_chat({})
    engine.backends.transcriber.words = lambda pcm: asyncio.Future()
    async with engine, engine.session(silence_ms=160) as session:
        await session.send(ONE)
        assert (await until(session, "warning"))[-1].code == "transcription_slow"
