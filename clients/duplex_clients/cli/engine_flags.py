"""The flags that choose and size a model. The second names are those of NVIDIA's scripts."""

import argparse
import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

from duplex.errors import DuplexError
from duplex.options import EngineOptions


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", "--hf-repo", help="a hub name, a folder, cascade, parrot, or seeded:tiny, seeded:small or seeded:7b")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU; on a CPU, float32 if it fits")
    add("--cache-bits", type=int, choices=[16, 8, 4], help="for keys and values (default: the widest that fits)")
    add("--weight-bits", type=int, choices=[16, 8, 4], help="for weights (default: the widest that fits)")
    add("--int8-cache", action="store_true", default=None, help="the same as --cache-bits 8")
    add("--int8-weights", action="store_true", default=None, help="the same as --weight-bits 8")
    add("--batch-invariant", action="store_true", default=None, help="a seeded call gives the same bits under any load")
    add("--max-sessions", type=int, metavar="N", help="the most calls at once (default: what memory holds)")
    add("--window", choices=["pinned", "sliding"], help="whether the persona stays in view (default: pinned)")
    add("--cache-gb", type=float, metavar="GB", help="device memory for calls (default: what is free)")
    add("--host-cache-gb", type=float, metavar="GB", help="host memory for parked calls")
    add("--detector", choices=["silero", "energy"], help="how speech is detected (default: silero)")
    add("--voices", "--voice-prompt-dir", metavar="PATH", help="a folder or archive of voices, in place of the model's")
    add("--tokenizer", metavar="FILE", help="a SentencePiece model, in place of the model's")
    add("--lm-weights", "--moshi-weight", metavar="FILE", help="language model weights, in place of the model's")
    add("--mimi-weights", "--mimi-weight", metavar="CODEC", help="another codec: a file, a folder or kyutai/mimi")
    add("--lora", action="append", metavar="NAME=PATH", help="an adapter that calls may pick by name; may be repeated")
    add("--lora-weight", metavar="FILE", help="an adapter to merge into the model, for every call")
    add("--config-path", metavar="FILE", help="a config.json, in place of the model's")
    add(
        "--cpu-offload", action="store_true", help="accepted for NVIDIA's scripts; weights are never split over devices"
    )


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("transcripts and answers").add_argument
    add("--transcriber", metavar="MODEL", help="a Whisper model, loaded at start (default: openai/whisper-base)")
    add("--llm-url", metavar="URL", help="answer through vLLM or another OpenAI-compatible server")
    add("--llm-model", metavar="MODEL", help="that server's model; with no URL, a chat model to run here")
    add("--llm-api-key", metavar="KEY", help="that server's key")
    add("--llm-extra", type=json.loads, metavar="JSON", help="fields to add to each request to that server")
    add("--llm-timeout-s", type=float, metavar="S", help="the longest wait for its next word (default: 8)")
    for part, job in (("stt", "transcribe"), ("tts", "speak")):
        add(f"--{part}-url", metavar="URL", help=f"{job} through an OpenAI-compatible server")
        add(f"--{part}-model", metavar="MODEL", help="that server's model")
        add(f"--{part}-api-key", metavar="KEY", help="that server's key")
    add("--turn-model", metavar="MODEL", help="a Smart Turn model, by hub name or file, to tell when a turn has ended")
    add("--mcp", action="append", metavar="SERVER", help="give calls this MCP server's tools: a URL or a command")
    add("--record", metavar="DIR", help="write each call's audio and events here")
    add("--no-speculate", dest="speculate", action="store_false", default=None, help="wait for each turn to end")


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The engine options that were given."""
    if arguments.cpu_offload:
        logging.getLogger("duplex").warning("--cpu-offload has no effect. If the GPU is too small, use --weight-bits.")
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(EngineOptions)}
    given["lora"] = _adapters(given["lora"] or ()) or None
    return {name: value for name, value in given.items() if value is not None}


def _adapters(flags: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in filter(None, flags):
        name, _, path = (part.strip() for part in flag.partition("="))
        if not name or not path:
            raise DuplexError("invalid_option", f"--lora takes NAME=PATH, such as clinic=runs/clinic, not {flag!r}.")
        if adapters.setdefault(name, path) != path:
            raise DuplexError("invalid_option", f"--lora gives the name {name} to two adapters.")
    return adapters
