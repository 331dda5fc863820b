"""Bounded queues of events, which any thread may fill."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent, Finished, SayCancelled, TextEvent, TurnEvent
from duplex.system.signal import Signal

INBOX_ITEMS = 125  # ten seconds of frames
PATIENT_EVENTS = 15_000  # at least ten minutes, so that an app can send a whole recording before it reads
SLOW_READER_S = 30.0

T = TypeVar("T")


def slow_reader() -> DuplexError:
    return DuplexError("slow_reader", "Events were not read for too long. Read them while you send, in another task.")


class EventQueue(Generic[T]):
    """Whoever fills it must pause while it is `full`."""

    def __init__(self, limit: int) -> None:
        self.changed = Signal()
        self.closed = False
        self.error: DuplexError | None = None
        self._limit = limit
        self._events: deque[T] = deque()

    def __len__(self) -> int:
        return len(self._events)

    @property
    def full(self) -> bool:
        return len(self._events) >= self._limit

    def put(self, event: T) -> None:
        self._events.append(event)
        self.changed.notify()

    def close(self, error: DuplexError | None = None) -> None:
        if not self.closed:
            self.error, self.closed = error, True
        self.changed.notify()

    def take(self) -> T | None:
        event = self._events.popleft() if self._events else None
        self.changed.notify()
        return event

    async def get(self) -> T | None:
        """The next event. After the last: None, or the error that ended the call."""
        while True:
            if not self._events:
                await self.changed.wait_until(lambda: self._events or self.closed)
            was_closed = self.closed
            if event := self.take():
                return event
            if was_closed and self.error:
                raise self.error
            if was_closed:
                return None


class Outbox(EventQueue[ClientEvent]):
    """A client's events. In a live call, an interruption throws away the part of the turn that is still queued.

    Offline there is no playback to get ahead of, and what was dropped would depend on the reader's speed.
    """

    def __init__(self, limit: int, live: bool) -> None:
        super().__init__(limit)
        self.cancelled_say = 0  # the latest, known before the client has read that far
        self.observers: list[Callable[[ClientEvent], None]] = []  # each sees every event, and must be quick
        self.requests: dict[str, list[Finished]] = {}  # open ones. Whoever waits for one keeps its list
        self._live = live
        self._frames = 0
        self._lock = threading.Lock()

    @property
    def droppable_frames(self) -> int:
        """One frame alone is kept: the reader is keeping up, and it may be the turn's fade."""
        return self._frames if self._live and self._frames > 1 else 0

    def put(self, event: ClientEvent) -> None:
        with self._lock:
            if isinstance(event, AudioEvent):
                self._frames += 1
            elif isinstance(event, SayCancelled):
                self.cancel_say(event.id)
            elif isinstance(event, Finished):
                self.requests.pop(event.id, []).append(event)
            elif isinstance(event, TurnEvent) and event.kind == "interrupted" and self.droppable_frames:
                speech = AudioEvent | TextEvent
                self._events = deque(
                    e for e in self._events if not (isinstance(e, speech) and e.turn_id == event.turn_id)
                )
                self._frames = sum(isinstance(e, AudioEvent) for e in self._events)
            super().put(event)
            for observer in self.observers:
                observer(event)

    def show_observers(self, event: ClientEvent) -> None:
        """And not the client."""
        with self._lock:
            for observer in self.observers:
                observer(event)

    def cancel_say(self, say_id: int) -> None:
        self.cancelled_say = max(self.cancelled_say, say_id)
        self.changed.notify()

    def take(self) -> ClientEvent | None:
        with self._lock:
            event = super().take()
            self._frames -= isinstance(event, AudioEvent)
        return event
