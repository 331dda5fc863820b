"""The user's audio on its way to the model's encoder and to the transcriber, with the one pre-roll buffer."""

import itertools
from collections import deque
from collections.abc import Callable

from duplex.events import UserFrame
from duplex.frames import Pcm
from duplex.streaming.pacing import Frame
from duplex.turns.values import MAX_WAITING_FRAMES, Encode, Forget, Outcome

PREROLL_FRAMES = 4  # 320 ms from before the detector's onset, which misses soft beginnings


class UserAudio:
    def __init__(self, emit: Callable[[Outcome], None], encoded: bool, transcribed: bool) -> None:
        self.uncommitted: deque[Frame] = deque()  # push-to-talk: kept from the model, so that `clear` costs nothing
        self.to_encode = 0  # frames that the model has been given, and has not encoded yet
        self.hidden = False  # from the model and the recording, because it is private
        self._emit, self._encoded, self._transcribed = emit, encoded, transcribed
        self._preroll: deque[Frame] = deque()  # the latest frames outside the user's turns
        self._waiting: deque[Pcm] = deque()
        self._in_turn = False
        self._turn_frames = 0  # of the open turn, waiting or already encoded

    @property
    def full(self) -> bool:
        return len(self._waiting) + self.to_encode >= MAX_WAITING_FRAMES

    @property
    def idle_frames(self) -> int:
        """How many of the latest frames the model has not had, in nobody's turn."""
        return sum(1 for _ in itertools.takewhile(lambda frame: not frame.fed, reversed(self._preroll)))

    def hear(self, frame: Frame, voice_frames: int) -> None:
        """`voice_frames` is how far back a turn could turn out to have begun."""
        if self._in_turn:
            return self._pass_on(frame)
        self._preroll.append(frame)
        while len(self._preroll) > 2 * PREROLL_FRAMES + voice_frames:
            self._preroll.popleft()

    def keep_uncommitted(self, frame: Frame) -> None:
        self._preroll.clear()
        self.uncommitted.append(frame)
        if self._in_turn:
            self._pass_on(frame)
        if len(self.uncommitted) > MAX_WAITING_FRAMES:
            self._queue(self.uncommitted.popleft())

    def feed(self, frame: Frame) -> None:
        """A frame of the user's that gets no step. Before the turn has opened, `begin_turn` will find it."""
        if self._in_turn:
            self._queue(frame)

    def _since(self, frames_since_onset: int) -> list[Frame]:
        return list(self._preroll)[-(PREROLL_FRAMES + frames_since_onset) :]

    def overheard(self, frames_since_onset: int) -> tuple[UserFrame, ...]:
        """What a turn would begin with."""
        return tuple(UserFrame(frame.pcm, frame.speech_ms) for frame in self._since(frames_since_onset))

    def begin_turn(self, frames_since_onset: int) -> None:
        frames = self._since(frames_since_onset)
        for frame in (*self.uncommitted, *(frame for frame in frames if frame.index is not None)):
            self._pass_on(frame)
        for frame in frames[max(0, len(frames) - self.idle_frames) :]:
            self._queue(frame)
        self._preroll.clear()
        self._in_turn = True

    def end_turn(self) -> None:
        while self.uncommitted:
            self._queue(self.uncommitted.popleft())
        self._in_turn, self._turn_frames = False, 0

    def forget_turn(self) -> None:
        waiting = min(self._turn_frames, len(self._waiting))
        for _ in range(waiting):
            self._waiting.pop()
        if self._turn_frames > waiting:
            self._emit(Forget(self._turn_frames - waiting))
        self._turn_frames = 0
        self.uncommitted.clear()
        self._preroll.clear()

    def release(self, at_least: int = 1) -> None:
        """Give the model the frames that wait, if there are so many."""
        if len(self._waiting) >= at_least:
            self._emit(Encode(tuple(self._waiting)))
            self.to_encode += len(self._waiting)
            self._waiting.clear()

    def _pass_on(self, frame: Frame) -> None:
        if self._transcribed:
            self._emit(UserFrame(frame.pcm, frame.speech_ms))

    def _queue(self, frame: Frame) -> None:
        if self._encoded and not (frame.skip or self.hidden):
            self._waiting.append(frame.pcm)
            self._turn_frames += 1
