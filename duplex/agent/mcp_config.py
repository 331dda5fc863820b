"""Which MCP servers to use: those of the option `mcp`, and those in the `mcpServers` file that other programs read."""

import json
import logging
import os
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec

from duplex.errors import DuplexError
from duplex.system.textfile import read_text

SYNONYMS = {"serverUrl": "url", "httpUrl": "url", "transport": "type", "excludeTools": "disabledTools"}
HARMLESS = ("description", "autoApprove", "alwaysAllow", "trust")  # no tool waits for approval here
VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")

log = logging.getLogger("duplex")


class ServerConfig(msgspec.Struct, rename="camel"):
    """A command or a URL. Its values may be secrets, so messages name only its fields."""

    command: str = ""
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"] | None = None
    include_tools: list[str] | None = None
    disabled_tools: list[str] = []

    def offers(self, tool: str) -> bool:
        return tool not in self.disabled_tools and (self.include_tools is None or tool in self.include_tools)


def from_option(target: str, place: int) -> tuple[str, ServerConfig]:
    """What to call it in messages, which leaves out whatever may be a secret, and the server."""
    if target.startswith(("http://", "https://")):
        address = target.split("/")[2].partition("?")[0].rpartition("@")[2]
        return f"{address} (number {place} in mcp)", ServerConfig(url=target)
    try:
        command, *arguments = shlex.split(target)
    except ValueError:
        raise DuplexError("invalid_option", f"Number {place} in mcp is empty, or has an unclosed quote.") from None
    return f"{command} (number {place} in mcp)", ServerConfig(command, list(arguments))


def read_config(path: Path) -> dict[str, ServerConfig]:
    """By their names. Those that are switched off are left out."""
    try:
        document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where, rule = f"line {error.lineno}, column {error.colno}", "straight quotes, no comments and no last comma"
        raise DuplexError("invalid_file", f"{path} is not JSON at {where}: {error.msg}. JSON has {rule}.") from None
    except (ValueError, RecursionError) as error:
        raise DuplexError("invalid_file", f"Cannot use {path}: {error}.") from None
    entries = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not entries or not isinstance(entries, dict):
        raise DuplexError("invalid_file", f'{path} names no server. It needs {{"mcpServers": {{"NAME": {{...}}}}}}.')
    servers = {}
    for name, entry in entries.items():
        try:
            entry = msgspec.convert(entry, dict[str, Any])
            switch = msgspec.convert(entry, Switch)
            if switch.enabled and not switch.disabled:
                servers[name] = _server(name, entry)
        except ValueError as error:
            raise DuplexError("invalid_file", f"Cannot use the server {name!r} in {path}: {error}.") from None
    return servers


class Switch(msgspec.Struct):
    enabled: bool = True
    disabled: bool = False


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {key!r} twice in one object")
    return dict(pairs)


def _server(name: str, entry: dict[str, Any]) -> ServerConfig:
    entry = _without_repeats([(SYNONYMS.get(key, key), value) for key, value in entry.items() if value is not None])
    known = {each.encode_name for each in msgspec.structs.fields(ServerConfig)}
    server = msgspec.convert({key: _expanded(entry[key]) for key in entry.keys() & known}, ServerConfig)
    if bool(server.command) == bool(server.url):
        raise ValueError('it needs either "command" or "url"')
    if server.type and (server.type == "stdio") != bool(server.command):
        raise ValueError(f'the type "{server.type}" does not go with "{"url" if server.url else "command"}"')
    if server.url and not re.match(r"https?://[^\s/]+\S*\Z", server.url):
        raise ValueError('"url" must begin with http:// or https://, and have no spaces')
    server.headers = {header: value.strip() for header, value in server.headers.items()}
    for header, value in server.headers.items():
        if not (re.fullmatch(r"[!-9;-~]+", header) and re.fullmatch(r"[ -~]*", value)):
            raise ValueError(f"the header {header.partition(':')[0]!r} has a character that HTTP does not allow there")
    unused = entry.keys() - known - {*HARMLESS, *Switch.__struct_fields__}
    unused |= {key for key in (("args", "env", "cwd") if server.url else ("headers",)) if entry.get(key)}
    if limits := sorted(key for key in unused if "tool" in key.lower()):  # callers would get tools meant to be hidden
        raise ValueError(f'"{limits[0]}" is not known. Choose its tools with "includeTools" or "disabledTools"')
    if unused:
        log.warning("These fields of the MCP server %s have no effect: %s.", name, ", ".join(sorted(unused)))
    return server


def _expanded(value: Any) -> Any:
    """With the environment's values in place of `${NAME}`, `${env:NAME}` and `${NAME:-default}`."""

    def look_up(variable: re.Match[str]) -> str:
        name, default = variable.groups()
        if name not in os.environ and default is None:
            raise ValueError(f"it needs the environment variable {name}, which is not set")
        return os.environ.get(name) or default or ""

    if isinstance(value, dict):
        return {key: _expanded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each) for each in value]
    return VARIABLE.sub(look_up, value) if isinstance(value, str) else value
