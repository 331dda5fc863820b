"""`stt_url`, against a server on a real socket."""

import asyncio
import contextlib
import email.parser
import email.policy
import io
import sys
import wave

import numpy as np
import psutil
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from duplex import DuplexError, DuplexSession
from duplex.backends.pool import Backends
from duplex.options import SessionOptions, engine_options
from duplex_server.serve import bind
from tests.agent.test_answering import Echo, transcripts
from tests.support.audio import joined, silence, tone
from tests.support.chat_server import RuleChat, chat_server
from tests.support.cli import REAL, served
from tests.support.conversation import audio_of, converse, loaded, of_type
from tests.support.hearing import words_in
from tests.support.real_codec import recording
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, free_port
from tests.support.speech_server import SpeechServer

TURN = joined(tone(0.64), silence(6))
RUSSIAN = "Здравствуйте, я хочу записаться к врачу."


class Transcriptions:
    """Answers with each of `replies` in turn, and then with the last for ever. A string is a transcript."""

    def __init__(self, *replies, models=("whisper",)):
        self.replies, self.models, self.requests = list(replies), models, []
        self.routes = [
            Route("/v1/audio/transcriptions", self.transcribe, methods=["POST"]),
            Route("/v1/models", lambda request: JSONResponse({"data": list(map(self.listed, self.models))})),
        ]

    def listed(self, name):
        return {"id": name, "shutdown_date": "2027-02-26" if name in ("whisper-1", "gpt-4o-transcribe") else None}

    async def transcribe(self, request):
        body = f"Content-Type: {request.headers['content-type']}\n\n".encode() + await request.body()
        parts = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(body).iter_parts()
        form = {part.get_param("name", header="content-disposition"): part.get_payload(decode=True) for part in parts}
        self.requests.append(
            {name: value if name == "file" else value.decode() for name, value in form.items()}
            | {"key": request.headers.get("authorization", "")}
        )
        if "language" in form and form["model"] == b"gpt-transcribe":
            return JSONResponse({"error": {"message": "Use languages instead."}}, 400)
        reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
        while reply is None and not await request.is_disconnected():
            await asyncio.sleep(0.01)
        return JSONResponse({"text": reply}) if isinstance(reply, str) else reply or Response()


@contextlib.asynccontextmanager
async def listening(routes):
    server = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_config=None, lifespan="off"))
    with bind("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


@contextlib.asynccontextmanager
async def hearing_with(server, path="", **options):
    async with listening(server.routes) as url:
        services = Backends(engine_options({"stt_url": url + path, **options}))
        try:
            yield services
        finally:
            await services.aclose()


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/audio/transcriptions"])
async def test_a_turn_is_sent_as_16_khz_wav_with_the_calls_options(path):
    server = Transcriptions(" Sí. ")
    async with hearing_with(server, path, stt_model="large", stt_api_key="secret") as services:
        heard = await services.hear(tone(2, hertz=440), SessionOptions(language="es", vocabulary=("Núñez", "Ozempic")))
        assert (heard, services.transcriber.name, services.most_calls) == (("Sí.", "es"), "large", None)
    (request,) = server.requests
    with wave.open(io.BytesIO(request.pop("file"))) as wav:
        assert wav.getparams()[:4] == (1, 2, 16_000, 32_000)
        assert np.abs(np.fft.rfft(np.frombuffer(wav.readframes(32_000), "<i2"))).argmax() == 2 * 440
    expected = {"model": "large", "language": "es", "prompt": "Núñez, Ozempic.", "response_format": "json"}
    assert request == expected | {"key": "Bearer secret"}


async def test_the_key_for_openai_is_not_sent_elsewhere(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    async with hearing_with(server := Transcriptions("Hi.")) as services:
        await words_in(services, tone(1))
    assert "private" not in server.requests[0]["key"]


async def test_the_server_finds_the_language_unless_the_speech_is_too_short_to_tell():
    server = Transcriptions("Ich möchte einen Tisch.", "Nein.", "Nine.", "Diane Kowalski.", RUSSIAN, " . ")
    async with hearing_with(server) as services:
        auto = SessionOptions(language="auto")
        turns = [(3, None), (0.4, "de"), (0.4, None), (3, None), (3, None), (3, "de")]
        heard = [await services.hear(joined(tone(seconds), silence(2)), auto, last) for seconds, last in turns]
    assert [request.get("language") for request in server.requests] == [None, "de", "en", None, None, None]
    assert [each.language for each in heard] == ["de", "de", "en", "en", "ru", None]


async def test_a_vocabulary_that_does_not_fit_is_cut_between_terms_with_a_warning():
    options = SessionOptions(vocabulary=tuple(f"term{number:04}" for number in range(100)))
    async with hearing_with(server := Transcriptions("Hi.")) as services:
        await services.hear(tone(1), options)
        (warning,) = services.transcriber.check(None, options.vocabulary)
        assert not services.transcriber.check(None, options.vocabulary[:40])
    assert "first 40 terms" in warning.message and server.requests[0]["prompt"].endswith("term0038, term0039.")


async def test_with_no_model_named_it_takes_the_one_that_transcribes():
    async with hearing_with(server := Transcriptions("Hi.", models=["kokoro", "llama"])) as services:
        with pytest.raises(DuplexError, match="Name one with stt_model"):
            await words_in(services, tone(1))
        server.models = ["kokoro", "Systran/faster-whisper-small"]
        assert await words_in(services, tone(1)) == "Hi."
        assert server.requests[0]["model"] == services.transcriber.name == "Systran/faster-whisper-small"


async def test_of_openais_models_it_takes_one_that_lasts_and_hears_whole_turns(caplog):
    models = ["gpt-live-transcribe", "gpt-realtime-whisper", "gpt-4o-transcribe-diarize", "whisper-1", "gpt-transcribe"]
    for listed, model, field in [(models, "gpt-transcribe", "languages[]"), (models[:-1], "whisper-1", "language")]:
        async with hearing_with(server := Transcriptions("Sí.", models=listed)) as services:
            assert await services.hear(tone(1), SessionOptions(language="es")) == ("Sí.", "es")
        assert (server.requests[0]["model"], server.requests[0][field]) == (model, "es")
    assert caplog.text.count("will close") == 1 and "will close the model whisper-1 on 2027-02-26" in caplog.text


async def test_each_failure_is_explained_and_the_next_turn_is_heard(monkeypatch):
    monkeypatch.setattr("duplex.backends.stt.remote.TIMEOUT_S", 1)
    failures = [
        (JSONResponse({"error": "the key secret is wrong"}, 401), "401. Check stt_api_key"),
        (Response(status_code=404), "404. Check stt_url and stt_model"),
        (HTMLResponse("<p>Sign in</p>"), "not a transcript"),
        (Response("{", media_type="application/json"), "not a transcript"),
        (JSONResponse({"text": 7}), "not a transcript"),
        (JSONResponse([]), "not a transcript"),
        (None, "did not answer in 1 s"),
    ]
    async with hearing_with(server := Transcriptions()) as services:
        for reply, explanation in failures:
            server.replies = [reply]
            with pytest.raises(DuplexError, match=explanation) as failure:
                await words_in(services, tone(0.2))
            assert "secret" not in failure.value.message
        monkeypatch.undo()
        server.replies = [Response(status_code=503, headers={"Retry-After-Ms": "1"}), "Hi."]
        assert await words_in(services, tone(0.2)) == "Hi."


async def test_a_call_goes_on_after_a_failed_transcription():
    server, model = Transcriptions(Response(status_code=400), "Hello."), ScriptedModel(modes=("turn",))
    async with listening(server.routes) as url, loaded(model, stt_url=url, answerer=Echo()) as engine:
        events = await converse(engine.session(realtime=False), joined(TURN, TURN))
    assert [error.code for error in of_type(events, "error")] == ["transcription_failed"]
    assert transcripts(events)[-2:] == [("user", "Hello."), ("agent", "You said Hello.")]


async def test_a_server_that_is_down_does_not_stop_the_start():
    async with loaded(ScriptedModel(), stt_url=f"http://127.0.0.1:{free_port()}") as engine:
        with pytest.raises(DuplexError, match="could not be reached"):
            await words_in(engine.backends, tone(1))


@pytest.mark.parametrize("options", [{"stt_model": "large"}, {"stt_url": "http://127.0.0.1:1", "transcriber": "base"}])
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(DuplexError, match="stt_url"):
        Backends(engine_options(options))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the server's memory map")
@pytest.mark.slow
async def test_with_all_three_on_servers_it_loads_no_model_and_takes_many_calls_at_once():
    calls, question = 40, joined(recording("backchannel"), silence(2.5))
    everyone = asyncio.Barrier(calls)

    async def call(url):
        async with DuplexSession.connect(url, realtime=False, language="en") as session:
            await everyone.wait()
            await session.send(question)
            await session.end()
            return [event async for event in session]

    async with listening(Transcriptions("Are you open?").routes) as stt:
        with (
            SpeechServer() as tts,
            chat_server(RuleChat({"open": ["Until six."]})) as llm,
            served(f"--stt-url={stt}", f"--llm-url={llm}", f"--tts-url={tts.url}", command=REAL) as server,
        ):
            results = await asyncio.gather(*(call(server.url) for _ in range(calls)))
            supervisor = psutil.Process(server.process.pid)
            for process in (supervisor, *supervisor.children(recursive=True)):
                assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]
    for events in results:
        assert transcripts(events) == [("user", "Are you open?"), ("agent", "Until six.")]
        assert np.abs(audio_of(events)).max() > 0.05
