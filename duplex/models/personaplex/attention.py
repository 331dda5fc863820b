"""Self-attention with rotary positions (RoPE) over a paged cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from duplex.cache.store import LayerCache
from duplex.kernels.ops import Kernels
from duplex.models.personaplex.geometry import Stack


class Placement(NamedTuple):
    """Where a batch of tokens sits in its calls, and in the cache."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where each token's key and value go
    tables: Tensor  # [sequences, width]
    spans: Tensor  # [sequences, 6], as `paged_attention` takes them
    longest: int  # the most tokens in any span
    contexts: Tensor | None = None  # [tokens], where calls may have shorter windows than the model's


class RotaryAttention:
    """Shared by the layers of one transformer."""

    def __init__(self, stack: Stack, device: torch.device) -> None:
        self._stack = stack
        # Angles are float64, or their error would grow with the length of the call.
        exponents = torch.arange(0, stack.head_dim, 2, dtype=torch.float64, device=device) / stack.head_dim
        self._frequencies = stack.max_period**-exponents

    def turns(self, positions: Tensor, contexts: Tensor | None = None) -> Tensor:
        """[tokens] -> [tokens, 2, head_dim / 2, 2]: cosines and sines for the true position and the pinned one.

        Pinned keys never leave the window, so they are scored by a query that stops at the window's last position.
        """
        stopped = positions.clamp(max=self._stack.context - 1) if contexts is None else positions.minimum(contexts - 1)
        both = torch.stack([positions, stopped], 1)
        angles = both[..., None] * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], -1).float()

    def write(self, ops: Kernels, qkv: Tensor, turns: Tensor, place: Placement, cache: LayerCache) -> Tensor:
        """Cache the keys and values in `qkv`, [tokens, 3 * dim]. Returns the true and the pinned queries."""
        return ops.rope_write(qkv.view(len(qkv), 3, self._stack.heads, -1), turns, place.slots, *cache)

    def read(self, ops: Kernels, queries: Tensor, place: Placement, cache: LayerCache) -> Tensor:
        """The queries from `write` -> [tokens, dim]"""
        context = self._stack.context
        mixed = ops.paged_attention(queries[0], queries[1], *cache, place.tables, place.spans, context, place.longest)
        return mixed.flatten(1)
