"""For a listener that cannot say what it has played: the server keeps count for it, and may pace the audio too."""

import asyncio
import contextlib
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from duplex.commands import Played, Playing
from duplex.events import AudioEvent, ClientEvent, TurnEvent
from duplex.frames import AUDIBLE, FRAME_MS, SAMPLE_RATE, Pcm, level
from duplex.streaming.buffers import slow_reader
from duplex.streaming.pcm import fading_tail
from duplex.system.signal import Signal

MAX_UNHEARD_MS = 30_000
PATIENCE_S = 0.06  # for a frame that is late. The listener's own jitter buffer hides a wait, and cannot hide a gap
STALL_S = 0.5  # a reader that is later than this starts afresh, and does not get the missed time in a burst


class Piece(NamedTuple):
    number: int
    turn_id: int | None  # None outside the agent's turns
    start_ms: int  # into its turn
    ms: int


class PlayoutQueue:
    """Audio that is on its way to the listener's ear, in numbered pieces. Up to `lag_ms` of it is not a backlog."""

    def __init__(self, lag_ms: int = 2 * FRAME_MS) -> None:
        self.ms, self._lag_ms = 0, lag_ms
        self.newest = self.last_heard = Piece(0, None, 0, 0)
        self.position: Playing | None = None  # in the latest of the agent's turns that has begun to play
        self.changed = Signal()  # as each frame has been heard
        self._pieces: deque[Piece] = deque()

    def take(self, event: ClientEvent) -> list[Played] | None:
        """For each of the call's events. If it cuts the agent off, returns what `clear` does."""
        if isinstance(event, AudioEvent):
            self._add_frame(event)
        return self.clear() if isinstance(event, TurnEvent) and event.kind == "interrupted" else None

    def _add_frame(self, event: AudioEvent) -> None:
        self.add(event.turn_id, FRAME_MS)

    def add(self, turn_id: int | None, ms: int) -> int:
        """Returns the piece's number. Raises `slow_reader` if the listener is too far behind."""
        if self.ms >= MAX_UNHEARD_MS:
            raise slow_reader()
        last = self.newest
        self.newest = Piece(last.number + 1, turn_id, last.start_ms + last.ms if turn_id == last.turn_id else 0, ms)
        self._pieces.append(self.newest)
        self.ms += ms
        return self.newest.number

    def heard(self, number: int) -> None:
        """That piece has been played, and so have all before it. One that was cleared counts for nothing."""
        while self._pieces and self._pieces[0].number <= number:
            piece = self.last_heard = self._pieces.popleft()
            self.ms -= piece.ms
            if piece.turn_id is not None:
                self.position = Playing(piece.turn_id, piece.start_ms + piece.ms)
            if (piece.start_ms + piece.ms) % FRAME_MS == 0 or not self._pieces:
                self.changed.notify()

    def clear(self) -> list[Played]:
        """None of it will be heard. Returns how far each of its turns got."""
        reached = {piece.turn_id: piece.start_ms for piece in reversed(self._pieces)}
        self._pieces.clear()
        self.ms = 0
        self.changed.notify()
        return [Played(turn_id, ms) for turn_id, ms in reversed(reached.items()) if turn_id is not None]

    def is_surplus(self, event: AudioEvent) -> bool:
        """A `duplex` call's audio never stops, so its listener would never make up a delay unless some was left out."""
        return self.ms > self._lag_ms and event.turn_id is None and level(event.pcm) < AUDIBLE

    async def drained(self) -> None:
        await self.changed.wait_until(lambda: not self._pieces)


class Playout(PlayoutQueue):
    """The agent's audio as an endless stream of packets at the pace it plays, with silence where there is none.

    One task awaits `next_packet`. A packet may leave up to `lead_ms` early. It cannot be called back, so it counts as
    heard.
    """

    def __init__(self, packet_ms: int = 20, lead_ms: int = 20) -> None:
        assert FRAME_MS % packet_ms == 0
        super().__init__()
        self.continuous = False  # the call's audio goes on between the agent's turns, as in `duplex` mode
        self._packet_ms, self._lead_s = packet_ms, lead_ms / 1000
        self._silence = self._last = np.zeros(SAMPLE_RATE * packet_ms // 1000, np.float32)
        self._packets: deque[tuple[int, Pcm]] = deque()
        self._arrived = asyncio.Event()
        self._due = -math.inf  # when the next packet starts to play
        self._more_follows = False

    def take(self, event: ClientEvent) -> list[Played] | None:
        if isinstance(event, TurnEvent) and event.kind == "agent_ended":
            self._more_follows = self.continuous
        return super().take(event)

    def _add_frame(self, event: AudioEvent) -> None:
        self._more_follows = True
        for pcm in event.pcm.reshape(-1, len(self._silence)):
            self._packets.append((self.add(event.turn_id, self._packet_ms), pcm))
        self._arrived.set()

    def clear(self) -> list[Played]:
        """It fades out, too."""
        tail = fading_tail(self._last) if self._packets else None
        self._packets.clear()
        played = super().clear()
        if tail is not None:
            self._packets.append((self.add(None, self._packet_ms), tail[: len(self._silence)]))
        return played

    @property
    def wait_s(self) -> float:
        """Until the next packet leaves. Timers are no finer than a millisecond, so less than that counts as none."""
        leaves_at = self._due - self._lead_s if self._packets else self._due + PATIENCE_S * self._more_follows
        return wait_s if (wait_s := leaves_at - asyncio.get_running_loop().time()) > 0.001 else 0

    async def next_packet(self) -> Pcm:
        if (now := asyncio.get_running_loop().time()) - self._due > STALL_S:
            self._due = now
        while wait_s := self.wait_s:
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._arrived.wait()
        self._due += self._packet_ms / 1000
        number, self._last = self._packets.popleft() if self._packets else (0, self._silence)
        self.heard(number)
        return self._last
