"""What each package may import. Arrows point down, so each may name only those that are listed above it."""

import ast
from collections import defaultdict

import pytest

from tests.support.cli import ROOT

ANYWHERE = {"errors", "frames", "tools", "options", "commands", "events"}  # plain values
ENGINE = {
    "errors": "",
    "frames": "",
    "system": "errors",
    "tools": "errors system",
    "options": "errors tools",
    "commands": "errors frames tools options",
    "events": "frames options commands",
    "text": "",
    "streaming": "system",
    "cache": "",
    "kernels": "cache",
    "prefill": "cache",
    "scheduler": "cache prefill",
    "models": "system text streaming cache kernels prefill scheduler",
    "turns": "streaming scheduler models",
    "core": "system scheduler models turns",
    "backends": "system text streaming kernels scheduler models turns",
    "agent": "system text streaming turns backends",
    "runtime": "system text streaming scheduler models turns core backends agent",
    "session": "streaming",
    "engine": "models runtime session",
    "check": "system cache prefill scheduler models turns core runtime",
}
SERVER = {
    "settings": "",
    "tls": "",
    "client_secrets": "",
    "reading": "",
    "bounds": "reading",
    "sharing": "bounds",
    "agents": "",
    "siblings": "",
    "gateway": "settings agents siblings",
    "access": "settings client_secrets gateway",
    "status": "siblings gateway",
    "metrics": "status",
    "protocols": "reading agents siblings gateway",
    "transports": "gateway",
    "driver": "reading gateway protocols transports",
    "routes": "settings client_secrets reading siblings access gateway protocols transports driver",
    "app": "settings sharing access agents gateway status metrics protocols routes",
    "serve": "settings bounds sharing agents siblings gateway transports app",
    "cluster": "settings siblings gateway status transports serve",
}
FOLDERS = {"duplex": ROOT / "duplex", "duplex_server": ROOT / "server" / "duplex_server"}


def imported_by(path):
    """Dotted names. That of `from a import b` is a.b."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def imports_within(package):
    graph = defaultdict(set)
    for path in FOLDERS[package].rglob("*.py"):
        part = path.relative_to(FOLDERS[package]).with_suffix("").parts[0]
        graph[part] |= {name.split(".")[1] for name in imported_by(path) if name.startswith(f"{package}.")} - {part}
    del graph["__init__"]
    return graph


@pytest.mark.parametrize(("package", "layers"), [("duplex", ENGINE), ("duplex_server", SERVER)])
def test_each_part_imports_only_what_it_may(package, layers):
    graph, above = imports_within(package), set()
    assert graph.keys() == layers.keys()
    for part, listed in layers.items():
        allowed = set(listed.split()) | (set() if part in ANYWHERE else ANYWHERE & above)
        assert allowed <= above, part
        assert graph[part] <= allowed, part
        above.add(part)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("duplex", "duplex_server duplex_clients"),
        ("duplex/turns", "asyncio threading time torch"),
        ("duplex/scheduler", "asyncio threading time torch"),
        ("server/duplex_server", "duplex.agent duplex.runtime.worker duplex.runtime.call duplex_clients"),
        ("server/duplex_server/protocols", "starlette aiortc duplex.runtime.handle"),
    ],
)
def test_what_a_folder_must_not_know(folder, forbidden):
    used = {name for path in (ROOT / folder).rglob("*.py") for name in imported_by(path)}
    assert used
    assert not {name for name in used for each in forbidden.split() if f"{name}.".startswith(f"{each}.")}
