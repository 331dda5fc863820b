"""One call's pipeline: it follows the call's events, transcribes the user, and has its responder answer."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from duplex.agent.call import AgentsCall
from duplex.agent.history import History
from duplex.agent.lookup import Lookup
from duplex.agent.questions import Heard, Questions
from duplex.agent.responder import Responder
from duplex.agent.toolbox import EngineTools
from duplex.agent.turn_detector import TurnDetector
from duplex.agent.user_turn import Listener, UserTurn, expected_terms
from duplex.backends.llm.base import LOCAL_HISTORY_TOKENS
from duplex.backends.pool import Backends
from duplex.backends.stt.base import Transcription
from duplex.commands import (
    AddMessage,
    AddToolCall,
    Ask,
    BeginPrivate,
    CallerCommand,
    CancelResponse,
    EndPrivate,
    Lap,
    Request,
    ResponseSettings,
    Say,
    SendText,
    ToolResult,
    Withdraw,
)
from duplex.errors import DuplexError
from duplex.events import (
    AgentEvent,
    DtmfEvent,
    ErrorEvent,
    Finished,
    NoAnswer,
    Privacy,
    ReplyCancelled,
    ReplyPutOff,
    ReplyWanted,
    TranscriptEvent,
    TurnEvent,
    UserFrame,
    UserPaused,
    WarningEvent,
)
from duplex.frames import Pcm
from duplex.streaming.buffers import EventQueue
from duplex.system.failures import log_failure
from duplex.turns.values import Setup
from duplex.turns.words import only_hails

MAX_EVENTS = 1000  # unread; the call's input waits beyond this
MAX_JOBS = 32
SLOW_TRANSCRIPT_S = 5.0

log = logging.getLogger("duplex")


class Pipeline:
    """Events go into the history in their own order. Whatever needs the transcriber waits in a queue of jobs.

    In a call that is not transcribed, only the turn detector runs. `temperature` is None unless the app set one.
    """

    def __init__(
        self, call: AgentsCall, setup: Setup, backends: Backends, tools: EngineTools, temperature: float | None = None
    ) -> None:
        self.events: EventQueue[AgentEvent] = EventQueue(MAX_EVENTS)
        self._call, self._backends, self._transcribed = call, backends, setup.transcribed
        self._shared_tools = tools
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue(MAX_JOBS)
        self._tasks = tasks = asyncio.TaskGroup()
        self._history, self._listener = History(self._history_tokens, self._warn_of_forgetting), Listener(self._hear)
        self._privacy, self._private_blocks = Privacy(False, frozenset()), 0
        finished = backends.turn_model.finished if setup.capabilities.intonation else None
        self._detector = TurnDetector(
            call, finished, self._listener if setup.transcribed else None, tasks, self._has_tools
        )
        self._responder: Responder | None = None
        self.lookup = Lookup()
        if setup.has_chat_model and (chat := backends.chat):
            self._responder = Responder(
                call, chat, self._history, self._listener, tools, self.lookup, tasks, temperature
            )
        self._questions = Questions(call, tasks, lambda: call.options.in_english(self.language), self._request_ended)
        self._history.start_from(call.options.history)
        self._turn, self._typed = UserTurn(0, self._listener), ""  # the latest
        self._awaited: UserPaused | ReplyWanted | None = None  # what an answer would be for, until it is cancelled

    @property
    def language(self) -> str | None:
        """That the user was last heard to speak."""
        return self._listener.language

    def _has_tools(self) -> bool:
        return bool(self._responder and (self._call.options.tools or self._shared_tools.tools))

    def _history_tokens(self) -> int:
        chat = self._backends.chat
        return self._call.options.history_tokens or (chat.history_tokens if chat else LOCAL_HISTORY_TOKENS)

    def _warn_of_forgetting(self) -> None:
        if self._responder:
            message = f"The oldest turns no longer fit in history_tokens ({self._history_tokens()}), and were dropped."
            self._call.tell(WarningEvent(code="history_trimmed", message=message))

    async def run(self) -> bool:
        """Returns once the last transcript has been sent and the tools have finished. False means that it failed."""
        try:
            async with self._tasks:
                try:
                    await self._follow_events()
                finally:  # inside the group, which takes no new reply while it closes
                    if self._responder:
                        self._responder.close()
        except Exception:
            log_failure("A failure ended session %s", self._call.id)
            return False
        return True

    async def _follow_events(self) -> None:
        working = self._tasks.create_task(self._work())
        while event := await self.events.get():
            self._detector.take(event, self._turn)
            if self._transcribed:
                await self._take(event)
        self._detector.stop()
        await self._jobs.join()
        working.cancel()
        self._questions.close()
        if self._responder:
            await self._responder.finish()

    def intercept(self, command: CallerCommand) -> bool:
        """Act on a command that cannot wait its turn in the conversation. Returns whether nothing is left to do."""
        if isinstance(command, Request):
            self.make_way()
        if isinstance(command, Ask):
            self._questions.ask(command)
            return True
        if isinstance(command, Withdraw):
            self._questions.withdraw(command.id)
        if not (responder := self._responder):
            return False
        match command:
            case ToolResult():  # an offline call takes no input while it awaits one
                return responder.toolbox.take_result(command)
            case AddMessage(role="note") if responder.toolbox.running:  # or the tool's result could overtake it
                self._history.take(command)
                return True
            case BeginPrivate() | EndPrivate():
                self._private_blocks += 1 if isinstance(command, BeginPrivate) else -1
            case Say():
                return responder.say_during_tools(command, is_private=self._private_blocks > 0)
            case ResponseSettings():
                responder.settings = command
                return True
            case CancelResponse():
                responder.cancel()
        return False

    def make_way(self) -> None:
        if self._responder:
            self._responder.make_way()

    def _request_ended(self) -> None:
        if self._responder:
            self._responder.tell_if_untold()

    async def _work(self) -> None:
        while True:
            await (await self._jobs.get())()
            self._jobs.task_done()

    async def _take(self, event: AgentEvent) -> None:
        turn, history, responder = self._turn, self._history, self._responder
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
                if not self._is_private(turn.id):
                    history.add(turn.id, "user")
                await self._jobs.put(partial(self._transcribe, turn, turn.frames, final=True, typed=self._typed))
            case TurnEvent(kind="agent_started"):
                history.add(event.turn_id, "assistant")
                if responder:
                    responder.asides.turn_began(event.turn_id)
            case TranscriptEvent() if responder:
                heard = "" if self._is_private(event.turn_id) else event.text
                history.edit(event.turn_id, responder.asides.rest_of(event.turn_id, heard))
            case Privacy():
                self._privacy = event
            case AddMessage(_, role, text):
                if role == "user" and text:
                    typed = TranscriptEvent(text=text, role="user", turn_id=0, final=True, private=self._privacy.on)
                    self._call.note(typed)
                    await self._jobs.put(partial(self._pass_to_questions, typed))
                if not self._privacy.on:
                    history.take(event)
            case AddToolCall() | ToolResult():
                history.take(event)
            case DtmfEvent() | Finished() | NoAnswer():
                await self._jobs.put(partial(self._pass_to_questions, event))
            case UserPaused() if self._backends.speculates and self._call.options.realtime:
                self._awaited = event
                await self._jobs.put(partial(self._speculate, turn, turn.frames.copy(), event))
            case ReplyWanted():
                self._awaited = event
                if responder:
                    responder.expect(event)
                await self._jobs.put(partial(self._answer, event))
            case ReplyPutOff():
                await self._jobs.put(partial(self._answer_later, turn))
            case ReplyCancelled():
                self._cancel()

    def _is_private(self, turn_id: int) -> bool:
        return turn_id in self._privacy.turn_ids

    def _cancel(self) -> None:
        self._awaited = None
        if self._responder:
            self._responder.reply_lost_the_floor()

    async def _hear(self, pcm: Pcm, previous_language: str | None, expected: tuple[str, ...]) -> Transcription:
        options = self._call.options
        if expected:
            options = dataclasses.replace(options, vocabulary=expected)
        elif self._responder:
            tools = *options.tools, *self._responder.settings.tools, *self._shared_tools.tools
            options = dataclasses.replace(options, vocabulary=expected_terms(options.vocabulary, tools))
        heard = await self._backends.hear(pcm, options, previous_language)
        if heard.language and heard.language != previous_language:
            await self._call.follow_language(heard.language)
        return heard

    # Jobs

    async def _transcribe(self, turn: UserTurn, frames: list[UserFrame], final: bool, typed: str = "") -> None:
        is_live = self._call.options.realtime
        slow = asyncio.get_running_loop().call_later(SLOW_TRANSCRIPT_S, self._warn_of_delay) if is_live else None
        try:
            turn.text = await turn.words(frames)
        except DuplexError as error:
            turn.unheard = True
            log.warning("Session %s: the transcriber failed. %s", self._call.id, error.message)
            self._call.tell(ErrorEvent(code="transcription_failed", message=error.message))
        finally:
            if slow:
                slow.cancel()
        text = f"{turn.text} {typed}" if turn.text and typed else turn.text or typed
        if final:
            self._history.edit(turn.id, text)
            self._call.instruct(Lap("transcription"))
        said = TranscriptEvent(text=text, role="user", turn_id=turn.id, final=final, private=self._is_private(turn.id))
        if self._call.options.transcribe is not False:
            self._call.tell(said)
        if final:
            if text:
                self._questions.take(said)
            await self._after_turn(turn, "" if said.private or self._call.is_occupied else text)

    async def _pass_to_questions(self, event: Heard) -> None:
        """As a job, so that it keeps its place among the transcripts."""
        self._questions.take(event)
        if isinstance(event, Finished):
            self._request_ended()

    def _warn_of_delay(self) -> None:
        message = f"A transcript has taken over {SLOW_TRANSCRIPT_S:g} s. The transcriber may be overloaded."
        log.warning("Session %s: %s", self._call.id, message)
        self._call.tell(WarningEvent(code="transcription_slow", message=message))

    async def _after_turn(self, turn: UserTurn, words: str = "") -> None:
        if self._responder and turn is self._turn:
            self._responder.user_finished(words)

    async def _speculate(self, turn: UserTurn, frames: list[UserFrame], pause: UserPaused) -> None:
        """Start on the answer in case the turn is over. If this fails, the turn's end tries again and reports it."""
        with contextlib.suppress(DuplexError):
            text = await turn.words(frames) if self._awaited is pause else ""
            if text and pause.reply_follows:
                await self.lookup.search(pause.options.knowledge, self._history.messages(pause.options.prompt, text))
            if text and self._awaited and pause.reply_follows and self._responder:
                self._responder.speculate(pause.options, text)

    async def _answer_later(self, turn: UserTurn) -> None:
        if self._responder and turn is self._turn and not only_hails(f"{turn.text} {self._typed}"):
            self._responder.answer_at_pause(turn.id)

    async def _answer(self, wanted: ReplyWanted) -> None:
        if self._awaited is wanted and self._responder:
            unheard, self._turn.unheard = self._turn.unheard, False
            is_for_that_turn = not wanted.requested or wanted.settings is not None  # a protocol's own push-to-talk
            self._responder.answer(wanted, unheard and is_for_that_turn)
