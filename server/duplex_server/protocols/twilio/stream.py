"""A call's audio, over a Media Stream. Twilio keeps the queue of what is to be played, and marks say how far it is."""

import asyncio
import base64
import contextlib
import logging
from collections import deque
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from duplex.commands import PressKey
from duplex.errors import DuplexError
from duplex.events import AudioEvent
from duplex.frames import FRAME_MS
from duplex.hosting import HostedSession
from duplex.streaming import wire
from duplex.streaming.codec import Codec
from duplex.streaming.playout import PlayoutQueue
from duplex.streaming.reading import read_json
from duplex.streaming.twilio import BYTES_PER_MS, MEDIA_FORMAT, PATH, message
from duplex.system.share import metered
from duplex_server.gateway import Gateway, HungUp
from duplex_server.protocols.twilio import parameters, twiml
from duplex_server.protocols.twilio.packets import Packets
from duplex_server.protocols.twilio.webhook import NextSteps
from duplex_server.transports.websocket import Peer, first_to_finish

MARK_LAG_MS = 400  # a mark comes back a round trip after its frame has played, so this much is not a backlog
LAST_MARK_S = 2.0
MAX_BAD_MESSAGES = 100
MAX_EARLY_KEYS = 64

Sid = Annotated[str, Meta(min_length=1, max_length=64)]

log = logging.getLogger("duplex")


class Start(msgspec.Struct, rename="camel"):
    stream_sid: Sid
    call_sid: Sid
    account_sid: Sid | None = None
    media_format: dict[str, Any] = {}
    custom_parameters: Annotated[dict[str, str], Meta(max_length=256)] | None = None


class Media(msgspec.Struct):
    payload: Annotated[bytes, Meta(max_length=5000 * BYTES_PER_MS)]
    track: str = "inbound"
    chunk: Annotated[str, Meta(pattern="^[0-9]{1,12}$")] | int | None = None


class Mark(msgspec.Struct):
    name: Annotated[str, Meta(max_length=64)]


class Dtmf(msgspec.Struct):
    digit: Annotated[str, Meta(pattern="^[0-9*#A-D]$", max_length=1)]


async def serve_stream(next_steps: NextSteps, peer: Peer, gateway: Gateway) -> None:
    try:
        start = await _await_start(peer, gateway.settings.handshake_s)
        ids = {"call_sid": start.call_sid, "account_sid": start.account_sid or ""}
        options = parameters.session_options((start.custom_parameters or {}) | ids)
    except DuplexError as error:
        gateway.count_refusal(error)
        raise
    call = PhoneCall(peer, start.stream_sid)
    try:
        await call.run(gateway, options)
    except DuplexError as error:
        if not call.next_step:
            if "call_sid" not in peer.socket.path_params:  # the TwiML is not ours, and goes on in its own way
                raise
            await next_steps.offer(start.call_sid, twiml.apologise(error), peer.say_goodbye(None, 1008, error.code))
            return
    if call.next_step and not await next_steps.offer(start.call_sid, call.next_step, peer.say_goodbye(None)):
        log.warning("A transfer failed: Twilio did not ask this worker what follows the stream. See docs/phone.md.")


async def _await_start(peer: Peer, seconds: float) -> Start:
    try:
        async with asyncio.timeout(seconds):
            while (fields := await read_json(await peer.receive(), tag="event"))["event"] == "connected":
                pass
    except TimeoutError:
        raise DuplexError("timeout", f"No start message came within {seconds:g} s.") from None
    if fields["event"] != "start":
        raise DuplexError("invalid_message", "A stream begins with a start message.")
    start = wire.typed(fields.get("start"), Start)
    if any(start.media_format.get(name, wanted) != wanted for name, wanted in MEDIA_FORMAT.items()):
        raise DuplexError("unsupported_codec", "The audio must be audio/x-mulaw at 8000 Hz, in one channel.")
    if peer.socket.path_params.get("call_sid", start.call_sid) != start.call_sid:
        raise DuplexError("invalid_signature", "This URL was signed for another call.")
    return start


class PhoneCall:
    def __init__(self, peer: Peer, stream_sid: str) -> None:
        self.next_step: bytes | None = None  # the TwiML of a transfer
        self._peer, self._stream_sid = peer, stream_sid
        self._session: HostedSession | None = None
        self._codec, self._packets, self._unheard = Codec("pcmu"), Packets(), PlayoutQueue(MARK_LAG_MS)
        self._keys: deque[str] = deque(maxlen=MAX_EARLY_KEYS)

    async def run(self, gateway: Gateway, options: dict[str, Any]) -> None:
        """Twilio sends audio from the start, so the socket is read while the agent is still deciding."""
        reading = asyncio.create_task(metered(self._read()))

        async def read() -> None:
            await reading

        try:
            async with gateway.call(PATH, options, transfer=self._transfer) as session:
                self._packets.skip_silence()
                self._session = session
                await first_to_finish(read(), self._write(session), self._peer.watch(session))
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    def _transfer(self, to: str) -> None:
        self.next_step = twiml.dial(to)

    async def _send(self, event: str, **fields: Any) -> None:
        await self._peer.send(message(event, self._stream_sid, **fields))

    async def _write(self, session: HostedSession) -> None:
        unheard = self._unheard
        await self._send("mark", mark={"name": session.options.mode})  # `duplex bench` takes this for "ready"
        while event := await session.receive():
            if isinstance(event, AudioEvent) and not unheard.is_surplus(event):
                number = unheard.add(event.turn_id, FRAME_MS)
                await self._send("media", media={"payload": base64.b64encode(self._codec.encode(event.pcm)).decode()})
                await self._send("mark", mark={"name": str(number)})
            elif unheard.ms and unheard.is_cut_off_by(event, session.options):
                cut_short = unheard.clear()  # first, since `clear` returns the marks of what it drops
                await self._send("clear")
                with contextlib.suppress(DuplexError):  # the call has just ended
                    for played in cut_short:
                        await session.submit(played)
        with contextlib.suppress(TimeoutError):  # closing the socket would cut the goodbye short
            await asyncio.wait_for(unheard.drained(), unheard.ms / 1000 + LAST_MARK_S)

    async def _read(self) -> None:
        for count in range(MAX_BAD_MESSAGES):
            error = await self._read_until_bad()
            if not count:
                log.warning("Twilio sent a message that was left out: %s", error.message)
        raise DuplexError("invalid_message", f"{MAX_BAD_MESSAGES} messages could not be understood.")

    async def _read_until_bad(self) -> DuplexError:
        while True:
            data = await self._peer.receive()
            try:
                self._take(await read_json(data, tag="event"))
            except DuplexError as error:
                return error
            if self._session:
                with contextlib.suppress(DuplexError):  # the call has ended, and the writer has the last word
                    await self._pass_on(self._session)

    def _take(self, fields: dict[str, Any]) -> None:
        """Events that Twilio may add later are ignored."""
        match fields["event"]:
            case "media":
                media = wire.typed(fields.get("media"), Media)
                if media.track == "inbound":
                    self._packets.put(media.payload, None if media.chunk is None else int(media.chunk))
                    self._peer.mark_active()
            case "mark":
                if (name := wire.typed(fields.get("mark"), Mark).name).isdecimal():
                    self._unheard.heard(int(name))
            case "dtmf":
                self._keys.append(wire.typed(fields.get("dtmf"), Dtmf).digit)
            case "stop":
                raise HungUp(1000)

    async def _pass_on(self, session: HostedSession) -> None:
        if frames := self._packets.take_frames():
            await session.send(self._codec.decode(frames))
        while self._keys:
            await session.submit(PressKey(self._keys.popleft()))
