"""Speech that is far quieter than the caller's. It is someone else's, unless its words are for the agent."""

from duplex.events import UserFrame
from duplex.frames import frames_in
from duplex.streaming.pacing import Frame

# A television goes on talking, and was there when the caller stopped. A caller begins after a quiet, and then waits.
QUIET_BEFORE, QUIET_AFTER, LONGEST = frames_in(2000), frames_in(640), frames_in(12_000)


class FaintSpeech:
    """The latest stretch that could be the caller's, further from the microphone."""

    def __init__(self) -> None:
        self._frames: list[tuple[Frame, int]] = []  # each with the speech that it was not credited with
        self._quiet = 0  # frames since any speech

    def __len__(self) -> int:
        return len(self._frames)

    def hear(self, frame: Frame, faint_ms: int) -> bool:
        """For every frame. Returns whether a stretch has just ended."""
        if frame.speech_ms or len(self._frames) >= LONGEST:
            self.forget()
        elif self._frames or (faint_ms and self._quiet >= QUIET_BEFORE):
            self._frames.append((frame, faint_ms))
        self._quiet = 0 if frame.speech_ms or faint_ms else self._quiet + 1
        return bool(self._frames) and self._quiet == QUIET_AFTER

    def overheard(self) -> tuple[UserFrame, ...]:
        return tuple(UserFrame(frame.pcm, ms) for frame, ms in self._frames)

    def credit(self) -> None:
        """It was the caller's."""
        for frame, ms in self._frames:
            frame.speech_ms = ms

    def forget(self) -> None:
        self._frames = []
