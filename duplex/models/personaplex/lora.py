"""Many LoRA adapters on the device, so that each token of a batch can take its own.

For each matrix, all adapters' factors are stacked along the rank, like one adapter whose rank is the sum of theirs. A
token keeps only the ranks that its adapter owns. So ranks need no padding, and no shape depends on who is in the batch.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from duplex.kernels.ops import Kernels
from duplex.models.personaplex.linear import Linear
from duplex.models.personaplex.lora_files import Adapter
from duplex.models.personaplex.weights import Weights


class Routing(NamedTuple):
    """Which adapter each token of a pass takes."""

    adapters: Tensor | None = None  # [tokens]: 0 for the base model, and then from 1 in the order of `Adapters.names`
    parts: Sequence[tuple[slice, Tensor]] = ()  # runs of ranks to compute, each with who owns them: [tokens, ranks]


BASE = Routing()


class Factors(NamedTuple):
    """Every adapter's change to one matrix."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [ranks, outputs]

    def add(self, ops: Kernels, y: Tensor, x: Tensor, lora: Routing) -> Tensor:
        """Add to `y`, the base model's product with `x`, in place."""
        for ranks, owned in lora.parts:
            ops.add_lora(y, x, self.down[ranks], self.up[ranks], owned)
        return y


class Projection(NamedTuple):
    """A matrix in any format, and the adapters' changes to it, which are never quantised."""

    base: Linear
    factors: Factors

    def __call__(self, ops: Kernels, x: Tensor, lora: Routing = BASE) -> Tensor:
        return self.factors.add(ops, self.base(ops, x), x, lora)


class Embeddings(NamedTuple):
    """The tables of some streams end to end, and after them the adapters' tuned copies."""

    table: Tensor
    offsets: Tensor  # [streams]: where the base model's tables start
    shifts: Tensor | None  # [1 + adapters, streams]: how much further on each adapter's are, if any has its own

    def __call__(self, ops: Kernels, tokens: Tensor, lora: Routing = BASE) -> Tensor:
        """[tokens, streams] -> [tokens, dim]: the sum over the streams. Token -1 adds nothing."""
        if self.shifts is not None and lora.adapters is not None:
            tokens = tokens + self.shifts[lora.adapters] * (tokens >= 0)
        return ops.embed_sum(self.table, tokens, self.offsets)


class Adapters:
    """Makes the adapters' side of each layer while a network loads, and routes its passes afterwards."""

    def __init__(self, adapters: Mapping[str, Adapter], dtype: torch.dtype, device: torch.device) -> None:
        self.names, self.ranks = tuple(adapters), tuple(adapter.rank for adapter in adapters.values())
        self._adapters, self._dtype, self._device = list(adapters.values()), dtype, device
        self._ends = [0, *itertools.accumulate(self.ranks)]  # of each adapter's ranks
        owners = [number for number, rank in enumerate(self.ranks, 1) for _ in range(rank)]
        self._owners = torch.tensor(owners, dtype=torch.int64, device=device)
        # A graph must launch the same work for every batch, so on a GPU it is the kernel that skips idle ranks.
        self.routes_on_host = device.type == "cpu"

    def factors(self, name: str, step: int = 0) -> Factors:
        """For the model's matrix `name`, or for one depth step's rows of it."""
        pairs = [adapter.factors(name, step, self._device) for adapter in self._adapters]
        down, up = zip(*pairs, strict=True) if pairs else [[torch.empty(0)]] * 2
        return Factors(torch.cat(down).to(self._dtype), torch.cat(up).to(self._dtype).contiguous())

    def embeddings(self, weights: Weights, names: Sequence[str]) -> Embeddings:
        tables = [weights[name] for name in names]
        *offsets, end = 0, *itertools.accumulate(map(len, tables))
        shifts = torch.zeros(1 + len(self.names), len(names), dtype=torch.int64)
        for number, adapter in enumerate(self._adapters, 1):
            for stream, name in enumerate(names):
                if name in adapter.layout:
                    tables.append(adapter.read(name, self._dtype, self._device))
                    shifts[number, stream] = end - offsets[stream]
                    end += len(tables[-1])
        tuned = shifts.to(self._device) if len(tables) > len(names) else None
        return Embeddings(torch.cat(tables), torch.tensor(offsets, device=self._device), tuned)

    def route(self, adapters: Tensor) -> Routing:
        """`adapters` has each token's adapter, as `Routing` numbers them."""
        if not self.names:
            return BASE
        runs = self._runs(adapters) if self.routes_on_host else [slice(None)]
        return Routing(adapters, [(ranks, adapters[:, None] == self._owners[ranks]) for ranks in runs])

    def _runs(self, adapters: Tensor) -> list[slice]:
        """The ranks of the adapters that are in use. Neighbours share a run, since small products are slow."""
        runs: list[slice] = []
        for number in sorted(set(adapters.tolist()) - {0}):
            start, end = self._ends[number - 1 : number + 1]
            runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, end))
        return runs
