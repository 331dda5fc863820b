"""Products with 8-bit and 4-bit weights on a CPU, through onnxruntime's `MatMulNBits`.

It rounds the inputs to 8 bits too, a block at a time, and multiplies integers. PyTorch's own narrow products take two
to three times as long on AVX2. One outlier would coarsen its whole block, so inputs are rotated at both widths.

onnx and onnxruntime are imported on first use, so the engine imports without them.
"""

import functools
import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from duplex.kernels.quantize import GROUP, Int4Matrix, matrix_bits, quantize_int4, quantize_int8, rotate, row_blocks

DOMAIN = "com.microsoft"
BLOCK = {8: 128, 4: 32}  # inputs that share a scale. At 4 bits, 32 is both quicker and closer than 64
BANK_SIZE = 9  # matrices
MAX_THREADS = 16  # every bank has its own
SPIN_MICROSECONDS = 300  # an idle thread waits this long for the next product, then sleeps and frees its core

Product = Callable[[Tensor], Tensor]  # [tokens, inputs] -> [tokens, outputs]

log = logging.getLogger("duplex")


class BlockMatrix(NamedTuple):
    """A matrix as `MatMulNBits` takes it. Codes are unsigned, and the middle one stands for 0."""

    bits: int
    inputs: int
    codes: Tensor  # [outputs, blocks, bytes in a block] uint8
    scales: Tensor  # [outputs, blocks] float32
    prepare: Callable[[Tensor], Tensor]  # scales and rotates float32 inputs to match


def block_matrix(weight: Tensor | Int4Matrix, bits: int) -> BlockMatrix:
    """A matrix that is in 4 bits already must have groups of `BLOCK[4]`."""
    if isinstance(weight, Int4Matrix) or matrix_bits(weight.shape[1], bits) == 4:
        codes, scales, input_scales = weight if isinstance(weight, Int4Matrix) else quantize_int4(weight, BLOCK[4])
        blocks = codes.view(*scales.shape, -1)
        return BlockMatrix(4, len(input_scales), blocks, scales.float(), lambda x: rotate(x * input_scales))

    outputs, inputs = weight.shape
    prepare = Tensor.contiguous if inputs % GROUP else rotate
    count = math.ceil(inputs / BLOCK[8])
    codes, scales = torch.empty(outputs, count, BLOCK[8], dtype=torch.uint8), torch.empty(outputs, count)
    for rows, wide in row_blocks(weight):
        rounded = quantize_int8(F.pad(prepare(wide), (0, -inputs % BLOCK[8])).view(-1, BLOCK[8]))
        codes[rows] = rounded.codes.view(torch.uint8).view(-1, count, BLOCK[8]) ^ 128  # adds 128
        scales[rows] = rounded.scales.view(-1, count)
    return BlockMatrix(8, inputs, codes, scales, prepare)


class Banks:
    """All of a model's matrices. Add them, `build`, then multiply."""

    def __init__(self) -> None:
        # PyTorch's threads spin for milliseconds after each parallel operator, which halves the speed of a product
        # that shares their cores. So the cores are divided, and only the calling thread works for both.
        cores = torch.get_num_threads()
        self._torch_threads = max(1, cores // 3)
        self._threads = min(cores - self._torch_threads + 1, MAX_THREADS)
        self._filling: dict[Hashable, Bank] = {}

    def add(self, weight: Tensor | Int4Matrix, bits: int, sequence: Hashable = None) -> Product:
        """Matrices of one `sequence` run in the order that they are added, so they are banked together."""
        bank = self._filling.setdefault(sequence, Bank(self._threads))
        product = bank.add(block_matrix(weight, bits))
        if len(bank.matrices) == BANK_SIZE:
            self._filling.pop(sequence).build()
        return product

    def build(self) -> None:
        while self._filling:
            self._filling.popitem()[1].build()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep PyTorch to its share of the cores."""
        before = torch.get_num_threads()
        torch.set_num_threads(min(before, self._torch_threads))
        try:
            yield
        finally:
            torch.set_num_threads(before)


class Bank:
    """Matrices that share one session, and so one pool of threads. Add them, `build`, then multiply.

    A session for each matrix would start hundreds of pools, and wake a sleeping one for every product. A session always
    runs its whole graph, so each matrix has its own input, which defaults to no rows and then costs next to nothing.
    """

    def __init__(self, threads: int) -> None:
        self.matrices: list[BlockMatrix] = []  # added, and not yet built
        self._threads = threads
        self._session: Any = None

    def add(self, matrix: BlockMatrix) -> Product:
        source, targets = f"x{len(self.matrices)}", [f"y{len(self.matrices)}"]
        prepare = matrix.prepare  # the product must not keep the codes alive
        self.matrices.append(matrix)

        def product(x: Tensor) -> Tensor:
            y = torch.from_numpy(self._session.run(targets, {source: prepare(x.float()).numpy()})[0])
            return y if x.dtype == y.dtype else y.to(x.dtype)

        return product

    def build(self) -> None:
        """Hand the matrices to onnxruntime, which keeps its own copy in its own layout."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 3  # it warns about every input that has a default
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # or every bank keeps its largest buffers
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
        model, arrays = _model(self.matrices)
        self.matrices = []
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        options.add_external_initializers(list(arrays), values)
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


@functools.cache
def available() -> bool:
    """Whether onnxruntime is installed and gets both formats right. Older releases have no 8-bit product."""
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(32, 128, generator=generator), torch.randn(3, 128, generator=generator)
    wanted, bank = x @ weight.T, Bank(threads=1)
    products = {bits: bank.add(block_matrix(weight, bits)) for bits in (8, 4)}
    try:
        bank.build()
        for bits, tolerance in ((8, 0.02), (4, 0.15)):
            if not (products[bits](x) - wanted).norm() < tolerance * wanted.norm():
                raise ArithmeticError(f"its {bits}-bit product is wrong")
    except Exception as error:  # onnxruntime's errors have no common base
        log.warning("Narrow weights will be slow on this CPU. Install or upgrade onnx and onnxruntime. (%r)", error)
        return False
    return True


def held_bytes(outputs: int, inputs: int, bits: int) -> int:
    """The memory that onnxruntime takes for a matrix: its codes, and three float32 numbers a block."""
    bits = matrix_bits(inputs, bits)
    return outputs * math.ceil(inputs / BLOCK[bits]) * (BLOCK[bits] * bits // 8 + 12)


def _model(matrices: list[BlockMatrix]) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """A graph of `y{i} = x{i} @ matrices[i].T`, and the weights that it names. Embedding them would copy them twice."""
    from onnx import TensorProto, helper

    graph = helper.make_graph([], "bank", [], [])
    arrays: dict[str, NDArray[Any]] = {}
    for i, matrix in enumerate(matrices):
        sizes = {"N": len(matrix.codes), "K": matrix.inputs, "bits": matrix.bits, "block_size": BLOCK[matrix.bits]}
        weights = {f"codes{i}": matrix.codes.numpy(), f"scales{i}": matrix.scales.numpy()}
        for name, array in weights.items():
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            stub = graph.initializer.add(name=name, data_type=dtype, dims=array.shape, data_location="EXTERNAL")
            stub.external_data.add(key="location", value=name)
        arrays |= weights
        graph.initializer.add(name=f"x{i}", data_type=TensorProto.FLOAT, dims=[0, sizes["K"]])
        graph.input.append(helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [None, sizes["K"]]))
        graph.output.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, [None, sizes["N"]]))
        graph.node.append(  # accuracy level 4 is the integer product
            helper.make_node("MatMulNBits", [f"x{i}", *weights], [f"y{i}"], domain=DOMAIN, accuracy_level=4, **sizes)
        )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString(), arrays
