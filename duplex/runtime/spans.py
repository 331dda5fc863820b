"""Draws one call's trace from its events. Names follow OpenTelemetry's conventions for generative AI."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.trace import Span, StatusCode, Tracer

from duplex.errors import DuplexError
from duplex.events import (
    CallerFrame,
    ErrorEvent,
    Privacy,
    ResponseDone,
    TimingEvent,
    ToolCall,
    ToolEvent,
    ToolStarted,
    TranscriptEvent,
    TurnEvent,
    WarningEvent,
)
from duplex.runtime.recorder import Recording
from duplex.runtime.stats import UNKNOWN_TOOL
from duplex.system.failures import log_failure
from duplex.tools import Tool

ABOUT_TOOLS = ToolStarted | ToolCall | ToolEvent
DRAWN = ABOUT_TOOLS | TurnEvent | TimingEvent | TranscriptEvent | ResponseDone | ErrorEvent | WarningEvent | Privacy
USAGE = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "gen_ai.usage.cache_read.input_tokens")
USERS_STAGES = ("endpointing", "queue")  # they pass before the user's turn is known to have ended
HELD_TURNS = 8  # with content. A turn's words come after its end, and may be corrected later still


class CallTrace:
    """An observer of a call's outbox, so the worker calls it as well as the event loop.

    Without `has_content` it takes only names, codes and numbers: a message may quote the caller.
    """

    def __init__(
        self,
        tracer: Tracer,
        end: Callable[[Span, int], None],
        call_id: str,
        attributes: dict[str, Any],
        find_tool: Callable[[str], Tool | None],
        has_content: bool,
    ) -> None:
        self._tracer, self._end, self._find_tool, self._has_content = tracer, end, find_tool, has_content
        self._common = {"gen_ai.conversation.id": call_id}
        self._call = self._start("call", trace.get_current_span(), time.time_ns(), attributes)
        self._user_id = 0
        self._user: Span | None = None  # the open turn of each side
        self._agent: Span | None = None  # it opens with the reply's first tool or its first sound
        self._question: tuple[Span, int] | None = None  # a user's turn that has no reply yet, and when it ended
        self._speaking: tuple[int, int] | None = None  # the agent's turn, and when its sound began
        self._stages: list[tuple[str, Span, int, int]] = []  # each with its parent, start and end
        self._usage = Counter[str]()  # of the reply in hand
        self._tools: dict[str, Span] = {}
        self._held: dict[int, tuple[Span, int]] = {}  # turns that have ended, and when
        self._private = frozenset[int]()
        self._closed, self._lock = False, threading.Lock()

    def take(self, event: object) -> None:
        if isinstance(event, DRAWN):
            with self._lock:
                if not self._closed or isinstance(event, ABOUT_TOOLS):  # a tool may outlive its call
                    self._draw(event, time.time_ns())

    def close(self, error: DuplexError | None) -> None:
        with self._lock:
            self._closed, now = True, time.time_ns()
            if self._user:
                self._end(self._user, now)
            self._end_reply(now)
            self._release_turns(keep=0)
            if error:
                _mark_failed(self._call, error.code)
            self._end(self._call, now)

    def _draw(self, event: object, now: int) -> None:
        match event:
            case TurnEvent(kind="user_started"):
                if not self._speaking:  # they spoke before the reply did
                    self._end_reply(now)
                self._question, self._user_id = None, event.turn_id
                self._user = self._start("user_turn", self._call, now, {"duplex.turn.id": event.turn_id})
            case TurnEvent(kind="user_ended") if self._user:
                self._user.set_attribute("duplex.turn.end_reason", event.reason)
                self._end_turn(event.turn_id, self._user, now)
                self._question = self._user, now
                self._user = None
            case TurnEvent(kind="user_idle"):
                self._question = None
            case TurnEvent(kind="agent_started"):
                self._speaking = event.turn_id, now
            case TurnEvent(kind="interrupted"):
                self._reply(now).set_attribute("duplex.turn.interrupted", True)
            case TurnEvent(kind="agent_ended"):
                self._reply(now).set_attribute("duplex.turn.end_reason", event.reason)
                self._end_reply(now)
            case TimingEvent():
                self._place_stages(event, now)
            case ResponseDone():
                self._usage.update(dict(zip(USAGE, event.tokens, strict=True)))
                if event.error:
                    _mark_failed(self._reply(now), "answer_failed")
                if not (event.spoken or self._speaking):
                    self._end_reply(now)
            case ToolStarted():
                name = event.name if self._find_tool(event.name) else UNKNOWN_TOOL  # the model may have made it up
                self._tools[event.id] = span = self._start_tool(event.id, name, now)
                # This is the tool's own task, so the spans that the app makes in the tool come under this one.
                context.attach(trace.set_span_in_context(span))
            case ToolCall() if event.id not in self._tools:  # the client's, and no reply waits for its result
                self._end(self._start_tool(event.id, event.name, now), now)
            case ToolEvent() if event.id in self._tools:
                self._end_tool(self._tools.pop(event.id), event, now)
            case Privacy():
                self._private = event.turn_ids
            case TranscriptEvent(final=True) if self._has_content and event.turn_id not in self._private:
                if event.turn_id in self._held:
                    self._held[event.turn_id][0].set_attributes(_as_messages(event))
                elif self._user and event.turn_id == self._user_id:  # typed words may come before the turn's end
                    self._user.set_attributes(_as_messages(event))
            case ErrorEvent() | WarningEvent():
                self._call.add_event(event.type, {"duplex.code": event.code}, now)

    def _start(self, name: str, parent: Span, at: int, attributes: dict[str, Any] | None = None) -> Span:
        within, attributes = trace.set_span_in_context(parent), self._common | (attributes or {})
        try:
            return self._tracer.start_span(name, within, attributes=attributes, start_time=at)
        except Exception:  # an app's sampler or processor, which must not end the call
            log_failure("The tracer provider failed")
            return trace.INVALID_SPAN

    # Turns

    def _reply(self, at: int) -> Span:
        """The agent's turn. It begins when the user's ends, if it answers one."""
        if not self._agent:
            if self._speaking:
                at = min(at, self._speaking[1])
            if self._question and (not self._speaking or self._question[1] <= self._speaking[1]):
                at = self._question[1]
            self._agent = self._start("agent_turn", self._call, at, {"gen_ai.operation.name": "invoke_agent"})
        return self._agent

    def _place_stages(self, timing: TimingEvent, now: int) -> None:
        """End to end, up to now. They are drawn when the reply ends, since a later timing may replace this one."""
        at = now - int(timing.total_ms * 1e6)
        reply, self._stages = self._reply(at), []
        reply.set_attribute("duplex.reply.wait_ms", timing.total_ms)
        for stage, ms in timing.stages.items():
            parent = self._question[0] if self._question and stage in USERS_STAGES else reply
            self._stages.append((stage, parent, at, at := at + int(ms * 1e6)))

    def _end_reply(self, now: int) -> None:
        for stage, parent, start, end in self._stages:
            self._end(self._start(stage, parent, start), end)
        self._stages = []
        if self._agent or self._speaking or self._usage:
            span, turn_id = self._reply(now), self._speaking[0] if self._speaking else 0
            span.set_attributes(self._usage if self._usage.total() else {})  # some chat models do not count
            if turn_id:
                span.set_attribute("duplex.turn.id", turn_id)
            self._end_turn(turn_id, span, now)
            self._agent = self._speaking = self._question = None
            self._usage.clear()

    def _end_turn(self, turn_id: int, span: Span, now: int) -> None:
        if self._has_content and turn_id:
            self._held[turn_id] = span, now
            self._release_turns(keep=HELD_TURNS)
        else:
            self._end(span, now)

    def _release_turns(self, keep: int) -> None:
        for turn_id in sorted(self._held, reverse=True)[keep:]:
            self._end(*self._held.pop(turn_id))

    # Tools

    def _start_tool(self, tool_id: str, name: str, now: int) -> Span:
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.id": tool_id}
        return self._start(f"execute_tool {name}", self._call if self._closed else self._reply(now), now, attributes)

    def _end_tool(self, span: Span, event: ToolEvent, now: int) -> None:
        """The event of a private tool, or of an unknown one, has no arguments and no result."""
        if event.error is not None:
            _mark_failed(span, "tool_error")
        if self._has_content:
            arguments = json.dumps(event.arguments) if event.arguments else None
            content = {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": event.result}
            span.set_attributes({name: text for name, text in content.items() if text})
        self._end(span, now)


class PrivacyTap(NamedTuple):
    """The worker tells only a call's recording which turns are private, so this takes its place and tells `also`."""

    recording: Recording | None
    also: Callable[[Privacy], None]

    @property
    def full(self) -> bool:
        return bool(self.recording and self.recording.full)

    def put(self, item: CallerFrame | Privacy) -> None:
        if isinstance(item, Privacy):
            self.also(item)
        if self.recording:
            self.recording.put(item)


def _mark_failed(span: Span, code: str) -> None:
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)


def _as_messages(said: TranscriptEvent) -> dict[str, str]:
    parts = [{"type": "text", "content": said.text}]
    if said.role == "user":
        return {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": parts}])}
    return {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts, "finish_reason": "stop"}])}
