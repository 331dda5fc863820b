"""A matrix product with 8-bit weights. They are widened in registers, so a step reads half the bytes."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_N, BLOCK_K = 32, 128  # narrow tiles, so that one token still occupies every multiprocessor


@triton.jit(do_not_specialize=["tokens"])
def int8_linear_kernel(
    x, weight, scales, output, tokens,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    live_rows, live_columns = (rows < tokens)[:, None], (columns < N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + rows[:, None] * K + inner[None, :], mask=live_rows & (inner < K)[None, :], other=0)
        b = tl.load(weight + columns[None, :] * K + inner[:, None], mask=live_columns & (inner < K)[:, None], other=0)
        total += tl.dot(a, b.to(a.dtype), input_precision="ieee")
    total *= tl.load(scales + columns[None, :], mask=live_columns, other=0).to(tl.float32)
    tl.store(output + rows[:, None] * N + columns[None, :], total, mask=live_rows & live_columns)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    tokens, (n, k) = len(x), weight.shape
    output = x.new_empty(tokens, n)
    block_m = 16 if tokens <= 16 else 64
    grid = (triton.cdiv(tokens, block_m), triton.cdiv(n, BLOCK_N))
    int8_linear_kernel[grid](x.contiguous(), weight, scales, output, tokens, n, k, block_m, BLOCK_N, BLOCK_K)
    return output
