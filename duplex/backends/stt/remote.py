"""A server with OpenAI's `/v1/audio/transcriptions`, such as vLLM or speaches."""

import asyncio
import io
import re
import wave
from typing import Any

from duplex.backends.stt.base import RATE, Hints, Transcriber, Transcription, check_prompt, downsample, prompt_for
from duplex.backends.stt.text_language import TextLanguage
from duplex.events import WarningEvent
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.options import MAX_TEXT_CHARS
from duplex.streaming.pcm import to_int16

TIMEOUT_S = 10.0  # and as long again as the speech
# Those that a transcript may be found to be in. It is sent back as `language`, so only ones that servers know.
LANGUAGES = "ar bg cs da de el en es et fi fr he hi hr hu id it ja ko lt lv nl no pl pt ro ru sk sl sv th tr uk vi zh"
TRANSCRIBES = re.compile("whisper|transcri|parakeet|canary|voxtral|asr", re.IGNORECASE)


class RemoteTranscriber(Transcriber):
    """Nothing is asked of it until the first turn, so it may start later than Duplex does."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self._server = self.connect("stt", url, api_key)
        self._transcriptions = self._server.client.audio.transcriptions  # the SDK imports it now, and not in a call
        self._model = model
        self._text_language = TextLanguage(LANGUAGES)

    @property
    def name(self) -> str:
        return self._model or "remote"

    def check(self, language: str | None, vocabulary: tuple[str, ...]) -> list[WarningEvent]:
        return check_prompt(vocabulary)

    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        timeout_s, language = TIMEOUT_S + len(pcm) / SAMPLE_RATE, hints.language_for(pcm)
        wav = await asyncio.to_thread(_wav, pcm)
        late, garbled = f"did not answer in {timeout_s:.0f} s", "something that is not a transcript. Check stt_url"
        with self._server.failures_named(late, garbled):
            async with asyncio.timeout(timeout_s) as timeout:
                text = await self._request(
                    wav, timeout.when() or 0, language=language, prompt=prompt_for(hints.vocabulary)
                )
        if not any(map(str.isalnum, text)):
            return Transcription("", None)
        return Transcription(text, language or self._text_language.of(text, hints.likely_language))

    async def _request(self, wav: bytes, deadline: float, **hints: Any) -> str:
        self._model = self._model or await self._find_model()
        given: dict[str, Any] = {name: value for name, value in hints.items() if value}
        given["extra_headers"] = self._server.headers
        given |= {"file": ("turn.wav", wav, "audio/wav"), "model": self._model, "response_format": "json"}
        transcript = await self._server.send(lambda: self._transcriptions.create(**given), deadline)
        # JSON can carry half of a surrogate pair, which nothing after this could encode.
        return str(transcript.text.strip()[:MAX_TEXT_CHARS].encode(errors="replace").decode())

    async def _find_model(self) -> str:
        """speaches and OpenAI list their voices and chat models too."""
        names = [str(model["id"]) for model in (await self._server.get("/models", TIMEOUT_S))["data"]]
        if likely := names if len(names) == 1 else list(filter(TRANSCRIBES.search, names)):
            return likely[0]
        raise self._server.failure("lists no model that is plainly a transcriber. Name one with stt_model")


def _wav(pcm: Pcm) -> bytes:
    """16 kHz mono WAV is what every server takes."""
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(to_int16(downsample(pcm)))
    return file.getvalue()
