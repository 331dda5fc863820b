"""The tensors that hold keys and values, in the layout that attention reads."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from duplex.cache.formats import CacheFormat
from duplex.cache.host import HostPages
from duplex.cache.pages import PAGE


class RowCopier(Protocol):
    """The one operator that the store needs from a set of kernels."""

    @property
    def copy_rows(self) -> Callable[[Tensor, Tensor], Tensor]: ...


class LayerCache(NamedTuple):
    keys: Tensor  # [heads, slots, items]; page p is slots p * PAGE onwards
    values: Tensor
    key_scales: Tensor | None  # [heads, slots], for a quantised cache
    value_scales: Tensor | None


def page_bytes(layers: int, heads: int, head_dim: int, cache_format: CacheFormat) -> int:
    return layers * 2 * heads * PAGE * cache_format.row_bytes(head_dim)


class PageStore:
    """Pages 0..pages on the device, and pages 1..host_pages in host memory for parked calls.

    Nothing is cleared: attention never reads a slot that its call has not written.
    """

    def __init__(
        self,
        layers: int,
        heads: int,
        head_dim: int,
        pages: int,
        cache_format: CacheFormat,
        device: torch.device,
        host_pages: int = 0,
    ) -> None:
        self.format, self.pages = cache_format, pages
        shape = (layers, 2, heads, (pages + 1) * PAGE)
        data = torch.empty(*shape, head_dim // cache_format.values_per_item, dtype=cache_format.dtype, device=device)
        scales = torch.empty(shape, device=device) if cache_format.scaled else None
        self.layers = [
            LayerCache(data[i, 0], data[i, 1], *((None, None) if scales is None else (scales[i, 0], scales[i, 1])))
            for i in range(layers)
        ]
        # Each tensor as [rows, pages, one page's share of a row].
        self.paged = [t.view(layers * 2 * heads, pages + 1, -1) for t in (data, scales) if t is not None]
        # A page is gathered into one buffer, so that it crosses to the host in one copy.
        sizes = [t[:, 0].numel() * t.itemsize for t in self.paged]
        self._staging = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        self._staged = [
            part.view(t.dtype).view(len(t), -1) for part, t in zip(self._staging.split(sizes), self.paged, strict=True)
        ]
        self.host = HostPages(host_pages, sum(sizes), device)

    def park(self, ops: RowCopier, page: int, host_page: int) -> None:
        for paged, staged in zip(self.paged, self._staged, strict=True):
            ops.copy_rows(staged, paged[:, page])
        self.host[host_page].copy_(self._staging, non_blocking=True)

    def restore(self, ops: RowCopier, page: int, host_page: int) -> None:
        self._staging.copy_(self.host[host_page], non_blocking=True)
        for paged, staged in zip(self.paged, self._staged, strict=True):
            ops.copy_rows(paged[:, page], staged)
