"""What a DuplexSession talks through: a call in this process, or one on a server."""

import asyncio
import contextlib
import secrets
from abc import ABC, abstractmethod

from duplex.commands import Ask, BeginPrivate, EndPrivate, Request, Say, WireCommand, Withdraw
from duplex.errors import DuplexError
from duplex.events import ClientEvent, Finished
from duplex.frames import Pcm
from duplex.options import SessionOptions
from duplex.streaming.buffers import Outbox
from duplex.tools import Tool

MAX_REQUESTS = 16  # open at once, in a call


def new_request_id() -> str:
    return secrets.token_hex(8)


class Link(ABC):
    def __init__(self, outbox: Outbox, options: SessionOptions) -> None:
        self.outbox, self.options = outbox, options
        self.calls_outbox = outbox  # the one that closes as soon as the call is over
        self.id = ""  # known once it is open

    @abstractmethod
    async def open(self) -> None:
        """Return once the call is ready. `close` must follow, even if this fails."""

    @abstractmethod
    async def send(self, pcm: Pcm) -> None:
        """Mono samples at the session's input rate. Waits while the input buffer is full."""

    @abstractmethod
    async def command(self, command: WireCommand) -> None: ...

    @abstractmethod
    async def close(self) -> None:
        """Hang up."""

    async def receive(self) -> ClientEvent | None:
        """The next event, or None after the last."""
        return await self.outbox.get()

    async def request(self, request: Request) -> Finished:
        """Send it, and wait until it is over. If the call ends first, it was interrupted and has no answer."""
        outbox = self.calls_outbox
        outcome = outbox.requests[request.id] = []
        try:
            await self.command(request)
            await outbox.changed.wait_until(lambda: outcome or outbox.closed)
        except asyncio.CancelledError:
            if isinstance(request, Ask):
                with contextlib.suppress(DuplexError):
                    await self.command(Withdraw(request.id))
            raise
        finally:
            outbox.requests.pop(request.id, None)
        if outcome and outcome[0].error:
            raise DuplexError(outcome[0].code, outcome[0].error)
        return outcome[0] if outcome else Finished(request.id, None, interrupted=True)

    # As a tool's `Caller`

    @property
    def away(self) -> bool:
        return False

    @property
    def is_occupied(self) -> bool:
        return bool(self.calls_outbox.requests) and not self.calls_outbox.closed

    async def agrees(self, question: str, tool: Tool) -> bool:
        """A private tool's question has its arguments, so it is private too."""
        with contextlib.suppress(DuplexError):
            async with contextlib.AsyncExitStack() as stack:
                if tool.private:
                    await self.command(BeginPrivate())
                    stack.push_async_callback(self.command, EndPrivate())
                answer = await self.request(Ask(new_request_id(), question, yes_or_no=True))
            if answer.text == "yes":
                if tool.filler:
                    await self.command(Say(tool.filler))
                return True
        return False

    def raise_if_closed(self) -> None:
        if self.outbox.closed:
            raise self.outbox.error or DuplexError("session_closed", "The session is over.")
