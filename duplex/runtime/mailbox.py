"""All that the event loop and the worker share for one call."""

import dataclasses
import secrets
from collections.abc import Callable
from typing import Any, Protocol

from duplex.errors import DuplexError
from duplex.events import AgentEvent, CallerFrame
from duplex.options import SessionOptions
from duplex.runtime.stopwatch import Stopwatch
from duplex.streaming.buffers import EventQueue, Inbox, Outbox, Signal
from duplex.system.share import current_share
from duplex.turns.inputs import Item
from duplex.turns.verdicts import NO_CAPABILITIES


def new_call_id() -> str:
    return secrets.token_hex(6)


class Recording(Protocol):
    @property
    def full(self) -> bool: ...

    def put(self, event: CallerFrame) -> None: ...


class Channel:
    def __init__(
        self, options: SessionOptions, outbox: Outbox, wake_worker: Callable[[], None], call_id: str = ""
    ) -> None:
        self.id = call_id or new_call_id()
        self.options = options  # the latest that were accepted. The conversation takes each in its turn
        self.heard_language: str | None = None  # the voice follows it, unless the options name one
        self.share = current_share()  # on a server, the worker's time for this call is charged to it
        self.stopwatch = Stopwatch()
        self.recording: Recording | None = None
        self.persona: Any = None
        self.inbox: Inbox[Item] = Inbox(wake_worker)
        self.outbox = outbox
        self.closing = Signal()
        # The agent layer's events, with the user's audio. It closes the outbox once it has caught up.
        self.agent_events: EventQueue[AgentEvent] | None = None
        self.follower_transcribes = self.follower_answers = False
        self.capabilities = NO_CAPABILITIES
        self.recovering: Callable[[], bool] = lambda: False  # whether one of the engine's processes is being replaced
        self.suspended = False  # the caller is away, and the call stands still
        self.ready = False  # the worker sets these two
        self.agent_has_spoken = False

    @property
    def speech_options(self) -> SessionOptions:
        return self.for_speech(self.options)

    def for_speech(self, options: SessionOptions) -> SessionOptions:
        follows = self.heard_language and options.language in (None, "auto")
        return dataclasses.replace(options, language=self.heard_language) if follows else options

    def fail(self) -> None:
        """End the call for a fault of ours, once it has been logged."""
        self.close(DuplexError("internal_error", f"Session {self.id} failed. The engine's log says why."))

    def close(self, error: DuplexError | None = None) -> None:
        """From either side."""
        self.outbox.close(error)
        if self.agent_events is not None:  # or it would go on calling tools for nobody
            self.agent_events.close()
        self.inbox.changed.notify()
        self.closing.notify()
