"""Host memory for the pages of parked calls."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

SLAB_BYTES = 2**27  # a power of two, since PyTorch rounds each pinned allocation up to one
SLABS_AHEAD = 16  # kept ready beyond those in use: enough to park the longest call

log = logging.getLogger("duplex")


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Memory that `device` can copy to and from while it computes. A CPU needs nothing special."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8)
    with torch.cuda.device(device):  # or this thread would start a CUDA context on GPU 0
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


class HostPages:
    """Pages 1..pages, of `page_bytes` each, cut from slabs that a background thread pins a little ahead of need.

    If the system refuses to pin more, later slabs are ordinary memory: slower to copy, and just as right.
    """

    def __init__(self, pages: int, page_bytes: int, device: torch.device) -> None:
        self._page_bytes, self._device = page_bytes, device
        self._per_slab = max(1, min(pages, SLAB_BYTES // page_bytes))
        self._most_slabs = -(-pages // self._per_slab)
        self._slabs: list[Future[Tensor]] = []
        self._pages, self._ready_slabs = pages, 0
        self._refused = False
        self._pinner = ThreadPoolExecutor(1, "duplex-pin")
        self._request_slabs(SLABS_AHEAD)

    def ready(self, used: int) -> int:
        """How many of the first pages can be had without waiting. It also pins some way beyond the first `used`."""
        self._request_slabs(used // self._per_slab + 1 + SLABS_AHEAD)
        while self._ready_slabs < len(self._slabs) and self._slabs[self._ready_slabs].done():
            self._ready_slabs += 1
        return min(self._pages, self._ready_slabs * self._per_slab)

    def __getitem__(self, page: int) -> Tensor:
        slab, index = divmod(page - 1, self._per_slab)
        self._request_slabs(slab + 1)
        return self._slabs[slab].result().view(self._per_slab, -1)[index]

    def _request_slabs(self, count: int) -> None:
        while len(self._slabs) < min(count, self._most_slabs):
            self._slabs.append(self._pinner.submit(self._allocate, len(self._slabs)))

    def _allocate(self, slab: int) -> Tensor:
        size = self._per_slab * self._page_bytes
        if not self._refused:
            try:
                return pinned_bytes(size, self._device)
            except RuntimeError:
                self._refused = True
                log.warning(
                    "The host would pin only %.1f GB for parked calls. Calls parked beyond that will resume more "
                    "slowly. To avoid it, lower host_cache_gb.",
                    slab * size / 1e9,
                    exc_info=True,
                )
        return torch.empty(size, dtype=torch.uint8)
