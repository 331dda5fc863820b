"""Asks the caller the app's questions, one at a time, and listens for each answer."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from duplex.agent.answers import digits_after, yes_or_no
from duplex.agent.call import AgentsCall
from duplex.commands import Announce, Ask, AwaitAnswer, BeginQuestion, EndQuestion, Withdraw
from duplex.events import DtmfEvent, Finished, NoAnswer, TranscriptEvent
from duplex.streaming.buffers import EventQueue
from duplex.streaming.link import new_request_id

TRIES = 3
EXTRA_KEY_MS = 1200  # after the last key that was wanted, in case there is one too many
MAX_HEARD = 256  # keys and turns that wait to be looked at
SORRY, NEEDS_DIGITS, NEEDS_YES = "Sorry, I didn't get that.", "Sorry, I need {} digits.", "Please say yes or no."

Heard = TranscriptEvent | DtmfEvent | Finished | NoAnswer
Replies = AsyncIterator[TranscriptEvent | DtmfEvent]


class Questions:
    def __init__(
        self, call: AgentsCall, tasks: asyncio.TaskGroup, in_english: Callable[[], bool], on_end: Callable[[], None]
    ) -> None:
        self._call, self._tasks, self._in_english, self._on_end = call, tasks, in_english, on_end
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()
        self._heard: EventQueue[Heard] = EventQueue(MAX_HEARD)
        self._waiting = ""  # the id of the latest `AwaitAnswer`
        self._was_cut = False  # the caller did not hear all of the question, the last time that it was put

    def ask(self, ask: Ask) -> None:
        self._asking[ask.id] = task = self._tasks.create_task(self._ask(ask))
        task.add_done_callback(lambda task: self._ended(ask, task))

    def withdraw(self, request_id: str) -> None:
        if task := self._asking.get(request_id):
            task.cancel()

    def take(self, event: Heard) -> None:
        """In the conversation's own order."""
        if self._turn.locked() and not self._heard.full:
            self._heard.put(event)

    def close(self) -> None:
        """The caller has said all that they will."""
        self._heard.close()

    def _ended(self, ask: Ask, task: asyncio.Task[None]) -> None:
        self._asking.pop(ask.id, None)
        if task.cancelled():
            self._call.tell(Finished(ask.id, None))
        self._on_end()

    async def _ask(self, ask: Ask) -> None:
        read = self._read_digits if ask.digits else self._read_yes_or_no if ask.yes_or_no else self._read_words
        lead_in = NEEDS_DIGITS.format(ask.digits) if ask.digits else NEEDS_YES if ask.yes_or_no else SORRY
        text, answer = ask.text, None
        async with self._turn:
            self._call.instruct(BeginQuestion())
            try:
                for _ in range(TRIES):
                    async with contextlib.aclosing(self._put(text, ask)) as replies:
                        if answer := await read(replies, ask):
                            break
                    text = f"{lead_in} {ask.text}" if self._in_english() else ask.text
            finally:
                self._call.instruct(EndQuestion())
                while self._heard.take():
                    pass
        self._call.tell(Finished(ask.id, answer))

    async def _put(self, text: str, ask: Ask) -> AsyncGenerator[TranscriptEvent | DtmfEvent, None]:
        """Says the question, and gives what the caller says and keys in reply, until they have been quiet too long."""
        question, early = Announce(new_request_id(), text), list[Heard]()
        self._call.instruct(question)
        try:
            while (event := await self._heard.get()) and not (isinstance(event, Finished) and event.id == question.id):
                early = [*early[-MAX_HEARD:], event]
                if ask.digits and isinstance(event, DtmfEvent):  # a caller who knows the question need not wait
                    self._call.instruct(Withdraw(question.id))
        except asyncio.CancelledError:
            self._call.instruct(Withdraw(question.id))
            raise
        if not isinstance(said := event, Finished):
            return
        self._was_cut = said.interrupted
        for event in early:
            if isinstance(event, DtmfEvent) or (
                isinstance(event, TranscriptEvent) and event.turn_id > said.turn_id > 0
            ):
                yield event
        self._wait(round(ask.timeout_s * 1000))
        while (event := await self._heard.get()) and event != NoAnswer(self._waiting):
            if isinstance(event, TranscriptEvent | DtmfEvent):
                self._wait(round(ask.timeout_s * 1000))
                yield event

    def _wait(self, ms: int) -> None:
        self._waiting = new_request_id()
        self._call.instruct(AwaitAnswer(self._waiting, ms))

    async def _read_words(self, replies: Replies, ask: Ask) -> str | None:
        turns = []
        async for reply in replies:
            if isinstance(reply, TranscriptEvent):
                turns.append(reply.text)
                if not ask.pause_s or len(turns) == MAX_HEARD:
                    break
                self._wait(round(ask.pause_s * 1000))
        return " ".join(turns) or None

    async def _read_yes_or_no(self, replies: Replies, ask: Ask) -> str | None:
        """Nobody can agree to what they have not heard."""
        agreed = yes_or_no(await self._read_words(replies, ask) or "")
        return None if agreed is None or (agreed and self._was_cut) else "yes" if agreed else "no"

    async def _read_digits(self, replies: Replies, ask: Ask) -> str | None:
        """`#` ends them, and `*` begins them again. Too many are all read out before the question is put again."""
        digits = ""
        async for reply in replies:
            if isinstance(reply, TranscriptEvent):
                digits = digits_after(digits, reply.text)
                if len(digits) == ask.digits:
                    break
            elif reply.digit == "#":
                break
            else:
                digits = "" if reply.digit == "*" else digits + reply.digit * reply.digit.isdecimal()
            digits = digits[: ask.digits + 1]
            if len(digits) >= ask.digits:
                self._wait(EXTRA_KEY_MS)
        return digits if len(digits) == ask.digits else None
