"""A call's queue of frames and commands, and the three policies for when the next one is taken."""

import math
from collections import deque
from dataclasses import dataclass

from duplex.commands import AnswerText, Clear, Command, Commit, End, EndPrivate, Interrupt, Verdict
from duplex.frames import SILENT_FRAME
from duplex.streaming.pacing import Frame, Pacer
from duplex.turns.machine import TurnMachine
from duplex.turns.script import Script
from duplex.turns.table import State

Item = Frame | Command
IN_THE_AUDIO = (Frame, Commit, Clear, End, EndPrivate)  # these have a place on the timeline. The rest mean "now"
HELD_UP_S = 2.0


@dataclass(frozen=True)
class Uncommitted:
    """A frame that belongs to the next commit, and that the turn machine must not react to."""

    frame: Frame


class RealTime:
    """The caller is there now. Silence stands in for input that is late, and lag is shed."""

    time_stopped = waits_for_text = False

    def __init__(self, queue: deque[Item], machine: TurnMachine, pacer: Pacer) -> None:
        self._queue, self._machine, self._pacer = queue, machine, pacer

    def put(self, item: Item) -> None:
        place = len(self._queue)
        while place and not isinstance(item, IN_THE_AUDIO) and isinstance(self._queue[place - 1], Frame):
            place -= 1
        self._queue.insert(place, item)
        if place and isinstance(item, Interrupt):  # at once, and again in its place, for what is queued before it
            self._queue.appendleft(item)

    def admits(self, item: Item, step_pending: bool) -> bool:
        return not (step_pending and isinstance(item, IN_THE_AUDIO))

    def prepare(self, frame: Frame, now: float) -> Frame | Uncommitted:
        frames = [frame, *(item for item in self._queue if isinstance(item, Frame))]
        self._pacer.shed(frames, now, self._machine.options.max_lag_ms if self._machine.stepping else None)
        return frame

    def wants_silence(self, ending: bool) -> bool:
        return not self._queue and (self._machine.stepping or self._machine.state is State.USER)

    @property
    def patience_s(self) -> float:
        """Input that stops in the middle of speech has been held up, since a caller who has finished sends silence."""
        is_held_up = self._machine.is_mid_word and not (self._machine.stepping or self._pacer.on_clock)
        return HELD_UP_S if is_held_up else 0

    def silence_is_due(self, now: float) -> bool:
        return now >= self._pacer.next_tick + self.patience_s and self._pacer.tick(now)

    def drive_reply(self, now: float, committed: bool, ending: bool) -> None:
        self._pacer.start_clock(now, even_if_input_flows=committed or ending)


class Offline:
    """Input alone drives the call, strictly in order, so a run does not depend on the machine's speed."""

    patience_s = 0

    def __init__(self, queue: deque[Item], machine: TurnMachine, script: Script) -> None:
        self._queue, self._machine, self._script = queue, machine, script
        self._driven: int | None = None  # the reply that runs on made-up silence, while the input waits

    @property
    def time_stopped(self) -> bool:
        """Verdicts and answers take no time: the call stands still until they, and an answer's sound, are there."""
        script, verdicts = self._script, self._machine.verdicts
        return script.awaits_answer or script.progress.synthesising or verdicts.open or verdicts.faint_is_open

    @property
    def waits_for_text(self) -> bool:
        return self._script.needs_text

    @property
    def _driving(self) -> bool:
        return self._driven == self._machine.replies and self._machine.agent_has_floor and not self.waits_for_text

    def put(self, item: Item) -> None:
        self._queue.append(item)

    def admits(self, item: Item, step_pending: bool) -> bool:
        return not step_pending and not (self._driving and isinstance(item, IN_THE_AUDIO))

    def prepare(self, frame: Frame, now: float) -> Frame | Uncommitted:
        return frame

    def wants_silence(self, ending: bool) -> bool:
        return self._driving or (ending and self._machine.owes_speech)

    def silence_is_due(self, now: float) -> bool:
        return True

    def drive_reply(self, now: float, committed: bool, ending: bool) -> None:
        if committed and self._machine.takes_turns:
            self._driven = self._machine.replies


class PushToTalk:
    """Audio is only collected for the next commit, so replies always run on made-up silence, at `timing`'s pace."""

    def __init__(self, timing: RealTime | Offline, machine: TurnMachine) -> None:
        self._timing, self._machine = timing, machine

    def admits(self, item: Item, step_pending: bool) -> bool:
        return isinstance(item, Frame) or self._timing.admits(item, step_pending)

    def prepare(self, frame: Frame, now: float) -> Frame | Uncommitted:
        return Uncommitted(frame)

    def wants_silence(self, ending: bool) -> bool:
        return self._machine.agent_has_floor and not self._timing.waits_for_text

    def drive_reply(self, now: float, committed: bool, ending: bool) -> None:
        self._timing.drive_reply(now, True, ending)


class Input:
    def __init__(self, machine: TurnMachine, script: Script, pacer: Pacer) -> None:
        self.ending = False  # `End` has been taken
        self._queue: deque[Item] = deque()
        self._answers: deque[AnswerText] = deque()  # they skip the queue: an offline call is blocked until one arrives
        self._verdicts: deque[Verdict] = deque()  # likewise
        self._machine, self._pacer = machine, pacer
        live = machine.options.realtime
        self._timing = RealTime(self._queue, machine, pacer) if live else Offline(self._queue, machine, script)
        self.choose_policy()

    def __len__(self) -> int:
        return len(self._queue) + len(self._answers) + len(self._verdicts)

    def choose_policy(self) -> None:
        manual = self._machine.options.endpointing == "manual"
        self._policy = PushToTalk(self._timing, self._machine) if manual else self._timing

    def put(self, item: Item) -> None:
        if isinstance(item, AnswerText):
            self._answers.append(item)
        elif isinstance(item, Verdict):
            self._verdicts.append(item)
        else:
            self._timing.put(item)

    @property
    def has_item_before_step(self) -> bool:
        """Whether `take` has something for a call that has a step pending."""
        return bool(self._answers) or (bool(self._queue) and self._policy.admits(self._queue[0], step_pending=True))

    def take(self, now: float, step_pending: bool, paused: bool, audio_full: bool) -> Item | Uncommitted | None:
        """The next thing to act on, which may be a frame of made-up silence. An interruption ignores a pause."""
        head = self._queue[0] if self._queue else None
        if self._answers and not paused:
            return self._answers.popleft()
        if self._verdicts and not (paused or step_pending):  # after the step, however quick the detector was
            return self._verdicts.popleft()
        if self._timing.time_stopped or (paused and not isinstance(head, Interrupt)):
            return None
        if head and self._policy.admits(head, step_pending):
            if not isinstance(head, Frame):
                return self._queue.popleft()
            if not audio_full:
                self._queue.popleft()
                return self._policy.prepare(head, now)
        if (
            not (paused or step_pending)
            and self._policy.wants_silence(self.ending)
            and self._timing.silence_is_due(now)
        ):
            return Frame(SILENT_FRAME, now)
        return None

    def drive_reply(self, now: float, committed: bool) -> None:
        """The agent has been asked to speak, and must not wait for input that may never come."""
        self._policy.drive_reply(now, committed, self.ending)

    @property
    def silence_due_at(self) -> float:
        wanted = self._policy.wants_silence(self.ending) and not self._timing.time_stopped
        return self._pacer.next_tick + self._timing.patience_s if wanted else math.inf
