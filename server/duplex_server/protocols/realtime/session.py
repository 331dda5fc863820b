"""The protocol's session object, and the options that it stands for."""

import copy
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET

from duplex.commands import ResponseSettings
from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE
from duplex.models.base import ModelInfo
from duplex.options import SessionOptions, check_session_options
from duplex.streaming.codec import Codec, Encoding
from duplex.tools import Tool, as_tools
from duplex_server.protocols.models import lora_for
from duplex_server.protocols.realtime.messages import (
    Audio,
    AudioInput,
    AudioOutput,
    Format,
    Function,
    ReplySettings,
    SessionChanges,
    Transcription,
    TurnDetection,
)
from duplex_server.protocols.voices import voice_for

Json = dict[str, Any]

PCM_TYPE = "audio/pcm"
PCM = {"type": PCM_TYPE, "rate": SAMPLE_RATE}
ENCODINGS: dict[str, Encoding] = {"audio/pcm": "s16", "audio/pcmu": "pcmu", "audio/pcma": "pcma"}
SERVER_VAD = {"type": "server_vad", "silence_duration_ms": 500, "create_response": True, "interrupt_response": True}
SEMANTIC_VAD = {"type": "semantic_vad", "eagerness": "auto", "create_response": True, "interrupt_response": True}
TURN_OPTIONS = {"endpointing", "silence_ms", "auto_respond", "barge_in"}
SESSION_FIELDS = {
    "prompt": "instructions",
    "tools": "tools",
    "tool_choice": "tool_choice",
    "max_tokens": "max_output_tokens",
}
EAGERNESS_MS = {"high": 320, "medium": 480, "auto": 480, "low": 960}  # the shortest silence that ends a turn


def invalid(message: str) -> DuplexError:
    return DuplexError("invalid_value", message)


def new_session(session_id: str, model: str) -> Json:
    audio = {"input": {"format": PCM, "transcription": None, "turn_detection": SERVER_VAD}, "output": {"format": PCM}}
    identity = {"type": "realtime", "object": "realtime.session", "id": f"sess_{session_id}", "model": model}
    return {
        **identity,
        "output_modalities": ["audio"],
        "tools": [],
        "tool_choice": "auto",
        "max_output_tokens": "inf",
        "audio": audio,
    }


def updated(session: Json, changes: ReplySettings, transcriber: str | None) -> Json:
    """What we do not act on is left out, so that the reply shows what is in force."""
    session = {**session, "audio": copy.deepcopy(session["audio"])}  # the rest is only ever replaced
    for name in ("instructions", "tool_choice", "max_output_tokens"):
        if (value := getattr(changes, name)) is not None:
            session[name] = {"type": "function", "name": value.name} if isinstance(value, Function) else value
    if changes.output_modalities:
        session["output_modalities"] = ["audio" if "audio" in changes.output_modalities else "text"]
    if changes.tools is not None:
        session["tools"] = [msgspec.structs.asdict(tool) for tool in changes.tools if tool.type == "function"]
    if changes.audio:
        _update_input(session["audio"]["input"], changes.audio.input or AudioInput(), transcriber)
        _update_output(session["audio"]["output"], changes.audio.output or AudioOutput())
    return session


def _update_input(audio: Json, changes: AudioInput, transcriber: str | None) -> None:
    if changes.format:
        audio["format"] = _format(changes.format)
    if (detection := changes.turn_detection) is not UNSET:
        audio["turn_detection"] = detection and _detection(audio["turn_detection"], detection)
    if (wanted := changes.transcription) is not UNSET:
        audio["transcription"] = _transcription(wanted, transcriber) if wanted and transcriber else None


def _transcription(given: Transcription, transcriber: str) -> Json:
    """The transcriber is told one language, or else picks from all that it knows."""
    only = given.languages if len(given.languages or ()) == 1 and not given.language else None
    return {"model": transcriber, **msgspec.structs.asdict(given), "languages": only}


def _update_output(audio: Json, changes: AudioOutput) -> None:
    if changes.format:
        audio["format"] = _format(changes.format)
    if changes.voice is not None:
        audio["voice"] = changes.voice if isinstance(changes.voice, str) else changes.voice.id
    if changes.speed is not None:
        audio["speed"] = changes.speed


def _format(given: Format) -> Json:
    if given.type == "audio/pcm" and given.rate not in (None, SAMPLE_RATE):
        raise invalid("The formats are audio/pcm at a rate of 24000, audio/pcmu and audio/pcma.")
    return PCM if given.type == "audio/pcm" else {"type": given.type}


def _detection(current: Json | None, given: TurnDetection) -> Json:
    kind = given.type or (current or SERVER_VAD)["type"]
    base = current if current and current["type"] == kind else SERVER_VAD if kind == "server_vad" else SEMANTIC_VAD
    changes = {key: value for key in base if (value := getattr(given, key)) not in (None, UNSET)}
    if kind == "server_vad" and given.idle_timeout_ms is not UNSET:  # null turns it off
        changes["idle_timeout_ms"] = given.idle_timeout_ms
    return base | changes


def idle_timeout_ms(session: Json) -> int | None:
    return (session["audio"]["input"]["turn_detection"] or {}).get("idle_timeout_ms")


def session_options(session: Json, model: ModelInfo) -> dict[str, Any]:
    output, detection = session["audio"]["output"], session["audio"]["input"]["turn_detection"]
    transcription = session["audio"]["input"]["transcription"] or {}
    terms = [*(transcription.get("keywords") or ()), *(transcription.get("prompt") or "").split(",")]
    options = {"prompt": session.get("instructions"), "endpointing": "manual"}
    options |= {"auto_respond": detection["create_response"] if detection else False, "speed": output.get("speed")}
    if transcription:
        options |= {
            "language": transcription["language"] or (transcription["languages"] or ["auto"])[0],
            "vocabulary": [term.strip() for term in terms if term.strip()],
        }
    if detection:
        silence_ms = (
            EAGERNESS_MS[detection["eagerness"]] if "eagerness" in detection else detection["silence_duration_ms"]
        )
        options |= {"silence_ms": silence_ms, "barge_in": detection["interrupt_response"]}
        options["endpointing"] = "semantic" if detection["type"] == "semantic_vad" else "vad"
    options["idle_ms"] = idle_timeout_ms(session)
    return {**check_session_options(options), "voice": voice_for(model, output.get("voice"))}


def granted_by(secret: SessionChanges, model: ModelInfo) -> tuple[dict[str, Any], ResponseSettings]:
    """What a secret sets, and so its holder cannot change."""
    blank = new_session("", model.name)
    session = updated(blank, secret, "any")
    options, usual = session_options(session, model), session_options(blank, model)
    names = {name for name in options if options[name] != usual.get(name)}
    if secret.audio and secret.audio.input and secret.audio.input.turn_detection is not UNSET:
        names |= TURN_OPTIONS & options.keys()
    granted = {name: options[name] for name in names} | {"lora": lora_for(model, secret.model)}
    return check_session_options(granted | {"tools": None if secret.tools is None else ()}), response_settings(session)


def keep_formats(session: Json, secret: Audio) -> None:
    for side, granted in (("input", secret.input), ("output", secret.output)):
        if granted and granted.format:
            session["audio"][side]["format"] = _format(granted.format)


def is_in_force(name: str, value: Any, options: SessionOptions) -> bool:
    return value is None or bool(getattr(options, name) == value)


def take_back(session: Json, refused: set[str], before: Json, options: SessionOptions) -> None:
    """Undo the changes that stand for options that were refused. An agent's prompt and tools are never shown."""
    audio, was = session["audio"], before["audio"]
    places = {name: (session, before, field) for name, field in SESSION_FIELDS.items()}
    places |= {name: (audio["output"], was["output"], name) for name in ("voice", "speed")}
    places |= dict.fromkeys(TURN_OPTIONS - {"barge_in"}, (audio["input"], was["input"], "turn_detection"))
    for name in refused & places.keys():
        now, earlier, field = places[name]
        now.pop(field, None)
        now |= {field: earlier[field]} if field in earlier else {}
    if detection := audio["input"]["turn_detection"]:
        in_force: Json = {"interrupt_response": options.barge_in, "create_response": options.auto_respond}
        in_force |= {"idle_timeout_ms": idle_timeout_ms(before)} if "idle_ms" in refused else {}
        audio["input"]["turn_detection"] = detection | in_force
    if transcription := audio["input"]["transcription"]:
        transcription |= {"language": None, "languages": None} if "language" in refused else {}
        transcription |= {"prompt": None, "keywords": None} if "vocabulary" in refused else {}


def overruled_in(asked: ResponseSettings, allowed: ResponseSettings) -> str:
    """The fields of a `response.create` that had no effect."""
    fields = {"instructions": "instructions", "history": "input"} | SESSION_FIELDS
    return ", ".join(field for name, field in fields.items() if vars(asked).get(name) != vars(allowed).get(name))


def response_settings(session: Json) -> ResponseSettings:
    tools = as_tools(
        [
            Tool(each["name"], each["description"] or "", each["parameters"] or {}, ends_reply=True)
            for each in session["tools"]
        ]
    )
    choice, limit = session["tool_choice"], session["max_output_tokens"]
    choice = tool_choice(choice["name"], tools) if isinstance(choice, dict) else choice
    return ResponseSettings(tools, choice, None if limit == "inf" else limit, session["output_modalities"] == ["audio"])


def tool_choice(name: str, tools: Sequence[Tool]) -> dict[str, str]:
    if name not in [tool.name for tool in tools]:
        raise invalid("tool_choice names a function that is not among the tools.")
    return {"name": name}


def codec_for(media_type: str, rate: int | None = None) -> Codec:
    return Codec(ENCODINGS[media_type], rate)
