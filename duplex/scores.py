"""`Engine.score`: from recordings to a scorer on the worker, and from that to results."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex.errors import DuplexError
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.scoring import Openings, RecordingScorer
from duplex.models.personaplex.text import text_stream
from duplex.options import SessionOptions
from duplex.prefill.columns import PAD
from duplex.runtime.dialogue import read_dialogue
from duplex.runtime.recorder import CLIP
from duplex.runtime.thread import Runtime

log = logging.getLogger("duplex")


@dataclass(frozen=True, eq=False)
class Scores:
    """Natural-log probabilities of what the agent said, for each 80 ms frame, given all that came before."""

    audio: NDArray[np.float32] = field(repr=False)  # [frames, 8]: the first code is semantic, and the rest acoustic
    text: NDArray[np.float32] | None = field(repr=False)  # [frames], or None if the agent's text is not known
    reused_frames: int  # at its start, which an earlier recording had in common with it


class Scoring:
    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime.model, PersonaPlex):
            raise DuplexError(
                "invalid_option", f"Scoring needs PersonaPlex or Moshi, and not {runtime.model.info.name}."
            )
        self._runtime, self._model, self._openings = runtime, runtime.model, Openings()
        self._turn = asyncio.Lock()  # so that only one recording is in memory, however many are asked for

    async def score(
        self, recording: tuple[Any, Any, Any], agent_channel: str | None, options: SessionOptions,
        progress: Callable[[float], object],
    ) -> Scores:  # fmt: skip
        self._model.info.require_adapter(options.lora)
        async with self._turn:
            scorer, has_text = await asyncio.to_thread(self._prepare, recording, agent_channel, options)
            await self._runtime.score(scorer, progress)
        if not np.isfinite(scores := scorer.scores).all():
            raise DuplexError("internal_error", "The model's numbers overflowed on this recording.")
        return Scores(scores[:, 1:], scores[:, 0] if has_text else None, scorer.reused_frames)

    def _prepare(
        self, recording: tuple[Any, Any, Any], agent_channel: str | None, options: SessionOptions
    ) -> tuple[RecordingScorer, bool]:
        model, conversation = self._model, read_dialogue(*recording, options.input_rate, agent_channel)
        if options.prompt and not model.info.takes_prompt:
            raise DuplexError("invalid_option", f"{model.info.name} takes no prompt.")
        voice = options.voice or conversation.voice
        if voice and not options.voice and str(voice).removesuffix(".pt") not in model.info.voices:
            which = "an uploaded voice" if voice == CLIP else f"the voice {voice[:64]!a}"
            log.warning("%s used %s, which is not here. Scoring it with the default voice.", recording[0], which)
            voice = None
        persona = model.prepare(conversation.prompt if options.prompt is None else options.prompt, voice)

        text = np.full(conversation.frames, PAD)
        if conversation.text is not None:
            text = text_stream(model.tokenizer, conversation.text, len(text), model.network.geometry.text_card)
        scorer = RecordingScorer(model, self._openings, persona, options.lora or None, text, conversation.sides())
        return scorer, conversation.text is not None
