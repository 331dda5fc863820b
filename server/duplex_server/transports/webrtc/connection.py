"""One caller's peer connection: audio both ways, and a data channel that reads like any other socket."""

import asyncio
from collections import deque
from collections.abc import Sequence

from aiortc import (
    RTCBundlePolicy,
    RTCConfiguration,
    RTCDataChannel,
    RTCIceServer,
    RTCPeerConnection,
    RTCSessionDescription,
)
from starlette.types import Message, Scope
from starlette.websockets import WebSocket, WebSocketState

from duplex.errors import DuplexError
from duplex.streaming.buffers import Signal
from duplex.streaming.playout import Playout
from duplex.system.share import TokenBucket
from duplex_server.gateway import HungUp
from duplex_server.transports.webrtc.audio import CODECS, AgentTrack, CallerAudio
from duplex_server.transports.webrtc.ice import listen_on
from duplex_server.transports.webrtc.offer import Offer, invalid_offer

PACKETS_PER_S, PACKET_BURST = 500, 2000  # audio takes 50 a second
MAX_UNREAD, MAX_UNREAD_BYTES = 2000, 4 * 2**20  # a data channel cannot make its sender wait, as TCP does
MAX_BUFFERED_BYTES = 2**18


class Connection:
    """From `accept_offer` on, it must be closed."""

    def __init__(self, offer: Offer, servers: Sequence[RTCIceServer], addresses: Sequence[str], scope: Scope) -> None:
        self._offer = offer
        # A list even if it is empty: given None, aiortc turns to a public STUN server.
        self._pc = RTCPeerConnection(RTCConfiguration(list(servers), bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self._changed = Signal()
        self._channel: RTCDataChannel | None = None
        self._unread: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._fault: DuplexError | HungUp | None = None
        self._pc.on("connectionstatechange", self._changed.notify)
        self._pc.on("datachannel", self._take_channel)

        self.playout, law = Playout(), CODECS[offer.codec.mimeType.lower()]
        transceiver = self._pc.addTransceiver(AgentTrack(self.playout, law))
        transceiver.setCodecPreferences([offer.codec])
        self.audio = CallerAudio(transceiver.receiver, law)
        self._ice = transceiver.receiver.transport.transport
        listen_on(self._ice, addresses)
        self._limit_packets()

        # The protocols, and the limits that they share, are written for a WebSocket.
        self.socket = WebSocket({**scope, "type": "websocket", "subprotocols": []}, self._receive, self._send)
        self.socket.client_state = self.socket.application_state = WebSocketState.CONNECTED

    async def accept_offer(self) -> None:
        try:
            await self._pc.setRemoteDescription(RTCSessionDescription(self._offer.sdp, "offer"))
        except Exception as error:  # aiortc raises whatever the text leads it to
            raise invalid_offer(f"The offer cannot be used: {str(error)[:100]!a}.") from None

    async def answer(self) -> str:
        """Opens the call's ports. The answer has all of their candidates, since there is no way to send more."""
        await self._pc.setLocalDescription()
        if not self._ice.iceGatherer.getLocalCandidates():
            raise DuplexError("cannot_listen", "The server could not open a UDP port. Check its --ice-address.")
        return self._pc.localDescription.sdp

    async def connected(self) -> None:
        await self._changed.wait_until(
            lambda: self._channel if self._offer.has_channel else self._pc.connectionState == "connected"
        )

    async def watch(self) -> None:
        """Raise when the caller has gone, or has passed a limit."""
        await self._changed.wait_until(lambda: self._fault or self._is_over)
        raise self._fault or HungUp

    def abandon(self) -> None:
        self._fault = self._fault or HungUp()
        self._changed.notify()

    async def close(self) -> None:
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

    async def _receive(self) -> Message:
        await self._changed.wait_until(lambda: self._unread)
        data = self._unread.popleft()
        self._unread_bytes -= len(data)
        return {"type": "websocket.receive", "text" if isinstance(data, str) else "bytes": data}

    async def _send(self, message: Message) -> None:
        """With no channel, the events go nowhere. `watch` is what tells of a channel that has closed."""
        channel = self._channel
        if channel is None:
            return
        await self._changed.wait_until(lambda: channel.bufferedAmount < MAX_BUFFERED_BYTES or self._is_over)
        if self._is_over or channel.readyState != "open":
            return
        if message["type"] == "websocket.close":
            channel.close()  # the caller confirms this only once it has all that was sent before
            return await self._changed.wait_until(lambda: self._is_over)
        try:
            channel.send(message["text"])
        except ValueError:
            raise DuplexError("too_large", "An event was longer than the offer's max-message-size.") from None
