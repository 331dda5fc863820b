"""Prometheus metrics. They are read from the engine when scraped, and cost the worker nothing."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from duplex.core.stats import Histogram
from duplex_server.gateway import Gateway


class EngineCollector(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        now = self._gateway.runtime.worker.snapshot()
        core, stats = now.core, now.core.stats
        yield _labelled(GaugeMetricFamily("duplex_calls", "Calls, by turn state", labels=["state"]), now.calls)
        yield GaugeMetricFamily("duplex_parked_calls", "Calls with pages in host memory", core.parked_calls)
        yield GaugeMetricFamily("duplex_connections", "Open WebSockets and WebRTC calls", self._gateway.connections)
        yield GaugeMetricFamily("duplex_fullness", "0 with no calls, and 1 when full", self._gateway.room().fullness)
        yield GaugeMetricFamily("duplex_queued_replies", "Replies that wait for time or memory", core.queued_replies)
        processes = self._gateway.runtime.health
        up = GaugeMetricFamily("duplex_process_up", "0 while a child process is being replaced", labels=["role"])
        yield _labelled(up, {each.role: not each.recovering for each in processes})
        restarts = CounterMetricFamily("duplex_process_restarts", "Child processes replaced", labels=["role"])
        yield _labelled(restarts, {each.role: each.restarts for each in processes})
        servers = {
            (kind, str(at)): each for kind, of in self._gateway.runtime.servers.items() for at, each in enumerate(of)
        }
        up = GaugeMetricFamily("duplex_server_up", "0 while a backend's server is down", labels=["backend", "server"])
        for labels, server in servers.items():
            up.add_metric(labels, not server.is_down)
        yield up
        failures = CounterMetricFamily("duplex_server_failures", "Requests that failed", labels=["backend", "server"])
        for labels, server in servers.items():
            failures.add_metric(labels, server.failures)
        yield failures
        failed = CounterMetricFamily("duplex_backend_failures", "Failures that reached a call", labels=["backend"])
        yield _labelled(failed, self._gateway.runtime.failures)
        yield _labelled(GaugeMetricFamily("duplex_pages_used", "Cache pages in use", labels=["place"]), core.pages_used)
        yield _labelled(GaugeMetricFamily("duplex_pages", "Cache pages in all", labels=["place"]), core.pages)

        yield _histogram("duplex_step_seconds", "Time of a batched step", stats.step_seconds)
        yield _histogram("duplex_batch_size", "Calls in a step", stats.batch_sizes)
        replies = HistogramMetricFamily("duplex_reply_seconds", "The wait for a reply, by stage", labels=["stage"])
        for stage, histogram in now.stats.reply_seconds.items():
            replies.add_metric([stage], _buckets(histogram), histogram.total)
        yield replies
        yield CounterMetricFamily("duplex_frames", "Frames stepped", stats.frames)
        yield CounterMetricFamily(
            "duplex_late_frames", "Real-time frames that missed their deadline", now.stats.late_frames
        )
        yield CounterMetricFamily("duplex_prefix_hits", "Persona pages that needed no prefill", core.prefix_hits)
        yield CounterMetricFamily("duplex_cache_drops", "Times that a call's pages made way for others", core.drops)
        seconds = {"listen" if work == "encode" else work: spent for work, spent in stats.seconds.items()}
        yield _labelled(CounterMetricFamily("duplex_model_seconds", "Model time", labels=["work"]), seconds)
        refusals = self._gateway.refusals
        yield _labelled(CounterMetricFamily("duplex_refusals", "Callers turned away", labels=["reason"]), refusals)


def _labelled(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], float(value))
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    return HistogramMetricFamily(name, meaning, buckets=_buckets(histogram), sum_value=histogram.total)


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    return list(zip([*map(str, histogram.bounds), "+Inf"], itertools.accumulate(histogram.counts), strict=True))
