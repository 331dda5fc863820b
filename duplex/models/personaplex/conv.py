"""The codec's matrix products and streaming convolutions, on [batch, time, channels].

On a GPU every convolution is a product, because cuDNN's TF32 default would change the codes. A stream's whole state is
the last few inputs of each convolution.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.kernels import cpu_codec
from duplex.models.personaplex.weights import Weights

Product = Callable[[Tensor], Tensor]  # [rows, inputs] -> [rows, outputs]

LONG = 64  # output steps from which copying the input's overlapping windows is too costly
WORTH_PACKING = 200_000  # weights
WORTH_A_CPU_CONVOLUTION = 4096  # weights; a smaller layer takes less time than oneDNN needs to start
WORTH_A_SPLIT_ELU = 16_384  # values in a row


def product(weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Product:
    """`F.linear`, then GELU if asked for, with the matrix in the form that its device multiplies fastest."""
    if weight.is_cpu and weight.numel() >= WORTH_PACKING and cpu_codec.can_pack():
        return cpu_codec.packed_product(weight, bias, gelu)
    matrix = weight.T.contiguous() if weight.is_cpu else weight.T  # a CPU streams this layout faster for a few rows

    def multiply(x: Tensor) -> Tensor:
        y = x @ matrix if bias is None else torch.addmm(bias, x, matrix)
        return F.gelu(y) if gelu else y

    return multiply


def elu_into(target: Tensor, x: Tensor) -> Tensor:
    if x.is_cpu and x[0].numel() >= WORTH_A_SPLIT_ELU:
        cpu_codec.elu_into(target, x)
    else:
        torch.ops.aten.elu.out(x, out=target)
    return target


class Carry:
    """The inputs that each convolution kept from the previous pass, in the order that the convolutions run."""

    def __init__(self, kept: Tensor, fresh: Tensor) -> None:
        self._fresh = fresh[:, None, None]  # rows whose stream starts here
        self._old = kept.masked_fill(fresh[:, None], 0)
        self._offset = 0
        self._new: list[Tensor] = []

    def extend(self, x: Tensor, steps: int, elu: bool = False, repeat_first: bool = False) -> Tensor:
        """`x`, or its ELU, after the `steps` inputs that came before it.

        Before a stream's start come zeros, or with `repeat_first` copies of its first input.
        """
        batch, length, channels = x.shape
        stored = self._old[:, self._offset : self._offset + steps * channels].view(batch, steps, channels)
        self._offset += steps * channels
        extended = x.new_empty(batch, steps + length, channels)
        own = elu_into(extended[:, steps:], x) if elu else extended[:, steps:].copy_(x)
        if repeat_first:
            stored = torch.where(self._fresh, own[:, :1], stored)
        extended[:, :steps] = self._inputs_before(own, stored)
        self._new.append(extended[:, -steps:].flatten(1).clone())  # a view would keep the whole tensor alive
        return extended

    def _inputs_before(self, x: Tensor, stored: Tensor) -> Tensor:
        return stored

    def kept(self) -> Tensor:
        return torch.cat(self._new, 1)


class Conv:
    """A causal convolution. `weight` is [outputs, inputs, kernel], and `steps` is its input's length in one frame."""

    def __init__(self, weight: Tensor, bias: Tensor | None, steps: int, stride: int = 1) -> None:
        _, inputs, kernel = weight.shape
        self._history = kernel - stride
        self.carried = self._history * inputs  # values in a stream's state
        if steps < LONG * stride or kernel == 1 or inputs == 1:
            self._convolve = _by_windows(weight, bias, stride)
        elif weight.is_cpu and weight.numel() >= WORTH_A_CPU_CONVOLUTION:
            self._convolve = _by_conv2d(weight, bias, stride)
        else:
            self._convolve = _by_taps(weight, bias, stride)

    def __call__(self, x: Tensor, carry: Carry, elu: bool = False, repeat_first: bool = False) -> Tensor:
        """With `elu`, convolves the ELU of `x`, which saves a copy."""
        if self._history:
            x = carry.extend(x, self._history, elu, repeat_first)
        elif elu:
            x = elu_into(x.new_empty(x.shape), x)
        return self._convolve(x)


def _by_windows(weight: Tensor, bias: Tensor | None, stride: int) -> Callable[[Tensor], Tensor]:
    """One product with a copy of each window, for layers whose weights are far larger than their inputs."""
    outputs, inputs, kernel = weight.shape
    multiply = product(weight.transpose(1, 2).flatten(1), bias)

    def convolve(x: Tensor) -> Tensor:
        windows = x.flatten(1).unfold(1, kernel * inputs, stride * inputs)
        return multiply(windows.flatten(0, 1).contiguous()).view(len(x), -1, outputs)

    return convolve


def _by_taps(weight: Tensor, bias: Tensor | None, stride: int) -> Callable[[Tensor], Tensor]:
    """A product for each stride of the kernel, over all rows end to end, so no window is copied."""
    width = stride * weight.shape[1]
    first, *later = weight.permute(2, 1, 0).flatten(0, 1).contiguous().split(width)

    def convolve(x: Tensor) -> Tensor:
        rows = x.view(-1, width)
        y = rows @ first if bias is None else torch.addmm(bias, rows, first)
        for shift, tap in enumerate(later, 1):
            y[:-shift].addmm_(rows[shift:], tap)
        return y.view(len(x), -1, y.shape[1])[:, : -len(later)]  # the last windows straddle two streams

    return convolve


def _by_conv2d(weight: Tensor, bias: Tensor | None, stride: int) -> Callable[[Tensor], Tensor]:
    """Our layout is that of a channels-last image one pixel high, which oneDNN convolves with no copy."""
    filters = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    return lambda x: F.conv2d(x[:, None].permute(0, 3, 1, 2), filters, bias, (1, stride))[:, :, 0].mT


def load_conv(weights: Weights, name: str, steps: int, stride: int = 1) -> Conv:
    return Conv(weights[f"{name}.conv.conv.weight"], weights[f"{name}.conv.conv.bias"], steps, stride)


class TransposedConv:
    """Its kernel is two strides long, so each `stride` outputs are a plain convolution of two inputs."""

    def __init__(self, weights: Weights, name: str, steps: int, stride: int) -> None:
        weight = weights[f"{name}.convtr.convtr.weight"]  # [inputs, outputs, 2 * stride]
        taps = weight.unflatten(2, (2, stride)).flip(2).permute(3, 1, 0, 2)  # [stride, outputs, inputs, (before, now)]
        self._conv = Conv(taps.flatten(0, 1), weights[f"{name}.convtr.convtr.bias"].repeat(stride), steps)
        self._outputs, self.carried = weight.shape[1], self._conv.carried

    def __call__(self, x: Tensor, carry: Carry, elu: bool = False) -> Tensor:
        return self._conv(x, carry, elu).reshape(len(x), -1, self._outputs)


class Residual:
    def __init__(self, weights: Weights, name: str, steps: int) -> None:
        self._narrow = load_conv(weights, f"{name}.block.1", steps)
        self._widen = load_conv(weights, f"{name}.block.3", steps)
        self.carried = self._narrow.carried

    def __call__(self, x: Tensor, carry: Carry) -> Tensor:
        return self._widen(self._narrow(x, carry, elu=True), carry, elu=True).add_(x)
