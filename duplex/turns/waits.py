"""What a conversation does unprompted: speak at a pause, run on for an awaited reply, and notice an idle user."""

import dataclasses
import math

from duplex.commands import Say
from duplex.options import MAX_TEXT_CHARS
from duplex.turns.machine import TurnMachine
from duplex.turns.table import State

MAX_AWAITED_MS = 60_000  # for a `duplex` model to begin and end a reply of its own


class Deferred:
    """Speech that waits for a pause."""

    def __init__(self) -> None:
        self.wants_reply = False  # a reply is wanted, after any text
        self._says: list[Say] = []
        self._under_way = False  # a streamed `say` has had its pause, so the rest of it need not wait
        self._discarding = False  # the rest of a streamed `say` that was dropped
        self.results = ""  # the chat model's words about what its tools found
        self.apology = False

    def __bool__(self) -> bool:
        return bool(self._says or self.results or self.apology or self.wants_reply)

    def must_wait(self, say: Say) -> bool:
        if say.when == "pause" and self._under_way:
            self._under_way = not say.final
            return False
        return say.when == "pause"

    def add(self, say: Say) -> bool:
        """Returns whether its text fitted."""
        if self._discarding:
            self._discarding = not say.final
            return True
        fits = sum(len(each.text) for each in self._says) + len(say.text) <= MAX_TEXT_CHARS
        earlier = self._says.pop().text if self._says and not self._says[-1].final else ""
        if text := earlier + (say.text if fits else ""):
            self._says.append(dataclasses.replace(say, text=text))
        return fits

    def drop_unfinished(self) -> None:
        """An interruption stops the reading of a streamed `say`, and half of a sentence must not be spoken."""
        if self._says and not self._says[-1].final:
            self._says.pop()
            self._discarding = True

    def add_results(self, text: str) -> None:
        self.results = f"{self.results} {text}".strip()[-MAX_TEXT_CHARS // 2 :]

    def release(self) -> list[Say]:
        says, results, self._says, self.results = self._says, self.results, [], ""
        self._under_way |= bool(says) and not says[-1].final
        return [Say(results), *says] if results else says


class AwaitedReply:
    """An offline client that awaits a reply sends nothing meanwhile, so silence must stand in for its input."""

    def __init__(self, machine: TurnMachine) -> None:
        self.replies_over = 0  # failed ones included
        self._machine = machine
        self._until_ms = 0  # 0 while none is awaited

    def begin(self) -> None:
        if not self._machine.options.realtime:
            self._until_ms = self._machine.now_ms + MAX_AWAITED_MS

    def reply_is_over(self) -> None:
        self.replies_over, self._until_ms = self.replies_over + 1, 0

    @property
    def _nobodys_turn(self) -> bool:
        return self._machine.takes_turns and self._machine.state is State.IDLE

    @property
    def in_vain(self) -> bool:
        """Without `auto_respond` it never is, since the app may yet `say` something."""
        machine = self._machine
        if self._nobodys_turn:
            return bool(self._until_ms) and machine.auto_responds
        return 0 < self._until_ms <= machine.now_ms and not machine.owes_speech

    @property
    def needs_silence(self) -> bool:
        """With push-to-talk, a reply runs by itself."""
        return bool(self._until_ms) and not self._nobodys_turn and self._machine.options.endpointing != "manual"


class IdleTimer:
    """Runs by the clock in a live call, which may be sending no audio, and by the timeline offline."""

    def __init__(self, machine: TurnMachine) -> None:
        self._machine = machine
        self._since = math.inf

    @property
    def due_at(self) -> float:
        options = self._machine.options
        return self._since + options.idle_ms / 1000 if options.idle_ms and options.realtime else math.inf

    def reset(self) -> None:
        self._since = math.inf

    def expired(self, now: float, tools_running: bool) -> bool:
        """True once for each `idle_ms` of nobody's turn."""
        machine, idle_ms = self._machine, self._machine.options.idle_ms
        if not idle_ms or tools_running or machine.state is not State.IDLE:
            self.reset()
            return False
        now = now if machine.options.realtime else machine.now_ms / 1000
        if expired := now >= self._since + idle_ms / 1000:
            self.reset()
        self._since = min(self._since, now)
        return expired
