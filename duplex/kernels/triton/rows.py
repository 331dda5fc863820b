"""Kernels that make one pass over each row: the norm, the gate, the embedding sum and a page's copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplex.kernels.twins import NORM_EPSILON

BLOCK = 1024


@triton.jit
def add_norm_kernel(x, delta, alpha, output, DIM: tl.constexpr, BLOCK: tl.constexpr, EPSILON: tl.constexpr):
    dims = tl.arange(0, BLOCK)
    offsets, live = tl.program_id(0).to(tl.int64) * DIM + dims, dims < DIM
    total = tl.load(x + offsets, mask=live, other=0).to(tl.float32)
    total += tl.load(delta + offsets, mask=live, other=0).to(tl.float32)
    rounded = total.to(x.dtype.element_ty)  # the norm sees what the residual stream keeps
    tl.store(x + offsets, rounded, mask=live)
    total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total, 0) / DIM + EPSILON)
    tl.store(output + offsets, normed * tl.load(alpha + dims, mask=live, other=0).to(tl.float32), mask=live)


def add_norm(x: Tensor, delta: Tensor, alpha: Tensor) -> Tensor:
    assert x.is_contiguous()
    tokens, dim = x.shape
    output, block = torch.empty_like(x), triton.next_power_of_2(dim)
    warps = 8 if block > BLOCK else 4
    add_norm_kernel[(tokens,)](x, delta.contiguous(), alpha, output, dim, block, NORM_EPSILON, num_warps=warps)
    return output


@triton.jit
def gate_kernel(x, output, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = dims < HIDDEN
    a = tl.load(x + token * 2 * HIDDEN + dims, mask=live, other=0).to(tl.float32)
    b = tl.load(x + (token * 2 + 1) * HIDDEN + dims, mask=live, other=0).to(tl.float32)
    tl.store(output + token * HIDDEN + dims, a * tl.sigmoid(a) * b, mask=live)


def gate(x: Tensor) -> Tensor:
    tokens, hidden = len(x), x.shape[1] // 2
    output = x.new_empty(tokens, hidden)
    gate_kernel[(tokens, triton.cdiv(hidden, BLOCK))](x.contiguous(), output, hidden, BLOCK)
    return output


@triton.jit
def embed_sum_kernel(table, tokens, offsets, output, STREAMS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        token = tl.load(tokens + row * STREAMS + stream)
        entry = table + (token + tl.load(offsets + stream)) * DIM
        total += tl.load(entry + dims, mask=dims < tl.where(token >= 0, DIM, 0), other=0).to(tl.float32)
    tl.store(output + row * DIM + dims, total, mask=dims < DIM)


def embed_sum(table: Tensor, tokens: Tensor, offsets: Tensor) -> Tensor:
    (rows, streams), dim = tokens.shape, table.shape[1]
    output = table.new_empty(rows, dim)
    embed_sum_kernel[(rows, triton.cdiv(dim, BLOCK))](table, tokens.contiguous(), offsets, output, streams, dim, BLOCK)
    return output


@triton.jit
def copy_rows_kernel(target, source, target_stride, source_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    data = tl.load(source + row * source_stride + dims, mask=dims < WIDTH)
    tl.store(target + row * target_stride + dims, data, mask=dims < WIDTH)


def copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """A page's rows span the whole cache. PyTorch would split that into a launch for every 2 GB."""
    rows, width = source.shape
    copy_rows_kernel[(rows,)](target, source, target.stride(0), source.stride(0), width, triton.next_power_of_2(width))
    return target
