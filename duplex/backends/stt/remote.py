"""A server with OpenAI's `/v1/audio/transcriptions`, such as vLLM or speaches."""

import asyncio
import io
import re
import wave
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from duplex.backends.stt.base import RATE, Hints, Transcriber, Transcription, check_prompt, downsample, prompt_for
from duplex.backends.stt.text_language import TextLanguage
from duplex.events import WarningEvent
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.options import MAX_TEXT_CHARS
from duplex.streaming.pcm import to_int16

if TYPE_CHECKING:
    from duplex.backends.server import OpenAIServer

TIMEOUT_S = 10.0  # and as long again as the speech
# Those that a transcript may be found to be in. It is sent back as `language`, so only ones that servers know.
LANGUAGES = "ar bg cs da de el en es et fi fr he hi hr hu id it ja ko lt lv nl no pl pt ro ru sk sl sv th tr uk vi zh"
TRANSCRIBES = re.compile("whisper|transcri|parakeet|canary|voxtral|asr", re.IGNORECASE)
NOT_FOR_TURNS = re.compile(r"diari[sz]|\b(live|realtime)\b", re.IGNORECASE)  # they need another route or format


class RemoteTranscriber(Transcriber):
    """Its servers may start later than Duplex does."""

    def __init__(self, urls: Sequence[str], model: str | None, api_key: str | None) -> None:
        self.connect("stt", urls, api_key)
        _ = [server.client.audio.transcriptions for server in self.servers]  # the SDK imports it now, and not in a call
        self._models = dict.fromkeys(self.servers, model)
        self._text_language = TextLanguage(LANGUAGES)

    @property
    def name(self) -> str:
        return next(filter(None, self._models.values()), "remote")

    def check(self, language: str | None, vocabulary: tuple[str, ...]) -> list[WarningEvent]:
        return check_prompt(vocabulary)

    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        timeout_s, language = TIMEOUT_S + len(pcm) / SAMPLE_RATE, hints.language_for(pcm)
        wav, fields = await asyncio.to_thread(_wav, pcm), {"language": language, "prompt": prompt_for(hints.vocabulary)}
        text = await self.ask_any(lambda server: self._request(server, wav, timeout_s, fields))
        if not any(map(str.isalnum, text)):
            return Transcription("", None)
        return Transcription(text, language or self._text_language.of(text, hints.likely_language))

    async def try_out(self, server: "OpenAIServer") -> None:
        await self._request(server, _wav(np.zeros(SAMPLE_RATE // 2, np.float32)), TIMEOUT_S, {})

    async def _request(self, server: "OpenAIServer", wav: bytes, timeout_s: float, fields: dict[str, Any]) -> str:
        late, garbled = f"did not answer in {timeout_s:.0f} s", "something that is not a transcript. Check stt_url"
        with server.failures_named(late, garbled):
            async with asyncio.timeout(timeout_s) as timeout:
                model = self._models[server] = self._models[server] or await _find_model(server)
                given: dict[str, Any] = {name: value for name, value in fields.items() if value}
                if "language" in given and "gpt-transcribe" in model:
                    given["languages"] = [given.pop("language")]
                given["extra_headers"] = server.headers
                given |= {"file": ("turn.wav", wav, "audio/wav"), "model": model, "response_format": "json"}
                create = server.client.audio.transcriptions.create
                transcript = await server.send(lambda: create(**given), timeout.when() or 0)
            # JSON can carry half of a surrogate pair, which nothing after this could encode.
            return str(transcript.text.strip()[:MAX_TEXT_CHARS].encode(errors="replace").decode())


async def _find_model(server: "OpenAIServer") -> str:
    """speaches and OpenAI list their voices and chat models too."""
    models = (await server.get("/models", TIMEOUT_S))["data"]
    likely = [each for each in models if TRANSCRIBES.search(each["id"]) and not NOT_FOR_TURNS.search(each["id"])]
    if likely := models if len(models) == 1 else likely:
        return str(server.longest_lasting(likely)["id"])
    raise server.failure("lists no model that is plainly a transcriber. Name one with stt_model")


def _wav(pcm: Pcm) -> bytes:
    """16 kHz mono WAV is what every server takes."""
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(to_int16(downsample(pcm)))
    return file.getvalue()
