"""`duplex serve`."""

import argparse
import asyncio
import dataclasses
import gc
import logging
import signal
import sys
from functools import partial
from pathlib import Path

from duplex import DuplexError, Engine
from duplex.engine import runtime_of
from duplex.models.base import ModelInfo
from duplex.options import EngineOptions
from duplex_clients.browser import DEMO
from duplex_clients.cli.flags import add_engine_arguments, add_options, engine_settings, given_options
from duplex_clients.cli.logs import configure_logs
from duplex_clients.cli.loop import run_fast
from duplex_server.access import is_loopback
from duplex_server.cluster.children import Recipe
from duplex_server.cluster.layout import serve_with_several, wants_several
from duplex_server.serve import Server, bind, exit_soon
from duplex_server.settings import Settings
from duplex_server.tls import certificate_in

log = logging.getLogger("duplex")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag can also be a variable: --max-sessions is DUPLEX_MAX_SESSIONS. Lists take commas."
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    add("--port", type=int, default=8998, help="default: 8998; 0 picks a free one")
    add("--ssl", type=Path, metavar="DIR", help="serve TLS with DIR's cert.pem and key.pem, made if missing")
    add_options(parser, Settings)
    parser.set_defaults(page=DEMO)
    add_options(parser, EngineOptions, "server")
    add("--log-format", choices=["text", "json"], default="text")
    add("--log-level", choices=["info", "warning", "error"], default="info")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    logs = partial(configure_logs, arguments.log_format, arguments.log_level)
    logs()
    options = engine_settings(arguments)
    engine = Engine(arguments.model, **options)
    settings = Settings(**given_options(arguments, Settings))
    _check_page(settings.page or DEMO, arguments)
    with bind(arguments.host, arguments.port) as listener:
        address, port = listener.getsockname()[:2]
        certificate = certificate_in(arguments.ssl, arguments.host) if arguments.ssl else None
        settings = dataclasses.replace(settings, loopback_only=is_loopback(address), certificate=certificate)
        if (settings.public_url or not settings.loopback_only) and not settings.api_keys:
            where = settings.public_url or arguments.host
            log.warning("Anyone who can reach %s can use this server. Set --api-key or DUPLEX_API_KEY.", where)

        server = Server(engine, settings)  # before the model, so that a fault in an agent's file is reported at once
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        announce = partial(_announce, f"{'https' if arguments.ssl else 'http'}://{host}:{port}", arguments.log_format)
        if wants_several(arguments.model, runtime_of(engine).options):
            recipe = Recipe(arguments.model, options, settings, logs, run_fast)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            try:
                if asyncio.run(serve_with_several(recipe, listener, announce)):
                    exit_soon()
                    return 0
            except asyncio.CancelledError:
                return 128 + signal.SIGTERM
            signal.signal(signal.SIGTERM, on_sigterm)
        runtime_of(engine).load()

        async def serve() -> None:
            async with engine:
                await server.gateway.warm_up()
                announce(server.gateway.info)
                await server.serve([listener])
            exit_soon()

        gc.freeze()  # a full collection over torch's modules takes longer than a frame
        run_fast(serve())
    return 0


def _announce(url: str, log_format: str, info: ModelInfo) -> None:
    for line in filter(None, (info.notice, f"Serving {info.name} on {info.device} ({info.path} path) at {url}")):
        log.warning(line) if log_format == "json" else print(line, file=sys.stderr, flush=True)


def _check_page(page: Path, arguments: argparse.Namespace) -> None:
    if not (page / "index.html").is_file():
        raise DuplexError("invalid_option", f"--static must be a folder with an index.html, and {page} is not.")
    agent_file = (arguments.agent or "").rpartition(":")[0]
    private = {"--ssl": arguments.ssl, "--record": arguments.record, "--voices": arguments.voices}
    for flag, path in (private | {"--agent": agent_file.endswith(".py") and agent_file}).items():
        if path and Path(path).expanduser().resolve().is_relative_to(page.resolve()):
            message = f"{path} ({flag}) is inside {page} (--static), so anyone could download it."
            raise DuplexError("invalid_option", f"{message} Give the page a folder of its own.")
