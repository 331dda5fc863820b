"""A call's audio, over a Media Stream. Twilio keeps the queue of what is to be played, and marks say how far it is."""

import base64
import logging
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from duplex.commands import Played, PressKey, SendText
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent
from duplex.options import SessionOptions
from duplex.streaming import twilio, wire
from duplex.streaming.codec import Codec
from duplex.streaming.playout import PlayoutQueue
from duplex.streaming.twilio import BYTES_PER_MS, MEDIA_FORMAT, PATH, PHONE_FIELDS, SEAL
from duplex_server.gateway import Caller, CallRequest, Gateway, HungUp
from duplex_server.protocols.base import Actions, Message, Protocol
from duplex_server.protocols.twilio import parameters, twiml
from duplex_server.protocols.twilio.packets import Packets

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
    """`signed_sid` is the call that the URL names, if our own TwiML made it.

    A stream cannot say what happens after it, so that TwiML goes to `next_step`, with the call's id.
    """

    tag, waits_for_start, reads_while_ringing = "event", "briefly", True

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        signed_sid: str | None,
        seals: parameters.Seals,
        next_step: Callable[[str, bytes], None],
    ) -> None:
        super().__init__(gateway, caller)
        self.signed_sid, self._seals, self._next_step = signed_sid, seals, next_step
        self._codec, self._packets, self._queue = Codec("pcmu"), Packets(), PlayoutQueue(MARK_LAG_MS)
        self._typed: deque[PressKey | SendText] = deque(maxlen=MAX_EARLY_KEYS)
        self._answered, self._bad_messages = False, 0
        self.call_sid = self._stream_sid = ""
        self._numbers = "", ""  # the caller's, and the one that they called
        self.transfer: bytes | None = None  # its TwiML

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
        self.call_sid, self._stream_sid = start.call_sid, start.stream_sid
        custom, has_tokens = start.custom_parameters or {}, bool(self.gateway.settings.twilio_auth_tokens)
        if is_sealed := has_tokens and (SEAL in custom or self.signed_sid is not None):
            try:
                self._seals.check(start.call_sid, custom)
            except DuplexError as error:
                log.warning("A phone call was refused. %s", error.message)
                raise
        custom = twilio.unpacked(custom)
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

    def _transfer_to(self, to: str, caller_id: str | None) -> None:
        self.transfer = twiml.dial(to, caller_id, *self._numbers)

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
        if self.request:
            self._next_step(self.call_sid, self.transfer or (twiml.apologise(error) if error else twiml.hang_up()))

    def _send(self, event: str, **fields: Any) -> None:
        self.outgoing.append(twilio.message(event, self._stream_sid, **fields))
