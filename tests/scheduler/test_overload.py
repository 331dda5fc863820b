"""A machine that was slow for a while, and more replies at once than admission expected."""

import numpy as np
import pytest

from duplex.commands import Respond
from duplex.frames import FRAME_S
from duplex.options import SessionOptions
from duplex.scheduler.admission import Wanted
from duplex.scheduler.costs import Cost, Costs
from tests.support.audio import silence
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.virtual import Rig


def rig_with(fixed, per_row, asynchronous=False):
    costs = Costs(Cost(fixed, per_row), *(Cost(1e-4, 1e-6) for _ in range(3)), asynchronous=asynchronous)
    return Rig(ScriptedModel(sessions=64, costs=costs))


def fill(rig, mode="turn", calls=64):
    callers = [rig.connect(mode=mode) for _ in range(calls)]
    rig.run(1)
    return [caller for caller in callers if caller.mailbox.ready]


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_slow_spell_is_forgotten_though_no_step_runs_after_it(hangs_up):
    rig = rig_with(0.02, 0.005)
    caller = rig.connect(mode="turn").command(Respond(), at=1)
    rig.model.true_costs.step.drift = 20
    rig.run(5)
    assert "a frame could take" in rig.worker.core.scheduler.load().room(Wanted(False)).refusal.message
    while not caller.transcripts:
        rig.run(0.1)
    if hangs_up:  # then the worker sleeps, and runs no pass until the next call
        caller.mailbox.close()
        rig.run(0.1)
        rig.now += 10
    else:
        rig.run(10)
    assert len(fill(rig)) + (not hangs_up) == len(fill(rig_with(0.02, 0.005))) > 5


def test_a_machine_that_stays_slow_stays_full():
    rig = rig_with(0.02, 0.005)
    rig.connect(mode="duplex").send(silence(30))
    rig.model.true_costs.step.drift = 2.5
    rig.run(5)
    for _ in range(50):
        rig.run(0.3)
        assert rig.worker.core.scheduler.load().room(Wanted(True)).refusal


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("sends_audio", [False, True])
def test_when_every_call_speaks_at_once_replies_start_late_and_none_runs_dry(
    asynchronous, sends_audio, any_load, monkeypatch
):
    monkeypatch.setattr("duplex.runtime.host.ASSUMED_S", 1e-4)
    rig = rig_with(0.002, 0.004, asynchronous)
    callers = fill(rig, calls=26)
    assert len(callers) == 26 and rig.model.costs.step.seconds(len(callers)) > 1.3 * FRAME_S
    for i, caller in enumerate(callers):
        caller.send(silence(17 * sends_audio), at=1 + 0.003 * i).command(Respond(), at=2 + 0.01 * i)
    rig.run(2)
    assert 0 < rig.worker.core.snapshot().queued_replies <= len(callers) / 2
    assert rig.worker.core.scheduler.load().overloaded is False  # not for a moment's wait
    rig.run(1)
    assert rig.worker.core.scheduler.load().overloaded
    rig.run(14)
    assert not rig.worker.core.scheduler.load().overloaded

    starts = [caller.time_of(caller.audio[0]) for caller in callers]
    assert starts == sorted(starts) and starts[len(callers) // 2 - 1] < 2.5 < starts[-1]
    for caller in callers:
        assert caller.transcripts == [REPLY]
        sent = np.array([caller.time_of(event) for event in caller.audio])
        assert (sent - sent[0] - FRAME_S * np.arange(len(sent))).max() < FRAME_S  # a frame of buffer is enough


def test_a_caller_who_is_away_keeps_no_reply_waiting(any_load):
    rig = rig_with(0, 0.05)
    away, other = fill(rig, calls=2)
    away.command(Respond(), at=1.1)
    other.command(Respond(), at=1.3)
    rig.run(0.8)
    assert away.audio and not other.audio
    away.mailbox.away = True
    rig.run(5)
    assert other.transcripts == [REPLY]
    away.mailbox.away = False
    rig.run(5)
    assert away.transcripts == [REPLY]


@pytest.mark.parametrize("mode", ["duplex", "turn"])
def test_fullness_rises_in_proportion_and_is_1_at_the_first_refusal(mode):
    most, rig = len(fill(rig_with(0.01, 0.004), mode)), rig_with(0.01, 0.004)
    for calls in range(most + 1):
        assert rig.worker.core.scheduler.load().room(Wanted(mode == "duplex")).fullness == calls / most
        assert bool(rig.worker.core.scheduler.load().room(Wanted(mode == "duplex")).refusal) == (calls == most)
        rig.connect(mode=mode)
        rig.run(0.2)


class EndlessScorer:
    """Takes the time that the model's costs say."""

    to_encode, progress, frames = 0, 0.5, 0

    def __init__(self, model):
        self._model = model

    def open(self, slot):
        stream = self._model.open(self._model.prepare(None, None), SessionOptions(mode="turn"), slot)
        stream.backlog = 10**6
        return stream

    def advance(self, table, count):
        self._model.spend(self._model.true_costs.score.seconds(count))
        table.length += count
        self.frames += count


@pytest.mark.parametrize(("step_s", "has_slack"), [(0.02, True), (0.061, False)])
def test_scoring_takes_only_the_time_that_live_calls_leave(step_s, has_slack, any_load):
    costs = Costs(Cost(step_s, 1e-4), Cost(1e-4, 1e-6), Cost(0.005, 1e-4), Cost(1e-4, 1e-6))
    rig = Rig(ScriptedModel(costs=costs))
    callers = [rig.connect(mode="duplex") for _ in range(3)]
    rig.run(5)
    for caller in callers:
        caller.send(silence(12))
    rig.run(1)
    late_before = rig.worker.stats.late_frames
    result = rig.worker.core.scoring.add(scorer := EndlessScorer(rig.model), lambda done: None)
    rig.run(10)
    assert rig.worker.stats.late_frames == late_before and all(caller.mailbox.ready for caller in callers)
    assert not result.done() and (scorer.frames > 3000 if has_slack else scorer.frames == 0)


def test_a_reply_gets_a_row_beside_duplex_calls_that_have_become_slow():
    rig = rig_with(0.01, 0.002)
    turn = rig.connect(mode="turn")
    for caller in fill(rig, "duplex"):
        caller.send(silence(12))
    rig.model.true_costs.step.drift = 1.3
    turn.command(Respond(), at=3)
    rig.run(11)
    assert turn.transcripts == [REPLY]
