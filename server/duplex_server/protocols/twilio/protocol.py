"""A call's audio, over a Media Stream. Twilio keeps the queue of what is to be played, and marks say how far it is."""

import asyncio
import base64
import logging
from collections import deque
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from duplex.commands import Clear, Played, PressKey, SendText
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent
from duplex.frames import Pcm
from duplex.options import SessionOptions
from duplex.streaming import twilio, wire
from duplex.streaming.codec import Codec
from duplex.streaming.playout import PlayoutQueue
from duplex.streaming.twilio import BACK, BYTES_PER_MS, MEDIA_FORMAT, PATH, PHONE_FIELDS, SEAL
from duplex.system.signal import Signal
from duplex_server.agents import TransferRequest
from duplex_server.gateway import Caller, CallRequest, Gateway, HungUp
from duplex_server.protocols.base import Actions, Message, Protocol
from duplex_server.protocols.twilio import parameters, twiml
from duplex_server.protocols.twilio.packets import Packets
from duplex_server.protocols.twilio.transfer import Transfer

MARK_LAG_MS = 400  # a mark comes back a round trip after its frame has played, so this much is not a backlog
LAST_MARK_S = 2.0  # after its frame should have played. Then it counts as heard
MAX_BAD_MESSAGES = 100
MAX_EARLY_KEYS = 64

Sid = Annotated[str, Meta(min_length=1, max_length=64)]

log = logging.getLogger("duplex")


class Start(msgspec.Struct, rename="camel"):
    stream_sid: Sid
    call_sid: Sid
    account_sid: Sid | None = None
    media_format: dict[str, Any] = {}
    custom_parameters: Annotated[dict[str, str], Meta(max_length=parameters.MAX_PARAMETERS)] | None = None


class Media(msgspec.Struct):
    payload: Annotated[bytes, Meta(max_length=5000 * BYTES_PER_MS)]
    track: str = "inbound"
    chunk: Annotated[str, Meta(pattern="^[0-9]{1,12}$")] | int | None = None


class Mark(msgspec.Struct):
    name: Annotated[str, Meta(max_length=64)]


class Dtmf(msgspec.Struct):
    digit: Annotated[str, Meta(pattern="^[0-9*#A-D]$", max_length=1)]


class TwilioProtocol(Protocol):
    """`signed_sid` is the call that the URL names, if our own TwiML made it. `url` is the route's.

    A stream cannot say what happens after it, so that TwiML is left in `next_step`, for Twilio to ask for.
    """

    tag, waits_for_start, reads_while_ringing = "event", "briefly", True

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        signed_sid: str | None,
        seals: parameters.Seals,
        url: str,
        is_back: bool = False,
    ) -> None:
        super().__init__(gateway, caller)
        self.signed_sid, self._seals, self._url = signed_sid, seals, url
        self.is_back = is_back  # it only brings a caller back from a transfer
        self._codec, self._packets, self._queue = Codec("pcmu"), Packets(), PlayoutQueue(MARK_LAG_MS)
        self._typed: deque[PressKey | SendText] = deque(maxlen=MAX_EARLY_KEYS)
        self._answered, self._bad_messages = False, 0
        self.call_sid = self.stream_sid = ""
        self._numbers = "", ""  # the caller's, and the one that they called
        self.transfer: Transfer | None = None
        self.next_step: bytes | None = None
        self._transfer_asked = Signal()

    def expected_options(self) -> dict[str, Any] | None:
        return None if self.is_back else {}

    def start(self, message: Any) -> None:
        if message["event"] == "connected":
            return
        if message["event"] != "start":
            raise DuplexError("invalid_message", "A stream begins with a start message.")
        start = wire.typed(message.get("start"), Start)
        if any(start.media_format.get(name, wanted) != wanted for name, wanted in MEDIA_FORMAT.items()):
            raise DuplexError("unsupported_codec", "The audio must be audio/x-mulaw at 8000 Hz, in one channel.")
        if self.signed_sid not in (None, start.call_sid):
            raise DuplexError("invalid_signature", "This URL was signed for another call.")
        self.call_sid, self.stream_sid = start.call_sid, start.stream_sid
        custom, has_tokens = start.custom_parameters or {}, bool(self.gateway.settings.twilio_auth_tokens)
        if is_sealed := has_tokens and (SEAL in custom or self.signed_sid is not None):
            try:
                self._seals.check(start.call_sid, custom)
            except DuplexError as error:
                log.warning("A phone call was refused. %s", error.message)
                raise
        custom = twilio.unpacked(custom)
        if (BACK in custom) != self.is_back:
            log.warning("A caller came back from a transfer, and their call is not on this worker. See docs/phone.md.")
            raise DuplexError("resume_failed", "This stream does not bring back a call that is waiting here.")
        self._numbers = custom.get("from", ""), custom.get("to", "")
        ids = {"call_sid": start.call_sid, "account_sid": start.account_sid or ""}
        options = parameters.session_options({name: value for name, value in custom.items() if name != SEAL} | ids)
        if is_sealed:
            sealed = custom | {"call_sid": start.call_sid}
            self.caller = Caller(identity={name: sealed[name] for name in PHONE_FIELDS if name in sealed})
        elif not self.caller.trusted:
            log.warning("A stream's parameters are not signed, so who is calling is unknown. See docs/phone.md.")
        asked, granted = ({}, options) if is_sealed else (options, {})
        self.request = CallRequest("twilio", PATH, asked, transfer=self._transfer_to, granted=granted)

    def _transfer_to(self, request: TransferRequest) -> asyncio.Future[bool | DuplexError]:
        if self.transfer and (request.come_back or self.transfer.request.come_back):
            raise DuplexError("transfer_in_progress", "The call is being transferred already.")
        self.transfer = Transfer(request, f"{self._url}/{self.call_sid}", *self._numbers)
        if request.come_back:
            self.commands.append(Clear())
            self._transfer_asked.notify()
        return self.transfer.result

    async def ready_to_leave(self) -> None:
        """Returns when a transfer that may come back has been asked for, and the agent's last words have played."""
        await self._transfer_asked.wait_until(lambda: self.transfer and self.transfer.request.come_back)
        assert self.transfer
        await self.transfer.request.last_words()
        queue, last = self._queue, self._queue.newest.number
        await queue.changed.wait_until(lambda: not queue.ms or queue.last_heard.number >= last)

    def use_stream(self, stream_sid: str) -> None:
        """With "", the caller is away. Each stream numbers its packets afresh."""
        self.stream_sid, self._packets = stream_sid, Packets()

    def hear(self, pcm: Pcm) -> Pcm:
        """A caller who is about to be transferred starts no more turns."""
        return np.zeros_like(pcm) if self.transfer else pcm

    def make_playout(self, options: SessionOptions) -> PlayoutQueue:
        return self._queue

    def begin(self) -> None:
        self._packets.skip_silence()
        self._answered = True
        self._send("mark", mark={"name": self.call.options.mode})  # `duplex bench` takes this for "ready"

    def receive(self, message: dict[str, Any]) -> Actions:
        """Events that Twilio may add later are ignored."""
        match message["event"]:
            case "media":
                media = wire.typed(message.get("media"), Media)
                if media.track == "inbound":
                    self._packets.put(media.payload, None if media.chunk is None else int(media.chunk))
            case "mark":
                if (name := wire.typed(message.get("mark"), Mark).name).isdecimal():
                    self._queue.heard(int(name))
            case "dtmf":
                self._typed.append(PressKey(wire.typed(message.get("dtmf"), Dtmf).digit))
            case "stop":
                raise HungUp
        if self._answered and (frames := self._packets.take_frames()):
            yield self._codec.decode(frames)
        while self._answered and self._typed:
            yield self._typed.popleft()

    def refuse(self, error: DuplexError, message: Message | None) -> None:
        """Twilio takes no message but audio, marks and `clear`."""
        if not self._bad_messages:
            log.warning("Twilio sent a message that was left out: %s", error.message)
        self._bad_messages += 1
        if self._bad_messages >= MAX_BAD_MESSAGES:
            raise DuplexError("invalid_message", f"{MAX_BAD_MESSAGES} messages could not be understood.")

    def is_activity(self, message: dict[str, Any] | None) -> bool:
        return message is not None and message["event"] == "media"

    def take_event(self, event: ClientEvent) -> None:
        if isinstance(event, AudioEvent):
            self._send("media", media={"payload": base64.b64encode(self._codec.encode(event.pcm)).decode()})
            self._send("mark", mark={"name": str(self._queue.newest.number)})
            self.timers.set(self._stop_waiting_for_marks, self._queue.ms / 1000 + LAST_MARK_S)

    def _stop_waiting_for_marks(self) -> None:
        self._queue.heard(self._queue.newest.number)

    def cut_off(self, reached: list[Played]) -> None:
        if reached:
            self._send("clear")

    def end(self, error: DuplexError | None) -> None:
        """Even a hang-up is noted, since a call that no worker knows of gets an apology."""
        if self.request and self.stream_sid:
            self.next_step = twiml.apologise(error) if error else twiml.hang_up()

    def _send(self, event: str, **fields: Any) -> None:
        if self.stream_sid:
            self.outgoing.append(twilio.message(event, self.stream_sid, **fields))
