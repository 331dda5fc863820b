"""Reads weights a tensor at a time, after checking every name and shape in the file."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from duplex.errors import DuplexError
from duplex.models.personaplex.shapes import Layout, Stored
from duplex.system.hub import damaged_file

_OLD_NAMES = {
    "inited": "_initialized",
    "cluster_size": "cluster_usage",
    "embed_avg": "embedding_sum",
    "embed_sum": "embedding_sum",
}
_SPLIT_ATTENTION = re.compile(r"(.+)\.(in|out)_projs\.(\d+)\.weight")


class Source(Protocol):
    def check(self, layout: Layout) -> None: ...

    def read(self, name: str, stored: Stored, dtype: torch.dtype, device: torch.device) -> Tensor: ...


def check_shapes(
    found: Mapping[str, Sequence[int]],
    layout: Layout,
    origin: object,
    advice: str = "Check that the file and config.json belong together.",
) -> None:
    problems = [f"{name} is missing" for name in layout if name not in found]
    for name, shape in found.items():
        if name not in layout:
            problems.append(f"{name} is not part of this architecture")
        elif tuple(shape) != layout[name].shape:
            problems.append(f"{name} has shape {list(shape)} instead of {list(layout[name].shape)}")
    if problems:
        more = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
        raise DuplexError("invalid_model", f"In {origin}, {'; '.join(problems[:3])}{more}. {advice}")


class WeightFile:
    """A safetensors file, under the names that NVIDIA's checkpoint uses."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safe_open(path, "pt") as file:
                self._raw = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise damaged_file(path, f"is truncated or is not a safetensors file ({error})") from None

        self._parts: dict[str, dict[int, str]] = defaultdict(dict)  # the row blocks of each tensor
        for key in self._raw:
            name, block = self._locate(key)
            self._parts[name][block] = key
        self.shapes = {name: self._joined_shape(parts) for name, parts in self._parts.items()}

    def _locate(self, key: str) -> tuple[str, int]:
        """The tensor that a key in the file belongs to, and which of its row blocks the key holds."""
        if split := _SPLIT_ATTENTION.fullmatch(key):
            joined = "in_proj_weight" if split[2] == "in" else "out_proj.weight"
            return f"{split[1]}.{joined}", int(split[3])
        prefix, dot, last = key.rpartition(".")
        return prefix + dot + _OLD_NAMES.get(last, last), 0

    def _joined_shape(self, parts: dict[int, str]) -> list[int]:
        shapes = [self._raw[key] for key in parts.values()]
        if sorted(parts) != list(range(len(parts))) or any(shape != shapes[0] for shape in shapes):
            raise DuplexError(
                "invalid_model",
                f"In {self._path}, {min(parts.values())} belongs with blocks that are missing or misshapen.",
            )
        return [shapes[0][0] * len(shapes), *shapes[0][1:]] if shapes[0] else []

    def check(self, layout: Layout) -> None:
        check_shapes(self.shapes, layout, self._path)

    def read(self, name: str, stored: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = torch.empty(stored.rows, *stored.shape[1:], dtype=dtype, device=device)
        parts = self._parts[name]
        # The file is mapped afresh for each tensor, so the pages read so far do not stay resident.
        with safe_open(self._path, "pt") as file:
            for index, block in enumerate(tensor.split(stored.shape[0] // len(parts))):
                block.copy_(file.get_slice(parts[index])[: len(block)])
        return tensor


class Weights:
    """Hands each tensor to the network that asks for it. Nothing is kept here, so nothing is held twice."""

    def __init__(self, source: Source, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        source.check(layout)
        self.dtype, self.device = dtype, device
        self._source, self._layout = source, layout
        self.on_read: Callable[[float], None] = lambda size: None

    def __getitem__(self, name: str) -> Tensor:
        stored = self._layout[name]
        tensor = self._source.read(name, stored, self.dtype, self.device)
        self.on_read(stored.used_size)
        return tensor
