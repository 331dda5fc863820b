"""The two bounded queues between a client, on an event loop, and its call, on the worker."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from duplex.errors import DuplexError
from duplex.events import AudioEvent, Event

INBOX_ITEMS = 125  # ten seconds of frames
PATIENT_EVENTS = 15_000  # at least ten minutes, so that an app can send a whole recording before it reads
SLOW_READER_S = 30.0

T = TypeVar("T")


def slow_reader() -> DuplexError:
    return DuplexError("slow_reader", "Events were not read for too long. Read them while you send, in another task.")


class Signal:
    """Lets any thread wake coroutines that wait on a condition."""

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


class Inbox(Generic[T]):
    """An item counts against the limit until the call has dealt with it, not just collected it."""

    def __init__(self, wake_worker: Callable[[], None]) -> None:
        self.changed = Signal()
        self._wake_worker = wake_worker
        self._items: deque[T] = deque()
        self._put = self._done = 0  # each is written by one thread

    def __len__(self) -> int:
        return self._put - self._done

    def put(self, item: T) -> None:
        self._put += 1
        self._items.append(item)
        self._wake_worker()

    def collect(self) -> list[T]:
        return [self._items.popleft() for _ in range(len(self._items))] if self._items else []

    def done(self) -> None:
        self._done += 1
        self.changed.notify()


class Outbox:
    """Whoever fills it must pause while it is `full`."""

    def __init__(self, limit: int) -> None:
        self.changed = Signal()
        self.closed = False
        self.error: DuplexError | None = None
        self.interruptions = 0
        self._limit = limit
        self._events: deque[Event] = deque()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._events)

    @property
    def full(self) -> bool:
        return len(self._events) >= self._limit

    def put(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)
        self.changed.notify()

    def interrupted(self, turn_id: int, drop_audio: bool) -> None:
        self.interruptions += 1
        if drop_audio:
            with self._lock:
                self._events = deque(
                    e for e in self._events if not (isinstance(e, AudioEvent) and e.turn_id == turn_id)
                )

    def close(self, error: DuplexError | None = None) -> None:
        if not self.closed:
            self.error, self.closed = error, True
        self.changed.notify()

    def take(self) -> Event | None:
        with self._lock:
            event = self._events.popleft() if self._events else None
        self.changed.notify()
        return event

    async def get(self) -> Event | None:
        """The next event. After the last: None, or the error that ended the call."""
        while True:
            await self.changed.wait_until(lambda: self._events or self.closed)
            was_closed = self.closed
            if event := self.take():
                return event
            if was_closed and self.error:
                raise self.error
            if was_closed:
                return None
