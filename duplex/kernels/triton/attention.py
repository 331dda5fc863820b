"""Paged attention: a decode kernel for one query at a time, and a prefill kernel for spans.

Both keep keys on the left of each product, so that scores are [keys, queries] and results [head_dim, queries]. A
quantised cache is then widened in registers, straight into the tensor cores' wide operand, and its scales multiply one
score or one weight instead of every element. Scores are in base 2, which is what a GPU's exponential takes.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplex.cache.pages import PAGE
from duplex.kernels.triton.formats import as_words, change_basis, load_levels, stored_bits

DECODE_TOKENS = 2  # spans this short go through the decode kernel: a step has 1, and 2 in the codec


class Tiling(NamedTuple):
    """How the decode kernel divides its work. None of it depends on the batch, so neither does a call's result."""

    chunk: int  # keys for one program. A long call is spread over many programs, which `merge_kernel` joins
    block: int  # keys for one turn of its loop
    warps: int
    stages: int  # turns whose loads are in flight at once


# Start-up times these on the card. With one warp, no barrier has anything to wait for.
TILINGS = (Tiling(256, 32, 1, 3), Tiling(512, 64, 2, 3), Tiling(256, 64, 4, 3))
FLOAT32_TILING = Tiling(256, 64, 4, 2)  # for the codec, whose products cannot use tensor cores


@triton.jit
def _load_span(spans, sequence):
    span = spans + sequence * 6
    start, count, position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    pinned, skipped, context = tl.load(span + 3).to(tl.int32), tl.load(span + 4), tl.load(span + 5)
    return start, count.to(tl.int32), position.to(tl.int32), pinned, skipped.to(tl.int32), context.to(tl.int32)


@triton.jit
def _find_slots(table, positions, live, pinned, skipped, PAGE: tl.constexpr):
    """Where in the cache `positions` are. The table lacks the `skipped` pages that followed the pinned ones."""
    pages = positions // PAGE
    entries = tl.where(pages * PAGE < pinned, pages, pages - skipped)
    return tl.load(table + entries, mask=live, other=0).to(tl.int32) * PAGE + positions % PAGE


@triton.jit
def _for_products(queries, BITS: tl.constexpr):
    """Levels are widened to float16, so 16-bit queries follow them there."""
    if BITS < 16 and queries.dtype != tl.float32:
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def _attend(
    queries, peak, total, mixed, keys, values, key_scales, value_scales, first_slot, slots, live, seen, scale,
    HEAD_DIM: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    """Add a block of keys to each query's running softmax. `queries` is [BLOCK_D, queries], `seen` [keys, queries]."""
    k = load_levels(keys, first_slot, slots, live, HEAD_DIM, queries.shape[0], BITS).to(queries.dtype)
    v = load_levels(values, first_slot, slots, live, HEAD_DIM, queries.shape[0], BITS).to(queries.dtype)
    # "ieee" keeps the codec's float32 out of TF32. It changes nothing for 16-bit inputs.
    scores = tl.dot(k, queries, input_precision="ieee")
    if BITS < 16:
        scores *= tl.load(key_scales + first_slot + slots, mask=live, other=0)[:, None] * scale
        scores = tl.where(seen, scores, float("-inf"))
        value_scale = tl.load(value_scales + first_slot + slots, mask=live, other=1)[:, None]
        # Any peak gives the same softmax. This one keeps the scaled weights near 1, inside float16's range.
        new_peak = tl.maximum(peak, tl.max(scores + tl.log2(tl.abs(value_scale)), 0))
    else:
        scores = tl.where(seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
    weights, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 0)
    if BITS < 16:
        weights *= value_scale
    mixed = tl.dot(tl.trans(v), weights.to(v.dtype), mixed * decay[None, :], input_precision="ieee")
    return new_peak, total, mixed


@triton.jit(do_not_specialize=["table_width", "slot_count"])
def decode_kernel(
    queries, pinned_queries, keys, values, key_scales, value_scales, tables, spans, parts, log_sums,
    slot_count, table_width, scale,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr,
    BITS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """One query of one head, over one chunk of its keys."""
    sequence, within = tl.program_id(0) // LONGEST, tl.program_id(0) % LONGEST
    head, chunk = tl.program_id(1), tl.program_id(2)
    start, count, position, pinned, skipped, context = _load_span(spans, sequence)
    position += within
    # Number the visible keys from 0, pinned ones first. Those after them are `gap` positions further on.
    visible = tl.minimum(position + 1, context)
    gap = position + 1 - visible
    if within >= count or chunk * CHUNK >= visible:
        return
    last = tl.minimum((chunk + 1) * CHUNK, visible)

    # Column 0 is the query for the window, column 1 the one for pinned keys, and the rest pad to a tensor core's width.
    row, dims, columns = (start + within) * HEADS + head, tl.arange(0, BLOCK_D), tl.arange(0, COLUMNS)
    query = tl.load(queries + row * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0)
    pinned_query = tl.load(pinned_queries + row * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0)
    both = _for_products(tl.where(columns[None, :] == 0, query[:, None], pinned_query[:, None]), BITS)

    peak = tl.full([COLUMNS], -1e30, tl.float32)
    total = tl.zeros([COLUMNS], tl.float32)
    mixed = tl.zeros([BLOCK_D, COLUMNS], tl.float32)
    for block in range(chunk * CHUNK, last, BLOCK_K):
        numbers = block + tl.arange(0, BLOCK_K)
        live, is_pinned = numbers < last, numbers < pinned
        positions = tl.where(is_pinned, numbers, numbers + gap)
        slots = _find_slots(tables + sequence * table_width, positions, live, pinned, skipped, PAGE)
        seen = live[:, None] & (columns[None, :] == is_pinned.to(tl.int32)[:, None])
        peak, total, mixed = _attend(
            both, peak, total, mixed, keys, values, key_scales, value_scales, head.to(tl.int64) * slot_count, slots,
            live, seen, scale, HEAD_DIM, BITS,
        )  # fmt: skip

    shares = tl.exp2(peak - tl.max(peak, 0))  # joins the columns' softmaxes; one that saw no key gets 0
    joint_total = tl.sum(total * shares, 0)
    part = row * CHUNKS + chunk
    tl.store(parts + part * HEAD_DIM + dims, tl.sum(mixed * shares[None, :], 1) / joint_total, mask=dims < HEAD_DIM)
    tl.store(log_sums + part, tl.max(peak, 0) + tl.log2(joint_total))


@triton.jit
def merge_kernel(
    parts, log_sums, spans, output,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BITS: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Join the chunks of one query and head. Chunks past the call's length were never written."""
    sequence, within = tl.program_id(0) // LONGEST, tl.program_id(0) % LONGEST
    start, count, position, _, _, context = _load_span(spans, sequence)
    if within >= count:
        return
    row, chunks, dims = (start + within) * HEADS + tl.program_id(1), tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_D)
    written, live = chunks * CHUNK < tl.minimum(position + within + 1, context), (dims < HEAD_DIM)[None, :]
    log_sum = tl.load(log_sums + row * CHUNKS + chunks, mask=written, other=float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    offsets = (row * CHUNKS + chunks)[:, None] * HEAD_DIM + dims[None, :]
    part = tl.load(parts + offsets, mask=written[:, None] & live, other=0)
    mixed = tl.sum(part * weights[:, None], 0, keep_dims=True) / tl.sum(weights, 0)
    tl.store(output + row * HEAD_DIM + dims[None, :], change_basis(mixed, BITS), mask=live)


@triton.jit(do_not_specialize=["table_width", "slot_count"])
def prefill_kernel(
    queries, pinned_queries, keys, values, key_scales, value_scales, tables, spans, output,
    slot_count, table_width, scale,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr, BITS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A block of one span's queries, for one head: first over the pinned keys, then over the window."""
    first_token, sequence, head = tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.program_id(2)
    start, count, position, pinned, skipped, context = _load_span(spans, sequence)
    if first_token >= count:
        return
    within, dims = first_token + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
    offsets = ((start + within) * HEADS + head)[:, None] * HEAD_DIM + dims[None, :]
    mask = (within < count)[:, None] & (dims < HEAD_DIM)[None, :]
    end = position + tl.minimum(first_token + BLOCK_Q, count)

    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    mixed = tl.zeros([BLOCK_D, BLOCK_Q], tl.float32)
    for in_window in tl.static_range(2):
        if in_window:
            query = tl.load(queries + offsets, mask=mask, other=0)
            low, high = tl.maximum(pinned, position + first_token - (context - pinned) + 1), end
        else:
            query = tl.load(pinned_queries + offsets, mask=mask, other=0)
            low, high = tl.zeros([], tl.int32), tl.minimum(pinned, end)
        columns = tl.trans(_for_products(query, BITS))
        for block in range(low, high, BLOCK_K):
            positions = block + tl.arange(0, BLOCK_K)
            live = positions < high
            slots = _find_slots(tables + sequence * table_width, positions, live, pinned, skipped, PAGE)
            distance = (position + within)[None, :] - positions[:, None]
            seen = live[:, None] & (distance >= 0)
            if in_window:
                seen &= distance < context - pinned
            peak, total, mixed = _attend(
                columns, peak, total, mixed, keys, values, key_scales, value_scales, head.to(tl.int64) * slot_count,
                slots, live, seen, scale, HEAD_DIM, BITS,
            )  # fmt: skip
    mixed /= tl.where(total > 0, total, 1)[None, :]  # a padding query may have seen no key
    tl.store(output + offsets, change_basis(tl.trans(mixed), BITS), mask=mask)


def paged_attention(
    queries: Tensor,
    pinned_queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    tables: Tensor,
    spans: Tensor,
    most_context: int,
    longest: int,
    tiling: Tiling = TILINGS[0],
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    (sequences, width), spans, in_float32 = tables.shape, spans.contiguous(), queries.dtype == torch.float32
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    cache = (as_words(keys), as_words(values), key_scales, value_scales)
    inputs = (queries.contiguous(), pinned_queries.contiguous(), *cache, tables.contiguous(), spans)
    sizes = (keys.shape[1], width, head_dim**-0.5 * math.log2(math.e))
    block_d = max(16, triton.next_power_of_2(head_dim))
    layout = {"HEADS": heads, "HEAD_DIM": head_dim, "BLOCK_D": block_d, "BITS": stored_bits(keys)}

    if longest > DECODE_TOKENS:
        block = 32 if in_float32 else 64  # what fits an sm_89's shared memory
        grid = (triton.cdiv(longest, block), sequences, heads)
        prefill_kernel[grid](*inputs, output, *sizes, PAGE=PAGE, BLOCK_Q=block, BLOCK_K=block, **layout, num_stages=2)
        return output

    tiling = FLOAT32_TILING if in_float32 else tiling
    chunks = triton.cdiv(most_context, tiling.chunk)
    layout |= {"LONGEST": longest, "CHUNK": tiling.chunk, "CHUNKS": chunks}
    merged = chunks > 1 or layout["BITS"] == 4  # merging also rotates a 4-bit result back
    parts = queries.new_empty(tokens, heads, chunks, head_dim, dtype=torch.float32) if merged else output
    log_sums = queries.new_empty(tokens, heads, chunks, dtype=torch.float32)
    decode_kernel[(sequences * longest, heads, chunks)](
        *inputs, parts, log_sums, *sizes, PAGE=PAGE, COLUMNS=2 if in_float32 else 8, BLOCK_K=tiling.block, **layout,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if merged:
        merge_kernel[(sequences * longest, heads)](
            parts, log_sums, spans, output, BLOCK_C=triton.next_power_of_2(chunks), **layout, num_warps=1
        )
    return output
