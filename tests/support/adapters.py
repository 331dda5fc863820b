"""Seeded LoRA adapters in moshi-finetune's format, and the weights that merging them gives."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from duplex.models.personaplex.seeded import GEOMETRIES, seeded_tensor
from duplex.models.personaplex.shapes import lm_layout


def modules_of(name, steps):
    """The layers that hold a matrix in moshi, which has one attention projection for each depth step."""
    if attention := re.fullmatch(r"(.*\.(?:in|out)_proj)[._]weight", name):
        return [f"{attention[1]}s.{step}" for step in range(steps if name.startswith("depformer") else 1)]
    return [name.removesuffix(".weight")]


def factor_shapes(geometry, rank):
    shapes = {}
    for name, (shape, _) in lm_layout(geometry).items():
        if len(shape) == 2 and "emb." not in name:
            for module in (modules := modules_of(name, geometry.depth_steps)):
                shapes[f"{module}.lora_A.weight"] = rank, shape[1]
                shapes[f"{module}.lora_B.weight"] = shape[0] // len(modules), rank
    return shapes


def write_adapter(folder, rank=4, scaling=2.0, tuned=(), geometry=GEOMETRIES["seeded:tiny"], dtype=torch.float32):
    """The folder's name is the seed. `tuned` has the beginnings of the names of the embedding tables to replace."""
    tensors, generator = {}, torch.Generator().manual_seed(sum(folder.name.encode()))
    for name, shape in factor_shapes(geometry, rank).items():
        tensors[name] = torch.randn(shape, generator=generator) * (0.5 / shape[1] ** 0.5)
    for name, (shape, _) in lm_layout(geometry).items():
        if name.startswith(tuned):
            tensors[name] = torch.rand(shape, generator=generator) - 0.5
    folder.mkdir(parents=True)
    save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, folder / "lora.safetensors")
    (folder / "config.json").write_text(json.dumps({"lora": True, "lora_rank": rank, "lora_scaling": scaling}))
    return folder


def edit_adapter(folder, edit):
    """`edit` changes the dict of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "lora.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "lora.safetensors")
    return folder


def write_merged(adapter, path, geometry=GEOMETRIES["seeded:tiny"]):
    """The seeded language model with the adapter in its weights."""
    tuned, weights = load_file(adapter / "lora.safetensors"), {}
    scaling = json.loads((adapter / "config.json").read_text())["lora_scaling"]
    for name, (shape, _) in lm_layout(geometry).items():
        weights[name] = tuned[name].float() if name in tuned else seeded_tensor(name, shape)
        if len(shape) == 2 and "emb." not in name:
            for module, rows in zip(
                modules := modules_of(name, geometry.depth_steps), weights[name].chunk(len(modules)), strict=True
            ):
                if f"{module}.lora_A.weight" in tuned:
                    down, up = (tuned[f"{module}.lora_{factor}.weight"].float() for factor in "AB")
                    rows += scaling * up @ down
    save_file(weights, path)
    return path


EVERY_TABLE = ("text_emb", "emb", "depformer_text_emb", "depformer_emb")


def write_adapters(folder):
    """Three that differ in rank, scaling, dtype and which embeddings they tune, as the `lora` option takes them."""
    return {
        "clinic": write_adapter(folder / "clinic", rank=4, tuned=("emb.3.", "depformer_emb.2.")),
        "boats": write_adapter(folder / "boats", rank=19, scaling=0.7, dtype=torch.bfloat16),
        "french": write_adapter(folder / "french", rank=48, scaling=1.5, tuned=EVERY_TABLE),
    }
