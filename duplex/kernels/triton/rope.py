"""Rotary positions and the cache write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

HEADS_PER_PROGRAM = 4


@triton.jit
def _turn(rows, turn, pairs, HEAD_DIM: tl.constexpr):
    """Rotate each pair of neighbours in `rows`, [heads, dims], by the cosines and sines at `turn`."""
    live = pairs < HEAD_DIM // 2
    cos = tl.load(turn + 2 * pairs, mask=live, other=0)[None, :]
    sin = tl.load(turn + 2 * pairs + 1, mask=live, other=0)[None, :]
    real, imaginary = tl.split(tl.reshape(rows, [rows.shape[0], rows.shape[1] // 2, 2]))
    return tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), rows.shape)


@triton.jit
def _write(cache, scales, slots, rows, dims, live_heads, HEAD_DIM: tl.constexpr, SCALED: tl.constexpr):
    if SCALED:
        scale = tl.maximum(tl.max(tl.abs(rows), 1), 1e-12) / 127
        tl.store(scales + slots, scale, mask=live_heads)
        rows = tl.floor(rows / scale[:, None] + 0.5)
    live = live_heads[:, None] & (dims < HEAD_DIM)[None, :]
    tl.store(cache + slots[:, None] * HEAD_DIM + dims[None, :], rows.to(cache.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["tokens", "slot_count"])
def rope_write_kernel(
    qkv, turns, slots, keys, values, key_scales, value_scales, queries, tokens, slot_count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, SCALED: tl.constexpr,
):  # fmt: skip
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    dims, pairs = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_D // 2)
    width: tl.constexpr = HEADS * HEAD_DIM
    offsets = heads[:, None] * HEAD_DIM + dims[None, :]
    live = (heads < HEADS)[:, None] & (dims < HEAD_DIM)[None, :]
    query = tl.load(qkv + token * 3 * width + offsets, mask=live, other=0).to(tl.float32)
    key = tl.load(qkv + (token * 3 + 1) * width + offsets, mask=live, other=0).to(tl.float32)
    value = tl.load(qkv + (token * 3 + 2) * width + offsets, mask=live, other=0).to(tl.float32)

    true_turn = turns + token * 2 * HEAD_DIM
    pinned_turn = true_turn + HEAD_DIM
    tl.store(queries + token * width + offsets, _turn(query, true_turn, pairs, HEAD_DIM), mask=live)
    tl.store(queries + (tokens + token) * width + offsets, _turn(query, pinned_turn, pairs, HEAD_DIM), mask=live)
    head_slots = heads.to(tl.int64) * slot_count + tl.load(slots + token)
    _write(keys, key_scales, head_slots, _turn(key, true_turn, pairs, HEAD_DIM), dims, heads < HEADS, HEAD_DIM, SCALED)
    _write(values, value_scales, head_slots, value, dims, heads < HEADS, HEAD_DIM, SCALED)


def rope_write(
    qkv: Tensor,
    turns: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
) -> Tensor:
    tokens, _, heads, head_dim = qkv.shape
    queries = qkv.new_empty(2, tokens, heads, head_dim)
    rope_write_kernel[(tokens, triton.cdiv(heads, HEADS_PER_PROGRAM))](
        qkv.contiguous(), turns.contiguous(), slots.contiguous(), keys, values, key_scales, value_scales, queries,
        tokens, keys.shape[1], heads, head_dim, HEADS_PER_PROGRAM, triton.next_power_of_2(head_dim),
        SCALED=key_scales is not None,
    )  # fmt: skip
    return queries
