"""`make gpu-check`: all that needs a GPU, most informative first, within a time limit.

Each stage writes its log as it runs, and a stage that fails does not stop the next. With no GPU it rehearses the same
stages, on Triton's interpreter and `seeded:tiny`. This file imports nothing that a stage could fail to import.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
NO_TESTS = 5  # pytest's exit status for a shard that was left with none
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [".", "server", "clients", os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the same run, whatever else is installed
}


class Stage(NamedTuple):
    name: str
    commands: list[list[str]]  # they run side by side
    share: float  # the most that it may take of the time that is left
    extra: bool = False  # running out of time is not a failure


def has_gpu():
    return not subprocess.call([sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"])


def plan(on_gpu, out):
    # Most of a test's time is Triton compiling on one core, so the tests are dealt out among processes.
    shards = max(1, min(8, (os.cpu_count() or 1) // 2))

    def pytest(count, *arguments):
        quiet = ["-v", "--tb=short", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestConfigWarning"]
        return [["-m", "pytest", *quiet, f"--shard={index}/{count}", *arguments] for index in range(count)]

    def check(name, *flags, **settings):
        model = ["--model=seeded:7b"] if on_gpu else ["--model=seeded:tiny", "--max-sessions=2"]
        return Stage(
            name, [["-m", "duplex_clients.cli", "check", *model, *flags, f"--json={out / name}.json"]], **settings
        )

    kernel_tests = "tests/kernels/test_triton.py"
    marked = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "@pytest.mark.gpu" in path.read_text("utf-8")]
    words = ["-m", "gpu" if on_gpu else "slow", "tests/parrot/test_words.py"]
    return [
        Stage("words", pytest(min(shards, 6), *words), share=0.3),
        Stage("kernels", pytest(shards, kernel_tests), share=0.3),
        Stage("gpu-tests", pytest(min(shards, 4), "-m", "gpu", *map(str, marked)), share=0.4),
        check("check", "--cache-bits=4", share=1),
        check("check-turns", "--cache-bits=8", share=1, extra=True),
        check("check-narrow", "--cache-bits=8", "--weight-bits=8", share=1, extra=True),
    ]


def run_command(arguments, deadline, write):
    """Returns whether it passed, or None if its time ran out."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=os.environ | ENVIRONMENT, **options) as process:
        timer = threading.Timer(deadline - time.monotonic(), process.kill)
        timer.start()
        for line in process.stdout:
            write(line)
        status = process.wait()
        timer.cancel()
    return None if status and time.monotonic() >= deadline else status in (0, NO_TESTS)


def run_stage(stage, seconds, out):
    deadline, lock = time.monotonic() + seconds, threading.Lock()
    with (out / f"{stage.name}.log").open("w", encoding="utf-8", buffering=1) as log:

        def write(line):
            with lock:
                log.write(line)
                if " PASSED " not in line and " SKIPPED " not in line:
                    print(line, end="", flush=True)

        with ThreadPoolExecutor(len(stage.commands)) as pool:
            passed = list(pool.map(lambda command: run_command(command, deadline, write), stage.commands))
    return "failed" if False in passed else "out of time" if None in passed else "passed"


def run_stages(stages, deadline, out, on_gpu):
    """Returns whether all went well. `summary.json` is rewritten after each stage."""
    results = {stage.name: {"result": "not run"} for stage in stages}
    for stage in stages:
        started = time.monotonic()
        print(f"\n=== {stage.name}, with {max(0, deadline - started):.0f} s left", flush=True)
        result = run_stage(stage, (deadline - started) * stage.share, out)
        results[stage.name] = {"result": result, "seconds": round(time.monotonic() - started)}
        summary = {"schema_version": 1, "gpu": on_gpu, "stages": results}
        (out / "summary.json").write_text(json.dumps(summary, indent=2))

    print(f"\n=== {'On a GPU' if on_gpu else 'A rehearsal: no GPU was used'}. The results are in {out}")
    for name, each in results.items():
        print(f"{name:14} {each['result']:12} {each['seconds']:4} s")
    allowed = {False: ["passed"], True: ["passed", "out of time"]}
    return all(results[stage.name]["result"] in allowed[stage.extra] for stage in stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="a folder for results (default: gpu-check)")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit (default: 9)")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.minutes * 60 - 5  # a killed process takes a moment to go
    out, on_gpu = arguments.out.resolve(), has_gpu()
    out.mkdir(parents=True, exist_ok=True)
    stages = plan(on_gpu, out)
    for stage in stages:  # an earlier run's figures must not pass for this one's
        (out / f"{stage.name}.json").unlink(missing_ok=True)
    return 0 if run_stages(stages, deadline, out, on_gpu) else 1


if __name__ == "__main__":
    sys.exit(main())
