"""A session's configuration: what is refused, what has no effect here, and the options that the rest stands for."""

from typing import Any

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE
from duplex.models.base import ModelInfo
from duplex.options import Mode
from duplex.streaming import g711, wire
from duplex_server.protocols.live.messages import Backend, Changes, Config, Format
from duplex_server.protocols.models import lora_for
from duplex_server.protocols.realtime.session import EAGERNESS_MS, invalid
from duplex_server.protocols.voices import voice_for

PATH = "/v1/live/sessions"
RATES = {"audio/pcm": (SAMPLE_RATE, 16_000), "audio/pcmu": (g711.RATE,), "audio/pcma": (g711.RATE,)}  # default first


def unsupported(message: str) -> DuplexError:
    return DuplexError("unsupported", message)


def read_config(fields: Any) -> Config:
    """The `session` of a `session.start`, or of a WebRTC offer."""
    config = wire.typed(fields, Config, "invalid_value")
    check_changes(config)
    if config.store:
        raise unsupported("Sessions are not stored for forks or downloads. The server's --record keeps recordings.")
    if any(message.role is None for message in config.input or ()):
        raise invalid("Each item of input is a message, with a role.")
    if (wanted := audio_format(config)).rate not in RATES[wanted.type]:
        raise invalid("The formats are audio/pcm at a rate of 16000 or 24000, and audio/pcmu and audio/pcma at 8000.")
    return config


def check_changes(changes: Changes) -> None:
    delegation = changes.delegation
    if changes.triggers or (delegation and (delegation.type == "decisions" or delegation.decisions)):
        raise unsupported('Decisions and their triggers are not served. Use "client" or "responses" delegation.')
    if not (delegation and (backend := delegation.responses)):
        return
    if delegation.type != "responses":
        raise invalid('delegation.responses needs a delegation.type of "responses".')
    if backend.include_input_audio:
        raise unsupported("include_input_audio is not served: the chat model reads transcripts.")
    named = [] if isinstance(backend.tool_choice, str | None) else [backend.tool_choice]
    if hosted := [tool.type for tool in (*(backend.tools or ()), *named) if tool.type != "function"]:
        raise unsupported(f"Only function tools are served, and not {hosted[0][:40]!a}.")


def without_effect(changes: Changes) -> list[str]:
    """Settings that only tune OpenAI's own models, so the call is of use without them."""
    if not (delegation := changes.delegation):
        return []
    backend = delegation.responses or Backend()
    names = [name for name in ("model", "reasoning", "service_tier", "text") if getattr(backend, name) is not None]
    names += ["parallel_tool_calls"] * (backend.parallel_tool_calls is False)
    delay = ["delegation.acknowledgement_delay_ms"] * (delegation.acknowledgement_delay_ms is not None)
    return [f"delegation.responses.{name}" for name in names] + delay


def audio_format(config: Config) -> Format:
    given = (config.audio and config.audio.format) or Format()
    return Format(given.type, RATES[given.type][0] if given.rate is None else given.rate)


def mode_for(model: ModelInfo) -> Mode:
    return "duplex" if "duplex" in model.modes else "turn"


def speech_options(config: Config, model: ModelInfo) -> dict[str, Any]:
    voice = config.audio.output.voice if config.audio and config.audio.output else None
    options: dict[str, Any] = {
        "lora": lora_for(model, config.model),
        "voice": voice_for(model, voice if isinstance(voice, str | None) else voice.id),
    }
    if mode_for(model) == "turn" and config.speech_eagerness in ("low", "high"):
        options |= {"endpointing": "semantic", "silence_ms": EAGERNESS_MS[config.speech_eagerness]}
    return options
