"""One caller's peer connection: audio both ways, and a data channel for messages."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from aiortc import (
    RTCBundlePolicy,
    RTCConfiguration,
    RTCDataChannel,
    RTCIceServer,
    RTCPeerConnection,
    RTCSessionDescription,
)

from duplex.errors import DuplexError
from duplex.frames import Pcm
from duplex.runtime.handle import CallHandle
from duplex.streaming.playout import Playout
from duplex.system.share import TokenBucket
from duplex.system.signal import Signal
from duplex_server.gateway import Gateway, HungUp
from duplex_server.transports.base import FLUSH_S, RateLimit, Transport, first_to_finish
from duplex_server.transports.webrtc.audio import CODECS, AgentTrack, CallerAudio
from duplex_server.transports.webrtc.ice import listen_on
from duplex_server.transports.webrtc.offer import Offer, invalid_offer

LAST_SOUND_S = 0.3  # for the caller's jitter buffer to play out, before the line goes dead
PACKETS_PER_S, PACKET_BURST = 500, 2000  # audio takes 50 a second
MAX_UNREAD, MAX_UNREAD_BYTES = 2000, 4 * 2**20  # a data channel cannot make its sender wait, as TCP does
MAX_BUFFERED_BYTES = 2**18


class Connection(Transport):
    """`answer` gets the SDP for the caller's request, or the error that refused its call."""

    def __init__(
        self, gateway: Gateway, offer: Offer, servers: Sequence[RTCIceServer], addresses: Sequence[str]
    ) -> None:
        super().__init__(gateway)
        self.answer: asyncio.Future[str | DuplexError] = asyncio.get_running_loop().create_future()
        self.connected = False
        self._offer, self._limit = offer, RateLimit()
        # A list even if it is empty: given None, aiortc turns to a public STUN server.
        self._pc = RTCPeerConnection(RTCConfiguration(list(servers), bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self._changed = Signal()
        self._channel: RTCDataChannel | None = None
        self._unread: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._fault: DuplexError | HungUp | None = None
        self._pc.on("connectionstatechange", self._changed.notify)
        self._pc.on("datachannel", self._take_channel)

        self.track, law = Playout(), CODECS[offer.codec.mimeType.lower()]
        transceiver = self._pc.addTransceiver(AgentTrack(self.track, law))
        transceiver.setCodecPreferences([offer.codec])
        self._audio = CallerAudio(transceiver.receiver, law)
        self._ice = transceiver.receiver.transport.transport
        listen_on(self._ice, addresses)
        self._limit_packets()

    async def open(self) -> None:
        try:
            await self._pc.setRemoteDescription(RTCSessionDescription(self._offer.sdp, "offer"))
        except Exception as error:  # aiortc raises whatever the text leads it to
            raise invalid_offer(f"The offer cannot be used: {str(error)[:100]!a}.") from None

    async def connect(self, call: CallHandle) -> None:
        """Opens the call's ports. The answer has all of their candidates, since there is no way to send more."""
        await self._pc.setLocalDescription()
        if not self._ice.iceGatherer.getLocalCandidates():
            raise DuplexError("cannot_listen", "The server could not open a UDP port. Check its --ice-address.")
        self.answer.set_result(self._pc.localDescription.sdp)

        async def fail_with_call() -> None:
            raise await call.failure()

        seconds = self.gateway.settings.handshake_s
        try:
            async with asyncio.timeout(seconds):
                await first_to_finish(self._changed.wait_until(self._is_up), self._raise_when_gone(), fail_with_call())
        except TimeoutError:
            raise DuplexError("ice_timeout", f"The caller did not connect within {seconds:g} s.") from None
        self.connected = True

    async def watch(self, hear: Callable[[Pcm], Awaitable[None]]) -> None:
        await first_to_finish(self._raise_when_gone(), self._audio.feed(hear))

    async def close(self, last: Sequence[str | bytes], error: DuplexError | None) -> None:
        if not self.answer.done():
            self.answer.set_result(error or DuplexError("refused", "The call was refused."))
        with contextlib.suppress(TimeoutError, DuplexError):
            async with asyncio.timeout(FLUSH_S):
                for data in last:
                    await self.send(data)
                if not (error or self._fault or self._is_over):
                    await asyncio.sleep(LAST_SOUND_S)
                if self._channel and self._channel.readyState == "open":
                    self._channel.close()  # the caller confirms this only once it has all that was sent before
                    await self._changed.wait_until(lambda: self._is_over)

    @property
    def is_answered(self) -> bool:
        return self._pc.localDescription is not None

    def _is_up(self) -> bool:
        return self._channel is not None if self._offer.has_channel else self._pc.connectionState == "connected"

    async def _raise_when_gone(self) -> None:
        """Or when it has passed a limit."""
        await self._changed.wait_until(lambda: self._fault or self._is_over)
        raise self._fault or HungUp

    def abandon(self) -> None:
        self._fault = self._fault or HungUp()
        self._changed.notify()

    async def release(self) -> None:
        """Give back its ports and tasks, however the call ended."""
        if self._pc.sctp:
            await self._pc.sctp.stop()
            await asyncio.sleep(0)  # a retransmission that is already due would fail once DTLS has shut down
        await self._pc.close()

    @property
    def _is_over(self) -> bool:
        channel_closed = self._channel is not None and self._channel.readyState == "closed"
        return channel_closed or self._pc.connectionState in ("closed", "failed")

    def _fail(self, code: str, message: str) -> None:
        self._fault = self._fault or DuplexError(code, message)
        self._changed.notify()

    def _limit_packets(self) -> None:
        """aiortc takes any number of packets, and gathers a message of any length."""
        ice, allowance = self._ice._connection, TokenBucket(PACKETS_PER_S, PACKET_BURST)
        deliver = ice.data_received

        def data_received(data: bytes, component: int) -> None:
            if allowance.spend(1):
                self._fail("rate_limited", f"Input came too fast. The limit is {PACKETS_PER_S} packets a second.")
            elif self._pc.sctp and self._pc.sctp._advertised_rwnd < 0:
                self._fail("too_large", "A message was longer than the answer's max-message-size.")
            else:
                deliver(data, component)

        ice.data_received = data_received  # type: ignore[method-assign]

    # The data channel

    def _take_channel(self, channel: RTCDataChannel) -> None:
        """The first carries the events, whatever its label."""
        if self._channel:
            return channel.close()
        self._channel = channel
        channel.on("message", self._take_message)
        channel.on("close", self._changed.notify)
        channel.on("bufferedamountlow", self._changed.notify)
        self._changed.notify()

    def _take_message(self, data: str | bytes) -> None:
        if len(self._unread) >= MAX_UNREAD or self._unread_bytes > MAX_UNREAD_BYTES:
            return self._fail("rate_limited", "Events came faster than they could be dealt with.")
        self._unread.append(data)
        self._unread_bytes += len(data)
        self._changed.notify()

    async def receive(self) -> str | bytes:
        await self._changed.wait_until(lambda: self._unread)
        data = self._unread.popleft()
        self._unread_bytes -= len(data)
        await self._limit.admit(data)
        return data

    async def send(self, data: str | bytes) -> None:
        """With no channel, the events go nowhere. `watch` is what tells of a channel that has closed."""
        if (channel := self._channel) is None:
            return
        await self._changed.wait_until(lambda: channel.bufferedAmount < MAX_BUFFERED_BYTES or self._is_over)
        if self._is_over or channel.readyState != "open":
            return
        try:
            channel.send(data)
        except ValueError:
            raise DuplexError("too_large", "An event was longer than the offer's max-message-size.") from None
