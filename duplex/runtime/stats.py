"""Counts of how the calls have fared. The worker and the calls' observers write them, and anyone may read."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from duplex.core.stats import CoreSnapshot, Histogram
from duplex.events import STAGES, ClientEvent, ResponseDone, ToolCall, ToolEvent, ToolStarted
from duplex.tools import MAX_TOOLS, Tool

TOKENS = ("input", "output", "cached")  # as in `ResponseDone`
UNKNOWN_TOOL, CLIENTS_TOOL, OTHER_TOOL = "(unknown)", "(client)", "(other)"  # no tool can have these names


class CallStats:
    def __init__(self) -> None:
        self.input_frames = 0
        self.late_frames = 0  # real-time frames that missed their deadline
        self.reply_seconds = {stage: Histogram(0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3, 5, 10) for stage in STAGES}


class AgentStats:
    """Of tools and the chat model, whose events all come on the event loop."""

    def __init__(self) -> None:
        self.tokens = Counter(dict.fromkeys(TOKENS, 0))
        self.tool_calls = Counter[tuple[str, str]]()  # by tool and outcome
        self.tool_seconds = defaultdict[str, Histogram](lambda: Histogram(0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60))
        self._names: set[str] = set()

    def observer(self, find_tool: Callable[[str], Tool | None]) -> Callable[[ClientEvent], None]:
        """For one call's outbox."""
        running: dict[str, tuple[str, float]] = {}

        def take(event: ClientEvent) -> None:
            if isinstance(event, ToolStarted):
                running[event.id] = self._label(find_tool(event.name)), time.monotonic()
            elif isinstance(event, ToolEvent) and event.id in running:
                label, started = running.pop(event.id)
                self.tool_calls[label, "ok" if event.error is None else "error"] += 1
                self.tool_seconds[label].add(time.monotonic() - started)
            elif isinstance(event, ToolCall) and event.id not in running:  # no reply waits for its result
                self.tool_calls[CLIENTS_TOOL, "sent"] += 1
            elif isinstance(event, ResponseDone):
                self.tokens.update(dict(zip(TOKENS, event.tokens, strict=True)))

        return take

    def _label(self, tool: Tool | None) -> str:
        """Each is a series for good, and a model, a client or an app can make up any number of names."""
        if not (tool and tool.invoke):
            return CLIENTS_TOOL if tool else UNKNOWN_TOOL
        if len(self._names) < MAX_TOOLS:
            self._names.add(tool.name)
        return tool.name if tool.name in self._names else OTHER_TOOL


class Snapshot(NamedTuple):
    """The engine at one moment, for health checks and metrics."""

    calls: dict[str, int]  # by turn state
    stats: CallStats
    cores: list[CoreSnapshot]
