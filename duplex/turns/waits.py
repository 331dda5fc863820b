"""What a conversation does unprompted: speak at a pause, run on for an awaited reply, and notice an idle user."""

import dataclasses
import math

from duplex.commands import MAX_SOUND_BYTES, AwaitAnswer, AwaitPause, Cue, Play, Say
from duplex.options import MAX_TEXT_CHARS
from duplex.streaming.link import MAX_REQUESTS
from duplex.turns.machine import TurnMachine
from duplex.turns.table import State

MAX_AWAITED_MS = 60_000  # for a `duplex` model to begin and end a reply of its own


class Deferred:
    """Speech that waits for a pause."""

    def __init__(self) -> None:
        self.wants_reply = False  # a reply is wanted, after any text
        self._says: list[Say | Cue | AwaitPause] = []
        self._unfinished: Say | None = None  # a streamed `say`, which comes after those
        self._under_way = False  # a streamed `say` has had its pause, so the rest of it need not wait
        self._discarding = False  # the rest of a streamed `say` that was dropped
        self.results = ""  # the chat model's words about what its tools found
        self.apology = False

    def __bool__(self) -> bool:
        return bool(self._says or self._unfinished or self.results or self.apology or self.wants_reply)

    @property
    def has_cue(self) -> bool:
        return any(not isinstance(each, Say) for each in self._says)

    def must_wait(self, say: Say, must_follow: bool) -> bool:
        """Even one that is for "now" `must_follow` some things, such as a cue."""
        if say.when == "pause" and self._under_way:
            self._under_way = not say.final
            return False
        is_rest = self._discarding or (self._unfinished is not None and self._unfinished.when == "now")
        return say.when == "pause" or must_follow or is_rest

    def add(self, say: Say) -> bool:
        """Returns whether its text fitted."""
        if self._discarding:
            self._discarding = not say.final
            return True
        earlier, self._unfinished = self._unfinished.text if self._unfinished else "", None
        fits = (
            sum(len(each.text) for each in self._says if isinstance(each, Say)) + len(earlier + say.text)
            <= MAX_TEXT_CHARS
        )
        if text := earlier + (say.text if fits else ""):
            if say.final:
                self._says.append(dataclasses.replace(say, text=text))
            else:
                self._unfinished = dataclasses.replace(say, text=text)
        return fits

    def add_cue(self, cue: Cue | AwaitPause) -> bool:
        """Returns whether it fitted. A short loop still takes a place, so the queue cannot grow for ever."""
        sounds = [each.sound for each in (*self._says, cue) if isinstance(each, Play)]
        if fits := sum(map(len, sounds)) <= 2 * MAX_SOUND_BYTES and len(sounds) <= MAX_REQUESTS:
            self._says.append(cue)
        return fits

    def withdraw(self, cue_id: str) -> bool:
        """Returns whether it was waiting."""
        before, self._says = self._says, [each for each in self._says if each.id != cue_id]
        return len(self._says) < len(before)

    def drop_unfinished(self) -> None:
        """An interruption stops the reading of a streamed `say`, and half of a sentence must not be spoken."""
        if self._unfinished:
            self._unfinished, self._discarding = None, True

    def add_results(self, text: str) -> None:
        self.results = f"{self.results} {text}".strip()[-MAX_TEXT_CHARS // 2 :]

    def release(self) -> list[Say] | Cue | AwaitPause:
        """What the next turn has: a cue, or else all the text before the next one."""
        if self._says and not isinstance(first := self._says[0], Say):
            del self._says[0]
            return first
        says, self.results = [Say(self.results)] if self.results else [], ""
        while self._says and isinstance(first := self._says[0], Say):
            says.append(first)
            del self._says[0]
        if self._unfinished and not self._says:
            says.append(self._unfinished)
            self._under_way, self._unfinished = self._unfinished.when == "pause", None
        return says


class AwaitedReply:
    """An offline client that awaits a reply sends nothing meanwhile, so silence must stand in for its input."""

    def __init__(self, machine: TurnMachine) -> None:
        self.replies_over = 0  # failed ones included
        self._machine = machine
        self._until_ms = 0  # 0 while none is awaited
        self.app_leads = False  # the agent's last turn was a cue, and the app may well have another

    def begin(self) -> None:
        if not self._machine.options.realtime:
            self._until_ms = self._machine.now_ms + MAX_AWAITED_MS

    def reply_is_over(self) -> None:
        self.replies_over, self._until_ms = self.replies_over + 1, 0

    @property
    def _nobodys_turn(self) -> bool:
        return self._machine.takes_turns and self._machine.state is State.IDLE

    @property
    def is_awaited(self) -> bool:
        return bool(self._until_ms)

    @property
    def in_vain(self) -> bool:
        """Without `auto_respond` it never is, since the app may yet `say` something."""
        machine = self._machine
        if self._nobodys_turn:
            return bool(self._until_ms) and machine.auto_responds and not self.app_leads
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
        self.answer: AwaitAnswer | None = None  # while a question is open, this is what it times

    @property
    def _idle_ms(self) -> int | None:
        if self._machine.asking:
            return self.answer.ms if self.answer else None
        return self._machine.options.idle_ms

    @property
    def due_at(self) -> float:
        return (
            self._since + idle_ms / 1000 if (idle_ms := self._idle_ms) and self._machine.options.realtime else math.inf
        )

    def reset(self) -> None:
        self._since = math.inf

    def expired(self, now: float, tools_running: bool) -> bool:
        """True once for each `idle_ms` of nobody's turn.

        An answer is timed from the latest turn or key. Offline, the silence may all have passed before it is awaited.
        """
        machine, idle_ms = self._machine, self._idle_ms
        if machine.state is not State.IDLE or (not machine.asking and (tools_running or not idle_ms)):
            self.reset()
            return False
        now = now if machine.options.realtime else machine.now_ms / 1000
        expired = now >= self._since + (idle_ms or math.inf) / 1000
        if expired and not machine.asking:
            self.reset()
        self._since = min(self._since, now)
        return expired
