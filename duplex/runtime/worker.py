"""The worker moves every call forward. A pass detects speech, advances each conversation, and runs the core."""

from collections import deque
from collections.abc import Callable

from duplex.core.messages import Close, Failed, FromCore, Open, ToCore
from duplex.errors import DuplexError, call_failed
from duplex.frames import FRAME_S
from duplex.models.base import ModelInfo
from duplex.options import SessionOptions
from duplex.runtime.call import Arrival, Call
from duplex.runtime.cores import Cores, Send
from duplex.runtime.host import HostLoad
from duplex.runtime.stats import CallStats, Snapshot
from duplex.runtime.vad import OneAtATime, SpeechDetector
from duplex.scheduler.admission import Room, Wanted, tightest
from duplex.scheduler.measure import Clock
from duplex.system.failures import log_failure
from duplex.system.signal import gathered_wakeups
from duplex.turns.table import State

DETECT_ROUNDS = 16  # frames of one call that a pass detects speech in, so that a burst cannot hold up the others
NEARLY_FULL = 0.99
# A pass visits every call, so with many calls and a quick model, frames gather for a moment and share one.
GATHER_SHARE, MAX_GATHER_S = 0.15, 0.008  # the share is of the host's time for a frame of every call


class Worker:
    """Has no thread of its own: a `Runner` runs its passes, and tests and the simulator give it a virtual clock."""

    def __init__(
        self,
        info: ModelInfo,
        cores: Callable[[Send], Cores],
        detector: SpeechDetector,
        clock: Clock,
        busy: Clock,
        chats: bool = False,
    ) -> None:
        """`cores` is given the function that takes their reports."""
        self.core = cores(self.take_reports)
        self.host = HostLoad(lambda: busy() - self.core.model_cpu_seconds, chats)
        self.calls: dict[str, Call] = {}
        self.arrivals: deque[Arrival] = deque()  # any thread may append
        self.stats = CallStats()
        self._info, self._clock = info, clock
        self._detector = OneAtATime(detector) if info.batch_invariant else detector
        self._unblocked: list[Call] = []  # by the core's latest reports

    def run_pass(self) -> bool:
        """Returns whether to run another at once. If not, wait for input or for `wake_at`."""
        messages = self._admit_and_retire()
        now = self._clock()
        self.core.share_interpreter(self.host.update(now, self.stats.input_frames))
        awake = [
            call for call in self.calls.values() if call.has_work or call.mailbox.inbox.items or call.wake_at <= now
        ]
        self._detect(awake)
        self._unblocked = []
        self.core.receive(messages + self._advance(awake))
        if unblocked := self._unblocked:  # so that a call whose step was recalled does not miss this batch
            self._unblocked = []
            self.core.receive(self._advance(unblocked))
        core_has_more = self.core.run_pass()
        return core_has_more or bool(self._unblocked) or any(c.undetected or c.mailbox.outbox.closed for c in awake)

    def gather_until(self, started: float) -> float:
        """When the pass after the one that `started` may begin, however soon there is input."""
        return min(
            started + min(GATHER_SHARE * self.host.seconds * len(self.calls), MAX_GATHER_S), self.core.can_wait_until
        )

    def wake_at(self) -> float:
        return min(self._clock() + FRAME_S, self.core.wake_at, *(call.wake_at for call in self.calls.values()))

    def room(self, options: SessionOptions) -> Room:
        """Any thread may ask. While a call that has ended still has its seat, say yes, and let the core decide."""
        leaving = len(self.calls) < self.core.seated or any(c.mailbox.outbox.closed for c in list(self.calls.values()))
        room = tightest(
            self.core.room(Wanted(options.mode == "duplex", options.window_s)), self.host.room(self._live_calls)
        )
        may_free_up = leaving and not (room.refusal and room.refusal.code != "server_full")
        return Room(min(room.fullness, NEARLY_FULL)) if may_free_up else room

    def snapshot(self) -> Snapshot:
        """Any thread may ask."""
        states = [call.conversation.state for call in list(self.calls.values())]
        return Snapshot({state.name.lower(): states.count(state) for state in State}, self.stats, self.core.snapshots())

    def close_all(self, error: DuplexError) -> None:
        """From any thread."""
        for arrival in self.arrivals.copy():
            arrival.mailbox.close(error)
        for call in list(self.calls.values()):
            call.mailbox.close(error)

    def _admit_and_retire(self) -> list[ToCore]:
        arrivals = self.arrivals.copy()  # first, since they may count on the place of a call that has just ended
        ended = [call_id for call_id, call in self.calls.items() if call.mailbox.outbox.closed]
        for call_id in ended:
            del self.calls[call_id]
        messages: list[ToCore] = [*map(Close, ended)]
        for arrival in arrivals:
            if arrival.options.realtime and (error := self.host.room(self._live_calls).refusal):
                arrival.mailbox.close(error)  # it was asked before the others that came with it had their places
            else:
                self.calls[arrival.mailbox.id] = Call(arrival, self._info, self.stats, self._detector.open())
                messages.append(Open(arrival.mailbox.id, arrival.persona, arrival.options))
            self.arrivals.popleft()
        return messages

    @property
    def _live_calls(self) -> int:
        return sum(call.realtime for call in list(self.calls.values()))

    def _detect(self, calls: list[Call]) -> None:
        for call in calls:
            call.collect()
        for _ in range(DETECT_ROUNDS):
            if not (calls := [call for call in calls if call.undetected]):
                break
            frames = [call.undetected.popleft().pcm for call in calls]
            self.stats.input_frames += len(frames)
            try:
                speech = self._detector.detect([call.detector_state for call in calls], frames)
            except Exception:
                return self._fail(*calls)
            for call, speech_ms in zip(calls, speech, strict=True):
                call.detected(speech_ms)

    def _advance(self, calls: list[Call]) -> list[ToCore]:
        requests: list[ToCore] = []
        now = self._clock()
        with gathered_wakeups():
            for call in calls:
                try:
                    if not call.mailbox.outbox.closed and (request := call.advance(now)):
                        requests.append(request)
                except Exception:
                    self._fail(call)
        return requests

    def take_reports(self, reports: list[FromCore]) -> bool:
        """Returns whether any call now needs a pass."""
        with gathered_wakeups():
            for report in reports:
                if (call := self.calls.get(report.call_id)) is None:  # it has hung up meanwhile
                    continue
                try:
                    if isinstance(report, Failed):
                        call.mailbox.close(report.error)
                    else:
                        call.take_report(report, self._clock())
                except Exception:
                    self._fail(call)
                if call.has_work or call.mailbox.outbox.closed:
                    self._unblocked.append(call)
        return bool(self._unblocked)

    def _fail(self, *calls: Call) -> None:
        log_failure("A failure ended these sessions: %s", ", ".join(call.mailbox.id for call in calls))
        for call in calls:
            call.mailbox.close(call_failed(call.mailbox.id))
