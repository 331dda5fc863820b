"""Runs one call's tools, wherever they live. Nothing that happens in the conversation stops or repeats one."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from duplex.agent.call import AgentsCall
from duplex.agent.history import History
from duplex.commands import ToolResult
from duplex.events import ToolCall, ToolEvent
from duplex.tools import MAX_RESULT_CHARS, Tool, parse_arguments

REMOTE_GRACE_S = 5.0  # beyond the tool's own timeout, which the client applies
TICK_S = 0.25


@dataclass
class EngineTools:
    """What all of an engine's calls share."""

    tools: Sequence[Tool] = ()  # from MCP servers
    running: set[asyncio.Task[None]] = field(default_factory=set)  # a tool may outlive its call


class Toolbox:
    """A tool that has no `invoke` is the client's: it is sent the `ToolCall`, and answers with a `ToolResult`."""

    def __init__(self, call: AgentsCall, history: History, shared: EngineTools, on_result: Callable[[], None]) -> None:
        self.running: dict[asyncio.Task[None], Tool | None] = {}
        self._call, self._history, self._shared, self._on_result = call, history, shared, on_result
        self._awaited: dict[str, asyncio.Future[ToolResult]] = {}

    def start(self, tool: Tool | None, call: ToolCall, preamble: str) -> bool:
        """Returns whether the reply is to wait for it. If not, the client adds the call to the history."""
        if tool and tool.ends_reply and parse_arguments(call.arguments) is not None:
            self._call.tell(call)
            return False
        self._history.add_call(call, preamble)
        task = asyncio.create_task(self._run(tool, call))
        self.running[task] = tool
        self._shared.running.add(task)
        task.add_done_callback(self._finished)
        return True

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._shared.running.discard(task)
        del self.running[task]
        self._on_result()

    def take_result(self, result: ToolResult) -> bool:
        """Returns whether a reply was waiting for it."""
        if (waiting := self._awaited.get(result.id)) and not waiting.done():
            waiting.set_result(result)
        return waiting is not None

    def client_left(self) -> None:
        for call_id in self._awaited:
            self.take_result(ToolResult(call_id, error="The call ended."))

    async def _run(self, tool: Tool | None, call: ToolCall) -> None:
        arguments, result = parse_arguments(call.arguments), None
        if tool is None:
            error: str | None = "There is no such tool."
        elif arguments is None:
            error = "The arguments must be a JSON object, with finite numbers, so it was not run."
        elif tool.invoke:
            result, error = await tool.run(arguments)
        else:
            result, error = await self._ask_client(tool, ToolCall(call.id, call.name, json.dumps(arguments)))
        told = f"Error: {error}" if error is not None else (result or "Done.")[: MAX_RESULT_CHARS + 20]
        self._history.edit(call.id, told)
        self._call.tell(ToolEvent(name=call.name, arguments=arguments or {}, result=result, error=error))

    async def _ask_client(self, tool: Tool, call: ToolCall) -> tuple[str | None, str | None]:
        result = self._awaited[call.id] = asyncio.get_running_loop().create_future()
        self._call.tell(call)
        left_s = tool.timeout_s + REMOTE_GRACE_S
        while left_s > 0 and not result.done():
            await asyncio.wait([result], timeout=TICK_S)
            if not self._call.away:  # a client that has dropped brings the result when it resumes
                left_s -= TICK_S
        del self._awaited[call.id]
        if not result.done():
            return None, tool.timed_out
        answer = result.result()
        return (answer.result or "", None) if answer.error is None else (None, answer.error)
