"""Serve a model over WebSockets."""

import argparse
import asyncio
import sys

from duplex.config import engine_options
from duplex.serving.runtime import Runtime
from duplex_clients.browser import DEMO
from duplex_clients.cli.engine_flags import add_engine_arguments, engine_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    parser.add_argument("--port", type=int, default=8998, help="default: 8998; 0 picks a free one")
    add_engine_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from duplex_server.serve import bind, create_server  # other commands run without the server's libraries

    options = engine_options(engine_settings(arguments))
    with bind(arguments.host, arguments.port) as listener:
        runtime = Runtime.load_now(arguments.model, options)
        info, host = runtime.model.info, f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        print(
            f"Serving {info.name} on {info.device} ({info.path} path, up to {runtime.model.capacity.sessions} calls) "
            f"at http://{host}:{listener.getsockname()[1]}",
            file=sys.stderr,
            flush=True,
        )

        async def serve() -> None:
            try:
                await create_server(runtime, demo=DEMO).serve([listener])
            finally:
                await runtime.stop()

        asyncio.run(serve())
    return 0
