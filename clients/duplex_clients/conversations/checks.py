"""What happened during a step, and how that differs from what was expected. No I/O."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from duplex import ToolEvent
from duplex.streaming.twilio import e164
from duplex_clients.conversations.script import YES_NO, Expectation, ToolUse, listed

UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"  # scripts that put no spaces between words


class Transferred(NamedTuple):
    to: str


@dataclass
class Observed:
    said: dict[int, str] = field(default_factory=dict)  # by the agent, in each turn that counts for the step
    talked_over: str | None = None  # the rest of the turn that the step talks over, unless the caller takes the floor
    heard: dict[int, str] = field(default_factory=dict)
    tools: list[ToolEvent] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    delay_ms: float | None = None  # from the end of the caller's words to the first sound of a new turn
    interrupted: bool = False
    hung_up: bool = False  # or transferred the caller for good
    transfer: Transferred | None = None

    def lines(self) -> list[str]:
        turns = [(turn, "heard", text) for turn, text in self.heard.items()]
        turns += [(turn, "agent", text) for turn, text in self.said.items()]
        lines = [f"{who}: {text.strip()}" for _, who, text in sorted(turns)]
        lines += [f"tool: {_shown(each.name, each.arguments)} -> {each.error or each.result}" for each in self.tools]
        return lines + ([f"transfer: {self.transfer.to}"] if self.transfer else [])

    def turns_after(self, phrases: list[str]) -> dict[int, str]:
        """The agent's turns that follow the one by which it had said all of these."""
        turns, text = dict(self.said), ""
        while turns and not (text and all(contains(text, each) for each in phrases)):
            text += " " + turns.pop(next(iter(turns)))
        return turns


def missing(expect: Expectation, seen: Observed) -> list[str]:
    """Differences that more waiting could mend."""
    found = []
    for verb, wanted, turns in (("say", expect.says, seen.said), ("hear", expect.hears, seen.heard)):
        text = " ".join(turns.values()).strip()
        got = f"got {text!r}" if text else "got nothing"
        found += [f"Expected it to {verb} {each!r}, and {got}." for each in listed(wanted) if not contains(text, each)]
    unused = list(seen.tools)
    for use in sorted(expect.tools, key=lambda use: -len(use.arguments)):  # each call meets one expectation
        if match := next((event for event in unused if _matches(use, event)), None):
            unused.remove(match)
        else:
            calls = ", ".join(_shown(event.name, event.arguments) for event in seen.tools) or "no tool call"
            found.append(f"Expected the tool call {_shown(use.name, use.arguments)}, and got {calls}.")
    if expect.within_ms is not None and seen.delay_ms is None:
        found.append(f"Expected a reply within {expect.within_ms:g} ms, and none came.")
    if expect.interrupted and not seen.interrupted:
        found.append("Expected the agent to be interrupted, and it was not.")
    if expect.hangs_up and not seen.hung_up:
        found.append("Expected the agent to hang up, and it did not.")
    if expect.transfers_to and not seen.transfer:
        found.append(f"Expected a transfer to {expect.transfers_to}, and there was none.")
    return found


def wrong(expect: Expectation, seen: Observed) -> list[str]:
    """Differences that are final."""
    text, found = " ".join(seen.said.values()).strip(), list(seen.errors)
    found += [
        f"Expected it never to say {each!r}, and got {text!r}."
        for each in listed(expect.never_says)
        if contains(text, each)
    ]
    for event in seen.tools:
        call = _shown(event.name, event.arguments)
        if event.name in listed(expect.never_tool):
            found.append(f"Expected no call of {event.name}, and got {call}.")
        elif event.error and any(_matches(use, event) for use in expect.tools):
            found.append(f"The tool call {call} failed: {event.error}")
    if expect.within_ms is not None and (seen.delay_ms or 0) > expect.within_ms:
        found.append(f"Expected a reply within {expect.within_ms:g} ms, and it took {seen.delay_ms:.0f} ms.")
    if expect.interrupted is False and seen.interrupted:
        found.append("Expected the agent to go on talking, and it was interrupted.")
    if expect.stays and seen.hung_up:
        found.append("Expected the agent to stay on the line, and it did not.")
    if seen.transfer and (wanted := expect.transfers_to) and seen.transfer.to != (e164(wanted) or wanted):
        found.append(f"Expected a transfer to {wanted}, and got one to {seen.transfer.to}.")
    if seen.transfer and expect.hangs_up and not expect.transfers_to:
        found.append(f"Expected the agent to hang up, and it transferred the caller to {seen.transfer.to}.")
    return found


def contains(text: str, phrase: str) -> bool:
    """Whole words, whatever their case and punctuation."""
    return f" {_words(phrase)} " in f" {_words(text)} "


def _words(text: str) -> str:
    plain = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(re.findall(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", plain))


def _matches(use: ToolUse, event: ToolEvent) -> bool:
    return use.name == event.name and _same(use.arguments, event.arguments)


def _same(wanted: Any, got: Any) -> bool:
    """The file has only text. It is read as whatever type the argument turns out to have."""
    if isinstance(wanted, dict):
        return isinstance(got, dict) and all(name in got and _same(value, got[name]) for name, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(got, list) and len(wanted) == len(got) and all(map(_same, wanted, got))
    if isinstance(got, bool):
        wanted = YES_NO.get(wanted.lower(), wanted)
    elif isinstance(got, int | float):
        return bool(re.fullmatch(r"[-+]?\d+(\.\d*)?", wanted)) and float(wanted) == got
    return bool(wanted.casefold() == (got if isinstance(got, str) else json.dumps(got)).casefold())


def _shown(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"
