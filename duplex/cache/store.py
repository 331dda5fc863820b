"""The tensors that hold keys and values, in the layout that attention reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from duplex.cache.pages import PAGE


class LayerCache(NamedTuple):
    keys: Tensor  # [heads, slots, head_dim]; page p is slots p * PAGE onwards
    values: Tensor
    key_scales: Tensor | None  # [heads, slots], for an int8 cache
    value_scales: Tensor | None


def page_bytes(layers: int, heads: int, head_dim: int, dtype: torch.dtype) -> int:
    scale_bytes = 4 if dtype == torch.int8 else 0
    return layers * 2 * heads * PAGE * (head_dim * dtype.itemsize + scale_bytes)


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
        dtype: torch.dtype,
        device: torch.device,
        host_pages: int = 0,
    ) -> None:
        shape = (layers, 2, heads, (pages + 1) * PAGE)
        data = torch.empty(*shape, head_dim, dtype=dtype, device=device)
        scales = torch.empty(shape, device=device) if dtype == torch.int8 else None
        self.layers = [
            LayerCache(data[i, 0], data[i, 1], *((None, None) if scales is None else (scales[i, 0], scales[i, 1])))
            for i in range(layers)
        ]
        self._tensors = [data] if scales is None else [data, scales]
        # One allocation a page, since PyTorch rounds each pinned allocation up to a power of two.
        self._host = {
            page: [torch.empty(t.shape, dtype=t.dtype, pin_memory=device.type == "cuda") for t in self._page(0)]
            for page in range(1, host_pages + 1)
        }

    def _page(self, page: int) -> list[Tensor]:
        return [tensor.narrow(3, page * PAGE, PAGE) for tensor in self._tensors]

    def park(self, page: int, host_page: int) -> None:
        for source, target in zip(self._page(page), self._host[host_page], strict=True):
            target.copy_(source, non_blocking=True)

    def restore(self, page: int, host_page: int) -> None:
        for source, target in zip(self._host[host_page], self._page(page), strict=True):
            target.copy_(source, non_blocking=True)
