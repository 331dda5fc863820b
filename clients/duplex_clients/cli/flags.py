"""Flags, made from the options' own declarations."""

import argparse
import logging
import os
from collections.abc import Sequence
from typing import Any

from duplex.errors import DuplexError
from duplex.options import EngineOptions
from duplex.options.rules import SWITCH, declared


def add_options(parser: argparse._ActionsContainer, kind: type, tag: str | None = None) -> None:
    """A flag that is not given leaves None."""
    for name, option in declared(kind, tag).items():
        if not (words := option.flag.split()):
            continue
        parsing = dict(option.rule.parsing)
        if option.rule is SWITCH:
            parsing["action"] = "store_false" if words[0].startswith("--no-") else "store_true"
        elif not words[-1].startswith("--"):
            parsing["metavar"] = words.pop()
        repeats = "; may be repeated" * (parsing.get("action") == "append")
        parser.add_argument(*words, dest=name, default=None, help=option.help + repeats, **parsing)


def given_options(arguments: argparse.Namespace, kind: type) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name, option in declared(kind).items() if option.flag}
    return {name: value for name, value in given.items() if value is not None}


def add_access_arguments(parser: argparse.ArgumentParser) -> None:
    """For calling a server. Its own variables are the defaults, and of several tokens the first is used."""
    add, token = parser.add_argument, os.environ.get("DUPLEX_TWILIO_AUTH_TOKEN")
    add("--api-key", metavar="KEY", default=os.environ.get("DUPLEX_API_KEY"), help="the server's key")
    add("--twilio-auth-token", metavar="TOKEN", default=token, type=_first, help="sign calls to /v1/twilio with this")
    public_url = os.environ.get("DUPLEX_PUBLIC_URL")
    add("--public-url", metavar="URL", default=public_url, help="the server's, if the URL that you call is another")


def _first(values: str) -> str:
    return values.split(",")[0].strip()


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", "--hf-repo", help="a hub name, a folder, cascade, parrot, or seeded:tiny, seeded:small or seeded:7b")
    add_options(group, EngineOptions, "model")
    add("--cpu-offload", action="store_true", help="accepted for NVIDIA's scripts; weights stay on one device")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_options(parser.add_argument_group("transcripts and answers"), EngineOptions, "backend")


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The engine options that were given."""
    if arguments.cpu_offload:
        logging.getLogger("duplex").warning("--cpu-offload has no effect. If the GPU is too small, use --weight-bits.")
    given = given_options(arguments, EngineOptions)
    if adapters := _adapters(given.pop("lora", ())):
        given["lora"] = adapters
    return given


def _adapters(flags: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in filter(None, flags):
        name, _, path = (part.strip() for part in flag.partition("="))
        if not name or not path:
            raise DuplexError("invalid_option", f"--lora takes NAME=PATH, such as clinic=runs/clinic, not {flag!r}.")
        if adapters.setdefault(name, path) != path:
            raise DuplexError("invalid_option", f"--lora gives the name {name} to two adapters.")
    return adapters
