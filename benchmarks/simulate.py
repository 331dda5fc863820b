"""How many calls each card takes, and how they fare, in simulation.

The conversations, scheduler, admission and page tables are the real ones, on a virtual clock. The model is a script
that spends the time in `cards.py`. Callers follow generated conversations, and keep ringing for as long as they are
taken.
"""

import argparse
import math
import random
from typing import NamedTuple

import numpy as np

from benchmarks.cards import CARDS, SimulatedCard
from benchmarks.processes import Processes
from duplex.frames import FRAME_S, SILENT_FRAME
from duplex.options import EngineOptions
from tests.support.scripted import HUM, ScriptedStream
from tests.support.virtual import Caller, CostlyDetector, Rig

INPUT_SHARE = 0.65  # of a front end's time for a frame; the rest is for sending one
IN_STEP = 0.65  # of the core's time for a row, that the device waits for. The rest is for messages
SILENCE_MS = 480
RING_S = 0.25
SETTLE_S = 15  # after the last caller is taken, until all are spread over their cycles
TAPE_SHARE = 0.85  # of a `turn` call's frames. The rest are in nobody's turn
LOUD = np.roll(HUM, 17)
TABLE_CARDS, TABLE_CALLS = list(CARDS)[:7], [("duplex", math.inf), ("turn", 2)]  # of the table in docs/gpu.md


class Host(NamedTuple):
    """CPU time, as `benchmarks.host` and `benchmarks.core` measure it."""

    frame_s: float = 750e-6  # a front end's, for a frame that is stepped
    duplex_row_s: float = 150e-6  # the core's
    turn_row_s: float = 235e-6  # which includes the listeners' frames
    front_ends: int = 6  # 0 for one process, as in a script


class Result(NamedTuple):
    calls: float  # on average
    frames: int
    late: int
    delays_ms: list[float]  # that were added to replies
    parked: int  # pages that were copied
    drops: int

    @classmethod
    def pooled(cls, results):
        calls, frames, late, delays, parked, drops = zip(*results, strict=True)
        return cls(np.mean(calls), sum(frames), sum(late), np.concatenate(delays).tolist(), sum(parked), sum(drops))

    def __str__(self):
        text = f"{self.calls:5.1f} calls, {self.late / self.frames:.3%} of {self.frames} frames late"
        if self.delays_ms:
            p95, p99 = np.percentile(self.delays_ms, [95, 99])
            text += f", added to {len(self.delays_ms)} replies: p95 {p95:.0f} ms, p99 {p99:.0f} ms"
            text += f"; {self.parked} pages copied, {self.drops} calls dropped to their tapes"
        return text


class Model(SimulatedCard):
    def open(self, persona, options, slot):
        stream = ScriptedStream(self, persona, options)
        stream.heard = int(options.metadata["age"])
        stream.rewind()
        return stream

    def next_reply(self, stream):
        return "word " * self.rng.randint(5, 22)  # with the quiet that ends a turn, 2 to 6 s


class Talker(Caller):
    """Speaks for 2 to 6 s, with pauses; waits for the answer; thinks for 1 to 3 s. One answer in ten is cut off."""

    _asked_at = None

    def start(self, hangs_up_at):
        simulation, self.rng, self._hangs_up_at = self.simulation, self.simulation.rng, hangs_up_at
        self._script, self._answering, self._asked_at = self._conversation(), False, None
        self._tick(max(self.rig.now, simulation.rig.now) + self.rng.uniform(0, FRAME_S))

    def _conversation(self):
        yield from [SILENT_FRAME] * self.rng.randint(0, 125)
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
        was_ready = self.mailbox.ready  # the microphone opens then, and its first frame takes 80 ms to speak

        def send():
            if was_ready:
                self.deliver(next(self._script))
            self._tick(when + FRAME_S)

        if not self.closed:
            self.rig.at(when, send if when < self._hangs_up_at else self.mailbox.close)

    def put(self, event):
        if event.type == "audio":
            self.rig.work(self.simulation.front_end_s * (1 - INPUT_SHARE))
        if event.type == "turn" and event.kind == "agent_ended":
            self._answering = False
        elif event.type == "turn" and event.kind == "user_ended" and self.options.mode == "turn":
            self._asked_at = self.sent_at[-1]
        elif event.type == "audio" and self._asked_at is not None:
            # With no wait at all, a reply's first sound leaves one frame after the one that ends the user's turn.
            self.simulation.delays_ms.append(1000 * max(0, self.rig.now - self._asked_at - FRAME_S))
            self._asked_at = None


class Simulation:
    """Calls last `minutes` on average. Those that fill the card at the start are as old as such calls would be."""

    def __init__(self, card, mode, minutes=math.inf, seed=0, host=Host(), most=math.inf, **options):  # noqa: B008
        self.rng, self.delays_ms, self.talkers = random.Random(seed), [], []
        self._mode, self.minutes, self.most = mode, minutes, most
        self.front_end_s, row_s = host.frame_s, host.turn_row_s if mode == "turn" else host.duplex_row_s
        self.model = Model(CARDS[card], EngineOptions(**options), self.rng, row_s * (IN_STEP if host.front_ends else 1))
        self.model.learn_costs()
        if host.front_ends:
            self.rig = Processes(self.model, host.front_ends, row_s * (1 - IN_STEP), host.frame_s * INPUT_SHARE)
            self.core = self.rig.core
        else:
            self.rig = Rig(self.model)
            self.rig.gathers, self.model.work, self.core = True, self.rig.work, self.rig.worker.core
            self.rig.worker._detector = CostlyDetector(self.rig.work, host.frame_s * INPUT_SHARE)

    def _seconds(self):
        return self.rng.expovariate(1 / (60 * self.minutes)) if self.minutes < math.inf else math.inf

    def ring(self, age_s=0, talks=True):
        """Returns whether the caller was taken."""
        failures = [each.error for each in self.talkers if each.error and each.error.code != "server_full"]
        assert not failures, failures
        self.talkers = [each for each in self.talkers if not each.closed]
        frames = min(age_s / FRAME_S * (TAPE_SHARE if self._mode == "turn" else 1), self.model.capacity.context)
        prompt = "word " * 100 + f"{self.rng.random()} " * 30  # an agent's own words, and then some about this caller
        options = {"mode": self._mode, "silence_ms": SILENCE_MS, "prompt": prompt, "metadata": {"age": int(frames)}}
        if len(self.talkers) >= self.most or (talker := self.rig.ring(Talker, **options)) is None:
            return False
        talker.simulation = self
        if talks:
            talker.start(self.rig.now + self._seconds())
        self.talkers.append(talker)
        return True

    def fill(self):
        """The first callers wait until all of their pasts have been prefilled, which real calls have no need of."""
        while self.ring(self._seconds(), talks=False):
            while not (self.talkers[-1].mailbox.ready or self.talkers[-1].closed):
                self.rig.run(0.02)
        for talker in self.talkers:
            talker.start(self.rig.now + self._seconds())
        self.talk(SETTLE_S, aged=True)
        return self

    def talk(self, seconds, aged=False):
        def counts():
            stats = self.core.stats
            return stats.frames, self.rig.late_frames, stats.moved_pages, self.core.scheduler.residency.drops

        before, calls, self.delays_ms = counts(), [], []
        for _ in range(round(seconds / RING_S)):
            for _ in range(4):
                grows = aged and sum(not each.closed for each in self.talkers) >= max(calls, default=0)
                if not self.ring(self._seconds() if grows or self.minutes == math.inf else 0):
                    break
            self.rig.run(RING_S)
            calls.append(sum(each.mailbox.ready and not each.closed for each in self.talkers))
        frames, late, parked, drops = (now - then for now, then in zip(counts(), before, strict=True))
        return Result(np.mean(calls), frames, late, self.delays_ms, parked, drops)


def draw(path, calls):
    """`calls` has the average on each card, for each mode and length of call."""
    from benchmarks import plot  # only this needs matplotlib

    series = {
        f"{mode} mode, " + ("at a full window" if minutes == math.inf else f"calls of {minutes:g} minutes"): by_card
        for (mode, minutes), by_card in calls.items()
    }
    plot.bars(path, series, "Calls at once", "Calls on one card, 7B model: simulated, not measured")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cards", nargs="+", choices=CARDS, metavar="CARD", help=", ".join(CARDS))
    add("--modes", nargs="+", choices=["duplex", "turn"])
    add("--minutes", nargs="+", type=float, help="a call's average length (default: inf)")
    add("--seconds", type=float, default=60, help="of simulated conversation, for each seed")
    add("--seeds", type=int, default=1)
    add("--calls", type=int, default=math.inf, help="ring only until there are this many")
    add("--host-us", type=float, nargs=3, default=[each * 1e6 for each in Host()[:3]], help=", ".join(Host._fields[:3]))
    add("--frontends", type=int, default=Host().front_ends, help="0 for one process")
    add("--cache-bits", type=int, choices=[16, 8, 4])
    add("--weight-bits", type=int, choices=[16, 8, 4])
    add("--plot", metavar="FILE", help="draw the calls. The default cards and calls are then those of docs/gpu.md")
    given = parser.parse_args()
    settings = {"cache_bits": given.cache_bits, "weight_bits": given.weight_bits, "most": given.calls}
    settings["host"] = Host(*(each / 1e6 for each in given.host_us), given.frontends)
    kinds = [(mode, minutes) for mode in given.modes or ["duplex", "turn"] for minutes in given.minutes or [math.inf]]
    calls = {kind: {} for kind in (TABLE_CALLS if given.plot and not (given.modes or given.minutes) else kinds)}
    for card in given.cards or (TABLE_CARDS if given.plot else CARDS):
        for mode, minutes in calls:
            runs = [Simulation(card, mode, minutes, seed, **settings) for seed in range(given.seeds)]
            results = [each.fill().talk(given.seconds) for each in runs]
            bits = "{}/{}".format(*runs[0].model.sizes.formats.bits)
            result, by_seed = Result.pooled(results), sorted(round(each.calls) for each in results)
            calls[mode, minutes][card] = round(result.calls)
            print(f"{card:16} {bits:5} {mode:6} {minutes:3g} min: {result}; calls by seed: {by_seed}", flush=True)
    if given.plot:
        draw(given.plot, calls)


if __name__ == "__main__":
    main()
