"""All of a server's CPU time for each frame of 100 callers on a model that costs nothing: a baseline's over ours.

git worktree add ../released 1466903 && python -m benchmarks.host ../released
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[1]
WARM_UP_S = 4


def in_checkout(folder, *arguments, **options):
    path = os.pathsep.join(str(Path(folder).resolve() / each) for each in ("", "server", "clients"))
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, "ANY_HOST_LOAD": "1"},
        **options,
    )


@contextlib.contextmanager
def stopped_after(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def seconds_per_frame(checkout, callers, seconds, *flags):
    """Silero is on, and the callers are our own harness's, whichever server is measured."""
    flags = ["serve", "--port=0", "--max-sessions=512", "--detector=silero", "--log-level=warning", *flags]
    with stopped_after(
        in_checkout(checkout, "tests.support.scripted_cli", *flags, stderr=subprocess.PIPE, text=True)
    ) as server:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\w.:]+", line)))

        def reading():
            processes = [first := psutil.Process(server.pid), *first.children(recursive=True)]
            metrics, cpu_s = httpx.get(f"{url}/metrics").text, sum(sum(each.cpu_times()[:2]) for each in processes)
            return cpu_s, float(re.search(r"^duplex_frames_total (\S+)", metrics, re.MULTILINE)[1])

        flags = ["bench", url, f"--sessions={callers}", f"--duration={seconds + 3 * WARM_UP_S}", "--no-determinism"]
        with stopped_after(in_checkout(ROOT, "duplex_clients", *flags, stdout=subprocess.DEVNULL)):
            deadline = time.monotonic() + 30
            while (calls := httpx.get(f"{url}/health").json()["calls"]) < callers:
                assert time.monotonic() < deadline, f"only {calls} callers were admitted"
                time.sleep(0.2)
            time.sleep(WARM_UP_S / 2)
            before = reading()
            time.sleep(seconds)
            after = reading()
    return (after[0] - before[0]) / (after[1] - before[1])


def time_host(baseline, rounds=3, callers=100, seconds=12, frontends=1):
    """Each round's seconds for the baseline, and for us."""
    sides = (baseline, []), (ROOT, [f"--frontends={frontends}"] if frontends else [])
    pairs = [[seconds_per_frame(each, callers, seconds, *flags) for each, flags in sides] for _ in range(rounds)]
    return tuple(map(list, zip(*pairs, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--callers", type=int, default=100, help="fewer, if that many fill a core of this machine")
    parser.add_argument(
        "--frontends", type=int, default=1, help="ours has a core process and so many; 0 for one process"
    )
    arguments = parser.parse_args()
    theirs, ours = time_host(arguments.baseline, arguments.rounds, arguments.callers, frontends=arguments.frontends)
    for name, times in (("baseline", theirs), ("ours", ours)):
        print(f"{name:9}", ", ".join(f"{each * 1e6:.0f}" for each in times), "µs a frame")
    print(f"host_ratio {statistics.median(theirs) / statistics.median(ours):.2f}")
