"""Lets any thread wake coroutines that wait on a condition."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator


class Signal:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.add(waiter)
            try:
                if not condition():  # it may have come true before the waiter was in place
                    await waiter
            finally:
                self._waiters.discard(waiter)

    def notify(self) -> None:
        while self._waiters:
            try:
                waiter = self._waiters.pop()
            except KeyError:  # it has just left
                return
            gathered = getattr(_this_thread, "gathered", None)
            _wake_soon([waiter]) if gathered is None else gathered.append(waiter)


_this_thread = threading.local()


@contextlib.contextmanager
def gathered_wakeups() -> Iterator[None]:
    """Wake waiters at the end, together. Waking a loop for each would hand it the GIL for each."""
    waiters: list[asyncio.Future[None]] = []
    _this_thread.gathered = waiters
    try:
        yield
    finally:
        _this_thread.gathered = None
        _wake_soon(waiters)


def _wake_soon(waiters: list[asyncio.Future[None]]) -> None:
    for loop in {waiter.get_loop() for waiter in waiters}:
        own = [waiter for waiter in waiters if waiter.get_loop() is loop]
        with contextlib.suppress(RuntimeError):  # the loop has closed
            _wake(own) if loop is asyncio._get_running_loop() else loop.call_soon_threadsafe(_wake, own)


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
