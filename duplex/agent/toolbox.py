"""Runs one call's tools, wherever they live. Nothing that happens in the conversation stops or repeats one."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from duplex.agent.call import AgentsCall
from duplex.agent.history import History
from duplex.commands import ToolResult, ToolsRunning
from duplex.events import ToolCall, ToolEvent, ToolStarted
from duplex.tools import MAX_RESULT_CHARS, Tool, parse_arguments, wait_for_tool

REMOTE_GRACE_S = 5.0  # beyond the tool's own timeout, which the client applies
MAX_TIMEOUTS = 64  # in one call. Each may have left a thread behind
ABANDONED = "The server stopped before it had a result. It may still have taken effect."

log = logging.getLogger("duplex")


@dataclass
class EngineTools:
    """What all of an engine's calls share."""

    tools: Sequence[Tool] = ()  # from MCP servers
    running: set[asyncio.Task[None]] = field(default_factory=set)  # a tool may outlive its call

    def abandon(self) -> None:
        for task in self.running:
            task.cancel()


class Toolbox:
    """A tool that has no `invoke` is the client's: it is sent the `ToolCall`, and answers with a `ToolResult`."""

    def __init__(self, call: AgentsCall, history: History, shared: EngineTools, on_result: Callable[[], None]) -> None:
        self.running: dict[asyncio.Task[None], Tool | None] = {}
        self.failed: set[str] = set()  # the ids of calls in this reply
        self._call, self._history, self._shared, self._on_result = call, history, shared, on_result
        self._awaited: dict[str, asyncio.Future[ToolResult]] = {}
        self._timeouts = 0

    def start(self, tool: Tool | None, call: ToolCall, preamble: str) -> bool:
        """Returns whether the reply is to wait for it. If not, the client adds the call to the history."""
        if tool and tool.ends_reply and parse_arguments(call.arguments) is not None:
            self._history.lend(call)
            self._call.tell(ToolCall(call.id, call.name, call.arguments))
            return False
        self._history.add_call(call, preamble)
        self._call.instruct(ToolsRunning(True))
        task = asyncio.create_task(self._run(tool, call))
        self.running[task] = tool
        self._shared.running.add(task)
        task.add_done_callback(self._finished)
        return True

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._shared.running.discard(task)
        del self.running[task]
        self._on_result()  # first, so that the conversation never seems to have nothing coming
        self._call.instruct(ToolsRunning(bool(self.running)))

    def take_result(self, result: ToolResult) -> bool:
        """Returns whether a reply was waiting for it."""
        if (waiting := self._awaited.get(result.id)) and not waiting.done():
            waiting.set_result(result)
        return waiting is not None

    def client_left(self) -> None:
        for call_id in self._awaited:
            self.take_result(ToolResult(call_id, error="The call ended."))

    async def _run(self, tool: Tool | None, call: ToolCall) -> None:
        """Its start and its end are always told and logged. An unknown tool may be a private one, misspelt."""
        arguments, private, began = parse_arguments(call.arguments), tool is None or tool.private, time.monotonic()
        shown, fields = {} if private else arguments or {}, {"session": self._call.id, "tool": tool and tool.name}
        self._call.tell(ToolStarted(call.id, call.name, shown))
        log.info("tool started", extra={"fields": fields})
        try:
            result, error = await self._outcome(tool, call, arguments)
        except asyncio.CancelledError:
            result, error = None, ABANDONED
        told = f"Error: {error}" if error is not None else (result or "Done.")[: MAX_RESULT_CHARS + 20]
        self._history.edit(call.id, told)
        if error is not None:
            self.failed.add(call.id)
        event = ToolEvent(id=call.id, name=call.name, arguments=shown, result=result, error=error)
        self._call.tell(event.redacted() if tool and private else event)
        fields |= {"ok": error is None, "seconds": round(time.monotonic() - began, 1)}  # type: ignore[dict-item]
        log.info("tool ended", extra={"fields": fields})

    async def _outcome(
        self, tool: Tool | None, call: ToolCall, arguments: dict[str, object] | None
    ) -> tuple[str | None, str | None]:
        if tool is None:
            return None, "There is no such tool."
        if arguments is None:
            return None, "The arguments must be a JSON object, with finite numbers, so it was not run."
        if not tool.invoke:
            return await self._ask_client(tool, ToolCall(call.id, call.name, json.dumps(arguments)))
        if self._timeouts >= MAX_TIMEOUTS:
            return None, "Too many tools have timed out in this call, so it was not run."
        result, error = await tool.run(arguments, self._call)
        self._timeouts += error == tool.timed_out
        return result, error

    async def _ask_client(self, tool: Tool, call: ToolCall) -> tuple[str | None, str | None]:
        result = self._awaited[call.id] = asyncio.get_running_loop().create_future()
        self._call.tell(call)
        await wait_for_tool(result, tool.timeout_s + REMOTE_GRACE_S, self._call)
        del self._awaited[call.id]
        if not result.done():
            return None, tool.timed_out
        answer = result.result()
        return (answer.result or "", None) if answer.error is None else (None, answer.error)
