"""Which calls are taken."""

import pytest

from duplex.cache.pages import window_pages
from duplex.frames import FRAME_S
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Capacity
from tests.support.audio import silence
from tests.support.scripted import ScriptedModel
from tests.support.virtual import CostlyDetector, Rig

CONTEXT = 3000
WINDOW = window_pages(CONTEXT)
FREE = [Cost(1e-4, 1e-6) for _ in range(3)]


def ring(rig, calls=64, **options):
    """Those that were taken, and why the last was not."""
    callers = [rig.connect(**options) for _ in range(calls)]
    rig.run(1)
    assert (callers[-1].error.code, callers[-1].error.retry_after) == ("server_full", 5)
    return [caller for caller in callers if caller.mailbox.ready], callers[-1].error.message


@pytest.mark.parametrize(
    ("options", "fit"),
    [
        ({"mode": "duplex"}, 6),
        ({"mode": "duplex", "window_s": 60}, 21),  # 54 pages each, with the persona
        ({"mode": "turn"}, 18),  # priced at 77 pages each. Those that speak at once may hold 1,033 of the 1,152
    ],
)
def test_memory_is_promised_to_duplex_calls_and_counted_for_turn_calls(options, fit):
    rig = Rig(ScriptedModel(capacity=Capacity(64, CONTEXT, 6 * WINDOW, 10 * WINDOW)))
    taken, why = ring(rig, **options)
    assert len(taken) == fit and "memory" in why
    taken[0].mailbox.close()
    again = rig.connect(**options)
    rig.run(1)
    assert again.mailbox.ready


def test_turn_calls_that_have_grown_long_leave_room_for_fewer():
    rig = Rig(ScriptedModel(capacity=Capacity(64, CONTEXT, 6 * WINDOW, 10 * WINDOW)))
    taken, _ = ring(rig, mode="turn", prompt="word " * 2100)
    assert len(taken) <= 12


@pytest.mark.parametrize(("asynchronous", "fit"), [(False, 7), (True, 8)])  # a CPU's steps wait for the host's work
def test_a_frame_is_priced_at_two_steps_and_then_none_is_late(asynchronous, fit):
    rig = Rig(ScriptedModel(sessions=64, costs=Costs(Cost(0.02, 0.003), *FREE, asynchronous=asynchronous)))
    taken, why = ring(rig, mode="duplex")
    assert len(taken) == fit and "a frame could take 7" in why
    for index, caller in enumerate(taken):
        caller.send(silence(10), at=1 + 0.011 * index)
    late_before = rig.late_frames
    rig.run(10)
    assert rig.late_frames == late_before and max(max(caller.latencies()) for caller in taken) <= FRAME_S


def test_a_young_duplex_call_is_priced_at_its_full_window():
    young = Costs(Cost(0.01, 0.001), rows_per_page=10 / WINDOW)  # 1 ms a call at first, and 11 ms in the end
    assert len(ring(Rig(ScriptedModel(costs=young)), 16, mode="duplex")[0]) == 4


@pytest.mark.parametrize("mode", ["duplex", "turn"])
@pytest.mark.parametrize("frame_s", [0.0003, 0.0012])
def test_the_hosts_time_is_learnt_from_the_calls_that_it_has(mode, frame_s):
    rig = Rig(ScriptedModel(sessions=400, costs=Costs(Cost(0.001, 1e-6), *FREE, asynchronous=True)))
    rig.worker._detector = CostlyDetector(rig.work, frame_s)
    for index in range(45):
        rig.connect(mode=mode).send(silence(110), at=0.001 * index)
    rig.run(100)
    taken, why = ring(rig, 300, mode=mode)
    assert 45 + len(taken) == pytest.approx(0.064 / frame_s, rel=0.06) and "the host would need" in why
