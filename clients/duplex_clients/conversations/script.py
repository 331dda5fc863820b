"""A file of conversations."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from duplex import DuplexError
from duplex.options import MAX_TEXT_CHARS
from duplex.streaming.twilio import e164, sip_address
from duplex.system.textfile import read_text
from duplex_clients.harness.twilio import NUMBERS

VERSION = 1
ACTIONS = ("type", "say", "play", "press")
FLAGS = ("interrupted", "hangs_up", "phone", "transfer_answered")
STAYS = "hangs_up: false"  # written out, which is more than leaving it unsaid
YES_NO = {"yes": "true", "no": "false"}

Text = Annotated[str, Meta(pattern=r"\w", max_length=MAX_TEXT_CHARS)]
Keys = Annotated[str, Meta(pattern=r"^[ -]*[0-9*#][0-9*# -]*$", max_length=64)]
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
    stays: bool = msgspec.field(default=False, name=STAYS)
    transfers_to: Text | None = None

    def __post_init__(self) -> None:
        if self.transfers_to and not (e164(self.transfers_to) or sip_address(self.transfers_to)):
            raise ValueError("transfers_to takes a number with its country code, or a sip: address")

    @property
    def tools(self) -> list[ToolUse]:
        return [ToolUse(each) if isinstance(each, str) else each for each in listed(self.tool)]


class Step(Strict):
    type: Text | None = None
    say: Text | None = None
    play: Text | None = None
    press: Keys | None = None
    over_agent_ms: Milliseconds | None = None
    expect: Expectation = msgspec.field(default_factory=Expectation)

    def __post_init__(self) -> None:
        if (actions := sum(bool(getattr(self, name)) for name in ACTIONS)) > 1:
            raise ValueError("A step has only one of type, say, play and press")
        if not actions and (self.expect == Expectation() or self.over_agent_ms is not None):
            raise ValueError("A step needs type, say or play, or on a phone press, unless it only expects something")
        if self.expect.hears and not (self.say or self.play):
            raise ValueError("hears needs say or play")

    @property
    def title(self) -> str:
        return next((f"{name} {getattr(self, name)!r}" for name in ACTIONS if getattr(self, name)), "listen")


class Options(Strict):
    prompt: str | None = None
    voice: str | None = None
    mode: Literal["duplex", "turn"] | None = None
    language: str | None = None
    lora: str | None = None
    seed: int | None = None
    metadata: dict[str, str] | None = None


class Phone(Strict):
    from_: Text = msgspec.field(default=NUMBERS["From"], name="from")
    answered_by: Text | None = None
    transfer_answered: bool = True

    def __post_init__(self) -> None:
        self.from_ = e164(self.from_) or self.from_  # as a carrier gives it, which may also be "Anonymous"


class TestCase(Strict):
    name: Text
    steps: Annotated[list[Step], Meta(min_length=1)]
    options: Options = msgspec.field(default_factory=Options)
    timeout_s: Seconds = 20  # for each step
    phone: Phone | None = None

    def __post_init__(self) -> None:
        if not self.phone and any(step.press or step.expect.transfers_to for step in self.steps):
            raise ValueError("press and transfers_to need `phone: yes` in their test")


class TestFile(Strict):
    tests: Annotated[list[TestCase], Meta(min_length=1)]
    agent: str | None = None
    version: int = VERSION


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _spelt_out(node: Any, key: str = "") -> Any:
    """With the file's short forms in full. Only where a flag belongs is `yes` anything but a word."""
    if isinstance(node, list):
        return [_spelt_out(each) for each in node]
    if isinstance(node, dict) and key not in ("arguments", "metadata"):
        fields = {name: _spelt_out(value, name) for name, value in node.items()}
        return fields | ({STAYS: True} if fields.get("hangs_up") == "false" else {})
    if not isinstance(node, str) or key not in FLAGS:
        return node
    flag = YES_NO.get(node.lower(), node.lower())
    return {"true": {}, "false": None}.get(flag, {"from": node}) if key == "phone" else flag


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
        return msgspec.convert(_spelt_out(document), TestFile, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise DuplexError("invalid_file", f"{path}: {error}. See docs/testing.md for its form.") from None
