"""The harness against a server whose every delay is known."""

import asyncio

import pytest

from duplex_clients.cli.bench import LIMITS
from duplex_clients.harness.capacity import find_capacity
from duplex_clients.harness.dialects import turn_event
from duplex_clients.harness.load import Load, run_load
from duplex_clients.harness.measures import play
from duplex_clients.harness.report import render
from duplex_clients.harness.results import collect, judge
from duplex_clients.harness.scenarios import Speech
from duplex_clients.harness.trace import Output, Trace
from tests.harness.planted import Planted, VirtualLoop

pytestmark = pytest.mark.slow

DEFAULTS = {key: limit for key, limit in LIMITS.values() if limit is not None}
ROUTES = ["/v1/duplex", "/api/chat", "/v1/realtime"]
SPEECH = Speech()
SPEECH.questions = [SPEECH.questions[0][:41_000]]  # it ends on a loud sample, 28 ms into its last frame
REST_OF_FRAME_MS = -41_000 % 1920 / 24


def virtually(work):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(work)


async def bench(server, route="", limits=None, **settings):
    load = Load(server.url + route, **{"duration_s": 16, "speech": SPEECH, **settings})
    return judge(collect(load, await run_load(load)), DEFAULTS | (limits or {}))


def measured(planted, route="", limits=None, beside=None, **settings):
    async def run():
        async with planted:
            if beside:
                beside()
            return await bench(planted, route, limits, **settings)

    return virtually(run())


def assert_near(figures, truth_ms):
    assert [figures["p50"], figures["max"]] == pytest.approx([truth_ms] * 2, abs=10)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("scenario", ["steady", "jitter", "bursts", "churn"])
def test_frame_latency_and_time_to_ready(route, scenario):
    results = measured(Planted(), route, scenario=scenario, sessions=3)
    assert results["verdict"] == "pass", results["reasons"]
    assert_near(results["ready_ms"], 250)
    assert_near(results["frame_latency_ms"], 30)
    assert (results["calls"] > 3) == (scenario == "churn")
    assert (results["underruns"] > 0) == (scenario == "bursts")


def test_where_the_time_went():
    results = measured(Planted(delay_s=0.07))
    for key, truth in (("server_queue_ms", 5), ("server_compute_ms", 20), ("transit_ms", 45)):
        assert_near(results[key], truth)
    assert results["frame_latency_ms"]["samples"] == 200


def test_drift():
    results = measured(Planted(drift_s=0.001), limits={"drift_ms.max": 50})
    assert_near(results["drift_ms"], 180)  # from the middle of the first tenth to the middle of the last
    assert results["verdict"] == "fail"


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(("playout_ms", "underruns"), [(80, 1), (290, 1), (310, 0)])
def test_a_stall_is_an_underrun_if_the_buffer_is_shorter(route, playout_ms, underruns):
    results = measured(Planted(stall_s=0.3), route, {"underruns": 0}, playout_ms=playout_ms)
    assert results["frame_latency_ms"]["max"] == pytest.approx(330, abs=10)
    assert (results["underruns"], results["verdict"]) == (underruns, "fail" if underruns else "pass")


@pytest.mark.parametrize("route", ROUTES)
def test_reply_and_stop_times(route):
    results = measured(Planted(), route, scenario="barge-in", duration_s=30)
    assert results["verdict"] == "pass", results["reasons"]
    opus_ms = 7 * (route == "/api/chat")
    assert_near(results["reply_ms"], REST_OF_FRAME_MS + 8 * 80 + 30 + 80 + opus_ms)
    # With no event to say so, the listener plays out its buffer.
    assert_near(results["stop_ms"], 6 * 80 + 30 + 80 * (route == "/api/chat") + opus_ms)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("scenario", "planted", "count"),
    [
        ("barge-in", {"stop_frames": 25}, "missed_interruptions"),
        ("backchannel", {"stop_frames": 1}, "false_interruptions"),
        ("pause", {"quiet_frames": 2}, "false_interruptions"),
        ("turns", {"fault": "never answers"}, "missed_replies"),
    ],
)
def test_each_turn_taking_fault_fails_only_the_faulty_server(route, scenario, planted, count):
    assert measured(Planted(), route, scenario=scenario)["verdict"] == "pass"
    results = measured(Planted(**planted), route, scenario=scenario)
    assert results[count] > 0 and results["verdict"] == "fail"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("scenario", "planted", "count"),
    [
        ("long-pause", {"quiet_frames": 18}, "false_interruptions"),
        ("objection", {"stop_frames": 2}, "missed_interruptions"),
        ("long-backchannel", {"stop_frames": 20}, "false_interruptions"),
    ],
)
def test_the_usual_rules_of_duration_fail_the_scenarios_that_need_meaning(route, scenario, planted, count):
    assert measured(Planted(**planted), route, scenario=scenario)["verdict"] == "pass"
    results = measured(Planted(), route, scenario=scenario)
    assert results[count] > 0 and results["verdict"] == "fail"


@pytest.mark.parametrize(
    ("route", "fault", "named"),
    [
        ("", "drops", "lost"),
        ("", "repeats", "repeated"),
        ("", "reorders", "reordered"),
        ("", "skips input", "lost"),
        ("/api/chat", "skips input", "lost"),
        ("", "ends the wrong turn", "boundary"),
        ("", "misdates", "boundary"),
        ("/v1/realtime", "misdates", "boundary"),
        *((route, "hangs up", "dropped") for route in ROUTES),
    ],
)
def test_each_planted_fault_fails_the_run(route, fault, named):
    results = measured(Planted(fault=fault, reply_frames=5), route)
    assert results["verdict"] == "fail" and any(each.startswith(named) for each in results["faults"])


@pytest.mark.parametrize("route", ["", "/v1/realtime"])
@pytest.mark.parametrize("scenario", ["turns", "steady"])
def test_callers_who_are_still_waiting_at_the_end_count(route, scenario):
    settings = {"scenario": scenario, "sessions": 6, "duration_s": 6, "options": {"mode": "turn"}}
    assert measured(Planted(), route, **settings)["verdict"] == "pass"
    results = measured(Planted(answered_calls=1), route, **settings)
    questions = 2 if scenario == "steady" else 1
    assert (results["missed_replies"], results["verdict"]) == (5 * questions, "fail")


def test_a_reply_that_comes_after_the_runs_end_is_timed():
    results = measured(Planted(quiet_frames=80), scenario="turns", duration_s=4)
    assert_near(results["reply_ms"], REST_OF_FRAME_MS + 80 * 80 + 30 + 80)
    assert {stage: each["p50"] for stage, each in results["reply_stages_ms"].items()} == {"chat": 300, "voice": 40}


def test_a_quick_answer_to_an_interruption_is_not_taken_for_the_speech_that_it_stopped():
    trace = Trace(0, sent=[0, 9], outputs=[Output(1, 4, (0, 4), turn_id=1), Output(2.25, 3, (0, 3), turn_id=3)])
    trace.add_boundary(2, turn_event("interrupted", 1, 0))
    assert play(trace, buffer_s=0) == ([(1, 2), (2.25, 5.25)], 0)


def test_a_refused_call_is_a_failure_and_its_message_stays_text():
    results = measured(Planted(most_calls=2), sessions=3, duration_s=2)
    assert (results["verdict"], results["calls"], results["failed_calls"]) == ("fail", 3, 1)
    assert "&lt;b&gt;full" in render(results)


def test_a_limit_on_something_that_was_not_measured_fails():
    assert measured(Planted(), "/v1/realtime", {"frame_latency_ms.p99": 80}, duration_s=2)["verdict"] == "fail"


def test_a_harness_that_falls_behind_calls_its_run_invalid():
    def hog():
        loop = asyncio.get_running_loop()
        loop.now += 0.15
        loop.call_later(1, hog)

    results = measured(Planted(), beside=hog)
    assert results["verdict"] == "invalid" and results["harness_lateness_ms"]["max"] > 70


@pytest.mark.parametrize(("most", "first"), [(5, 1), (5, 16), (0, 2)])
def test_the_capacity_search_finds_the_most_callers_that_pass(most, first):
    async def search():
        async with Planted(most_calls=most) as server:
            return await find_capacity(lambda sessions: bench(server, sessions=sessions, duration_s=2), first)

    results = virtually(search())
    assert (results["capacity"], results["verdict"]) == (most, "pass" if most else "fail")
    assert not results["capacity_is_lower_bound"]
