"""A call's token history, kept on the host so that its keys and values can be rebuilt by prefill."""

from collections import deque

import numpy as np

from duplex.frames import Tokens
from duplex.prefill.columns import DELAYED, STREAMS, UNKNOWN, USER, held_frames, to_columns
from duplex.prefill.persona import Persona

HELD, OPEN = held_frames(1)[0], np.full(STREAMS, UNKNOWN)


class Tape:
    """A call's frames, in order: those in the cache, those that wait for prefill, then `pending`.

    The pending frame is the one that the next step completes. The previous step chose its text and its first code,
    and the rest are UNKNOWN. A frame is "held" when the agent is forced to be silent in it.
    """

    def __init__(self, persona: Persona, initial: Tokens, context: int, kept: int, hold: bool) -> None:
        self._initial = initial
        self._recent: deque[Tokens] = deque(maxlen=kept)
        self._to_prefill: Tokens
        self.elapsed = 0  # frames completed since the persona; with the seed, it decides the random draws
        self.pending = HELD.copy()
        self.restart(persona, context)
        # An agent that may speak at once needs a step, not prefill, for the persona's last frame: that step samples
        # the first tokens of the conversation.
        self._opening = not hold and len(self._to_prefill) > 0
        if self._opening:
            self.pending, self._to_prefill = self._to_prefill[-1], self._to_prefill[:-1]

    def restart(self, persona: Persona, context: int, forget: int = 0) -> None:
        """Queue `persona` for an empty cache, then as much history as fits, less its last `forget` frames."""
        for _ in range(min(forget, len(self._recent))):
            self._recent.pop()
        recent = self.recent
        room = max(0, context - len(persona.frames))
        self.previous = self._initial
        self._to_prefill = np.concatenate([persona.frames, recent[max(0, len(recent) - room) :]])
        if len(self._to_prefill):
            self._to_prefill[0] = self._initial
        else:
            self.pending = self._initial.copy()

    @property
    def recent(self) -> Tokens:
        """The conversation's latest frames, without the persona."""
        return np.array(self._recent, np.int64).reshape(-1, STREAMS)

    @property
    def to_prefill(self) -> int:
        return len(self._to_prefill)

    @property
    def at_first_frame(self) -> bool:
        """Whether the pending frame is frame 0, which has start-of-sequence tokens and so no audio."""
        return bool(self.pending.item(0) == self._initial.item(0))

    def read(self, count: int) -> Tokens:
        """Take the next `count` frames that wait for prefill, as columns."""
        frames = np.concatenate([self.previous[None], self._to_prefill[:count]])
        self.previous, self._to_prefill = frames[-1], self._to_prefill[count:]
        return to_columns(frames)

    def add_user_codes(self, codes: Tokens) -> None:
        """Queue the user's frames for prefill, with the agent silent in them and in the pending frame that follows."""
        frames = held_frames(len(codes))
        frames[:, USER] = codes
        self.append(frames)

    def append(self, frames: Tokens) -> None:
        if self.at_first_frame:
            frames = np.concatenate([self._initial[None], frames[1:]])
        self._to_prefill = np.concatenate([self._to_prefill, frames])
        self._recent.extend(frames)
        self.elapsed += len(frames)
        self.pending = HELD.copy()

    def hold_pending(self) -> None:
        if not self.at_first_frame:
            self.pending = HELD.copy()

    def column(self) -> Tokens:
        """What the next step reads. The user's first code is UNKNOWN until that step encodes it."""
        return np.where(DELAYED, self.previous, self.pending)

    def complete(self, tokens: Tokens, held: bool) -> Tokens:
        """Take a step's results and return the frame that they complete.

        `tokens` has the text and first code of the next frame, then the other codes of this one, and the user's.
        """
        frame = np.where(self.pending == UNKNOWN, tokens, self.pending)
        if not self._opening:
            self._recent.append(frame)
        self._opening = False
        self.elapsed += 1
        self.previous = frame
        self.pending = (HELD if held else OPEN).copy()
        self.pending[:2] = tokens[:2]
        return frame
