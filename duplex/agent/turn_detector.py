"""One call's turn detector: it says when the user has finished, and what speech over the agent means."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine

import numpy as np

from duplex.agent.answers import yes_or_no
from duplex.agent.call import AgentsCall
from duplex.agent.endpointing import evidence, silence_needed_ms
from duplex.agent.user_turn import Listener, UserTurn
from duplex.backends.smart_turn import WINDOW_S
from duplex.commands import EndingVerdict, FaintVerdict, OverlapVerdict
from duplex.errors import DuplexError
from duplex.events import (
    AgentEvent,
    ClassifyFaint,
    ClassifyOverlap,
    ClassifyPause,
    TranscriptEvent,
    TurnEvent,
    UserFrame,
)
from duplex.frames import Pcm, frames_in
from duplex.turns.verdicts import LONGEST_SILENCE_MS
from duplex.turns.words import (
    Ending,
    addresses_someone,
    asks_for_dictation,
    ending,
    is_stray_word,
    only_hails,
    picks_up,
    wants_the_floor,
)

WORDS_WAIT_MS = 560  # a turn that sounds finished waits this long for words that might say otherwise
SAID_OVER_THE_AGENT = "Yeah", "Mm-hmm", "No", "Wait"

log = logging.getLogger("duplex")


class TurnDetector:
    """Every question gets a verdict unless a newer one replaces it, since an offline call waits for it."""

    def __init__(
        self,
        call: AgentsCall,
        finished: Callable[[Pcm], Awaitable[float]] | None,
        listener: Listener | None,
        tasks: asyncio.TaskGroup,
        has_tools: Callable[[], bool],
    ) -> None:
        """`finished` is the turn model's, if there is one."""
        self._call, self._finished, self._listener, self._tasks = call, finished, listener, tasks
        self._has_tools = has_tools
        self._frames: deque[UserFrame] = deque(maxlen=frames_in(WINDOW_S * 1000))
        self._task: asyncio.Task[None] | None = None
        self._agent_said = ""  # just before the user's turn
        self._expects_dictation = False

    def take(self, event: AgentEvent, turn: UserTurn | None = None) -> None:
        """For each of the call's events. `turn` is the user's latest, if the call has a transcriber."""
        match event:
            case TurnEvent(kind="user_started"):
                self._frames.clear()
            case TurnEvent(kind="user_ended"):
                self._agent_said, self._expects_dictation = "", False
            case TranscriptEvent(role="agent"):
                self._agent_said, self._expects_dictation = event.text, asks_for_dictation(event.text)
            case UserFrame():
                self._frames.append(event)
            case ClassifyPause(number):
                self._begin(self._classify_pause(number, list(self._frames), turn.frames.copy() if turn else []))
            case ClassifyOverlap():
                self._begin(self._classify_overlap(event))
            case ClassifyFaint(frames):
                self._tasks.create_task(self._classify_faint(list(frames)))

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self.stop()
        self._task = self._tasks.create_task(work)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _classify_pause(self, number: int, recent: list[UserFrame], frames: list[UserFrame]) -> None:
        """The words and the sound are classified side by side. The sound is quicker, so it has a verdict of its own."""
        send, speech_ms = self._call.instruct, [frame.speech_ms for frame in recent]
        if self._has_tools() and not self._call.options.realtime:
            # Time stops for its replies, so a tool could not wait to see whether the user goes on.
            return send(EndingVerdict(number, LONGEST_SILENCE_MS))
        async with asyncio.TaskGroup() as both:
            reading = both.create_task(self._read_ending(frames))
            finished = await self._sounds_finished([frame.pcm for frame in recent])
            if finished is not None and not reading.done() and not self._expects_dictation:
                silence_ms = silence_needed_ms(evidence(finished, Ending.PLAIN, self._agent_said, speech_ms))
                send(EndingVerdict(number, max(WORDS_WAIT_MS, silence_ms), final=False))
        send(
            EndingVerdict(number, silence_needed_ms(evidence(finished, reading.result(), self._agent_said, speech_ms)))
        )

    async def _sounds_finished(self, recent: list[Pcm]) -> float | None:
        try:
            return await self._finished(np.concatenate(recent)) if self._finished and recent else None
        except DuplexError as error:
            log.warning("Session %s: the turn model failed. %s", self._call.id, error.message)
            return None

    async def _read_ending(self, frames: list[UserFrame]) -> Ending:
        if not self._listener:
            return Ending.PLAIN
        words = ending(await self._words(frames) or "", self._listener.language, self._agent_said)
        self._expects_dictation |= words is Ending.DICTATED
        return words

    async def _classify_overlap(self, asked: ClassifyOverlap) -> None:
        heard = await self._words(list(asked.frames))
        if heard and asked.whole and is_stray_word(heard) and not (asked.over_greeting or asked.after_question):
            heard = await self._agreement_in(list(asked.frames)) or heard
        wants_floor, waits = wants_the_floor(text := heard or "", asked.whole), False
        if asked.over_greeting and wants_floor and picks_up(text, asked.whole):
            wants_floor, waits = False, asked.whole and not only_hails(text)
        elif asked.after_question and asked.whole:
            waits = bool(yes_or_no(text))
        self._call.instruct(OverlapVerdict(asked.number, heard, wants_floor, waits))

    async def _agreement_in(self, frames: list[UserFrame]) -> str:
        """Through a codec, Whisper hears a lone "yeah" as "dad", unless it is told what people say over an agent."""
        assert self._listener
        with contextlib.suppress(DuplexError):
            if not wants_the_floor(text := await self._listener.listen_again(frames, SAID_OVER_THE_AGENT)):
                return text
        return ""

    async def _classify_faint(self, frames: list[UserFrame]) -> None:
        self._call.instruct(FaintVerdict(addresses_someone(await self._words(frames) or "")))

    async def _words(self, frames: list[UserFrame]) -> str | None:
        """None if the transcriber fails. The turn's own transcript will report that."""
        assert self._listener
        try:
            return await self._listener.words(frames)
        except DuplexError:
            return None
