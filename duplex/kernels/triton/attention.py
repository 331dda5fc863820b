"""Paged attention: one kernel for a query at a time, split over its keys, and one for prefill spans."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplex.cache.pages import PAGE

PROGRAMS = 512  # enough to fill the largest card; smaller batches split their keys to get there
MAX_SPLITS = 16
DECODE_TOKENS = 2  # spans this short go through the decode kernel: a step has 1, and 2 in the codec


@triton.jit
def _load_keys(
    keys, values, key_scales, value_scales, table, positions, live, head_slots, pinned, skipped,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
):  # fmt: skip
    """Keys and values at `positions`, as [positions, BLOCK_D]. Slots that are not live are never read."""
    logical = positions // PAGE
    entries = tl.where(logical * PAGE < pinned, logical, logical - skipped)
    slots = head_slots + tl.load(table + entries, mask=live, other=0).to(tl.int64) * PAGE + positions % PAGE
    dims = tl.arange(0, BLOCK_D)
    offsets = slots[:, None] * HEAD_DIM + dims[None, :]
    mask = live[:, None] & (dims < HEAD_DIM)[None, :]
    k = tl.load(keys + offsets, mask=mask, other=0)
    v = tl.load(values + offsets, mask=mask, other=0)
    if SCALED:
        k = k.to(tl.float32) * tl.load(key_scales + slots, mask=live, other=0)[:, None]
        v = v.to(tl.float32) * tl.load(value_scales + slots, mask=live, other=0)[:, None]
    return k, v


@triton.jit
def _load_span(spans, sequence):
    span = spans + sequence * 5
    start, count, position = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    pinned, skipped = tl.load(span + 3), tl.load(span + 4)
    return start, count.to(tl.int32), position.to(tl.int32), pinned.to(tl.int32), skipped.to(tl.int32)


@triton.jit(do_not_specialize=["table_width"])
def decode_kernel(
    queries, pinned_queries, keys, values, key_scales, value_scales, tables, spans, output, log_sums,
    slot_count, table_width, context, scale,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
):  # fmt: skip
    sequence, within = tl.program_id(0) // LONGEST, tl.program_id(0) % LONGEST
    head, split = tl.program_id(1), tl.program_id(2)
    start, count, position, pinned, skipped = _load_span(spans, sequence)
    if within >= count:
        return
    position += within
    row = (start + within) * HEADS + head
    dims = tl.arange(0, BLOCK_D)
    query = tl.load(queries + row * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0).to(tl.float32) * scale
    pinned_query = tl.load(pinned_queries + row * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0).to(tl.float32) * scale

    # Number the visible keys from 0, pinned ones first. Those after them are `gap` positions further on.
    visible = tl.minimum(position + 1, context)
    gap = position + 1 - visible
    share = tl.cdiv(tl.cdiv(visible, SPLITS), BLOCK_K) * BLOCK_K
    first = split * share
    last = tl.minimum(first + share, visible)

    peak = tl.full([], -1e30, tl.float32)
    total = tl.zeros([], tl.float32)
    mixed = tl.zeros([BLOCK_D], tl.float32)
    for block in range(first, last, BLOCK_K):
        numbers = block + tl.arange(0, BLOCK_K)
        live, is_pinned = numbers < last, numbers < pinned
        k, v = _load_keys(
            keys, values, key_scales, value_scales, tables + sequence * table_width,
            tl.where(is_pinned, numbers, numbers + gap), live, head.to(tl.int64) * slot_count, pinned, skipped,
            HEAD_DIM, BLOCK_D, PAGE, SCALED,
        )  # fmt: skip
        scores = tl.sum(k.to(tl.float32) * tl.where(is_pinned[:, None], pinned_query[None, :], query[None, :]), 1)
        scores = tl.where(live, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        mixed = mixed * decay + tl.sum(weights[:, None] * v.to(tl.float32), 0)
        total = total * decay + tl.sum(weights, 0)
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    tl.store(output + (row * SPLITS + split) * HEAD_DIM + dims, mixed / total, mask=dims < HEAD_DIM)
    if SPLITS > 1:
        tl.store(log_sums + row * SPLITS + split, peak + tl.log(total))


@triton.jit
def merge_kernel(parts, log_sums, output, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, SPLITS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    splits, dims = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    log_sum = tl.load(log_sums + splits)
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    part = tl.load(parts + splits[:, None] * HEAD_DIM + dims[None, :], mask=(dims < HEAD_DIM)[None, :], other=0)
    mixed = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + row * HEAD_DIM + dims, mixed, mask=dims < HEAD_DIM)


@triton.jit(do_not_specialize=["table_width", "slot_count"])
def prefill_kernel(
    queries, pinned_queries, keys, values, key_scales, value_scales, tables, spans, output,
    slot_count, table_width, context, scale,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
):  # fmt: skip
    first_token, sequence, head = tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.program_id(2)
    start, count, position, pinned, skipped = _load_span(spans, sequence)
    if first_token >= count:
        return
    within, dims = first_token + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
    offsets = ((start + within) * HEADS + head)[:, None] * HEAD_DIM + dims[None, :]
    mask = (within < count)[:, None] & (dims < HEAD_DIM)[None, :]
    end = position + tl.minimum(first_token + BLOCK_Q, count)

    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for in_window in tl.static_range(2):
        if in_window:
            query = tl.load(queries + offsets, mask=mask, other=0)
            low, high = tl.maximum(pinned, position + first_token - (context - pinned) + 1), end
        else:
            query = tl.load(pinned_queries + offsets, mask=mask, other=0)
            low, high = tl.zeros([], tl.int32), tl.minimum(pinned, end)
        for block in range(low, high, BLOCK_K):
            positions = block + tl.arange(0, BLOCK_K)
            k, v = _load_keys(
                keys, values, key_scales, value_scales, tables + sequence * table_width, positions, positions < high,
                head.to(tl.int64) * slot_count, pinned, skipped, HEAD_DIM, BLOCK_D, PAGE, SCALED,
            )  # fmt: skip
            distance = (position + within)[:, None] - positions[None, :]
            seen = (positions < high)[None, :] & (distance >= 0)
            if in_window:
                seen &= distance < context - pinned
            # "ieee" keeps the codec's float32 out of TF32. It changes nothing for 16-bit inputs.
            scores = tl.dot(query, tl.trans(k.to(query.dtype)), input_precision="ieee") * scale
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            mixed = mixed * decay[:, None] + tl.dot(weights.to(query.dtype), v.to(query.dtype), input_precision="ieee")
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak
    tl.store(output + offsets, mixed / tl.maximum(total, 1e-30)[:, None], mask=mask)


def paged_attention(
    queries: Tensor,
    pinned_queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    tables: Tensor,
    spans: Tensor,
    context: int,
    longest: int,
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    sequences, width = tables.shape
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    inputs = (queries.contiguous(), pinned_queries.contiguous(), keys, values, key_scales, value_scales)
    inputs += (tables.contiguous(), spans.contiguous())  # type: ignore[assignment]
    sizes = (keys.shape[1], width, context, head_dim**-0.5)
    dims = {"HEAD_DIM": head_dim, "BLOCK_D": max(16, triton.next_power_of_2(head_dim))}
    layout = {"HEADS": heads, "PAGE": PAGE, "SCALED": key_scales is not None, **dims}

    if longest > DECODE_TOKENS:
        block = 32 if queries.dtype == torch.float32 else 64  # what fits an sm_89's shared memory
        grid = (triton.cdiv(longest, block), sequences, heads)
        prefill_kernel[grid](*inputs, output, *sizes, BLOCK_Q=block, BLOCK_K=block, **layout, num_stages=2)
        return output

    block = 64
    wanted = min(MAX_SPLITS, triton.cdiv(PROGRAMS, tokens * heads), triton.cdiv(context, 4 * block))
    splits = triton.next_power_of_2(wanted)
    parts = output if splits == 1 else queries.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
    log_sums = queries.new_empty(tokens, heads, splits, dtype=torch.float32)
    decode_kernel[(sequences * longest, heads, splits)](
        *inputs, parts, log_sums, *sizes, LONGEST=longest, BLOCK_K=block, SPLITS=splits, **layout
    )
    if splits > 1:
        merge_kernel[(tokens * heads,)](parts, log_sums, output, SPLITS=splits, **dims)
    return output
