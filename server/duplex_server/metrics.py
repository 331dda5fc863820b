"""A server's status as Prometheus metrics. They are put together when scraped, and cost the worker nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from duplex_server.status import GAUGES, Status

METRICS = {  # each one's meaning, and then its labels
    "calls": ("Calls, by turn state", "state"),
    "parked_calls": ("Calls with pages in host memory",),
    "connections": ("Open WebSockets and WebRTC calls",),
    "queued_replies": ("Replies that wait for time or memory",),
    "process_down": ("0 while a child process is being replaced", "role"),
    "process_restarts": ("Child processes replaced", "role"),
    "server_down": ("0 while a backend's server is down", "backend", "server"),
    "server_failures": ("Requests that failed", "backend", "server"),
    "backend_failures": ("Failures that reached a call", "backend"),
    "pages_used": ("Cache pages in use", "place"),
    "pages": ("Cache pages in all", "place"),
    "frames": ("Frames stepped",),
    "late_frames": ("Real-time frames that missed their deadline",),
    "prefix_hits": ("Persona pages that needed no prefill",),
    "cache_drops": ("Times that a call's pages made way for others",),
    "model_seconds": ("Model time", "work"),
    "refusals": ("Callers turned away", "reason"),
    "tool_calls": ("Calls of tools", "tool", "outcome"),
    "tokens": ("The chat model's tokens. Those that were cached are part of the input", "kind"),
}
HISTOGRAMS = {
    "step_seconds": ("Time of a batched step",),
    "batch_size": ("Calls in a step",),
    "reply_seconds": ("The wait for a reply, by stage", "stage"),
    "tool_seconds": ("Time that a tool took", "tool"),
}
ADDED_UP = ("process_cpu_seconds", "process_resident_memory_bytes")  # over the server's processes


class StatusCollector(Collector):
    def __init__(self, status: Status, other_pids: Sequence[int]) -> None:
        self._status, self._other_pids = status, other_pids

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("duplex_fullness", "0 with no calls, and 1 when full", self._status.fullness)
        values: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        for key, value in self._status.tally.items():
            values[key[0]][key[1:]] = value
        for name, (meaning, *labels) in METRICS.items():
            # What is down adds up over processes, and is shown as what is up.
            kind = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
            family = kind(f"duplex_{name.replace('_down', '_up')}", meaning, labels=labels)
            for key, count in values[name].items():
                family.add_metric(key, float(not count if name.endswith("_down") else count))
            yield family
        for name, (meaning, *labels) in HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"duplex_{name}", meaning, labels=labels)
            by_series: dict[tuple[str, ...], list[tuple[str, float]]] = defaultdict(list)
            for key, count in values[name].items():
                by_series[key[:-1]].append((key[-1], count))
            for series, (*buckets, (_, total)) in by_series.items():
                histogram.add_metric(series, buckets, total)
            yield histogram
        yield from self._processes()

    def _processes(self) -> Iterator[Metric]:
        def collect(pid: int | str) -> list[Metric]:
            return list(ProcessCollector(pid=lambda: pid, registry=CollectorRegistry()).collect())

        others = [family for pid in self._other_pids for family in collect(pid) if family.name in ADDED_UP]
        for family in collect("self"):
            rest = sum(each.samples[0].value for each in others if each.name == family.name)
            family.samples[0] = family.samples[0]._replace(value=family.samples[0].value + rest)
            yield family
