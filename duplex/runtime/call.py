"""One call on the worker: carries values between its mailbox, its conversation and the core."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from duplex.commands import Command, Lap
from duplex.core.messages import Report, Request, StepResult
from duplex.errors import DuplexError
from duplex.events import AgentEvent, AudioEvent, CallerFrame, ClientEvent, FrameTrace, Privacy, WarningEvent
from duplex.frames import FRAME_S
from duplex.models.base import ModelInfo
from duplex.options import SessionOptions
from duplex.runtime.mailbox import InputFrame, Mailbox
from duplex.runtime.recorder import Recording
from duplex.runtime.stats import CallStats
from duplex.runtime.stopwatch import Stopwatch
from duplex.scheduler.job import Demand, Phase
from duplex.streaming.buffers import SLOW_READER_S, slow_reader
from duplex.streaming.pacing import Frame
from duplex.system.share import Share, due_wait
from duplex.turns.conversation import Conversation
from duplex.turns.values import ModelOp, Setup, Speak, Status, Step

MAX_UNCONFIRMED_CHARS = 1000  # of text for the model. Then the call waits to learn what reading it cost

log = logging.getLogger("duplex")


class Arrival(NamedTuple):
    """A new call, as its handle gives it to the worker."""

    mailbox: Mailbox
    options: SessionOptions
    persona: Any
    setup: Setup
    recording: Recording | None = None
    share: Share | None = None  # on a server, the time that is spent on the call is charged to it
    recovering: Callable[[], bool] = lambda: False


class Call:
    """While the core has one of its steps, the conversation stands still. To act on a command, it recalls the step."""

    def __init__(self, arrival: Arrival, model: ModelInfo, stats: CallStats, detector_state: Any) -> None:
        self.mailbox, self.detector_state = arrival.mailbox, detector_state
        self.conversation = Conversation(arrival.options, arrival.setup, model)
        self.undetected: deque[InputFrame] = deque()
        self.wake_at = math.inf  # when the clock will next have something for it
        self.has_work = False  # otherwise, a pass leaves it alone until then, or until there is input or a report
        self._arrival, self._stats = arrival, stats
        self.realtime, self._takes_turns = arrival.options.realtime, arrival.options.mode == "turn"
        self._stopwatch = Stopwatch(self.mailbox.id, self.realtime, stats)
        self._collected: deque[InputFrame | Command] = deque()
        self._speech_ms: deque[int] = deque()  # of the collected frames that have been through the detector
        self._full_since = math.inf
        self._held_until = -math.inf  # its caller has had its share of the worker for now
        self._playout_due = -math.inf  # when the listener needs the reply's next frame

        self._ops: list[ModelOp] = []  # not sent yet
        self._unconfirmed = self._unconfirmed_chars = 0  # requests with ops that the core has not reported on
        self._demand = Demand(Phase.CONNECTING)  # the last that was sent
        self._step: Step | None = None  # that the core has
        self._recalling = self._backlogged = self._at_rest = False

    def is_live_beside(self, share: Share) -> bool:
        return self.realtime and self._arrival.share is not share

    # Input

    def collect(self) -> None:
        items = self.mailbox.inbox.collect()
        self._collected += items
        self.undetected += [item for item in items if isinstance(item, InputFrame)]

    def detected(self, speech_ms: int) -> None:
        """For each frame that is taken from `undetected`, in order."""
        self._speech_ms.append(speech_ms)

    def _hand_over(self) -> None:
        while self._collected:
            item = self._collected.popleft()
            if isinstance(item, InputFrame):
                self._stopwatch.arrived(item)
                self.conversation.receive(Frame(*item, self._speech_ms.popleft()))
            elif isinstance(item, Lap):
                self._stopwatch.lap(item)
            else:
                self.conversation.receive(item)

    def advance(self, now: float) -> Request | None:
        """Work through the input until a frame needs a step, or there is no more. Returns any news for the core."""
        mailbox, conversation = self.mailbox, self.conversation
        if self._at_rest and self._take_quiet_frame(now):
            return None
        self.has_work, self.wake_at, self._at_rest = bool(self.undetected), math.inf, False
        if self.undetected:  # a burst is detected whole, since what is skipped depends on what follows
            return None
        self._hand_over()
        if not mailbox.ready or self._recalling:
            return None
        if self._step:
            self._recalling = conversation.can_act_before_step and not mailbox.away
            return Request(mailbox.id, (), self._demand, None) if self._recalling else None

        if mailbox.away:
            self.has_work = True
            conversation.stand_still()
        elif now < self._held_until:
            self.wake_at = self._held_until
        else:
            self._close_if_reader_stalled(now)
            with self._arrival.share or contextlib.nullcontext():
                paused = self._take_input(now).reader_behind
            self.has_work = paused or conversation.has_work
            self.wake_at = self._held_until if self._held_until >= now else math.inf if paused else conversation.wake_at
            self._at_rest = (
                self._takes_turns and not self.has_work and self._held_until < now and conversation.is_at_rest
            )
        mailbox.inbox.keep_only(conversation.queued)
        if conversation.over:  # the agent's pipeline closes the outbox, once it has caught up
            mailbox.close() if mailbox.agent_events is None else mailbox.agent_events.close()
        return self._request()

    def _take_quiet_frame(self, now: float) -> bool:
        """The short way, for one frame with no speech in it and nothing else to do. Returns whether it was that."""
        collected, mailbox = self._collected, self.mailbox
        is_quiet = len(collected) == len(self._speech_ms) == 1 and not self._speech_ms[0]
        if not is_quiet or self.has_work or self.wake_at <= now or mailbox.away or mailbox.outbox.full:
            return False
        frame = collected.pop()
        assert isinstance(frame, InputFrame)
        self._stopwatch.arrived(frame)
        self.conversation.hear_quiet(Frame(*frame, self._speech_ms.pop()))
        if self._arrival.recording:
            self._dispatch(now)
        mailbox.inbox.keep_only(0)
        return True

    def _take_input(self, now: float) -> Status:
        conversation, status = self.conversation, self._status()
        while self._unconfirmed_chars < MAX_UNCONFIRMED_CHARS and conversation.advance(now, status):
            self._dispatch(now)
            if not conversation.queued and conversation.step:
                return status
            if (wait := due_wait()) is not None:
                self._held_until = now + wait
                return status
            status = self._status()
        self._dispatch(now)
        return status

    def _close_if_reader_stalled(self, now: float) -> None:
        self._full_since = min(self._full_since, now) if self.mailbox.outbox.full else math.inf
        if now - self._full_since > SLOW_READER_S:
            self.mailbox.close(slow_reader())

    def _status(self) -> Status:
        outbox, agent_events, recording = self.mailbox.outbox, self.mailbox.agent_events, self._arrival.recording
        behind = outbox.full or (agent_events is not None and agent_events.full)
        behind |= recording is not None and not self.realtime and recording.full
        recovering = self.conversation.reply_is_starting and self._arrival.recovering()
        return Status(outbox.droppable_frames, behind, self._backlogged, recovering)

    # The core

    def _request(self) -> Request | None:
        ops, demand, self._step = self._ops, self.conversation.demand, self.conversation.step
        if not (ops or self._step) and demand == self._demand:
            return None
        self._ops, self._demand = [], demand
        self._unconfirmed += bool(ops)
        return Request(self.mailbox.id, ops, demand, self._step)

    def take_report(self, report: Report, now: float) -> None:
        conversation = self.conversation
        self.has_work |= report.recalled or self._backlogged
        self._backlogged = report.backlogged
        conversation.encoded(report.encoded)
        if report.ops_cpu_s is not None:
            self._confirm(report.ops_cpu_s, now)
        if not (self._unconfirmed or self._ops):  # otherwise it is out of date
            conversation.progressed(report.progress)
        if report.ready and not self.mailbox.ready:
            conversation.start(now)
            self.mailbox.ready = self.has_work = True
            self.mailbox.outbox.changed.notify()
        if report.result:
            self._stepped(report.result, now)
        if report.result or report.recalled:
            self._step, self._recalling = None, False

    def _confirm(self, cpu_s: float, now: float) -> None:
        self._unconfirmed -= 1
        if self._unconfirmed_chars and not self._unconfirmed:
            self._unconfirmed_chars, self.has_work = 0, True
        if share := self._arrival.share:
            share.charge(cpu_s)
            if wait := share.delay():
                self._held_until = now + wait

    def _stepped(self, result: StepResult, now: float) -> None:
        assert self._step
        conversation, (output, started, ended) = self.conversation, result
        self._stats.late_frames += self._is_late(self._step.due, now)
        queue_ms = (started - self._step.due + FRAME_S) * 1000
        trace = FrameTrace(output.piece, round(queue_ms, 2), round((ended - started) * 1000, 2))
        conversation.stepped(output, self._status(), trace)
        self._dispatch(now)
        # A live `duplex` call with nothing queued needs only its next frame, or the clock.
        self.has_work = conversation.has_work or bool(self._ops) or self._takes_turns or not self.realtime
        self.wake_at = conversation.wake_at

    def _is_late(self, due: float, now: float) -> bool:
        """Whether the frame just stepped missed its deadline. A reply that began late is played that much later."""
        if self.conversation.reply_is_starting and self._takes_turns:
            self._playout_due = now + FRAME_S
            return False
        due, self._playout_due = max(due, self._playout_due), self._playout_due + FRAME_S
        return self.realtime and now > due

    # Output

    def _dispatch(self, now: float) -> None:
        """Each outcome goes to whoever takes its type: the client, the agent's pipeline, the recording or the core."""
        outbox, agent_events, recording = self.mailbox.outbox, self.mailbox.agent_events, self._arrival.recording
        for outcome in self.conversation.drain():
            if isinstance(outcome, AudioEvent):  # nearly all are
                outbox.put(outcome)
                continue
            if isinstance(outcome, ClientEvent):
                outbox.put(outcome)
            if timing := self._stopwatch.take(outcome, now, self.conversation.now_ms):
                outbox.put(timing)
            if agent_events is not None and isinstance(outcome, AgentEvent):
                agent_events.put(outcome)
            if isinstance(outcome, ModelOp):
                self._ops.append(outcome)
                self._unconfirmed_chars += len(outcome.text) if isinstance(outcome, Speak) else 0
            elif recording and isinstance(outcome, CallerFrame | Privacy):
                recording.put(outcome)
            elif isinstance(outcome, DuplexError):
                self.mailbox.close(outcome)
            elif isinstance(outcome, WarningEvent) and outcome.code == "no_response":
                log.warning("Session %s: %s", self.mailbox.id, outcome.message)
