"""The protocol's session object, and the options that it stands for."""

import copy
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET

from duplex.agent.responder import ResponseSettings
from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.models.base import ModelInfo
from duplex.options import check_update
from duplex.streaming import g711, wire
from duplex.streaming.pcm import to_int16
from duplex.streaming.resample import Resampler
from duplex.tools import Tool, as_tools
from duplex_server.protocols.realtime.messages import (
    AudioInput,
    AudioOutput,
    Format,
    Function,
    ReplySettings,
    TurnDetection,
)
from duplex_server.protocols.voices import voice_for

Json = dict[str, Any]

PCM = {"type": "audio/pcm", "rate": SAMPLE_RATE}
SERVER_VAD = {"type": "server_vad", "silence_duration_ms": 500, "create_response": True, "interrupt_response": True}
SEMANTIC_VAD = {"type": "semantic_vad", "eagerness": "auto", "create_response": True, "interrupt_response": True}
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
        audio["transcription"] = (
            {"model": transcriber, **msgspec.structs.asdict(wanted)} if wanted and transcriber else None
        )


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
    return {key: value if getattr(given, key) is None else getattr(given, key) for key, value in base.items()}


def session_options(session: Json, model: ModelInfo) -> dict[str, Any]:
    output, detection = session["audio"]["output"], session["audio"]["input"]["turn_detection"]
    transcription = session["audio"]["input"]["transcription"] or {}
    terms = [*(transcription.get("keywords") or ()), *(transcription.get("prompt") or "").split(",")]
    options = {"prompt": session.get("instructions"), "endpointing": "manual"}
    options |= {"auto_respond": detection["create_response"] if detection else False, "speed": output.get("speed")}
    if transcription:
        options |= {
            "language": transcription["language"] or "auto",
            "vocabulary": [term.strip() for term in terms if term.strip()],
        }
    if detection:
        silence_ms = (
            EAGERNESS_MS[detection["eagerness"]] if "eagerness" in detection else detection["silence_duration_ms"]
        )
        options |= {"silence_ms": silence_ms, "barge_in": detection["interrupt_response"]}
        options["endpointing"] = "semantic" if detection["type"] == "semantic_vad" else "vad"
    return {**check_update(options), "voice": voice_for(model, output.get("voice"))}


def steering(session: Json) -> ResponseSettings:
    tools = as_tools(
        [Tool(each["name"], each["description"] or "", each["parameters"] or {}) for each in session["tools"]]
    )
    choice, limit = session["tool_choice"], session["max_output_tokens"]
    if isinstance(choice, dict) and choice["name"] not in [tool.name for tool in tools]:
        raise invalid("tool_choice names a function that is not among the tools.")
    choice = {"name": choice["name"]} if isinstance(choice, dict) else choice
    return ResponseSettings(
        tools, choice, None if limit == "inf" else limit, spoken=session["output_modalities"] == ["audio"]
    )


class Codec:
    """One direction of a call, between the wire's format and the model's samples."""

    def __init__(self, audio_format: Json) -> None:
        self.format = audio_format
        self._law: g711.Law | None = None if audio_format == PCM else audio_format["type"].removeprefix("audio/")
        self._up, self._down = Resampler(g711.RATE, SAMPLE_RATE), Resampler(SAMPLE_RATE, g711.RATE)
        self._odd_byte = b""

    def decode(self, data: bytes) -> Pcm:
        if self._law:
            return self._up.push(g711.decode(data, self._law))
        data = self._odd_byte + data  # a client may split its bytes anywhere
        whole = len(data) - len(data) % 2
        self._odd_byte = data[whole:]
        return wire.decode_pcm(data[:whole], "s16") if whole else np.zeros(0, np.float32)

    def encode(self, pcm: Pcm) -> bytes:
        return g711.encode(self._down.push(pcm), self._law) if self._law else to_int16(pcm)
