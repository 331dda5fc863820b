"""Results in words and rows, for the terminal and for the report."""

import re

from duplex_clients.harness.results import COUNTS, MAX_LATENESS_MS, STATISTICS, TIMES, Results, value_at
from duplex_clients.terminal import aligned, printable

STAGE_NAMES = {
    "endpointing": "deciding that the turn ended",
    "queue": "waiting for the engine",
    "transcription": "transcribing",
    "floor": "finishing earlier speech",
    "app": "in the app",
    "knowledge": "searching",
    "chat": "in the chat model",
    "tools": "in tools",
    "voice": "making the first sound",
    "total": "in all",
}

LEAST_SAMPLES = {"p95": 20, "p99": 100}  # with fewer, that percentile is merely the worst of them

Table = list[list[str]]  # the first row is the header


def is_known(figures: object, statistic: str) -> bool:
    return not isinstance(figures, dict) or figures["samples"] >= LEAST_SAMPLES.get(statistic, 0)


def in_words(key: str) -> str:
    name, _, statistic = key.partition(".")
    label = TIMES.get(name) or name.replace("_", " ").capitalize()
    return label + {"": "", "max": " at worst"}.get(statistic, f" at {statistic}")


def with_unit(key: str, value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0") + " ms" * (key.partition(".")[0] in TIMES)


def plainly(line: str, results: Results | None = None) -> str:
    """A saved reason or regression opens with its key, for programs. People get words and units."""
    key, _, rest = line.partition(" ")
    name, _, statistic = key.partition(".")
    if name not in (*TIMES, *COUNTS, "failed_calls", "capacity"):
        return line
    if results and not is_known(results.get(name), statistic):
        key = f"{name}.max"
    return f"{in_words(key)} " + re.sub(r"-?\d[\d.e+]*", lambda number: with_unit(key, float(number[0])), rest)


def headline(results: Results) -> str:
    settings, model = results["settings"], results["server"].get("model")
    callers = f"{settings['sessions']} caller{'s' * (settings['sessions'] != 1)}"
    return f"{callers}, {settings['scenario']}, {settings['duration_s']:g} s, on {settings['url']}" + (
        f" ({model})" if model else ""
    )


def verdict(results: Results) -> str:
    """A pass says no more than its limits did."""
    caveats = []
    if count := len(results.get("regressions", ())):
        caveats.append(f"{count} regression{'s' * (count != 1)}")
    if not any(key.partition(".")[0] in TIMES for key in results["limits"]):
        caveats.append("no limit set on delay")
    passed = results["verdict"] == "pass"
    return f"pass, with {' and '.join(caveats)}" if passed and caveats else str(results["verdict"])


def times(results: Results) -> Table:
    def row(label: str, figures: dict[str, float], limit: str) -> list[str]:
        return [label, *(f"{figures[p]:.1f}" if is_known(figures, p) else "-" for p in STATISTICS), limit]

    table = [["Milliseconds", *STATISTICS, "limit"]]
    for key, label in TIMES.items():
        if results[key]:
            part = label.startswith(f"{TIMES['frame_latency_ms']} in")
            limits = [
                f"{p} {results['limits'][f'{key}.{p}']:g}" for p in STATISTICS if f"{key}.{p}" in results["limits"]
            ]
            limits += [f"p99 {MAX_LATENESS_MS:g}"] * (key == "harness_lateness_ms")
            name = f" {label.removeprefix(TIMES['frame_latency_ms'])}" if part else label
            table.append(row(name, results[key], ", ".join(limits) or ("" if part else "none")))
    if stages := results.get("reply_stages_ms"):
        table.append(["A reply's stages, by the server", *[""] * (len(STATISTICS) + 1)])
        table += [row(f"  {STAGE_NAMES[stage]}", figures, "") for stage, figures in stages.items()]
    return table


def counts(results: Results) -> Table:
    table = [["Counts", "count", "limit"], [_failed_calls(results), str(results["failed_calls"]), "0"]]
    if results["reply_ms"]:
        table.append(["Replies heard", str(results["reply_ms"]["samples"]), ""])
    for key in COUNTS:
        limit = f"{results['limits'][key]:g}" if key in results["limits"] else "none"
        judged = key in results.get("judged", COUNTS)
        table.append([in_words(key), *([str(results[key]), limit] if judged else ["not judged", ""])])
        if key == "underruns" and results[key] and results["underruns_per_call"]:
            table.append(["  in the worst call", f"{results['underruns_per_call']['max']:g}", ""])
    return table


def _failed_calls(results: Results) -> str:
    return f"Failed calls, of {results['calls']}"


def failed_rows(results: Results) -> set[str]:
    """The labels of the rows that are over their limits."""
    limits = {**results["limits"], "harness_lateness_ms.p99": MAX_LATENESS_MS}
    over = {in_words(key.partition(".")[0]) for key, limit in limits.items() if (value_at(results, key) or 0) > limit}
    return over | ({_failed_calls(results)} if results["failed_calls"] else set())


def findings(results: Results) -> list[str]:
    lines = []
    if any("-" in row for row in times(results)):
        lines.append(
            "A dash means too few samples: p95 takes 20, and p99 takes 100. A limit on one applies to the max."
        )
    if repeat := results.get("determinism"):
        call = "Bit for bit, a seeded" if repeat.get("exact") else "A greedy"
        lines.append(
            f"{call} call gave the same first {repeat['agreeing_frames']} of {repeat['frames']} frames under load."
            if repeat["checked"]
            else f"Determinism was not checked. {repeat['reason']}"
        )
    if "capacity" in results:
        lines.append(f"Capacity: {'at least ' * results['capacity_is_lower_bound']}{results['capacity']} callers.")
        lines += [
            f"With {run['sessions']}: {plainly(run['reasons'][0])}"
            for run in results["search"]
            if run["sessions"] == results["capacity"] + 1
        ]
    if "regressions" in results:
        lines += [f"Regression: {plainly(each, results)}." for each in results["regressions"]] or [
            "No regressions against the baseline."
        ]
        if not results["same_settings_as_baseline"]:
            lines.append("The baseline was run with other settings.")
    return lines


def for_terminal(results: Results) -> str:
    word, comma, caveats = verdict(results).partition(",")
    lines = [headline(results), "", *aligned(times(results)), "", *aligned(counts(results)), "", *findings(results)]
    lines += [word.upper() + comma + caveats, *(f"  {plainly(reason, results)}" for reason in results["reasons"])]
    return "\n".join(map(printable, lines))
