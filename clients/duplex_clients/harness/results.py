"""A run's results, as the JSON that is saved: measures, verdict, and what the report draws."""

import datetime
import itertools
import json
import math
import os
import platform
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from duplex import DuplexError, __version__
from duplex.events import STAGES
from duplex.streaming.client import endpoint
from duplex.system.textfile import read_text
from duplex_clients.harness.load import Load, dialect_for
from duplex_clients.harness.measures import Felt, measure
from duplex_clients.harness.scenarios import SCENARIOS, Scenario
from duplex_clients.harness.trace import Trace
from duplex_clients.harness.validation import faults

SCHEMA_VERSION = 1
TIMES = {  # in milliseconds
    "ready_ms": "Time to ready",
    "frame_latency_ms": "Frame latency",
    "server_queue_ms": "Frame latency in the server's queue",
    "server_compute_ms": "Frame latency in the model",
    "transit_ms": "Frame latency in sockets and the network",
    "drift_ms": "Drift over a call",
    "reply_ms": "End of speech to reply",
    "stop_ms": "Speech onset to silence",
    "harness_lateness_ms": "The harness's own lateness",
}
MEASURES = (*TIMES, "underruns_per_call")
COUNTS = ("underruns", "false_interruptions", "missed_interruptions", "missed_replies")
STATISTICS = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
MAX_LATENESS_MS = 20.0  # at p99
CHART_POINTS = 120
TIMELINE_S = 60

Results = dict[str, Any]


def summary(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    figures = np.percentile(values, list(STATISTICS.values()), method="higher").round(1).tolist()
    return {**dict(zip(STATISTICS, figures, strict=True)), "samples": len(values)}


def collect(load: Load, traces: list[Trace]) -> Results:
    scenario, dialect = SCENARIOS[load.scenario], dialect_for(load.url)
    felt = [measure(trace, load.playout_ms, scenario, dialect.has_turn_events) for trace in traces]
    samples = {key: [value for each in felt for value in each.samples[key]] for key in MEASURES}
    found = [faults(trace, scenario, dialect.has_turn_events) for trace in traces]
    address = urlsplit(endpoint(load.url, dialect.path))
    settings = {name: getattr(load, name) for name in ("scenario", "sessions", "duration_s", "playout_ms", "seed")}
    return {
        "schema_version": SCHEMA_VERSION,
        "duplex_version": __version__,
        "finished_at": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "machine": {"platform": platform.platform(), "python": platform.python_version(), "cores": os.cpu_count()},
        # The URL's query and password are left out, since they can hold a key.
        "settings": {"url": f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}", **settings},
        "server": next((trace.server for trace in traces if trace.server), {}),
        "calls": len(traces),
        "failed_calls": sum(map(bool, found)),
        "faults": dict(Counter(fault for each in found for fault in sorted(each)).most_common(20)),
        **{key: summary(values) for key, values in samples.items()},
        **{key: sum(each.counts[key] for each in felt) for key in COUNTS},
        "reply_stages_ms": _stages(traces),
        "judged": _judged(scenario, traces),
        "charts": _charts(traces, felt, samples),
    }


def _stages(traces: list[Trace]) -> Results:
    """A reply that skipped a stage spent 0 ms in it."""
    replies = [stages for trace in traces for stages in trace.stages.values()]
    names = [name for name in STAGES if any(name in stages for stages in replies)]
    return {name: summary([stages.get(name, 0) for stages in replies]) for name in names}


def _judged(scenario: Scenario, traces: list[Trace]) -> list[str]:
    """The counts that this run could have raised. The others are 0 whatever the server did."""
    interrupts = any(mark.purpose == "interruption" for trace in traces for mark in trace.marks)
    could = (
        True,
        scenario.takes_turns,
        interrupts,
        any(trace.ready and scenario.expects_replies(trace) for trace in traces),
    )
    return list(itertools.compress(COUNTS, could))


def _charts(traces: list[Trace], felt: list[Felt], samples: dict[str, list[float]]) -> Results:
    """They show frame latency, or for a protocol without frames, the time to reply."""
    start = min(trace.dialled for trace in traces)
    timed = [pair for each in felt for pair in each.latencies]
    shown = "frame_latency_ms" if timed else "reply_ms"
    timed = timed or [pair for each in felt for pair in each.replies]
    step = max(1, math.ceil((max((at for at, _ in timed), default=start) - start) / CHART_POINTS))
    readies = np.sort([trace.ready for trace in traces if trace.ready is not None])
    ends = np.sort([trace.ended or math.inf for trace in traces if trace.ready is not None])
    times = [at for at, _ in timed]
    over_time, by_callers = defaultdict(list), defaultdict(list)
    for (at, ms), callers in zip(timed, (readies.searchsorted(times) - ends.searchsorted(times)).tolist(), strict=True):
        over_time[int((at - start) / step) * step].append(ms)
        by_callers[callers].append(ms)
    return {
        "measure": shown,
        "over_time": [[second, summary(values)] for second, values in sorted(over_time.items())],
        "by_callers": [[callers, summary(values)] for callers, values in sorted(by_callers.items())],
        "percentiles": {
            key: np.percentile(each, range(101)).round(1).tolist() for key, each in samples.items() if each
        },
        "timeline": _timeline(traces[0], felt[0]),
    }


def _timeline(trace: Trace, felt: Felt) -> Results:
    zero = trace.ready or trace.dialled
    length = min(TIMELINE_S, (trace.ended or zero) - zero)

    def clipped(start: float, end: float) -> list[float]:
        return [round(min(length, at - zero), 3) for at in (start, end)]

    return {
        "seconds": round(length, 3),
        "user": [[*clipped(mark.start, mark.end), mark.purpose] for mark in trace.marks if mark.start - zero < length],
        "agent": [clipped(start, end) for start, end in felt.sounds if start - zero < length],
        "events": [[round(at - zero, 3), event.kind] for at, event, _ in trace.boundaries[:200] if at - zero < length],
    }


def value_at(results: Results, key: str) -> float | None:
    """`key` is a count's name, or such as "frame_latency_ms.p99"."""
    name, _, statistic = key.partition(".")
    value = results.get(name)
    value = value.get(statistic) if isinstance(value, dict) else value
    return value if isinstance(value, int | float) and abs(value) < 1e15 else None


def judge(results: Results, limits: Mapping[str, float]) -> Results:
    """The results with a verdict: "pass", "fail", or "invalid" if the harness itself fell behind."""
    reasons = [f"{count} of {results['calls']} calls: {fault}" for fault, count in results["faults"].items()]
    for key, limit in limits.items():
        value = value_at(results, key)
        if value is None:
            reasons.append(f"{key} has a limit, and this run did not measure it")
        elif value > limit:
            reasons.append(f"{key} is {value:g}, over the limit of {limit:g}")
    if SCENARIOS[results["settings"]["scenario"]].takes_turns and not results["reply_ms"] and not reasons:
        reasons.append("no reply was heard: the run is too short, or the agent never speaks or never stops")
    repeat = results.get("determinism") or {}
    if repeat.get("required") and repeat["agreeing_frames"] < repeat["frames"]:
        call = "the server claims batch_invariant, and a seeded" if repeat.get("exact") else "a greedy float32"
        reasons.append(f"{call} call differed under load from frame {repeat['agreeing_frames']}")
    verdict = "fail" if reasons else "pass"
    if (lateness := value_at(results, "harness_lateness_ms.p99") or 0) > MAX_LATENESS_MS:
        verdict = "invalid"
        reasons.insert(0, f"the harness could not keep pace ({lateness:g} ms late at p99): give it a core of its own")
    return {**results, "limits": dict(limits), "verdict": verdict, "reasons": reasons}


def read_results(path: Path) -> Results:
    try:
        results = json.loads(read_text(path))
    except (ValueError, RecursionError):
        results = None
    if not isinstance(results, dict) or type(results.get("schema_version")) is not int:
        raise DuplexError("invalid_file", f"{path} is not a file that `duplex bench --json` wrote.")
    if results["schema_version"] > SCHEMA_VERSION:
        raise DuplexError("invalid_file", f"{path} was written by a later version of Duplex. Upgrade to read it.")
    return results


def regressions(results: Results, baseline: Results) -> list[str]:
    """Counts that rose, and times that rose by more than noise: a tenth, and 5 ms."""
    times = [f"{name}.{p}" for name in TIMES if "harness" not in name for p in ("p50", "p99")]
    found = []
    for key in (*times, "failed_calls", *COUNTS):
        old, new = value_at(baseline, key), value_at(results, key)
        if old is not None and new is not None and new - old > (max(5, abs(old) / 10) if key in times else 0):
            found.append(f"{key} rose from {old:g} to {new:g}")
    old, new = value_at(baseline, "capacity"), value_at(results, "capacity")
    if old is not None and new is not None and new < old:
        found.append(f"capacity fell from {old:g} to {new:g}")
    return found
