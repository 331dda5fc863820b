"""Binds a port and runs the app on it."""

import errno
import os
import socket
from pathlib import Path

import uvicorn

from duplex.errors import DuplexError
from duplex.serving.runtime import Runtime
from duplex.streaming import wire
from duplex_server.app import create_app


def bind(host: str, port: int) -> socket.socket:
    """Call this before loading a model, so that a busy port is reported at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            message = f"Port {port} on {host} is in use. Stop the program that has it, or choose another with --port."
            raise DuplexError("port_in_use", message) from None
        cause = os.strerror(number) if number and number > 0 else error
        raise DuplexError(
            "cannot_listen", f"Cannot listen on {host}:{port} ({cause}). Check --host and --port."
        ) from None
    # Accepted sockets inherit this. Without it, Nagle's algorithm holds back a frame that follows a small message.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(runtime: Runtime, demo: Path | None = None) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            create_app(runtime, demo),
            ws="websockets-sansio",
            ws_max_size=wire.MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # audio does not deflate
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,  # a URL can hold a prompt
            timeout_graceful_shutdown=5,
        )
    )
