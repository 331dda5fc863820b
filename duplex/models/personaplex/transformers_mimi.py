"""Mimi as `transformers` stores it (`kyutai/mimi`), read under Kyutai's names and in Kyutai's layout."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from duplex.models.personaplex.geometry import ConfigFile, MimiGeometry, Stack
from duplex.models.personaplex.shapes import DECODER_BLOCKS, Stored
from duplex.models.personaplex.weights import WeightFile
from duplex.prefill.columns import CARD, CODES

_TRANSPOSED = "|".join(str(index) for index, _ in DECODER_BLOCKS)
_RENAMES = (  # applied in order
    (rf"^decoder\.layers\.({_TRANSPOSED})\.conv\.", r"decoder.model.\1.convtr.convtr."),
    (r"^(encoder|decoder)\.layers\.(.+)\.conv\.", r"\1.model.\2.conv.conv."),
    (r"^downsample\.conv\.", "downsample.conv.conv.conv."),
    (r"^upsample\.conv\.", "upsample.convtr.convtr.convtr."),
    (r"_transformer\.layers\.", "_transformer.transformer.layers."),
    (r"\.input_layernorm\.", ".norm1."),
    (r"\.post_attention_layernorm\.", ".norm2."),
    (r"\.self_attn_layer_scale\.", ".layer_scale_1."),
    (r"\.mlp_layer_scale\.", ".layer_scale_2."),
    (r"\.mlp\.fc", ".linear"),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.q_proj\.", ".in_projs.0."),  # row blocks, which WeightFile joins
    (r"\.k_proj\.", ".in_projs.1."),
    (r"\.v_proj\.", ".in_projs.2."),
    (r"\.semantic_residual_vector_quantizer\.", ".rvq_first."),
    (r"\.acoustic_residual_vector_quantizer\.", ".rvq_rest."),
    (r"\.layers\.(\d+)\.codebook\.", r".vq.layers.\1._codebook."),
    (r"\.initialized$", "._initialized"),
)

# Keys that choose an architecture, with the values that we implement.
_FIXED: dict[str, list[Any]] = {
    "sampling_rate": [24_000],
    "audio_channels": [1],
    "frame_rate": [None, 12.5],
    "upsampling_ratios": [[8, 6, 5, 4]],
    "num_residual_layers": [1],
    "use_causal_conv": [True],
    "use_conv_shortcut": [False],
    "pad_mode": ["constant"],
    "trim_right_ratio": [1],
    "codebook_size": [CARD],
    "num_semantic_quantizers": [1],
    "hidden_act": ["gelu"],
    "norm_eps": [1e-5],
    "attention_bias": [False],
    "rope_scaling": [None],
    "rope_parameters.rope_type": ["default"],
}


def read_transformers_geometry(config: ConfigFile) -> MimiGeometry:
    config.require(_FIXED)
    dim = config.size("hidden_size", 512)
    return MimiGeometry(
        transformer=Stack(
            dim,
            config.size("num_hidden_layers", 8),
            config.heads("num_attention_heads", 8, dim),
            config.size("intermediate_size", 2048),
            config.size("sliding_window", 250),
            config.number("rope_parameters.rope_theta", config.number("rope_theta", 10_000)),
        ),
        filters=config.size("num_filters", 64),
        code_dim=config.size("codebook_dim", 256),
        codebooks=max(CODES, config.size("num_quantizers", 32)),
        kernel=config.size("kernel_size", 7),
        residual_kernel=config.size("residual_kernel_size", 3),
        last_kernel=config.size("last_kernel_size", 3),
        compress=config.size("compress", 2),
    )


class TransformersMimiFile(WeightFile):
    def __init__(self, path: Path, geometry: MimiGeometry) -> None:
        super().__init__(path)
        self._heads = geometry.transformer.heads

    def _locate(self, key: str) -> tuple[str, int]:
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        return super()._locate(key)

    def read(self, name: str, stored: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = super().read(name, stored, dtype, device)
        if not name.endswith("in_proj_weight"):
            return tensor
        # In a query or key head, transformers rotates row i with row i + head_dim / 2. We rotate adjacent rows.
        queries_and_keys, values = tensor.tensor_split([2 * len(tensor) // 3])
        halves = queries_and_keys.unflatten(0, (2 * self._heads, 2, -1))
        return torch.cat([halves.transpose(1, 2).flatten(0, 2), values])
