import mmap
from pathlib import Path

import numpy as np
import pytest

from duplex.models import huge_pages as module
from duplex.models.huge_pages import HUGE_PAGE, MADV_COLLAPSE, MIN_BYTES, huge_pages


def huge_bytes():
    return int(Path("/proc/self/smaps_rollup").read_text().split("AnonHugePages:")[1].split()[0]) * 1024


def filled(size):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    np.frombuffer(memory, np.uint8).fill(7)
    return memory


@pytest.fixture(autouse=True)
def kernel_support():
    if not module._on_request():
        pytest.skip("this system does not give huge pages on request")
    try:
        filled(4 * HUGE_PAGE).madvise(MADV_COLLAPSE)
    except OSError:
        pytest.skip("this kernel cannot move memory onto huge pages")


def test_what_was_loaded_moves_to_huge_pages_unchanged():
    before = huge_bytes()
    with huge_pages():
        weights = filled(2 * MIN_BYTES)
    assert huge_bytes() - before > MIN_BYTES
    assert (np.frombuffer(weights, np.uint8) == 7).all()


def test_a_system_that_wants_no_huge_pages_gets_none(tmp_path, monkeypatch):
    (tmp_path / "policy").write_text("always madvise [never]\n")
    monkeypatch.setattr(module, "POLICY", tmp_path / "policy")
    before = huge_bytes()
    with huge_pages():
        weights = filled(2 * MIN_BYTES)
    assert huge_bytes() - before < len(weights) / 4
