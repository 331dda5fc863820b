"""A weight matrix, held in the form that its device multiplies fastest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.kernels.ops import Kernels

Linear = Callable[[Kernels, Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]


def dense(weight: Tensor) -> Linear:
    return lambda ops, x: F.linear(x, weight)


def int8(weight: Tensor) -> Linear:
    """One scale for each output. Activations keep their precision."""
    scales = weight.abs().amax(1).float().clamp(min=1e-12) / 127
    rounded = (weight / scales[:, None]).round_().to(torch.int8)
    return lambda ops, x: ops.int8_linear(x, rounded, scales)
