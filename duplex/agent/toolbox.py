"""Runs one call's tools. Each runs exactly once: nothing that happens in the conversation stops or repeats it."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from duplex.agent.history import History
from duplex.commands import AddMessage, ToolResult
from duplex.events import ToolCall, ToolEvent
from duplex.runtime.mailbox import Channel
from duplex.tools import MAX_RESULT_CHARS, Tool

REMOTE_GRACE_S = 5.0  # beyond the tool's own timeout, which the client applies
TICK_S = 0.25


class Toolbox:
    def __init__(
        self, history: History, channel: Channel, keep: set[asyncio.Task[None]], on_result: Callable[[], None]
    ) -> None:
        """`keep` is the engine's, since a tool may outlive its call."""
        self.running: dict[asyncio.Task[None], Tool | None] = {}
        self._history, self._channel, self._keep, self._on_result = history, channel, keep, on_result
        self._remote: dict[str, asyncio.Future[ToolResult]] = {}

    def start(self, tool: Tool | None, call: ToolCall, preamble: str) -> None:
        self._history.add_call(call, preamble)
        task = asyncio.create_task(self._run(tool, call))
        self.running[task] = tool
        self._keep.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._keep.discard(task)
        del self.running[task]
        self._on_result()

    def take_result(self, result: ToolResult) -> None:
        """A late or repeated one is ignored."""
        if (waiting := self._remote.get(result.id)) and not waiting.done():
            waiting.set_result(result)

    def take_note(self, note: AddMessage) -> None:
        """The model reads it along with the results that it is waiting for."""
        self._history.remember(note)

    def client_left(self) -> None:
        for call_id in self._remote:
            self.take_result(ToolResult(call_id, error="The call ended."))

    async def _run(self, tool: Tool | None, call: ToolCall) -> None:
        arguments, result = _parsed(call.arguments), None
        if tool is None:
            error: str | None = "There is no such tool."
        elif arguments is None:
            error = "The arguments must be a JSON object, so it was not run."
        elif tool.invoke:
            result, error = await tool.run(arguments)
        else:
            result, error = await self._ask_client(tool, ToolCall(call.id, call.name, json.dumps(arguments)))
        self._history.edit(
            call.id, f"Error: {error}" if error is not None else (result or "Done.")[: MAX_RESULT_CHARS + 20]
        )
        self._channel.outbox.put(ToolEvent(name=call.name, arguments=arguments or {}, result=result, error=error))

    async def _ask_client(self, tool: Tool, call: ToolCall) -> tuple[str | None, str | None]:
        result = self._remote[call.id] = asyncio.get_running_loop().create_future()
        self._channel.outbox.put(call)
        left_s = tool.timeout_s + REMOTE_GRACE_S
        while left_s > 0 and not result.done():
            await asyncio.wait([result], timeout=TICK_S)
            if not self._channel.suspended:  # a client that has dropped brings the result when it resumes
                left_s -= TICK_S
        del self._remote[call.id]
        if not result.done():
            return None, tool.timed_out
        answer = result.result()
        return (answer.result or "", None) if answer.error is None else (None, answer.error)


def _parsed(arguments: str) -> dict[str, Any] | None:
    try:
        value = json.loads(arguments or "{}", parse_constant=int)  # NaN is not JSON, and `int` refuses it
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
