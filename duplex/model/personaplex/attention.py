"""Where a batch of tokens sits: in the cache, and on the circle of rotary positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from duplex.cache.store import LayerCache
from duplex.kernels.ops import Kernels
from duplex.model.personaplex.geometry import Stack


class Placement(NamedTuple):
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each token's key and value go
    tables: Tensor  # [sequences, width]
    spans: Tensor  # [sequences, 5], as `paged_attention` takes them
    longest: int


class RotaryAttention:
    """Self-attention over a paged cache, for the layers of one transformer."""

    def __init__(self, stack: Stack, device: torch.device) -> None:
        self._stack = stack
        # Angles are float64, or their error would grow with the length of the call.
        exponents = torch.arange(0, stack.head_dim, 2, dtype=torch.float64, device=device) / stack.head_dim
        self._frequencies = stack.max_period**-exponents

    def turns(self, positions: Tensor) -> Tensor:
        """[tokens] -> [tokens, 2, head_dim / 2, 2]: true and pinned position; cosine and sine."""
        both = torch.stack([positions, positions.clamp(max=self._stack.context - 1)], 1)
        angles = both[..., None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], -1).float()

    def write(self, ops: Kernels, qkv: Tensor, turns: Tensor, place: Placement, cache: LayerCache) -> Tensor:
        """[tokens, 3 * dim] -> the two turned queries"""
        return ops.rope_write(qkv.view(len(qkv), 3, self._stack.heads, -1), turns, place.slots, *cache)

    def read(self, ops: Kernels, queries: Tensor, place: Placement, cache: LayerCache) -> Tensor:
        """The two turned queries -> [tokens, dim]"""
        context = self._stack.context
        mixed = ops.paged_attention(queries[0], queries[1], *cache, place.tables, place.spans, context, place.longest)
        return mixed.flatten(1)
