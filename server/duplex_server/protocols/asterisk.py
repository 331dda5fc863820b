"""/v1/asterisk: phone calls from Asterisk's chan_websocket. Binary messages are bare audio, and text ones are JSON.

Asterisk keeps the queue of what is to be played, and marks say how far it is.
"""

import json
import logging
from collections import deque
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta

from duplex.commands import Played, PressKey
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent
from duplex.options import SessionOptions
from duplex.streaming import wire
from duplex.streaming.codec import Codec, Encoding
from duplex.streaming.playout import PlayoutQueue
from duplex.streaming.twilio import PHONE_FIELDS
from duplex_server.gateway import Caller, CallRequest, Gateway
from duplex_server.protocols.base import Actions, Message, Protocol
from duplex_server.protocols.twilio.parameters import session_options
from duplex_server.protocols.twilio.protocol import LAST_MARK_S, MARK_LAG_MS, MAX_EARLY_KEYS, Dtmf
from duplex_server.reading import pieces

PATH = "/v1/asterisk"
VARIABLE_PREFIX = "duplex."  # a channel has many other variables, which are not the agent's business
FORMATS: dict[str, tuple[Encoding, int]] = {
    "ulaw": ("pcmu", 8000),
    "alaw": ("pcma", 8000),
    "slin": ("s16", 8000),
    "slin16": ("s16", 16000),
    "slin24": ("s16", 24000),
}

log = logging.getLogger("duplex")


class MediaStart(msgspec.Struct):
    format: str
    channel_id: str
    channel_variables: dict[str, str] = {}


class Mark(msgspec.Struct):
    correlation_id: Annotated[str, Meta(pattern="^[0-9]{1,12}$")]


class AsteriskProtocol(Protocol):
    """The person on the phone is always a guest. What the dialplan says counts only if `trusts_dialplan`."""

    tag, waits_for_start, reads_while_ringing = "event", "briefly", True
    _codec: Codec

    def __init__(self, gateway: Gateway, trusts_dialplan: bool, metadata: Mapping[str, str]) -> None:
        super().__init__(gateway, Caller())
        self._trusts_dialplan, self._metadata = trusts_dialplan, metadata
        self._queue = PlayoutQueue(MARK_LAG_MS)
        self._held: deque[str | bytes] = deque()  # while Asterisk's queue is full. `_queue` bounds it
        self._keys: deque[str] = deque(maxlen=MAX_EARLY_KEYS)
        self._answered = self._is_full = self._has_warned = False

    def is_json(self, data: str | bytes) -> bool:
        return isinstance(data, str) and data.startswith("{")

    def start(self, message: Message | None) -> None:
        """Asterisk's plain-text messages carry no variables, and every release that has marks has JSON too."""
        if not isinstance(message, dict) or message["event"] != "MEDIA_START":
            raise DuplexError("invalid_message", "It must begin with MEDIA_START in JSON. Dial with f(json).")
        start = wire.typed(message, MediaStart)
        if start.format not in FORMATS:
            raise DuplexError("unsupported_codec", f"Dial with one of these in c(): {', '.join(FORMATS)}.")
        self._codec = Codec(*FORMATS[start.format])
        variables = {name.lstrip("_"): value for name, value in start.channel_variables.items()}  # __NAME keeps its own
        ours = {n.removeprefix(VARIABLE_PREFIX): v for n, v in variables.items() if n.startswith(VARIABLE_PREFIX)}
        options = session_options({**self._metadata, **ours, "channel_id": start.channel_id})
        if self._trusts_dialplan:
            self.caller = Caller(identity={name: ours[name] for name in PHONE_FIELDS if name in ours})
        asked, granted = ({}, options) if self._trusts_dialplan else (options, {})
        self.request = CallRequest("asterisk", PATH, asked, transfer=_cannot_transfer, granted=granted)

    def make_playout(self, options: SessionOptions) -> PlayoutQueue:
        return self._queue

    def begin(self) -> Actions:
        self.outgoing.append(_command("ANSWER"))
        self._answered = True
        yield from self._press_keys()

    def receive(self, message: Message) -> Actions:
        """Events that Asterisk may add later are ignored, and so is what is said while the phone rings."""
        match message:
            case bytes() if self._answered:
                yield from map(self._codec.decode, pieces(message))
            case {"event": "MEDIA_MARK_PROCESSED"}:
                self._queue.heard(int(wire.typed(message, Mark).correlation_id))
            case {"event": "DTMF_END"}:
                self._keys.append(wire.typed(message, Dtmf).digit)
                yield from self._press_keys()
            case {"event": "MEDIA_XOFF" | "MEDIA_XON" as event}:
                self._is_full = event == "MEDIA_XOFF"
                self._release()
            case {"event": "ERROR"}:
                raise DuplexError("invalid_option", "Asterisk refused a command. Dial without p and d().")
            case str():
                raise DuplexError("invalid_message", "A text message must be a JSON object.")

    def _press_keys(self) -> Actions:
        while self._answered and self._keys:
            yield PressKey(self._keys.popleft())

    def refuse(self, error: DuplexError, message: Message | None) -> None:
        """Asterisk takes no message but audio and commands, so only the log can say what was wrong."""
        is_fatal = error.code == "invalid_option"
        if is_fatal or not self._has_warned:
            log.warning("A message from Asterisk could not be used. %s", error.message)
        self._has_warned = True
        if is_fatal:
            raise error

    def take_event(self, event: ClientEvent) -> None:
        if isinstance(event, AudioEvent):  # a frame is four of Asterisk's, so it has no remainder to drop
            mark = _command("MARK_MEDIA", correlation_id=str(self._queue.newest.number))
            self._held += self._codec.encode(event.pcm), mark
            self._release()
            self.timers.set(self._stop_waiting_for_marks, self._queue.ms / 1000 + LAST_MARK_S)

    def _release(self) -> None:
        if not self._is_full:
            self.outgoing += self._held
            self._held.clear()

    def _stop_waiting_for_marks(self) -> None:
        self._held.clear()
        self._queue.heard(self._queue.newest.number)

    def cut_off(self, reached: list[Played]) -> None:
        self._held.clear()
        if reached:
            self.outgoing.append(_command("FLUSH_MEDIA"))

    def end(self, error: DuplexError | None) -> None:
        """Closing the socket hangs up. If that comes before ANSWER, the dialplan goes on."""
        if error and not self.request:
            log.warning("A call from Asterisk was refused. %s", error.message)


def _command(name: str, **fields: Any) -> str:
    return json.dumps({"command": name, **fields})


def _cannot_transfer(*request: object) -> NoReturn:
    message = "Asterisk's WebSocket cannot carry a transfer. Hang up, and let the dialplan go on. See docs/asterisk.md."
    raise DuplexError("transfer_unsupported", message)
