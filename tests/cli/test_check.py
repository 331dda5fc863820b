import copy
import dataclasses
import itertools
import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from duplex.check import callers, report, steering
from duplex.kernels.ops import PLAIN
from duplex.models.base import Directive
from duplex.models.personaplex.fast_path import FastPathReport
from duplex.models.personaplex.scoring import predict
from duplex.models.personaplex.stepper import Stepper
from duplex.options import EngineOptions
from tests.support.bare import ABSENT
from tests.support.checkpoints import PROMPT, USER_FRAMES, load
from tests.support.conversation import opened, step_through


@pytest.mark.slow
def test_check_runs_with_only_the_engines_five_libraries(window_folder, tmp_path):
    script = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); import duplex_clients.cli.__main__"
    flags = ["--model", window_folder(400), "--max-sessions=3", "--json", tmp_path / "found.json"]
    result = subprocess.run([sys.executable, "-c", script, "check", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert list(found["steering"]) == ["start", "hold", "say", "start past the window", "say at a pause"]
    assert "Your order will arrive on Friday." in found["steering"]["say"]["detail"]
    assert found["calls"]["duplex"] == 3 and {step["frames"] for step in found["steps"]} == {375, 400}
    assert all(0 < change["mean"] < 0.2 for change in found["eight_bit"].values()) and len(found["eight_bit"]) == 2
    for part in ("cache", "weights"):
        assert 0 < found["eight_bit"][f"int8_{part}"]["perplexity"] < found["four_bit"][f"int4_{part}"]["perplexity"]
    assert found["callers"][0]["callers"] == 1 and found["callers"][0]["frames"] > 0
    assert found["calls"]["real_time"] <= found["calls"]["admitted_duplex"] <= 3
    assert [each["calls"] for each in found["slowest"]] == [1, 3] and found["slowest"][0]["kernels"][0]["ms"] > 0
    assert result.stdout.index("] Speed") < result.stdout.index("] Real-time") < result.stdout.index("] Profile")
    if torch.cuda.is_available():
        assert found["step"]["host_synchronisations"] == 1


@torch.inference_mode()
def test_check_fails_when_prefill_and_stepping_disagree(tiny_folder):
    model = load(tiny_folder)
    assert report.check_agreement(model, None, report.Report(print))["passed"]
    model.runner.ops = PLAIN._replace(gate=lambda x: PLAIN.gate(x) * (1 if len(x) == 1 else 1.2))
    assert not report.check_agreement(model, None, report.Report(print))["passed"]


def test_check_fails_when_start_up_dropped_a_kernel(tiny):
    dropped = FastPathReport(problems={"an error of 1.": ["gate"]})
    assert not report.check_agreement(tiny, dropped, report.Report(print))["passed"]


def test_callers_stop_rising_when_frames_are_late_or_a_caller_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(tiny, "costs", copy.deepcopy(tiny.costs))
    step = tiny.start_step
    with monkeypatch.context() as slow:
        slow.setattr(tiny, "start_step", lambda rows: time.sleep(0.2) or step(rows))
        (only,) = callers.run_callers(tiny, EngineOptions(detector="energy"), "duplex", 4, 1.5, print)
    assert only.late_frames > 0 and not only.in_real_time

    monkeypatch.setattr(tiny, "capacity", dataclasses.replace(tiny.capacity, sessions=1))
    monkeypatch.setattr(callers, "rising_counts", lambda most: [2, 3])
    (only,) = callers.run_callers(tiny, EngineOptions(detector="energy"), "duplex", 3, 0, print)
    assert "server is full" in only.errors[0] and not only.in_real_time


def test_a_script_is_tried_once_a_duplex_call_has_paused(tiny, monkeypatch):
    """Seeded weights never pause, so the fourth to the twentieth frame are held."""
    stepper, steps, step = Stepper(tiny), itertools.count(), Stepper.step

    def pausing(self, calls, frames, directive=Directive.FREE):
        held = 3 <= next(steps) < 20 and directive is Directive.FREE
        return step(self, calls, frames, Directive.HOLD if held else directive)

    monkeypatch.setattr(Stepper, "step", pausing)
    trial = steering._say_at_a_pause(stepper)
    assert trial.detail.startswith(f"after 960 ms, still sounding 2000 ms after {steering.SENTENCE!r}"), trial


def test_seeded_weights_fail_every_steering_trial(window_folder):
    trials, _ = steering.try_steering(Stepper(load(window_folder(200))))
    assert len(trials) == 5 and not any(trial.obeyed for trial in trials.values()), trials


def test_scoring_equals_stepping_and_reuses_the_persona(tiny):
    stepper = Stepper(tiny)
    call = opened(stepper)
    stepper.prefill([call])
    run = step_through(stepper, call, [None, *USER_FRAMES[:20]])
    best = [[torch.tensor(each).log_softmax(-1).max() for each in logits] for logits in run.logits[1:20]]
    scored = predict(stepper, tiny.prepare(PROMPT, "alto"), call.stream.tape.recent).scores
    np.testing.assert_allclose(scored, np.array(best), atol=1e-4)
    assert stepper.residency.prefixes.hits == len(call.stream.prefix_keys) > 0


@pytest.mark.gpu
def test_check_passes_on_this_gpu():
    assert report.check("seeded:small", EngineOptions(max_sessions=40), print)["passed"]
