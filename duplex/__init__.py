"""A full-duplex speech serving engine. The names here are the public Python surface; submodules are internal."""

from duplex.engine import Engine
from duplex.errors import DuplexError
from duplex.events import (
    AudioEvent,
    DtmfEvent,
    ErrorEvent,
    Event,
    TextEvent,
    TimingEvent,
    ToolEvent,
    TranscriptEvent,
    TurnEvent,
    WarningEvent,
)
from duplex.session import DuplexSession, Said
from duplex.streaming.twilio import sign_twilio_stream
from duplex.tools import ToolError, tool

__version__ = "0.1.0"

__all__ = [
    "AudioEvent",
    "DtmfEvent",
    "DuplexError",
    "DuplexSession",
    "Engine",
    "ErrorEvent",
    "Event",
    "Said",
    "TextEvent",
    "TimingEvent",
    "ToolError",
    "ToolEvent",
    "TranscriptEvent",
    "TurnEvent",
    "WarningEvent",
    "sign_twilio_stream",
    "tool",
]
