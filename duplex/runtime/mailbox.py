"""The queues between a call's handle, on the event loop, and its conversation, on the worker."""

import secrets
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from duplex.commands import Command
from duplex.errors import DuplexError
from duplex.events import AgentEvent
from duplex.frames import Pcm
from duplex.streaming.buffers import EventQueue, Outbox
from duplex.system.signal import Signal


def new_call_id() -> str:
    return secrets.token_hex(6)


class InputFrame(NamedTuple):
    pcm: Pcm
    arrived: float
    number: int


class Inbox:
    """An item counts against the limit until the call has dealt with it, not just collected it."""

    def __init__(self, wake_worker: Callable[[], None]) -> None:
        self.changed = Signal()
        self.items: deque[InputFrame | Command] = deque()
        self._wake_worker = wake_worker
        self._held = 0  # collected, and not yet dealt with

    def __len__(self) -> int:
        return len(self.items) + self._held

    def put(self, item: InputFrame | Command, urgent: bool = True) -> None:
        """One that is not `urgent` waits for the worker's next pass, which is at most a frame away."""
        self.items.append(item)
        if urgent:
            self._wake_worker()

    def collect(self) -> list[InputFrame | Command]:
        self._held += (count := len(self.items))
        return [self.items.popleft() for _ in range(count)]

    def keep_only(self, count: int) -> None:
        """Only `count` of the collected items are left."""
        if count != self._held:
            self._held = count
            self.changed.notify()


class Mailbox:
    def __init__(self, call_id: str, outbox: Outbox, wake_worker: Callable[[], None]) -> None:
        self.id, self.inbox, self.outbox = call_id, Inbox(wake_worker), outbox
        self.agent_events: EventQueue[AgentEvent] | None = None  # for the agent's pipeline, if the call has one
        self.closing = Signal()
        self.away = False  # set by the handle: the caller is not there, and the call stands still
        self.ready = False  # set by the worker

    def close(self, error: DuplexError | None = None) -> None:
        """From either side."""
        self.outbox.close(error)
        if self.agent_events is not None:  # or it would go on calling tools for nobody
            self.agent_events.close()
        self.inbox.changed.notify()
        self.closing.notify()
