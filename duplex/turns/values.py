"""What passes between a conversation and whatever runs it, besides frames, commands, events and demands."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from duplex.commands import Anticipate as Anticipate
from duplex.errors import DuplexError
from duplex.events import AgentEvent, CallerFrame, ClientEvent
from duplex.frames import Pcm
from duplex.models.base import Directive
from duplex.options import SessionOptions

MAX_WAITING_FRAMES = 750  # a minute of the user's audio, at each place where it waits for the model


class Capabilities(NamedTuple):
    """What a call can tell about a sound, besides its length."""

    voices: bool = False  # the speech detector knows speech from other sounds
    intonation: bool = False  # a turn model hears whether it is finished
    words: bool = False

    @property
    def ends_turns_by(self) -> str:
        return "model" if self.intonation else "words" if self.words else "silence"


class Setup(NamedTuple):
    """What a call has around it. None of it changes during the call."""

    capabilities: Capabilities = Capabilities()
    transcribed: bool = False
    has_chat_model: bool = False  # it answers in `turn` mode, and in `duplex` mode only calls tools
    recorded: bool = False
    answers_time_out: bool = False  # its chat model is on servers, whose own limits and retries end a wait
    paced: bool = False  # its transport plays the audio, and reports how far it has got with `Playing`


class Status(NamedTuple):
    """What a conversation cannot see for itself."""

    undelivered_frames: int = 0  # of the agent's audio, that the client has not read
    reader_behind: bool = False  # a queue of events is full
    model_behind: bool = False
    recovering: bool = False  # a process that the speech may be waiting for is being replaced


class Progress(NamedTuple):
    """How far the model has got with the script. `Stream` defines each field."""

    to_say: int = 0
    needs_text: bool = True
    synthesising: bool = False


class Step(NamedTuple):
    pcm: Pcm | None  # None for the step that opens a `duplex` call
    directive: Directive
    due: float


@dataclass(frozen=True)
class ReplyRequested:
    by_app: bool  # as opposed to following from the user's turn


# Operations on the model, which it applies in order.


@dataclass(frozen=True)
class Speak:
    text: str
    final: bool


@dataclass(frozen=True)
class Apologise:
    """End the script with the call's apology."""


@dataclass(frozen=True)
class StopSpeaking:
    pass


@dataclass(frozen=True, eq=False)
class Encode:
    """Frames of the user's turn, to be prefilled."""

    frames: tuple[Pcm, ...]


@dataclass(frozen=True)
class Forget:
    """The latest frames that were given to `Encode`."""

    frames: int


@dataclass(frozen=True)
class SetPersona:
    persona: Any


@dataclass(frozen=True)
class SetSpeech:
    """Read the script with these options' `language`, `pronounce` and `speed`."""

    options: SessionOptions


ModelOp = Speak | Apologise | StopSpeaking | Anticipate | Encode | Forget | SetPersona | SetSpeech
Outcome = ClientEvent | AgentEvent | CallerFrame | ReplyRequested | ModelOp | DuplexError  # which ends the call
