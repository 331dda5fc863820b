"""What a client can ask of its call, besides sending audio."""

from dataclasses import dataclass
from typing import Any, Literal

from duplex.errors import DuplexError
from duplex.options import MAX_TEXT_CHARS, SessionOptions, is_text


@dataclass(frozen=True)
class Commit:
    pass


@dataclass(frozen=True)
class SendText(Commit):
    """A user's turn that was typed."""

    text: str

    def __post_init__(self) -> None:
        if not is_text(self.text) or not self.text.strip():
            raise DuplexError("invalid_argument", f"send_text takes from 1 to {MAX_TEXT_CHARS} characters of text.")


@dataclass(frozen=True)
class AwaitReply:
    """The client sends no more until the agent's next turn is over, so an offline call must run on without input."""

    seen: int = 0  # replies that the client has read to their end, failed ones included


@dataclass(frozen=True)
class ToolResult:
    """From a client that ran a tool."""

    id: str
    result: str | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        if not is_text(self.result or "") or not is_text(self.error or ""):
            raise DuplexError("invalid_argument", f"A tool's result is text of at most {MAX_TEXT_CHARS} characters.")


@dataclass(frozen=True)
class Clear:
    pass


@dataclass(frozen=True)
class Respond:
    pass


@dataclass(frozen=True)
class Interrupt:
    pass


@dataclass(frozen=True)
class End:
    pass


@dataclass(frozen=True)
class Say:
    text: str
    final: bool = True  # False: more of the same utterance follows
    id: int | None = None  # comes back in `SayCancelled`
    when: Literal["now", "pause"] = "now"

    def __post_init__(self) -> None:
        if self.when not in ("now", "pause"):
            raise DuplexError("invalid_argument", 'when is "now" or "pause".')
        if not is_text(self.text):
            raise DuplexError("invalid_argument", f"say takes text of at most {MAX_TEXT_CHARS} characters.")


@dataclass(frozen=True)
class Played:
    turn_id: float
    ms: float

    def __post_init__(self) -> None:
        if not all(type(value) in (int, float) and 0 <= value < 2**53 for value in (self.turn_id, self.ms)):
            raise DuplexError("invalid_argument", "played takes a turn id and milliseconds, neither below 0.")


@dataclass(frozen=True)
class Update:
    options: dict[str, Any]  # checked by `check_update`


# The rest never cross a socket.


@dataclass(frozen=True)
class Configure:
    """An `Update` that the model has accepted, with the new persona if there is one."""

    options: SessionOptions
    persona: Any = None


@dataclass(frozen=True)
class AnswerText:
    """The agent layer's `Say`. It is dropped unless that reply is still wanted."""

    reply: int
    text: str
    final: bool = False
    withdrawn: bool = False  # the reply was given some other way, so saying nothing is no fault


@dataclass(frozen=True)
class SayAtPause:
    """The agent layer's text for the next pause. It is dropped if the user takes a turn first."""

    text: str


@dataclass(frozen=True)
class RespondAtPause:
    """A `Respond` that waits for a pause. Any reply that begins before then takes its place."""


@dataclass(frozen=True)
class CommitOnly(Commit):
    """No reply follows, whatever `auto_respond` says."""


@dataclass(frozen=True)
class AddMessage:
    """Put typed text in the chat model's history, after the turns committed so far. With no text, remove it."""

    key: str | int
    role: str  # with "tool", `text` is the result of the call whose id is `key`. A "note" is the system's, in passing
    text: str
    tool: str | None = None  # the assistant called this, with `text` as its arguments


@dataclass(frozen=True)
class PressKey:
    """On a phone's keypad."""

    digit: str


@dataclass(frozen=True)
class EndingVerdict:
    """The judge's answer to `ClassifyPause`."""

    number: int
    silence_ms: int  # that ends the turn
    final: bool = True  # False: the words are still to come


@dataclass(frozen=True)
class OverlapVerdict:
    """The judge's answer to `ClassifyOverlap`."""

    number: int
    text: str | None  # None if it could not be transcribed
    wants_floor: bool = False


@dataclass(frozen=True)
class Barrier:
    """Comes back as an event, after the events of every command that was sent before it."""


WireCommand = Commit | Clear | Respond | Interrupt | End | Say | Played | Update | SendText | AwaitReply | ToolResult
Verdict = EndingVerdict | OverlapVerdict
Command = WireCommand | Verdict | Configure | AnswerText | SayAtPause | RespondAtPause | AddMessage | Barrier | PressKey
