"""The language model: a temporal transformer across frames, and a depth transformer within one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from duplex.cache.store import LayerCache
from duplex.kernels.ops import Kernels
from duplex.kernels.quantize import Int4Matrix
from duplex.models.personaplex.attention import Placement, RotaryAttention
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.linear import Linears
from duplex.models.personaplex.lora import BASE, Adapters, Projection, Routing
from duplex.models.personaplex.weights import Weights
from duplex.prefill.columns import CODES

TEMPORAL_EMBEDDINGS = ("text_emb.weight", *(f"emb.{k}.weight" for k in range(2 * CODES)))


class Layer(NamedTuple):
    norm1: Tensor
    qkv: Projection
    out: Projection
    norm2: Tensor
    gate_up: Projection
    down: Projection

    def feed_forward(self, ops: Kernels, x: Tensor, attended: Tensor, lora: Routing) -> Tensor:
        """Add attention's output to the residual `x` in place. The next norm adds the returned output."""
        normed = ops.add_norm(x, self.out(ops, attended, lora), self.norm2)
        return self.down(ops, ops.gate(self.gate_up(ops, normed, lora)), lora)


class Temporal:
    def __init__(
        self,
        geometry: Geometry,
        weights: Weights,
        linears: Linears,
        adapters: Adapters,
        calibrated: Mapping[str, Int4Matrix],
    ) -> None:
        def projection(name: str) -> Projection:
            return Projection(linears.temporal(calibrated.get(name) or weights[name]), adapters.factors(name))

        def sensitive(name: str) -> Projection:
            return Projection(linears.sensitive(weights[name]), adapters.factors(name))

        self._attention = RotaryAttention(geometry.temporal, weights.device)
        self.embed = adapters.embeddings(weights, TEMPORAL_EMBEDDINGS)
        self._layers = [
            Layer(
                weights[f"{name}.norm1.alpha"].flatten(),
                projection(f"{name}.self_attn.in_proj_weight"),
                projection(f"{name}.self_attn.out_proj.weight"),
                weights[f"{name}.norm2.alpha"].flatten(),
                projection(f"{name}.gating.linear_in.weight"),
                sensitive(f"{name}.gating.linear_out.weight"),
            )
            for name in (f"transformer.layers.{i}" for i in range(geometry.temporal.layers))
        ]
        self._out_norm = weights["out_norm.alpha"].flatten()
        self.text_logits = sensitive("text_linear.weight")

    def __call__(
        self,
        ops: Kernels,
        inputs: Tensor,
        places: Sequence[Placement],
        caches: Sequence[LayerCache],
        cache_only: bool = False,
        lora: Routing = BASE,
    ) -> Tensor:
        """[tokens, dim] -> [tokens, dim]. The tokens of `places` lie end to end, and each gets attention of its own.

        `cache_only` stops once the cache is written: ignore its result.
        """
        attention, sizes = self._attention, [len(place.positions) for place in places]
        turns = [attention.turns(place.positions, place.contexts) for place in places]
        x, delta = torch.zeros_like(inputs), inputs  # each norm first adds the previous block's result
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = layer.qkv(ops, ops.add_norm(x, delta, layer.norm1), lora)
            parts = zip(qkv.split(sizes) if len(sizes) > 1 else [qkv], turns, places, strict=True)
            queries = [attention.write(ops, part, turn, place, cache) for part, turn, place in parts]
            if cache_only and layer is self._layers[-1]:
                return x
            mixed = [attention.read(ops, each, place, cache) for each, place in zip(queries, places, strict=True)]
            delta = layer.feed_forward(ops, x, torch.cat(mixed) if len(mixed) > 1 else mixed[0], lora)
        return ops.add_norm(x, delta, self._out_norm)


class Depth:
    """Eight steps, each with its own weights, that choose the agent's codes in order."""

    def __init__(self, geometry: Geometry, weights: Weights, linears: Linears, adapters: Adapters) -> None:
        def projection(name: str, step: int) -> Projection:
            return Projection(linears.sensitive(weights[name], step), adapters.factors(name))

        def for_each_step(name: str) -> list[Projection]:
            blocks = enumerate(weights[name].chunk(CODES))
            return [Projection(linears.sensitive(rows, step), adapters.factors(name, step)) for step, rows in blocks]

        self._stack = geometry.depth
        inputs = [f"depformer_in.{step}.weight" for step in range(CODES)]
        self._inputs = linears.sensitive(torch.cat([weights[name] for name in inputs]))
        self._input_factors = [adapters.factors(name) for name in inputs]
        tables = ["depformer_text_emb.weight", *(f"depformer_emb.{step}.weight" for step in range(CODES - 1))]
        self._embeddings = [adapters.embeddings(weights, [name]) for name in tables]
        self._steps: list[list[Layer]] = [[] for _ in range(CODES)]
        for name in (f"depformer.layers.{i}" for i in range(geometry.depth.layers)):
            norm1, norm2 = weights[f"{name}.norm1.alpha"].flatten(), weights[f"{name}.norm2.alpha"].flatten()
            qkv = for_each_step(f"{name}.self_attn.in_proj_weight")
            out = for_each_step(f"{name}.self_attn.out_proj.weight")
            for step, layers in enumerate(self._steps):
                gate_up = projection(f"{name}.gating.{step}.linear_in.weight", step)
                down = projection(f"{name}.gating.{step}.linear_out.weight", step)
                layers.append(Layer(norm1, qkv[step], out[step], norm2, gate_up, down))
        self._heads = [projection(f"linears.{step}.weight", step) for step in range(CODES)]

    def __call__(
        self, ops: Kernels, hidden: Tensor, text: Tensor, choose: Callable[[int, Tensor], Tensor], lora: Routing = BASE
    ) -> None:
        """`choose(step, logits)` returns the token that the next step sees."""
        batch, stack = len(hidden), self._stack
        inputs = self._inputs(ops, hidden).view(batch, CODES, -1).transpose(0, 1).contiguous()  # [steps, batch, dim]
        caches = hidden.new_empty(stack.layers, batch, 2, stack.heads, CODES, stack.head_dim).unbind()
        token = text
        for step, layers in enumerate(self._steps):
            x = self._input_factors[step].add(ops, inputs[step], hidden, lora)
            delta = self._embeddings[step](ops, token[:, None], lora)
            for layer, cache in zip(layers, caches, strict=True):
                qkv = layer.qkv(ops, ops.add_norm(x, delta, layer.norm1), lora).view(batch, 3, stack.heads, -1)
                delta = layer.feed_forward(ops, x, ops.depth_attention(qkv, cache, step).view(batch, -1), lora)
            token = choose(step, self._heads[step](ops, x + delta, lora))
