"""How likely a recorded conversation is to the model, by prefill and with no stepping."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duplex.cache.pages import PAGE, PageTable
from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES, Pcm, Said, Tokens
from duplex.models.base import Scores, Span
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.packed import Segment
from duplex.models.personaplex.stepper import Stepper
from duplex.models.personaplex.stream import PersonaPlexStream
from duplex.models.personaplex.text import text_stream
from duplex.options import SessionOptions
from duplex.prefill.columns import DELAYED, held_frames, initial_frame, to_columns
from duplex.prefill.openings import PREDICTED, Floats, ScoredPage
from duplex.prefill.persona import Persona


class RecordingScorer:
    """`sides` are the agent and the user, of one length: whole frames of samples, or codes [frames, 8]."""

    _stream: PersonaPlexStream

    def __init__(
        self,
        model: PersonaPlex,
        persona: Persona,
        lora: str | None,
        sides: Sequence[Pcm | Tokens],
        said: list[Said] | None,
    ) -> None:
        frames = len(sides[0]) // (FRAME_SAMPLES if sides[0].ndim == 1 else 1)
        text = text_stream(model.tokenizer, said or [], frames, model.network.geometry.text_card)
        self._model, self._persona, self._lora, self._text, self._has_text = (
            model,
            persona,
            lora,
            text,
            said is not None,
        )
        self._sides = sides
        self._codes: list[list[Tokens]] = [[np.asarray(side, np.int64)] if side.ndim == 2 else [] for side in sides]
        self._encoded = [len(text) * (side.ndim == 2) for side in sides]
        self._start = max(1, len(persona.frames))  # the first frame's position. Position 0 is start-of-sequence
        self._rows = np.zeros((self._start + len(text), PREDICTED), np.float32)  # what each position said of the next
        self._pages: dict[int, ScoredPage] = {}  # by their first positions
        self._scored = self._reached = 0

    @property
    def to_encode(self) -> int:
        """Of one side. The codec has one state for each slot, so the sides go through it in turn."""
        return next((len(self._text) - done for done in self._encoded if done < len(self._text)), 0)

    @property
    def progress(self) -> float:
        encodable = [done for done, side in zip(self._encoded, self._sides, strict=True) if side.ndim == 1]
        return (sum(encodable) + self._reached) / (len(encodable) * len(self._text) + len(self._rows))

    def result(self) -> Scores:
        for start, page in self._pages.items():
            self._rows[start : start + PAGE] = page.scores
        # A frame's delayed codes are predicted one position after its text and its first code.
        scores = np.where(DELAYED[:PREDICTED], self._rows[self._start :], self._rows[self._start - 1 : -1])
        return Scores(scores[:, 1:], scores[:, 0] if self._has_text else None, max(0, len(self._text) - self._scored))

    def open(self, slot: int) -> PersonaPlexStream:
        self._stream = self._model.open(self._persona, SessionOptions(mode="turn", lora=self._lora), slot)
        if not self.to_encode:
            self._queue_frames()
        return self._stream

    def advance(self, table: PageTable, count: int) -> None:
        if not self.to_encode:
            for (span,) in self._model.passes([Span(self._stream, table, count)]):
                self._score(span)
            return
        for start in range(0, count, self._model.most_to_encode):
            self._encode(min(count - start, self._model.most_to_encode))
        if not self.to_encode:
            self._queue_frames()

    @torch.inference_mode()
    def _encode(self, count: int) -> None:
        side, done = next((side, done) for side, done in enumerate(self._encoded) if done < len(self._text))
        pcm = np.asarray(self._sides[side][done * FRAME_SAMPLES : (done + count) * FRAME_SAMPLES], np.float32)
        segment = Segment(self._stream.slot, done, count)
        self._codes[side].append(self._model.encode_segments(self._model.memory.encoder, [segment], pcm))
        self._encoded[side] += count

    def _queue_frames(self) -> None:
        conversation = np.column_stack([self._text, *map(np.concatenate, self._codes)])
        initial = initial_frame(self._model.network.geometry.text_card)[None]
        self._stream.tape.append(conversation if len(self._persona.frames) else np.vstack([initial, conversation]))
        # The last frame's delayed codes come after the text and first code of another, so silence follows.
        columns = to_columns(np.vstack([initial, initial, self._persona.frames[1:], conversation, held_frames(1)]))
        self._following = columns[1:, :PREDICTED]

        # The persona's own pages come first, and calls share those too. Later pages may slide away in a prefill.
        keys = list(self._stream.prefix_keys)
        running = hashlib.sha256(repr((self._lora, self._stream.pinned, keys[-1:])).encode())
        if not keys and self._persona.embeddings is not None:
            running.update(self._persona.embeddings.float().cpu().numpy().tobytes())
        for start in range(len(keys) * PAGE, min(len(self._rows) - PAGE, self._model.capacity.context - PAGE), PAGE):
            running.update(columns[start : start + PAGE + 1].tobytes())
            self._pages[start] = self._model.openings.page(running.digest())
        self._stream.prefix_keys = [*keys, *(page.key for page in self._pages.values())]

    def _score(self, span: Span[PersonaPlexStream]) -> None:
        start, end = span.table.length, span.table.length + span.count
        following = self._following[start:end]
        self._rows[start:end] = Prediction(self._model.teacher_force(span, following), following).scores
        for first in range(start - start % PAGE, end - PAGE + 1, PAGE):  # the pages that this pass has filled
            if page := self._pages.get(first):
                page.scores = self._rows[first : first + PAGE].copy()
        self._scored, self._reached = self._scored + span.count, end


class Prediction(NamedTuple):
    """What the model expected in some columns, given the true tokens before each."""

    log_probabilities: list[Tensor]  # for the text and then each of the agent's codes: [columns, its vocabulary]
    tokens: Tokens  # [columns, 9], the true ones

    @property
    def scores(self) -> Floats:
        """[columns, 9]: the log-probabilities of the true tokens. One that is never predicted gets another's."""
        tokens = torch.as_tensor(self.tokens, device=self.log_probabilities[0].device).split(1, dim=1)
        streams = zip(self.log_probabilities, tokens, strict=True)
        return torch.cat([each.gather(1, true.clamp(0, each.shape[1] - 1)) for each, true in streams], 1).cpu().numpy()


def predict(stepper: Stepper, persona: Persona, frames: Tokens) -> Prediction:
    """For checks: the whole distributions for the columns of `frames` after the first, from one pass."""
    call = stepper.open(persona, mode="turn")
    try:
        stepper.prefill([call])  # only what the prefix cache lacks
        if call.stream.tape.at_first_frame:
            frames = np.vstack([call.stream.tape.pending, frames[1:]])
        call.stream.tape.append(frames[:-1])
        span, following = stepper.next_span(call, len(frames) - 1), to_columns(frames)[:, :PREDICTED]
        if span.count < len(following):
            raise DuplexError("invalid_argument", f"At most {span.count} frames can be scored after this persona.")
        return Prediction(stepper.model.teacher_force(span, following), following)
    finally:
        stepper.close(call)
