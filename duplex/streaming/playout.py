"""For routes whose listener cannot say what it has played: the server paces the audio, or keeps count, for it."""

import asyncio
import contextlib
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from duplex.commands import Played
from duplex.events import AudioEvent, ClientEvent, TurnEvent
from duplex.frames import FRAME_MS, SAMPLE_RATE, Pcm, level
from duplex.options import SessionOptions
from duplex.streaming.buffers import Signal, slow_reader
from duplex.streaming.pcm import fading_tail

MAX_UNHEARD_MS = 30_000
PATIENCE_S = 0.06  # for a frame that is late. The listener's own jitter buffer hides a wait, and cannot hide a gap
STALL_S = 0.5  # a reader that is later than this starts afresh, and does not get the missed time in a burst
SILENCE = 0.004  # about -48 dBFS


class Piece(NamedTuple):
    number: int
    turn_id: int | None
    start_ms: int  # into its turn
    ms: int


class PlayoutQueue:
    """Audio that is on its way to the listener's ear, in numbered pieces. Up to `lag_ms` of it is not a backlog."""

    def __init__(self, lag_ms: int = 2 * FRAME_MS) -> None:
        self.ms, self._lag_ms = 0, lag_ms
        self.changed = Signal()
        self._pieces: deque[Piece] = deque()
        self._last = Piece(0, None, 0, 0)

    def add(self, turn_id: int | None, ms: int) -> int:
        """Returns the piece's number. Raises `slow_reader` if the listener is too far behind."""
        if self.ms >= MAX_UNHEARD_MS:
            raise slow_reader()
        last = self._last
        self._last = Piece(last.number + 1, turn_id, last.start_ms + last.ms if turn_id == last.turn_id else 0, ms)
        self._pieces.append(self._last)
        self.ms += ms
        return self._last.number

    def heard(self, number: int) -> None:
        """That piece has been played, and so have all before it. One that was cleared counts for nothing."""
        while self._pieces and self._pieces[0].number <= number:
            self.ms -= self._pieces.popleft().ms
        self.changed.notify()

    def clear(self) -> list[Played]:
        """None of it will be heard. Submit what this returns, so that the transcripts keep only what was."""
        reached = {piece.turn_id: piece.start_ms for piece in reversed(self._pieces)}
        self.heard(self._last.number)
        return [Played(turn_id, ms) for turn_id, ms in reversed(reached.items()) if turn_id is not None]

    def is_cut_off_by(self, event: ClientEvent, options: SessionOptions) -> bool:
        """The engine takes a turn for over once it has been sent, so it misses an interruption of what still waits."""
        if not isinstance(event, TurnEvent):
            return False
        if event.kind == "user_started" and options.barge_in:
            return sum(piece.ms for piece in self._pieces if piece.turn_id is not None) > self._lag_ms
        return event.kind == "interrupted"

    def is_surplus(self, event: AudioEvent) -> bool:
        """A `duplex` call's audio never stops, so its listener would never make up a delay unless some was left out."""
        return self.ms > self._lag_ms and event.turn_id is None and level(event.pcm) < SILENCE

    async def drained(self) -> None:
        await self.changed.wait_until(lambda: not self._pieces)


class Packet(NamedTuple):
    pcm: Pcm  # at the model's rate
    turn_id: int | None  # None for silence, and for audio outside the agent's turns


class Playout:
    """The agent's audio as an endless stream of packets at the pace it plays, with silence where there is none.

    Give every event to `take`, and have one task await `next_packet`. A packet may leave up to `lead_ms` early.
    It cannot be called back, so it counts as heard.
    """

    def __init__(self, packet_ms: int = 20, lead_ms: int = 20) -> None:
        assert FRAME_MS % packet_ms == 0
        self.unheard = PlayoutQueue()
        self._packet_ms, self._lead_s = packet_ms, lead_ms / 1000
        self._silence = self._last = Packet(np.zeros(SAMPLE_RATE * packet_ms // 1000, np.float32), None)
        self._queue: deque[tuple[int, Packet]] = deque()
        self._arrived = asyncio.Event()
        self._due = -math.inf  # when the next packet starts to play
        self._more_follows = False

    def take(self, event: ClientEvent, options: SessionOptions) -> list[Played]:
        """Queue audio, or clear it if the event cuts the agent off. Submit what this returns to the call."""
        if isinstance(event, AudioEvent) and not self.unheard.is_surplus(event):
            self._more_follows = True
            for pcm in event.pcm.reshape(-1, len(self._silence.pcm)):
                self._put(Packet(pcm, event.turn_id))
        elif isinstance(event, TurnEvent) and event.kind == "agent_ended":
            self._more_follows = options.mode == "duplex"
        return self.clear() if self.unheard.is_cut_off_by(event, options) else []

    def clear(self) -> list[Played]:
        """Drop what waits, and fade out. Submit what this returns to the call."""
        cut = bool(self._queue)
        self._queue.clear()
        played = self.unheard.clear()
        if cut and (tail := fading_tail(self._last.pcm)) is not None:
            self._put(Packet(tail[: len(self._silence.pcm)], None))
        return played

    def _put(self, packet: Packet) -> None:
        self._queue.append((self.unheard.add(packet.turn_id, self._packet_ms), packet))
        self._arrived.set()

    async def next_packet(self) -> Packet:
        clock = asyncio.get_running_loop().time
        if clock() - self._due > STALL_S:
            self._due = clock()
        while (wait_s := self._leaves_at() - clock()) > 0.001:  # timers are no finer than this
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._arrived.wait()
        self._due += self._packet_ms / 1000
        if self._queue:
            number, self._last = self._queue.popleft()
            self.unheard.heard(number)
        else:
            self._last = self._silence
        return self._last

    def _leaves_at(self) -> float:
        if self._queue:
            return self._due - self._lead_s
        return self._due + (PATIENCE_S if self._more_follows else 0)
