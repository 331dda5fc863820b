"""The depth transformer's attention: at most eight keys, so the cache write and the softmax share a launch."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["step"])
def depth_attention_kernel(
    qkv, cache, output, step, scale,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    steps, dims = tl.arange(0, STEPS), tl.arange(0, BLOCK_D)
    live = dims < HEAD_DIM
    query = tl.load(qkv + (row * 3 * HEADS + head) * HEAD_DIM + dims, mask=live, other=0)
    key = tl.load(qkv + ((row * 3 + 1) * HEADS + head) * HEAD_DIM + dims, mask=live, other=0)
    value = tl.load(qkv + ((row * 3 + 2) * HEADS + head) * HEAD_DIM + dims, mask=live, other=0)
    keys = cache + (row * 2 * HEADS + head) * STEPS * HEAD_DIM
    values = keys + HEADS * STEPS * HEAD_DIM
    tl.store(keys + step * HEAD_DIM + dims, key, mask=live)
    tl.store(values + step * HEAD_DIM + dims, value, mask=live)

    # This step's key and value come from registers: other threads need not see the stores above yet.
    offsets, earlier = steps[:, None] * HEAD_DIM + dims[None, :], (steps < step)[:, None] & live[None, :]
    is_new = (steps == step)[:, None]
    k = tl.where(is_new, key[None, :], tl.load(keys + offsets, mask=earlier, other=0)).to(tl.float32)
    v = tl.where(is_new, value[None, :], tl.load(values + offsets, mask=earlier, other=0)).to(tl.float32)
    scores = tl.where(steps <= step, tl.sum(k * query.to(tl.float32)[None, :], 1) * scale, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    mixed = tl.sum(weights[:, None] * v, 0) / tl.sum(weights, 0)
    tl.store(output + (row * HEADS + head) * HEAD_DIM + dims, mixed, mask=live)


def depth_attention(qkv: Tensor, cache: Tensor, step: int) -> Tensor:
    assert cache.is_contiguous()
    batch, _, heads, steps, head_dim = cache.shape
    output = qkv.new_empty(batch, heads, head_dim)
    depth_attention_kernel[(batch, heads)](
        qkv.contiguous(), cache, output, step, head_dim**-0.5, heads, head_dim, triton.next_power_of_2(head_dim), steps,
        num_warps=1,
    )  # fmt: skip
    return output
