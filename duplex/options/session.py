"""The options of one call. Those that are tagged "updatable" can change during it."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

from duplex.errors import DuplexError
from duplex.options.messages import MESSAGES
from duplex.options.rules import (
    PATH,
    SWITCH,
    TABLE,
    TEXT,
    WORDS,
    Rule,
    checked,
    choice,
    declared,
    integer,
    is_text,
    number,
    option,
)
from duplex.tools import Tool, as_tools

MAX_VOICE_BYTES = 12 * 2**20
MAX_PROMPT_CHARS = 100_000  # OpenAI's routes allow 16,384 tokens
SILENCE_MS = BARGE_IN_MS = 480  # unless the app sets them

Mode = Literal["duplex", "turn"]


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


VOICE = Rule(
    "a voice's name, a pathlib.Path, or a file's bytes",
    lambda value: is_text(value) or isinstance(value, os.PathLike | bytes),
    _read_voice,
)
LANGUAGE = Rule(
    'a code such as "es", or "auto"',
    lambda value: is_text(value) and bool(re.fullmatch(r"auto|[A-Za-z]{2,3}([-_][A-Za-z0-9]{2,8})*", value)),
    lambda value: re.split("[-_]", value)[0].lower(),
)
PROMPT = Rule(f"text of at most {MAX_PROMPT_CHARS} characters", lambda value: is_text(value, MAX_PROMPT_CHARS))
GREETING = Rule(f"True, False or {TEXT.wanted}", lambda value: isinstance(value, bool) or is_text(value))
APOLOGY = Rule("text of at most 300 characters", lambda value: is_text(value) and len(value) <= 300)
TOOLS = Rule("a list of functions", lambda value: isinstance(value, list | tuple), as_tools)
FOLDER = Rule(
    "a folder's path", lambda value: PATH.accepts(value) and value != "", lambda value: str(PATH.convert(value))
)
WINDOW = number(5, 3600)
RATE, TEMPERATURE, TOP_K = integer(8000, 192_000), number(0, 100), integer(0, 2**31 - 1)


def updatable(default: Any, rule: Rule) -> Any:
    return option(default, rule, "", "", "updatable")


@dataclasses.dataclass(frozen=True)
class SessionOptions:
    """None leaves the choice to the model, or to the mode. The flags are `duplex run`'s."""

    prompt: str | None = updatable(None, PROMPT)
    voice: str | bytes | None = updatable(None, VOICE)  # a name, or the contents of a clip or a .pt file
    mode: Mode | None = option(None, choice("duplex", "turn"), "--mode", "default: the model's")
    endpointing: Literal["semantic", "vad", "manual"] | None = updatable(None, choice("semantic", "vad", "manual"))
    auto_respond: bool = updatable(True, SWITCH)
    greeting: bool | str = option(False, GREETING)
    barge_in: bool | None = updatable(None, SWITCH)
    barge_in_ms: int | None = updatable(None, integer(0, 10_000))
    silence_ms: int | None = updatable(None, integer(80, 30_000))
    max_turn_ms: int | None = updatable(None, integer(160, 3_600_000))
    max_lag_ms: int = updatable(2000, integer(240, 10_000))
    transcribe: bool | None = option(None, SWITCH, "--transcribe", "print the user's words too")
    input_rate: int = option(24_000, RATE)
    output_rate: int = option(24_000, RATE)
    realtime: bool = option(True, SWITCH)
    seed: int | None = option(None, integer(0, 2**64 - 1))
    greedy: bool = option(False, SWITCH, "--greedy", "always take the likeliest token")
    text_temperature: float = option(0.7, TEMPERATURE, "--text-temperature --temp-text T", "default: 0.7")
    text_top_k: int = option(25, TOP_K, "--text-top-k --topk-text K", "default: 25")
    audio_temperature: float = option(0.8, TEMPERATURE, "--audio-temperature --temp-audio T", "default: 0.8")
    audio_top_k: int = option(250, TOP_K, "--audio-top-k --topk-audio K", "default: 250")
    tools: tuple[Tool, ...] = updatable((), TOOLS)
    metadata: Mapping[str, str] = option({}, TABLE)
    idle_ms: int | None = updatable(None, integer(80, 3_600_000))
    language: str | None = updatable(None, LANGUAGE)
    vocabulary: tuple[str, ...] = updatable((), WORDS)
    pronounce: Mapping[str, str] = updatable({}, TABLE)
    speed: float = updatable(1.0, number(0.25, 4))
    lora: str | None = option(None, Rule("the name of an adapter that the engine has loaded", is_text))
    codes: bool = option(False, SWITCH)
    apology: str | None = updatable(None, APOLOGY)
    history_tokens: int | None = updatable(None, integer(64, 1_000_000))
    client_tools: bool = option(False, SWITCH)
    record: bool = option(True, SWITCH)
    window_s: float | None = option(None, WINDOW)
    history: tuple[dict[str, Any], ...] = option((), MESSAGES)
    knowledge: str | None = updatable(None, FOLDER)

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

    def in_language(self, heard: str | None) -> "SessionOptions":
        """The voice follows the language that the user was heard to speak, unless the options name one."""
        return dataclasses.replace(self, language=heard) if heard and self.language in (None, "auto") else self

    def in_english(self, heard: str | None) -> bool:
        """Whether a stock phrase of ours would be understood."""
        return self.in_language(heard).language in (None, "auto", "en")


def check_session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return checked(SessionOptions, given)


def check_update(given: Mapping[str, Any]) -> dict[str, Any]:
    """A None puts its option back to the default."""
    changes, allowed = check_session_options(given), declared(SessionOptions, "updatable")
    if fixed := [name for name in changes if name not in allowed]:
        raise DuplexError("invalid_option", f"{fixed[0]} cannot change during a call. These can: {', '.join(allowed)}.")
    return {name: getattr(SessionOptions(), name) for name in given if name in allowed} | changes
