"""What the engine asks of a model."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from duplex.cache.pages import PageTable
from duplex.errors import DuplexError
from duplex.events import Codes, ErrorEvent, WarningEvent
from duplex.frames import Pcm, Said, Tokens, level
from duplex.options import Mode, SessionOptions
from duplex.options.session import SILENCE_MS
from duplex.scheduler.costs import Costs, Piggyback
from duplex.scheduler.job import Backlog, Capacity, Move
from duplex.system.process import ModelProcess
from duplex.text.apologies import apology_for
from duplex.text.lexicon import MAX_WORDS, can_match


class Directive(enum.Enum):
    """What the agent does in the frame that a step begins. That frame is heard one step later."""

    FREE = enum.auto()  # whatever the model likes
    HOLD = enum.auto()  # stay silent
    START = enum.auto()  # begin a word, even if the model would rather not
    SAY = enum.auto()  # speak the stream's script and nothing else


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str = "cpu"
    path: str = "plain"  # how a step is computed
    precision: str = "float32"
    voices: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ("duplex", "turn")  # the first is the default
    takes_prompt: bool = True
    takes_clips: bool = True  # as voices
    needs_answerer: bool = False  # it can say a text, and has none of its own
    notice: str | None = None  # something that the operator should know
    has_codes: bool = False  # its frames are tokens, which a call can ask for
    batch_invariant: bool = False  # a call's results do not depend on other calls, to the last bit
    chunk_frames: int = 1  # with `batch_invariant`, it encodes and prefills this many at a time
    adapters: tuple[str, ...] = ()  # the LoRA adapters that a call may name
    silence_ms: int = SILENCE_MS  # that ends a user's turn, unless the call sets its own

    def require_adapter(self, name: str | None) -> None:
        """Raise unless a call may set `lora` to this."""
        if name and name not in self.adapters:
            known = f"Use one of: {', '.join(self.adapters)}." if self.adapters else "None is loaded."
            raise DuplexError("unknown_lora", f"{self.name} has no adapter named {name[:64]!a}. {known}")


class Output(NamedTuple):
    """One frame of the agent."""

    pcm: Pcm
    text: str = ""  # whole characters, for people
    piece: str = "PAD"  # the text token, for files
    finished: bool = False  # for a model that knows when its turn is over
    error: ErrorEvent | None = None  # what could not be said; the call goes on
    withdrawn: int = 0  # this many of the latest texts, up to this frame's, turned out to have no sound
    codes: Codes | None = None  # if the call has asked for them

    @property
    def level(self) -> float:
        return level(self.pcm)

    @property
    def has_word(self) -> bool:
        return self.piece not in ("PAD", "EPAD")


class Stream(ABC):
    """One call's state inside a model."""

    @property
    @abstractmethod
    def to_say(self) -> int:
        """Roughly how many characters of the script are left. Zero when it has all been said."""

    @property
    @abstractmethod
    def needs_text(self) -> bool:
        """Whether it has said all that it can until `say` gives it more."""

    @property
    def synthesising(self) -> bool:
        """Whether the script's next frame is still being made in another process."""
        return False

    @abstractmethod
    def configure(self, options: SessionOptions) -> None:
        """Read the rest of the script with these options' `language`, `pronounce` and `speed`."""

    @abstractmethod
    def say(self, text: str, final: bool) -> None:
        """Add to the script. Until `final`, the last word may be incomplete."""

    def apologise(self, options: SessionOptions) -> None:
        """End the script with the call's apology."""
        self.say(f" {apology_for(options, options.language)}", final=True)

    @abstractmethod
    def stop(self) -> None:
        """Drop the script, and whatever was chosen but has not been output yet."""

    @abstractmethod
    def restart(self, persona: Any, forget: int) -> None:
        """Take on `persona`, and forget the conversation's last `forget` frames. A cache starts again from empty."""


def pronounce_warnings(options: SessionOptions) -> list[WarningEvent]:
    if all(map(can_match, options.pronounce)):
        return []
    message = f"A pronounce entry was left out: its written form must have from 1 to {MAX_WORDS} ordinary words."
    return [WarningEvent(code="pronounce_ignored", message=message)]


S = TypeVar("S", bound=Stream)


class Row(NamedTuple, Generic[S]):
    """One call's part in a step."""

    stream: S
    table: PageTable
    pcm: Pcm | None  # None for the step that opens a `duplex` call, before any input
    directive: Directive = Directive.FREE


@dataclass(frozen=True)
class Span(Generic[S]):
    """One call's part in a prefill pass: the next `count` frames that its cache lacks."""

    stream: S
    table: PageTable
    count: int


@dataclass(frozen=True, eq=False)
class Scores:
    """Natural-log probabilities of what the agent said, for each 80 ms frame, given all that came before."""

    audio: NDArray[np.float32] = field(repr=False)  # [frames, 8]: the first code is semantic, and the rest acoustic
    text: NDArray[np.float32] | None = field(repr=False)  # [frames], or None if the agent's text is not known
    reused_frames: int  # at its start, which an earlier recording had in common with it


class Scorer(Protocol):
    """A recorded conversation inside a model, which encodes it and then scores it, a few frames at a time."""

    @property
    def to_encode(self) -> int: ...

    @property
    def progress(self) -> float:
        """From 0 to 1, which means finished."""

    def open(self, slot: int) -> Backlog: ...

    def advance(self, table: PageTable, count: int) -> None:
        """Encode `count` frames while any are left to encode. After that, prefill and score them."""

    def result(self) -> Scores: ...


class ModelFront(ABC):
    """What a front end uses of a model, wherever that is. It takes and gives only values, and may run on any thread."""

    info: ModelInfo
    capacity: Capacity
    processes: tuple[ModelProcess, ...] = ()  # its children, for health checks

    @abstractmethod
    def prepare(self, prompt: str | None, voice: str | bytes | None) -> Any:
        """Turn a prompt and a voice into a persona, or raise DuplexError."""

    def prepare_speech(self, options: SessionOptions) -> list[WarningEvent]:
        """Get ready for these options' `language` and `speed`, which may load a voice. Warns of what it cannot obey."""
        warnings = pronounce_warnings(options)
        if options.speed != 1:
            warnings.append(WarningEvent(code="speed_ignored", message=f"{self.info.name} speaks at its own pace."))
        if options.language not in (None, "auto", "en"):
            message = f"{self.info.name} has no voice for the language {options.language!r}. It speaks English."
            warnings.append(WarningEvent(code="no_voice_for_language", message=message))
        return warnings

    def warm_up(self) -> None:  # noqa: B027
        """Before a server's first call: do now what would otherwise hold up the others when a caller first needs it."""

    def close(self) -> None:  # noqa: B027
        """Release whatever outlives its references, such as a process."""


class Model(ModelFront, Generic[S]):
    """Apart from `scorer`, these run in the core's pass, and return when the device is done."""

    costs: Costs

    def anticipate(self, persona: Any, options: SessionOptions, text: str, final: bool) -> Callable[[], None] | None:
        """Begin to synthesise the opening of a text that a stream may soon be given. It never blocks.

        Returns None if it has not begun, so ask again when there is more text. Otherwise it returns a function
        that discards the work. Calling that does no harm once a stream has taken the work over.
        """
        return None

    def persona_frames(self, persona: Any) -> int:
        """How much of a cache it takes."""
        return 0

    @abstractmethod
    def open(self, persona: Any, options: SessionOptions, slot: int) -> S:
        """Begin a call. `slot`, from 1 to `capacity.sessions`, is its own until it ends."""

    @abstractmethod
    def step(self, rows: Sequence[Row[S]]) -> list[Output | Exception]:
        """Take a frame from each row and give one back, or that row's own failure."""

    def start_step(self, rows: Sequence[Row[S]]) -> Callable[[], list[Output | Exception]]:
        """Begin a step, and return a function that waits for its outputs. A GPU works on meanwhile."""
        outputs = self.step(rows)
        return lambda: outputs

    def scorer(self, persona: Any, lora: str | None, sides: Sequence[Pcm | Tokens], text: list[Said] | None) -> Scorer:
        """For a model that `has_codes`. `sides` are the agent's and the user's, of one length."""
        raise NotImplementedError

    def is_fatal(self, error: Exception) -> bool:
        """Whether this failure has left the device unusable for every call."""
        return False


class PagedModel(Model[S]):
    """A model that hears the user and keeps the conversation in a paged cache. Its streams are `Backlog`s too.

    The scheduler gives each table its pages beforehand. `step` and `prefill` advance its length.
    """

    @abstractmethod
    def encode(self, heard: Sequence[tuple[S, Pcm]]) -> None:
        """Add whole frames of user audio, with the agent held, to what each stream has to prefill."""

    @abstractmethod
    def prefill(self, spans: Sequence[Span[S]]) -> None:
        """Put frames in the cache."""

    def start_piggybacked_step(
        self, rows: Sequence[Row[S]], room: Piggyback, heard: Sequence[tuple[S, Pcm]], spans: Sequence[Span[S]]
    ) -> Callable[[], list[Output | Exception]]:
        """`start_step`, with `encode` and `prefill` for other calls, in one pass. Its costs list the `piggybacks`."""
        raise NotImplementedError

    def pinned_pages(self, used: int) -> int:
        """How many host pages can be parked in without a wait. `used` are, so it may get more ready."""
        return self.capacity.host_pages

    @abstractmethod
    def start_moves(self, moves: Sequence[Move]) -> None:
        """Begin to copy pages to and from host memory, in order. A step may run meanwhile."""

    @abstractmethod
    def finish_moves(self) -> None:
        """Return when those copies are done."""
