"""Binds a port and runs the app on it."""

import errno
import logging
import math
import os
import signal
import socket
import threading
import time
from types import FrameType

import uvicorn

from duplex import DuplexError, Engine
from duplex.streaming import wire
from duplex_server.agents import AgentFunction
from duplex_server.app import create_app
from duplex_server.bounds import MAX_HEAD_BYTES, BoundedWebSocket, allow_long_urls, bounded_http
from duplex_server.gateway import Gateway
from duplex_server.settings import Settings
from duplex_server.sharing import paced
from duplex_server.siblings import Siblings
from duplex_server.transports.base import FLUSH_S

LEFTOVERS_S = 3.0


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


class Server(uvicorn.Server):
    """SIGTERM lets calls finish. Ctrl-C, or a second SIGTERM, ends them now. Either way callers are told."""

    def __init__(
        self, engine: Engine, settings: Settings, agent: AgentFunction | None = None, siblings: Siblings | None = None
    ) -> None:
        self.gateway = Gateway(engine, settings, agent, siblings)
        self._stop_at = math.inf
        certificate, key = settings.certificate or (None, None)
        config = uvicorn.Config(
            create_app(self.gateway),
            http=paced(bounded_http(settings.handshake_s), self.gateway.shares),
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            ws=BoundedWebSocket,
            ws_max_size=wire.MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # audio does not deflate
            ssl_certfile=certificate,
            ssl_keyfile=key,
            lifespan="off",
            log_config=None,
            log_level="warning",  # below this it logs URLs, which can hold prompts and keys
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        allow_long_urls()
        # uvicorn takes a refused upgrade for a fault of the app's.
        logging.getLogger("uvicorn.error").addFilter(_is_news)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patient = sig == signal.SIGTERM and not self.gateway.draining
        self.gateway.draining = True
        self._stop_at = time.monotonic() + (self.gateway.settings.grace_s if patient else 0)

    async def on_tick(self, counter: int) -> bool:
        gateway, runtime, now = self.gateway, self.gateway.runtime, time.monotonic()
        if now >= self._stop_at:
            runtime.runner.fail(DuplexError("server_stopping", "The server is shutting down.", retry_after=1))
        if now >= self._stop_at + FLUSH_S:  # in time for their agents to hear of it
            runtime.tools.abandon()
        is_busy = gateway.connections or gateway.agents or runtime.tools.running
        drained = gateway.draining and (not is_busy or now >= self._stop_at + 2 * FLUSH_S)
        return await super().on_tick(counter) or drained


def exit_soon() -> None:
    """Everything of ours has stopped. An app's task that ignores its cancellation, or a stuck thread, must not stay."""
    timer = threading.Timer(LEFTOVERS_S, os._exit, [0])
    timer.daemon = True
    timer.start()


def _is_news(record: logging.LogRecord) -> bool:
    return "without completing handshake" not in str(record.msg)
