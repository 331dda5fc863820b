"""How many calls an 80 GB card with 128 GB of host memory holds, in simulation.

The worker, turn machines, scheduler and page tables are the real ones, on a virtual clock. The model is a
script that spends the time below, and the callers follow generated conversations. Every call starts with a full
window, which is the worst case for memory and for time.
"""

import argparse
import math
import random

import numpy as np

from duplex.frames import FRAME_MS, FRAME_S, SILENT_FRAME
from duplex.models.personaplex.budget import GB, plan_budget
from duplex.models.personaplex.geometry import Geometry
from duplex.options import EngineOptions
from duplex.scheduler import admission
from duplex.scheduler.costs import Cost, Costs
from tests.support.scripted import HUM, ScriptedModel, ScriptedStream
from tests.support.virtual import Caller, CostlyDetector, Rig

BANDWIDTH = 3.0e12 * 0.7  # an H100's memory, at the share of it that we assume kernels reach
WEIGHT_BYTES = 14.75e9  # read by each step
HOST_LINK = 25e9
COPY_LAUNCH_S = 40e-6  # assumed, for each page
FLOPS = 400e12  # assumed, of the card's 990e12
INPUT_SHARE = 0.65  # of the host's time for a frame; the rest is for sending one
SILENCE_MS = 480
WARM_UP_S = 30  # until the callers are spread over their cycles
LOUD = np.roll(HUM, 17)


def card(cache_bits, host_s):
    options = EngineOptions(cache_bits=cache_bits, host_cache_gb=128)
    budget = plan_budget("7b", Geometry(), options, on_gpu=True, free=80 * GB, host_free=128 * GB)
    weights, row = WEIGHT_BYTES / BANDWIDTH, 1e-4  # a row's codec, sampling and Python
    return budget.capacity, Costs(
        step=Cost(weights + 0.003, row),  # 3 ms for the codec and the small kernels
        encode=Cost(0.002, 2e-5),
        prefill=Cost(weights + 0.001, WEIGHT_BYTES / FLOPS),  # two bytes a weight, two operations a weight
        move=Cost(1e-4, budget.page_bytes / HOST_LINK),
        rows_per_page=budget.page_bytes / BANDWIDTH / row,
        asynchronous=True,
        host=host_s,
    )


class OldCalls(ScriptedModel):
    def __init__(self, rng, **settings):
        super().__init__(**settings)
        self.rng = rng

    def open(self, persona, options, slot):
        stream = ScriptedStream(self, persona, options)
        stream.heard = self.capacity.context
        stream.restart(persona, 0)
        return stream

    def next_reply(self, stream):
        return "word " * self.rng.randint(5, 22)  # with the quiet that ends a turn, 2 to 6 s

    def start_moves(self, moves):
        super().start_moves(moves)
        self.spend(len(moves) * COPY_LAUNCH_S)  # the host queues them before the step, while the first are under way
        self._copying -= len(moves) * COPY_LAUNCH_S

    def prefill(self, spans):
        pages = sum(len(span.table.pages) for span in spans)  # a span's attention reads its window too
        self.spend(pages * self.true_costs.rows_per_page * self.true_costs.step.per_unit)
        super().prefill(spans)


class Talker(Caller):
    """Speaks for 2 to 6 s, with pauses; waits for the answer; thinks for 1 to 3 s. One answer in ten is cut off."""

    def start(self, rng):
        self.rng, self.delays, self.frames, self.late = rng, [], 0, 0
        self._script, self._answering, self._asked_at = self._conversation(), False, None
        self._tick(self.rig.now + rng.uniform(0, 10))

    def _conversation(self):
        while True:
            for phrase in range(self.rng.randint(1, 3)):
                yield from [SILENT_FRAME] * (3 if phrase else 0)
                yield from [LOUD] * self.rng.randint(18, 30)
            waited, patience = 0, self.rng.randint(15, 40) if self.rng.random() < 0.1 else 10**6
            self._answering = True
            while self._answering and waited < patience:
                waited += 1
                yield SILENT_FRAME
            if not self._answering:
                yield from [SILENT_FRAME] * self.rng.randint(12, 38)

    def _tick(self, when):
        self.rig.at(when, lambda: (self.deliver(next(self._script)), self._tick(when + FRAME_S)))

    def put(self, event):
        if not hasattr(self, "rng"):
            return
        if event.type == "audio":
            self.rig.model.spend(self.rig.model.true_costs.host * (1 - INPUT_SHARE))
        if event.type == "turn" and event.kind == "agent_ended":
            self._answering = False
        elif event.type == "turn" and event.kind == "user_ended" and self.options.mode == "turn":
            self._asked_at = self.rig.now
        elif event.type == "audio" and self._asked_at is not None:
            # With no wait at all, a reply's first sound leaves one frame after the user's turn ends.
            self.delays.append(max(0, self.rig.now - self._asked_at - FRAME_S))
            self._asked_at = None


def simulate(mode, calls, arguments):
    """Admission's limit on time is lifted, to show what lies beyond it. None if the calls do not fit in memory."""
    rng, seconds = random.Random(arguments.seed), arguments.seconds
    capacity, costs = card(arguments.cache_bits, arguments.host_us / 1e6)
    model = OldCalls(rng, capacity=capacity, costs=costs)
    rig, talkers = Rig(model, CostlyDetector(model, costs.host * INPUT_SHARE)), []
    for _ in range(calls):
        talkers.append(talker := rig.connect(Talker, mode=mode, silence_ms=SILENCE_MS))
        while not (talker.mailbox.ready or talker.closed):
            rig.run(0.05)
        if talker.closed:
            return None
    for talker in talkers:
        talker.start(rng)
    stats, steps = rig.worker.stats, rig.worker.core.stats
    rig.run(WARM_UP_S)
    steps.frames = stats.late_frames = 0
    for talker in talkers:
        talker.delays.clear()
    rig.run(seconds)
    assert not any(talker.closed for talker in talkers)
    delays = [delay * 1000 for talker in talkers for delay in talker.delays]
    return stats.late_frames / steps.frames, np.percentile(delays or [0], [95, 99]), len(delays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of simulated conversation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache-bits", type=int, choices=[16, 8, 4], default=4)
    parser.add_argument("--host-us", type=float, default=400, help="for each frame, as benchmarks.host measures it")
    parser.add_argument("--duplex", type=int, nargs="*", default=[128], metavar="CALLS")
    parser.add_argument("--turn", type=int, nargs="*", metavar="CALLS", help="default: what admission takes, and 256")
    arguments = parser.parse_args()
    for mode in ("duplex", "turn"):
        most = admission.most_calls(*card(arguments.cache_bits, arguments.host_us / 1e6), mode == "duplex")
        print(f"{mode:6} admission takes {most}")
    if arguments.turn is None:
        arguments.turn = [most, 256]
    admission.STEP_LIMIT_S = math.inf
    for mode, calls in [*(("duplex", n) for n in arguments.duplex), *(("turn", n) for n in arguments.turn)]:
        result = simulate(mode, calls, arguments)
        if result is None:
            print(f"{mode:6} {calls:3} calls: no room")
            continue
        late, (p95, p99), replies = result
        added = f", added to {replies} replies: p95 {p95:.0f} ms, p99 {p99:.0f} ms" if replies else ""
        print(f"{mode:6} {calls:3} calls: {late:.3%} of frames over {FRAME_MS} ms{added}", flush=True)


if __name__ == "__main__":
    main()
