"""Whisper or Parakeet, in a process of its own. This side of it imports neither them nor torch."""

import logging
import sys
from dataclasses import dataclass

from duplex.backends.stt.base import Hints, Transcriber, Transcription, check_prompt
from duplex.errors import DuplexError
from duplex.events import WarningEvent
from duplex.frames import Pcm
from duplex.system.process import ModelProcess

FREE_BYTES = 4 * 10**9  # Parakeet, or the largest Whisper on a GPU, with room to work

log = logging.getLogger("duplex")


@dataclass(frozen=True)
class Loaded:
    """What the process says of the model that it has loaded."""

    name: str
    device: str
    languages: frozenset[str]
    unforced_languages: frozenset[str]  # those that it recognises, and cannot be made to keep to
    takes_prompt: bool  # its vocabulary is a prompt, so only so much of it fits
    seconds_per_turn: float


class LocalTranscriber(Transcriber):
    """With no `name`, it is Parakeet on a GPU that has room for it, and otherwise Whisper."""

    def __init__(self, name: str | None, device: str | None) -> None:
        device = "cpu" if _gpu_is_full(device) else device
        self.process = ModelProcess("duplex.backends.stt.recognizer.Recognizer", name, device, role="transcriber")
        self.processes = (self.process,)
        self._arguments = name, device

    def load(self) -> None:
        self._loaded: Loaded = self.process.submit("describe").result()
        self.seconds_per_turn = self._loaded.seconds_per_turn
        self.process.set_arguments(*self._arguments, self.name)  # a replacement must not choose differently
        log.info("Transcribing with %s on %s.", self.name, self._loaded.device)

    @property
    def name(self) -> str:
        return self._loaded.name

    def check(self, language: str | None, vocabulary: tuple[str, ...]) -> list[WarningEvent]:
        known = self._loaded.languages
        if language not in (None, "auto", *known):
            advice = "A multilingual Whisper, such as --transcriber openai/whisper-small, knows the most."
            message = f"The transcriber does not know the language {language!r}. It knows {', '.join(sorted(known))}."
            raise DuplexError("invalid_option", f"{message} {advice}")
        warnings = check_prompt(vocabulary) if self._loaded.takes_prompt else []
        if language == "auto" and len(known) == 1:
            message = "The transcriber knows only English, so it takes all speech for English."
            warnings.append(WarningEvent(code="language_not_detected", message=message))
        elif language in self._loaded.unforced_languages:
            message = "Parakeet keeps to this language's alphabet, but may still hear another language that uses it."
            warnings.append(WarningEvent(code="language_not_forced", message=message))
        return warnings

    async def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        return Transcription(*await self.process.call("hear", pcm, hints))


def _gpu_is_full(device: str | None) -> bool:
    """Of this process's speech model. The child could not ask without taking hundreds of megabytes of what is left."""
    torch = sys.modules.get("torch")
    if torch is None or device == "cpu" or not torch.cuda.is_initialized():
        return False
    return bool(torch.cuda.mem_get_info(device)[0] < FREE_BYTES)
