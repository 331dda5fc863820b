"""Models made of reproducible noise, for tests and benchmarks that need no download."""

import math
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from duplex.frames import Tokens
from duplex.models.personaplex.geometry import Geometry, MimiGeometry, Stack
from duplex.models.personaplex.shapes import Layout, Stored
from duplex.prefill.columns import CARD, CODES

TOKENIZER = Path(__file__).with_name("seeded_tokenizer.model")
VOICES = tuple(f"{kind}{i}" for kind, n in (("NATF", 4), ("NATM", 4), ("VARF", 5), ("VARM", 5)) for i in range(n))

_TINY_MIMI = MimiGeometry(Stack(64, 2, 2, 128, 24), filters=4, code_dim=32, codebooks=8)
GEOMETRIES = {
    "seeded:tiny": Geometry(Stack(128, 3, 4, 352, 3000), Stack(64, 2, 2, 176, 8), 512, mimi=_TINY_MIMI),
    "seeded:small": Geometry(Stack(1024, 8, 8, 2816, 3000), Stack(256, 6, 4, 704, 8), 512, mimi=_TINY_MIMI),
    "seeded:7b": Geometry(),
}

_RANGES = (  # the first pattern that matches gives the centre and the half-width of a uniform draw
    (r"_initialized$", 1, 0),
    (r"alpha$|norm[12]\.weight$|cluster_usage$", 1, 0.25),
    (r"\.scale$", 0.2, 0.1),
    (r"bias$", 0, 0.002),
    (r"embedding_sum$|emb(\.\d+)?\.weight$", 0, 0.5),
    (r"^encoder\.model\.0\.conv", 0, 4),
    (r"^decoder\.model\.14\.conv", 0, 0.02),
)


def _range(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    for pattern, centre, spread in _RANGES:
        if re.search(pattern, name):
            return centre, spread
    fan_in = 2 * shape[0] if ".convtr." in name and shape[1] > 1 else math.prod(shape[1:])
    return 0, math.sqrt(3 / fan_in)


def seeded_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    centre, spread = _range(name, shape)
    noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    return torch.from_numpy((centre + spread * noise).astype(np.float32))


def seeded_voice(name: str) -> Tokens:
    """Codes for about four seconds of noise, the length of a published voice."""
    return np.random.RandomState(zlib.crc32(name.encode())).randint(0, CARD, (50, CODES), np.int64)


class SeededSource:
    """`on_device` draws with torch's generator: much faster at 7B, but with other values."""

    def __init__(self, on_device: bool = False) -> None:
        self._on_device = on_device

    def check(self, layout: Layout) -> None:
        """Any layout can be drawn."""

    def read(self, name: str, stored: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = torch.empty(stored.rows, *stored.shape[1:], dtype=dtype, device=device)
        if device.type == "meta":
            return tensor
        if not self._on_device:
            return tensor.copy_(seeded_tensor(name, stored.shape)[: stored.rows])
        centre, spread = _range(name, stored.shape)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(centre - spread, centre + spread, generator=generator)
