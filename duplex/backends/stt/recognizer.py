"""The inside of the transcriber's process: it chooses a model and a device for it, loads it and times it."""

import logging
import time
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from duplex.backends.pretrained import pretrained
from duplex.backends.stt.base import Hints, Transcription
from duplex.backends.stt.local import FREE_BYTES, Loaded
from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.system.devices import choose_device, free_bytes

if TYPE_CHECKING:
    from duplex.backends.stt.parakeet import Parakeet
    from duplex.backends.stt.whisper import Whisper

WHISPER = "openai/whisper-base"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
TURN_S, TURN_TOKENS = 4, 14  # a usual turn
GPU_BATCH = 16
MAX_THREADS = 8  # a turn's matrices are too small for more

log = logging.getLogger("duplex")


class Recognizer:
    def __init__(self, name: str | None, device: str | None, chosen: str | None = None) -> None:
        """`chosen` is what an earlier process took for lack of a `name`."""
        torch.set_num_threads(min(torch.get_num_threads(), MAX_THREADS))
        self._device = device = _device(device)
        wants_parakeet = not name and (chosen == PARAKEET if chosen else device != "cpu")
        self._name = name or WHISPER
        self._model = load(self._name, device)
        if wants_parakeet:
            from duplex.backends.stt.parakeet import Parakeet

            try:
                self._name, self._model = PARAKEET, Parakeet(PARAKEET, device, cast("Whisper", self._model))
            except DuplexError as error:  # an offline machine that holds only Whisper must still start
                log.warning("Transcribing with %s, not Parakeet. %s", WHISPER, error.message)

    def describe(self) -> Loaded:
        model, times = self._model, []
        batch = GPU_BATCH if model.batches and self._device != "cpu" else 1  # a CPU gains nothing from one
        noise = np.random.default_rng(0).normal(0, 0.1, TURN_S * SAMPLE_RATE).astype(np.float32)
        for _ in range(2):  # the first warms it up
            started = time.perf_counter()
            model.benchmark([noise] * batch, TURN_TOKENS)
            times.append(time.perf_counter() - started)
        seconds = 2 * min(times) / batch  # at a pause in the turn, and again at its end
        languages = frozenset(model.languages), frozenset(model.unforced_languages)
        return Loaded(self._name, self._device, *languages, model.takes_prompt, batch, seconds)

    def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        return self._model.hear(pcm, hints)

    def hear_all(self, turns: list[tuple[Pcm, Hints]]) -> list[Transcription]:
        return self._model.hear_all(turns)


def load(name: str, device: str = "cpu") -> "Whisper | Parakeet":
    """Importing a model's code takes seconds, so only the one that is wanted is imported."""
    from transformers import AutoConfig

    kind = pretrained(AutoConfig, name).model_type
    if kind == "whisper":
        from duplex.backends.stt.whisper import Whisper

        return Whisper(name, device)
    if kind == "parakeet_tdt":
        from duplex.backends.stt.parakeet import Parakeet

        return Parakeet(name, device)
    raise DuplexError("unknown_model", f"{name} is a {kind} model. A transcriber must be a Whisper or a Parakeet TDT.")


def _device(wanted: str | None) -> str:
    """A GPU only if it has room: a chat server may have taken most of it."""
    device = choose_device(wanted if torch.cuda.is_available() else "cpu")
    return str(device) if device.type == "cuda" and free_bytes(device) >= FREE_BYTES else "cpu"
