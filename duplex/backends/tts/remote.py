"""A server with OpenAI's `/v1/audio/speech`, such as Kokoro-FastAPI, speaches or vLLM-Omni, as the speaker."""

import asyncio
import contextlib
import logging
import re
import threading
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from duplex.backends.tts.base import TextToSpeech
from duplex.backends.tts.job import Clause, SynthesisJob
from duplex.backends.tts.wav import WavDecoder
from duplex.errors import ServerFailure
from duplex.frames import SAMPLE_RATE
from duplex.options import EngineOptions, SessionOptions

if TYPE_CHECKING:
    from duplex.backends.server import OpenAIServer

MAX_SESSIONS = 256
TIMEOUT_S = 8.0  # for a clause's first audio, and between its parts
FIRST_TIMEOUT_S = 60.0  # a server may load its model on the first request
MAX_ACCEPTED = 256  # voices that the server does not list, and has been found to take
OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
# A Kokoro voice's first letter is its language: af_heart, ef_dora.
KOKORO_LANGUAGES = dict(zip("abefhijpz", ("en", "en", "es", "fr", "hi", "it", "ja", "pt", "zh"), strict=True))

log = logging.getLogger("duplex")


class RemoteSpeaker(TextToSpeech):
    """Requests run on an event loop of its own, since the worker that makes them has none."""

    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options.max_sessions or MAX_SESSIONS)
        self.connect("tts", options.tts_url, options.tts_api_key)
        self._model = options.tts_model or ""
        self._accepted: set[str] = set()
        self._refuse_stream_format: set[OpenAIServer] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="duplex-speech", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self.watch_servers(), self._loop)
        try:
            self.apology(self.prepare(None, None), SessionOptions())
        except BaseException as error:
            if not (isinstance(error, ServerFailure) and error.is_down):
                self.close()
                raise
            log.warning("%s Calls are refused until it is up.", error.message)

    def prepare(self, prompt: str | None, voice: str | bytes | None) -> str:
        """A name that the server does not list is tried on it: Kokoro, for one, takes blends such as "a+b"."""
        if not self.info.voices:
            self._wait_for(self.ask_any(self._connect))
        name = voice or self.info.voices[0]
        if not isinstance(name, str) or len(name) > 200:
            raise self._unknown_voice(name)
        if name not in self.info.voices and name not in self._accepted:
            try:
                self._wait_for(self._speak_on_any(SynthesisJob(Clause("Ready.", name))))
            except ServerFailure as error:
                raise self._unknown_voice(name) if error.status in (400, 404, 422) else error from None
            if len(self._accepted) < MAX_ACCEPTED:
                self._accepted.add(name)
        return name

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def try_out(self, server: "OpenAIServer") -> None:
        if not self.info.voices:
            return await self._connect(server)
        await self._speak(server, SynthesisJob(Clause("Ready.", self.info.voices[0])), TIMEOUT_S)

    async def _connect(self, server: "OpenAIServer") -> None:
        """Learn the model and its voices. Then say a word, which shows up a wrong setting and warms the server."""
        models = await self._list(server, "models", "data")
        if not self._model:
            speaking = [each for each in models if each.get("task") == "text-to-speech" or "tts" in each["id"].lower()]
            # Servers that imitate OpenAI's and list nothing answer to its oldest name.
            self._model = server.longest_lasting(speaking or models)["id"] if models else "tts-1"
        own = next((each.get("voices") for each in models if each["id"] == self._model), None)  # as in speaches
        voices = _entries(own) or await self._list(server, "audio/voices", "voices") or _entries(OPENAI_VOICES.split())
        languages = {voice["id"]: _language_of(voice) for voice in voices}
        names = sorted(languages, key=lambda name: languages[name] != "en")  # the first is the default
        try:
            await self._speak(server, SynthesisJob(Clause("Ready.", names[0])), FIRST_TIMEOUT_S)
        except ServerFailure as failure:
            if failure.detail and not failure.is_down:  # it can quote only our own word
                log.warning("The speech server said: %s", failure.detail)
            raise
        self._languages.update({name: language for name, language in languages.items() if language})
        self._offer(names)

    async def _list(self, server: "OpenAIServer", path: str, field: str) -> list[dict[str, Any]]:
        """Nothing, if the server has no such list."""
        try:
            with server.failures_named(f"took over {TIMEOUT_S:g} s to answer"):
                body = await server.get(path, TIMEOUT_S)
        except ServerFailure as error:
            if error.is_down:
                raise
            return []
        return _entries(body.get(field) if isinstance(body, dict) else body)

    def _start(self, job: SynthesisJob) -> None:
        request = asyncio.run_coroutine_threadsafe(self._fill(job), self._loop)
        job.add_done_callback(lambda job: job.cancelled() and request.cancel())  # which closes its connection

    async def _fill(self, job: SynthesisJob) -> None:
        await asyncio.sleep(max(0, job.held_until - time.monotonic()))
        job.begun = True
        try:
            await self._speak_on_any(job)
        except Exception as error:
            job.finish(error)

    async def _speak_on_any(self, job: SynthesisJob) -> None:
        await self.ask_any(lambda server: self._speak(server, job, TIMEOUT_S), has_begun=lambda: job.length > 0)

    async def _speak(self, server: "OpenAIServer", job: SynthesisJob, timeout_s: float) -> None:
        """vLLM-Omni streams only when asked to, and refuses to at any other speed. Some servers refuse to be asked."""
        if job.clause.speed != 1:
            return await self._request(server, job, timeout_s, {"speed": job.clause.speed})
        if server not in self._refuse_stream_format:
            try:
                return await self._request(server, job, timeout_s, {"stream_format": "audio"})
            except ServerFailure as failure:
                if failure.status not in (400, 422) or "stream_format" not in failure.detail:
                    raise
        await self._request(server, job, timeout_s, {})
        self._refuse_stream_format.add(server)

    async def _request(
        self, server: "OpenAIServer", job: SynthesisJob, timeout_s: float, fields: dict[str, Any]
    ) -> None:
        """It asks for WAV, whose header gives the rate. Raw PCM would be played at the wrong pitch without a word."""
        clause, decoder, clock = job.clause, WavDecoder(), self._loop.time
        most_s = 10 + 3 * job.expected_length / SAMPLE_RATE
        fields |= {"model": self._model, "voice": str(clause.voice), "input": clause.text, "response_format": "wav"}
        speech, deadline = server.client.audio.speech.with_streaming_response, clock() + timeout_s
        with server.failures_named(f"took over {timeout_s:g} s to answer or to go on"):
            async with asyncio.timeout_at(deadline) as timeout, contextlib.AsyncExitStack() as stack:
                response = await server.send(
                    lambda: stack.enter_async_context(speech.create(**fields, extra_headers=server.headers)),
                    deadline,
                )
                async for data in response.iter_bytes():
                    job.add(decoder.push(data))
                    if decoder.seconds > most_s:
                        raise server.failure(f"sent over {most_s:.0f} s of audio for one clause")
                    # Only audio earns more time, so a trickle of bytes cannot keep a request alive.
                    timeout.reschedule(min(clock() + timeout_s, deadline + 2 * decoder.seconds))
        if not decoder.seconds:
            raise server.failure("sent no audio")
        job.add(decoder.flush())
        if not job.length and any(map(str.isalnum, clause.text)):
            raise server.failure("sent only silence")
        job.finish()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._wait_for(self._hang_up())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _hang_up(self) -> None:
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        for server in self.servers:
            await server.client.close()
        await self._loop.shutdown_asyncgens()


def _entries(listed: object) -> list[dict[str, Any]]:
    """Servers list plain names, or objects with an `id` or a `name`."""
    entries = [each if isinstance(each, dict) else {"id": each} for each in listed] if isinstance(listed, list) else []
    named = [each | {"id": each.get("id") or each.get("name")} for each in entries]
    return [each for each in named if isinstance(each["id"], str)]


def _language_of(voice: dict[str, Any]) -> str | None:
    if isinstance(stated := voice.get("language"), str) and (code := re.match(r"([a-z]{2})(?:[-_]|$)", stated.lower())):
        return code[1]
    return KOKORO_LANGUAGES.get(voice["id"][0]) if re.fullmatch("[a-z][fm]_[a-z0-9]+", voice["id"]) else None
