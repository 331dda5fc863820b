"""The options of an engine. A flag's second name is that of NVIDIA's scripts."""

import json
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from duplex.errors import DuplexError
from duplex.options.rules import PATH, SWITCH, TEXT, WORDS, Rule, checked, choice, integer, is_text, number, option
from duplex.options.session import WINDOW

Bits = Literal[16, 8, 4]


def _is_place(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _is_adapters(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and re.fullmatch(r"\w[\w.:/-]{0,63}", name) and _is_place(place)
        for name, place in value.items()
    )


def _as_urls(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)


def _as_devices(value: Any) -> list[str]:
    return [each.strip() for each in ",".join(_as_urls(value)).split(",")]


def _is_devices(value: Any) -> bool:
    gpus = [f"{each}:0" if each == "cuda" else each for each in _as_devices(value) if each != "cpu"]
    return all(each.startswith(("cuda:", "cpu:")) for each in gpus) and len(set(gpus)) == len(gpus)


BITS, GIGABYTES = choice(16, 8, 4), number(0, 100_000)
DEVICE = Rule(
    '"cpu", "cuda" or "cuda:N", or several different GPUs with commas',
    _is_devices,
    lambda value: ",".join(_as_devices(value)),
)
URLS = Rule(
    "an http:// or https:// URL, or a list of them",
    lambda value: bool(_as_urls(value)) and all(re.fullmatch(r"https?://[^\s/]+\S*", url) for url in _as_urls(value)),
    _as_urls,
    {"action": "append"},
)
NAME = Rule("a model's name or folder", PATH.accepts, os.fspath)
CODEC = Rule("a path or a hub name", PATH.accepts, os.path.expanduser)
ADAPTER = Rule("an adapter's path or hub name", _is_place, os.fspath)
ADAPTERS = Rule(
    "a dict from names (up to 64 letters, digits and . _ : / -) to adapters' paths or hub names",
    _is_adapters,
    lambda value: {name: os.fspath(place) for name, place in value.items()},
    {"action": "append"},
)
FIELDS = Rule(
    "a dict of fields to add to each chat request", lambda value: isinstance(value, Mapping), dict, {"type": json.loads}
)
SERVERS = Rule(
    "a list of URLs or commands",
    lambda value: is_text(value) or WORDS.accepts(value),
    lambda value: (value,) if isinstance(value, str) else tuple(value),
    {"action": "append"},
)
ANSWERER = Rule("an async generator function that takes the messages so far", callable)
AGENT = Rule('an async function that takes a call, or "FILE:NAME"', lambda value: callable(value) or is_text(value))


def model(default: Any, rule: Rule, flag: str, help: str) -> Any:
    """For whichever model speaks. Every command that loads one has its flag."""
    return option(default, rule, flag, help, "model")


def personaplex(default: Any, rule: Rule, flag: str, help: str) -> Any:
    """Likewise, but the cascade has no use for it."""
    return option(default, rule, flag, help, "model", "personaplex")


def backend(default: Any, rule: Rule, flag: str, help: str, *tags: str) -> Any:
    """Only the commands that hold calls have its flag."""
    return option(default, rule, flag, help, "backend", *tags)


@dataclass(frozen=True)
class EngineOptions:
    device: str | None = personaplex(
        None, DEVICE, "--device", "cpu, cuda or cuda:N; serve takes several (default: a GPU)"
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = personaplex(
        None,
        choice("float32", "bfloat16", "float16"),
        "--dtype",
        "default: 16 bits on a GPU, and 32 where a CPU has room",
    )
    cache_bits: Bits | None = personaplex(None, BITS, "--cache-bits", "for keys and values (default: widest that fits)")
    weight_bits: Bits | None = personaplex(None, BITS, "--weight-bits", "for weights (default: widest that fits)")
    batch_invariant: bool = personaplex(False, SWITCH, "--batch-invariant", "the same seeded bits under any load")
    max_sessions: int | None = model(None, integer(1, 4096), "--max-sessions N", "calls at once (default: what fits)")
    window: Literal["pinned", "sliding"] = personaplex(
        "pinned", choice("pinned", "sliding"), "--window", "whether the persona stays in view (default: pinned)"
    )
    window_s: float | None = personaplex(
        None, WINDOW, "--window-s S", "the most that a call remembers, besides its persona (default: the model's)"
    )
    cache_gb: float | None = personaplex(
        None, GIGABYTES, "--cache-gb GB", "device memory for calls (default: all free)"
    )
    host_cache_gb: float | None = personaplex(None, GIGABYTES, "--host-cache-gb GB", "host memory for parked calls")
    detector: Literal["silero", "energy"] | None = model(
        None, choice("silero", "energy"), "--detector", "how speech is detected (default: silero)"
    )
    voices: Path | None = model(None, PATH, "--voices --voice-prompt-dir PATH", "another folder or archive of voices")
    tokenizer: Path | None = personaplex(None, PATH, "--tokenizer FILE", "another SentencePiece model")
    lm_weights: Path | None = personaplex(
        None, PATH, "--lm-weights --moshi-weight FILE", "other language model weights"
    )
    mimi_weights: str | None = personaplex(
        None, CODEC, "--mimi-weights --mimi-weight CODEC", "another codec: a file, a folder or kyutai/mimi"
    )
    lora: Mapping[str, str] = model({}, ADAPTERS, "--lora NAME=PATH", "an adapter that calls may pick by name")
    lora_weight: str | None = model(None, ADAPTER, "--lora-weight FILE", "an adapter to merge in, for every call")
    config_path: Path | None = personaplex(None, PATH, "--config-path FILE", "another config.json")

    transcriber: str | None = backend(None, NAME, "--transcriber MODEL", "a Whisper or Parakeet model, loaded at start")
    llm_url: tuple[str, ...] = backend((), URLS, "--llm-url URL", "answer through an OpenAI-compatible server")
    llm_model: str | None = backend(
        None, NAME, "--llm-model MODEL", "that server's model; with no URL, one to run here"
    )
    llm_api_key: str | None = backend(None, TEXT, "--llm-api-key KEY", "that server's key", "secret")
    llm_extra: Mapping[str, Any] = backend({}, FIELDS, "--llm-extra JSON", "fields to add to each request to it")
    llm_timeout_s: float | None = backend(
        None, number(0.01, 3600), "--llm-timeout-s S", "for its next word (default: 8)"
    )
    answerer: Callable[[list[dict[str, str]]], AsyncIterator[str]] | None = option(None, ANSWERER)
    speculate: bool = backend(True, SWITCH, "--no-speculate", "wait for each turn to end")
    stt_url: tuple[str, ...] = backend((), URLS, "--stt-url URL", "transcribe through an OpenAI-compatible server")
    stt_model: str | None = backend(None, NAME, "--stt-model MODEL", "that server's model")
    stt_api_key: str | None = backend(None, TEXT, "--stt-api-key KEY", "that server's key", "secret")
    tts_url: tuple[str, ...] = backend((), URLS, "--tts-url URL", "speak through an OpenAI-compatible server")
    tts_model: str | None = backend(None, NAME, "--tts-model MODEL", "that server's model")
    tts_api_key: str | None = backend(None, TEXT, "--tts-api-key KEY", "that server's key", "secret")
    turn_model: str | None = backend(None, NAME, "--turn-model MODEL", "a Smart Turn model, by hub name or file")
    mcp: tuple[str, ...] = backend(
        (), SERVERS, "--mcp SERVER", "give calls this MCP server's tools: a URL or a command"
    )
    mcp_config: Path | None = backend(
        None, PATH, "--mcp-config FILE", "likewise, for the servers in an mcpServers file"
    )
    record: Path | None = backend(None, PATH, "--record DIR", "write each call's audio and events here")
    record_keys: bool = backend(False, SWITCH, "--record-keys", "keep callers' key presses in recordings")
    agent: Callable[..., Any] | str | None = option(
        None, AGENT, "--agent FILE:NAME", "an async function that takes each call, such as clinic.py:clinic", "server"
    )
    frontends: int | None = option(
        None,
        integer(1, 256),
        "--frontends N",
        "processes for sockets and agents (default: what the calls need)",
        "server",
    )

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(self.device.split(",")) if self.device else ()

    @property
    def has_chat_model(self) -> bool:
        return bool(self.llm_url or self.llm_model or self.answerer)

    @property
    def loads_transcriber(self) -> bool:
        """With a speech model, at start."""
        return bool(self.transcriber or self.has_chat_model) and not self.stt_url


def engine_options(given: Mapping[str, Any]) -> EngineOptions:
    options = EngineOptions(**checked(EngineOptions, given))
    if options.lora and options.lora_weight:
        problem = "lora_weight changes the model for every call, and other adapters would not fit it. Name all in lora."
    elif options.answerer and (options.llm_url or options.llm_model):
        problem = "Give an answerer or a chat model, not both."
    elif options.stt_url and options.transcriber:
        problem = "Give transcriber or stt_url, not both. The server's model is stt_model."
    elif options.stt_model and not options.stt_url:
        problem = "stt_model needs stt_url. For a model that runs here, give transcriber."
    elif options.max_sessions and options.max_sessions < max(options.frontends or 1, len(options.devices)):
        problem = (
            "max_sessions is for the whole server, so it must be at least the number of front ends and of devices."
        )
    elif options.record_keys and not options.record:
        problem = "record_keys needs record, the folder for recordings."
    else:
        return options
    raise DuplexError("invalid_option", problem)
