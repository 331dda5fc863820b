"""/api/chat, the protocol of Moshi and PersonaPlex: binary messages whose first byte is their kind."""

import enum
from collections.abc import Mapping
from typing import Any

from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent, ErrorEvent, TextEvent, WarningEvent
from duplex.frames import FRAME_MS, SILENT_FRAME, Pcm
from duplex.models.base import ModelInfo
from duplex.options import SessionOptions, check_session_options
from duplex.streaming.opus import OpusDecoder, OpusEncoder
from duplex.streaming.playout import Playout
from duplex_server.gateway import Caller, CallRequest, Gateway
from duplex_server.protocols.base import Actions, Message, Protocol
from duplex_server.protocols.voices import voice_for
from duplex_server.reading import pieces

PATH = "/api/chat"
PING_S = 5.0  # the web page hangs up after 10 s without a message
MAX_FAULTS = 100  # a client that has sent this many bad messages or pages speaks some other protocol
GIVING_UP = f"Hanging up after {MAX_FAULTS} errors. The last: "
OGG_PIECE_BYTES = 4096  # 150 empty pages
NO_SAMPLES = SILENT_FRAME[:0]

SAMPLING = {
    "text_temperature": ("text_temperature", float),
    "text_topk": ("text_top_k", int),
    "audio_temperature": ("audio_temperature", float),
    "audio_topk": ("audio_top_k", int),
}


class Kind(enum.IntEnum):
    HANDSHAKE, AUDIO, TEXT, CONTROL, METADATA, ERROR, PING = range(7)


def session_options(query: Mapping[str, str], model: ModelInfo) -> dict[str, Any]:
    options = {option: _number(query, name, kind) for name, (option, kind) in SAMPLING.items()}
    options["lora"] = query.get("lora")
    voice = voice_for(model, query.get("voice_prompt"))
    return check_session_options({**options, "prompt": query.get("text_prompt"), "voice": voice, "seed": _seed(query)})


def _seed(query: Mapping[str, str]) -> int | None:
    """A call has one seed, so the page's two become its halves. A negative one stands for none."""
    given = (_number(query, name, int) for name in ("seed", "text_seed", "audio_seed"))
    whole, text, audio = (None if seed is None or seed < 0 else seed for seed in given)
    if whole is not None or (text is None and audio is None):
        return whole
    return ((text or 0) % 2**32 << 32) + (audio or 0) % 2**32


def _number(query: Mapping[str, str], name: str, kind: type) -> Any:
    try:
        return kind(query[name]) if query.get(name) else None
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise DuplexError("invalid_option", f"{name} must be {wanted}, not {query[name][:20]!r}.") from None


class ChatProtocol(Protocol):
    def __init__(self, gateway: Gateway, caller: Caller, query: Mapping[str, str], metadata: Mapping[str, str]) -> None:
        super().__init__(gateway, caller)
        self._query, self._metadata = query, metadata
        self._faults = 0

    def is_json(self, data: str | bytes) -> bool:
        return False

    def start(self, message: Message | None) -> None:
        options = session_options(self._query, self.gateway.info) | check_session_options({"metadata": self._metadata})
        self.request = CallRequest("moshi", PATH, options)

    def make_playout(self, options: SessionOptions) -> Playout | None:
        """In `turn` mode speech and silence share one beat, since the page throws away audio that comes early."""
        return Playout(FRAME_MS, lead_ms=0) if options.mode == "turn" else None

    def begin(self) -> None:
        self._encoder, self._decoder = OpusEncoder(), OpusDecoder()
        self._send(Kind.HANDSHAKE)

    def receive(self, message: str | bytes) -> Actions:
        if isinstance(message, str) or not message or message[0] > max(Kind):
            raise DuplexError("invalid_message", "A message is binary, and begins with a kind: 0-6.")
        if message[0] == Kind.AUDIO:  # as in the reference servers, no other kind does anything
            for piece in pieces(message[1:], OGG_PIECE_BYTES):
                for item in self._decoder.push(piece):
                    if isinstance(item, DuplexError):
                        yield from self.refuse(item, message)
                    else:
                        yield item
                yield NO_SAMPLES  # so that other calls get a turn, even if its pages are empty

    def refuse(self, error: DuplexError, message: Message | None) -> Actions:
        self._faults += 1
        if self._faults >= MAX_FAULTS:
            last = error.message.removeprefix(GIVING_UP)
            raise DuplexError(error.code, GIVING_UP + last)
        yield ErrorEvent(code=error.code, message=error.message)

    def is_activity(self, message: str | bytes) -> bool:
        return message[:1] == bytes([Kind.AUDIO])

    def take_event(self, event: ClientEvent) -> None:
        match event:
            case AudioEvent() if not self.playout:
                self.play(event.pcm)
            case TextEvent():
                self._send(Kind.TEXT, event.text.encode())
            case ErrorEvent() | WarningEvent(code="option_overruled"):
                self._send(Kind.ERROR, event.message.encode())

    def play(self, pcm: Pcm) -> None:
        self._send(Kind.AUDIO, self._encoder.push(pcm))

    def end(self, error: DuplexError | None) -> None:
        if error:
            self._send(Kind.ERROR, error.message.encode())

    def _send(self, kind: Kind, payload: bytes = b"") -> None:
        self.outgoing.append(bytes([kind]) + payload)
        self.timers.set(self._ping, PING_S)

    def _ping(self) -> None:
        self._send(Kind.PING)
