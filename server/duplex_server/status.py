"""How a server stands, for `/health`, `/ready` and `/metrics`. With several front ends, it is all theirs together."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from duplex import DuplexError
from duplex.core.stats import CoreSnapshot, Histogram
from duplex.scheduler.admission import RETRY_AFTER_S
from duplex.system.channel import ask
from duplex.system.process import Health
from duplex.system.threads import is_out_of_threads
from duplex_server.gateway import Gateway
from duplex_server.siblings import SUPERVISOR

Tally = Counter[tuple[str, ...]]  # by a metric's name and then its labels' values. Two processes' tallies add up
GAUGES = (
    "calls",
    "parked_calls",
    "connections",
    "queued_replies",
    "pages",
    "pages_used",
    "process_down",
    "server_down",
)
RECENT_STEPS = 64  # of each front end's own core


class Status(NamedTuple):
    """Of one front end, with its own core if it has one."""

    tally: Tally
    fullness: float
    refusal: DuplexError | None
    health: list[Health]  # of its own children
    failed: bool  # only a restart will help
    steps: list[tuple[int, float]]  # recent ones' rows and seconds

    @property
    def takes_calls(self) -> bool:
        return self.refusal is None

    def as_heard(self, lately: bool) -> "Status":
        slow = DuplexError("recovering", "A front end is not answering.", RETRY_AFTER_S)
        return self if lately else self._replace(fullness=1, refusal=slow)


class Whole(NamedTuple):
    """What the supervisor knows of the rest of the server."""

    front_ends: Sequence[Status] = ()
    retired: Tally = Counter()  # noqa: RUF012
    health: Sequence[Health] = ()
    pids: Sequence[int] = ()


def own_status(gateway: Gateway) -> Status:
    runtime = gateway.runtime
    now, room, tally = runtime.worker.snapshot(), gateway.room(), Tally()
    tally["connections",], tally["late_frames",] = gateway.connections, now.stats.late_frames
    for name, values in (("calls", now.calls), ("backend_failures", runtime.failures), ("refusals", gateway.refusals)):
        tally.update({(name, label): value for label, value in values.items()})
    for stage, histogram in now.stats.reply_seconds.items():
        tally.update(_buckets(histogram, "reply_seconds", stage))
    agent = runtime.agent_stats
    tally.update({("tokens", kind): count for kind, count in agent.tokens.items()})
    tally.update({("tool_calls", *labels): count for labels, count in agent.tool_calls.items()})
    for tool, histogram in agent.tool_seconds.items():
        tally.update(_buckets(histogram, "tool_seconds", tool))
    for kind, servers in runtime.servers.items():
        for index, server in enumerate(servers):
            tally["server_down", kind, str(index)] = server.is_down
            tally["server_failures", kind, str(index)] = server.failures
    own_cores = [] if runtime.shares_cores else now.cores
    _add_cores(tally, own_cores)
    steps = [step for core in own_cores for step in list(core.stats.recent_steps)[-RECENT_STEPS:]]
    failed = bool(runtime.runner.failure and not gateway.draining) or is_out_of_threads()
    return Status(tally, room.fullness, room.refusal, runtime.own_health, failed, steps)


async def whole_status(gateway: Gateway) -> tuple[Status, Sequence[int]]:
    """Of the whole server, and the ids of its other processes."""
    folder, runtime = gateway.siblings.folder, gateway.runtime
    rest: Whole = await ask(folder / SUPERVISOR, "whole", gateway.name) if folder else Whole()
    parts, tally = [own_status(gateway), *rest.front_ends], rest.retired.copy()
    for part in parts:
        tally.update(part.tally)
    _add_cores(tally, cores := runtime.worker.snapshot().cores if runtime.shares_cores else [])
    health = [*rest.health, *(each for part in parts for each in part.health)]
    for each in health:
        tally.update({("process_down", each.role): each.recovering, ("process_restarts", each.role): each.restarts})
    refusal = parts[0].refusal if gateway.draining or not any(part.takes_calls for part in parts) else None
    fullness = sum(part.fullness for part in parts) / len(parts)
    failed = any(part.failed for part in parts) or any(each.essential and each.hopeless for each in health)
    steps = [step for steps in (*(p.steps for p in parts), *(c.stats.recent_steps for c in cores)) for step in steps]
    return Status(tally, fullness, refusal, health, failed, steps), rest.pids


def counters_of(tally: Tally) -> Tally:
    """What stays counted after its process has gone."""
    return Tally({key: value for key, value in tally.items() if key[0] not in GAUGES})


def _add_cores(tally: Tally, cores: Iterable[CoreSnapshot]) -> None:
    for core in cores:
        stats = core.stats
        counts = {"parked_calls": core.parked_calls, "queued_replies": core.queued_replies, "frames": stats.frames}
        counts |= {"prefix_hits": core.prefix_hits, "cache_drops": core.drops}
        tally.update({(name,): count for name, count in counts.items()})
        for name, values in (("pages", core.pages), ("pages_used", core.pages_used), ("model_seconds", stats.seconds)):
            tally.update({(name, "listen" if label == "encode" else label): value for label, value in values.items()})
        tally.update(_buckets(stats.step_seconds, "step_seconds") | _buckets(stats.batch_sizes, "batch_size"))


def _buckets(histogram: Histogram, *key: str) -> dict[tuple[str, ...], float]:
    """The last part of each key is a bucket's bound, or "sum"."""
    counts = [*itertools.accumulate(histogram.counts), histogram.total]
    return {(*key, bound): n for bound, n in zip([*map(str, histogram.bounds), "+Inf", "sum"], counts, strict=True)}
