"""The messages of /v1/duplex, for both ends. docs/protocols.md describes them."""

import base64
import contextlib
import dataclasses
import json
import re
import struct
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from duplex.commands import Play, PressKey, Update, WireCommand
from duplex.errors import DuplexError
from duplex.events import AudioEvent, Codes, FrameTrace, WireEvent, public_fields
from duplex.frames import Pcm
from duplex.options import check_session_options, check_update
from duplex.streaming.pcm import from_int16, to_int16
from duplex.tools import TIMEOUT_S, Tool

PATH = "/v1/duplex"
MAX_MESSAGE_BYTES = 21 * 2**20  # the longest append to /v1/realtime is 15 MiB, in base64
ENCODINGS = {"f32": "<f4", "s16": "<i2"}
ACK_MESSAGES, ACK_SECONDS = 16, 1.0  # the server acknowledges after either, and a client after the first
MAX_ACK_CHARS = 256
WINDOW_MESSAGES, WINDOW_SECONDS = 256, 5.0  # a client that keeps within both is never held up by the socket

_NAMES = {kind: re.sub("(?<=.)([A-Z])", r"_\1", kind.__name__).lower() for kind in typing.get_args(WireCommand)}
_COMMANDS = {name: kind for kind, name in _NAMES.items()}
_EVENTS = {kind.type: kind for kind in typing.get_args(WireEvent)}

T = TypeVar("T")


class Start(msgspec.Struct, tag="start"):
    options: dict[str, Any] = {}
    encoding: Literal["f32", "s16"] = "f32"
    resumable: Any = False


class Resume(msgspec.Struct, tag="resume"):
    token: Any = None
    received: Any = None


class Ack(msgspec.Struct):
    type: Literal["ack"]
    messages: int


class ToolDescription(msgspec.Struct):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    filler: str | None = None
    timeout_s: float = TIMEOUT_S
    private: bool = False


class FrameCodes(msgspec.Struct):
    text: int
    agent: tuple[int, ...]
    user: tuple[int, ...]


class AudioHeader(msgspec.Struct, tag="audio"):
    index: int
    input_index: int
    turn_id: int | None
    at_ms: int
    piece: str = "PAD"
    queue_ms: float = 0.0
    compute_ms: float = 0.0
    codes: FrameCodes | msgspec.UnsetType = msgspec.UNSET


def _invalid(problem: str) -> DuplexError:
    return DuplexError("invalid_message", problem)


def parse(
    text: str | bytes, tag: str | None = "type", hook: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    """With no bounds, so only for short messages and for a server's own."""
    try:
        message = json.loads(text, object_hook=hook)
    except (ValueError, RecursionError):
        raise DuplexError("invalid_message", "A text message must be JSON.") from None
    if not isinstance(message, dict) or (tag and not isinstance(message.get(tag), str)):
        with_tag = f' with a "{tag}"' if tag else ""
        raise DuplexError("invalid_message", f"A text message must be a JSON object{with_tag}.")
    return message


def message(kind: str, /, **fields: Any) -> str:
    return json.dumps({"type": kind, **fields})


def fatal(error: DuplexError) -> str:
    return message("fatal", code=error.code, message=error.message, retry_after=error.retry_after)


def pack_options(options: dict[str, Any]) -> dict[str, Any]:
    options = dict(options)
    if isinstance(options.get("voice"), bytes):
        options["voice"] = {"base64": base64.b64encode(options["voice"]).decode()}
    if "tools" in options:
        options["tools"] = [
            {**tool.spec, "filler": tool.opening_filler, "timeout_s": tool.timeout_s, "private": tool.private}
            for tool in options["tools"]
        ]
    return options


def _unpack_options(options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(voice := options.get("voice"), dict):
        options["voice"] = typed(voice.get("base64"), bytes, "invalid_voice")
    if options.get("tools") is not None:
        described = typed(options["tools"], list[ToolDescription], "invalid_option")
        options["tools"] = [Tool(*msgspec.structs.astuple(each)) for each in described]
    return options


def typed(value: Any, kind: type[T], code: str = "invalid_message") -> T:
    """Parsed JSON as `kind`, or an error that says which field is wrong."""
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:  # also raised for a lone surrogate
        raise DuplexError(code, f"{str(error)[:200]!a}"[1:-1] + ".") from None


def decode_opening(fields: dict[str, Any]) -> Start | Resume:
    if fields["type"] == "resume":
        return typed(fields, Resume)
    if fields["type"] != "start":
        raise _invalid('The first message must be {"type": "start", "options": {...}}.')
    start = typed(fields, Start)
    start.options = check_session_options(_unpack_options(start.options))
    return start


def acknowledged(data: str | bytes) -> int | None:
    """The count of messages in a client's ack, or None if this is anything else."""
    if isinstance(data, str) and len(data) <= MAX_ACK_CHARS and '"ack"' in data:
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(data, type=Ack).messages
    return None


def encode_command(command: WireCommand) -> str:
    fields = {"options": pack_options(command.options)} if isinstance(command, Update) else vars(command)
    if isinstance(command, Play):
        fields = fields | {"sound": base64.b64encode(command.sound).decode()}
    return message(_NAMES[type(command)], **fields)


def decode_command(fields: dict[str, Any]) -> WireCommand:
    name = fields["type"]
    if name not in _COMMANDS:
        raise _invalid(f"Unknown message type {name[:40]!a}. The commands are: {', '.join(_COMMANDS)}.")
    if name == "update":
        return Update(check_update(_unpack_options(typed(fields, Update).options)))
    required = {each.name for each in dataclasses.fields(_COMMANDS[name]) if each.default is dataclasses.MISSING}
    command: WireCommand = typed(
        fields, _COMMANDS[name], "invalid_argument" if required <= fields.keys() else "invalid_message"
    )
    if isinstance(command, PressKey) and not re.fullmatch("[0-9*#A-D]", command.digit):
        raise DuplexError("invalid_argument", "A key is one of 0 to 9, *, # and A to D.")
    return command


def sample_bytes(encoding: str) -> int:
    return np.dtype(ENCODINGS[encoding]).itemsize


def encode_pcm(pcm: Pcm, encoding: str) -> bytes:
    return to_int16(pcm) if encoding == "s16" else pcm.astype("<f4", copy=False).tobytes()


def check_whole_samples(data: bytes, encoding: str) -> None:
    if len(data) % sample_bytes(encoding):
        raise DuplexError("invalid_audio", f"{len(data)} bytes is not a whole number of {encoding} samples.")


def decode_pcm(data: bytes, encoding: str) -> Pcm:
    check_whole_samples(data, encoding)
    samples = np.frombuffer(data, ENCODINGS[encoding])
    return from_int16(samples) if encoding == "s16" else samples.astype(np.float32)


def encode_event(event: WireEvent, encoding: str) -> str | bytes:
    if not isinstance(event, AudioEvent):
        return json.dumps(public_fields(event))
    head = AudioHeader(event.index, event.input_index, event.turn_id, event.at_ms, *event._trace)
    if event.codes:
        head.codes = FrameCodes(*event.codes)
    header = msgspec.json.encode(head)
    header += b" " * (-len(header) % 4)  # so that a browser can view the samples in place
    return struct.pack("<I", len(header)) + header + encode_pcm(event.pcm, encoding)


def decode_audio(data: bytes, encoding: str) -> AudioEvent:
    end = 4 + int.from_bytes(data[:4], "little")
    head = typed(parse(data[4:end]), AudioHeader)
    place = {"index": head.index, "input_index": head.input_index, "at_ms": head.at_ms}
    trace = FrameTrace(head.piece, head.queue_ms, head.compute_ms)
    codes = Codes(*msgspec.structs.astuple(head.codes)) if isinstance(head.codes, FrameCodes) else None
    return AudioEvent(pcm=decode_pcm(data[end:], encoding), turn_id=head.turn_id, **place, _trace=trace, codes=codes)


def decode_event(fields: dict[str, Any]) -> WireEvent | None:
    """None for an event from a later version, whose new kinds and fields are not faults either."""
    if not (kind := _EVENTS.get(fields["type"])):
        return None
    try:
        event: WireEvent = kind(
            **{each.name: fields[each.name] for each in dataclasses.fields(kind) if each.init and each.name in fields}
        )
    except TypeError:
        raise _invalid(f"The server sent a {kind.type} event with a field missing.") from None
    return event
