"""A weight matrix, held in the form that its device multiplies fastest."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from duplex.kernels import onnx_linear
from duplex.kernels.ops import PLAIN, Kernels
from duplex.kernels.quantize import GROUP, Int4Matrix, Int8Matrix, matrix_bytes, quantize
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.shapes import lm_layout

Linear = Callable[[Kernels, Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]

WORTH_PACKING = 600_000  # the fewest weights for which MKL's packed product beats a plain one


def dense(weight: Tensor) -> Linear:
    if not weight.is_cpu or weight.dtype != torch.float32:
        return lambda ops, x: F.linear(x, weight)
    if weight.numel() >= WORTH_PACKING and _mkl_packing_works():
        return _packed(weight)
    transposed = weight.T.contiguous()  # a CPU streams this layout faster for a few tokens
    return lambda ops, x: torch.mm(x, transposed)


def _packed(weight: Tensor) -> Linear:
    """Pack the matrix into MKL's own layout once. Otherwise MKL does that again for every product."""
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


def _uses_onnx(on_cpu: bool) -> bool:
    return on_cpu and onnx_linear.available()


def int4_group(on_cpu: bool) -> int:
    """How many inputs share a 4-bit scale in that device's products."""
    return onnx_linear.BLOCK[4] if _uses_onnx(on_cpu) else GROUP


class Linears:
    """Makes the language model's products for one `weight_bits`. They are ready when its `with` block ends.

    Only the temporal layers, which hold nine tenths of the weights, go down to 4 bits, and their down projections do
    not. The depth transformer and the heads are small and choose the tokens, so they keep 8 too. Embeddings and norms
    are never quantised.
    """

    def __init__(self, weight_bits: int, on_cpu: bool) -> None:
        self._bits = weight_bits
        self._banks = onnx_linear.Banks() if weight_bits < 16 and _uses_onnx(on_cpu) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._banks and not error:
            self._banks.build()

    def temporal(self, weight: Tensor | Int4Matrix) -> Linear:
        return self._linear(weight, self._bits, None)

    def sensitive(self, weight: Tensor, depth_step: int | None = None) -> Linear:
        """For the down projections, the depth transformer and the heads."""
        return self._linear(weight, max(self._bits, 8), depth_step)

    def running(self) -> AbstractContextManager[None]:
        """Enter this around a pass that uses the products."""
        return self._banks.running() if self._banks else nullcontext()

    def _linear(self, weight: Tensor | Int4Matrix, bits: int, depth_step: int | None) -> Linear:
        if bits == 16 and isinstance(weight, Tensor):
            return dense(weight)
        if self._banks:
            product = self._banks.add(weight, bits, sequence=depth_step)
            return lambda ops, x: product(x)
        matrix = weight if isinstance(weight, Int4Matrix) else quantize(weight, bits)
        if isinstance(matrix, Int8Matrix):
            return lambda ops, x: ops.int8_linear(x, *matrix)
        return lambda ops, x: ops.int4_linear(x, *matrix)


def lm_bytes(geometry: Geometry, dtype: torch.dtype, weight_bits: int, on_gpu: bool) -> int:
    """The memory that the language model's weights take once `Linears` has made them, embeddings included."""
    total = 0
    for name, stored in lm_layout(geometry).items():
        if stored.rows and len(stored.shape) == 2 and "emb." not in name:
            is_sensitive = not name.startswith("transformer.") or "linear_out" in name
            bits = max(weight_bits, 8) if is_sensitive else weight_bits
            sizes = stored.rows, stored.shape[1], bits
            total += matrix_bytes(*sizes, dtype) if on_gpu or bits == 16 else onnx_linear.held_bytes(*sizes)
        else:
            total += stored.used_size * dtype.itemsize
    return total
