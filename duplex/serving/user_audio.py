"""A `turn` call's input between the socket and the encoder."""

from collections import deque

import numpy as np

from duplex.frames import Pcm

PREROLL_FRAMES = 4  # 320 ms from before the detector's onset, which misses soft beginnings
MOST_FRAMES = 750  # a minute, in each of the two queues


class UserAudio:
    def __init__(self) -> None:
        self.idle: deque[Pcm] = deque(maxlen=2 * PREROLL_FRAMES)  # the latest frames of nobody's turn
        self.uncommitted: deque[Pcm] = deque()  # manual endpointing: held back, so that `clear` costs nothing
        self.waiting: deque[Pcm] = deque()  # for the encoder
        self._turn_frames = 0  # of the open turn, waiting or already encoded

    @property
    def full(self) -> bool:
        return len(self.waiting) >= MOST_FRAMES

    def add(self, pcm: Pcm) -> None:
        self.waiting.append(pcm)
        self._turn_frames += 1

    def add_preroll(self, frames_since_onset: int) -> None:
        for pcm in list(self.idle)[-(PREROLL_FRAMES + frames_since_onset) :]:
            self.add(pcm)
        self.idle.clear()

    def hold_back(self, pcm: Pcm) -> None:
        self.uncommitted.append(pcm)
        if len(self.uncommitted) > MOST_FRAMES:
            self.add(self.uncommitted.popleft())

    def end_turn(self) -> None:
        self.waiting += self.uncommitted
        self.uncommitted.clear()
        self._turn_frames = 0

    def forget_turn(self) -> int:
        """Drop the open turn. Returns how many of its frames the model already has."""
        dropped = min(self._turn_frames, len(self.waiting))
        for _ in range(dropped):
            self.waiting.pop()
        encoded, self._turn_frames = self._turn_frames - dropped, 0
        self.uncommitted.clear()
        self.idle.clear()
        return encoded

    def take(self, count: int) -> Pcm:
        return np.concatenate([self.waiting.popleft() for _ in range(count)])
