"""Seeded random calls in which an app's cues meet everything else that can happen."""

import random

import pytest

from duplex.commands import Announce, AwaitPause, Play, Withdraw
from duplex.events import Finished
from duplex.streaming.pcm import to_int16
from tests.scheduler.test_interleavings import check_boundaries, improvise
from tests.support.audio import tone
from tests.support.scripted import ScriptedModel
from tests.support.virtual import Caller, Rig

WORDS = "Please listen to this."


class Director(Caller):
    """It sends a cue before some of its commands."""

    def __init__(self, rig, options):
        super().__init__(rig, options)
        self.rng, self.cues, self.finished = rig.rng, {}, []

    def put(self, event):
        self.finished += [event] if isinstance(event, Finished) else []
        super().put(event)

    def command(self, command, at=None):
        rng, name = self.rng, str(len(self.cues))
        words, sound = Announce(name, WORDS, rng.random() < 0.5), to_int16(tone(0.3))
        if rng.random() < 0.6:
            self.cues[name] = rng.choice([words, words, Play(name, sound, True, rng.random() < 0.5), AwaitPause(name)])
            super().command(self.cues[name], at)
        elif self.cues and rng.random() < 0.3:
            super().command(Withdraw(rng.choice(list(self.cues))), at)
        return super().command(command, at)


@pytest.mark.parametrize("seed", range(30))
def test_each_cue_is_finished_once_and_tells_the_truth(seed):
    rig = Rig(ScriptedModel())
    rig.rng, connect = random.Random(seed), rig.connect
    rig.connect = lambda **options: connect(Director, **options | {"max_turn_ms": None})
    callers = [improvise(rig, rig.rng, hangs_up=False) for _ in range(3)]
    rig.finish(*callers)
    for caller in callers:
        check_boundaries(caller)
        assert sorted(each.id for each in caller.finished) == sorted(caller.cues)
        cut = {event.turn_id for event in caller.of_type("turn") if event.kind == "interrupted"}
        for each in caller.finished:
            if isinstance(cue := caller.cues[each.id], Announce):
                assert WORDS.startswith(each.text) and (each.text == WORDS or each.interrupted)
                assert cue.interruptible or each.turn_id not in cut
