"""A server's first process. It starts the others, hands each connection to one, and replaces any that fails."""

import asyncio
import contextlib
import logging
import math
import multiprocessing
import os
import secrets
import signal
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from duplex import DuplexError
from duplex.backends.stt.local import LocalTranscriber
from duplex.core.service import calls_address
from duplex.models.base import ModelInfo
from duplex.options import engine_options
from duplex.scheduler.admission import Wanted
from duplex.system.channel import answer_questions, ask
from duplex.system.process import BACKOFF_S, MAX_BACKOFF_S, Health
from duplex_server.cluster import children
from duplex_server.cluster.children import Recipe, part_of
from duplex_server.siblings import SUPERVISOR
from duplex_server.status import Status, Tally, Whole, counters_of

SLOW_S = 0.6  # without a heartbeat, after which a front end is handed no connections
BLOCKED_S = 10.0  # and after which it is replaced
WATCH_S = 0.1
LEAVING_S = 15.0  # for front ends to exit, once their calls have been ended
HOPELESS_AFTER = 3  # replacements in a row that did not start

log = logging.getLogger("duplex")


class Child:
    """A place that some process fills."""

    process: BaseProcess
    name: str

    def __init__(self, role: str, recipe: Recipe) -> None:
        self.role, self.recipe = role, recipe
        self.is_up = False
        self.error: DuplexError | None = None  # that stopped its latest start
        self.restarts = self.failed_starts = 0
        self.retry_at: float | None = None

    def spawn(self, target: Callable[..., None], *arguments: object) -> None:
        self.process = multiprocessing.get_context("spawn").Process(target=target, args=(self.recipe, *arguments))
        self.error = self.retry_at = None
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # until the child has a handler of its own
        try:
            self.process.start()
        finally:
            signal.signal(signal.SIGINT, before)

    def start(self, folder: Path) -> None:
        for stale in (folder / self.name, calls_address(folder / self.name)):
            stale.unlink(missing_ok=True)
        self.spawn(children.run_core, folder, self.name)

    def came_up(self) -> None:
        self.is_up, self.failed_starts = True, 0

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            assert self.process.pid
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


class FrontEnd(Child):
    status: Status | None = None
    drained = False

    def __init__(self, recipe: Recipe, cores: list[str], devices: str | None) -> None:
        super().__init__("front end", recipe)
        self._cores, self._devices, self.orders = cores, devices, socket.socket(socket.AF_UNIX)

    def start(self, folder: Path) -> None:
        self.orders.close()
        self.orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.orders.setblocking(False)
        self.name, self.status = secrets.token_hex(8), None
        self.heard_at, self.handed, self.load = 0.0, 0, 0  # connections: ever, and those that it has or is about to
        with theirs:
            self.spawn(children.run_front_end, folder, self.name, theirs, self._cores, self._devices)

    def order(self, order: bytes, *descriptors: int) -> bool:
        with contextlib.suppress(OSError):
            return bool(socket.send_fds(self.orders, [order], descriptors))
        return False


class Supervisor:
    """Enter it, start any cores, start the front ends, and `serve`. Leaving kills whatever is left."""

    def __init__(self, recipe: Recipe, listener: socket.socket) -> None:
        self.recipe, self._listener = recipe, listener
        self._options = engine_options(recipe.options)
        self._cores: list[Child] = []
        self._front_ends: list[FrontEnd] = []
        self._retired: Tally = Counter()  # the counts of front ends that have gone
        self._transcriber: LocalTranscriber | None = None
        self._loading = asyncio.Lock()
        self._stop_at = math.inf
        self._accepting = False
        self._held: socket.socket | None = None  # accepted, and not yet handed over
        self._untold, self._stop_order = list[FrontEnd](), children.STOP

    async def __aenter__(self) -> "Supervisor":
        self._temporary = tempfile.TemporaryDirectory(prefix="duplex-")
        self._folder = Path(self._temporary.name)
        self._questions = await answer_questions(self._folder / SUPERVISOR, self._answer)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._accept(False)
        for child in (*self._front_ends, *self._cores):
            child.kill()
        if self._transcriber:
            self._transcriber.close()
        self._questions.close()
        self._temporary.cleanup()

    # Starting

    async def start_cores(self) -> int:
        """Returns the most calls that they would take."""
        devices = self._options.devices or (None,)
        host_gb = self._options.host_cache_gb
        if host_gb is None and len(devices) > 1 and "cpu" not in devices:  # each would otherwise take half of it
            from duplex.system.devices import choose_device, free_bytes

            host_gb = free_bytes(choose_device("cpu")) / 2e9
        own = {"host_cache_gb": host_gb and host_gb / len(devices)}
        for index, device in enumerate(devices):
            self._cores.append(core := Child("core", part_of(self.recipe, index, len(devices), device=device, **own)))
            core.name = f"core-{index}"
            core.start(self._folder)
        try:
            await self._wait_until_up(self._cores)
        except DuplexError:
            while self._cores:
                self._cores.pop().kill()
            raise
        loads = [(await ask(self._folder / core.name, "describe"))[1] for core in self._cores]
        return sum(max(load.most_calls(Wanted(is_duplex)) for is_duplex in (True, False)) for load in loads)

    async def start_front_ends(self, count: int, **options: Any) -> ModelInfo:
        recipe, cores = self.recipe._replace(options=self.recipe.options | options), [core.name for core in self._cores]
        devices = self._options.device if len(cores) > 1 else None
        count = min(count, recipe.settings.max_connections)
        for index in range(count):
            self._front_ends.append(FrontEnd(part_of(recipe, index, count, device=self._first_device), cores, devices))
            self._front_ends[-1].start(self._folder)
        await self._wait_until_up(self._front_ends)
        return self._info

    @property
    def _first_device(self) -> str | None:
        return next(iter(self._options.devices), None)

    async def _wait_until_up(self, starting: Sequence[Child]) -> None:
        while not all(child.is_up for child in starting):
            await asyncio.sleep(WATCH_S / 4)
            await self._greet_cores()
            if lost := next((child for child in starting if not child.process.is_alive()), None):
                ended = f"A {lost.role}'s process ended with status {lost.process.exitcode} as it started."
                raise lost.error or DuplexError("engine_failed", f"{ended} Is memory short?")

    async def _greet_cores(self) -> None:
        for core in self._cores:
            with contextlib.suppress(DuplexError, TimeoutError):
                if not core.is_up and await asyncio.wait_for(ask(self._folder / core.name, "describe"), WATCH_S):
                    core.came_up()

    # Serving

    async def serve(self) -> None:
        """SIGTERM lets calls finish. Ctrl-C, or a second SIGTERM, ends them now."""
        self._listener.setblocking(False)
        watched_at = time.monotonic()
        while time.monotonic() < self._stop_at:
            now, before = time.monotonic(), watched_at
            for child in self._front_ends:  # time for which the whole machine stood still is not held against one
                child.heard_at += max(0, now - before - SLOW_S)
            watched_at = now
            for each in (*self._cores, *self._front_ends):
                self._watch(each, now)
            await self._greet_cores()
            up = [child for child in self._front_ends if child.is_up]
            is_over = self._stop_at < math.inf and all(child.drained for child in up)
            self._deliver()
            self._accept(bool(up) and not (is_over or self._held))
            if is_over and not up:
                return
            for child in up if is_over else ():
                child.order(children.EXIT)
            await asyncio.sleep(WATCH_S)

    def stop(self, patient: bool) -> None:
        patient &= self._stop_at == math.inf
        self._stop_at = min(self._stop_at, time.monotonic() + patient * self.recipe.settings.grace_s + LEAVING_S)
        self._untold, self._stop_order = self._front_ends, children.DRAIN if patient else children.STOP
        self._deliver()

    def _deliver(self) -> None:
        """What front ends whose queues were full could not be sent."""
        self._untold = [child for child in self._untold if not child.order(self._stop_order)]
        for child in self._by_preference() if self._held else ():
            if self._held and child.order(children.CONNECTION, self._held.fileno()):
                child.handed, child.load = child.handed + 1, child.load + 1
                self._held.close()
                self._held = None

    def _watch(self, child: Child, now: float) -> None:
        stopping = self._stop_at < math.inf
        is_silent = isinstance(child, FrontEnd) and child.is_up and now > child.heard_at + BLOCKED_S
        if is_silent and child.process.is_alive():
            log.error("A front end has been blocked for %.0f s. An agent must not hold up its event loop.", BLOCKED_S)
            child.kill()
        if child.retry_at is None and not child.process.is_alive():
            self._bury(child, now, quietly=stopping)
        if child.retry_at is not None and now >= child.retry_at and not stopping:
            child.restarts += 1
            child.start(self._folder)

    def _bury(self, child: Child, now: float, quietly: bool) -> None:
        if not quietly:
            why = child.error.message if child.error else f"Its status was {child.process.exitcode}."
            log.error("A %s's process has ended, and will be replaced. %s", child.role, why)
        child.kill()  # whatever it had started
        child.failed_starts += not child.is_up
        child.is_up = False
        child.retry_at = now + min(BACKOFF_S * (2 ** min(child.failed_starts, 8) - 1), MAX_BACKOFF_S)
        if isinstance(child, FrontEnd):
            (self._folder / f"front-{child.name}").unlink(missing_ok=True)
            self._retired.update(counters_of(child.status.tally) if child.status else {})
            child.status = None

    def _accept(self, accepting: bool) -> None:
        """While no front end can take them, callers wait in the listener's queue."""
        if accepting != self._accepting:
            loop, self._accepting = asyncio.get_running_loop(), accepting
            loop.add_reader(self._listener, self._hand_over) if accepting else loop.remove_reader(self._listener)

    def _hand_over(self) -> None:
        with contextlib.suppress(OSError):
            self._held = self._listener.accept()[0]
        self._deliver()
        self._accept(not self._held)

    def _by_preference(self) -> list[FrontEnd]:
        def rank(child: FrontEnd) -> tuple[bool, bool, int]:
            return now > child.heard_at + SLOW_S, not child.status or not child.status.takes_calls, child.load

        now = time.monotonic()
        return sorted((child for child in self._front_ends if child.is_up), key=rank)

    # Its children's questions

    async def _answer(self, question: str, *arguments: Any) -> object:
        answers: dict[str, Callable[..., Any]] = {"beat": self._beat, "whole": self._whole, "failed": self._failed}
        if question in answers:
            return answers[question](*arguments)
        transcriber = await asyncio.shield(self._load_transcriber())
        return await transcriber.hear(*arguments) if question == "hear" else (transcriber.loaded, len(self._front_ends))

    def _beat(
        self, name: str, status: Status, busy: int, taken: int, drained: bool, info: ModelInfo
    ) -> tuple[str | None, list[Health]]:
        for child in self._front_ends:
            if child.name == name and child.retry_at is None:
                child.status, child.heard_at, child.load = status, time.monotonic(), busy + child.handed - taken
                child.drained = drained
                child.came_up()
        self._info, best = info, [each for each in self._by_preference() if each.name != name][:1]
        return next((each.name for each in best if each.status and each.status.takes_calls), None), self._health()

    def _whole(self, asker: str) -> Whole:
        others = [child for child in self._front_ends if child.name != asker and child.status]
        recent = time.monotonic() - SLOW_S
        statuses = [each.status.as_heard(each.heard_at > recent) for each in others if each.status]
        pids = [child.process.pid for child in (*self._cores, *self._front_ends) if child.is_up and child.name != asker]
        return Whole(statuses, self._retired, self._health(), [os.getpid(), *filter(None, pids)])

    def _failed(self, name: str, error: DuplexError) -> None:
        for child in (*self._cores, *self._front_ends):
            child.error = error if child.name == name else child.error

    def _health(self) -> list[Health]:
        health = [process.health for process in self._transcriber.processes] if self._transcriber else []
        groups: list[Sequence[Child]] = [self._cores, self._front_ends]
        for group in filter(None, groups):
            recovering, restarts = not all(each.is_up for each in group), sum(each.restarts for each in group)
            hopeless = any(each.failed_starts >= HOPELESS_AFTER for each in group)
            health.append(Health(group[0].role, True, recovering and self._stop_at == math.inf, hopeless, restarts))
        return health

    async def _load_transcriber(self) -> LocalTranscriber:
        async with self._loading:
            if not self._transcriber:
                self._transcriber = LocalTranscriber(self._options.transcriber, self._first_device)
                try:
                    await asyncio.to_thread(self._transcriber.load)
                except DuplexError:
                    self._transcriber.close()
                    self._transcriber = None
                    raise
            return self._transcriber
