"""An engine's transcriber, chat model and turn model: which it gets, and how many calls they can serve.

Its voice is not here. That takes the speech model's place, so `runtime/load.py` chooses it.
"""

import asyncio
import threading
from pathlib import Path

from duplex.backends.base import Backend
from duplex.backends.llm.load import load_chat
from duplex.backends.stt.base import Hints, Transcriber, Transcription
from duplex.backends.stt.local import LocalTranscriber
from duplex.backends.stt.remote import RemoteTranscriber
from duplex.backends.stt.shared import SharedTranscriber
from duplex.backends.turn_model import TurnModel
from duplex.frames import Pcm
from duplex.options import EngineOptions, SessionOptions
from duplex.scheduler.admission import Room
from duplex.system.process import Health

TURN_CYCLE_S = 10.0  # how often a caller needs a transcript and an answer
BUSY_SHARE = 0.7  # of that time, that they may fill
MIN_CALLS = 2


class Backends:
    """With no chat model, the default transcriber is loaded by the first call that wants it."""

    def __init__(
        self,
        options: EngineOptions,
        hears_voices: bool = True,
        must_answer: bool = False,
        supervisor: Path | None = None,
    ) -> None:
        self._supervisor = supervisor
        self._options, self.speculates = options, options.speculate
        self._started: list[Backend] = []  # those that are still loading too, so that closing can stop a download
        self._watching: list[asyncio.Task[None]] = []
        self._loading = threading.Lock()
        self.calls = 0  # that are being transcribed
        self.transcriber: Transcriber | None = None
        self.turn_model = TurnModel(options, hears_voices)
        self.chat = load_chat(options, must_answer)
        try:
            for backend in filter(None, (self.chat, self.turn_model)):
                self._load(backend)
            if self.always_transcribes:
                self.load_transcriber()
        except BaseException:
            for backend in self._started:
                backend.close()
            raise

    def _load(self, backend: Backend) -> None:
        self._started.append(backend)
        try:
            backend.load()
        except BaseException:
            self._started.remove(backend)
            backend.close()
            raise

    def load_transcriber(self) -> None:
        """It blocks."""
        with self._loading:
            if not self.transcriber:
                self._load(transcriber := make_transcriber(self._options, self._supervisor))
                self.transcriber = transcriber

    @property
    def always_transcribes(self) -> bool:
        """Whether the operator asked for it, as opposed to one caller."""
        return bool(self.chat or self._options.transcriber or self._options.stt_url)

    @property
    def health(self) -> list[Health]:
        return [process.health for backend in list(self._started) for process in backend.processes]

    @property
    def most_calls(self) -> int | None:
        """By the time that a turn took at start-up, unless the operator has chosen. None if it takes none of ours."""
        seconds = sum(backend.seconds_per_turn for backend in (self.transcriber, self.chat) if backend)
        measured = max(MIN_CALLS, int(BUSY_SHARE * TURN_CYCLE_S / seconds)) if seconds else None
        return self._options.max_sessions or measured

    def room(self) -> Room:
        """For one more call that is transcribed."""
        most = self.most_calls
        return Room.counted(self.calls, most, f"it transcribes {most} calls at once") if most else Room()

    async def hear(self, pcm: Pcm, options: SessionOptions, previous_language: str | None = None) -> Transcription:
        """`previous_language` is the last one that was heard on this call. It settles what is too short to tell."""
        assert self.transcriber
        language = None if options.language == "auto" else options.language
        return await self.transcriber.hear(pcm, Hints(language, previous_language or "en", options.vocabulary))

    def watch_servers(self) -> None:
        self._watching = [asyncio.create_task(each.watch_servers()) for each in self._started if each.servers]

    async def aclose(self) -> None:
        for task in self._watching:
            task.cancel()
        await asyncio.gather(*self._watching, return_exceptions=True)
        await asyncio.gather(*(backend.aclose() for backend in self._started))


def make_transcriber(options: EngineOptions, supervisor: Path | None = None) -> Transcriber:
    if options.stt_url:
        return RemoteTranscriber(options.stt_url, options.stt_model, options.stt_api_key)
    return SharedTranscriber(supervisor) if supervisor else LocalTranscriber(options.transcriber, options.device)
