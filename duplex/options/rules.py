"""How an option is declared, and the checks that options share."""

import dataclasses
import difflib
import functools
import numbers
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from duplex.errors import DuplexError

MAX_TEXT_CHARS = 20_000
MAX_ENTRIES = 256


class Rule(NamedTuple):
    """What an option accepts, and how to say so."""

    wanted: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    parsing: Mapping[str, Any] = {}  # how argparse reads it


class Option(NamedTuple):
    rule: Rule
    flag: str = ""  # its names and its placeholder, such as "--voices --voice-prompt-dir PATH". The variable follows
    help: str = ""
    tags: tuple[str, ...] = ()


def option(default: Any, rule: Rule, flag: str = "", help: str = "", *tags: str) -> Any:
    """A dataclass's field. One that is tagged "secret" stays out of its repr."""
    metadata = {"option": Option(rule, flag, help, tags)}
    return dataclasses.field(default_factory=lambda: default, repr="secret" not in tags, metadata=metadata)


@functools.cache
def declared(kind: type, tag: str | None = None) -> dict[str, Option]:
    """A dataclass's options, or those of them that have `tag`."""
    found = {field.name: field.metadata["option"] for field in dataclasses.fields(kind) if field.metadata}
    return {name: each for name, each in found.items() if tag in (None, *each.tags)}


def checked(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` without its Nones, which stand for defaults."""
    options, values = declared(kind), {}
    for name, value in given.items():
        if name not in options:
            near = difflib.get_close_matches(name[:80], options, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The options are: {', '.join(options)}."
            raise DuplexError("invalid_option", f"Unknown option {name[:80]!r}. {hint}")
        if value is None:
            continue
        if not (rule := options[name].rule).accepts(value):
            # Long text is left out of the message: it may be a prompt, and messages reach logs.
            private = "secret" in options[name].tags or (isinstance(value, str) and len(value) > 20)
            shown = "" if private else f", not {value!r:.40}"
            raise DuplexError("invalid_option", f"{name} must be {rule.wanted}{shown}.")
        values[name] = rule.convert(value)
    return values


def integer(low: int, high: int) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high

    return Rule(f"a whole number from {low} to {high}", accepts, int, {"type": int})


def number(low: float, high: float) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not (isinstance(value, bool) or value < low) and value <= high

    return Rule(f"a number from {low:g} to {high:g}", accepts, float, {"type": float})


def choice(*choices: str | int) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, str | numbers.Integral) and value in choices

    kind = type(choices[0])
    return Rule(" or ".join(map(repr, choices)), accepts, kind, {"type": kind, "choices": choices})


def is_text(value: Any, limit: int = MAX_TEXT_CHARS) -> bool:
    """JSON can carry half of a surrogate pair, which no tokenizer or encoder takes."""
    return isinstance(value, str) and len(value) <= limit and not re.search("[\ud800-\udfff]", value)


def _is_short_texts(values: Any) -> bool:
    return len(values) <= MAX_ENTRIES and all(map(is_text, values)) and sum(map(len, values)) <= MAX_TEXT_CHARS


SWITCH = Rule("True or False", lambda value: isinstance(value, bool))
TEXT = Rule(f"text of at most {MAX_TEXT_CHARS} characters", is_text)
PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike), lambda value: Path(value).expanduser())
WORDS = Rule(
    f"a list of at most {MAX_ENTRIES} strings, {MAX_TEXT_CHARS} characters in all",
    lambda value: isinstance(value, list | tuple) and _is_short_texts(value),
    tuple,
    {"action": "append"},
)
TABLE = Rule(
    f"a dict of at most {MAX_ENTRIES} strings to strings, {MAX_TEXT_CHARS} characters on each side",
    lambda value: isinstance(value, Mapping) and _is_short_texts(value.keys()) and _is_short_texts(value.values()),
    dict,
)
