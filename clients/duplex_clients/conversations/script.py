"""A file of conversations."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from duplex import DuplexError
from duplex.options import MAX_TEXT_CHARS
from duplex.system.textfile import read_text

VERSION = 1

Text = Annotated[str, Meta(pattern=r"\w", max_length=MAX_TEXT_CHARS)]
Phrases = Text | list[Text]
Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]
Seconds = Annotated[float, Meta(gt=0, le=3600)]


class Strict(msgspec.Struct, forbid_unknown_fields=True):
    """A misspelt expectation would always pass."""


class ToolUse(Strict):
    name: Text
    arguments: dict[str, Any] = {}  # others may be given too


class Expectation(Strict):
    says: Phrases = []
    never_says: Phrases = []
    hears: Phrases = []
    tool: Text | ToolUse | list[Text | ToolUse] = []
    never_tool: Phrases = []
    within_ms: Milliseconds | None = None
    interrupted: bool | None = None
    hangs_up: bool = False

    @property
    def tools(self) -> list[ToolUse]:
        return [ToolUse(each) if isinstance(each, str) else each for each in listed(self.tool)]


class Step(Strict):
    type: Text | None = None
    say: Text | None = None
    play: Text | None = None
    over_agent_ms: Milliseconds | None = None
    expect: Expectation = msgspec.field(default_factory=Expectation)

    def __post_init__(self) -> None:
        if (actions := sum(map(bool, (self.type, self.say, self.play)))) > 1:
            raise ValueError("A step has only one of type, say and play")
        if not actions and (self.expect == Expectation() or self.over_agent_ms is not None):
            raise ValueError("A step needs type, say or play, unless it only expects something")
        if self.expect.hears and not (self.say or self.play):
            raise ValueError("hears needs say or play")

    @property
    def title(self) -> str:
        action = next(
            (f"{name} {getattr(self, name)!r}" for name in ("type", "say", "play") if getattr(self, name)), ""
        )
        return action or "listen"


class Options(Strict):
    prompt: str | None = None
    voice: str | None = None
    mode: Literal["duplex", "turn"] | None = None
    language: str | None = None
    lora: str | None = None
    seed: int | None = None
    metadata: dict[str, str] | None = None


class TestCase(Strict):
    name: Text
    steps: Annotated[list[Step], Meta(min_length=1)]
    options: Options = msgspec.field(default_factory=Options)
    timeout_s: Seconds = 20  # for each step


class TestFile(Strict):
    tests: Annotated[list[TestCase], Meta(min_length=1)]
    agent: str | None = None
    version: int = VERSION


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_script(path: Path) -> TestFile:
    try:
        document = YAML(typ="base").load(read_text(path))  # every value is text, so `say: No` is not False
    except (YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        where = f"Line {mark.line + 1} of {path}" if mark else path
        hint = "Indent with spaces, and put quotes around a text that has a colon."
        raise DuplexError("invalid_file", f"{where} is not valid YAML: {problem.splitlines()[0]}. {hint}") from None
    if isinstance(document, dict) and document.get("version", str(VERSION)) != str(VERSION):
        raise DuplexError("invalid_file", f"{path} is not of version {VERSION}, which is what this Duplex reads.")
    try:
        return msgspec.convert(document, TestFile, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise DuplexError("invalid_file", f"{path}: {error}. See docs/testing.md for its form.") from None
