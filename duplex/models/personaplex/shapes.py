"""Every tensor that a checkpoint stores, and the part of it that we use."""

import math
from typing import NamedTuple

from duplex.models.personaplex.geometry import Geometry, MimiGeometry
from duplex.prefill.columns import CARD, CODES

ENCODER_BLOCKS = ((1, 4), (4, 5), (7, 6), (10, 8))  # index of the residual block, stride
DECODER_BLOCKS = ((2, 8), (5, 6), (8, 5), (11, 4))  # index of the transposed convolution, stride


class Stored(NamedTuple):
    shape: tuple[int, ...]
    rows: int  # how many leading rows are loaded; 0 for a tensor that is never used

    @property
    def used_size(self) -> int:
        return self.rows * math.prod(self.shape[1:])


Layout = dict[str, Stored]


def _tensor(*shape: int, used: bool = True) -> Stored:
    return Stored(shape, shape[0] if used else 0)


def lm_layout(geometry: Geometry) -> Layout:
    temporal, depth, steps = geometry.temporal, geometry.depth, geometry.depth_steps
    dim = temporal.dim
    layout = {
        "text_emb.weight": _tensor(geometry.text_card + 1, dim),
        "text_linear.weight": _tensor(geometry.text_card, dim),
        "out_norm.alpha": _tensor(1, 1, dim),
        "depformer_text_emb.weight": _tensor(geometry.text_card + 1, depth.dim),
    }
    for stream in range(2 * CODES):
        layout[f"emb.{stream}.weight"] = _tensor(CARD + 1, dim)
    for index in range(temporal.layers):
        layer = f"transformer.layers.{index}"
        layout[f"{layer}.self_attn.in_proj_weight"] = _tensor(3 * dim, dim)
        layout[f"{layer}.self_attn.out_proj.weight"] = _tensor(dim, dim)
        layout[f"{layer}.norm1.alpha"] = layout[f"{layer}.norm2.alpha"] = _tensor(1, 1, dim)
        layout[f"{layer}.gating.linear_in.weight"] = _tensor(2 * temporal.hidden, dim)
        layout[f"{layer}.gating.linear_out.weight"] = _tensor(dim, temporal.hidden)

    # Depth steps past the agent's codes predict the user's, which are always known.
    for step in range(steps):
        layout[f"depformer_in.{step}.weight"] = _tensor(depth.dim, dim, used=step < CODES)
        layout[f"linears.{step}.weight"] = _tensor(CARD, depth.dim, used=step < CODES)
        if step:
            layout[f"depformer_emb.{step - 1}.weight"] = _tensor(CARD + 1, depth.dim, used=step < CODES)
    for index in range(depth.layers):
        layer = f"depformer.layers.{index}"
        for name, rows in (("in_proj_weight", 3 * depth.dim), ("out_proj.weight", depth.dim)):
            layout[f"{layer}.self_attn.{name}"] = Stored((steps * rows, depth.dim), CODES * rows)
        layout[f"{layer}.norm1.alpha"] = layout[f"{layer}.norm2.alpha"] = _tensor(1, 1, depth.dim)
        for step in range(steps):
            layout[f"{layer}.gating.{step}.linear_in.weight"] = _tensor(2 * depth.hidden, depth.dim, used=step < CODES)
            layout[f"{layer}.gating.{step}.linear_out.weight"] = _tensor(depth.dim, depth.hidden, used=step < CODES)
    return layout


def mimi_layout(geometry: MimiGeometry) -> Layout:
    dim = geometry.transformer.dim
    layout = _convolutions(geometry)
    layout["downsample.conv.conv.conv.weight"] = _tensor(dim, dim, 4)
    layout["upsample.convtr.convtr.convtr.weight"] = _tensor(dim, 1, 4)
    for side in ("encoder", "decoder"):
        for index in range(geometry.transformer.layers):
            layer = f"{side}_transformer.transformer.layers.{index}"
            layout[f"{layer}.self_attn.in_proj_weight"] = _tensor(3 * dim, dim)
            layout[f"{layer}.self_attn.out_proj.weight"] = _tensor(dim, dim)
            layout[f"{layer}.linear1.weight"] = _tensor(geometry.transformer.hidden, dim)
            layout[f"{layer}.linear2.weight"] = _tensor(dim, geometry.transformer.hidden)
            for n in (1, 2):
                for name in (f"norm{n}.weight", f"norm{n}.bias", f"layer_scale_{n}.scale"):
                    layout[f"{layer}.{name}"] = _tensor(dim)
    for group, count in (("rvq_first", 1), ("rvq_rest", geometry.codebooks - 1)):
        layout[f"quantizer.{group}.input_proj.weight"] = _tensor(geometry.code_dim, dim, 1)
        layout[f"quantizer.{group}.output_proj.weight"] = _tensor(dim, geometry.code_dim, 1)
        for index in range(count):
            book, used = f"quantizer.{group}.vq.layers.{index}._codebook", index < CODES - 1
            layout[f"{book}._initialized"] = _tensor(1, used=False)
            layout[f"{book}.cluster_usage"] = _tensor(CARD, used=used)
            layout[f"{book}.embedding_sum"] = _tensor(CARD, geometry.code_dim, used=used)
    return layout


def _convolutions(geometry: MimiGeometry) -> Layout:
    layout: Layout = {}

    def conv(name: str, inputs: int, outputs: int, kernel: int) -> None:
        layout[f"{name}.conv.conv.weight"] = _tensor(outputs, inputs, kernel)
        layout[f"{name}.conv.conv.bias"] = _tensor(outputs)

    def residual(name: str, width: int) -> None:
        conv(f"{name}.block.1", width, width // geometry.compress, geometry.residual_kernel)
        conv(f"{name}.block.3", width // geometry.compress, width, 1)

    width = geometry.filters
    conv("encoder.model.0", 1, width, geometry.kernel)
    for index, stride in ENCODER_BLOCKS:
        residual(f"encoder.model.{index}", width)
        conv(f"encoder.model.{index + 2}", width, 2 * width, 2 * stride)
        width *= 2
    conv("encoder.model.14", width, geometry.transformer.dim, geometry.last_kernel)

    conv("decoder.model.0", geometry.transformer.dim, width, geometry.kernel)
    for index, stride in DECODER_BLOCKS:
        layout[f"decoder.model.{index}.convtr.convtr.weight"] = _tensor(width, width // 2, 2 * stride)
        width //= 2
        layout[f"decoder.model.{index}.convtr.convtr.bias"] = _tensor(width)
        residual(f"decoder.model.{index + 1}", width)
    conv("decoder.model.14", width, 1, geometry.last_kernel)
    return layout


def used_size(layout: Layout) -> int:
    return sum(stored.used_size for stored in layout.values())
