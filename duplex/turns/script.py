"""The one owner of scripted speech: text that the app gives with `say`, or that a chat model answers with."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from duplex.commands import AnswerText, Say
from duplex.events import ErrorEvent, ReplyCancelled, SayCancelled
from duplex.frames import FRAME_MS, FRAME_SAMPLES
from duplex.models.base import Output
from duplex.options import MAX_TEXT_CHARS
from duplex.streaming.pcm import from_int16
from duplex.turns.values import Apologise, Outcome, Progress, Speak, StopSpeaking


class Sound:
    """It takes the place of the model's frames."""

    def __init__(self, samples: bytes, loops: bool) -> None:
        self._samples, self._at = np.frombuffer(samples, "<i2"), 0
        self._end = math.inf if loops else len(self._samples)

    def stop(self) -> None:
        self._end = min(self._end, self._at + FRAME_SAMPLES)

    def next_frame(self) -> Output:
        places, self._at = np.arange(self._at, self._at + FRAME_SAMPLES), self._at + FRAME_SAMPLES
        pcm = from_int16(self._samples[places % len(self._samples)] * (places < self._end))
        return Output(pcm, finished=self._at >= self._end)


@dataclass
class Utterance:
    id: int | None
    is_answer: bool
    final: bool = False  # all of its text has come
    waited_ms: int = 0  # for more text, with none left to say
    tail_ms: int = 0  # since its last word
    sound: Sound | None = None


class Script:
    """An utterance lasts from its first text until the agent's turn ends. Further `say`s join the same turn."""

    def __init__(self, emit: Callable[[Outcome], None]) -> None:
        self.utterance: Utterance | None = None
        self.progress = Progress()
        self._emit = emit
        self._discarding = False  # the pieces of a streamed `say` that was cancelled, up to its final one

    @property
    def saying(self) -> bool:
        """Whether any words are still to come."""
        return self.utterance is not None and (not self.utterance.final or self.progress.to_say > 0 or bool(self.sound))

    @property
    def sound(self) -> Sound | None:
        return self.utterance.sound if self.utterance else None

    @property
    def is_streaming(self) -> bool:
        """Whether the next `Say` is more of one that it has had the start of."""
        return self._discarding or (self.utterance is not None and not (self.utterance.final or self.is_answer))

    @property
    def needs_text(self) -> bool:
        return self.utterance is not None and not self.utterance.final and self.progress.needs_text

    @property
    def is_answer(self) -> bool:
        return self.utterance is not None and self.utterance.is_answer

    @property
    def awaits_answer(self) -> bool:
        return self.utterance is not None and self.utterance.is_answer and not self.utterance.final

    def say(self, say: Say, audible: bool) -> bool:
        """Returns whether it added words. They replace an answer, or follow what it has if it is `audible` already."""
        text = say.text
        if self._discarding:
            self._discarding = not say.final
            return False
        if self.progress.to_say + len(text) > MAX_TEXT_CHARS:
            self._emit(
                ErrorEvent(code="say_too_long", message=f"At most {MAX_TEXT_CHARS} characters can wait to be said.")
            )
            text = ""
        continues = self.utterance and not self.utterance.final and not self.is_answer
        if not text.strip() and not continues:
            return False
        if self.is_answer:
            self._speak("", final=True) if audible else self._stop_speaking()
            self._emit(ReplyCancelled())
        self.utterance = Utterance(say.id, is_answer=False, final=say.final)
        self._speak(text, say.final)
        return bool(text.strip())

    def announce(self, text: str) -> None:
        self.utterance = Utterance(None, is_answer=False, final=True)
        self._speak(text, final=True)

    def play(self, sound: Sound) -> None:
        self.utterance = Utterance(None, is_answer=False, final=True, sound=sound)

    def expect_answer(self, reply: int) -> None:
        self.utterance = Utterance(reply, is_answer=True)

    def awaits(self, answer: AnswerText) -> bool:
        return self.utterance is not None and self.awaits_answer and self.utterance.id == answer.reply

    def answer(self, answer: AnswerText) -> None:
        if self.utterance and self.awaits(answer):
            self.utterance.final = answer.final
            self._speak(answer.text, answer.final)

    def apologise(self) -> None:
        """After whatever has been said of an answer, or by itself."""
        self.utterance = self.utterance or Utterance(None, is_answer=False)
        self.utterance.final = True
        self.progress = Progress(self.progress.to_say + 1, needs_text=True, synthesising=True)
        self._emit(Apologise())

    def stepped(self, excused: bool) -> None:
        """While it is `excused`, a wait for text does not count."""
        if utterance := self.utterance:
            utterance.waited_ms = utterance.waited_ms + FRAME_MS if self.needs_text and not excused else 0
            utterance.tail_ms = 0 if self.saying else utterance.tail_ms + FRAME_MS

    def stop(self) -> None:
        """Drop whatever has not been said, and tell whoever is still writing it."""
        utterance, self.utterance = self.utterance, None
        self._stop_speaking()
        if utterance and utterance.is_answer:
            self._emit(ReplyCancelled())
        elif utterance and not utterance.final:
            self._discarding = True
            if utterance.id is not None:
                self._emit(SayCancelled(utterance.id))

    def _speak(self, text: str, final: bool) -> None:
        """Until the model reports on it, the text counts as unsaid, and as still being synthesised."""
        self.progress = Progress(self.progress.to_say + len(text.strip()), needs_text=True, synthesising=True)
        self._emit(Speak(text, final))

    def _stop_speaking(self) -> None:
        self.progress = Progress()
        self._emit(StopSpeaking())
