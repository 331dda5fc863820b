"""The cache's formats, and the host memory that parked pages go to."""

import threading

import pytest
import torch

from duplex.cache import host
from duplex.cache.formats import CacheFormat
from duplex.cache.host import HostPages

CPU = torch.device("cpu")
PAGE_BYTES = 1000


def round_trip(bits, rows):
    cache_format = CacheFormat.for_bits(bits, torch.float32)
    stored, scales = cache_format.encode(rows)
    assert CacheFormat.of(stored).dtype == cache_format.dtype
    assert stored.nbytes + scales.nbytes == rows[..., 0].numel() * cache_format.row_bytes(rows.shape[-1])
    return cache_format.rotate(cache_format.read(stored, scales, slice(None), torch.float32))


@pytest.mark.parametrize(("bits", "error"), [(8, 0.007), (4, 0.11)])
def test_a_row_comes_back_close_at_any_size_and_zeros_come_back_as_zeros(bits, error):
    rows = torch.randn(4, 200, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 4, 200)[:, None]
    errors = (round_trip(bits, rows) - rows).norm(dim=-1) / rows.norm(dim=-1)
    assert errors.mean() < error and errors.max() < 2 * error
    assert not round_trip(bits, torch.zeros(1, 1, 128)).any()


def test_one_huge_channel_does_not_erase_the_others_at_4_bits():
    rows = torch.randn(4, 200, 128, generator=torch.Generator().manual_seed(0))
    rows[..., 5] = 40  # unrotated, every other channel would round to 0: an error of 1
    assert (round_trip(4, rows) - rows)[..., 6:].norm() < 0.3 * rows[..., 6:].norm()


@pytest.fixture
def pinned(monkeypatch):
    """The thread of each slab that was pinned. A slab holds four pages, and the twelfth is refused."""
    threads = []

    def pin(size, device):
        threads.append(threading.current_thread())
        if len(threads) >= 12:
            raise RuntimeError("CUDA error: out of memory")
        return torch.empty(size, dtype=torch.uint8)

    monkeypatch.setattr(host, "SLAB_BYTES", 4096)
    monkeypatch.setattr(host, "pinned_bytes", pin)
    return threads


def test_only_a_few_slabs_are_pinned_ahead_of_need_and_in_the_background(pinned, monkeypatch):
    monkeypatch.setattr(host, "SLABS_AHEAD", 3)
    pages = HostPages(1000, PAGE_BYTES, CPU)
    pages.ready(used=5)
    pages._pinner.shutdown()
    assert pages.ready(used=5) == 4 * len(pinned) == 4 * (2 + 3) and threading.current_thread() not in pinned


def test_pages_that_are_still_being_pinned_are_not_offered(monkeypatch):
    may_pin = threading.Event()
    monkeypatch.setattr(
        host, "pinned_bytes", lambda size, device: may_pin.wait() and torch.empty(size, dtype=torch.uint8)
    )
    pages = HostPages(10, PAGE_BYTES, CPU)
    assert pages.ready(used=0) == 0
    may_pin.set()
    assert len(pages[1]) == PAGE_BYTES and pages.ready(used=0) == 10


def test_every_page_still_has_its_own_memory_when_pinning_is_refused(pinned, caplog):
    pages = HostPages(99, PAGE_BYTES, CPU)
    for page in range(1, 100):
        pages[page].fill_(page)
    assert all((pages[page] == page).all() for page in range(1, 100))
    assert len(pinned) == 12 and ["would pin only" in message for message in caplog.messages] == [True]
