"""Keeps a real-time call on the clock: silence when its input stops, and skipping when it falls behind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from duplex.events import WarningEvent
from duplex.frames import FRAME_MS, FRAME_S, Pcm

STALL_S = 0.32  # input may pause this long before the clock stands in for it
ALLOWED_FRAMES = 3  # a queue this short is jitter, not lag
BURST_S = 1.0  # input that makes up for a stall arrives within this long of the stall's end
WARN_EVERY_S = 1.0


@dataclass(eq=False)
class Frame:
    """A frame inside a conversation, which alone changes it."""

    pcm: Pcm
    arrived: float
    index: int | None = None  # None for silence that the engine made up
    speech_ms: int = 0
    skip: bool = False  # dropped to catch up: the turn machine hears it, and the model does not
    fed: bool = False  # to the model, through a step or the encoder


class Pacer:
    def __init__(self) -> None:
        self.position = 0  # frames on the input timeline
        self.next_tick = math.inf  # when the clock next supplies a frame
        self._playhead = -math.inf  # when the frames taken so far would end, played as they came
        self._last_arrival = -math.inf
        self._owed = 0  # made-up frames whose real audio may yet arrive
        self._resumed = -math.inf
        self.on_clock = False  # the latest frame was made up
        self._skipped_ms = self._dropped_ms = 0
        self._warned = -math.inf

    def start_clock(self, now: float, even_if_input_flows: bool) -> None:
        """The agent has something to say, so do not wait out a stall."""
        if not self.on_clock and (even_if_input_flows or now - self._last_arrival > 2 * FRAME_S):
            self.next_tick = now

    @property
    def has_lag(self) -> bool:
        """To make up, or to report."""
        return bool(self._owed or self._skipped_ms or self._dropped_ms)

    def tick(self, now: float) -> bool:
        """Whether a frame of silence is due."""
        if now < self.next_tick:
            return False
        behind = now - self.next_tick > 2 * FRAME_S
        self.next_tick = (now if behind else self.next_tick) + FRAME_S
        return True

    def take(self, frame: Frame) -> None:
        """Put a frame on the timeline."""
        if frame.skip and self._owed:
            self._owed -= 1  # made-up silence has already stood in its place
        else:
            self.position += 1
            self._playhead = max(self._playhead, frame.arrived) + FRAME_S
        if frame.index is None:
            self._owed += 1
        else:
            self._last_arrival = frame.arrived
            # Audio that was sent ahead of time has not stalled until it has run out.
            self.next_tick = max(frame.arrived + STALL_S, self._playhead + 0.1)
            if self.on_clock:
                self._resumed = frame.arrived
        self.on_clock = frame.index is None

    def shed(self, queued: Sequence[Frame], now: float, max_lag_ms: int | None) -> None:
        """Mark frames to skip: silence for any lag, and speech only for lag past `max_lag_ms`."""
        kept = [frame for frame in queued if not frame.skip]
        if len(kept) <= 1 and not self._owed:
            return
        # Lag is frames whose time has passed, plus frames that arrived after silence was played in their place.
        overdue = sum(self._playhead + i * FRAME_S <= now for i in range(len(kept))) if self.position else 0
        early = math.ceil((max(self._playhead, now) - now) / FRAME_S) + len(kept) - overdue - ALLOWED_FRAMES
        marked = len(queued) - len(kept)
        if not self.on_clock and now - self._resumed > BURST_S:
            self._owed = min(self._owed, max(0, early) + marked)  # the caller was muted, not delayed
        excess = max(0, overdue - ALLOWED_FRAMES) + max(0, min(early, self._owed - marked))

        for frame in kept:
            if excess > 0 and not frame.speech_ms:
                frame.skip, excess = True, excess - 1
                self._skipped_ms += FRAME_MS
        if max_lag_ms is None:
            return
        too_many = excess + ALLOWED_FRAMES - max_lag_ms // FRAME_MS if excess else 0
        for i, frame in enumerate(frame for frame in kept if not frame.skip):
            waited = now - max(frame.arrived, self._playhead + i * FRAME_S)
            if i >= too_many and (waited + 2 * FRAME_S) * 1000 <= max_lag_ms:
                break
            frame.skip = True
            self._dropped_ms += FRAME_MS

    def warnings(self, now: float) -> list[WarningEvent]:
        """What was skipped since the last warning, at most once a second."""
        if not (self._skipped_ms or self._dropped_ms) or now - self._warned < WARN_EVERY_S:
            return []
        reports = (
            ("silence_skipped", self._skipped_ms, f"Skipped {self._skipped_ms} ms of silent input to catch up."),
            ("speech_dropped", self._dropped_ms, f"Dropped {self._dropped_ms} ms of speech to stay within max_lag_ms."),
        )
        self._skipped_ms = self._dropped_ms = 0
        self._warned = now
        return [WarningEvent(code=code, message=message) for code, ms, message in reports if ms]
