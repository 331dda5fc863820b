"""Silero's network, for many calls in one run.

The graph in the silero-vad package convolves a batch one row at a time, and takes one chunk of each call per run.
This one has the same weights, resamples its own input, and makes each convolution one product over all chunks.
"""

import importlib.util
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file

from duplex.frames import Pcm

# In samples at 24 kHz. The network itself hears 16 kHz.
CHUNK = 768  # it scores 32 ms at a time
CONTEXT = 96  # and wants the samples just before them too
REACH = 12  # how far the resampling filter looks to each side
WINDOW = REACH + CONTEXT + CHUNK + REACH
STATE = 128


def resampling_filter() -> Pcm:
    """A windowed sinc that makes 32 samples from 48 and their surroundings: [REACH + 48 + REACH, 32]."""
    distance = np.arange(-REACH, 48 + REACH)[:, None] - np.arange(32) * 1.5
    taps = np.sinc(distance / 1.5 * 0.95) * np.cos(np.pi / 2 * (distance / REACH).clip(-1, 1)) ** 2
    return np.asarray(taps / taps.sum(0), np.float32)


def package_file(name: str) -> Path:
    """Importing the package would set torch to one thread."""
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        raise ImportError("No module named 'silero_vad'")
    return Path(package.origin).with_name("data") / name


class Network:
    def __init__(self) -> None:
        graph = _build(load_file(package_file("silero_vad_16k.safetensors")))
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        settings.enable_mem_pattern = False  # it would plan and keep one for every batch size
        self._session = onnxruntime.InferenceSession(graph, settings, ["CPUExecutionProvider"])

    def score(self, windows: Pcm, lengths: list[int], states: Pcm) -> tuple[list[list[float]], Pcm]:
        """The chance of speech in each call's chunks, and the calls' next states.

        `windows` is [chunks, WINDOW], of which each call in turn has `lengths` rows. `states` is [calls, 2, STATE].
        """
        firsts = [0, *itertools.accumulate(lengths[:-1])]
        # Rows past a call's length are not read, and need only exist.
        order = [[(first + step) % len(windows) for first in firsts] for step in range(max(lengths))]
        inputs = {"windows": windows, "order": np.array(order, np.int64), "lengths": np.array(lengths, np.int32)}
        scores, states = self._session.run(None, {**inputs, "states": states})
        return [row[:length] for row, length in zip(scores.T.tolist(), lengths, strict=True)], states


class _Graph:
    """Collects ONNX nodes. A tensor is known by its name, and any other operand becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def many(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        outputs = [f"{operator}{len(self.nodes)}.{i}" for i in range(count)]
        self.nodes.append(onnx.helper.make_node(operator, list(map(self._name, operands)), outputs, **attributes))
        return outputs

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.many(1, operator, *operands, **attributes)[0]

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        array = np.array(operand, np.int64) if isinstance(operand, list) else operand
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def convolve(self, x: str, length: int, weight: Pcm, stride: int) -> str:
        """[chunks, length, in] by [taps, in, out], to [chunks, places, out]."""
        taps, _, out = weight.shape
        places = [list(range(start, start + taps)) for start in range(0, length - taps + 1, stride)]
        patches = self("Reshape", self("Gather", x, places, axis=1), [0, len(places), -1])
        return self("MatMul", patches, weight.reshape(-1, out))


def _build(weights: dict[str, Pcm]) -> bytes:
    op = _Graph()
    # Audio is convolved in blocks of samples, which stand in for channels.
    x = op.convolve(op("Reshape", "windows", [0, 37, 24]), 37, resampling_filter().reshape(3, 24, 32), stride=2)
    x = op("Pad", op("Reshape", x, [0, 576]), [0, 0, 0, 64], mode="reflect")
    x = op.convolve(op("Reshape", x, [0, 10, 64]), 10, weights["stft_conv.weight"][:, 0].T.reshape(4, 64, -1), stride=2)
    x, length = op("Sqrt", op("Add", *op.many(2, "Split", op("Mul", x, x), axis=2))), 4  # [chunks, 4, 129]
    for layer, stride in (("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1)):
        x = op.convolve(op("Pad", x, [0, 1, 0, 0, 1, 0]), length + 2, weights[f"{layer}.weight"].T, stride)
        x, length = op("Relu", op("Add", x, weights[f"{layer}.bias"])), length // stride

    def gates(name: str) -> Pcm:
        """From torch's order to ONNX's."""
        return np.concatenate([np.split(weights[f"lstm_cell.{name}"], 4)[gate] for gate in (0, 3, 1, 2)])[None]

    x = op("Gather", op("Reshape", x, [0, STATE]), "order")  # [steps, calls, STATE]
    lstm = gates("weight_ih"), gates("weight_hh"), np.hstack([gates("bias_ih"), gates("bias_hh")])
    before = op.many(2, "Split", op("Transpose", "states", perm=[1, 0, 2]))
    x, *after = op.many(3, "LSTM", x, *lstm, "lengths", *before, hidden_size=STATE)
    x = op("MatMul", op("Relu", op("Squeeze", x, [1])), weights["final_conv.weight"][0])
    scores = op("Sigmoid", op("Add", op("Squeeze", x, [2]), weights["final_conv.bias"]))  # [steps, calls]
    states = op("Transpose", op("Concat", *after, axis=0), perm=[1, 0, 2])

    tensor, kind = onnx.helper.make_tensor_value_info, onnx.TensorProto
    inputs = [
        tensor("windows", kind.FLOAT, ["chunks", WINDOW]),
        tensor("order", kind.INT64, ["steps", "calls"]),
        tensor("lengths", kind.INT32, ["calls"]),
        tensor("states", kind.FLOAT, ["calls", 2, STATE]),
    ]
    outputs = [tensor(name, kind.FLOAT, None) for name in (scores, states)]
    graph = onnx.helper.make_graph(op.nodes, "silero", inputs, outputs, op.constants)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 15)])
    return bytes(model.SerializeToString())
