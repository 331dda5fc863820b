"""A model's 4-bit matrices, calibrated on speech the first time that they are wanted, and then kept in a file."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from duplex.frames import Said
from duplex.kernels import twins
from duplex.kernels.calibrate import WideLayer, calibrate_layer
from duplex.kernels.ops import PLAIN
from duplex.kernels.quantize import GROUP, Int4Matrix
from duplex.models.personaplex.attention import RotaryAttention
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.linear import int4_group
from duplex.models.personaplex.lm import TEMPORAL_EMBEDDINGS
from duplex.models.personaplex.lora import Adapters
from duplex.models.personaplex.shapes import lm_layout
from duplex.models.personaplex.text import Tokenizer, text_stream
from duplex.models.personaplex.weights import Weights
from duplex.prefill.columns import AGENT, TEXT, initial_frame, to_columns
from duplex.prefill.persona import DEFAULT_PROMPT, build_persona, voice_from_codes, wrap_prompt
from duplex.system.progress import progress_bar

VERSION = "1"  # of the file
SPEECH = Path(__file__).with_name("calibration.npz")  # from training/calibration.py
VOICE_FRAMES = 50
ROUNDED = ("self_attn.in_proj_weight", "self_attn.out_proj.weight", "gating.linear_in.weight")

log = logging.getLogger("duplex")


def calibrated_matrices(geometry: Geometry, weights: Weights, tokenizer: Tokenizer) -> dict[str, Int4Matrix]:
    """By their names in the checkpoint, on the weights' device."""
    if geometry.temporal.dim % GROUP:  # such a model's matrices keep 8 bits
        return {}
    group = int4_group(weights.device.type == "cpu")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "duplex")
    folder = Path(os.environ.get("DUPLEX_CACHE_DIR") or usual)
    path = folder / f"int4-{_fingerprint(geometry, weights)}-{group}.safetensors"
    if (tensors := _read(path)) is None:
        log.warning("Calibrating 4-bit weights on speech. This is done once, and kept in %s.", path)
        tensors = _calibrate(geometry, weights, tokenizer, group)
        _write(path, tensors)
    names = {key.rpartition(":")[0] for key in tensors}
    return {
        name: Int4Matrix(*(tensors.pop(f"{name}:{part}").to(weights.device) for part in Int4Matrix._fields))
        for name in sorted(names)
    }


def _fingerprint(geometry: Geometry, weights: Weights) -> str:
    """Of the weights as they are read, with any merged adapter. Hashing their rows' sums costs only the reading."""
    running = hashlib.sha256(repr((geometry.temporal, weights.dtype)).encode())
    names = [name for name in lm_layout(geometry) if name.startswith("transformer.") or name in TEMPORAL_EMBEDDINGS]
    with progress_bar("Reading the weights", len(names), " tensors") as advance:
        for name in names:
            bits = weights[name].view(torch.int16)  # whole numbers add up the same on any device
            running.update(b"".join(bits.sum(side, dtype=torch.int32).cpu().numpy().tobytes() for side in (0, -1)))
            advance(1)
    return running.hexdigest()[:24]


def _read(path: Path) -> dict[str, Tensor] | None:
    """A file that is missing, cut short or of another version is simply made again."""
    try:
        with safe_open(path, "pt") as file:
            return load_file(path) if (file.metadata() or {}).get("version") == VERSION else None
    except (OSError, SafetensorError):
        return None


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as aside:  # another server may be reading it
            save_file(tensors, unfinished := Path(aside, path.name), {"version": VERSION})
            unfinished.replace(path)
    except (OSError, SafetensorError) as error:
        log.warning("Cannot keep %s (%s), so every start will calibrate. Set DUPLEX_CACHE_DIR.", path, error)


def _calibrate(geometry: Geometry, weights: Weights, tokenizer: Tokenizer, group: int) -> dict[str, Tensor]:
    """Only one layer's weights are on the device at a time, beside the conversations' activations."""
    stack, tensors = geometry.temporal, dict[str, Tensor]()
    streams = _embedded(_conversations(geometry, tokenizer), weights)
    turns = RotaryAttention(stack, weights.device).turns(torch.arange(len(streams[0]), device=weights.device))
    attend = partial(_attend, torch.view_as_complex(turns[:, 0].contiguous()), stack.heads)

    def norm(name: str) -> partial[Tensor]:
        alpha = weights[name].flatten().float()
        return partial(F.rms_norm, normalized_shape=alpha.shape, weight=alpha, eps=twins.NORM_EPSILON)

    with progress_bar("Calibrating", stack.layers, " layers") as advance:
        for layer in (f"transformer.layers.{index}" for index in range(stack.layers)):
            qkv, out, gate_up, down = (weights[f"{layer}.{name}"] for name in (*ROUNDED, "gating.linear_out.weight"))
            wide = WideLayer(
                norm(f"{layer}.norm1.alpha"), qkv, attend, out, norm(f"{layer}.norm2.alpha"), gate_up, down
            )
            for name, matrix in zip(ROUNDED, calibrate_layer(wide, streams, group), strict=True):
                tensors |= {f"{layer}.{name}:{part}": tensor.cpu() for part, tensor in matrix._asdict().items()}
            advance(1)
    return tensors


def _conversations(geometry: Geometry, tokenizer: Tokenizer) -> list[Tensor]:
    """Each one's columns, as a call has them: from position 0, with a persona if the model takes one."""
    with np.load(SPEECH) as file:
        all_codes, words = file["codes"].astype(np.int64), file["words"].tolist()
    conversations, initial = [], initial_frame(geometry.text_card)
    for number, codes in enumerate(all_codes):
        said = [Said(frame, word, True) for owner, frame, word in words if owner == number]
        frames = np.insert(codes, TEXT, text_stream(tokenizer, said, len(codes), geometry.text_card), 1)
        if geometry.takes_persona:
            voice = voice_from_codes(frames[said[0].frame :, AGENT][:VOICE_FRAMES])
            frames = np.vstack([build_persona(voice, tokenizer.encode(wrap_prompt(DEFAULT_PROMPT))).frames, frames])
        columns = to_columns(np.vstack([initial, initial, frames[1:]]))
        conversations.append(torch.from_numpy(columns[: geometry.temporal.context]))
    return conversations


def _embedded(conversations: Sequence[Tensor], weights: Weights) -> list[Tensor]:
    embed = Adapters({}, weights.dtype, weights.device).embeddings(weights, TEMPORAL_EMBEDDINGS)
    return [embed(PLAIN, columns.to(weights.device)).float() for columns in conversations]


def _attend(turns: Tensor, heads: int, qkv: Tensor) -> Tensor:
    """Causal attention over one whole conversation, with no cache."""
    parts = qkv.view(len(qkv), 3, heads, -1).permute(1, 2, 0, 3)  # [3, heads, tokens, head_dim]
    pairs = torch.view_as_complex(parts[:2].unflatten(-1, (-1, 2)).contiguous())
    queries, keys = torch.view_as_real(pairs * turns).flatten(-2)
    mixed = F.scaled_dot_product_attention(queries[None], keys[None], parts[2:], is_causal=True)
    return mixed[0].transpose(0, 1).flatten(1)
