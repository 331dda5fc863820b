"""Rounds a transformer's matrices to 4 bits so that its outputs on some sample change least, a layer at a time.

The format is `Int4Matrix`, so no kernel knows of this. Two things make it closer than plain rounding: columns that meet
large inputs are stored more finely, as in AWQ, and each column's error is made up for in the columns that are still to
be rounded, as in GPTQ.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from duplex.kernels import twins
from duplex.kernels.quantize import Int4Matrix, column_sizes, dequantize, pack_int4, rotate

# Of a usual input's power, added to every input's. A small sample says less about a wide matrix, and gets more.
DAMPING, DAMPING_PER_INPUT = 0.01, 0.5
CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8)  # the shares of a group's largest weight that are tried for its last level

Function = Callable[[Tensor], Tensor]


class WideLayer(NamedTuple):
    norm1: Function
    qkv: Tensor
    attend: Function  # one sequence's queries, keys and values -> causal attention's output
    out: Tensor
    norm2: Function
    gate_up: Tensor
    down: Tensor  # its inputs have the largest outliers, so it keeps 8 bits


def calibrate_layer(layer: WideLayer, streams: Sequence[Tensor], group: int) -> list[Int4Matrix]:
    """Rounds `qkv`, `out` and `gate_up`, each for the inputs that the rounded ones before it give.

    `streams` are the sample's residual streams, [tokens, dim] in float32. They are moved past the layer in place. Each
    must begin at position 0, whose activations are huge: without it, perplexity rises several times over.
    """
    rounded: list[Int4Matrix] = []

    def fitted(weight: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        rounded.append(fit_int4(weight, inputs, group))
        return dequantize(rounded[-1]).T

    inputs = [layer.norm1(x) for x in streams]
    qkv = fitted(layer.qkv, inputs)
    inputs = [layer.attend(x @ qkv) for x in inputs]
    out = fitted(layer.out, inputs)
    inputs = [layer.norm2(x.addmm_(attended, out)) for x, attended in zip(streams, inputs, strict=True)]
    gate_up, down = fitted(layer.gate_up, inputs), layer.down.float().T
    for x, normed in zip(streams, inputs, strict=True):
        x.addmm_(twins.gate(normed @ gate_up), down)
    return rounded


def fit_int4(weight: Tensor, inputs: Sequence[Tensor], group: int) -> Int4Matrix:
    """`inputs` are some [tokens, inputs] in float32."""
    width, tokens = weight.shape[1], sum(map(len, inputs))
    power = weight.new_zeros(width, width, dtype=torch.float64)  # position 0 would swamp the rest in float32
    for x in inputs:
        power += x[1:].T @ x[1:]
        power.addr_(x[0].double(), x[0].double())
    loudness = power.diagonal()
    loudness += (DAMPING + DAMPING_PER_INPUT * width / tokens) * loudness.median() + 1e-12
    input_scales = (column_sizes(weight) / (loudness / loudness.median()).sqrt()).sqrt().to(weight.dtype)

    # From here on all is as it is stored, with the loudest groups first: the most columns then remain to absorb them.
    power = rotate(rotate(power.mul_(input_scales).mul_(input_scales[:, None])).T)
    groups = power.diagonal().view(-1, group).sum(1).argsort(descending=True)
    order = (groups[:, None] * group + torch.arange(group, device=groups.device)).flatten()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(power[order[:, None], order]))
    columns = rotate(weight.float() / input_scales).T[order].contiguous()
    levels, scales = _round_in_turn(columns, torch.linalg.cholesky(inverse, upper=True).float(), group)
    return Int4Matrix(pack_int4(levels[order.argsort()].T), scales[groups.argsort()].T.contiguous(), input_scales)


def _round_in_turn(columns: Tensor, spread: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """[inputs, outputs] -> levels in that shape, and scales [groups, outputs]. Both arguments are overwritten.

    `spread` is the upper Cholesky factor of the inverse of the inputs' power. Each of its rows says how later columns
    should move to make up for an error in that column.
    """
    spread /= spread.diagonal().clone()[:, None]
    levels, scales = torch.empty_like(columns, dtype=torch.int8), []
    for start in range(0, len(columns), group):
        end = start + group
        scales.append(_best_scale(columns[start:end]))
        step = scales[-1].float()
        inverse = step.reciprocal().nan_to_num_(0, 0, 0)
        for i in range(start, end):
            levels[i] = level = (columns[i] * inverse).round_().clamp_(-8, 7)
            error = columns[i].addcmul_(level, step, value=-1)
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], error, alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    return levels, torch.stack(scales)


def _best_scale(columns: Tensor) -> Tensor:
    """[group, outputs] -> [outputs] in float16. Its sign puts the largest weight on the side that has eight levels."""
    low, high = columns.amin(0), columns.amax(0)
    steps = (columns.new_tensor(CLIPS)[:, None] * torch.where(high > -low, high, low) / -8).half()
    wide = steps.float()[:, None]
    errors = ((columns / wide).nan_to_num_(0, 0, 0).round_().clamp_(-8, 7) * wide - columns).square_().sum(1)
    return steps.gather(0, errors.argmin(0, keepdim=True))[0]
