"""Logs an exception without its message, which may quote what a caller said."""

import logging
import sys
import traceback

from duplex.errors import DuplexError

ABOUT_CODE = (NameError, ImportError)  # their messages hold only a program's own names
ABOUT_SETTINGS = ("invalid_option", "tools_unsupported", "transfer_unsupported", "unknown_voice")


def log_failure(what: str, *arguments: object, quoted: tuple[type[Exception], ...] = ()) -> None:
    """Call it in an `except` block. `quoted` are more kinds whose messages are safe there."""
    lines, error, seen = list[str](), sys.exception(), set[int]()
    while error and id(error) not in seen:
        seen.add(id(error))
        is_safe = isinstance(error, ABOUT_CODE + quoted) or (
            isinstance(error, DuplexError) and error.code in ABOUT_SETTINGS
        )
        told = error if is_safe else error.code if isinstance(error, DuplexError) else ""
        lines[:0] = [*traceback.format_tb(error.__traceback__), f"{type(error).__name__}: {told}".rstrip(": ") + "\n"]
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    logging.getLogger("duplex").error(f"{what}\n%s", *arguments, "".join(lines).rstrip())
