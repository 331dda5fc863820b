"""One call's agent: it follows the call's events, transcribes the user, and has its responder answer."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from duplex.agent.history import History
from duplex.agent.responder import Responder, Shared
from duplex.agent.turn_detector import TurnDetector
from duplex.agent.user_turn import Listener, UserTurn
from duplex.backends.llm.base import Chat
from duplex.backends.pool import Backends
from duplex.backends.stt.base import Transcription
from duplex.commands import AddMessage, SendText
from duplex.errors import DuplexError
from duplex.events import (
    AgentEvent,
    ErrorEvent,
    ReplyCancelled,
    ReplyWanted,
    TranscriptEvent,
    TurnEvent,
    UserFrame,
    UserPaused,
)
from duplex.frames import Pcm
from duplex.runtime.mailbox import Channel
from duplex.streaming.buffers import EventQueue

MAX_EVENTS = 1000  # unread; the call's input waits beyond this
MAX_JOBS = 32

log = logging.getLogger("duplex")


class Pipeline:
    """Events go into the history in their own order. Whatever needs the transcriber waits in a queue of jobs."""

    def __init__(self, channel: Channel, services: Backends, chat: Chat | None, shared: Shared) -> None:
        self._channel, self._services = channel, services
        self._events: EventQueue[AgentEvent] = EventQueue(MAX_EVENTS)
        channel.agent_events, channel.follower_answers = (
            self._events,
            chat is not None and channel.options.mode == "turn",
        )
        channel.follower_transcribes, channel.capabilities = True, services.turn_model.capabilities(transcribes=True)
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue(MAX_JOBS)
        self._tasks = asyncio.TaskGroup()
        self._history = History()
        self.responder = Responder(chat, channel, self._history, shared, self._tasks) if chat else None
        self._listener = Listener(self._hear)
        self._detector = TurnDetector(channel, services.turn_model, self._tasks, self._listener)
        self._turn, self._typed = UserTurn(0, self._listener), ""  # the latest
        self._awaited: UserPaused | ReplyWanted | None = None  # what an answer would be for, until it is cancelled
        self.on_language: Callable[[str], Awaitable[None]] | None = None

    async def run(self) -> None:
        """Returns once the conversation is over, its last transcript has been sent and its tools have finished."""
        try:
            async with self._tasks:
                working = self._tasks.create_task(self._work())
                while event := await self._events.get():
                    self._detector.take(event, self._turn)
                    await self._take(event)
                self._detector.stop()
                await self._jobs.join()
                working.cancel()
                if self.responder:
                    await self.responder.finish()
            self._channel.close()
        except Exception:
            log.exception("A failure ended session %s", self._channel.id)
            self._channel.fail()
        finally:
            if self.responder:
                self.responder.close()

    async def _work(self) -> None:
        while True:
            await (await self._jobs.get())()
            self._jobs.task_done()

    async def _take(self, event: AgentEvent) -> None:
        turn, history, responder = self._turn, self._history, self.responder
        match event:
            case TurnEvent(kind="user_started"):
                self._turn, self._typed = UserTurn(event.turn_id, self._listener), ""
                if responder:
                    responder.user_began()
            case UserFrame():
                turn.frames.append(event)
                if segment := turn.cut_segment():
                    await self._jobs.put(partial(self._transcribe, turn, segment, final=False))
            case SendText(text):
                self._typed = text
            case TurnEvent(kind="user_ended", reason="cleared"):
                if not isinstance(self._awaited, ReplyWanted):  # a reply that they spoke over goes on
                    self._cancel()
                await self._jobs.put(partial(self._after_turn, turn))
            case TurnEvent(kind="user_ended"):
                history.add(turn.id, "user")
                await self._jobs.put(partial(self._transcribe, turn, turn.frames, final=True, typed=self._typed))
            case TurnEvent(kind="agent_started"):
                history.add(event.turn_id, "assistant")
                if responder:
                    responder.turn_began(event.turn_id)
            case TranscriptEvent() if responder:
                history.edit(event.turn_id, responder.own_words(event.turn_id, event.text))
            case AddMessage():
                history.remember(event)
            case UserPaused() if self._services.speculate and self._channel.options.realtime:
                self._awaited = event
                await self._jobs.put(partial(self._speculate, turn, turn.frames.copy(), event))
            case ReplyWanted():
                self._awaited = event
                await self._jobs.put(partial(self._answer, event))
            case ReplyCancelled():
                self._cancel()

    def _cancel(self) -> None:
        self._awaited = None
        if self.responder:
            self.responder.cancel(detached_too=False)

    async def _hear(self, pcm: Pcm, previous_language: str | None) -> Transcription:
        heard = await self._services.hear(pcm, self._channel.options, previous_language)
        if heard.language and heard.language != previous_language and self.on_language:
            await self.on_language(heard.language)
        return heard

    # Jobs

    async def _transcribe(self, turn: UserTurn, frames: list[UserFrame], final: bool, typed: str = "") -> None:
        try:
            turn.keep(await turn.words(frames))
        except DuplexError as error:
            self._channel.outbox.put(ErrorEvent(code="transcription_failed", message=error.message))
        text = f"{turn.text} {typed}" if turn.text and typed else turn.text or typed
        if final:
            self._history.edit(turn.id, text)
            self._channel.stopwatch.lap("transcription")
        if self._channel.options.transcribe is not False:
            self._channel.outbox.put(TranscriptEvent(text=text, role="user", turn_id=turn.id, final=final))
        if final:
            await self._after_turn(turn, text)

    async def _after_turn(self, turn: UserTurn, words: str = "") -> None:
        if self.responder and turn is self._turn:
            self.responder.user_finished(words)

    async def _speculate(self, turn: UserTurn, frames: list[UserFrame], pause: UserPaused) -> None:
        """Start on the answer in case the turn is over. If this fails, the turn's end tries again and reports it."""
        with contextlib.suppress(DuplexError):
            text = await turn.words(frames) if self._awaited is pause else ""
            if text and self._awaited and pause.reply_follows and self.responder:
                self.responder.speculate(pause.prompt, text)

    async def _answer(self, wanted: ReplyWanted) -> None:
        if self._awaited is wanted and self.responder:
            self.responder.answer(wanted)
