"""What passes between a conversation and whatever runs it, besides frames, commands, events and demands."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from duplex.events import AgentEvent, CallerFrame, ClientEvent


class Progress(NamedTuple):
    """How far the model's stream has got with the script. `Stream` defines the first three."""

    to_say: int = 0
    needs_text: bool = True
    synthesising: bool = False
    recovering: bool = False  # a process that the speech may be waiting for is being replaced


class Status(NamedTuple):
    """What a conversation cannot see for itself."""

    progress: Progress = Progress()
    undelivered_frames: int = 0  # of the agent's audio, that the client has not read
    reader_behind: bool = False  # a queue of events is full
    model_behind: bool = False  # it has as much audio to prefill as it may hold


@dataclass(frozen=True)
class Speak:
    text: str
    final: bool


@dataclass(frozen=True)
class StopSpeaking:
    pass


@dataclass(frozen=True)
class Restart:
    persona: Any  # None for the same one
    forget: int = 0  # frames


ModelOp = Speak | StopSpeaking | Restart
Outcome = ClientEvent | AgentEvent | CallerFrame | ModelOp
