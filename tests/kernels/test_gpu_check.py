"""`make gpu-check`, without a GPU."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.gpu_check import ROOT, Stage, run_stages
from tests.support.bare import ABSENT


def results(folder):
    return [each["result"] for each in json.loads((folder / "summary.json").read_text())["stages"].values()]


def test_a_stage_that_fails_or_hangs_keeps_its_log_and_does_not_stop_the_next(tmp_path):
    stages = [
        Stage("fails", [["-c", "pass"], ["-c", "raise KeyError('why')"]], share=1),
        Stage("hangs", [["-c", "import time; time.sleep(600)"]], share=0.002),
        Stage("reads", [["-c", f"print(open({str(tmp_path / 'summary.json')!r}).read())"]], share=1),
    ]
    assert not run_stages(stages, time.monotonic() + 200, tmp_path, on_gpu=False)
    assert results(tmp_path) == ["failed", "out of time", "passed"]
    assert "KeyError: 'why'" in (tmp_path / "fails.log").read_text()
    assert "out of time" in (tmp_path / "reads.log").read_text()


@pytest.mark.parametrize("extra", [False, True])
def test_only_an_extra_stage_may_run_out_of_time(tmp_path, extra):
    stage = Stage("hangs", [["-c", "import time; time.sleep(600)"]], share=1, extra=extra)
    assert run_stages([stage], time.monotonic(), tmp_path, on_gpu=False) == extra


@pytest.mark.slow
@pytest.mark.timeout(600)  # the command's own limit is nine minutes
def test_the_rehearsal_passes_with_only_the_libraries_that_a_gpu_machine_has(tmp_path):
    pytest.importorskip("triton", reason="Triton is not installed")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-c", "import av"], env=environment, capture_output=True).returncode

    command = ["make", "gpu-check", f"PYTHON={sys.executable}", "BIN=none", f"ARGS=--out={tmp_path}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "A rehearsal" in result.stdout, result.stdout[-5000:] + result.stderr
    assert results(tmp_path) == ["passed"] * 6
    assert "say_the_right_word PASSED" in (tmp_path / "words.log").read_text()
    assert "test_sample" in (tmp_path / "kernels.log").read_text()
    assert "test_check_passes_on_this_gpu" in (tmp_path / "gpu-tests.log").read_text()
    assert json.loads((tmp_path / "check-narrow.json").read_text())["precision"] == "float32+int8_cache+int8_weights"
    found = json.loads((tmp_path / "check.json").read_text())
    assert found["precision"] == "float32+int4_cache" and found["complete"] and found["turn_callers"][0]["mean_age"] > 1
