"""What a protocol is: messages in and commands out, events in and messages out. `run_call` does the I/O for it."""

import asyncio
import time
import typing
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Literal

from duplex.commands import CallerCommand, Played
from duplex.errors import DuplexError
from duplex.events import ClientEvent, ErrorEvent
from duplex.frames import Pcm
from duplex.options import SessionOptions
from duplex.streaming.playout import PlayoutQueue
from duplex.turns.values import Setup
from duplex_server.gateway import Caller, CallRequest, Gateway


class LoadChatModel:
    """Wait until `Gateway.takes_tools` is known."""


Message = dict[str, Any] | str | bytes  # JSON comes parsed

# A handler that needs no outcome just adds to `Protocol.commands`. One that does yields what it wants done,
# and goes on once it has been. If it failed, the error is raised at the `yield`.
#   A command:     its value is as much of it as the caller may ask, or None. A `Barrier` waits until it comes back.
#   Samples:       the caller's audio, at the call's input rate.
#   An ErrorEvent: it joins the call's events.
Actions = Generator[CallerCommand | Pcm | ErrorEvent | LoadChatModel, Any, None]


class CallView(typing.Protocol):
    """What a protocol may know of its call."""

    id: str
    options: SessionOptions
    setup: Setup
    hanging_up: bool

    @property
    def input_ms(self) -> int: ...


class Timers:
    """Each callback has at most one, so setting it again moves it."""

    def __init__(self) -> None:
        self.due: dict[Callable[[], None], float] = {}
        self.brought_forward = asyncio.Event()

    def set(self, callback: Callable[[], None], seconds: float) -> None:
        due, before = time.monotonic() + seconds, self.due.get(callback)
        self.due[callback] = due
        if before is None or due < before:
            self.brought_forward.set()

    def cancel(self, callback: Callable[[], None]) -> None:
        self.due.pop(callback, None)


class Protocol(ABC):
    """The methods are in the order of a call. Any of them may add to `outgoing` and `commands`, and set timers."""

    tag = "type"  # the field that names a JSON message's kind
    waits_for_start: Literal["no", "briefly", "long"] = "no"  # for the caller's message that says what call it wants
    reads_while_ringing = False  # messages are given to `receive` before the call has been answered

    call: CallView  # once it has been answered
    playout: PlayoutQueue | None = None  # if the server keeps count of what has been heard
    has_track = False  # its transport carries the audio, and its messages do not

    def __init__(self, gateway: Gateway, caller: Caller) -> None:
        self.gateway, self.caller = gateway, caller
        self.request: CallRequest | None = None
        self.outgoing: deque[str | bytes] = deque()
        self.commands: deque[CallerCommand] = deque()  # with no outcome to wait for. They go ahead of `outgoing`
        self.timers = Timers()
        self.over = False  # a timer sets it, to end the call now

    def expected_options(self) -> dict[str, Any] | None:
        """For admission, before the caller has said any more. None if the connection brings no new call."""
        return {}

    def is_json(self, data: str | bytes) -> bool:
        return True

    @abstractmethod
    def start(self, message: Message | None) -> Actions | None:
        """Set `request`, or leave it unset to wait for another message."""

    def make_playout(self, options: SessionOptions) -> PlayoutQueue | None:
        """For a caller that cannot report what it has played. A `Playout` paces the audio, through `play`."""
        return None

    def configure(self) -> Actions | None:
        """The call has been answered. An error here still refuses it."""
        return None

    def begin(self) -> Actions | None:
        """The caller is connected."""
        return None

    @abstractmethod
    def receive(self, message: Any) -> Actions: ...

    @abstractmethod
    def refuse(self, error: DuplexError, message: Message | None) -> Actions | None:
        """A message was bad, or what it asked for failed. Raising ends the call."""

    def is_activity(self, message: Any) -> bool:
        """Whether it shows that the caller is still there."""
        return True

    def hear(self, pcm: Pcm) -> Pcm:
        """The caller's audio, however it came, on its way to the call."""
        return pcm

    @abstractmethod
    def take_event(self, event: ClientEvent) -> None: ...

    def play(self, pcm: Pcm) -> None:  # noqa: B027
        """Audio from its own `Playout`, when it is due."""

    def played(self) -> None:  # noqa: B027
        """The listener has heard more of `playout`."""

    def cut_off(self, reached: list[Played]) -> None:  # noqa: B027
        """The agent was interrupted, and `playout` has been cleared."""

    def hang_up(self) -> None:
        """From outside the call, as by a request to the server."""
        self.timers.set(self._give_up, 0)

    def _give_up(self) -> None:
        self.over = True

    def finish(self) -> None:  # noqa: B027
        """The call has had its last event, and its audio has been played."""

    @abstractmethod
    def end(self, error: DuplexError | None) -> None:
        """Its last words, at whatever stage, unless the caller has gone."""
