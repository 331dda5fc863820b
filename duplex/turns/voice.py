"""The user's voice: its latest stretch of speech, and how loud it is beside others in the room."""

from collections import deque
from dataclasses import dataclass

from duplex.frames import FRAME_MS
from duplex.turns.table import State

ONSET_MS = 120  # the shortest sound that counts as a voice; less is a click or a cough
PAUSE_MS = 160  # silence after which a reply is likely
FADE_MS = 240  # silence that ends a backchannel

DISTANT = 0.22  # -13 dB. The loudest syllables of a voice that is 20 dB down stay under it
KNOWN_FRAMES, KEPT_FRAMES = 6, 125
SOFT_FRAMES = 8  # the caller's own speech may stay below `DISTANT` for this long
FORGETTING = 10 ** (-0.25 / 20 * FRAME_MS / 1000)  # a quarter of a decibel a second


@dataclass
class Voice:
    """The user's latest stretch of speech."""

    onset_ms: int = 0
    end_ms: int = 0
    length_ms: int = 0  # with the short gaps inside it; 0 once it has been dealt with
    gap_ms: int = 0  # silence since

    @property
    def paused(self) -> bool:
        return self.gap_ms >= PAUSE_MS

    def hear(self, speech_ms: int, now_ms: int) -> None:
        if not speech_ms:
            self.gap_ms += FRAME_MS
            return
        if not self.length_ms:
            self.onset_ms = now_ms - speech_ms
        elif self.gap_ms < FADE_MS:  # a longer silence is not speech, and must not add up to an interruption
            self.length_ms += self.gap_ms
        self.length_ms += speech_ms
        self.end_ms, self.gap_ms = now_ms, 0  # the whole frame: where a soft ending fades out depends on the line


class CallerLevel:
    """Learns how loud the caller is. Speech far below that is someone else's."""

    def __init__(self) -> None:
        self._levels: deque[float] = deque(maxlen=KEPT_FRAMES)
        self._floor = 0.0
        self._soft_frames = 0  # that are still allowed

    def hear(self, loudness: float, speech_ms: int, state: State) -> bool:
        """For every frame. Returns whether it has the caller's speech."""
        if state is State.IDLE:  # the caller may have moved away from the microphone, and must not stay shut out
            self._floor *= FORGETTING
        self._soft_frames -= 1
        if speech_ms and loudness >= self._floor:
            self._soft_frames = SOFT_FRAMES
            self._levels.append(loudness)
            if len(self._levels) >= KNOWN_FRAMES:
                self._floor = DISTANT * sorted(self._levels)[len(self._levels) * 9 // 10 - 1]
        return bool(speech_ms) and self._soft_frames >= 0
