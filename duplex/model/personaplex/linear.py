"""A weight matrix, held in the form that its device multiplies fastest."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.kernels.ops import PLAIN, Kernels

Linear = Callable[[Kernels, Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]

WORTH_PACKING = 600_000  # weights


def dense(weight: Tensor) -> Linear:
    if not weight.is_cpu or weight.dtype != torch.float32:
        return lambda ops, x: F.linear(x, weight)
    if weight.numel() >= WORTH_PACKING and _mkl_packing_works():
        return _packed(weight)
    transposed = weight.T.contiguous()  # a CPU streams this layout faster for a few tokens
    return lambda ops, x: torch.mm(x, transposed)


def _packed(weight: Tensor) -> Linear:
    """MKL rearranges a matrix for every product, unless it is given one that it has rearranged before."""
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, 200)  # the number of tokens to tune for; any works
    shape_only = weight.new_empty(()).expand(weight.shape)
    product = torch.ops.mkl._mkl_linear.default
    return lambda ops, x: product(x, packed, shape_only, None, x.shape[0])


@functools.cache
def _mkl_packing_works() -> bool:
    """The operators are private to PyTorch, and exist only on x86."""
    weight, x = torch.arange(64.0 * 48).view(64, 48) % 7, torch.arange(3.0 * 48).view(3, 48) % 5
    try:
        return torch.equal(_packed(weight)(PLAIN, x), F.linear(x, weight))
    except (AttributeError, RuntimeError):
        return False


def int8(weight: Tensor) -> Linear:
    """One scale for each output. Activations keep their precision."""
    scales = weight.abs().amax(1).float().clamp(min=1e-12) / 127
    rounded = (weight / scales[:, None]).round_().to(torch.int8)
    return lambda ops, x: ops.int8_linear(x, rounded, scales)
