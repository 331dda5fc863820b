"""What a session tells its client. `at_ms` counts the input timeline."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from duplex.commands import Barrier, HistoryEdit, ResponseSettings, SendText
from duplex.frames import Pcm
from duplex.options import SessionOptions

TurnKind = Literal[
    "user_started", "user_ended", "agent_started", "agent_ended", "interrupted", "backchannel", "user_idle"
]
Role = Literal["user", "agent"]
STAGES = ("endpointing", "queue", "transcription", "floor", "app", "knowledge", "chat", "tools", "voice", "total")


class FrameTrace(NamedTuple):
    """How a frame was made. For our own tools, and not part of the public surface."""

    piece: str = "PAD"  # the frame's text token: a piece of a word, "PAD" or "EPAD"
    queue_ms: float = 0.0
    compute_ms: float = 0.0


class Codes(NamedTuple):
    """One frame as the model has it."""

    text: int  # the agent's text token
    agent: tuple[int, ...]  # eight audio codes
    user: tuple[int, ...]  # and eight for the input frame at the event's `input_index`


@dataclass(frozen=True, eq=False, kw_only=True)
class AudioEvent:
    """80 ms of the agent's voice, mono float32 at the session's output rate."""

    pcm: Pcm = field(repr=False)
    index: int
    input_index: int  # the newest input frame that the engine had taken; -1 before the first
    turn_id: int | None  # None outside the agent's turns
    at_ms: int
    type: Literal["audio"] = field(default="audio", init=False)
    _trace: FrameTrace = field(default=FrameTrace(), repr=False)
    codes: Codes | None = None  # with the option `codes`, unless the model did not make this frame


@dataclass(frozen=True, kw_only=True)
class TextEvent:
    """A piece of what the agent is saying. Pieces join with no separator."""

    text: str
    turn_id: int | None
    at_ms: int
    type: Literal["text"] = field(default="text", init=False)


@dataclass(frozen=True, kw_only=True)
class TranscriptEvent:
    """The words of a whole turn. A later one for the same turn replaces it."""

    text: str
    role: Role
    turn_id: int
    final: bool
    type: Literal["transcript"] = field(default="transcript", init=False)
    private: bool = False  # the turn touched a `private` block


@dataclass(frozen=True, kw_only=True)
class TurnEvent:
    """A boundary in the conversation."""

    kind: TurnKind
    turn_id: int
    at_ms: int
    reason: str
    text: str | None = None  # the words of a backchannel, if the call has a transcriber
    type: Literal["turn"] = field(default="turn", init=False)
    _input_ms: int = field(default=0, repr=False, compare=False)  # `at_ms`, without silence that was made up


@dataclass(frozen=True, kw_only=True)
class WarningEvent:
    """The engine did something that the app may want to know about."""

    code: str
    message: str
    type: Literal["warning"] = field(default="warning", init=False)


@dataclass(frozen=True, kw_only=True)
class ErrorEvent:
    """A request failed, and the call goes on."""

    code: str
    message: str
    type: Literal["error"] = field(default="error", init=False)


@dataclass(frozen=True, kw_only=True)
class ToolEvent:
    """A tool has finished. One of `result` and `error` is None."""

    name: str
    arguments: dict[str, Any]
    result: str | None
    error: str | None
    type: Literal["tool"] = field(default="tool", init=False)
    id: str = ""

    def redacted(self) -> "ToolEvent":
        """Its name, and whether it succeeded."""
        result, error = ("", None) if self.error is None else (None, "It failed.")
        return ToolEvent(id=self.id, name=self.name, arguments={}, result=result, error=error)


@dataclass(frozen=True, kw_only=True)
class TimingEvent:
    """Where the time before a reply's first sound went. The stages are in order, in ms, and add up to the total.

    If that sound only covered a tool, a second one for the same turn comes with the answer, and replaces it.
    """

    turn_id: int
    total_ms: float
    stages: dict[str, float]
    type: Literal["timing"] = field(default="timing", init=False)


@dataclass(frozen=True, kw_only=True)
class DtmfEvent:
    """The caller pressed a key, on a phone or a page."""

    digit: str  # 0 to 9, * or #; on a few keypads, A to D
    at_ms: int
    type: Literal["dtmf"] = field(default="dtmf", init=False)


Event = (
    AudioEvent
    | TextEvent
    | TranscriptEvent
    | TurnEvent
    | WarningEvent
    | ErrorEvent
    | ToolEvent
    | TimingEvent
    | DtmfEvent
)

# The rest are for the session, the server and the agent's pipeline. An app never sees them.


@dataclass(frozen=True)
class SayCancelled:
    """The rest of this streamed `say` will not be spoken."""

    id: int
    type: Literal["say_cancelled"] = field(default="say_cancelled", init=False)


@dataclass(frozen=True)
class Finished:
    """A request is over. `text` is what was heard of a cue, or the answer to a question."""

    id: str
    text: str | None
    interrupted: bool = False  # not all of the cue was heard
    turn_id: int = 0  # the cue's, if it made a sound
    error: str | None = None  # why the request was refused
    code: str = "invalid_argument"
    type: Literal["finished"] = field(default="finished", init=False)


@dataclass(frozen=True)
class NoAnswer:
    id: str  # of the `AwaitAnswer`


@dataclass(frozen=True)
class ToolCall:
    """From a chat model. As an event, it is for the client to run, and to answer with a `ToolResult`."""

    id: str
    name: str
    arguments: str  # as the model wrote them, so perhaps not JSON
    type: Literal["tool_call"] = field(default="tool_call", init=False)


@dataclass(frozen=True)
class ToolStarted:
    """A `ToolEvent` with this id will follow, even after the call has ended."""

    id: str
    name: str
    arguments: dict[str, Any]
    type: Literal["tool_started"] = field(default="tool_started", init=False)


@dataclass(frozen=True)
class Privacy:
    """Whether what is heard, keyed and said is private from here on. It comes before any event that it covers."""

    on: bool
    turn_ids: frozenset[int]  # the recent turns that are private, in whole


@dataclass(frozen=True)
class ResponseText:
    """A piece of a reply that is not spoken."""

    text: str


@dataclass(frozen=True)
class ResponseDone:
    """The chat model has finished a reply, which may take a while yet to say."""

    spoken: bool
    awaits_client: bool = False  # it ended with tool calls, and the client asks for the next reply
    truncated: bool = False
    tokens: tuple[int, int, int] = (0, 0, 0)  # input, output, and the input that was cached
    error: str | None = None


@dataclass(frozen=True, eq=False)
class CallerFrame:
    """A frame of the caller's, for the recording."""

    pcm: Pcm
    at_ms: int


@dataclass(frozen=True, eq=False)
class UserFrame:
    """The next frame of the user's open turn."""

    pcm: Pcm
    speech_ms: int


@dataclass(frozen=True)
class UserPaused:
    """The user's turn may be about to end."""

    options: SessionOptions
    reply_follows: bool  # if it does end


@dataclass(frozen=True)
class ClassifyPause:
    """Asks whether the user has finished, at a pause in their turn."""

    number: int


@dataclass(frozen=True)
class ClassifyOverlap:
    """Asks what speech over the agent means."""

    number: int
    frames: tuple[UserFrame, ...]
    whole: bool  # False while the user is still speaking
    over_greeting: bool = False
    after_question: bool = False  # of the agent's, in this turn


@dataclass(frozen=True)
class ClassifyFaint:
    """Asks whether speech that is far quieter than the caller's was for the agent."""

    frames: tuple[UserFrame, ...]


@dataclass(frozen=True)
class ReplyWanted:
    reply: int
    options: SessionOptions  # as they stand at this point of the conversation
    requested: bool  # by the app, as opposed to following from the user's turn
    settings: ResponseSettings | None = None  # its own
    doubt_ms: int = 0  # for this long, the user may yet go on with the turn that it answers


@dataclass(frozen=True)
class ReplyPutOff:
    """Words that the app had given before the user's turn are being said in place of its answer."""


@dataclass(frozen=True)
class ReplyCancelled:
    """Any answer in progress is out of date."""


WireEvent = Event | SayCancelled | Finished | ToolCall | ToolStarted
ClientEvent = WireEvent | Barrier | ResponseText | ResponseDone
DetectorEvent = TurnEvent | TranscriptEvent | UserFrame | ClassifyPause | ClassifyOverlap | ClassifyFaint
ReplyEvent = UserPaused | ReplyWanted | ReplyPutOff | ReplyCancelled
QuestionEvent = DtmfEvent | Finished | NoAnswer
AgentEvent = DetectorEvent | ReplyEvent | QuestionEvent | HistoryEdit | SendText | Privacy


def public_fields(event: WireEvent) -> dict[str, Any]:
    return {"type": event.type, **{name: value for name, value in vars(event).items() if not name.startswith("_")}}
