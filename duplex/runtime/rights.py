"""What a caller may ask of its call, and see of it. Every protocol passes through here, so none has to know the rules.

A trusted caller may do anything but change what the server's agent has set. A guest is anyone else. A guest is
*confined* to its own side of the conversation if the call has an agent, or if its secret set a prompt or tools.
"""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from duplex import commands
from duplex.commands import AddMessage, AddToolCall, CallerCommand, CreateResponse, Played, ResponseSettings, Update
from duplex.events import (
    AudioEvent,
    ClientEvent,
    ResponseDone,
    ResponseText,
    ToolCall,
    ToolEvent,
    ToolStarted,
    TurnEvent,
)
from duplex.frames import FRAME_MS
from duplex.options import MAX_TEXT_CHARS, SessionOptions
from duplex.tools import Tool

# A guest is refused any kind of command, and a confined one any option, that is named nowhere in this file.
ANYONES_COMMANDS = (
    *(commands.Commit, commands.CommitOnly, commands.Clear, commands.SendText, commands.PressKey),
    *(commands.ToolResult, commands.AwaitReply, commands.Barrier, commands.End, commands.HangUp),
)
ANYONES_OPTIONS = (
    *("input_rate", "output_rate", "realtime", "metadata", "language"),
    *("endpointing", "silence_ms", "auto_respond"),
)
NO_GUESTS_OPTIONS = ("record", "client_tools")
MAX_UNPLAYED_S = 5.0  # of the agent's speech, that a guest can say it has not heard
KEPT = 64  # of the turns, replies and tool calls that a guest has been sent


@dataclass
class SentTurn:
    id: int
    ms: int = 0
    ended_at: float = math.inf


class Rights:
    """`locked` names the options that the agent, a secret or a signed webhook set. `settings` are a secret's."""

    def __init__(
        self,
        trusted: bool = True,
        has_agent: bool = False,
        locked: Collection[str] = (),
        settings: ResponseSettings = ResponseSettings(),  # noqa: B008
    ) -> None:
        self.trusted, self.locked = trusted, {*locked, *(["tools"] if settings.tools else [])}
        self._has_agent, self._settings = has_agent, settings
        self._confined = not trusted and (has_agent or bool(self.locked & {"prompt", "tools"}))
        self.agents_blocks = self._callers_blocks = 0  # private ones that are open
        self._turns: deque[SentTurn] = deque(maxlen=KEPT)
        self._calls: deque[ToolCall] = deque(maxlen=KEPT)
        self._written: deque[str] = deque([""], maxlen=KEPT)  # replies in text

    # Options

    def permit_options(self, asked: Mapping[str, Any], now: SessionOptions) -> tuple[dict[str, Any], set[str]]:
        """Those that it may set, and the names of the rest, unless they are in force anyway."""
        allowed = {name: value for name, value in asked.items() if self._may_set(name)}
        if "tools" in asked and self._may_declare_tools(now):
            allowed["tools"] = beside([tool for tool in now.tools if tool.invoke], asked["tools"])
        return allowed, {name for name in asked.keys() - allowed.keys() if asked[name] != getattr(now, name)}

    def _may_set(self, name: str) -> bool:
        if name in self.locked or name in ("tools", "knowledge"):  # no caller names a folder on the server
            return False
        return self.trusted or (name in ANYONES_OPTIONS if self._confined else name not in NO_GUESTS_OPTIONS)

    def _may_declare_tools(self, options: SessionOptions) -> bool:
        return options.client_tools or ("tools" not in self.locked and (self.trusted or not self._has_agent))

    # Commands

    def permit(
        self, command: CallerCommand, options: SessionOptions, shared_tools: Collection[Tool]
    ) -> tuple[CallerCommand | None, set[str]]:
        """As much of the command as may be obeyed, and the options that overruled the rest."""
        match command:
            case Update(changes):
                allowed, overruled = self.permit_options(changes, options)
                return Update(allowed), overruled
            case ResponseSettings():
                return self._permit_settings(command, options, shared_tools)
            case CreateResponse(settings) if self._may_send(commands.Respond(), options):
                settings, overruled = self._permit_settings(settings, options, shared_tools)
                return CreateResponse(settings), overruled
            case AddMessage() if "prompt" in self.locked and _is_instruction(command):
                return None, {"prompt"}
            case Played() if not self.trusted:
                return self._believable(command), set()
        return command if self._may_send(command, options) else None, set()

    def _may_send(self, command: CallerCommand, options: SessionOptions) -> bool:
        kind = type(command)
        if self.trusted and kind is commands.BeginPrivate:
            self._callers_blocks += 1
        elif kind is commands.EndPrivate:  # it can end only its own
            is_open, self._callers_blocks = self._callers_blocks > 0, max(0, self._callers_blocks - 1)
            return is_open
        if self.trusted or kind in ANYONES_COMMANDS:
            return True
        if kind in (commands.Interrupt, commands.CancelResponse):
            return bool(options.barge_in) or not self._has_agent
        if kind in (commands.Respond, commands.RespondAtPause):  # not if the agent's own logic does the talking
            is_agents_choice = self._has_agent and "auto_respond" in self.locked and not options.auto_respond
            return not (is_agents_choice or self.agents_blocks)
        if kind in (commands.Say, commands.Announce, commands.Ask, commands.Withdraw, AddMessage, AddToolCall):
            return not self._confined or self._is_its_own(command)
        return False

    def _is_its_own(self, edit: CallerCommand) -> bool:
        """Its typed turns, and what the chat model really wrote for it, which some protocols hand back."""
        match edit:
            case AddMessage(str(), "user"):
                return True
            case AddMessage(str(), "assistant", text) if text:
                return any(reply.lstrip().startswith(text) for reply in self._written)
            case AddToolCall(call_id, name, arguments):
                return any((call_id, name, arguments) == (c.id, c.name, c.arguments or "{}") for c in self._calls)
        return False

    def _believable(self, report: Played) -> Played | None:
        """It cannot take back what must have been played long ago."""
        turn = next((turn for turn in self._turns if turn.id == report.turn_id), None)
        if turn is None or time.monotonic() - turn.ended_at > MAX_UNPLAYED_S:
            return None
        return Played(turn.id, max(report.ms, turn.ms - MAX_UNPLAYED_S * 1000))

    def _permit_settings(
        self, asked: ResponseSettings, options: SessionOptions, shared_tools: Collection[Tool]
    ) -> tuple[ResponseSettings, set[str]]:
        granted, limits = self._settings, dict[str, dict[str, Any]]()
        if not self._may_declare_tools(options):
            limits["tools"] = {"tools": granted.tools, "tool_choice": granted.tool_choice}
        if "prompt" in self.locked:
            history = asked.history and tuple(edit for edit in asked.history if not _is_instruction(edit))
            limits["prompt"] = {"briefing": "", "instructions": "", "history": history}
        if self._confined or granted.max_tokens:
            limits["max_tokens"] = {"max_tokens": granted.max_tokens}
        if self._confined:
            limits["prompt"] = {"briefing": "", "instructions": "", "history": None}
            tools = (*asked.tools, *options.tools, *shared_tools)
            own = {tool.name for tool in tools} - {tool.name for tool in tools if tool.invoke}
            if not (isinstance(asked.tool_choice, dict) and asked.tool_choice["name"] in own):
                limits["tool_choice"] = {"tool_choice": granted.tool_choice}
        overruled = set()
        for name, limit in limits.items():
            if (allowed := replace(asked, **limit)) != asked:
                asked = allowed
                overruled.add(name)
        return asked, overruled

    # Events

    def shown(self, event: ClientEvent) -> ClientEvent:
        """For each event on its way to a guest."""
        match event:
            case AudioEvent() if self._turns and self._turns[-1].id == event.turn_id:
                self._turns[-1].ms += FRAME_MS
            case TurnEvent(kind="agent_started"):
                self._turns.append(SentTurn(event.turn_id))
            case TurnEvent(kind="agent_ended") if self._turns:
                self._turns[-1].ended_at = time.monotonic()
            case ResponseText(text):
                self._written[-1] = (self._written[-1] + text)[:MAX_TEXT_CHARS]
            case ResponseDone() | TurnEvent(kind="user_started") if self._written[-1]:
                self._written.append("")
            case ToolCall():
                self._calls.append(event)
            case ToolStarted():
                return replace(event, arguments={})
            case ToolEvent() if all(call.id != event.id for call in self._calls):
                return event.redacted()
        return event


def beside(servers: Collection[Tool], clients: Collection[Tool]) -> tuple[Tool, ...]:
    """A client's tool cannot take the name of one of the server's."""
    taken = {tool.name for tool in servers}
    return (*servers, *(tool for tool in clients if tool.name not in taken))


def _is_instruction(edit: commands.HistoryEdit) -> bool:
    return isinstance(edit, AddMessage) and edit.role not in ("user", "assistant")
