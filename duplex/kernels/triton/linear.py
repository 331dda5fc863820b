"""Matrix products with 8-bit and 4-bit weights, which are widened in registers so that a step reads fewer bytes.

With few tokens, a matrix has too few tiles of outputs to occupy a card. Its inputs are then divided between programs
too (split-K), and a second launch adds their sums, in a fixed order so that results repeat exactly.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplex.kernels.triton.formats import hadamard, nibble_order, widen_nibbles

MAX_SPLITS = 8
SUM_BLOCK = 512
GROUPS_PER_PROGRAM = 8
FLOAT16_MAX = tl.constexpr(65504.0)


class Tiling(NamedTuple):
    outputs: int  # for one program
    inputs: int  # for one turn of its loop
    warps: int
    programs: int  # the inputs are split until a launch has this many


# Start-up times these on the card. The first compiles to the fewest instructions, and the last never splits.
TILINGS = (Tiling(32, 128, 2, 512), Tiling(64, 128, 4, 256), Tiling(64, 256, 4, 512), Tiling(32, 128, 2, 1))


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    x, codes, scales, sums, tokens, outputs, inputs, inputs_per_split,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One split's share of `weight @ x.T`. GROUP is 0 for 8-bit codes, which have one scale for each output.

    The weights are the left operand, which tensor cores take from registers, and which is wide where `x` is narrow.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    live_rows, live_columns = (rows < tokens)[None, :], (columns < outputs)[:, None]
    rows, columns = rows.to(tl.int64)[None, :], columns.to(tl.int64)[:, None]
    first = split * inputs_per_split

    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for block in range(first // BLOCK_K, tl.cdiv(tl.minimum(first + inputs_per_split, inputs), BLOCK_K)):
        inner = block * BLOCK_K + tl.arange(0, BLOCK_K)
        right = tl.load(x + rows * inputs + inner[:, None], mask=live_rows & (inner < inputs)[:, None], other=0)
        if GROUP:
            words = _load_block(codes, columns, live_columns, block, tl.multiple_of(inputs // 8, 4), BLOCK_K // 8)
            scale = _load_block(scales, columns, live_columns, block, inputs // GROUP, BLOCK_K // GROUP)
            levels = tl.reshape(widen_nibbles(words).to(right.dtype), [BLOCK_N, BLOCK_K // GROUP, GROUP])
            left = tl.reshape(levels * scale.to(right.dtype)[:, :, None], [BLOCK_N, BLOCK_K])
        else:
            left = _load_block(codes, columns, live_columns, block, inputs, BLOCK_K).to(right.dtype)
        total = tl.dot(left, right, total, input_precision="ieee")
    if not GROUP:
        total *= tl.load(scales + columns, mask=live_columns, other=0).to(tl.float32)
    tl.store(sums + (split * tokens + rows) * outputs + columns, total, mask=live_rows & live_columns)


@triton.jit
def _load_block(matrix, rows, live_rows, block, width, BLOCK: tl.constexpr):
    """The `block`th run of BLOCK items in each of `rows`, with zeros past the matrix's `width`."""
    items = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.load(matrix + rows * width + items, mask=live_rows & (items < width), other=0)


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(sums, output, size, splits, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    items, parts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, MAX_SPLITS)[:, None]
    shares = tl.load(sums + parts * size + items[None, :], mask=(parts < splits) & (items < size)[None, :], other=0)
    tl.store(output + items, tl.sum(shares, 0), mask=items < size)


@triton.jit
def rotate_inputs_kernel(x, input_scales, output, inputs, GROUP: tl.constexpr, GROUPS: tl.constexpr):
    """Scale and rotate a token's inputs as an `Int4Matrix` needs, and put them in the order that its codes widen in."""
    row = tl.program_id(0).to(tl.int64) * inputs
    groups = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * GROUP
    columns, live = groups + tl.arange(0, GROUP)[None, :], groups < inputs
    # Reordering permutes the bits of a column's number. A Hadamard matrix gives the same result before or after that.
    sources = nibble_order(columns)
    scaled = tl.load(x + row + sources, mask=live, other=0).to(tl.float32)
    rotated = hadamard(scaled * tl.load(input_scales + sources, mask=live, other=0).to(tl.float32))
    if output.dtype.element_ty == tl.float16:
        rotated = tl.clamp(rotated, -FLOAT16_MAX, FLOAT16_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(output + row + columns, rotated, mask=live)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, tiling: Tiling = TILINGS[0]) -> Tensor:
    return _product(x.contiguous(), weight, scales, 0, x.dtype, tiling)


def int4_linear(x: Tensor, codes: Tensor, scales: Tensor, input_scales: Tensor, tiling: Tiling = TILINGS[0]) -> Tensor:
    (tokens, inputs), groups = x.shape, scales.shape[1]
    # The codes widen to float16, so 16-bit inputs follow them there.
    rotated = x.new_empty(tokens, inputs, dtype=torch.float32 if x.dtype == torch.float32 else torch.float16)
    rotate_inputs_kernel[(tokens, triton.cdiv(groups, GROUPS_PER_PROGRAM))](
        x.contiguous(), input_scales, rotated, inputs, inputs // groups, GROUPS_PER_PROGRAM, num_warps=2
    )
    return _product(rotated, codes.view(torch.int32), scales, inputs // groups, x.dtype, tiling)


def _product(x: Tensor, codes: Tensor, scales: Tensor, group: int, dtype: torch.dtype, tiling: Tiling) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(codes)
    if x.dtype == torch.float32:  # larger blocks of inputs than these would not fit an sm_89's shared memory
        block_m, block_k = 16, 64
    else:
        block_m, block_k = (16, tiling.inputs) if tokens <= 16 else (64, 128)
    tiles = (triton.cdiv(tokens, block_m), triton.cdiv(outputs, tiling.outputs))
    wanted_splits = min(triton.cdiv(tiling.programs, tiles[0] * tiles[1]), MAX_SPLITS)
    inputs_per_split = triton.cdiv(inputs, wanted_splits * block_k) * block_k
    splits = triton.cdiv(inputs, inputs_per_split)

    output = x.new_empty(tokens, outputs, dtype=dtype)
    sums = x.new_empty(splits, tokens, outputs, dtype=torch.float32) if splits > 1 else output
    product_kernel[(*tiles, splits)](
        x, codes, scales, sums, tokens, outputs, inputs, inputs_per_split, group, block_m, tiling.outputs, block_k,
        num_warps=tiling.warps,
    )  # fmt: skip
    if splits > 1:
        size = output.numel()
        sum_splits_kernel[(triton.cdiv(size, SUM_BLOCK),)](sums, output, size, splits, MAX_SPLITS, SUM_BLOCK)
    return output
