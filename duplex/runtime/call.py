"""One call on the worker: carries values between its channel, its conversation and its stream."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from duplex.core.stats import Stats
from duplex.events import (
    AgentEvent,
    AudioEvent,
    CallerFrame,
    ClientEvent,
    FrameTrace,
    TimingEvent,
    TurnEvent,
    WarningEvent,
)
from duplex.frames import FRAME_MS, FRAME_S, Pcm
from duplex.models.base import Output, Row, Stream
from duplex.options import SessionOptions
from duplex.runtime.mailbox import Channel
from duplex.scheduler.job import Demand, Job, Phase
from duplex.streaming.buffers import SLOW_READER_S, slow_reader
from duplex.streaming.pacing import Frame
from duplex.system.share import due_wait
from duplex.turns.conversation import Conversation
from duplex.turns.table import State
from duplex.turns.user_audio import MAX_FRAMES
from duplex.turns.values import Progress, Restart, Speak, Status, StopSpeaking

NO_SCRIPT = Progress()
SLOW_REPLY_MS = 3000  # and it is logged

log = logging.getLogger("duplex")


class Call:
    def __init__(
        self,
        channel: Channel,
        stream: Stream,
        job: Job,
        detector_state: Any,
        reset: Callable[[Job], None],
        stats: Stats,
        silence_ms: int,
    ) -> None:
        self.channel, self.stream, self.job, self.detector_state = channel, stream, job, detector_state
        self.undetected: deque[Frame] = deque()
        self.wake_at = math.inf  # when the clock will next have a frame for it
        self.has_work = True  # otherwise, a pass leaves it alone until then or until there is input
        self.conversation = Conversation(
            channel.options,
            model_takes_audio=bool(job.backlog),
            has_transcriber=channel.follower_transcribes,
            has_answerer=channel.follower_answers,
            is_recorded=channel.recording is not None,
            capabilities=channel.capabilities,
            silence_ms=silence_ms,
        )
        self._reset_cache, self._stats = reset, stats
        self._spoken_with: tuple[SessionOptions, str | None] = channel.options, None
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=512)  # each frame's end in ms, and when it came
        self._replies = 0
        self._full_since = math.inf
        self._held_until = -math.inf  # its caller has had its share of the worker for now
        self._playout_due = -math.inf  # when the listener needs the reply's next frame

    def collect(self) -> None:
        for item in self.channel.inbox.collect():
            self.conversation.receive(item)
            if isinstance(item, Frame):
                self.undetected.append(item)
                self._arrivals.append(((item.index or 0) * FRAME_MS + FRAME_MS, item.arrived))

    def advance(self, now: float) -> Demand:
        """Work through the input until a frame needs a step, or there is no more."""
        channel, conversation = self.channel, self.conversation
        if not channel.ready:
            if not self.job.caught_up or (self.job.always_speaking and not self.job.can_step):
                return Demand(Phase.CONNECTING)
            conversation.start(now)
            channel.ready = True
            channel.outbox.changed.notify()

        paused = True
        if not channel.suspended:
            self._close_if_reader_stalled(now)
            if now >= self._held_until:
                with channel.share or contextlib.nullcontext():
                    paused = self._take_input(now).reader_behind
            channel.inbox.keep_only(len(conversation.input))
        if conversation.over:
            channel.close() if channel.agent_events is None else channel.agent_events.close()
        self.wake_at = math.inf if paused else conversation.wake_at
        if self._held_until >= now:
            self.wake_at = self._held_until
        self.has_work = paused or conversation.has_work
        return conversation.demand()

    def _take_input(self, now: float) -> Status:
        conversation = self.conversation
        while conversation.advance(now, status := self._status()):
            self._dispatch()
            if conversation.pcm is not None and not conversation.input:
                return status  # only its step is left to do
            if (wait := due_wait()) is not None:
                self._held_until = now + wait
                return status
        self._dispatch()
        return status

    def _close_if_reader_stalled(self, now: float) -> None:
        self._full_since = min(self._full_since, now) if self.channel.outbox.full else math.inf
        if now - self._full_since > SLOW_READER_S:
            self.channel.close(slow_reader())

    def _status(self) -> Status:
        stream, outbox, agent_events = self.stream, self.channel.outbox, self.channel.agent_events
        recording_behind = self.channel.recording and self.channel.recording.full and not self.job.realtime
        # `clear` acts on what has been encoded, so a call that must repeat exactly does not run ahead of the encoder.
        encoder_behind = 1 < self.job.chunk <= self.conversation.user.to_encode and not self.job.realtime
        held = bool(recording_behind) or encoder_behind
        scripted = self.conversation.script.utterance
        recovering = self.conversation.machine.state is State.STARTING and self.channel.recovering()
        return Status(
            Progress(stream.to_say, stream.needs_text, stream.synthesising, recovering) if scripted else NO_SCRIPT,
            outbox.droppable_frames,
            reader_behind=outbox.full or (agent_events is not None and agent_events.full) or held,
            model_behind=self.job.to_prefill > self.job.table.context + MAX_FRAMES,
        )

    def _dispatch(self) -> None:
        channel, machine = self.channel, self.conversation.machine
        if machine.options is not self._spoken_with[0] or channel.heard_language != self._spoken_with[1]:
            self._spoken_with = machine.options, channel.heard_language
            self.stream.configure(channel.for_speech(machine.options))
        for outcome in self.conversation.drain():
            if isinstance(outcome, AudioEvent):  # nearly all are
                channel.outbox.put(outcome)
                continue
            timing = self._time(outcome) if isinstance(outcome, TurnEvent) else None
            if isinstance(outcome, ClientEvent):
                channel.outbox.put(outcome)
            if timing:
                channel.outbox.put(timing)
            if channel.agent_events is not None and isinstance(outcome, AgentEvent):
                channel.agent_events.put(outcome)
            match outcome:
                case Speak(text, final):
                    self.stream.say(text, final)
                case StopSpeaking():
                    self.stream.stop()
                case Restart(persona, forget):
                    channel.persona = persona or channel.persona
                    self.stream.restart(channel.persona, forget)
                    self._reset_cache(self.job)
                case CallerFrame() if channel.recording:
                    channel.recording.put(outcome)
                case WarningEvent(code="no_response"):
                    channel.stopwatch.discard()
                    log.warning("Session %s: %s", channel.id, outcome.message)
        if machine.replies != self._replies:  # a reply is wanted
            self._replies = machine.replies
            if not channel.stopwatch.running:
                channel.stopwatch.start()
            elif machine.requested:
                channel.stopwatch.lap("app")

    def _time(self, event: TurnEvent) -> TimingEvent | None:
        stopwatch, machine = self.channel.stopwatch, self.conversation.machine
        if event.kind == "user_ended" and event.reason != "cleared":
            now = stopwatch.clock()
            spoke = next((at for end_ms, at in reversed(self._arrivals) if end_ms <= event._input_ms), now)
            waited = now - spoke if event.reason not in ("commit", "text", "respond") and self.job.realtime else 0
            endpointing = min(waited, (machine.now_ms - event.at_ms) / 1000)
            stopwatch.start(endpointing=endpointing, queue=waited - endpointing)
        elif event.kind in ("user_started", "user_idle"):
            stopwatch.discard()
        elif event.kind == "agent_started" and (timing := stopwatch.stop(event.turn_id)):
            self._stats.record_reply(timing)
            if timing.total_ms > SLOW_REPLY_MS:
                log.info("slow reply", extra={"fields": {"session": self.channel.id, **timing.stages}})
            return timing
        return None

    def take_audio(self, frames: int) -> Pcm:
        self.has_work = True
        return self.conversation.user.take(frames)

    def row(self) -> Row[Any]:
        return Row(self.stream, self.job.table, self.conversation.pcm, self.conversation.machine.directive)

    def is_late(self, due: float, now: float) -> bool:
        """Whether the frame just stepped missed its deadline. A reply that began late is played that much later."""
        if self.conversation.machine.state is State.STARTING and not self.job.always_speaking:
            self._playout_due = now + FRAME_S
            return False
        due, self._playout_due = max(due, self._playout_due), self._playout_due + FRAME_S
        return self.job.realtime and now > due

    def stepped(self, output: Output, due: float, started: float, now: float) -> Demand:
        arrived = due - FRAME_S
        trace = FrameTrace(output.piece, round((started - arrived) * 1000, 2), round((now - started) * 1000, 2))
        self.conversation.stepped(output, self._status(), trace)
        self.channel.agent_has_spoken = self.conversation.playback.has_spoken
        self._dispatch()
        # A live `duplex` call with nothing queued needs only its next frame, or the clock.
        self.has_work = self.conversation.has_work or not (self.job.realtime and self.job.always_speaking)
        self.wake_at = self.conversation.wake_at
        return self.conversation.demand()
