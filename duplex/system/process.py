"""An object in a process of its own, at low priority, so that its work takes no time and no GIL from the worker."""

import asyncio
import contextlib
import ctypes
import importlib
import logging
import math
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from duplex.errors import DuplexError

NICENESS = 10
IDLE_S = 0.5
WATCH_S = 0.25
STOPPED_S = 2.0  # by a signal
ASLEEP_S = 10.0  # with work to do, and using no CPU
STUCK_S = 120.0  # on one request, however busy
RELOAD_S = 600.0  # for a replacement. The first child has no limit, since it may have a model to download
TRIES = 2  # more would let one request that kills its process keep everyone waiting
BACKOFF_S, MAX_BACKOFF_S = 1.0, 30.0
HOPELESS_AFTER = 6  # replacements in a row that did not load

Request = tuple[str, tuple[Any, ...]]

log = logging.getLogger("duplex")


class ChildLost(Exception):
    """It died, or the watchdog killed it."""


class Health(NamedTuple):
    role: str
    essential: bool
    recovering: bool
    hopeless: bool
    restarts: int


class ModelProcess:
    """Builds `module.Class(*arguments)` in a child, and calls its methods one at a time.

    The first request starts the child. From then on, one that dies or hangs is replaced at once, and the request that
    it was working on goes to its replacement. `role` names it in logs and health checks. Calls can do without
    one that is not `essential`.
    """

    def __init__(self, target: str, *arguments: Any, role: str = "helper", essential: bool = True) -> None:
        self.role, self.essential = role, essential
        self.restarts = 0
        self._recipe: Request = target, arguments
        self._preparations: list[Request] = []
        self._child: subprocess.Popen[bytes] | None = None
        self._loaded: subprocess.Popen[bytes] | None = None  # the latest child that got that far
        self._deadline = math.inf  # of the request in progress
        self._failed_starts, self._retry_at = 0, 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="duplex-process")
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="duplex-supervisor", daemon=True).start()

    @property
    def recovering(self) -> bool:
        """It has lost its child, and has no replacement yet. Requests wait for one."""
        return self._loaded is not None and self._loaded.returncode is not None

    @property
    def hopeless(self) -> bool:
        """Replacements keep failing to load. It still goes on trying."""
        return self._failed_starts >= HOPELESS_AFTER

    @property
    def health(self) -> Health:
        return Health(self.role, self.essential, self.recovering, self.hopeless, self.restarts)

    def set_arguments(self, *arguments: Any) -> None:
        """For the children that replace this one."""
        self._recipe = self._recipe[0], arguments

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        return self._thread.submit(self._call, (method, arguments))

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.submit(method, *arguments))

    def prepare(self, method: str, *arguments: Any) -> Future[Any]:
        """Like `submit`, for loading and warming up. If it works, each replacement does it too before it serves."""

        def call_and_keep() -> Any:
            result = self._call((method, arguments))
            self._preparations.append((method, arguments))
            return result

        return self._thread.submit(call_and_keep)

    def close(self) -> None:
        self._closed.set()
        if child := self._child:
            child.kill()
        self._thread.shutdown(cancel_futures=True)
        self._stop()

    # On the thread that talks to the child

    def _call(self, request: Request) -> Any:
        for _ in range(TRIES):
            self._ensure_child()
            overdue_at = time.monotonic() + STUCK_S
            with contextlib.suppress(ChildLost):
                return self._exchange(request, STUCK_S)
            if time.monotonic() >= overdue_at:  # it would take as long again
                break
        raise self._lost()

    def _ensure_child(self) -> None:
        if self._closed.is_set():
            raise self._lost()
        if self._child and self._child.poll() is None:
            return
        self._stop()
        if self._loaded:
            return self._replace()
        try:
            self._start(math.inf)
        except ChildLost:
            raise self._lost() from None

    def _replace(self) -> None:
        """Between failed attempts, requests are refused at once: each would otherwise wait for a load of its own."""
        assert self._loaded
        began = time.monotonic()
        if began < self._retry_at:
            raise self._lost()
        log.warning("The %s's process ended with status %s. Starting another.", self.role, self._loaded.returncode)
        error = self._lost()
        try:
            for _ in range(TRIES):
                with contextlib.suppress(ChildLost):
                    self._start(RELOAD_S)
                    self._failed_starts = 0
                    self.restarts += 1
                    return log.info("The %s is back after %.1f s.", self.role, time.monotonic() - began)
        except DuplexError as cause:
            error = cause
        if not self._closed.is_set():
            self._retry_at = time.monotonic() + min(BACKOFF_S * 2 ** min(self._failed_starts, 16), MAX_BACKOFF_S)
            self._failed_starts += 1
            log.error("The %s could not be started again. %s", self.role, error.message)
        raise error

    def _start(self, limit_s: float) -> None:
        # Idle OpenMP threads must sleep: spinning ones would take the core that another child needs.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", "TOKENIZERS_PARALLELISM": "false", **os.environ}
        script = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.main()"
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
        except OSError as error:
            raise DuplexError("helper_failed", f"Cannot start the {self.role}'s process: {error.strerror}.") from None
        try:
            if self._closed.is_set():  # too late for `close` to have seen this child
                raise self._lost()
            self._exchange(self._recipe, limit_s)
        except DuplexError:
            self._stop()
            raise
        for request in self._preparations:
            with contextlib.suppress(DuplexError):  # such as a voice whose file has gone: only its users need know
                self._exchange(request, STUCK_S)
        self._loaded = self._child

    def _exchange(self, request: Request, limit_s: float) -> Any:
        """Neither the write nor the read has a timeout. The watchdog ends both, by killing the child."""
        child = self._child
        assert child and child.stdin and child.stdout
        self._deadline = time.monotonic() + limit_s
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            result, failure = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._stop()
            raise ChildLost from None
        finally:
            self._deadline = math.inf
        if failure:
            raise DuplexError(*failure)
        return result

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError), child:
                child.kill()
            child.wait()

    def _lost(self) -> DuplexError:
        if self._closed.is_set():
            return DuplexError("engine_stopped", "The engine has stopped.")
        return DuplexError("helper_failed", f"The {self.role}'s process died or stuck. Is memory short?")

    # On the watchdog's thread

    def _watch(self) -> None:
        """It counts polls and not wall time, so that a suspended VM does not kill a healthy child."""
        seen: object = None
        still_s, replacing = 0.0, None
        while not self._closed.wait(WATCH_S):
            child, deadline = self._child, self._deadline
            if child and child.poll() is None:
                state, cpu_ticks = _activity(child.pid)
                before, seen = seen, (child.pid, state, cpu_ticks, deadline)
                still_s = still_s + WATCH_S if seen == before else 0
                stopped = state == "T" and still_s >= STOPPED_S
                asleep = state == "S" and still_s >= ASLEEP_S and child is self._loaded and deadline < math.inf
                if stopped or asleep or time.monotonic() > deadline:
                    log.warning("The %s's process is %s.", self.role, "stopped" if stopped else "stuck")
                    child.kill()
            elif self.recovering and time.monotonic() >= self._retry_at and (not replacing or replacing.done()):
                with contextlib.suppress(RuntimeError):  # it has just been closed
                    replacing = self._thread.submit(self._ensure_child)


def _activity(pid: int) -> tuple[str, int]:
    """A process's state, in the letters of `ps`, and its CPU time. Outside Linux only deadlines find a hung child."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], int(fields[11]) + int(fields[12])
    except (OSError, IndexError):
        return "R", 0


def _failure(error: Exception) -> tuple[str, str]:
    if isinstance(error, DuplexError):
        return error.code, error.message
    if isinstance(error, ImportError):
        extra = "pip install '.[cascade]' in Duplex's folder"
        return "missing_dependency", f"This needs {error.name}, from the cascade extra: {extra}."
    return "helper_failed", f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:300]}"


def _release_memory() -> None:
    """glibc keeps what was freed. After loading a model, that is hundreds of megabytes."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def main() -> None:
    """The child. It ends when its parent does, and not on the signals that begin the parent's shutdown."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    served = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            name, arguments = pickle.load(requests)
            result = failure = None
            try:
                if served is None:
                    module, _, kind = name.rpartition(".")
                    served = getattr(importlib.import_module(module), kind)(*arguments)
                else:
                    result = getattr(served, name)(*arguments)
            except Exception as error:
                failure = _failure(error)
            pickle.dump((result, failure), replies)
            replies.flush()
            if served is None:
                return
            if sys.platform == "linux" and not select.select([requests], [], [], IDLE_S)[0]:
                _release_memory()
