"""Judges one kernel at a time against its twin in float32, on made-up inputs of a model's real sizes.

Each kernel is held to the rounding of a single operation, which is far tighter than a whole step could be held to.
The checks overwrite the cache's highest pages, so no call may be running.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from duplex.cache.pages import PAGE, pages_for, window_pages
from duplex.cache.store import LayerCache, PageStore
from duplex.kernels.ops import PLAIN, Kernel, Kernels
from duplex.kernels.quantize import matrix_bits, quantize
from duplex.models.personaplex.attention import RotaryAttention
from duplex.models.personaplex.geometry import Stack
from duplex.models.personaplex.mimi import STEPS
from duplex.models.personaplex.network import Memory, Network
from duplex.prefill.columns import CARD, CODES, STREAMS

# The most that any one row may differ, relative to its length. Rounding a result to bfloat16 costs 0.002.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.012, torch.float16: 0.012}
BATCH = 17  # large enough for the code that only large batches reach, and not a multiple of any tile
DRAWS = 32  # rows for the sampler


class Verdict(NamedTuple):
    """How a kernel did on one case."""

    case: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class KernelError(Exception):
    """The kernel raised, and not its twin or the check. The cause is what it raised."""


def row_error(got: Tensor, wanted: Tensor) -> float:
    """The largest relative error of any row. It is infinite for a wrong shape, or a value that is not a number."""
    if got.shape != wanted.shape:
        return math.inf
    errors = (got.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-20)
    return float(errors.nan_to_num(math.inf, math.inf).max())


class KernelChecks:
    """Has one method for each operator, which runs a kernel on that operator's cases."""

    def __init__(self, network: Network, memory: Memory, weight_bits: int) -> None:
        self._geometry, self._dtype, self._device = network.geometry, network.dtype, network.device
        self._store, self._weight_bits = memory.cache, weight_bits
        self._ranks = network.adapters.ranks
        self._attentions = {
            "language model": (self._geometry.temporal, memory.cache, network.dtype),
            "codec": (self._geometry.mimi.transformer, memory.encoder.store, torch.float32),
        }
        self._generator = torch.Generator(self._device)

    @property
    def operators(self) -> list[str]:
        """Those that this model uses."""
        unused = {16: ("int8_linear", "int4_linear"), 8: ("int4_linear",), 4: ()}[self._weight_bits]
        return [name for name in Kernels._fields if name not in unused and (self._ranks or name != "add_lora")]

    def judge(self, operator: str, kernel: Kernel) -> Verdict:
        """The first case that `kernel` fails, or else its worst. Raises KernelError if it could not run."""

        def run(*arguments: Any) -> Tensor:
            try:
                result = kernel(*arguments)
                if result.is_cuda:
                    torch.cuda.synchronize()  # or its failure would be raised by whatever runs next
                return result
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise KernelError(operator) from error

        self._generator.manual_seed(0)
        passed: list[Verdict] = []
        cases: Iterator[Verdict] = getattr(self, operator)(run)
        for verdict in cases:
            if not verdict.passed:
                return verdict
            passed.append(verdict)
        nothing = Verdict("no matrix of this model", 0, 0)
        return max(passed, key=lambda each: each.error / (each.tolerance or 1), default=nothing)

    def add_norm(self, kernel: Kernel) -> Iterator[Verdict]:
        for stack in (self._geometry.temporal, self._geometry.depth):
            x, delta = self._normal(2, BATCH, stack.dim)
            x[0], delta[0] = x[0] * 1e-4, delta[0] * 1e-4  # small enough for the epsilon to matter
            alpha, exact_x = self._normal(stack.dim), x.to(torch.float32, copy=True)
            wanted = PLAIN.add_norm(exact_x, delta.float(), alpha.float())
            yield self._verdict(f"width {stack.dim}", kernel(x, delta, alpha), wanted)
            yield self._verdict(f"the residual at width {stack.dim}", x, exact_x)

    def gate(self, kernel: Kernel) -> Iterator[Verdict]:
        for stack in (self._geometry.temporal, self._geometry.depth):
            x = 3 * self._normal(BATCH, 2 * stack.hidden)
            yield self._verdict(f"width {stack.hidden}", kernel(x), PLAIN.gate(x.float()))

    def embed_sum(self, kernel: Kernel) -> Iterator[Verdict]:
        card = 64  # the kernel is the same for any number of rows
        table = self._normal(STREAMS * card, self._geometry.temporal.dim)
        tokens, offsets = self._integers(-1, card, BATCH, STREAMS), self._tensor(range(0, len(table), card))
        tokens[0, 1] = -1
        yield self._verdict(
            "every stream", kernel(table, tokens, offsets), PLAIN.embed_sum(table.float(), tokens, offsets)
        )

    def depth_attention(self, kernel: Kernel) -> Iterator[Verdict]:
        stack = self._geometry.depth
        exact_cache = torch.full((3, 2, stack.heads, CODES, stack.head_dim), math.nan, device=self._device)
        cache = exact_cache.to(self._dtype, copy=True)
        for step in range(CODES):
            qkv = self._normal(len(cache), 3, stack.heads, stack.head_dim)
            wanted = PLAIN.depth_attention(qkv.float(), exact_cache, step)
            yield self._verdict(f"step {step}", kernel(qkv, cache, step), wanted)

    def sample(self, kernel: Kernel) -> Iterator[Verdict]:
        for card in (self._geometry.text_card, CARD):
            temperature = self._tensor([0, 0.7, 0.8, 2] * (DRAWS // 4))
            top_k = self._tensor([2, 25, 250, card, 2, 3, 1, 2]).repeat_interleave(DRAWS // 8)
            uniform = torch.rand(DRAWS, generator=self._generator, device=self._device)
            arguments = self._normal(DRAWS, card), temperature, top_k, uniform
            wrong = (kernel(*arguments) != PLAIN.sample(*arguments)).float().mean()
            # Sums round differently, so a draw that falls on the edge between two tokens may go either way.
            yield Verdict(f"{card} tokens", float(wrong), 1 / DRAWS)

    def int8_linear(self, kernel: Kernel) -> Iterator[Verdict]:
        return self._products(kernel, PLAIN.int8_linear, 8)

    def int4_linear(self, kernel: Kernel) -> Iterator[Verdict]:
        return self._products(kernel, PLAIN.int4_linear, 4)

    def _products(self, kernel: Kernel, twin: Kernel, bits: int) -> Iterator[Verdict]:
        temporal, depth = self._geometry.temporal, self._geometry.depth
        heads = [(self._geometry.text_card, temporal.dim), (CODES * depth.dim, temporal.dim), (CARD, depth.dim)]
        shapes = [shape for shape in _layer_shapes(temporal) if matrix_bits(shape[1], self._weight_bits) == bits]
        for outputs, inputs in shapes + (_layer_shapes(depth) + heads if bits == 8 else []):
            # A few rows, drawn again and again: the whole matrix in float32 might not fit beside the model.
            few = quantize(self._normal(61, inputs) * self._normal(inputs).exp() / 64, bits)
            rows = self._integers(0, len(few.codes), outputs)
            matrix = few.codes[rows], few.scales[rows], *few[2:]
            for tokens in (1, BATCH, 4 * BATCH):
                x = self._normal(tokens, inputs)
                wanted = twin(x.float(), *few)[:, rows]
                yield self._verdict(f"{tokens} tokens by [{outputs}, {inputs}]", kernel(x, *matrix), wanted)

    def add_lora(self, kernel: Kernel) -> Iterator[Verdict]:
        temporal, depth = self._geometry.temporal, self._geometry.depth
        owners = self._tensor([number for number, rank in enumerate(self._ranks, 1) for _ in range(rank)])
        mixed = self._tensor(range(max(BATCH, 1 + len(self._ranks)))) % (1 + len(self._ranks))
        # In a prefill, whole tiles of tokens have one adapter, or none.
        batches = {"one call": owners[-1:], "a mixed batch": mixed, "a prefill": mixed[:3].repeat_interleave(BATCH)}
        heads = [(self._geometry.text_card, temporal.dim), (depth.dim, temporal.dim), (CARD, depth.dim)]
        for outputs, inputs in _layer_shapes(temporal) + _layer_shapes(depth) + heads:
            down, up = self._normal(len(owners), inputs) / inputs**0.5, self._normal(len(owners), outputs)
            for case, adapters in batches.items():
                x, y = self._normal(len(adapters), inputs), self._normal(len(adapters), outputs)
                owned = adapters[:, None] == owners
                wanted = PLAIN.add_lora(y.to(torch.float32, copy=True), x.float(), down.float(), up.float(), owned)
                kernel(y, x, down, up, owned)
                yield self._verdict(f"{case} by [{outputs}, {inputs}]", y, wanted)

    def copy_rows(self, kernel: Kernel) -> Iterator[Verdict]:
        for paged in self._store.paged:
            below, highest = paged[:, -2].fill_(1), paged[:, -1].fill_(0)
            data = self._integers(2, 128, *highest.shape).to(paged.dtype)
            kernel(highest, data)
            copied = kernel(torch.zeros_like(data), highest)
            wrong = (highest != data) | (copied != data) | (below != 1)
            yield Verdict(f"the highest page, in {paged.dtype}", float(wrong.float().mean()), 0)

    def rope_write(self, kernel: Kernel) -> Iterator[Verdict]:
        for name, (stack, store, dtype) in self._attentions.items():
            cache, cache_format = store.layers[-1], store.format
            qkv = self._normal(BATCH, 3, stack.heads, stack.head_dim, dtype=dtype)
            turns = RotaryAttention(stack, self._device).turns(self._integers(0, 3 * stack.context, BATCH))
            keys, values = torch.empty(2, stack.heads, BATCH, stack.head_dim, device=self._device)
            queries = PLAIN.rope_write(qkv.float(), turns, self._tensor(range(BATCH)), keys, values, None, None)

            _poison(cache, pages=2)
            slots = cache.keys.shape[1] - 1 - self._shuffled(2 * PAGE)[:BATCH]
            yield self._verdict(
                f"the {name}'s queries", kernel(qkv, turns, slots, *cache), cache_format.rotate(queries)
            )
            for exact, stored, scales in zip((keys, values), cache[:2], cache[2:], strict=True):
                assert stored is not None
                # A value on the edge between two levels may round either way, so the levels cannot be compared.
                # The kernel must instead lose no more of each row than the format itself does.
                wanted = cache_format.rotate(exact)
                best = row_error(cache_format.read(*cache_format.encode(exact), slice(None), torch.float32), wanted)
                error = row_error(cache_format.read(stored, scales, slots, torch.float32), wanted)
                yield Verdict(f"the {name}'s cache", error, max(1.2 * best, TOLERANCE[dtype]))

    def paged_attention(self, kernel: Kernel) -> Iterator[Verdict]:
        for name, (stack, store, dtype) in self._attentions.items():
            context, count = stack.context, STEPS if name == "codec" else 1
            old, span = 2 * context + 5, min(4 * BATCH, context)
            cases = {  # each sequence's first position, and its number of tokens
                "a large batch": [(3 * i % context, count) for i in range(BATCH - 1)] + [(context - count, count)],
                "steps past the window": [(old, count), (old + 11, count)],
                "a first prefill": [(0, span), (span // 2, span // 3)],
                "a prefill past the window": [(old, BATCH)],
            }
            for case, sequences in cases.items():
                longest = max(tokens for _, tokens in sequences)
                rest = *store.layers[-1], *self._fill_window(stack, store, sequences), context, longest
                positions = self._tensor([first + i for first, tokens in sequences for i in range(tokens)])
                queries, pinned = 2 * self._normal(2, len(positions), stack.heads, stack.head_dim, dtype=dtype)
                if positions.max() < context:  # the two queries are the same until the window is full
                    pinned = queries
                wanted = PLAIN.paged_attention(queries.float(), pinned.float(), *rest)
                yield self._verdict(f"{case} of the {name}", kernel(queries, pinned, *rest), wanted)

    def _fill_window(self, stack: Stack, store: PageStore, sequences: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        """Write one call's keys and values to the highest pages, shuffled, with NaN in the slots that it cannot see.

        Returns the tables and the spans of `sequences`, which all read that call.
        """
        width, pinned = window_pages(stack.context), min(100, stack.context // 4)
        oldest = max(pinned, min(first for first, _ in sequences) - (stack.context - pinned) + 1)
        skipped = max(0, oldest // PAGE - pages_for(pinned))
        positions = self._tensor([*range(pinned), *range(oldest, max(first + count for first, count in sequences))])
        table = store.pages - self._shuffled(width)
        entries = torch.where(positions < pinned, positions // PAGE, positions // PAGE - skipped)

        cache = store.layers[-1]
        _poison(cache, width)
        for slots in (table[entries] * PAGE + positions % PAGE).split(512):  # a few at a time, to need little memory
            keys, values = self._normal(2, stack.heads, len(slots), stack.head_dim, dtype=torch.float32)
            store.format.write(cache.keys, cache.key_scales, slots, keys)
            store.format.write(cache.values, cache.value_scales, slots, values)
        spans, start = [], 0
        for first, count in sequences:
            spans.append([start, count, first, pinned, skipped, stack.context])
            start += count
        return table.repeat(len(spans), 1), self._tensor(spans)

    def _verdict(self, case: str, got: Tensor, wanted: Tensor) -> Verdict:
        return Verdict(case, row_error(got, wanted), TOLERANCE.get(got.dtype, 0))

    def _normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device).to(dtype or self._dtype)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self._device)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self._device)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._device)


def _layer_shapes(stack: Stack) -> list[tuple[int, int]]:
    """The outputs and inputs of a layer's four matrices."""
    return [
        (3 * stack.dim, stack.dim),
        (stack.dim, stack.dim),
        (2 * stack.hidden, stack.dim),
        (stack.dim, stack.hidden),
    ]


def _poison(cache: LayerCache, pages: int) -> None:
    """Fill the highest pages with NaN, so that reading a slot that was not written shows in the result."""
    for tensor in cache:
        if tensor is not None and tensor.is_floating_point():
            tensor[:, -pages * PAGE :] = math.nan
