"""`duplex bench`."""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import json
import sys
from pathlib import Path

from duplex import DuplexError
from duplex.frames import FRAME_S
from duplex_clients.cli.flags import add_access_arguments
from duplex_clients.cli.loop import run_fast
from duplex_clients.cli.recordings import replacing
from duplex_clients.cli.values import not_negative, positive
from duplex_clients.harness.capacity import find_capacity
from duplex_clients.harness.dialects import Native
from duplex_clients.harness.load import Load, dialect_for, run_load
from duplex_clients.harness.report import render
from duplex_clients.harness.results import Results, collect, judge, read_results, regressions
from duplex_clients.harness.scenarios import SCENARIOS, Speech
from duplex_clients.harness.text import for_terminal
from duplex_clients.harness.trace import Trace
from duplex_clients.harness.validation import determinism

EXIT_STATUS = {"pass": 0, "fail": 1, "invalid": 3}
LIMITS = {  # each flag's key in the results, and its default
    "--max-frame-p50-ms": ("frame_latency_ms.p50", None),
    "--max-frame-p99-ms": ("frame_latency_ms.p99", None),
    "--max-ready-p99-ms": ("ready_ms.p99", None),
    "--max-drift-ms": ("drift_ms.max", None),
    "--max-reply-p95-ms": ("reply_ms.p95", None),
    "--max-stop-p95-ms": ("stop_ms.p95", None),
    "--max-underruns": ("underruns", None),
    "--max-false-interruptions": ("false_interruptions", 0),
    "--max-missed-interruptions": ("missed_interruptions", 0),
    "--max-missed-replies": ("missed_replies", 0),
}
SETTLE_S = 1.0  # between runs, for the server to notice that the last callers have gone


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 passed, 1 failed, 3 the harness could not keep pace."
    add = parser.add_argument
    add(
        "url",
        metavar="URL",
        help="such as ws://localhost:8998; the path of another route, such as /v1/twilio, picks its protocol",
    )
    add_access_arguments(parser)
    add("--sessions", type=positive(int), default=1, metavar="N", help="callers at once (default: 1)")
    add("--duration", type=positive(float), metavar="S", help="seconds for each caller (default: 30; long: 300)")
    add("--scenario", choices=list(SCENARIOS), default="steady")
    add("--audio", type=Path, nargs="+", default=[], metavar="FILE", help="your own questions, one to a file")
    add("--mode", choices=["duplex", "turn"], help="default: turn for scenarios with turns, else the server's")
    add("--prompt")
    add("--voice", metavar="NAME")
    add("--playout-ms", type=not_negative, default=80, metavar="MS", help="the listener's buffer (default: 80)")
    add("--seed", type=int, default=0, help="of the callers' choices")
    add("--find-capacity", action="store_true", help="search for the most callers that pass, from --sessions up")
    add("--no-determinism", action="store_true", help="do not repeat a call alone and under load")
    add("--baseline", type=Path, metavar="FILE", help="show regressions against an earlier --json")
    add("--json", type=Path, metavar="FILE")
    add("--report", type=Path, metavar="FILE", help="write an HTML page")
    limits = parser.add_argument_group("limits")
    for flag, (key, default) in LIMITS.items():
        shown = key if default is None else f"{key} (default: {default})"
        limits.add_argument(flag, dest=key, type=not_negative, default=default, metavar="N", help=shown)


def run(arguments: argparse.Namespace) -> int:
    baseline = read_results(arguments.baseline) if arguments.baseline else None
    outputs = [path.resolve() for path in (arguments.json, arguments.report) if path]
    if len({*outputs} - {path.resolve() for path in arguments.audio}) < len(outputs):
        raise DuplexError("invalid_option", "--json, --report and --audio must name different files.")
    load = Load(
        arguments.url,
        arguments.scenario,
        arguments.sessions,
        arguments.duration or SCENARIOS[arguments.scenario].duration_s,
        arguments.playout_ms,
        arguments.seed,
        {name: value for name in ("mode", "prompt", "voice") if (value := getattr(arguments, name)) is not None},
        Speech(arguments.audio),
        arguments.api_key,
        arguments.twilio_auth_token,
        arguments.public_url,
    )
    limits = {key: value for key, _ in LIMITS.values() if (value := getattr(arguments, key)) is not None}
    if arguments.find_capacity and all(default is not None or key not in limits for key, default in LIMITS.values()):
        limits["underruns"] = 0  # with no limit on delay, a server that merely never drops a call would be endless

    with contextlib.ExitStack() as files:  # opened first, so that a bad path does not cost a long run
        as_json, as_html = (
            path and files.enter_context(replacing(path)) for path in (arguments.json, arguments.report)
        )
        results = run_fast(_measure(load, limits, arguments.find_capacity, not arguments.no_determinism))
        if baseline:
            results["regressions"] = regressions(results, baseline)
            results["same_settings_as_baseline"] = results["settings"] == baseline.get("settings")
        print(for_terminal(results))
        if as_json:
            as_json.write(json.dumps(results).encode())
        if as_html:
            as_html.write(render(results).encode(errors="replace"))
    return EXIT_STATUS[results["verdict"]]


async def _measure(load: Load, limits: dict[str, float], search: bool, check_determinism: bool) -> Results:
    async def attempt(sessions: int) -> Results:
        this = dataclasses.replace(load, sessions=sessions)

        def progress(traces: list[Trace]) -> None:
            gc.freeze()  # a collection over all that has been recorded would be measured as the server's delay
            _show_progress(this, traces)

        gc.collect()
        gc.freeze()
        traces = await run_load(this, progress)
        gc.unfreeze()
        results = judge(collect(this, traces), limits)
        _status("")
        if search:
            print(f"{sessions} at once: {results['verdict']}", file=sys.stderr)
            await asyncio.sleep(SETTLE_S)
        return results

    results = await (find_capacity(attempt, load.sessions) if search else attempt(load.sessions))
    if check_determinism and dialect_for(load.url) is Native and results["server"].get("mode") == "duplex":
        _status("Repeating a call, alone and under load")
        crowd = dataclasses.replace(load, sessions=results["settings"]["sessions"])
        results = judge({**results, "determinism": await determinism(crowd, results["server"])}, limits)
        _status("")
    return results


def _show_progress(load: Load, traces: list[Trace]) -> None:
    done = sum(len(trace.sent) for trace in traces) * FRAME_S / (load.sessions * load.duration_s)
    live, failed = sum(trace.ended is None for trace in traces), sum(bool(trace.failure) for trace in traces)
    _status(
        f"{min(done, 1):4.0%}  {live} calls live, {failed} failed, {sum(len(t.outputs) for t in traces)} frames heard"
    )


def _status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
