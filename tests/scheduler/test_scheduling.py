"""What the scheduler makes of boundaries, deadlines and memory."""

import numpy as np
import pytest

from duplex.cache.pages import PAGE, window_pages
from duplex.commands import End, Respond
from duplex.frames import FRAME_S
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Capacity
from tests.support.audio import joined, silence, tone
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.virtual import Caller, CostlyDetector, Rig

CONTEXT = 320
WINDOW = window_pages(CONTEXT)


def costs(step=0.01, per_frame=0.001, per_page=0.0005):
    return Costs(Cost(step, 1e-4), Cost(0.001, 1e-4), Cost(0.005, per_frame), Cost(0, per_page))


def words(count, word="word"):
    return " ".join([word] * count)


def test_idle_calls_cost_no_model_work():
    rig = Rig(ScriptedModel())
    callers = [rig.connect(mode="turn").send(silence(10)) for _ in range(8)]
    rig.run(0.5)
    spent = dict(rig.worker.core.stats.seconds)
    rig.run(10)
    assert all(caller.mailbox.ready for caller in callers)
    assert rig.worker.core.stats.seconds == spent


def test_a_users_turn_goes_in_as_spans_and_is_caught_up_when_it_ends():
    rig = Rig(ScriptedModel(costs=costs()))
    caller = rig.connect(mode="turn").send(joined(silence(1), tone(8), silence(1)))
    spans, prefill = [], rig.model.prefill
    rig.run(0.9)
    rig.model.prefill = lambda given: (spans.extend(span.count for span in given), prefill(given))
    rig.run(8.4)
    assert rig.worker.core.stats.frames == 0
    assert np.median(spans) == 8
    rig.run(1)
    assert spans[-1] <= 4
    assert caller.time_of(caller.first("agent_started")) - 9.04 < 0.48 + 0.08 + 0.02


def test_a_long_persona_is_prefilled_in_the_slack_and_other_calls_keep_their_deadlines():
    rig = Rig(ScriptedModel(costs=costs(step=0.02)))
    others = [rig.connect(mode="duplex").send(silence(20), at=0.5 + 0.023 * i) for i in range(3)]
    rig.run(2)
    newcomer = rig.connect(mode="duplex", prompt=words(375))  # as long as a voice clip of 30 s
    rig.run(4)
    assert newcomer.mailbox.ready
    assert max(max(other.latencies()) for other in others) <= FRAME_S
    assert rig.worker.stats.late_frames == 0


def test_prefill_is_not_starved_by_steps_that_leave_no_slack(any_load):
    rig = Rig(ScriptedModel(costs=costs(step=0.06)))
    rig.connect(mode="duplex").send(silence(30))
    rig.run(1)
    newcomer = rig.connect(mode="turn", prompt=words(100, "other"))
    rig.run(5)
    assert newcomer.mailbox.ready


def test_calls_without_a_deadline_do_not_make_a_live_one_late():
    model = ScriptedModel(costs=Costs(Cost(0.01, 0.008), *(Cost(1e-4, 1e-6) for _ in range(3))))
    rig = Rig(model)
    live = rig.connect(mode="duplex").send(silence(12), at=0.2)
    files = [rig.connect(mode="duplex", realtime=False).send(silence(4), burst=True).end() for _ in range(12)]
    rig.finish(*files)
    assert max(live.latencies()) <= FRAME_S


def prefilled_for(rig, **options):
    before = rig.worker.core.stats.prefilled_frames
    caller = rig.connect(mode="turn", **options)
    rig.run(1)
    assert caller.mailbox.ready
    caller.mailbox.close()
    return rig.worker.core.stats.prefilled_frames - before


def test_a_repeated_persona_needs_only_its_last_partial_page():
    rig = Rig(ScriptedModel())
    assert prefilled_for(rig, voice="NATF0", prompt=words(100)) == 150
    assert prefilled_for(rig, voice="NATF0", prompt=words(100)) == 150 % PAGE
    assert prefilled_for(rig, voice="NATF0", prompt=words(50) + " " + words(50, "else")) == 150 - 96
    assert prefilled_for(rig, voice="NATF2", prompt=words(100)) == 150


def test_callers_who_connect_together_compute_a_shared_persona_once():
    rig = Rig(ScriptedModel())
    callers = [rig.connect(mode="turn", prompt=words(100)) for _ in range(5)]
    rig.run(1)
    assert rig.worker.core.stats.prefilled_frames == 144 + 5 * 6
    assert len({tuple(caller.seat.job.table.pages[:9]) for caller in callers}) == 1


def test_under_memory_pressure_a_reply_may_start_late_but_never_stalls(any_load):
    rig = Rig(ScriptedModel(capacity=Capacity(8, CONTEXT, 2 * WINDOW, 5 * WINDOW), costs=costs()))
    callers = [rig.connect(mode="turn", prompt=words(20, f"p{i}")) for i in range(6)]
    for i, caller in enumerate(callers):
        caller.send(joined(silence(1 + 0.1 * i), tone(20), silence(30))).end()
    rig.finish(*callers)
    assert rig.worker.core.stats.moved_pages > 0
    assert max(caller.time_of(caller.audio[0]) for caller in callers) > 25  # some had to wait for room
    for caller in callers:
        assert caller.transcripts == [REPLY]
        assert np.diff([caller.time_of(event) for event in caller.audio]).max() < 1.5 * FRAME_S


def test_a_parked_call_is_restored_during_the_users_pause(any_load):
    rig = Rig(ScriptedModel(capacity=Capacity(8, CONTEXT, WINDOW, 3 * WINDOW), costs=costs(per_page=0.005)))
    first, second = (rig.connect(mode="turn", prompt=words(180, name)) for name in "ab")
    second.command(Respond(), at=1)
    first.send(joined(tone(1.04), silence(2)), at=8)
    rig.run(9.1)
    assert first.seat.job.parked > 0
    rig.run(0.4)
    assert first.seat.job.parked == 0
    assert "user_ended" not in first.kinds


def test_one_call_passes_the_window_beside_another_in_constant_memory():
    rig = Rig(ScriptedModel(chatty=True, capacity=Capacity(2, CONTEXT, 2 * WINDOW)))
    old = rig.connect(mode="duplex").send(silence(120))
    rig.run(100)
    young = rig.connect(mode="duplex", voice="NATF0").send(silence(20))
    rig.run(20.01)
    assert (len(old.audio), len(young.audio)) == (1501, 251)
    assert len(old.seat.job.table.pages) <= WINDOW


def test_a_failure_in_one_calls_row_ends_only_that_call(caplog):
    rig = Rig(ScriptedModel())
    bad, good = (rig.connect(mode="duplex").send(silence(2)).end() for _ in range(2))
    rig.run(1)
    bad.seat.stream.step = lambda pcm, directive: FloatingPointError("not finite")
    rig.finish(good)
    assert bad.error.code == "internal_error"
    assert bad.mailbox.id in caplog.text
    assert len(good.audio) == 26


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_host_works_while_a_device_that_only_waits_does(asynchronous, any_load):
    """The host and the device each need about 60% of the time, so they fit only side by side."""

    class SlowReader(Caller):
        def put(self, event):
            self.rig.model.spend(0.0012 * (event.type == "audio"))
            super().put(event)

    rig = Rig(model := ScriptedModel(sessions=20, costs=Costs(Cost(0.004, 0.002), asynchronous=asynchronous)))
    rig.worker._detector = CostlyDetector(model.spend, 0.0012)
    callers = [rig.connect(SlowReader, mode="duplex").send(silence(8), at=0.5 + 0.004 * i) for i in range(20)]
    rig.run(8)
    worst = max(max(caller.latencies()) for caller in callers)
    assert (worst <= FRAME_S and not any(caller.codes for caller in callers)) == asynchronous


def test_when_the_host_is_full_too_a_call_is_prefilled_again_with_all_of_its_context(any_load):
    rig = Rig(ScriptedModel(capacity=Capacity(8, CONTEXT, WINDOW, 4), costs=costs()))
    callers = [rig.connect(mode="turn", prompt=words(60, name)) for name in "abc"]
    for turn in range(2):
        for caller in callers:
            caller.send(joined(tone(2), silence(1)), at=rig.now + 1)
            rig.run(8)
            job, stream = caller.seat.job, caller.seat.stream
            assert caller.transcripts == [REPLY] * (turn + 1) and job.table.length == stream.pinned + stream.heard
    assert rig.worker.core.scheduler.residency.drops >= 3
    spent = rig.worker.core.stats.prefilled_frames
    rig.run(10)
    assert rig.worker.core.stats.prefilled_frames == spent  # nobody is brought back before they speak


def test_replies_that_all_run_long_on_a_full_device_pause_and_all_finish(any_load):
    rig = Rig(ScriptedModel(words(200), capacity=Capacity(20, 3000, 220, 2000), costs=costs()))
    callers = [
        rig.connect(mode="turn", prompt=words(10, f"p{i}")).command(Respond(), at=2).command(End(), at=3)
        for i in range(20)
    ]
    rig.finish(*callers)
    assert all(caller.transcripts == [words(200)] for caller in callers)
