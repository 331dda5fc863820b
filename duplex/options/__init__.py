"""The settings of a session and of an engine. Each is one field, which has its default, its check and its flag."""

from duplex.options.engine import EngineOptions, engine_options
from duplex.options.rules import MAX_TEXT_CHARS, is_text
from duplex.options.session import Mode, SessionOptions, check_session_options, check_update

__all__ = [
    "MAX_TEXT_CHARS",
    "EngineOptions",
    "Mode",
    "SessionOptions",
    "check_session_options",
    "check_update",
    "engine_options",
    "is_text",
]
