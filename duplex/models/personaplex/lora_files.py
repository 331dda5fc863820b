"""LoRA adapters as kyutai-labs/moshi-finetune and its forks save them.

An adapter stands for `weight + lora_scaling * lora_B @ lora_A` in each matrix of the language model that was trained.
Each depth step has factors of its own. If it was trained with `ft_embed`, it also holds whole embedding tables, which
replace the model's.
"""

import dataclasses
import logging
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from duplex.errors import DuplexError
from duplex.kernels.quantize import row_blocks
from duplex.models.applicable import WEIGHT_SUFFIXES
from duplex.models.personaplex.geometry import ConfigFile, Geometry
from duplex.models.personaplex.repository import OTHER_REPOSITORY, Folder, HubRepository
from duplex.models.personaplex.shapes import Layout, Stored, lm_layout
from duplex.models.personaplex.weights import Source, WeightFile, check_shapes
from duplex.prefill.columns import CODES
from duplex.system.hub import is_hub_name

ADAPTER_FILE, MERGED_FILE, CONFIG_FILE = "lora.safetensors", "consolidated.safetensors", "config.json"
DEFAULT_SCALING = 2.0  # in both moshi and moshi-finetune

log = logging.getLogger("duplex")


class SavedAdapter:
    """An adapter's two files. Finding them needs no model, so a wrong path is reported before any long download."""

    def __init__(self, path: Path, config: ConfigFile) -> None:
        self.path, self.config, self.file = path, config, WeightFile(path)


def find_adapter(place: str) -> SavedAdapter:
    """`place` is a folder, a hub name, a weight file, or hf://owner/repo/file."""
    path = Path(place).expanduser()
    if found := OTHER_REPOSITORY.fullmatch(place):
        hub, file = HubRepository(found[1], [found[2]]), PurePosixPath(found[2])
        return SavedAdapter(hub.required(str(file)), ConfigFile(hub.optional(str(file.with_name(CONFIG_FILE)))))
    if path.is_file():
        return SavedAdapter(path, ConfigFile(Folder(path.parent).optional(CONFIG_FILE)))
    if path.is_dir():
        inner = path / "consolidated"  # a checkpoint's folder holds nothing else
        return _adapter_in(Folder(inner if inner.is_dir() else path))
    if is_hub_name(place) and not place.endswith(WEIGHT_SUFFIXES) and not path.parent.is_dir():
        return _adapter_in(HubRepository(place, (CONFIG_FILE, ADAPTER_FILE)))
    raise DuplexError("invalid_model", f"The adapter {place} is missing. Give a folder, a file or a hub name.")


def _adapter_in(repository: Folder | HubRepository) -> SavedAdapter:
    config = ConfigFile(repository.optional(CONFIG_FILE))
    if named := config.file_name("lora_name"):
        return SavedAdapter(repository.required(named), config)
    if path := repository.optional(ADAPTER_FILE):
        return SavedAdapter(path, config)
    advice = "Name a checkpoint that moshi-finetune saved, such as checkpoints/checkpoint_001000."
    if isinstance(repository, Folder) and repository.optional(MERGED_FILE):
        advice = "It holds a whole model, with any adapter merged in: pass it as --model."
    raise DuplexError("invalid_model", f"{ADAPTER_FILE} is missing from {repository.name}. {advice}")


class Adapter:
    """A saved adapter whose every name and shape has been checked against a model's."""

    def __init__(self, saved: SavedAdapter, geometry: Geometry) -> None:
        self._path, self._file, config = saved.path, saved.file, saved.config
        shapes = self._file.shapes
        factors = [shape for name, shape in shapes.items() if name.endswith(".lora_A.weight")]
        if not factors:
            raise DuplexError("invalid_model", f"{self._path} is not a LoRA adapter: it has no lora_A.weight tensor.")
        self.rank = config.size("lora_rank", min(shape[0] if shape else 1 for shape in factors))
        self._scaling = config.number("lora_scaling", DEFAULT_SCALING)
        # Early releases of moshi kept one attention projection for all depth steps, with their factors stacked.
        self._stacked = any(".in_proj.lora_" in name for name in shapes)
        is_moshis = f"linears.{CODES - 1}.lora_A.weight" in shapes and f"linears.{CODES}.lora_A.weight" not in shapes
        self._steps = CODES if is_moshis else geometry.depth_steps

        self._model = lm_layout(dataclasses.replace(geometry, depth_steps=self._steps))
        self.layout = self._expected()
        check_shapes(shapes, self.layout, self._path, "Check that the adapter was trained on this model.")
        for key, heads in (("num_heads", geometry.temporal.heads), ("depformer_num_heads", geometry.depth.heads)):
            if config.size(key, heads) != heads:  # no shape shows these
                message = f"{self._path} was trained with {key} {config.keys[key]}, and this model has {heads}."
                raise DuplexError("invalid_model", message)

        if "lora_scaling" not in config.keys:
            log.warning("No config gives lora_scaling for %s, so it is taken to be %g.", self._path, DEFAULT_SCALING)
        if self._steps != geometry.depth_steps:
            log.warning("%s has Moshi's %d depth steps. Check that it was trained on this model.", self._path, CODES)

    def _expected(self) -> Layout:
        """A layer may be left out, but not one of its two factors."""
        layout: Layout = {}
        for name, stored in self._model.items():
            if "emb." in name:
                if name in self._file.shapes:
                    layout[name] = stored
            elif len(stored.shape) == 2:
                steps, outputs, inputs = self._blocks(name)
                held = steps if self._stacked else 1  # by one pair of tensors
                for step in range(0, steps, held):
                    used = min(held, CODES) if stored.rows and step < CODES else 0
                    if self.changes(name, step):
                        module = self._module(name, step)
                        layout[f"{module}.lora_A.weight"] = Stored((held * self.rank, inputs), used * self.rank)
                        layout[f"{module}.lora_B.weight"] = Stored((held * outputs, self.rank), used * outputs)
        return layout

    def _blocks(self, name: str) -> tuple[int, int, int]:
        """How many layers the model's matrix `name` holds, and the outputs and inputs of each."""
        steps, (rows, inputs) = self._steps if _is_split_by_step(name) else 1, self._model[name].shape
        return steps, rows // steps, inputs

    def changes(self, name: str, step: int) -> bool:
        return any(f"{self._module(name, step)}.lora_{factor}.weight" in self._file.shapes for factor in "AB")

    def _module(self, name: str, step: int) -> str:
        """What moshi calls the layer that holds a step's share of the model's matrix `name`."""
        module = name.removesuffix("weight")[:-1]
        return f"{module}s.{step}" if module.endswith("_proj") and not self._stacked else module

    def factors(self, name: str, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """[rank, inputs] and [rank, outputs] in float32. The matrix gains `up.T @ down`, which includes the scaling."""
        if not self.changes(name, step):
            _, outputs, inputs = self._blocks(name)
            return torch.zeros(self.rank, inputs, device=device), torch.zeros(self.rank, outputs, device=device)
        module = self._module(name, step)
        down, up = (self.read(f"{module}.lora_{factor}.weight", torch.float32, device) for factor in "AB")
        if self._stacked and _is_split_by_step(name):
            down, up = down.chunk(CODES)[step], up.chunk(CODES)[step]
        return down, up.T * self._scaling

    def read(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = self._file.read(name, self.layout[name], dtype, device)
        if not tensor.isfinite().all():
            message = f"In {self._path}, {name} holds numbers that are not finite. Try an earlier checkpoint."
            raise DuplexError("invalid_model", message)
        return tensor


def _is_split_by_step(name: str) -> bool:
    """Whether the model's matrix is a block of rows for each depth step."""
    return name.startswith("depformer.layers.") and ".self_attn." in name


class Merged:
    """A model's weights with an adapter added in as they are read. Every call gets it, and a step costs no more."""

    def __init__(self, base: Source, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter

    def check(self, layout: Layout) -> None:
        self._base.check(layout)

    def read(self, name: str, stored: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
        if name in self._adapter.layout:  # a tuned embedding table
            return self._adapter.read(name, dtype, device)
        weight = self._base.read(name, stored, dtype, device)
        if weight.dim() == 2 and "emb." not in name:
            for step, matrix in enumerate(weight.chunk(CODES if _is_split_by_step(name) else 1)):
                if not self._adapter.changes(name, step):
                    continue
                down, up = self._adapter.factors(name, step, device)
                for rows, block in row_blocks(matrix):  # in float32, so that the sum is rounded once
                    matrix[rows] = block.addmm_(up.T[rows], down)
        return weight
