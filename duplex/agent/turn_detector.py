"""One call's judge: it tells the turn machine when the user has finished, and what speech over the agent means."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Coroutine

import numpy as np

from duplex.agent.user_turn import Listener, UserTurn
from duplex.backends.smart_turn import WINDOW_S
from duplex.backends.turn_model import TurnModel
from duplex.commands import EndingVerdict, OverlapVerdict
from duplex.errors import DuplexError
from duplex.events import AgentEvent, ClassifyOverlap, ClassifyPause, TranscriptEvent, TurnEvent, UserFrame
from duplex.frames import Pcm, frames_in
from duplex.runtime.mailbox import Channel
from duplex.streaming.buffers import EventQueue
from duplex.turns.verdicts import LONGEST_SILENCE_MS
from duplex.turns.words import Ending, asks_for_digits, ending, is_question, wants_the_floor

MAX_EVENTS = 1000

# Pauses inside a turn get rarer by a constant factor with each moment that passes, so the wait for a given risk of
# cutting in grows with the logarithm of the odds that more is coming.
EVEN_ODDS_MS, PER_LOG_ODDS_MS = 720, 300
USUALLY_FINISHED = 0.7  # for a call with no turn model
LOG_ODDS = {Ending.DOUBTFUL: 1.5, Ending.QUESTION: -1.5}
AT_LEAST_MS = {Ending.UNFINISHED: LONGEST_SILENCE_MS, Ending.DIGITS: 1280, Ending.OPENER: 1280}
WORDS_WAIT_MS = 560  # a turn that sounds finished waits this long for words that might say otherwise

log = logging.getLogger("duplex")


def silence_needed_ms(finished: float, words: Ending = Ending.PLAIN) -> int:
    """`finished` is the probability, by the sound."""
    finished = min(max(finished, 0.001), 0.999)
    log_odds = math.log((1 - finished) / finished) + LOG_ODDS.get(words, 0)
    return min(LONGEST_SILENCE_MS, max(AT_LEAST_MS.get(words, 0), round(EVEN_ODDS_MS + PER_LOG_ODDS_MS * log_odds)))


class TurnDetector:
    """Every question gets a verdict unless a newer one replaces it, since an offline call waits for it."""

    def __init__(
        self, channel: Channel, model: TurnModel, tasks: asyncio.TaskGroup, listener: Listener | None = None
    ) -> None:
        self._channel, self._model, self._tasks, self._listener = channel, model, tasks, listener
        self._capabilities = channel.capabilities
        self._frames: deque[Pcm] = deque(maxlen=frames_in(WINDOW_S * 1000))
        self._task: asyncio.Task[None] | None = None
        self._agent_said = ""  # just before the user's turn
        self._expects_digits = False

    def take(self, event: AgentEvent, turn: UserTurn | None = None) -> None:
        """For each of the call's events. `turn` is the user's latest, if the call has a transcriber."""
        match event:
            case TurnEvent(kind="user_started"):
                self._frames.clear()
            case TurnEvent(kind="user_ended"):
                self._agent_said, self._expects_digits = "", False
            case TranscriptEvent(role="agent"):
                self._agent_said, self._expects_digits = event.text, asks_for_digits(event.text[-200:])
            case UserFrame():
                self._frames.append(event.pcm)
            case ClassifyPause(number):
                self._begin(self._classify_pause(number, list(self._frames), turn.frames.copy() if turn else []))
            case ClassifyOverlap():
                self._begin(self._classify_overlap(event))

    def _begin(self, judging: Coroutine[None, None, None]) -> None:
        self.stop()
        self._task = self._tasks.create_task(judging)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _classify_pause(self, number: int, recent: list[Pcm], frames: list[UserFrame]) -> None:
        """The words and the sound are judged side by side. The sound is quicker, so it has a verdict of its own."""
        send = self._channel.inbox.put
        async with asyncio.TaskGroup() as both:
            reading = both.create_task(self._read_ending(frames))
            finished = await self._sounds_finished(recent)
            if finished is not None and not reading.done() and not self._expects_digits:
                send(EndingVerdict(number, max(WORDS_WAIT_MS, silence_needed_ms(finished)), final=False))
        finished = USUALLY_FINISHED if finished is None else finished
        send(EndingVerdict(number, silence_needed_ms(finished, reading.result())))

    async def _sounds_finished(self, recent: list[Pcm]) -> float | None:
        try:
            return (
                await self._model.finished(np.concatenate(recent)) if self._capabilities.intonation and recent else None
            )
        except DuplexError as error:
            log.warning("Session %s: the turn model failed. %s", self._channel.id, error.message)
            return None

    async def _read_ending(self, frames: list[UserFrame]) -> Ending:
        if not self._listener:
            return Ending.PLAIN
        words = ending(await self._words(frames) or "", self._listener.language)
        self._expects_digits |= words is Ending.DIGITS
        return Ending.PLAIN if words is Ending.OPENER and is_question(self._agent_said) else words

    async def _classify_overlap(self, asked: ClassifyOverlap) -> None:
        text = await self._words(list(asked.frames))
        self._channel.inbox.put(OverlapVerdict(asked.number, text, wants_the_floor(text or "", asked.whole)))

    async def _words(self, frames: list[UserFrame]) -> str | None:
        """None if the transcriber fails. The turn's own transcript will report that."""
        assert self._listener
        try:
            return await self._listener.words(frames)
        except DuplexError:
            return None


class LoneJudge:
    """Follows a call that has no agent, for the turn model's sake."""

    def __init__(self, channel: Channel, model: TurnModel) -> None:
        self._channel, self._tasks = channel, asyncio.TaskGroup()
        self._events: EventQueue[AgentEvent] = EventQueue(MAX_EVENTS)
        self._detector = TurnDetector(channel, model, self._tasks)
        channel.agent_events = self._events

    async def run(self) -> None:
        try:
            async with self._tasks:
                while event := await self._events.get():
                    self._detector.take(event)
                self._detector.stop()
            self._channel.close()
        except Exception:
            log.exception("A failure ended session %s", self._channel.id)
            self._channel.fail()
