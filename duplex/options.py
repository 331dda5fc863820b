"""The settings of a session and of an engine, and the checks on them."""

import dataclasses
import difflib
import numbers
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from duplex.errors import DuplexError
from duplex.tools import Tool, as_tools

MAX_TEXT_CHARS = 20_000
MAX_ENTRIES = 256
MAX_VOICE_BYTES = 12 * 2**20
SILENCE_MS = BARGE_IN_MS = 480  # unless the app sets them

Mode = Literal["duplex", "turn"]
Bits = Literal[16, 8, 4]


@dataclass(frozen=True)
class SessionOptions:
    """None leaves the choice to the model, or to the mode."""

    prompt: str | None = None
    voice: str | bytes | None = None  # a name, or the contents of a clip or a .pt file
    mode: Mode | None = None
    endpointing: Literal["semantic", "vad", "manual"] | None = None
    auto_respond: bool = True
    greeting: bool | str = False
    barge_in: bool | None = None
    barge_in_ms: int | None = None
    silence_ms: int | None = None
    max_turn_ms: int | None = None
    max_lag_ms: int = 2000
    transcribe: bool | None = None  # None: if an answerer needs the words anyway
    input_rate: int = 24_000
    output_rate: int = 24_000
    realtime: bool = True
    seed: int | None = None
    greedy: bool = False
    text_temperature: float = 0.7
    text_top_k: int = 25
    audio_temperature: float = 0.8
    audio_top_k: int = 250
    tools: tuple[Tool, ...] = ()
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    idle_ms: int | None = None
    language: str | None = None  # a code, or "auto"
    vocabulary: tuple[str, ...] = ()
    pronounce: Mapping[str, str] = dataclasses.field(default_factory=dict)
    speed: float = 1.0
    lora: str | None = None  # an adapter's name, never a path
    codes: bool = False

    @property
    def ends_by_meaning(self) -> bool:
        """Left undecided by `resolved`, so that setting `silence_ms` during a call has the same effect as before it."""
        by_default = self.mode == "turn" and self.endpointing is None and self.silence_ms is None
        return by_default or self.endpointing == "semantic"

    @property
    def interrupts_by_meaning(self) -> bool:
        return self.barge_in_ms is None and (self.mode == "turn" or bool(self.barge_in))

    def resolved(self, default_mode: Mode) -> "SessionOptions":
        """These options with `mode` and `barge_in` decided."""
        mode = self.mode or ("turn" if self.endpointing == "manual" else default_mode)
        if mode == "duplex" and self.endpointing == "manual":
            raise DuplexError("invalid_option", 'endpointing="manual" needs mode="turn".')
        barge_in = mode == "turn" if self.barge_in is None else self.barge_in
        return dataclasses.replace(self, mode=mode, barge_in=barge_in)


UPDATABLE = (
    *("prompt", "voice", "endpointing", "auto_respond", "barge_in", "barge_in_ms"),
    *("silence_ms", "max_turn_ms", "max_lag_ms", "idle_ms", "tools"),
    *("language", "vocabulary", "pronounce", "speed"),
)


@dataclass(frozen=True)
class EngineOptions:
    device: str | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    cache_bits: Bits | None = None  # None: the widest that fits
    weight_bits: Bits | None = None
    int8_cache: bool = False  # the same as cache_bits=8
    int8_weights: bool = False  # and weight_bits=8
    batch_invariant: bool = False
    max_sessions: int | None = None
    window: Literal["pinned", "sliding"] = "pinned"
    cache_gb: float | None = None
    host_cache_gb: float | None = None
    detector: Literal["silero", "energy"] | None = None
    voices: Path | None = None
    tokenizer: Path | None = None
    lm_weights: Path | None = None
    mimi_weights: str | None = None  # a file, a folder or a hub name
    lora: Mapping[str, str] = dataclasses.field(default_factory=dict)  # adapters: a path or a hub name for each name
    lora_weight: str | None = None  # an adapter to merge into the model
    config_path: Path | None = None
    transcriber: str | None = None
    llm_url: str | None = None
    llm_model: str | None = None
    llm_api_key: str | None = dataclasses.field(default=None, repr=False)
    answerer: Callable[[list[dict[str, str]]], AsyncIterator[str]] | None = None
    speculate: bool = True
    llm_extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    llm_timeout_s: float | None = None
    stt_url: str | None = None
    stt_model: str | None = None
    stt_api_key: str | None = dataclasses.field(default=None, repr=False)
    tts_url: str | None = None
    tts_model: str | None = None
    tts_api_key: str | None = dataclasses.field(default=None, repr=False)
    turn_model: str | None = None
    mcp: tuple[str, ...] = ()
    record: Path | None = None
    agent: Callable[..., Any] | str | None = None


@dataclass(frozen=True)
class Rule:
    """What an option accepts, and how to say so."""

    wanted: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


def _integer(low: int, high: int) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool) and low <= int(value) <= high

    return Rule(f"a whole number from {low} to {high}", accepts, int)


def _number(low: float, high: float) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not (isinstance(value, bool) or value < low) and value <= high

    return Rule(f"a number from {low:g} to {high:g}", accepts, float)


def _choice(*choices: str) -> Rule:
    return Rule(" or ".join(map(repr, choices)), lambda value: isinstance(value, str) and value in choices)


def is_text(value: Any) -> bool:
    """JSON can carry half of a surrogate pair, which no tokenizer or encoder takes."""
    return isinstance(value, str) and len(value) <= MAX_TEXT_CHARS and not re.search("[\ud800-\udfff]", value)


def _is_voice(value: Any) -> bool:
    return is_text(value) or isinstance(value, os.PathLike | bytes)


def _read_voice(voice: str | bytes | os.PathLike[str]) -> str | bytes:
    """Only a Path opens a file, so a name that came from a caller can never read one."""
    if isinstance(path := voice, os.PathLike):
        try:
            with open(path, "rb") as file:
                voice = file.read(MAX_VOICE_BYTES + 1)
        except OSError as error:
            raise DuplexError("invalid_voice", f"Cannot read the voice file {path}: {error.strerror}.") from None
    assert isinstance(voice, str | bytes)
    if voice == b"":
        raise DuplexError("invalid_voice", "The voice file is empty.")
    if len(voice) > MAX_VOICE_BYTES:
        raise DuplexError("invalid_voice", f"The voice file is over {MAX_VOICE_BYTES >> 20} MiB. Use a shorter clip.")
    return voice


def _is_short_texts(values: Any) -> bool:
    return len(values) <= MAX_ENTRIES and all(map(is_text, values)) and sum(map(len, values)) <= MAX_TEXT_CHARS


def _is_adapters(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and re.fullmatch(r"\w[\w.:/-]{0,63}", name) and _is_place(place)
        for name, place in value.items()
    )


def _is_place(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


_WORDS = Rule(
    f"a list of at most {MAX_ENTRIES} strings, {MAX_TEXT_CHARS} characters in all",
    lambda value: isinstance(value, list | tuple) and _is_short_texts(value),
    tuple,
)
_TABLE = Rule(
    f"a dict of at most {MAX_ENTRIES} strings to strings, {MAX_TEXT_CHARS} characters on each side",
    lambda value: isinstance(value, Mapping) and _is_short_texts(value.keys()) and _is_short_texts(value.values()),
    dict,
)
_URL = Rule("an http:// or https:// URL", lambda value: bool(re.fullmatch(r"https?://[^\s/]+\S*", str(value))), str)
_FLAG = Rule("True or False", lambda value: isinstance(value, bool))
_BITS = Rule("16, 8 or 4", lambda value: isinstance(value, numbers.Integral) and int(value) in (16, 8, 4), int)
_TEXT = Rule(f"text of at most {MAX_TEXT_CHARS} characters", is_text)
_PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike), lambda value: Path(value).expanduser())
_NAME = Rule("a model's name or folder", lambda value: isinstance(value, str | os.PathLike), os.fspath)

_SESSION_RULES = {
    "prompt": _TEXT,
    "voice": Rule("a voice's name, a pathlib.Path, or a file's bytes", _is_voice, _read_voice),
    "mode": _choice("duplex", "turn"),
    "endpointing": _choice("semantic", "vad", "manual"),
    "auto_respond": _FLAG,
    "greeting": Rule(f"True, False or {_TEXT.wanted}", lambda value: isinstance(value, bool) or is_text(value)),
    "barge_in": _FLAG,
    "barge_in_ms": _integer(0, 10_000),
    "silence_ms": _integer(80, 30_000),
    "max_turn_ms": _integer(160, 3_600_000),
    "max_lag_ms": _integer(240, 10_000),
    "transcribe": _FLAG,
    "input_rate": _integer(8000, 192_000),
    "output_rate": _integer(8000, 192_000),
    "realtime": _FLAG,
    "seed": _integer(0, 2**64 - 1),
    "greedy": _FLAG,
    "text_temperature": _number(0, 100),
    "text_top_k": _integer(0, 2**31 - 1),
    "audio_temperature": _number(0, 100),
    "audio_top_k": _integer(0, 2**31 - 1),
    "tools": Rule("a list of functions", lambda value: isinstance(value, list | tuple), as_tools),
    "metadata": _TABLE,
    "idle_ms": _integer(80, 3_600_000),
    "language": Rule(
        'a code such as "es", or "auto"',
        lambda value: (
            isinstance(value, str) and bool(re.fullmatch(r"auto|[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,8})*", value))
        ),
        lambda value: re.split("[-_]", value)[0].lower(),
    ),
    "vocabulary": _WORDS,
    "pronounce": _TABLE,
    "speed": _number(0.25, 4),
    "lora": Rule("the name of an adapter that the engine has loaded", is_text),
    "codes": _FLAG,
}

_ENGINE_RULES = {
    "device": Rule('"cpu", "cuda" or "cuda:N"', lambda value: str(value).split(":")[0] in ("cpu", "cuda"), str),
    "dtype": _choice("float32", "bfloat16"),
    "cache_bits": _BITS,
    "weight_bits": _BITS,
    "int8_cache": _FLAG,
    "int8_weights": _FLAG,
    "batch_invariant": _FLAG,
    "max_sessions": _integer(1, 4096),
    "window": _choice("pinned", "sliding"),
    "cache_gb": _number(0, 100_000),
    "host_cache_gb": _number(0, 100_000),
    "detector": _choice("silero", "energy"),
    "voices": _PATH,
    "tokenizer": _PATH,
    "lm_weights": _PATH,
    "mimi_weights": Rule("a path or a hub name", _PATH.accepts, os.path.expanduser),
    "lora": Rule(
        "a dict from names (up to 64 letters, digits and . _ : / -) to adapters' paths or hub names",
        _is_adapters,
        lambda value: {name: os.fspath(place) for name, place in value.items()},
    ),
    "lora_weight": Rule("an adapter's path or hub name", _is_place, os.fspath),
    "config_path": _PATH,
    "transcriber": _NAME,
    "llm_url": _URL,
    "llm_model": _NAME,
    "llm_api_key": _TEXT,
    "answerer": Rule("an async generator function that takes the messages so far", callable),
    "speculate": _FLAG,
    "llm_extra": Rule("a dict of fields to add to each chat request", lambda value: isinstance(value, Mapping), dict),
    "llm_timeout_s": _number(0.01, 3600),
    "stt_url": _URL,
    "stt_model": _NAME,
    "stt_api_key": _TEXT,
    "tts_url": _URL,
    "tts_model": _NAME,
    "tts_api_key": _TEXT,
    "turn_model": _NAME,
    "mcp": Rule(
        "a list of URLs or commands",
        lambda value: is_text(value) or _WORDS.accepts(value),
        lambda value: (value,) if isinstance(value, str) else tuple(value),
    ),
    "record": _PATH,
    "agent": Rule(
        'an async function that takes a call, or "FILE:NAME"', lambda value: callable(value) or is_text(value)
    ),
}


def _checked(given: Mapping[str, Any], rules: Mapping[str, Rule]) -> dict[str, Any]:
    """`given` without its Nones, which stand for defaults."""
    checked = {}
    for name, value in given.items():
        if name not in rules:
            near = difflib.get_close_matches(name[:80], rules, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The options are: {', '.join(rules)}."
            raise DuplexError("invalid_option", f"Unknown option {name[:80]!r}. {hint}")
        if value is None:
            continue
        if not rules[name].accepts(value):
            # Text is left out of the message: it may be a prompt, and messages reach logs.
            shown = "" if isinstance(value, str) and len(value) > 20 else f", not {value!r:.40}"
            raise DuplexError("invalid_option", f"{name} must be {rules[name].wanted}{shown}.")
        checked[name] = rules[name].convert(value)
    return checked


def check_session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return _checked(given, _SESSION_RULES)


def check_update(given: Mapping[str, Any]) -> dict[str, Any]:
    changes = check_session_options(given)
    for name in changes:
        if name not in UPDATABLE:
            raise DuplexError(
                "invalid_option", f"{name} cannot change during a call. These can: {', '.join(UPDATABLE)}."
            )
    return changes


def engine_options(given: Mapping[str, Any]) -> EngineOptions:
    options = _checked(given, _ENGINE_RULES)
    for flag, bits in (("int8_cache", "cache_bits"), ("int8_weights", "weight_bits")):
        if options.get(flag) and options.setdefault(bits, 8) != 8:
            raise DuplexError("invalid_option", f"{flag} means {bits}=8, and {bits} is {options[bits]}. Give only one.")
    if options.get("lora") and "lora_weight" in options:
        message = "lora_weight changes the model for every call, and other adapters would not fit it. Name all in lora."
        raise DuplexError("invalid_option", message)
    return EngineOptions(**options)
