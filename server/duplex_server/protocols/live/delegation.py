"""Work that the model hands over. Both kinds are tools that the client runs, so both outlast an interruption.

Each method sends to `Outgoing`, and returns the commands for the call.
"""

import dataclasses
import json
import re
from collections import deque
from typing import Any

import msgspec

from duplex.commands import Barrier, CallerCommand, ResponseSettings, ToolResult
from duplex.errors import DuplexError
from duplex.events import ClientEvent, ResponseDone, TextEvent, ToolCall, ToolEvent, TurnEvent
from duplex.options import SessionOptions
from duplex.tools import Tool, as_tools
from duplex_server.protocols.live.messages import Backend
from duplex_server.protocols.live.outgoing import Outgoing
from duplex_server.protocols.live.transcripts import Timeline
from duplex_server.protocols.realtime.items import new_id
from duplex_server.protocols.realtime.messages import Function
from duplex_server.protocols.realtime.session import invalid, tool_choice

KEPT_DELEGATIONS = 256
FUNCTION_TIMEOUT_S = 120.0
DELEGATE = Tool(
    "delegate",
    "Hand the user's request to the backend, which reads the conversation. Use it to look something up or to get "
    "something done. Do not use it for small talk, or for what you know already.",
)
STILL_WORKING = "The backend is still working on it, and its result will be spoken when it comes. Do not ask again."
_PROMISE = re.compile(
    r"\b(let me|I['’]ll|I will|I['’]m going to) (just |quickly |go )?(check|look (\w+ )?(up|into)|find out)\b", re.I
)


class Delegations:
    """What both kinds share."""

    def __init__(self, out: Outgoing, timeline: Timeline) -> None:
        self._out, self._timeline = out, timeline

    def _announce(self, target: str, **fields: Any) -> str:
        delegation = {"id": new_id("delegation"), "type": "delegation", "target": target, **fields}
        self._out.send("session.delegation.created", delegation=delegation, offset_ms=self._timeline.now_ms)
        return str(delegation["id"])


class ClientDelegations(Delegations):
    """The application reads the transcript, and answers with commentary.

    A chat model that has tools delegates by calling `DELEGATE`. Any other model does so by saying "Let me check".
    """

    def __init__(self, out: Outgoing, timeline: Timeline, by_tool: bool) -> None:
        super().__init__(out, timeline)
        self.tools = (DELEGATE,) if by_tool else ()
        self._ids: deque[str] = deque(maxlen=KEPT_DELEGATIONS)
        self._waiting: dict[str, str] = {}  # the tool call that each delegation's first commentary will answer
        self._said: str | None = None  # by the agent, since a user's turn that has not been delegated

    def take(self, event: ClientEvent, options: SessionOptions, user_is_transcribed: bool) -> list[CallerCommand]:
        match event:
            case ToolCall():
                self._waiting[self._delegate()] = event.id
            case ToolEvent(name=DELEGATE.name, error=str()):  # it timed out, and a late answer can still be said
                self._waiting.clear()
            case TurnEvent(kind="user_started"):
                self._said = None if options.tools else ""
            case TurnEvent(kind="user_ended"):  # their new turn must not wait for the application
                return self.abandon(STILL_WORKING)
            case TextEvent() if self._said is not None and not _PROMISE.search(self._said):
                self._said = self._said[-100:] + event.text
        if self._said and user_is_transcribed and _PROMISE.search(self._said):
            self._delegate()
        return []

    def _delegate(self) -> str:
        self._ids.append(self._announce("client"))
        self._said = None
        return self._ids[-1]

    def check_id(self, delegation_id: str | None) -> None:
        if delegation_id is not None and delegation_id not in self._ids:
            raise DuplexError("invalid_delegation_id", "There is no delegation with that delegation_id.")

    def answer(self, delegation_id: str | None, commentary: str) -> list[CallerCommand]:
        """Nothing, unless the chat model is waiting for this."""
        self._said = None  # a "let me check" of the application's own asks for nothing
        call_id = self._waiting.pop(delegation_id or next(iter(self._waiting), ""), None)
        return [ToolResult(call_id, commentary)] if call_id else []

    def abandon(self, why: str) -> list[CallerCommand]:
        waiting, self._waiting = self._waiting, {}
        return [ToolResult(call_id, why) for call_id in waiting.values()]


class ResponsesDelegations(Delegations):
    """The server's chat model is the backend. Each round of its function calls is told as one response."""

    def __init__(self, out: Outgoing, timeline: Timeline, backend: Backend) -> None:
        super().__init__(out, timeline)
        self.backend = backend
        self.tools, self.settings = plan(backend)
        self._id = ""  # of the latest delegation
        self._response_id: str | None = None  # while one is in progress
        self._items = 0  # in that response
        self._calls: dict[str, ToolCall] = {}  # that the chat model waits for
        self._outputs: dict[str, ToolResult] = {}  # held until `response.create`

    def take(self, event: ClientEvent, options: SessionOptions, user_is_transcribed: bool) -> list[CallerCommand]:
        match event:
            case ToolCall():
                self._call(event)
                return [Barrier()] * (self._items == 1)  # a round's calls come together, so this follows the last
            case Barrier() if self._items:
                self._finish()
            case ResponseDone() if not self._items:
                self._finish(event)
            case TurnEvent(kind="user_started" | "agent_ended") if (
                not self._items
            ):  # no `ResponseDone` in `duplex` mode
                self._finish()
            case ToolEvent(error=str()):  # it timed out
                for call in list(self._calls.values()):
                    if (call.name, json.loads(call.arguments)) == (event.name, event.arguments):
                        del self._calls[call.id]
        return []

    def _call(self, call: ToolCall) -> None:
        if not self._response_id:
            response_id = new_id("resp")
            self._id = self._announce("responses", response_id=response_id)
            self._begin(response_id)
        self._calls[call.id] = call
        item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
        place = {"output_index": self._items}
        self._items += 1
        self._send("response.output_item.added", **place, item=item | {"status": "in_progress", "arguments": ""})
        done = item | {"status": "completed", "arguments": call.arguments}
        self._send(
            "response.function_call_arguments.done",
            **place,
            item_id=item["id"],
            name=call.name,
            arguments=call.arguments,
        )
        self._send("response.output_item.done", **place, item=done)

    def _begin(self, response_id: str) -> None:
        self._response_id = response_id
        self._send("response.created", response=self._response("in_progress"))

    def _finish(self, answered: ResponseDone | None = None) -> None:
        if not self._response_id:
            return
        if answered and answered.error:
            response = self._response("failed", error={"code": "server_error", "message": answered.error})
        elif answered and answered.truncated:
            response = self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed")
        self._send(f"response.{response['status']}", response=response | {"usage": answered and _usage(answered)})
        self._response_id, self._items = None, 0

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        return {"id": self._response_id, "object": "response", "status": status, "output": [], **fields}

    def _send(self, kind: str, **fields: Any) -> None:
        self._out.send("response.event", delegation_id=self._id, event={"type": kind, **fields})

    def check_id(self, delegation_id: str | None) -> None:
        if delegation_id is not None:
            raise DuplexError("invalid_delegation_id", "With responses delegation, delegation_id is null.")

    def answer(self, delegation_id: str | None, commentary: str) -> list[CallerCommand]:
        return []

    def add_output(self, call_id: str | None, output: str) -> None:
        if call_id is None or call_id not in self._calls or call_id in self._outputs:
            raise DuplexError("invalid_tool_call_id", "No function call with that call_id is waiting for its output.")
        self._outputs[call_id] = ToolResult(call_id, output)

    def resume(self) -> list[CallerCommand]:
        """For `response.create`. Nothing, unless the chat model is waiting for outputs."""
        if missing := self._calls.keys() - self._outputs.keys():
            raise invalid(f"Send an output for every function call first. These have none: {', '.join(missing)}.")
        outputs: list[CallerCommand] = list(self._outputs.values())
        self._calls, self._outputs = {}, {}
        if outputs:
            self._finish()
            self._begin(new_id("resp"))
        return outputs

    def abandon(self, why: str) -> list[CallerCommand]:
        calls, outputs, self._calls, self._outputs = self._calls, self._outputs, {}, {}
        return [outputs.get(call_id) or ToolResult(call_id, error=why) for call_id in calls]


def updated(backend: Backend, changes: Backend) -> Backend:
    given = {name: value for name, value in msgspec.structs.asdict(changes).items() if value is not None}
    return msgspec.structs.replace(backend, **given)


def plan(backend: Backend) -> tuple[tuple[Tool, ...], ResponseSettings]:
    """The call's tools and its chat model's settings, or an error."""
    tools = as_tools(
        [
            Tool(each.name, each.description or "", each.parameters or {}, timeout_s=FUNCTION_TIMEOUT_S)
            for each in backend.tools or ()
        ]
    )
    asked = backend.tool_choice
    choice = tool_choice(asked.name, tools) if isinstance(asked, Function) else asked
    settings = ResponseSettings(max_tokens=backend.max_output_tokens, briefing=backend.instructions or "")
    return tools, dataclasses.replace(settings, tool_choice=choice) if choice and tools else settings


def _usage(answered: ResponseDone) -> dict[str, Any]:
    read, written, cached = answered.tokens
    details = {"input_tokens_details": {"cached_tokens": cached}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {"input_tokens": read, "output_tokens": written, "total_tokens": read + written, **details}
