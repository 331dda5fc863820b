"""The events that a client sends."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from duplex.tools import MAX_RESULT_CHARS, MAX_TOOLS
from duplex_server.protocols.realtime.messages import (
    WHOLE_CHARACTERS,
    Content,
    CustomVoice,
    Function,
    Id,
    LongText,
    Prompt,
    shortened,
)

Parts = Annotated[list[Content], Meta(max_length=16)]
# The protocol's limit is 500 tokens of a tokenizer that we do not have.
Appended = Annotated[str, Meta(max_length=MAX_RESULT_CHARS, pattern=WHOLE_CHARACTERS)]


class Settings(Struct, forbid_unknown_fields=True):
    """A misspelt setting is an error."""


class Format(Settings):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


class AudioOutput(Settings):
    voice: Id | CustomVoice | None = None


class Audio(Settings):
    format: Format | None = None
    output: AudioOutput | None = None


class Message(Struct):
    """Or, with a `type` that says so, a function's result."""

    type: Literal["message", "function_call_output"] | None = None
    role: Literal["developer", "system", "user", "assistant"] | None = None
    content: LongText | Parts = ""
    call_id: Id | None = None
    output: str | Parts = ""


class Backend(Settings):
    """What `responses` delegation asks of its text model. In an update, None keeps the current value."""

    instructions: Prompt | None = None
    tools: Annotated[list[Function], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | Function | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    include_input_audio: bool | None = None
    parallel_tool_calls: bool | None = None
    model: Id | None = None
    reasoning: Any = None
    service_tier: Any = None
    text: Any = None


class Delegation(Settings):
    type: Literal["client", "responses", "decisions"] = "client"
    responses: Backend | None = None
    decisions: Any = None
    acknowledgement_delay_ms: int | None = None


class Selector(Settings):
    type: Id
    response_event: Id | None = None


class Permissions(Settings):
    allowed_client_events: Literal["all"] | Annotated[list[Id], Meta(max_length=64)] | None = None
    allowed_server_events: Literal["all"] | Annotated[list[Selector], Meta(max_length=64)] | None = None


class Client(Settings):
    data_channel: Permissions = field(default_factory=Permissions)


class Changes(Settings):
    delegation: Delegation | None = None
    triggers: Any = None


class Config(Changes, kw_only=True):
    model: Id
    instructions: Prompt | None = None
    audio: Audio | None = None
    input: Annotated[list[Message], Meta(max_length=128)] | None = None
    speech_eagerness: Literal["low", "medium", "high"] | None = None
    client: Client | None = None
    store: bool | None = None
    safety_identifier: Id | None = None
    wake_policy: dict[str, Any] | None = None
    idle_timeout_s: int | None = None


class Update(Struct, tag="session.update"):
    session: Changes


class AppendAudio(Struct, tag="session.input_audio.append"):
    audio: bytes


class Mute(Struct, tag="session.input_audio.mute"):
    pass


class Unmute(Struct, tag="session.input_audio.unmute"):
    pass


class Append(Struct):
    content: Appended
    delegation_id: Id | None = None


class Instructions(Append, tag="session.instructions.append"):
    pass


class Thinking(Append, tag="session.thinking.append"):
    pass


class Commentary(Append, tag="session.commentary.append"):
    pass


class CreateItem(Struct, tag="response.item.create"):
    item: Message


class CreateResponse(Struct, tag="response.create"):
    pass


class Close(Struct, tag="session.close"):
    pass


EVENTS = {
    kind.__struct_config__.tag: kind
    for kind in (
        *(Update, AppendAudio, Mute, Unmute, Instructions, Thinking, Commentary),
        *(CreateItem, CreateResponse, Close),
    )
}


def text_of(content: str | list[Content]) -> str:
    return shortened(content if isinstance(content, str) else " ".join(part.text for part in content))
