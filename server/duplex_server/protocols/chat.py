"""/api/chat, the protocol of Moshi and PersonaPlex: binary messages whose first byte is their kind."""

import asyncio
import enum
import time
from collections.abc import Mapping
from typing import Any

from duplex.errors import DuplexError
from duplex.events import AudioEvent, ErrorEvent, TextEvent, TurnEvent
from duplex.frames import FRAME_S, SILENT_FRAME, Pcm
from duplex.hosting import HostedSession
from duplex.models.base import ModelInfo
from duplex.options import check_session_options
from duplex.streaming.opus import OpusDecoder, OpusEncoder
from duplex.streaming.reading import pieces
from duplex.system.share import pause
from duplex_server.gateway import Gateway
from duplex_server.protocols.voices import voice_for
from duplex_server.transports.websocket import Peer, Protocol, first_to_finish

PATH = "/api/chat"
PING_S = 5.0  # the web page hangs up after 10 s without a message
MAX_FAULTS = 100  # a client that has sent this many bad messages or pages speaks some other protocol
OGG_PIECE_BYTES = 4096  # 150 empty pages

SAMPLING = {
    "text_temperature": ("text_temperature", float),
    "text_topk": ("text_top_k", int),
    "audio_temperature": ("audio_temperature", float),
    "audio_topk": ("audio_top_k", int),
}


class Kind(enum.IntEnum):
    HANDSHAKE, AUDIO, TEXT, CONTROL, METADATA, ERROR, PING = range(7)


def message(kind: Kind, payload: bytes = b"") -> bytes:
    return bytes([kind]) + payload


def fatal(error: DuplexError) -> bytes:
    return message(Kind.ERROR, error.message.encode())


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


async def serve_chat(peer: Peer, gateway: Gateway) -> None:
    options = session_options(peer.socket.query_params, gateway.host.info)
    async with gateway.call(PATH, options | check_session_options({"metadata": peer.metadata})) as session:
        await ChatCall(peer, session).run()


PROTOCOL = Protocol(serve_chat, fatal, mode=lambda socket, default: default)


class ChatCall:
    def __init__(self, peer: Peer, session: HostedSession) -> None:
        self._peer, self._session = peer, session
        self._encoder, self._decoder = OpusEncoder(), OpusDecoder()
        self._takes_turns = session.options.mode == "turn"
        self._faults = 0
        self._due = 0.0  # `turn` mode: when the next frame goes out

    async def run(self) -> None:
        await first_to_finish(self._write(), self._read(), self._peer.watch(self._session))

    async def _read(self) -> None:
        while True:
            data = await self._peer.receive()
            if isinstance(data, str) or not data or data[0] > max(Kind):
                await self._complain(
                    DuplexError("invalid_message", "A message is binary, and begins with a kind: 0-6.")
                )
            elif data[0] == Kind.AUDIO:  # as in the reference servers, no other kind does anything
                self._peer.mark_active()
                async for piece in pieces(data[1:], OGG_PIECE_BYTES):
                    for item in self._decoder.push(piece):
                        await (self._complain(item) if isinstance(item, DuplexError) else self._session.send(item))
                        await pause()

    async def _complain(self, error: DuplexError) -> None:
        self._faults += 1
        if self._faults >= MAX_FAULTS:
            raise DuplexError(error.code, f"Hanging up after {MAX_FAULTS} errors. The last: {error.message}")
        await self._session.report(error)

    async def _write(self) -> None:
        await self._peer.send(message(Kind.HANDSHAKE))
        self._due, between_turns = time.monotonic(), self._takes_turns
        while True:
            try:
                async with asyncio.timeout(self._due - time.monotonic() if between_turns else PING_S):
                    event = await self._session.receive()
            except TimeoutError:
                await (self._play(SILENT_FRAME) if between_turns else self._peer.send(message(Kind.PING)))
                continue
            match event:
                case None:
                    return
                case AudioEvent():
                    await self._play(event.pcm)
                case TextEvent():
                    await self._peer.send(message(Kind.TEXT, event.text.encode()))
                case ErrorEvent():
                    await self._peer.send(message(Kind.ERROR, event.message.encode()))
                case TurnEvent(kind="agent_started" | "agent_ended"):
                    between_turns = self._takes_turns and event.kind == "agent_ended"

    async def _play(self, pcm: Pcm) -> None:
        """In `turn` mode speech and silence share one beat, since the page throws away audio that comes early."""
        if self._takes_turns:
            now = time.monotonic()
            await asyncio.sleep(self._due - now)
            self._due = max(self._due, now - FRAME_S) + FRAME_S
        await self._peer.send(message(Kind.AUDIO, self._encoder.push(pcm)))
