"""Flags' values: checking them, and taking them from DUPLEX_* variables."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

YES, NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("must be above 0")
        return value

    return number


def not_negative(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return value


def flags_from_environment(parser: argparse.ArgumentParser, given: Sequence[str]) -> list[str]:
    """The flags that variables stand for, except those that the command line has itself."""
    flags, named = [], {argument.partition("=")[0] for argument in given}
    for action in parser._actions:
        flag = action.option_strings[0] if action.option_strings else "-"
        variable = f"DUPLEX_{flag[2:].upper().replace('-', '_')}"
        value = os.environ.get(variable)
        if value is None or not flag.startswith("--") or named & set(action.option_strings):
            continue
        if action.nargs != 0:
            repeats = isinstance(action, argparse._AppendAction)
            flags += [f"{flag}={each}" for each in (value.split(",") if repeats else [value])]
        elif value.lower() in YES:
            flags.append(flag)
        elif value.lower() not in NO:
            parser.error(f"{variable} must be true or false")
    return flags
