"""What can be asked of a call, besides sending it audio. The first kinds are those of `DuplexSession`."""

import time
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE
from duplex.options import MAX_TEXT_CHARS, SessionOptions, is_text
from duplex.tools import Tool

MAX_SOUND_S = 300
MAX_SOUND_BYTES = 2 * SAMPLE_RATE * MAX_SOUND_S
MAX_DIGITS = 64
ANSWER_WITHIN_S = 8.0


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
class PressKey:
    """On a phone's keypad, or a page's."""

    digit: str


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
class Announce:
    """A `Say` that has a turn of its own. Like `Play` and `Ask`, it gets one `Finished` with its id."""

    id: str
    text: str
    interruptible: bool = True
    loop: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not is_text(self.text) or not self.text.strip():
            raise DuplexError("invalid_argument", f"There must be from 1 to {MAX_TEXT_CHARS} characters to say.")


@dataclass(frozen=True)
class Play:
    id: str
    sound: bytes = field(repr=False)  # 16-bit samples at the model's rate
    interruptible: bool = True
    loop: bool = False  # until the agent has something else to say

    def __post_init__(self) -> None:
        if not 0 < len(self.sound) <= MAX_SOUND_BYTES or len(self.sound) % 2:
            raise DuplexError("invalid_audio", f"A sound has whole samples, and lasts up to {MAX_SOUND_S} s.")


@dataclass(frozen=True)
class AwaitPause:
    """It is finished when all that was to be said before it has been heard."""

    id: str


@dataclass(frozen=True)
class Ask:
    id: str
    text: str
    digits: int = 0
    yes_or_no: bool = False
    timeout_s: float = ANSWER_WITHIN_S  # of silence, after which it is asked again
    pause_s: float = 0  # a shorter silence after a turn leaves the answer open

    def __post_init__(self) -> None:
        if not is_text(self.text, MAX_TEXT_CHARS // 2) or not self.text.strip():
            raise DuplexError("invalid_argument", f"A question has from 1 to {MAX_TEXT_CHARS // 2} characters.")
        if type(self.digits) is not int or not 0 <= self.digits <= MAX_DIGITS:
            raise DuplexError("invalid_argument", f"digits must be a whole number from 1 to {MAX_DIGITS}.")
        if type(self.timeout_s) not in (int, float) or not 0.1 <= self.timeout_s <= 600:
            raise DuplexError("invalid_argument", "timeout_s must be from 0.1 to 600.")
        if type(self.pause_s) not in (int, float) or not 0 <= self.pause_s <= (0 if self.digits else 60):
            raise DuplexError("invalid_argument", "pause_s must be from 0 to 60, and does not go with digits.")


@dataclass(frozen=True)
class Withdraw:
    """Stop the cue or the question that has this id."""

    id: str


Cue = Announce | Play
Request = Cue | AwaitPause | Ask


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


@dataclass(frozen=True)
class BeginPrivate:
    """Until its `EndPrivate`, nothing that is heard, keyed or said is remembered or recorded."""


@dataclass(frozen=True)
class EndPrivate:
    pass


UserCommand = Commit | Clear | SendText | PressKey | Played | AwaitReply | ToolResult | End
WireCommand = UserCommand | Respond | Interrupt | Say | Request | Withdraw | Update | BeginPrivate | EndPrivate

# What the server's other protocols can ask as well.


@dataclass(frozen=True)
class CommitOnly(Commit):
    """No reply follows, whatever `auto_respond` says."""


@dataclass(frozen=True)
class RespondAtPause:
    """A `Respond` that waits for a pause. Any reply that begins before then takes its place."""

    after: int | None = None  # the latest reply that its sender knew of. A later one has already taken its place


@dataclass(frozen=True)
class AddMessage:
    """Put typed text in the chat model's history, after the turns committed so far. With no text, remove it."""

    key: str | int
    role: str  # "user", "assistant", "system", or "note": the system's, placed ahead of any tool that is running
    text: str


@dataclass(frozen=True)
class AddToolCall:
    """Put a call of the client's own tool in the history. Its `ToolResult` may come at any time."""

    id: str
    name: str
    arguments: str


HistoryEdit = AddMessage | AddToolCall | ToolResult


@dataclass(frozen=True)
class ResponseSettings:
    """How the chat model replies, beyond the session's options. As a command, it sets that for every later reply."""

    tools: tuple[Tool, ...] = ()  # beside the session's
    tool_choice: str | dict[str, str] = "auto"
    max_tokens: int | None = None
    spoken: bool = True
    briefing: str = ""  # after the prompt, for the chat model alone
    instructions: str = ""  # after the history
    history: tuple[HistoryEdit, ...] | None = None  # in place of the call's


@dataclass(frozen=True)
class CreateResponse(Respond):
    settings: ResponseSettings  # for this reply alone


@dataclass(frozen=True)
class CancelResponse(Interrupt):
    """It also stops a reply that is written and not spoken."""


@dataclass(frozen=True)
class HangUp:
    """Take no more from the caller, let the agent finish speaking, and end the call."""


@dataclass(frozen=True)
class Barrier:
    """Comes back as an event, after the events of every command that was sent before it."""


CallerCommand = WireCommand | RespondAtPause | HistoryEdit | ResponseSettings | HangUp | Barrier

# What the engine's own parts tell a conversation.


@dataclass(frozen=True)
class Configure:
    """An `Update` that the model has accepted, with the new persona if there is one."""

    options: SessionOptions
    persona: Any = None


@dataclass(frozen=True)
class Playing:
    """The transport has played this much of the agent's turn."""

    turn_id: int
    ms: int


@dataclass(frozen=True)
class HeardLanguage:
    language: str


@dataclass(frozen=True)
class AnswerText:
    """A chat model's `Say`. It is dropped unless that reply is still wanted."""

    reply: int
    text: str
    final: bool = False
    withdrawn: bool = False  # the reply was given some other way, so saying nothing is no fault
    failed: bool = False  # the apology follows
    why_empty: str = "The chat model had nothing to say."


@dataclass(frozen=True)
class ToolsRunning:
    """While any is, the agent's silence is no fault, and the user's is not idleness."""

    any: bool


@dataclass(frozen=True)
class BeginQuestion:
    """Until its `EndQuestion`, the user's turns are the app's to deal with."""


@dataclass(frozen=True)
class AwaitAnswer:
    """Send `NoAnswer` with this id once nobody has spoken, or pressed a key, for so long."""

    id: str
    ms: int


@dataclass(frozen=True)
class EndQuestion:
    pass


@dataclass(frozen=True)
class PrivateWords:
    """The answer's next text is private, and so its whole turn is."""


@dataclass(frozen=True)
class Anticipate:
    """The opening of an answer that may soon be wanted, for the voice to begin on. With no text, discard that work."""

    text: str
    final: bool = False


@dataclass(frozen=True)
class SayAtPause:
    """A chat model's text for the next pause. With None the chat model has failed, and the apology is said."""

    text: str | None


@dataclass(frozen=True)
class EndingVerdict:
    """The turn detector's answer to `ClassifyPause`."""

    number: int
    silence_ms: int  # that ends the turn
    final: bool = True  # False: the words are still to come


@dataclass(frozen=True)
class OverlapVerdict:
    """The turn detector's answer to `ClassifyOverlap`."""

    number: int
    text: str | None  # None if it could not be transcribed
    wants_floor: bool = False
    waits: bool = False  # it need not stop the agent, but is a turn once the agent has finished


@dataclass(frozen=True)
class FaintVerdict:
    """The turn detector's answer to `ClassifyFaint`."""

    is_callers: bool


@dataclass(frozen=True)
class Lap:
    """A stage of the wait for a reply is over. After the `last`, the rest of the wait is the voice's."""

    stage: str
    last: bool = False
    at: float = field(default_factory=time.monotonic)
    letters_before: int = 0  # that the reply says ahead of these words, as in a filler


Verdict = EndingVerdict | OverlapVerdict | FaintVerdict
Questioning = BeginQuestion | AwaitAnswer | EndQuestion
News = Playing | HeardLanguage | ToolsRunning | PrivateWords | Anticipate | Lap
Command = CallerCommand | News | Configure | AnswerText | SayAtPause | Verdict | Questioning
