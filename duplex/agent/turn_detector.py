"""One call's turn detector: it says when the user has finished, and what speech over the agent means."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine

import numpy as np

from duplex.agent.call import AgentsCall
from duplex.agent.user_turn import Listener, UserTurn
from duplex.backends.smart_turn import WINDOW_S
from duplex.commands import EndingVerdict, OverlapVerdict
from duplex.errors import DuplexError
from duplex.events import AgentEvent, ClassifyOverlap, ClassifyPause, TranscriptEvent, TurnEvent, UserFrame
from duplex.frames import Pcm, frames_in
from duplex.turns.verdicts import LONGEST_SILENCE_MS
from duplex.turns.words import Ending, asks_for_digits, ending, is_question, wants_the_floor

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
        self,
        call: AgentsCall,
        finished: Callable[[Pcm], Awaitable[float]] | None,
        listener: Listener | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        """`finished` is the turn model's, if there is one."""
        self._call, self._finished, self._listener, self._tasks = call, finished, listener, tasks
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

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self.stop()
        self._task = self._tasks.create_task(work)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _classify_pause(self, number: int, recent: list[Pcm], frames: list[UserFrame]) -> None:
        """The words and the sound are classified side by side. The sound is quicker, so it has a verdict of its own."""
        send = self._call.instruct
        async with asyncio.TaskGroup() as both:
            reading = both.create_task(self._read_ending(frames))
            finished = await self._sounds_finished(recent)
            if finished is not None and not reading.done() and not self._expects_digits:
                send(EndingVerdict(number, max(WORDS_WAIT_MS, silence_needed_ms(finished)), final=False))
        finished = USUALLY_FINISHED if finished is None else finished
        send(EndingVerdict(number, silence_needed_ms(finished, reading.result())))

    async def _sounds_finished(self, recent: list[Pcm]) -> float | None:
        try:
            return await self._finished(np.concatenate(recent)) if self._finished and recent else None
        except DuplexError as error:
            log.warning("Session %s: the turn model failed. %s", self._call.id, error.message)
            return None

    async def _read_ending(self, frames: list[UserFrame]) -> Ending:
        if not self._listener:
            return Ending.PLAIN
        words = ending(await self._words(frames) or "", self._listener.language)
        self._expects_digits |= words is Ending.DIGITS
        return Ending.PLAIN if words is Ending.OPENER and is_question(self._agent_said) else words

    async def _classify_overlap(self, asked: ClassifyOverlap) -> None:
        text = await self._words(list(asked.frames))
        self._call.instruct(OverlapVerdict(asked.number, text, wants_the_floor(text or "", asked.whole)))

    async def _words(self, frames: list[UserFrame]) -> str | None:
        """None if the transcriber fails. The turn's own transcript will report that."""
        assert self._listener
        try:
            return await self._listener.words(frames)
        except DuplexError:
            return None
