"""An engine's transcriber and chat model, and how many calls they can serve."""

import asyncio
import logging
import threading

from duplex.backends.llm.local import load_chat
from duplex.backends.stt.base import Hints, Transcriber, Transcription
from duplex.backends.stt.local import LocalTranscriber
from duplex.backends.stt.remote import TranscriptionServer
from duplex.backends.turn_model import TurnModel
from duplex.errors import DuplexError
from duplex.events import WarningEvent
from duplex.frames import Pcm
from duplex.options import EngineOptions, SessionOptions
from duplex.scheduler.admission import RETRY_AFTER_S
from duplex.system.process import ModelProcess

TURN_CYCLE_S = 10.0  # how often a caller needs a transcript and an answer
MIN_CALLS = 2

log = logging.getLogger("duplex")


class Backends:
    """With no chat model, the default transcriber is loaded by the first call that wants it."""

    def __init__(self, options: EngineOptions, must_answer: bool = False) -> None:
        _check_options(options)
        self._options = options
        self._transcriber: Transcriber | None = None
        self._loading = threading.Lock()
        self._seconds_per_turn = 0.0
        self.can_transcribe = False
        self.speculate = options.speculate
        self.calls = 0
        self.chat = load_chat(options, must_answer)
        self.turn_model = TurnModel(options)
        try:
            if options.turn_model or not _is_all_remote(options):
                self.turn_model.load()
            if self.always_transcribes:
                self._load_transcriber()
        except BaseException:
            self.turn_model.close()
            if self.chat:
                self.chat.abandon()
            raise

    def _load_transcriber(self) -> None:
        with self._loading:
            if self.can_transcribe:
                return
            self._transcriber = transcriber = _make_transcriber(self._options)  # from now, `close` can stop a download
            try:
                transcriber.wait_until_loaded()
            except BaseException:
                transcriber.abandon()
                raise
            self._seconds_per_turn, self.can_transcribe = transcriber.seconds_per_turn, True

    @property
    def transcriber_name(self) -> str | None:
        """None until one is loaded."""
        return self._transcriber.name if self._transcriber and self.can_transcribe else None

    @property
    def most_calls(self) -> int | None:
        """By the time that a turn took at start-up, unless the operator has chosen. None if it takes none of ours."""
        seconds = self._seconds_per_turn + (self.chat.seconds_per_turn if self.chat else 0)
        measured = max(MIN_CALLS, int(0.7 * TURN_CYCLE_S / seconds)) if seconds else None
        return self._options.max_sessions or measured

    @property
    def always_transcribes(self) -> bool:
        """Whether the operator asked for it, as opposed to one caller."""
        return bool(self.chat or self._options.transcriber or self._options.stt_url)

    @property
    def processes(self) -> list[ModelProcess]:
        parts = self._transcriber, self.chat, self.turn_model
        return [process for part in parts if part for process in part.processes]

    def refusal(self) -> DuplexError | None:
        if (most := self.most_calls) is None or self.calls < most:
            return None
        message = f"The server is full: it transcribes {most} calls at once. Retry in {RETRY_AFTER_S:g} s."
        return DuplexError("server_full", message, RETRY_AFTER_S)

    async def join(self) -> None:
        """Count one more call, or refuse it."""
        if not self.can_transcribe:
            await asyncio.to_thread(self._load_transcriber)
        if error := self.refusal():
            raise error
        self.calls += 1

    def check_hearing(self, options: SessionOptions) -> list[WarningEvent]:
        """After `join`. Raises for a language that the transcriber does not know."""
        if self._transcriber and self.can_transcribe:
            return self._transcriber.check(options.language, options.vocabulary)
        return []

    async def hear(self, pcm: Pcm, options: SessionOptions, previous_language: str | None = None) -> Transcription:
        """`previous_language` is the last one that was heard on this call. It settles what is too short to tell."""
        language = None if options.language == "auto" else options.language
        if self._transcriber is None:  # a subclass that has its own `transcribe`
            return Transcription(await self.transcribe(pcm), language)
        return await self._transcriber.hear(pcm, Hints(language, previous_language or "en", options.vocabulary))

    async def transcribe(self, pcm: Pcm) -> str:
        """The words alone, with no call's options."""
        assert self._transcriber
        return (await self._transcriber.hear(pcm, Hints())).text

    async def close(self) -> None:
        if self.chat:
            await self.chat.close()
        if self._transcriber:
            await self._transcriber.close()
        await asyncio.to_thread(self.turn_model.close)


def _check_options(options: EngineOptions) -> None:
    if options.stt_url and options.transcriber:
        raise DuplexError("invalid_option", "Give transcriber or stt_url, not both. The server's model is stt_model.")
    if options.stt_model and not options.stt_url:
        raise DuplexError("invalid_option", "stt_model needs stt_url. For a model that runs here, give transcriber.")
    if options.stt_api_key and not options.stt_url:
        log.warning("stt_api_key has no effect without stt_url.")


def _is_all_remote(options: EngineOptions) -> bool:
    """Then the default turn model stays out too: every call would queue for its one process."""
    return bool(options.stt_url and options.tts_url and (options.llm_url or not options.llm_model))


def _make_transcriber(options: EngineOptions) -> Transcriber:
    if options.stt_url:
        return TranscriptionServer(options.stt_url, options.stt_model, options.stt_api_key)
    return LocalTranscriber(options.transcriber, options.device)
