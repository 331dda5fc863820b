"""The real worker on a virtual clock, so that timing can be tested at any machine's speed."""

import dataclasses
import heapq
import itertools
from functools import partial

from duplex.commands import Configure, End
from duplex.core.core import Core
from duplex.events import Event
from duplex.frames import FRAME_S
from duplex.options import SessionOptions
from duplex.runtime.call import Arrival
from duplex.runtime.mailbox import InputFrame, Mailbox, new_call_id
from duplex.runtime.vad import EnergyDetector
from duplex.runtime.worker import Worker
from duplex.streaming.buffers import Outbox
from duplex.streaming.pcm import Framer
from duplex.turns.values import Setup


class Caller(Outbox):
    """Reads each event the moment it is sent, unless `reading` is off."""

    def __init__(self, rig, options):
        super().__init__(limit=100, live=options.get("realtime", True))
        self.rig, self.reading = rig, True
        self.events, self.times = [], {}  # id(event) -> when it was sent
        self.sent_at = []  # when each input frame arrived
        self.options = SessionOptions(**options).resolved(rig.model.info.modes[0])
        self.id, self.away = new_call_id(), False
        self.mailbox = Mailbox(self.id, self, lambda: None)
        self.setup, self.share = Setup(), None  # a test may change these until the rig next runs
        self._next_frame_at = rig.now

    def put(self, event):
        if not self.reading:
            return super().put(event)
        if isinstance(event, Event):  # the rest are for adapters, and a session does not pass them on
            self.events.append(event)
            self.times[id(event)] = self.rig.now

    def deliver(self, pcm):
        self.mailbox.inbox.put(InputFrame(pcm, self.rig.arrival, len(self.sent_at)))
        self.sent_at.append(self.rig.arrival)

    def send(self, pcm, at=None, burst=False):
        """Each frame arrives when it has been spoken, following the last `send`; or all together, in a `burst`."""
        framer = Framer(self.options.input_rate)
        when = max(self._next_frame_at, self.rig.now) if at is None else at
        for frame in framer.push(pcm) + framer.flush():
            when += 0 if burst else FRAME_S
            self.rig.at(when, lambda frame=frame: self.deliver(frame))
        self._next_frame_at = when
        return self

    def wait(self, seconds):
        """Send nothing for a while."""
        self._next_frame_at = max(self._next_frame_at, self.rig.now) + seconds

    def command(self, command, at=None):
        """By default, right after the audio sent so far."""
        when = max(self._next_frame_at, self.rig.now) if at is None else at
        self.rig.at(when, lambda: self.mailbox.inbox.put(command))
        return self

    def update(self, at=None, **changes):
        options = dataclasses.replace(self.options, **changes)
        persona = self.rig.model.prepare(options.prompt, options.voice) if "prompt" in changes else None
        return self.command(Configure(options, persona), at)

    def end(self):
        return self.command(End())

    @property
    def call(self):
        return self.rig.worker.calls[self.id]

    @property
    def seat(self):
        return self.rig.worker.core.seats[self.id]

    # As an `AgentsCall`

    is_occupied = False

    def tell(self, event):
        self.put(event)

    def instruct(self, command):
        self.mailbox.inbox.put(command)

    def of_type(self, kind):
        return [event for event in self.events if event.type == kind]

    @property
    def audio(self):
        return self.of_type("audio")

    @property
    def kinds(self):
        return [event.kind for event in self.of_type("turn")]

    @property
    def codes(self):
        return [event.code for event in self.events if event.type in ("warning", "error")]

    @property
    def transcripts(self):
        return [event.text for event in self.of_type("transcript")]

    def first(self, kind):
        return next(event for event in self.of_type("turn") if event.kind == kind)

    def time_of(self, event):
        return self.times[id(event)]

    def latencies(self):
        """Seconds from each input frame to the first output that it unlocked."""
        first = {event.input_index: event for event in reversed(self.audio) if event.input_index >= 0}
        return [self.time_of(event) - self.sent_at[index] for index, event in sorted(first.items())]


class Rig:
    gathers = False  # as the worker's thread does, between passes

    def __init__(self, model, detector=None):
        self.now = self.arrival = self.cpu = 0.0
        self.model, model.spend, model.clock = model, self._spend, lambda: self.now
        clocks = lambda: self.now, lambda: self.cpu
        self.worker = Worker(model.info, partial(Core, model, *clocks), detector or EnergyDetector(), *clocks)
        self.after_pass, self._connecting = lambda: None, []
        self._agenda, self._order = [], itertools.count()

    def _spend(self, seconds):
        self.now += seconds

    def work(self, seconds):
        """The host's own time, as opposed to waiting for a device."""
        self.now += seconds
        self.cpu += seconds

    def at(self, when, action):
        heapq.heappush(self._agenda, (when, next(self._order), action))

    def connect(self, caller_type=Caller, **options):
        caller = caller_type(self, options)
        self._connecting.append(caller)
        return caller

    def ring(self, caller_type, **options):
        """Like `connect`, but as a server does it: None if there is no room."""
        full = self.worker.room(SessionOptions(**options)).refusal
        return None if full else self.connect(caller_type, **options)

    @property
    def late_frames(self):
        return self.worker.stats.late_frames

    def hand_in_callers(self):
        connecting, self._connecting = self._connecting, []
        for caller in connecting:
            persona = self.model.prepare(caller.options.prompt, caller.options.voice)
            self.worker.arrivals.append(
                Arrival(caller.mailbox, caller.options, persona, caller.setup, share=caller.share)
            )

    def run(self, seconds):
        until = self.now + seconds
        self.hand_in_callers()
        while self.now < until:
            while self._agenda and self._agenda[0][0] <= self.now:
                self.arrival, _, action = heapq.heappop(self._agenda)  # it may have come while the model was busy
                action()
            started, more = self.now, self.worker.run_pass()
            self.after_pass()
            self.now += 1e-5  # so that a worker that spins cannot stop the clock
            if self.gathers:
                self.now = max(self.now, self.worker.gather_until(started))
            if not more:
                arrives = self._agenda[0][0] if self._agenda else until
                self.now = max(self.now, min(until, arrives, self.worker.wake_at()))

    def finish(self, *callers, within=600):
        """Run until these calls have ended."""
        deadline = self.now + within
        while not all(caller.closed for caller in callers):
            assert self.now < deadline, "a call did not end"
            self.run(1)
        for caller in callers:
            if caller.error:
                raise caller.error


class CostlyDetector(EnergyDetector):
    """Spends the host's time for each frame."""

    def __init__(self, spend, seconds):
        self._spend, self._seconds = spend, seconds

    def detect(self, streams, frames):
        self._spend(len(frames) * self._seconds)
        return super().detect(streams, frames)
