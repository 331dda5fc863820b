"""A call's audio as RTP payloads, both ways.

aiortc's own path holds every packet back for 80 ms, stalls for 320 ms at each loss, leaves the gap unfilled, and
crosses threads twice for each packet. So it only carries the packets, and their order and codec are dealt with here.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from fractions import Fraction

import av
import numpy as np
from aiortc import MediaStreamTrack, RTCRtpReceiver
from aiortc.rtp import RtpPacket

from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.codec import Codec
from duplex.streaming.g711 import Law
from duplex.streaming.opus import PacketDecoder, PacketEncoder
from duplex.streaming.playout import Playout
from duplex.system.share import pause

CODECS: dict[str, Law | None] = {"audio/opus": None, "audio/pcmu": "pcmu", "audio/pcma": "pcma"}
SEQUENCE = 2**16
MAX_HELD = 2  # packets that wait for an earlier one, before it counts as lost
MAX_CONCEALED = 15  # packets in a row. After a longer gap the engine has already played silence in their place
MAX_QUEUED = 500  # 10 s


class Reorderer:
    """Puts packets in order, and delays none unless one before it is missing."""

    def __init__(self) -> None:
        self._source: int | None = None
        self._next = 0
        self._held: dict[int, bytes] = {}

    def add(self, source: int, number: int, payload: bytes) -> list[bytes | None]:
        """The payloads that are now due, with None for each that was lost."""
        if source != self._source:
            self._source, self._next, self._held = source, number, {}
        if (number - self._next) % SEQUENCE >= SEQUENCE // 2:
            return []  # a repeat, or too late
        self._held[number] = payload
        due: list[bytes | None] = []
        while self._next in self._held or len(self._held) > MAX_HELD:
            lost = min((held - self._next) % SEQUENCE for held in self._held)
            number = (self._next + lost) % SEQUENCE
            due += [*[None] * (lost if lost <= MAX_CONCEALED else 0), self._held.pop(number)]
            self._next = (number + 1) % SEQUENCE
        return due


class CallerAudio:
    """Stands in for the receiver's jitter buffer, so the receiver still keeps the statistics that RTCP reports."""

    def __init__(self, receiver: RTCRtpReceiver, law: Law | None) -> None:
        self._codec, self._order = Codec(law) if law else PacketDecoder(), Reorderer()
        self._payloads: deque[bytes | None] = deque(maxlen=MAX_QUEUED)
        self._arrived = asyncio.Event()
        vars(receiver)["_RTCRtpReceiver__jitter_buffer"] = self

    def add(self, packet: RtpPacket, retransmitted: bool = False) -> tuple[bool, list[object]]:
        """The receiver calls this, and is told that it has nothing to decode."""
        self._payloads += self._order.add(packet.ssrc, packet.sequence_number, packet.payload)
        self._arrived.set()
        return False, []

    async def feed(self, hear: Callable[[Pcm], Awaitable[None]]) -> None:
        """Runs until it is cancelled."""
        samples = 0  # in the last packet
        while await self._arrived.wait():
            self._arrived.clear()
            while self._payloads:
                if (payload := self._payloads.popleft()) != b"":  # only padding
                    pcm = self._decode(payload, samples)
                    samples = len(pcm)
                    await hear(pcm)
                await pause()

    def _decode(self, payload: bytes | None, samples: int) -> Pcm:
        if isinstance(self._codec, PacketDecoder):
            pcm = self._codec.decode(payload) if payload else None
            return self._codec.conceal() if pcm is None else pcm
        return self._codec.decode(payload) if payload else np.zeros(samples, np.float32)


class AgentTrack(MediaStreamTrack):
    kind = "audio"

    def __init__(self, playout: Playout, law: Law | None) -> None:
        super().__init__()
        self._playout, self._codec = playout, Codec(law) if law else PacketEncoder()
        self._samples = 0

    async def recv(self) -> av.Packet:  # type: ignore[type-arg]
        pcm = await self._playout.next_packet()
        packet = av.Packet(self._codec.encode(pcm))
        packet.pts, packet.time_base = self._samples, Fraction(1, SAMPLE_RATE)
        self._samples += len(pcm)
        return packet
