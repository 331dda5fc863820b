"""A phone call from one stream to the next. Twilio can dial only once a stream has closed, and then opens another."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence

from duplex.errors import DuplexError
from duplex.runtime.handle import CallHandle
from duplex.streaming.twilio import BACK, sign_twilio_stream
from duplex.system.signal import Signal
from duplex_server.gateway import Gateway, HungUp
from duplex_server.protocols.twilio import twiml
from duplex_server.protocols.twilio.protocol import TwilioProtocol
from duplex_server.protocols.twilio.transfer import Ending, Transfer, answer_afterwards
from duplex_server.siblings import Siblings
from duplex_server.transports.base import Transport, first_to_finish
from duplex_server.transports.websocket import Socket

NEXT_STEP_S, KEPT_S = 5.0, 60.0  # that a call waits for Twilio to ask what follows, and that the answer is kept
STREAM_WITHIN_S = 60.0
BACK_WITHIN_S = 15.0

log = logging.getLogger("duplex")


def connect(gateway: Gateway, url: str, call_sid: str, parameters: Mapping[str, str], within_s: float) -> bytes:
    for token in gateway.settings.twilio_auth_tokens[:1]:
        parameters = sign_twilio_stream(token, call_sid, parameters, within_s)
    return twiml.connect(url, parameters)


class NextSteps:
    """TwiML for calls whose streams have ended, until Twilio comes to ask for it."""

    def __init__(self, siblings: Siblings) -> None:
        self.away: dict[str, Line] = {}  # whose callers are on their way back
        self._siblings = siblings
        self._waiting: dict[str, tuple[bytes, asyncio.Event]] = {}
        self._transfers: dict[str, Transfer] = {}

    def offer(self, call_sid: str, document: bytes) -> None:
        self._waiting[call_sid] = document, (taken := asyncio.Event())
        self._siblings.claim(call_sid)  # so that its requests are passed on to this front end
        asyncio.get_running_loop().call_later(KEPT_S, self._forget, call_sid, taken)

    def take(self, call_sid: str, step: str | None, form: dict[str, str]) -> bytes:
        transfer, hung_up = self._transfers.get(call_sid), form.get("CallStatus") == "completed"
        if step in ("brief", "connected", "dialled"):
            return transfer.answer(step, form) if transfer else answer_afterwards(step, form)
        if transfer and hung_up:
            transfer.end("hung_up")
        if call_sid in self._waiting:
            document, taken = self._waiting[call_sid]
            taken.set()
            self._forget(call_sid, taken)
            return document
        if hung_up:
            return twiml.hang_up()
        log.warning("A phone caller was given an apology: their stream was refused or lost, or was on another worker.")
        return twiml.apologise()

    def _forget(self, call_sid: str, taken: asyncio.Event) -> None:
        if call_sid in self._waiting and self._waiting[call_sid][1] is taken:  # a call can have a second stream
            del self._waiting[call_sid]
            self._release(call_sid)

    def _release(self, call_sid: str) -> None:
        if call_sid not in self._waiting and call_sid not in self._transfers:
            self._siblings.release(call_sid)

    async def wait_until_taken(self, call_sid: str) -> bool:
        """False if there is an offer and Twilio does not come."""
        with contextlib.suppress(TimeoutError):
            return call_sid not in self._waiting or await asyncio.wait_for(
                self._waiting[call_sid][1].wait(), NEXT_STEP_S
            )
        return False

    @contextlib.contextmanager
    def following(self, call_sid: str, transfer: Transfer) -> Iterator[None]:
        self._transfers[call_sid] = transfer
        self.offer(call_sid, transfer.document)
        try:
            yield
        finally:
            self._transfers.pop(call_sid, None)
            self._release(call_sid)


class Line(Transport):
    """While a transfer rings it has no socket, and its call stands still."""

    _call: CallHandle

    def __init__(self, socket: Socket, protocol: TwilioProtocol, steps: NextSteps) -> None:
        super().__init__(socket.gateway)
        self._socket: Socket | None = socket
        self._protocol, self._steps, self._changed = protocol, steps, Signal()

    async def connect(self, call: CallHandle) -> None:
        self._call = call

    async def _current(self) -> Socket:
        await self._changed.wait_until(lambda: self._socket)
        assert self._socket
        return self._socket

    def _switch(self, socket: Socket | None) -> None:
        self._socket = socket
        self._changed.notify()

    @contextlib.contextmanager
    def _unless_left(self, socket: Socket) -> Iterator[None]:
        """The end of a stream that we closed is no hang-up."""
        try:
            yield
        except HungUp:
            if socket is self._socket:
                raise

    async def receive(self) -> str | bytes:
        while True:
            with self._unless_left(socket := await self._current()):
                data = await socket.receive()
                if socket is self._socket:
                    return data

    async def send(self, data: str | bytes) -> None:
        with self._unless_left(socket := await self._current()):
            await socket.send(data)

    async def watch(self, hear: object) -> None:
        """It also makes each transfer that may come back, and returns once one has put the caller through."""
        while socket := self._socket:
            await first_to_finish(socket.watch(), self._protocol.ready_to_leave())
            await self._leave(socket)

    async def _leave(self, socket: Socket) -> None:
        protocol = self._protocol
        call_sid, transfer = protocol.call_sid, protocol.transfer
        assert transfer
        expires_s = transfer.report_within_s + STREAM_WITHIN_S
        parameters = {BACK: secrets.token_hex(8)}  # a seal works once, so no two may be alike
        transfer.way_back = connect(self.gateway, transfer.url, call_sid, parameters, expires_s)
        self._call.set_away(True)
        protocol.use_stream("")
        self._switch(None)
        with self._steps.following(call_sid, transfer):
            await socket.close((), None)
            ending = await self._ending(transfer)
            if ending == "hung_up":
                raise HungUp
            transfer.tell_agent(ending == "connected")  # now, so that its next words are there when the caller is
            if ending == "unanswered":
                protocol.transfer = None
                await self._wait_for_caller(transfer)

    async def _wait_for_caller(self, transfer: Transfer) -> None:
        call_sid, key = self._protocol.call_sid, secrets.token_hex(16)
        self._steps.away[call_sid] = self.gateway.resumable[key] = self  # a full server keeps room for it
        try:
            await asyncio.wait_for(self._current(), BACK_WITHIN_S)
            self._call.set_away(False)
        except TimeoutError:
            raise _failed(transfer, "Twilio did not bring the caller back to this worker") from None
        finally:
            self._steps.away.pop(call_sid, None)
            del self.gateway.resumable[key]

    async def _ending(self, transfer: Transfer) -> Ending:
        if not await self._steps.wait_until_taken(self._protocol.call_sid):
            raise _failed(transfer, "Twilio did not ask this worker what follows the stream")
        if transfer.is_followed:
            await asyncio.wait([transfer.ending], timeout=transfer.report_within_s)
            if not transfer.ending.done():
                raise _failed(transfer, "Twilio did not tell this worker whether anyone answered")
        return transfer.ending.result() if transfer.is_followed else "connected"

    async def adopt(self, socket: Socket, stream_sid: str) -> None:
        """The caller is back. Returns when the call is done with this socket."""
        if self._socket or self._steps.away.get(self._protocol.call_sid) is not self:
            raise DuplexError("resume_failed", "The call is not waiting for its caller.")
        self._protocol.use_stream(stream_sid)
        self._switch(socket)
        self.gateway.connections -= 1  # its first socket's handler still counts
        try:
            await self._changed.wait_until(lambda: self._socket is not socket)
        finally:
            self.gateway.connections += 1

    async def close(self, last: Sequence[str | bytes], error: DuplexError | None) -> None:
        """The call counts as a connection until Twilio has all that it will ask for, so a draining server waits too."""
        protocol, socket = self._protocol, self._socket
        call_sid, transfer = protocol.call_sid, protocol.transfer if protocol.next_step else None
        try:
            with self._steps.following(call_sid, transfer) if transfer else contextlib.nullcontext():
                if protocol.next_step and not transfer:
                    self._steps.offer(call_sid, protocol.next_step)
                if socket:
                    await socket.close(last, error)
                self._switch(None)
                if transfer:
                    with contextlib.suppress(DuplexError):
                        transfer.tell_agent(await self._ending(transfer) == "connected")
                elif protocol.next_step and protocol.signed_sid:  # other people's TwiML may have no `action`
                    await self._steps.wait_until_taken(call_sid)
        finally:
            self._switch(None)
            if protocol.transfer:
                protocol.transfer.tell_agent(False)


def _failed(transfer: Transfer, why: str) -> DuplexError:
    log.warning("A transfer failed: %s. See docs/phone.md.", why)
    transfer.tell_agent(error := DuplexError("transfer_failed", f"{why}."))
    return error
