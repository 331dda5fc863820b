"""The 8-bit and 4-bit formats of a weight matrix. Every matrix is [outputs, inputs], stored row by row.

The functions here round each weight by itself, as a matrix is loaded. That is enough for 8 bits. Trained weights get
their 4 bits from `calibrate.py`.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 64  # consecutive inputs that are rotated together and, by default, share a 4-bit scale
ZERO_CODE = 8  # the 4-bit code that stands for 0


class Int8Matrix(NamedTuple):
    """`weight[o, i] = codes[o, i] * scales[o]`"""

    codes: Tensor  # [outputs, inputs] int8, from -127 to 127
    scales: Tensor  # [outputs] float32


class Int4Matrix(NamedTuple):
    """A matrix that multiplies rotated inputs: `x @ weight.T = int4_linear(rotate(x * input_scales), codes, scales)`.

    Sixteen levels are too few to spend on outliers. Dividing by `input_scales` gives every column the same size, and
    `rotate` spreads each remaining outlier over its group. What is stored is `rotate(weight / input_scales)`:

        stored[o, 2 * j]     = ((codes[o, j] & 15) - 8) * scales[o, 2 * j // GROUP]
        stored[o, 2 * j + 1] = ((codes[o, j] >> 4) - 8) * scales[o, 2 * j // GROUP]
    """

    codes: Tensor  # [outputs, inputs / 2] uint8
    scales: Tensor  # [outputs, inputs / GROUP] float16, of either sign
    input_scales: Tensor  # [inputs], in the wide weight's dtype


def matrix_bits(inputs: int, bits: int) -> int:
    """The width that a matrix gets when `bits` is asked for: 4 bits need a whole number of groups."""
    return 8 if bits == 4 and inputs % GROUP else bits


def matrix_bytes(outputs: int, inputs: int, bits: int, dtype: torch.dtype) -> int:
    """The memory that a `dtype` matrix takes at `bits`. 16 stands for not quantised, whatever the dtype."""
    return {
        16: outputs * inputs * dtype.itemsize,
        8: outputs * (inputs + 4),
        4: outputs * (inputs // 2 + inputs // GROUP * 2) + inputs * dtype.itemsize,
    }[matrix_bits(inputs, bits)]


def quantize(weight: Tensor, bits: int) -> Int8Matrix | Int4Matrix:
    """`bits` is 8 or 4. Beside the result, this holds only a few rows in float32."""
    return quantize_int4(weight) if matrix_bits(weight.shape[1], bits) == 4 else quantize_int8(weight)


def quantize_int8(weight: Tensor) -> Int8Matrix:
    codes = torch.empty_like(weight, dtype=torch.int8, memory_format=torch.contiguous_format)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    for rows, block in row_blocks(weight):
        scales[rows] = block.abs().amax(1).clamp_(min=1e-12) / 127
        codes[rows] = block.div_(scales[rows, None]).round_()
    return Int8Matrix(codes, scales)


def quantize_int4(weight: Tensor, group: int = GROUP) -> Int4Matrix:
    outputs, inputs = weight.shape
    codes = weight.new_empty(outputs, inputs // 2, dtype=torch.uint8)
    scales = weight.new_empty(outputs, inputs // group, dtype=torch.float16)
    input_scales = column_sizes(weight).to(weight.dtype)
    for rows, block in row_blocks(weight):
        groups = rotate(block.div_(input_scales)).unflatten(1, (-1, group))
        levels, scales[rows] = _round_groups(groups)
        codes[rows] = pack_int4(levels.flatten(1))
    return Int4Matrix(codes, scales, input_scales)


def pack_int4(levels: Tensor) -> Tensor:
    """[outputs, inputs], from -8 to 7 -> an `Int4Matrix`'s codes"""
    # Read as int16, two neighbouring bytes are one number: bring the second's code down beside the first's.
    pairs = (levels.to(torch.int8) + ZERO_CODE).contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def dequantize(matrix: Int4Matrix) -> Tensor:
    """The weights that it stands for, in float32."""
    return rotate(unpack_int4(matrix.codes, matrix.scales)).mul_(matrix.input_scales)


def rotate(x: Tensor) -> Tensor:
    """Multiply each group along the last dimension by a Hadamard matrix. Doing so twice gives `x` back."""
    return torch.mm(x.reshape(-1, GROUP), hadamard(x.dtype, x.device)).view(x.shape)


@functools.cache
def hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """[GROUP, GROUP], symmetric and orthonormal."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(GROUP)).to(device, dtype)


def unpack_int4(codes: Tensor, scales: Tensor) -> Tensor:
    """The stored matrix of an `Int4Matrix`, in float32: [outputs, inputs]."""
    levels = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, -1).float()  # [outputs, groups, group]
    return levels.sub_(ZERO_CODE).mul_(scales[..., None]).flatten(1)


def int4_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """The product in plain PyTorch. x: [tokens, inputs], already scaled and rotated."""
    rows = _block_rows(x.shape[1], x.device)  # a whole matrix in float32 would not fit beside the model on a small card
    blocks = zip(codes.split(rows), scales.split(rows), strict=True)
    return torch.cat([x @ unpack_int4(*block).to(x.dtype).T for block in blocks], 1)


def _round_groups(groups: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, groups, group] -> levels from -8 to 7 in that shape, and scales [rows, groups]. Overwrites it."""
    low, high = groups.amin(-1), groups.amax(-1)
    # The scale's sign puts each group's largest magnitude on level -8, so that all sixteen levels are used.
    step = torch.where(high > -low, high, low) / -8
    levels = (groups / step.masked_fill_(step == 0, 1)[..., None]).round_().clamp_max_(7)
    least_squares = groups.mul_(levels).sum(-1) / levels.norm(dim=-1).square_().clamp_(min=1)
    return levels, least_squares


def column_sizes(weight: Tensor) -> Tensor:
    """[inputs], around 1. Each row has an equal say, or a few large rows would set the sizes for all."""
    squares = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    for _, block in row_blocks(weight):
        squares += block.square_().sum(1).clamp_(min=1e-24).reciprocal_() @ block
    return (squares * (weight.shape[1] / len(weight))).sqrt_().clamp_(min=1e-2)


def row_blocks(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Float32 copies of a few rows at a time, which the caller may overwrite."""
    count = _block_rows(weight.shape[1], weight.device)
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        yield rows, weight[rows].to(torch.float32, copy=True)


def _block_rows(inputs: int, device: torch.device) -> int:
    """A CPU's block stays in its cache, and a GPU's takes 32 MB. On `meta` there is no memory to save."""
    weights = {"cpu": 2**19, "meta": 2**40}.get(device.type, 2**23)
    return max(1, weights // inputs)
