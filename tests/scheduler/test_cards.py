"""The promise, on simulated cards: as many calls as admission takes are served on time."""

import math

import numpy as np
import pytest

from benchmarks.cards import CARDS
from benchmarks.simulate import Host, Result, Simulation
from duplex.cache.pages import PAGE
from duplex.scheduler.admission import Census, Wanted, frame_seconds
from duplex.scheduler.costs import FRAME_LIMIT_S

FRAMES = 1000  # at least, for each seed
SEEDS = 5


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "minutes"), [("duplex", math.inf), ("turn", math.inf), ("turn", 2)])
@pytest.mark.parametrize("card", list(CARDS)[:7])
def test_under_one_frame_in_a_thousand_is_late_and_replies_start_promptly(card, mode, minutes):
    results = []
    for seed in range(SEEDS):
        simulation, frames = Simulation(card, mode, minutes, seed).fill(), 0
        while frames < FRAMES:
            results.append(simulation.talk(10))
            frames += results[-1].frames
    result = Result.pooled(results)
    assert result.late < 0.001 * result.frames
    assert mode == "duplex" or np.percentile(result.delays_ms, 95) < 500


def test_a_small_card_has_the_memory_for_its_longest_calls_to_reply_at_once():
    result = Result.pooled([Simulation("RTX 4090", "turn", 2, seed).fill().talk(60) for seed in range(3)])
    assert result.parked and np.percentile(result.delays_ms, 95) < 100


def test_quick_steps_under_a_light_load_let_no_more_calls_in():
    scheduler = Simulation("A100", "turn").core.scheduler
    at_start_up = scheduler.load().most_calls(Wanted(always_speaking=False))
    scheduler.costs.step.drift = 0.8
    assert scheduler.load().most_calls(Wanted(always_speaking=False)) == at_start_up


def test_at_any_number_of_calls_that_is_admitted_no_reply_up_to_the_expected_number_has_to_queue():
    load, wanted = Simulation("A100", "turn").core.scheduler.load(), Wanted(always_speaking=False)
    for calls in range(2, load.most_calls(wanted) + 1):
        census = Census().plus(calls, wanted, load.capacity)
        for replies in range(1, int(census.replies) + 1):
            assert frame_seconds(load.costs, census, replies, replies * census.live_turn.mean_pages) <= FRAME_LIMIT_S


def test_calls_that_come_and_go_make_no_frame_late_on_a_card_with_no_slack():
    result = Simulation("L40S", "duplex", minutes=0.2).fill().talk(60)
    assert result.calls > 5 and result.late == 0


def test_a_card_that_turns_out_slower_than_start_up_found_stops_admitting():
    simulation = Simulation("L40S", "duplex", most=3).fill()
    simulation.most, simulation.model.slowdown = math.inf, 1.3
    simulation.rig.run(3)
    assert simulation.talk(10).calls == 3
    simulation.model.slowdown = 1
    simulation.rig.run(3)
    assert simulation.talk(10).calls > 5


def test_no_step_waits_for_memory_to_be_pinned(monkeypatch):
    monkeypatch.setattr("benchmarks.cards.PINNED_AHEAD", 2**27)
    monkeypatch.setattr("benchmarks.cards.PIN_BYTES_PER_S", 2e8)
    simulation = Simulation("RTX 4090", "turn").fill()
    simulation.talk(30)
    assert simulation.core.stats.moved_pages > 100 and simulation.rig.late_frames == 0


def test_a_reply_holds_pages_for_a_usual_one_and_gets_more_if_it_runs_long():
    simulation, ahead = Simulation("L40S", "turn", most=4, host=Host(front_ends=0)), []
    simulation.model.next_reply = lambda stream: "word " * 150
    for _ in range(4):
        simulation.ring()
    jobs = simulation.core.scheduler.jobs
    simulation.rig.after_pass = lambda: ahead.extend(
        job.table.room(job.reserved) for job in jobs if job.reserved and job.caught_up
    )
    result = simulation.talk(60)
    assert result.frames > 1500 and result.late == 0 and min(ahead) > 0 and max(ahead) <= 64 + 2 * PAGE
