"""A core and its front ends as separate processes, each with a virtual clock of its own."""

import heapq
import itertools
import math
from collections import defaultdict

from duplex.core.core import Core
from duplex.core.messages import Close, Open
from duplex.core.service import GATHER_S
from duplex.options import SessionOptions
from duplex.runtime.worker import Worker
from duplex.scheduler.host import CpuPerFrame
from tests.support.virtual import CostlyDetector, Rig

BOUNDARY_S = 0.001  # each way. benchmarks.core measures about that there and back, and twice that at p99


class CoreProcess:
    """Its model spends the core's time for a row that falls within a step. The rest is spent here."""

    def __init__(self, model, row_s):
        self.now = self.cpu = self.next_at = 0.0
        self.inbox, self.front_end_of, self._row_s = [], {}, row_s
        model.spend, model.work, model.clock = self._spend, self._work, lambda: self.now
        self.core = Core(model, lambda: self.now, lambda: self.cpu, self._send)
        self._own_time = CpuPerFrame(lambda: self.cpu - self.core.model_cpu_seconds, model.costs.core)

    def _spend(self, seconds):
        self.now += seconds

    def _work(self, seconds):
        self.now, self.cpu = self.now + seconds, self.cpu + seconds

    def _send(self, reports):
        batches = defaultdict(list)
        for report in reports:
            batches[self.front_end_of.get(report.call_id)].append(report)
        batches.pop(None, None)
        for front_end, batch in batches.items():
            self._work(self._row_s * sum(bool(getattr(report, "result", None)) for report in batch))
            front_end.at(self.now + BOUNDARY_S, lambda own=front_end, batch=batch: own.worker.take_reports(batch))

    def take_turn(self):
        self.now = max(self.now, self.next_at)
        arrived = [message for at, messages in self.inbox if at <= self.now for message in messages]
        self.inbox = [each for each in self.inbox if each[0] > self.now]
        self.core.receive(arrived)
        more = self.core.run_pass()
        self.core.model.costs.core = self._own_time.update(self.now, self.core.stats.frames)
        arrives = min((at for at, _ in self.inbox), default=self.now + 0.5)
        stepping = self.core.wake_at < math.inf
        self.next_at = self.now + 1e-5 if more else min(self.core.wake_at, self.now + GATHER_S) if stepping else arrives


class FrontEnd(Rig):
    """It is also its worker's `Cores`."""

    wake_at = can_wait_until = math.inf
    model_cpu_seconds = seated = 0

    def __init__(self, process, input_s):
        self.now = self.arrival = self.cpu = self._pass_at = self._gathered_at = 0.0
        self.model, self._process, self._agenda, self._order = process.core.model, process, [], itertools.count()
        self._connecting, self.room = [], process.core.room
        detector = CostlyDetector(self.work, input_s)
        self.worker = Worker(self.model.info, lambda send: self, detector, lambda: self.now, lambda: self.cpu)

    def receive(self, messages):
        process = self._process
        for message in messages:
            if isinstance(message, Open | Close):
                process.front_end_of[message.call_id] = self if isinstance(message, Open) else None
        if messages:
            process.inbox.append((self.now + BOUNDARY_S, messages))
            if process.core.wake_at == math.inf:  # it wakes for them, but not before it has finished what it is doing
                process.next_at = min(process.next_at, max(process.now, self.now + BOUNDARY_S))

    def run_pass(self):
        return False

    def share_interpreter(self, frame_s):
        pass

    @property
    def next_at(self):
        return max(self.now, min(self._agenda[0][0] if self._agenda else math.inf, self._pass_at))

    def take_turn(self):
        self.now = self.next_at
        while self._agenda and self._agenda[0][0] <= self.now:
            self.arrival, _, action = heapq.heappop(self._agenda)
            action()
            self._pass_at = min(self._pass_at, self._gathered_at)
        if self._pass_at <= self.now:
            self.hand_in_callers()
            started, more = self.now, self.worker.run_pass()
            self._gathered_at = max(self.worker.gather_until(started), self.now + 1e-5)
            self._pass_at = max(self._gathered_at, 0 if more else self.worker.wake_at())


class Processes:
    """What the simulator needs of a `Rig`."""

    def __init__(self, model, front_ends, row_s, input_s):
        self.now, self._process = 0.0, CoreProcess(model, row_s)
        self.core, self._front_ends = self._process.core, [FrontEnd(self._process, input_s) for _ in range(front_ends)]

    @property
    def late_frames(self):
        return sum(each.late_frames for each in self._front_ends)

    def ring(self, caller_type, **options):
        emptiest = min(self._front_ends, key=lambda each: len(each.worker.calls) + len(each._connecting))
        if emptiest.worker.room(SessionOptions(**options)).refusal:
            return None
        emptiest.at(self.now, lambda: None)
        return emptiest.connect(caller_type, **options)

    def run(self, seconds):
        self.now += seconds
        while (first := min(self._process, *self._front_ends, key=lambda each: each.next_at)).next_at < self.now:
            first.take_turn()
