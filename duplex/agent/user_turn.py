"""A user's turn, as the transcriber takes it: in segments that it can hold."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from duplex.backends.llm.schemas import enumerated
from duplex.backends.stt.base import MAX_PROMPT_BYTES, Transcription
from duplex.events import UserFrame
from duplex.frames import Pcm, level
from duplex.options import MAX_TEXT_CHARS
from duplex.tools import Tool

SEGMENT_FRAMES = 350  # 28 s, since Whisper takes 30
CUT_WITHIN_FRAMES = 100
MIN_SPEECH_MS = 100
TAIL_FRAMES = 3  # of the silence after the speech. The rest would only cost time
MIN_TERM_LETTERS = 3  # shorter values are codes, which nobody says


def expected_terms(vocabulary: tuple[str, ...], tools: Sequence[Tool]) -> tuple[str, ...]:
    """The call's own vocabulary, and then as many of the values that its tools list as a transcriber has room for.

    A private tool's are left out, since the transcriber may be someone else's server.
    """
    terms, room = list(vocabulary), MAX_PROMPT_BYTES - sum(len(f"{term}, ".encode()) for term in vocabulary)
    for value in (value for tool in tools if not tool.private for value in enumerated(tool.parameters)):
        term = " ".join(value.replace("_", " ").split())
        if term.isprintable() and sum(map(str.isalpha, term)) >= MIN_TERM_LETTERS and term not in terms:
            if (room := room - len(f"{term}, ".encode())) < 0:
                break
            terms.append(term)
    return tuple(terms)


class Listener:
    """One call's transcriber. The turn detector, the early answer and the transcript share the words that it finds."""

    def __init__(self, hear: Callable[[Pcm, str | None, tuple[str, ...]], Awaitable[Transcription]]) -> None:
        """`hear` takes speech, the language that was heard before it, and terms to expect in place of the call's."""
        self.language: str | None = None  # the latest that was heard
        self._hear = hear
        self._lock = asyncio.Lock()
        self._known: tuple[list[Pcm], str] = [], ""  # the latest frames of speech, and their words

    async def words(self, frames: Sequence[UserFrame]) -> str:
        if sum(frame.speech_ms for frame in frames) < MIN_SPEECH_MS:
            return ""
        speech = [frame.pcm for frame in frames if frame.speech_ms]
        async with self._lock:
            if list(map(id, speech)) != list(map(id, self._known[0])):
                heard = await self._hear(_without_last_pause(frames), self.language, ())
                self._known, self.language = (speech, heard.text), heard.language or self.language
            return self._known[1]

    async def listen_again(self, frames: Sequence[UserFrame], expected: tuple[str, ...]) -> str:
        """A second opinion, which is not kept."""
        async with self._lock:
            return (await self._hear(_without_last_pause(frames), self.language, expected)).text


def _without_last_pause(frames: Sequence[UserFrame]) -> Pcm:
    last = max(at for at, frame in enumerate(frames) if frame.speech_ms)
    return np.concatenate([frame.pcm for frame in frames[: last + 1 + TAIL_FRAMES]])


class UserTurn:
    def __init__(self, turn_id: int, listener: Listener) -> None:
        self.id = turn_id
        self.frames: list[UserFrame] = []  # since the last segment was cut off
        self.text = ""  # of the segments that have been transcribed
        self.unheard = False  # the transcriber failed on some of it
        self._listener = listener

    def cut_segment(self) -> list[UserFrame]:
        """Nothing until there is a whole segment. Then the frames up to the quietest place near its end."""
        if len(self.frames) < SEGMENT_FRAMES:
            return []
        ends = range(SEGMENT_FRAMES - CUT_WITHIN_FRAMES, SEGMENT_FRAMES)
        end = min(ends, key=lambda end: sum(level(frame.pcm) for frame in self.frames[end - 1 : end + 1]))
        segment, self.frames = self.frames[:end], self.frames[end:]
        return segment

    async def words(self, frames: list[UserFrame]) -> str:
        """The turn's words up to the end of `frames`."""
        new = await self._listener.words(frames)
        return f"{self.text} {new}".strip()[-MAX_TEXT_CHARS:]
