"""What a supervisor's children run."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from duplex import DuplexError, Engine
from duplex.core.service import CoreService
from duplex.engine import runtime_of
from duplex.errors import needs_engine
from duplex.options import engine_options
from duplex.runtime.cores import RemoteCores
from duplex.runtime.load import load_model
from duplex.system.channel import ask
from duplex_server.cluster.forwarding import Forwarding
from duplex_server.serve import Server, exit_soon
from duplex_server.settings import Settings
from duplex_server.siblings import SUPERVISOR, Siblings
from duplex_server.status import own_status

HEARTBEAT_S = 0.2
CONNECTION, DRAIN, STOP, EXIT = b"c", b"d", b"s", b"e"  # what a front end is sent. A connection comes with its socket

log = logging.getLogger("duplex")


class Recipe(NamedTuple):
    """What `duplex serve` was asked for."""

    model: str | None
    options: dict[str, Any]
    settings: Settings
    configure_logs: Callable[[], None]
    run_loop: Callable[..., Any]
    notice: str | None = None  # why the cascade is running in the speech model's place


@contextlib.contextmanager
def _as_child(recipe: Recipe, folder: Path, name: str) -> Iterator[None]:
    """It stops when it is told to, or when its supervisor dies, and not on the signals that reach the whole group."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # ignoring them would be inherited by programs that an agent starts
    os.setpgid(0, 0)  # so that what it starts can be killed with it
    threading.Thread(target=_follow_supervisor, name="duplex-orphan", daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which a killed process would leave behind
    recipe.configure_logs()
    try:
        yield
    except (DuplexError, ModuleNotFoundError) as error:
        told = error if isinstance(error, DuplexError) else needs_engine(error)
        asyncio.run(ask(folder / SUPERVISOR, "failed", name, told))
        os._exit(1)


def _follow_supervisor() -> None:
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.killpg(0, signal.SIGKILL)


def run_core(recipe: Recipe, folder: Path, name: str) -> None:
    with _as_child(recipe, folder, name):
        model = load_model(recipe.model, engine_options(recipe.options), may_fall_back=False)
        model.warm_up()
        service = CoreService(model, folder / name)
        gc.freeze()  # a full collection over torch's modules takes longer than a frame
    try:
        service.run()
    except Exception:
        log.exception("The core on %s failed", model.info.device)
        os._exit(1)  # with a dead CUDA context, the usual way out can hang


def run_front_end(
    recipe: Recipe, folder: Path, name: str, orders: socket.socket, cores: Sequence[str], devices: str | None
) -> None:
    with _as_child(recipe, folder, name):
        model = RemoteCores([folder / core for core in cores], devices) if cores else recipe.model
        engine = Engine(model, **recipe.options)
        runtime_of(engine).supervisor = folder / SUPERVISOR
        server = FrontEnd(engine, recipe.settings, Siblings(name, folder), orders)
        runtime_of(engine).load()
        if recipe.notice:
            speaker = runtime_of(engine).model
            speaker.info = dataclasses.replace(speaker.info, notice=recipe.notice)
        gc.freeze()
        recipe.run_loop(server.run_with(engine))


class FrontEnd(Server):
    """It listens on nothing: the supervisor hands it connections."""

    def __init__(self, engine: Engine, settings: Settings, siblings: Siblings, orders: socket.socket) -> None:
        super().__init__(engine, settings, siblings=siblings)
        self.config.app = self._forwarding = Forwarding(self.config.app, self.gateway)  # type: ignore[arg-type]
        self._orders, self._taken, self._drained = orders, 0, False
        self._adopting: set[asyncio.Task[None]] = set()

    async def run_with(self, engine: Engine) -> None:
        async with engine:
            await self.gateway.warm_up()
            await self.serve([])
        exit_soon()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        siblings, loop = self.gateway.siblings, asyncio.get_running_loop()
        assert siblings.folder
        self._orders.setblocking(False)
        loop.add_reader(self._orders, self._take_order)
        self.servers.append(
            await asyncio.start_unix_server(self._forwarding.attend, siblings.folder / f"front-{siblings.name}")
        )
        beating = asyncio.create_task(self._beat(siblings.folder / SUPERVISOR))
        await super().main_loop()
        loop.remove_reader(self._orders)
        beating.cancel()

    async def on_tick(self, counter: int) -> bool:
        """Once it has no calls it still serves the others' requests, until they have none either."""
        self._drained = await super().on_tick(counter)
        if self.gateway.runtime.runner.failure and not self.gateway.draining:  # so that it is replaced
            return True
        return self.should_exit

    async def _beat(self, supervisor: Path) -> None:
        gateway = self.gateway
        while True:
            busy = max(gateway.connections, len(self.server_state.connections)) + len(self._adopting)
            beat = gateway.name, own_status(gateway), busy, self._taken, self._drained, gateway.info
            with contextlib.suppress(DuplexError):
                gateway.siblings.roomiest, gateway.runtime.shared_health = await ask(supervisor, "beat", *beat)
            await asyncio.sleep(HEARTBEAT_S)

    def _take_order(self) -> None:
        order, descriptors, *_ = socket.recv_fds(self._orders, 1, 1, socket.MSG_CMSG_CLOEXEC)
        if order in (EXIT, b""):
            self.should_exit = True
        elif order != CONNECTION:
            self.handle_exit(signal.SIGTERM if order == DRAIN else signal.SIGINT, None)
        self._taken += order == CONNECTION
        for descriptor in descriptors:  # there is none if this process has too many files open
            os.set_inheritable(descriptor, False)
            task = asyncio.create_task(self._adopt(socket.socket(fileno=descriptor)))
            self._adopting.add(task)
            task.add_done_callback(self._adopting.discard)

    async def _adopt(self, connection: socket.socket) -> None:
        config, loop = self.config, asyncio.get_running_loop()
        arguments: dict[str, Any] = {"config": config, "server_state": self.server_state, "app_state": {}}
        with contextlib.suppress(OSError):  # the caller has left, or does not speak TLS
            await loop.connect_accepted_socket(
                lambda: config.http_protocol_class(**arguments), connection, ssl=config.ssl
            )


def part_of(recipe: Recipe, index: int, count: int, **options: Any) -> Recipe:
    """For one of `count` processes, which divide the server's limits between them."""

    def part(limit: int) -> int:
        return limit // count + (index < limit % count)

    if limit := recipe.options.get("max_sessions"):
        options["max_sessions"] = part(limit)
    settings = dataclasses.replace(recipe.settings, max_connections=max(1, part(recipe.settings.max_connections)))
    return recipe._replace(options=recipe.options | {"frontends": None} | options, settings=settings)
