"""A Llama, Qwen2 or Granite network as one onnxruntime graph with 8-bit weights.

A token costs what it takes to read the weights, plus Python's time between operators. This halves the first and
removes the second. onnxruntime rounds each product's inputs to 8 bits too, and these models have a few huge inputs,
so inputs and weights are first rotated in groups, which spreads each outlier over its group.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from duplex.kernels import onnx_linear
from duplex.kernels.quantize import GROUP, hadamard, rotate

MAX_POSITIONS = 8192
GROWTH = 256  # positions that a cache grows by


def can_narrow(model: Any) -> bool:
    config = model.config
    if config.model_type == "granitemoehybrid":  # Granite 4, whose larger sizes have experts and state-space layers
        attends = all(layer.self_attn for layer in model.model.layers) and config.position_embedding_type == "rope"
        if config.num_local_experts or not attends:
            return False
    elif config.model_type not in ("llama", "qwen2") or getattr(config, "sliding_window", None):
        return False
    head = model.model.layers[0].self_attn.head_dim
    widths = config.hidden_size, _mlp_of(model.model.layers[0])[2].weight.shape[1], head * config.num_attention_heads
    plain = config.hidden_act == "silu" and config.rope_parameters["rope_type"] in ("default", "llama3")
    return plain and head % 16 == 0 and not any(width % GROUP for width in widths) and onnx_linear.available()


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


def _mlp_of(layer: Any) -> tuple[Linear, Linear, Linear]:
    """Its gate, up and down projections. Granite keeps the first two in one matrix."""
    if hasattr(layer, "mlp"):
        return layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
    gate, up = layer.shared_mlp.input_linear.weight.chunk(2)
    return Linear(gate), Linear(up), layer.shared_mlp.output_linear


@dataclass
class KvCache:
    values: NDArray[np.float32]  # [2 * layers, 1, kv heads, capacity, head size]
    length: int


class NarrowDecoder:
    def __init__(self, model: Any) -> None:
        config = model.config
        self._embeddings = model.get_input_embeddings().weight.detach().clone()  # a view would keep the file mapped
        head = model.model.layers[0].self_attn.head_dim
        self._empty = np.zeros((2 * config.num_hidden_layers, 1, config.num_key_value_heads, 0, head), np.float32)
        with torch.no_grad():
            self._session = Graph(model).session()

    def fork(self, cache: KvCache | None, length: int) -> KvCache:
        """A copy of the first `length` positions."""
        return KvCache(_with_room(cache.values if cache else self._empty, length, length), length)

    def forward(self, cache: KvCache, tokens: list[int]) -> Tensor:
        """The logits after the last token. The cache is written in place."""
        total = cache.length + len(tokens)
        if total > cache.values.shape[3]:
            cache.values = _with_room(cache.values, cache.length, total)
        inputs = {
            "x": self._embeddings[tokens][None].float().numpy(),
            "last": np.array([total - 1], np.int32),
            "total": np.array(total, np.int32),
        }
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for i, values in enumerate(cache.values):
            memory = "cpu", 0, np.float32, values.shape, values.ctypes.data
            binding.bind_input(f"past{i}", *memory)
            binding.bind_output(f"present{i}", *memory)
        self._session.run_with_iobinding(binding)
        cache.length = total
        return torch.tensor(binding.get_outputs()[0].numpy()[0, 0])


def _with_room(values: NDArray[np.float32], kept: int, needed: int) -> NDArray[np.float32]:
    grown = np.zeros((*values.shape[:3], needed + GROWTH, values.shape[4]), np.float32)
    grown[:, :, :, :kept] = values[:, :, :, :kept]
    return grown


class Graph:
    """Each method adds nodes and returns the name of their result. Activations are [1, tokens, width]."""

    def __init__(self, model: Any) -> None:
        self._graph, self._config = helper.make_graph([], "decoder", [], []), model.config
        self._weights: dict[str, NDArray[Any]] = {}
        self._hadamard = self._constant(hadamard(torch.float32, torch.device("cpu")).numpy())
        cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(MAX_POSITIONS)[None])
        self._angles = [self._constant(each[0].chunk(2, -1)[0].numpy()) for each in (cos, sin)]
        x = self._input("x", TensorProto.FLOAT, [1, None, model.config.hidden_size])
        self._input("last", TensorProto.INT32, [1])
        self._input("total", TensorProto.INT32, [])
        x = self._times(x, getattr(self._config, "embedding_multiplier", 1))  # this and the next two are Granite's
        residual, cooling = (getattr(self._config, name, 1) for name in ("residual_multiplier", "logits_scaling"))
        for index, layer in enumerate(model.model.layers):
            attended = self._attention(self._norm(x, layer.input_layernorm), layer.self_attn, index)
            x = self._node("Add", x, self._times(attended, residual))
            mixed = self._mlp(self._norm(x, layer.post_attention_layernorm), *_mlp_of(layer))
            x = self._node("Add", x, self._times(mixed, residual))
        x = self._node("Gather", x, self._constant(np.array([-1])), axis=1)
        logits = self._linear(self._rotated(self._times(self._norm(x, model.model.norm), 1 / cooling)), model.lm_head)
        self._graph.node.append(helper.make_node("Identity", [logits], [self._output("logits")]))

    def _attention(self, x: str, attention: Any, index: int) -> str:
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        qkv = self._linear(self._rotated(x), attention.q_proj, attention.k_proj, attention.v_proj)
        slots, shape = (2 * index, 2 * index + 1), [1, kv_heads, None, attention.head_dim]
        past = [self._input(f"past{i}", TensorProto.FLOAT, shape) for i in slots]
        present = [self._output(f"present{i}") for i in slots]
        inputs, outputs = [qkv, "", "", *past, "last", "total", *self._angles], [f"attended{index}", *present]
        options = {"domain": onnx_linear.DOMAIN, "num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1}
        self._graph.node.append(
            helper.make_node("GroupQueryAttention", inputs, outputs, scale=attention.scaling, **options)
        )
        return self._linear(self._rotated(outputs[0]), attention.o_proj)

    def _mlp(self, x: str, gate: Linear, up: Linear, down: Linear) -> str:
        x = self._rotated(x)
        gated = self._node("QuickGelu", self._linear(x, gate), domain=onnx_linear.DOMAIN, alpha=1.0)  # SiLU
        return self._linear(self._rotated(self._node("Mul", gated, self._linear(x, up))), down)

    def _times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self._node("Mul", x, self._constant(np.array(factor, np.float32)))

    def _norm(self, x: str, norm: Any) -> str:
        scale = self._constant(norm.weight.float().numpy())
        return self._node("SimplifiedLayerNormalization", x, scale, epsilon=norm.variance_epsilon)

    def _rotated(self, x: str) -> str:
        groups = self._node("Reshape", x, self._constant(np.array([0, 0, -1, GROUP])))
        return self._node("Reshape", self._node("MatMul", groups, self._hadamard), self._constant(np.array([0, 0, -1])))

    def _linear(self, rotated: str, *linears: Any) -> str:
        """The outputs of `linears`, side by side."""
        blocks = [_quantize(rows) for linear in linears for rows in linear.weight.split(512)]
        codes, scales = (torch.cat(parts).numpy() for parts in zip(*blocks, strict=True))
        sizes = {"N": len(codes), "K": codes[0].size, "bits": 8, "block_size": GROUP}
        weights = self._weight(codes), self._weight(scales)
        y = self._node("MatMulNBits", rotated, *weights, domain=onnx_linear.DOMAIN, accuracy_level=4, **sizes)
        if linears[0].bias is None:
            return y
        return self._node("Add", y, self._constant(torch.cat([linear.bias for linear in linears]).float().numpy()))

    def _node(self, operator: str, *inputs: str, **options: Any) -> str:
        name = f"value{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], **options))
        return name

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _weight(self, array: NDArray[Any]) -> str:
        """Kept outside the graph, which cannot be over 2 GB."""
        name, kind = f"weight{len(self._weights)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        self._weights[name] = array
        stub = self._graph.initializer.add(name=name, data_type=kind, dims=array.shape, data_location="EXTERNAL")
        stub.external_data.add(key="location", value=name)
        return name

    def _input(self, name: str, kind: int, shape: list[int | None]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def _output(self, name: str) -> str:
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        return name

    def session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = min(torch.get_num_threads(), onnx_linear.MAX_THREADS)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(onnx_linear.SPIN_MICROSECONDS))
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in self._weights.values()]
        options.add_external_initializers(list(self._weights), values)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(onnx_linear.DOMAIN, 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=8).SerializeToString()
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [rows, groups, GROUP], in which 128 stands for 0, and a scale for each group."""
    groups = rotate(rows.float()).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1).clamp_(min=1e-12) / 127
    return groups.div_(scales[..., None]).round_().add_(128).to(torch.uint8), scales
