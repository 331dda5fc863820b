"""The real server on a loopback port, over any model."""

import asyncio
import contextlib
import threading
import time
from typing import NamedTuple

from duplex.backends.pool import Backends
from duplex.runtime.runtime import Runtime
from duplex_server.serve import Server, bind
from duplex_server.settings import Settings
from tests.support.conversation import loaded


class Served(NamedTuple):
    port: int
    runtime: Runtime
    backends: Backends
    server: Server

    @property
    def url(self):
        return f"ws://127.0.0.1:{self.port}"

    @property
    def http(self):
        return f"http://127.0.0.1:{self.port}"


@contextlib.contextmanager
def serving(model, detector="energy", **settings):
    """Serves `model`, or an Engine, on a thread of its own."""
    engine = loaded(model, detector=detector)
    server = Server(engine, Settings(**settings))

    async def serve(listener):
        async with engine:
            await server.serve([listener])

    with bind("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(serve(listener)))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield Served(listener.getsockname()[1], engine.runtime, engine.backends, server)
        finally:
            server.should_exit = True
            thread.join()


async def eventually(condition, seconds=20):
    """Wait for something that another thread or process brings about."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def free_port():
    with bind("127.0.0.1", 0) as listener:
        return listener.getsockname()[1]
