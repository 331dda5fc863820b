"""Everything that runs on the device. The host reads no tensor here, so a step can be captured as a graph."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.cache.formats import CacheFormat
from duplex.cache.store import PageStore
from duplex.kernels.ops import Kernels
from duplex.kernels.quantize import Int4Matrix
from duplex.models.personaplex.attention import Placement
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.linear import Linears
from duplex.models.personaplex.lm import Depth, Temporal
from duplex.models.personaplex.lora import BASE, Adapters, Routing
from duplex.models.personaplex.lora_files import Adapter
from duplex.models.personaplex.mimi import CodecState, Cursor, Mimi
from duplex.models.personaplex.packed import RoundCursor
from duplex.models.personaplex.piggyback import PiggybackInputs, placement
from duplex.models.personaplex.weights import Weights
from duplex.prefill.columns import CARD, EPAD, FIRST_WORD, PAD, USER
from duplex.scheduler.piggyback import SEGMENT_FRAMES

MAX_ENCODE_FRAMES = SEGMENT_FRAMES  # the most frames that a stream's codec takes in one pass
ENCODE_PASS_FRAMES = 128  # of all streams together. Each takes 3 MB while it is encoded
ANY_WORD = -2  # if the model picks no word, its likeliest one is forced

T = TypeVar("T")


class StepInputs(NamedTuple, Generic[T]):
    """One row for each call. In token fields, -1 marks a token that is not known yet."""

    column: T  # [batch, 17]: the text token, 8 agent codes and 8 user codes that this step reads
    forced: T  # [batch, 9]: text, then agent codes, to use in place of the sampled ones
    word: T  # [batch], replaces the text if the model picks a word; or ANY_WORD
    slots: T  # [batch], where in the cache this column goes
    spans: T  # [batch, 6], as `paged_attention` takes them
    tables: T  # [batch, width]: each call's page table
    codec: T  # [4, batch]: encoder slot and frame, decoder slot and frame
    adapter: T  # [batch]: each call's LoRA adapter, or 0
    top_k: T  # [2, batch], text then audio
    temperature: T  # [2, batch]
    uniform: T  # [9, batch]: the random draw for each sampled token
    pcm: T  # [batch, 1920]


class StepOutputs(NamedTuple):
    packed: Tensor  # [batch, 1920 + 9 + 8]: audio, predicted tokens and user codes, for one copy to the host.
    # With a piggyback, one more row has the codes of the frames that it heard.
    logits: list[Tensor]  # text, then each code; left on the device, for checks


class Memory(NamedTuple):
    """The state of every call."""

    cache: PageStore
    encoder: CodecState
    decoder: CodecState


class Network:
    def __init__(
        self,
        geometry: Geometry,
        lm: Weights,
        mimi: Weights,
        weight_bits: int = 16,
        adapters: Mapping[str, Adapter] | None = None,
        calibrated: Mapping[str, Int4Matrix] | None = None,
    ) -> None:
        self.geometry, self.device, self.dtype = geometry, lm.device, lm.dtype
        self.adapters = Adapters(adapters or {}, lm.dtype, lm.device)
        on_cpu = lm.device.type == "cpu"
        with Linears(weight_bits, on_cpu) as self._linears:
            self.temporal = Temporal(geometry, lm, self._linears, self.adapters, calibrated or {})
            self.depth = Depth(geometry, lm, self._linears, self.adapters)
            self.mimi = Mimi(geometry.mimi, mimi)

    def allocate(self, sessions: int, pages: int, host_pages: int, cache_format: CacheFormat) -> Memory:
        stack = self.geometry.temporal
        return Memory(
            PageStore(stack.layers, stack.heads, stack.head_dim, pages, cache_format, self.device, host_pages),
            self.mimi.state(self.mimi.encoder, sessions + 1, MAX_ENCODE_FRAMES),
            self.mimi.state(self.mimi.decoder, sessions + 1, MAX_ENCODE_FRAMES),
        )

    def step(
        self, ops: Kernels, memory: Memory, inputs: StepInputs[Tensor], others: PiggybackInputs[Tensor] | None = None
    ) -> StepOutputs:
        """Encode a frame, predict the next column, and decode the frame that it completes."""
        user = self.mimi.encode(ops, inputs.pcm, Cursor(memory.encoder, inputs.codec[0], inputs.codec[1]))[:, 0]
        column = inputs.column.clone()
        column[:, USER.start] = _given_or(inputs.column[:, USER.start], user[:, 0])

        with self._linears.running():
            predicted, logits = self.predict(ops, memory, column, inputs, others)

        # Codes 1 to 7 lag by a frame, so a frame is code 0 of the column read and the rest of the one predicted.
        # The initial token, CARD, is in no codebook.
        codes = torch.cat([column[:, 1:2], predicted[:, 2:]], 1).clamp(max=CARD - 1)
        pcm = self.mimi.decode(ops, codes[:, None], Cursor(memory.decoder, inputs.codec[2], inputs.codec[3]))
        poison = logits[-1][:, :1] * 0  # NaN if the row has overflowed, which its sampled tokens would not show
        packed = torch.cat([pcm, predicted.float() + poison, user.float()], 1)
        if others:
            heard = self.mimi.encode(ops, others.pcm, RoundCursor(memory.encoder, others.heard, others.segments))
            packed = torch.cat([packed, F.pad(heard.view(1, -1).float(), (0, packed.shape[1] - heard.numel()))])
        return StepOutputs(packed, logits)

    def predict(
        self,
        ops: Kernels,
        memory: Memory,
        column: Tensor,
        inputs: StepInputs[Tensor],
        others: PiggybackInputs[Tensor] | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The language model's part of a step: [batch, 17] -> [batch, 9], and the logits of each."""
        place = Placement(inputs.spans[:, 2], inputs.slots, inputs.tables, inputs.spans, 1, inputs.spans[:, 5])
        lora = self.adapters.route(inputs.adapter)
        if others:
            adapters, is_embedded = others.tokens[3], others.tokens[4, :, None] > 0
            routing = self.adapters.route(torch.cat([inputs.adapter, adapters]))
            x = self.temporal.embed(ops, torch.cat([column, others.columns]), routing)
            x[len(column) :] = torch.where(is_embedded, others.embedded, x[len(column) :])
            hidden = self.temporal(ops, x, [place, placement(others)], memory.cache.layers, lora=routing)[: len(column)]
        else:
            hidden = self.temporal(ops, self.temporal.embed(ops, column, lora), [place], memory.cache.layers, lora=lora)

        logits = [self.temporal.text_logits(ops, hidden, lora)]
        text = ops.sample(logits[0], inputs.temperature[0], inputs.top_k[0], inputs.uniform[0])
        likeliest_word = logits[0][:, FIRST_WORD:].argmax(-1) + FIRST_WORD
        wordless = torch.where(inputs.word == ANY_WORD, likeliest_word, text)
        text = torch.where((text == PAD) | (text == EPAD), wordless, _given_or(inputs.word, text))
        tokens = [_given_or(inputs.forced[:, 0], text)]

        def choose_code(step: int, code_logits: Tensor) -> Tensor:
            code = ops.sample(code_logits, inputs.temperature[1], inputs.top_k[1], inputs.uniform[1 + step])
            logits.append(code_logits)
            tokens.append(_given_or(inputs.forced[:, 1 + step], code))
            return tokens[-1]

        self.depth(ops, hidden, tokens[0], choose_code, lora)
        return torch.stack(tokens, 1), logits

    def prefill(
        self,
        ops: Kernels,
        memory: Memory,
        columns: Tensor,
        place: Placement,
        embedded: list[tuple[int, Tensor]],
        lora: Routing = BASE,
    ) -> None:
        """Fill the cache in one causal pass. `embedded` has (first token, rows) to use in place of embedded columns."""
        inputs = self._embed(ops, columns, embedded, lora)
        with self._linears.running():
            self.temporal(ops, inputs, [place], memory.cache.layers, cache_only=True, lora=lora)

    def teacher_force(
        self,
        ops: Kernels,
        memory: Memory,
        columns: Tensor,
        place: Placement,
        embedded: list[tuple[int, Tensor]],
        lora: Routing,
        following: Tensor,
    ) -> list[Tensor]:
        """Prefill, and predict each column's successor given its true tokens, `following`: [tokens, 9].

        Returns the log-probabilities of the text and then of each code: [tokens, its vocabulary].
        """
        log_probabilities = []

        def force(stream: int, logits: Tensor) -> Tensor:
            log_probabilities.append(logits.float().log_softmax(-1))
            return following[:, stream]

        inputs = self._embed(ops, columns, embedded, lora)
        with self._linears.running():
            hidden = self.temporal(ops, inputs, [place], memory.cache.layers, lora=lora)
            text = force(0, self.temporal.text_logits(ops, hidden, lora))
            self.depth(ops, hidden, text, lambda step, logits: force(1 + step, logits), lora)
        return log_probabilities

    def _embed(self, ops: Kernels, columns: Tensor, embedded: list[tuple[int, Tensor]], lora: Routing) -> Tensor:
        inputs = self.temporal.embed(ops, columns, lora)
        for start, rows in embedded:
            inputs[start : start + len(rows)] = rows
        return inputs


def _given_or(given: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(given >= 0, given, otherwise)
