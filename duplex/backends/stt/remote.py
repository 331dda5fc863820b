"""A server with OpenAI's `/v1/audio/transcriptions`, such as vLLM or speaches."""

import asyncio
import io
import re
import wave
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from duplex.backends.stt.base import RATE, Hints, Transcriber, Transcription, check_prompt, downsample, prompt_for
from duplex.backends.stt.text_language import TextLanguage
from duplex.errors import DuplexError
from duplex.events import WarningEvent
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.options import MAX_TEXT_CHARS

TIMEOUT_S = 10.0  # and as long again as the speech
# Those that a transcript may be found to be in. It is sent back as `language`, so only ones that servers know.
LANGUAGES = "ar bg cs da de el en es et fi fr he hi hr hu id it ja ko lt lv nl no pl pt ro ru sk sl sv th tr uk vi zh"
TRANSCRIBES = re.compile("whisper|transcri|parakeet|canary|voxtral|asr", re.IGNORECASE)
ADVICE = {
    400: "It may not know this language, or stt_model may not be a transcriber.",
    401: "Check stt_api_key.",
    403: "Check stt_api_key.",
    404: "Check stt_url and stt_model, and that the server has installed that model.",
    429: "It is overloaded, or the key is over its quota.",
}


class TranscriptionServer(Transcriber):
    """Nothing is asked of it until the first turn, so it may start later than Duplex does."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        try:
            import openai
        except ImportError:
            raise DuplexError("missing_dependency", "stt_url needs openai, from the cascade extra.") from None
        url = url.rstrip("/").removesuffix("/audio/transcriptions")
        # What the SDK would find in the environment, the key above all, is meant for OpenAI.
        unwanted: dict[str, Any] = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project"], openai.omit)
        client = openai.AsyncOpenAI(
            base_url=url if urlsplit(url).path else f"{url}/v1",
            api_key=api_key or "none",
            default_headers=unwanted,
            max_retries=1,
        )
        # The SDK imports each part on first use, which would stall the event loop.
        self._client, self._models, self._transcriptions = client, client.models, client.audio.transcriptions
        self._model = model
        self._text_language = TextLanguage(LANGUAGES)

    @property
    def name(self) -> str:
        return self._model or "remote"

    def check(self, language: str | None, vocabulary: tuple[str, ...]) -> list[WarningEvent]:
        return check_prompt(vocabulary)

    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        import openai

        seconds, language = len(pcm) / SAMPLE_RATE, hints.language_for(pcm)
        wav = await asyncio.to_thread(_wav, pcm)
        try:
            async with asyncio.timeout(TIMEOUT_S + seconds):
                text = await self._request(wav, language=language, prompt=prompt_for(hints.vocabulary))
        except TimeoutError:
            raise _failure(f"did not answer in {TIMEOUT_S + seconds:.0f} s.") from None
        except openai.APIStatusError as error:  # the body is left out: it may quote a key, and callers see this
            raise _failure(f"answered with status {error.status_code}. {ADVICE.get(error.status_code, '')}") from None
        except openai.APIConnectionError:
            raise _failure("could not be reached, or hung up.") from None
        except (ValueError, TypeError, AttributeError):
            raise _failure("sent something that is not a transcript. Check stt_url.") from None
        if not any(map(str.isalnum, text)):
            return Transcription("", None)
        return Transcription(text, language or self._text_language.of(text, hints.likely_language))

    async def _request(self, wav: bytes, **hints: Any) -> str:
        self._model = self._model or await self._find_model()
        given = {name: value for name, value in hints.items() if value}
        transcript = await self._transcriptions.create(
            file=("turn.wav", wav, "audio/wav"), model=self._model, response_format="json", **given
        )
        # JSON can carry half of a surrogate pair, which nothing after this could encode.
        return str(transcript.text.strip()[:MAX_TEXT_CHARS].encode(errors="replace").decode())

    async def _find_model(self) -> str:
        """speaches and OpenAI list their voices and chat models too."""
        names = [model.id for model in (await self._models.list()).data]
        if likely := names if len(names) == 1 else list(filter(TRANSCRIBES.search, names)):
            return likely[0]
        raise _failure("lists no model that is plainly a transcriber. Name one with stt_model.")

    async def close(self) -> None:
        await self._client.close()


def _failure(what: str) -> DuplexError:
    return DuplexError("transcription_failed", f"The transcription server {what}".strip())


def _wav(pcm: Pcm) -> bytes:
    """16 kHz mono WAV is what every server takes."""
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(np.round(downsample(pcm).clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()
