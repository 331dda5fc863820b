"""The events that a client sends. Fields that we do not act on are left out, and so are ignored."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from duplex.options import MAX_TEXT_CHARS
from duplex.options.session import MAX_PROMPT_CHARS

WHOLE_CHARACTERS = "^[^\ud800-\udfff]*$"
LEFT_OUT = " [the middle is left out] "

Id = Annotated[str, Meta(max_length=512)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS, pattern=WHOLE_CHARACTERS)]
Prompt = Annotated[str, Meta(max_length=MAX_PROMPT_CHARS, pattern=WHOLE_CHARACTERS)]
LongText = Annotated[str, Meta(pattern=WHOLE_CHARACTERS)]  # for `shortened`
MaxTokens = Annotated[int, Meta(ge=1)] | Literal["inf"]


def shortened(text: str) -> str:
    """A page that a tool fetched, or a whole history in one message. Refusing it would end some clients' calls."""
    kept = (MAX_TEXT_CHARS - len(LEFT_OUT)) // 2
    return text if len(text) <= MAX_TEXT_CHARS else text[:kept] + LEFT_OUT + text[-kept:]


class Format(Struct):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


class TurnDetection(Struct):
    type: Literal["server_vad", "semantic_vad"] | None = None
    silence_duration_ms: int | None = None
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool | None = None
    interrupt_response: bool | None = None
    idle_timeout_ms: int | UnsetType | None = UNSET


class Transcription(Struct):
    language: Id | None = None
    languages: list[Id] | None = None
    prompt: Text | None = None
    keywords: list[Id] | None = None


class AudioInput(Struct):
    format: Format | None = None
    turn_detection: TurnDetection | UnsetType | None = UNSET
    transcription: Transcription | UnsetType | None = UNSET


class CustomVoice(Struct):
    id: Id


class AudioOutput(Struct):
    format: Format | None = None
    voice: Text | CustomVoice | None = None
    speed: float | None = None


class Audio(Struct):
    input: AudioInput | None = None
    output: AudioOutput | None = None


class Function(Struct):
    type: str = "function"
    name: Id = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ReplySettings(Struct):
    """What a session and a single response can both set."""

    instructions: Prompt | None = None
    output_modalities: list[Literal["audio", "text"]] | None = None
    audio: Audio | None = None
    tools: list[Function] | None = None
    tool_choice: Literal["auto", "none", "required"] | Function | None = None
    max_output_tokens: MaxTokens | None = None


class SessionChanges(ReplySettings):
    type: Literal["realtime"] = "realtime"
    model: Text | None = None


class Content(Struct):
    text: LongText  # audio goes through the input buffer


class Message(Struct, tag="message"):
    role: Literal["user", "system", "assistant"]
    content: list[Content]
    id: Id | None = None


class FunctionCall(Struct, tag="function_call"):
    name: Id
    arguments: Text
    call_id: Id | None = None
    id: Id | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    call_id: Id
    output: LongText
    id: Id | None = None


class Reference(Struct, tag="item_reference"):
    id: Id


NewItem = Message | FunctionCall | FunctionOutput


class ResponseRequest(ReplySettings):
    conversation: Id | None = None
    input: Annotated[list[NewItem | Reference], Meta(max_length=256)] | None = None
    metadata: Annotated[dict[Id, Id], Meta(max_length=16)] | None = None


class UpdateSession(Struct, tag="session.update"):
    session: SessionChanges | None = None


class Append(Struct, tag="input_audio_buffer.append"):
    audio: bytes


class CommitInput(Struct, tag="input_audio_buffer.commit"):
    pass


class ClearInput(Struct, tag="input_audio_buffer.clear"):
    pass


class ClearOutput(Struct, tag="output_audio_buffer.clear"):
    pass


class CreateResponse(Struct, tag="response.create"):
    response: ResponseRequest | None = None


class CancelResponse(Struct, tag="response.cancel"):
    response_id: str | None = None


class CreateItem(Struct, tag="conversation.item.create"):
    item: NewItem
    previous_item_id: Id | None = None


class RetrieveItem(Struct, tag="conversation.item.retrieve"):
    item_id: str = ""


class TruncateItem(Struct, tag="conversation.item.truncate"):
    item_id: str = ""
    audio_end_ms: int = -1


class DeleteItem(Struct, tag="conversation.item.delete"):
    item_id: str = ""


EVENTS = {
    kind.__struct_config__.tag: kind
    for kind in (
        *(UpdateSession, Append, CommitInput, ClearInput, ClearOutput, CreateResponse, CancelResponse),
        *(CreateItem, RetrieveItem, TruncateItem, DeleteItem),
    )
}
