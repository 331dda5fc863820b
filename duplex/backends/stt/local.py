"""Whisper or Parakeet, in a process of its own. This side of it imports neither them nor torch."""

import asyncio
import logging
import sys
import threading
from abc import ABC
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from duplex.backends.stt.base import Hints, Transcriber, Transcription, check_prompt
from duplex.errors import DuplexError
from duplex.events import WarningEvent
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.system.process import ModelProcess

FREE_BYTES = 4 * 10**9  # Parakeet, or the largest Whisper on a GPU, with room to work
BATCH_S = 120  # of padded audio

log = logging.getLogger("duplex")


@dataclass(frozen=True)
class Loaded:
    """What the process says of the model that it has loaded."""

    name: str
    device: str
    languages: frozenset[str]
    unforced_languages: frozenset[str]  # those that it recognises, and cannot be made to keep to
    takes_prompt: bool  # its vocabulary is a prompt, so only so much of it fits
    batch: int  # turns that it takes at once
    seconds_per_turn: float  # in a full batch


class Turn(NamedTuple):
    pcm: Pcm
    hints: Hints
    result: Future[Transcription]


class OwnTranscriber(Transcriber, ABC):
    """One that runs on this machine."""

    loaded: Loaded

    @property
    def name(self) -> str:
        return self.loaded.name

    def check(self, language: str | None, vocabulary: tuple[str, ...]) -> list[WarningEvent]:
        known = self.loaded.languages
        if language not in (None, "auto", *known):
            advice = "A multilingual Whisper, such as --transcriber openai/whisper-small, knows the most."
            message = f"The transcriber does not know the language {language!r}. It knows {', '.join(sorted(known))}."
            raise DuplexError("invalid_option", f"{message} {advice}")
        warnings = check_prompt(vocabulary) if self.loaded.takes_prompt else []
        if language == "auto" and len(known) == 1:
            message = "The transcriber knows only English, so it takes all speech for English."
            warnings.append(WarningEvent(code="language_not_detected", message=message))
        elif language in self.loaded.unforced_languages:
            message = "Parakeet keeps to this language's alphabet, but may still hear another language that uses it."
            warnings.append(WarningEvent(code="language_not_forced", message=message))
        return warnings


class LocalTranscriber(OwnTranscriber):
    """With no `name`, it is Parakeet on a GPU that has room for it, and otherwise Whisper."""

    def __init__(self, name: str | None, device: str | None) -> None:
        device = "cpu" if _gpu_is_full(device) else device
        self.process = ModelProcess("duplex.backends.stt.recognizer.Recognizer", name, device, role="transcriber")
        self.processes = (self.process,)
        self._arguments = name, device
        self._waiting: deque[Turn] = deque()
        self._lock, self._busy = threading.Lock(), False

    def load(self) -> None:
        self.loaded = self.process.submit("describe").result()
        self.seconds_per_turn = self.loaded.seconds_per_turn
        self.process.set_arguments(*self._arguments, self.name)  # a replacement must not choose differently
        log.info("Transcribing with %s on %s.", self.name, self.loaded.device)

    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        """Turns that arrive while the process is busy go to it together, as many as it takes at once."""
        self._waiting.append(turn := Turn(pcm, hints, Future()))
        self._send_waiting()
        return await asyncio.wrap_future(turn.result)

    def _send_waiting(self) -> None:
        with self._lock:
            batch: list[Turn] = []
            while not self._busy and self._waiting and _has_room(batch, self._waiting[0], self.loaded.batch):
                if (turn := self._waiting.popleft()).result.set_running_or_notify_cancel():
                    batch.append(turn)
            self._busy |= bool(batch)
        if batch:
            try:
                heard = self.process.submit("hear_all", [turn[:2] for turn in batch])
            except RuntimeError as error:  # it has been closed
                (heard := Future()).set_exception(error)
            heard.add_done_callback(partial(self._answer, batch))

    def _answer(self, batch: list[Turn], heard: Future[list[Transcription]]) -> None:
        error = DuplexError("engine_stopped", "The engine has stopped.") if heard.cancelled() else heard.exception()
        for index, turn in enumerate(batch):
            turn.result.set_exception(error) if error else turn.result.set_result(heard.result()[index])
        self._busy = False
        self._send_waiting()


def _has_room(batch: list[Turn], turn: Turn, most: int) -> bool:
    """Each is padded to the longest, so a long turn takes fewer with it."""
    padded = (len(batch) + 1) * max(len(each.pcm) for each in (*batch, turn))
    return not batch or (len(batch) < most and padded <= BATCH_S * SAMPLE_RATE)


def _gpu_is_full(device: str | None) -> bool:
    """Of this process's speech model. The child could not ask without taking hundreds of megabytes of what is left."""
    torch = sys.modules.get("torch")
    if torch is None or device == "cpu" or not torch.cuda.is_initialized():
        return False
    return bool(torch.cuda.mem_get_info(device)[0] < FREE_BYTES)
