"""Runs an app's blocking function on a thread that nothing else waits for, so one that hangs harms only its caller."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

MAX_THREADS = 2048

T = TypeVar("T")

_running: set[Future[Any]] = set()


def is_out_of_threads() -> bool:
    return len(_running) >= MAX_THREADS


async def on_own_thread(function: Callable[[], T]) -> T:
    """Cancelling this leaves the thread running. It is a daemon, so it cannot hold up the exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="duplex-tool", daemon=True).start()
    _running.add(result)
    result.add_done_callback(_running.discard)
    return await asyncio.wrap_future(result)
