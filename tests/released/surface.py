"""Reads the public names off the product."""

import argparse
import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

import duplex
from duplex.options import EngineOptions, SessionOptions
from duplex.session import Reply
from duplex_clients.cli.main import COMMANDS
from duplex_server.agents import IncomingCall

SOURCE = Path(duplex.__file__).parents[1]
HANDED_OUT = {"call": IncomingCall, "reply": Reply}  # an app uses these, and never imports them
SOCKETS = ("/v1/duplex", "/api/chat", "/v1/realtime", "/v1/live/sessions", "/v1/twilio", "/v1/twilio/CA1")
POSTS = ("/v1/twilio", "/v1/twilio/CA1", "/v1/realtime/calls", "/v1/realtime/client_secrets", "/v1/live/sessions")
POSTS += ("/v1/realtime/calls/1/hangup", "/v1/live/sessions/1/hangup")


def parameters(function):
    return [[each.name, each.kind.name, repr(each.default)] for each in inspect.signature(function).parameters.values()]


def python_names():
    """Each name, with its parameters if it is a function, or its fields' choices if it is an event."""
    names = {}
    for name, value in ({name: getattr(duplex, name) for name in duplex.__all__} | HANDED_OUT).items():
        names[name] = parameters(value) if inspect.isfunction(value) else None
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else ()
                names |= {f"{name}.{field.name}{end}": None for end in ("", *(f"={each}" for each in choices))}
        elif inspect.isclass(value):
            for member, found in inspect.getmembers(value):
                if member == "__init__" and name in ("DuplexSession", *HANDED_OUT):
                    continue
                if isinstance(found, property) or (inspect.isroutine(found) and member in vars(value)):
                    names[f"{name}.{member}"] = parameters(found) if callable(found) else None
    return {name: value for name, value in names.items() if not re.search(r"\._[a-z]", name)}


def option_names():
    kinds = SessionOptions, EngineOptions
    return [f"{kind.__name__}.{field.name}" for kind in kinds for field in dataclasses.fields(kind)]


def flags():
    """A flag's first name also gives its DUPLEX_* variable."""
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"duplex_clients.cli.{command}").add_arguments(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = [action.option_strings[:1], action.nargs, type(action).__name__]
                found |= {f"{command} {flag}={choice}": None for choice in action.choices or ()}
    return found


def source_strings():
    files = [path for folder in ("duplex", "server", "clients") for path in (SOURCE / folder).rglob("*.py")]
    return set(re.findall(r'"(\w+)"', "".join(path.read_text("utf-8") for path in files)))


def codes():
    """The manual's words that the source has as strings: codes, kinds of event, messages, stages and keys."""
    manual = "".join(path.read_text("utf-8") for path in (SOURCE / "docs").glob("*.md") if path.stem != "architecture")
    return sorted(source_strings() & set(re.findall(r'`"?([a-z]\w+)"?`', manual)))


def variables():
    return sorted(name for name in source_strings() if name.startswith("DUPLEX_"))


def routes(server):
    found = []
    for path in ("/health", "/ready", "/v1/models"):
        body = httpx.get(server.http + path).raise_for_status().json()
        found += [f"{path} {key}" for key in [*body, *body.get("data", [{}])[0]]]
    for family in text_string_to_metric_families(httpx.get(f"{server.http}/metrics").text):
        found += [f"/metrics {family.name} {family.type}"]
        found += [f"/metrics {sample.name} {sample.labels}" for sample in family.samples]
    for path in SOCKETS:
        with connect(server.url + path, max_queue=None):
            found.append(path)
    for path in POSTS:  # a route may refuse an empty request, but only the router answers "Not Found"
        if httpx.post(server.http + path).text not in ("Not Found", "Method Not Allowed"):
            found.append(f"POST {path}")
    return [each for each in found if "/metrics process_" not in each]
