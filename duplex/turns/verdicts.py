"""What the turn machine has asked the turn detector about the user's speech, and what that has found."""

from duplex.commands import EndingVerdict, OverlapVerdict
from duplex.turns.voice import ONSET_MS, Voice

LONGEST_SILENCE_MS = 1760  # the detector lingers on a word's end, and the two together must stay under 2 s
ASK_EVERY_MS = 480  # of speech over the agent
LATE_MS = 2000


class Verdicts:
    """One question is open at a time, and each has a number, so that a late answer to an older one is ignored."""

    def __init__(self, voice: Voice) -> None:
        self.number = 0
        self.open = False
        self.overlap: OverlapVerdict | None = None  # the latest on the present speech over the agent
        self.waits = False  # some of that speech is to be a turn when the agent has finished
        self.faint_is_open = False  # a question about faint speech
        self._voice = voice
        self._silence_ms = LONGEST_SILENCE_MS
        self._asked_at_ms = self._asked_length_ms = 0
        self._about_end_ms: int | None = None  # the pause that was asked about

    @property
    def covers_voice(self) -> bool:
        """Whether the latest question was about all that has been said."""
        return self._about_end_ms == self._voice.end_ms

    @property
    def silence_ms(self) -> int:
        """The silence that ends the user's turn."""
        return self._silence_ms if self.covers_voice else LONGEST_SILENCE_MS

    def is_late(self, now_ms: int) -> bool:
        return self.open and now_ms - self._asked_at_ms >= LATE_MS

    def ask_ending(self, now_ms: int) -> bool:
        """Opens a question if there is a new pause, and returns whether it did."""
        return self._voice.paused and not self.covers_voice and self._ask(now_ms)

    def ask_overlap(self, now_ms: int) -> bool:
        """Likewise at a pause, and every so often before one, so that a long interruption need not finish first."""
        voice = self._voice
        if self.open or voice.length_ms < ONSET_MS or self.covers_voice:
            return False
        is_due = not voice.gap_ms and voice.length_ms >= self._asked_length_ms + ASK_EVERY_MS
        return (voice.paused or is_due) and self._ask(now_ms)

    def _ask(self, now_ms: int) -> bool:
        self.number, self.open, self._silence_ms = self.number + 1, True, LONGEST_SILENCE_MS
        self._asked_at_ms, self._asked_length_ms = now_ms, self._voice.length_ms
        self._about_end_ms = self._voice.end_ms if self._voice.paused else None
        return True

    def take(self, verdict: EndingVerdict | OverlapVerdict) -> bool:
        """Returns whether it was still wanted."""
        if verdict.number != self.number or not self.open:
            return False
        if isinstance(verdict, EndingVerdict):
            self._silence_ms, self.open = verdict.silence_ms, not verdict.final
        else:
            self.overlap, self.open = verdict, False
            self.waits |= verdict.waits
        return True

    def forget(self) -> None:
        """The speech has been dealt with, or has become a turn."""
        self.open, self.overlap, self._about_end_ms, self._asked_length_ms = False, None, None, 0
        self.waits = False
