"""Results as one HTML page, with its charts drawn in SVG and no script."""

import math
from collections.abc import Sequence
from html import escape

from duplex_clients.harness.results import TIMES, Results
from duplex_clients.harness.text import (
    Table,
    counts,
    failed_rows,
    findings,
    headline,
    is_known,
    plainly,
    times,
    verdict,
)

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 210, 46, 14, 12, 40
STYLE = """
:root { color-scheme: light dark; --a: #08776f; --b: #5b49d6; --bad: #b3261e; --wary: #8a5a00; --line: #8884; }
@media (prefers-color-scheme: dark) { :root { --a: #45d3c5; --b: #a99dff; --bad: #ff8f86; --wary: #f0b849; } }
body { max-width: 960px; margin: 32px auto; padding: 0 16px; font: 15px/1.5 system-ui, sans-serif; }
h1 { margin: 0; font-size: 24px; } h2 { margin: 24px 0 4px; font-size: 16px; }
p, li { margin: 4px 0; overflow-wrap: anywhere; }
.pass { color: var(--a); } .fail, .invalid { color: var(--bad); } .wary { color: var(--wary); }
small { opacity: .85; } .wide { overflow-x: auto; } .wide svg { min-width: 720px; }
table { width: 100%; margin: 16px 0; border-collapse: collapse; font-variant-numeric: tabular-nums; }
td, th { padding: 4px 8px; border-bottom: 1px solid var(--line); text-align: right; }
:is(td, th):first-child { text-align: left; } td.part { padding-left: 20px; }
tr.fail { background: color-mix(in srgb, var(--bad) 10%, transparent); font-weight: 600; }
@media (max-width: 480px) { table { font-size: 13px; } td, th { padding: 4px 3px; } td.part { padding-left: 12px; } }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); column-gap: 32px; }
svg { width: 100%; } text { fill: currentColor; font-size: 12px; } line { stroke: var(--line); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; } circle, rect { fill: currentColor; }
.s0 { color: var(--a); } .s1 { color: var(--b); }
"""

Points = Sequence[tuple[float, float]]


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that cover the range."""
    rough = max(high - low, 1) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = max(1, next(size * power for size in (1, 2, 5, 10) if size * power >= rough))
    return [
        i * step for i in range(math.floor(low / step), max(math.ceil(high / step), math.floor(low / step) + 1) + 1)
    ]


def _chart(title: str, x_label: str, series: dict[str, Points]) -> str:
    everything = [point for points in series.values() for point in points]
    if not everything:
        return ""
    xs, ys = (_ticks(min(0, *values), max(values)) for values in zip(*everything, strict=True))

    def x(value: float) -> float:
        return round(LEFT + (value - xs[0]) / (xs[-1] - xs[0]) * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (value - ys[0]) / (ys[-1] - ys[0]) * (HEIGHT - TOP - BOTTOM), 1)

    parts = [f'<text x="{(WIDTH + LEFT) / 2}" y="{HEIGHT - 6}" text-anchor="middle">{x_label}</text>']
    parts += [f'<text x="{x(t)}" y="{HEIGHT - BOTTOM + 16}" text-anchor="middle">{t:g}</text>' for t in xs]
    for tick in ys:
        parts.append(f'<line x1="{LEFT}" x2="{WIDTH - RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:g}</text>')
    for i, points in enumerate(series.values()):
        parts.append(f'<polyline class="s{i}" points="{" ".join(f"{x(a)},{y(b)}" for a, b in points)}"/>')
        parts += [f'<circle class="s{i}" cx="{x(a)}" cy="{y(b)}" r="3"/>' for a, b in points if len(points) < 25]
    legend = " ".join(f'<small class="s{i}">● {name}</small>' for i, name in enumerate(series) if name)
    return f'<div><h2>{title} {legend}</h2><svg viewBox="0 0 {WIDTH} {HEIGHT}">{"".join(parts)}</svg></div>'


def _timeline(timeline: Results) -> str:
    width, seconds = 2 * WIDTH, max(timeline["seconds"], 1)

    def x(at: float) -> float:
        return round(60 + at / seconds * (width - 80), 1)

    parts = []
    for lane, (name, spans) in enumerate((("Caller", timeline["user"]), ("Agent", timeline["agent"]))):
        parts.append(f'<text x="0" y="{32 + 44 * lane}">{name}</text>')
        parts += [
            f'<rect class="s{lane}" x="{x(start)}" y="{16 + 44 * lane}" width="{max(1, x(end) - x(start)):.1f}" '
            f'height="24" rx="3" opacity=".75"><title>{start:.2f} to {end:.2f} s {" ".join(purpose)}</title></rect>'
            for start, end, *purpose in spans
        ]
    for at, kind in timeline["events"]:
        lane = int(not kind.startswith(("user", "back")))
        parts.append(
            f'<rect class="{"fail" if kind == "interrupted" else ""}" x="{x(at) + 2 * (kind == "interrupted")}" '
            f'y="{10 + 44 * lane}" width="2" height="36"><title>{escape(kind)} at {at:.2f} s</title></rect>'
        )
    parts += [
        f'<text x="{x(t)}" y="112" text-anchor="middle">{t:g} s</text>' for t in _ticks(0, seconds) if t <= seconds
    ]
    key = "Bars are sound, as spoken and as played. Lines show when turn events arrived; red is an interruption."
    drawing = f'<div class="wide"><svg viewBox="0 0 {width} 120">{"".join(parts)}</svg></div>'
    return f"<h2>The first call</h2><small>{key}</small>{drawing}"


def _table(table: Table, failed: set[str]) -> str:
    rows = [f"<tr>{''.join(f'<th>{cell}</th>' for cell in table[0])}</tr>"]
    for label, *cells in table[1:]:
        first = f'<td class="{"part" * label.startswith(" ")}">{escape(label)}{": failed" * (label in failed)}</td>'
        rest = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        rows.append(f'<tr class="{"fail" * (label in failed)}">{first}{rest}</tr>')
    return f"<table>{''.join(rows)}</table>"


def render(results: Results) -> str:
    charts, outcome, machine = results["charts"], verdict(results), results["machine"]
    name, failed = TIMES[charts["measure"]], failed_rows(results)

    def spread(key: str) -> dict[str, Points]:
        high = "p99" if all(is_known(each, "p99") for _, each in charts[key]) else "max"
        return {statistic: [(at, each[statistic]) for at, each in charts[key]] for statistic in ("p50", high)}

    drawn = [_chart(f"{name} over time, ms", "seconds", spread("over_time"))]
    drawn.append(_chart(f"{name} by callers, ms", "callers", spread("by_callers")))
    for key in ("frame_latency_ms", "reply_ms", "stop_ms", "ready_ms"):
        points = list(enumerate(charts["percentiles"].get(key, [])))
        if is_known(results[key], "p99"):
            drawn.append(_chart(f"{TIMES[key]}, ms", "percentile", {"": points}))
        else:  # too few for percentiles, so take the point that is nearest to each sample
            last = results[key]["samples"] - 1
            ranked = [(rank + 1, points[round(100 * rank / max(last, 1))][1]) for rank in range(last + 1)]
            drawn.append(_chart(f"{TIMES[key]}, ms", "each sample, from the quickest", {"": ranked}))
    about = f"{results['finished_at']} · playout buffer {results['settings']['playout_ms']:g} ms · "
    about += f"Duplex {results['duplex_version']} on {machine['platform']}, {machine['cores']} cores"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Latency report</title><style>{STYLE}</style>
<h1>Latency report: <span class="{"wary" if "," in outcome else outcome}">{outcome}</span></h1>
<p>{escape(headline(results))}<br><small>{escape(about)}</small></p>
<ul>{"".join(f'<li class="fail">{escape(plainly(reason, results))}</li>' for reason in results["reasons"])}
{"".join(f"<li>{escape(line)}</li>" for line in findings(results))}</ul>
{_table(times(results), failed)}{_table(counts(results), failed)}
{_timeline(charts["timeline"])}
<div class="charts">{"".join(drawn)}</div>
</html>
"""
