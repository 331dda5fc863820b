"""The model's sizes, read from Kyutai's configuration keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from duplex.errors import DuplexError
from duplex.options.session import SILENCE_MS
from duplex.prefill.columns import CARD, CODES, DELAYS
from duplex.system.hub import damaged_file

MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class Stack:
    """A transformer's sizes."""

    dim: int
    layers: int
    heads: int
    hidden: int
    context: int
    max_period: float = 10_000

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads


@dataclass(frozen=True)
class MimiGeometry:
    transformer: Stack = Stack(512, 8, 8, 2048, 250)
    filters: int = 64
    code_dim: int = 256
    codebooks: int = 32  # stored; 8 are used
    kernel: int = 7
    residual_kernel: int = 3
    last_kernel: int = 3
    compress: int = 2


@dataclass(frozen=True)
class Geometry:
    temporal: Stack = Stack(4096, 32, 32, 11264, 3000)
    depth: Stack = Stack(1024, 6, 16, 2816, 8)
    text_card: int = 32_000
    depth_steps: int = 16  # stored; 8 are used
    takes_persona: bool = True
    silence_ms: int = SILENCE_MS  # our own key: how long this model's callers may pause within a turn
    mimi: MimiGeometry = field(default_factory=MimiGeometry)


# Keys that choose an architecture, with the values that we implement.
_LM_FIXED: dict[str, list[Any]] = {
    "model_type": ["personaplex", "moshi"],
    "n_q": [16],
    "dep_q": [8, 16],
    "card": [CARD],
    "delays": [DELAYS.tolist()],
    "existing_text_padding_id": [3],
    "existing_text_end_padding_id": [0],
    "causal": [True],
    "layer_scale": [None],
    "gating": ["silu"],
    "norm": ["rms_norm_f32"],
    "positional_embedding": ["rope"],
    "kv_repeat": [1],
    "cross_attention": [False],
    "conditioners": [None, {}],
    "demux_second_stream": [False],
    "extra_heads_num_heads": [0],
    "quantize": [False],
    "depformer_causal": [True],
    "depformer_context": [None, 8, 16],
    "depformer_layer_scale": [None],
    "depformer_multi_linear": [True],
    "depformer_gating": ["silu"],
    "depformer_norm": [None, "rms_norm_f32"],
    "depformer_pos_emb": ["none"],
    "depformer_weights_per_step": [True],
    "depformer_weights_per_step_schedule": [None],
    "depformer_low_rank_embeddings": [None],
}
_MIMI_FIXED: dict[str, list[Any]] = {
    "sample_rate": [24_000],
    "channels": [1],
    "frame_rate": [12.5],
    "seanet.causal": [True],
    "seanet.n_residual_layers": [1],
    "seanet.activation": ["ELU"],
    "seanet.norm": ["none"],
    "seanet.pad_mode": ["constant"],
    "seanet.ratios": [[8, 6, 5, 4]],
    "seanet.true_skip": [True],
    "quantizer.bins": [CARD],
    "transformer.causal": [True],
    "transformer.gating": ["none"],
    "transformer.norm": ["layer_norm"],
    "transformer.positional_embedding": ["rope"],
}


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise DuplexError("invalid_file", f"{path} is over 1 MiB, which is too large for a configuration.")
        data = path.read_bytes()
        loaded = json.loads(data)
    except OSError as error:
        raise DuplexError("invalid_file", f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise damaged_file(path, "is not UTF-8 or UTF-16 text", "invalid_file") from None
    except (ValueError, RecursionError) as error:
        if not data.strip():
            raise damaged_file(path, "is empty", "invalid_file") from None
        raise damaged_file(path, f"is not valid JSON ({error})") from None
    if not isinstance(loaded, dict):
        raise DuplexError("invalid_model", f"{path} must hold a JSON object.")
    return loaded


class ConfigFile:
    """A JSON file's keys, with nested ones joined by dots. A missing file has none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        loaded = _read_json_object(path) if path else {}
        self.keys: dict[str, Any] = dict(loaded)
        for outer, section in loaded.items():
            if isinstance(section, dict):
                self.keys.update({f"{outer}.{key}": value for key, value in section.items()})

    @property
    def model_type(self) -> object:
        return self.keys.get("model_type")

    def file_name(self, key: str) -> str | None:
        name = self.keys.get(key)
        if name is not None and not isinstance(name, str):
            raise self._refusal(key, "it must be a file's name")
        return name

    def require(self, fixed: Mapping[str, list[Any]]) -> None:
        for key, allowed in fixed.items():
            if key in self.keys and self.keys[key] not in allowed:
                raise self._refusal(key, f"Duplex implements only {' or '.join(map(json.dumps, allowed))}")

    def number(self, key: str, default: float) -> float:
        value = self.keys.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 2**31:
            raise self._refusal(key, "it must be a positive number")
        return value

    def size(self, key: str, default: int) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise self._refusal(key, "it must be a whole number")
        return int(value)

    def heads(self, key: str, default: int, dim: int) -> int:
        heads = self.size(key, default)
        if dim % (2 * heads):
            raise self._refusal(key, f"a width of {dim} does not split into that many heads of even size")
        return heads

    def _refusal(self, key: str, why: str) -> DuplexError:
        return DuplexError("invalid_model", f"{self._path} sets {key} to {json.dumps(self.keys.get(key))}, but {why}.")


def _gated_width(dim: int, configured: int) -> int:
    """Kyutai shrinks a gated layer, so that its three matrices weigh as much as a plain layer's two."""
    return 21 * dim // 8 if configured == 4 * dim else 2 * configured // 3


def read_geometry(config: ConfigFile, mimi: MimiGeometry, stores_user_steps: bool) -> Geometry:
    """`stores_user_steps` says whether the weights have 16 depth steps, as PersonaPlex's do."""
    config.require(_LM_FIXED)
    is_personaplex = config.model_type == "personaplex" or stores_user_steps
    dim, depth_dim = config.size("dim", 4096), config.size("depformer_dim", 1024)
    hidden_scale = config.number("hidden_scale", 4.125)
    return Geometry(
        temporal=Stack(
            dim,
            config.size("num_layers", 32),
            config.heads("num_heads", 32, dim),
            _gated_width(dim, int(hidden_scale * dim)),
            config.size("context", 3000),
            config.number("max_period", 10_000),
        ),
        depth=Stack(
            depth_dim,
            config.size("depformer_num_layers", 6),
            config.heads("depformer_num_heads", 16, depth_dim),
            _gated_width(depth_dim, config.size("depformer_dim_feedforward", int(hidden_scale * depth_dim))),
            context=8,
        ),
        text_card=config.size("text_card", 32_000),
        depth_steps=16 if stores_user_steps else config.size("dep_q", 16 if is_personaplex else 8),
        takes_persona=is_personaplex,
        silence_ms=config.size("silence_ms", SILENCE_MS),
        mimi=mimi,
    )


def read_mimi_geometry(config: ConfigFile) -> MimiGeometry:
    config.require(_MIMI_FIXED)
    dim = config.size("seanet.dimension", 512)
    return MimiGeometry(
        transformer=Stack(
            dim,
            config.size("transformer.num_layers", 8),
            config.heads("transformer.num_heads", 8, dim),
            config.size("transformer.dim_feedforward", 2048),
            config.size("transformer.context", 250),
            config.number("transformer.max_period", 10_000),
        ),
        filters=config.size("seanet.n_filters", 64),
        code_dim=config.size("quantizer.dimension", 256),
        codebooks=max(CODES, config.size("quantizer.n_q", 32)),
        kernel=config.size("seanet.kernel_size", 7),
        residual_kernel=config.size("seanet.residual_kernel_size", 3),
        last_kernel=config.size("seanet.last_kernel_size", 3),
        compress=config.size("seanet.compress", 2),
    )
