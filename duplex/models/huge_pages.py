"""Moves weights in host memory onto huge pages, from which a CPU streams them about a tenth faster.

Where Linux gives huge pages only on request, as Ubuntu's does, neither MKL nor onnxruntime asks, and neither says where
it keeps a matrix. So this asks afterwards, for the memory that loading filled.
"""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
HUGE_PAGE = 2**21
MIN_BYTES = 2**26  # smaller weights stay in the processor's cache
MADV_COLLAPSE = 25  # from Linux 6.1

_ANONYMOUS_MAPPING = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+) kB", re.MULTILINE)


@contextmanager
def huge_pages() -> Iterator[None]:
    """Wrap the loading of weights in this. It changes no contents or addresses, and where it fails nothing is lost."""
    if not _on_request():
        yield
        return
    before = _filled_mappings()
    yield
    after = _filled_mappings()
    if sum(after.values()) - sum(before.values()) < MIN_BYTES:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for (start, end), resident in after.items():
        if resident > before.get((start, end), 0):
            # A page at a time: a longer request stops at the first page that it cannot move.
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                madvise(page, HUGE_PAGE, MADV_COLLAPSE)


def _on_request() -> bool:
    """Under the other policies, memory has huge pages already or the administrator wants none."""
    try:
        return "[madvise]" in POLICY.read_text() and Path("/proc/self/smaps").exists()
    except OSError:
        return False


def _filled_mappings() -> dict[tuple[int, int], int]:
    """The resident bytes of each range of addresses. Sparse ones, such as stacks, are left out: they would grow."""
    found = _ANONYMOUS_MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace"))
    resident = {(int(start, 16), int(end, 16)): int(kilobytes) * 1024 for start, end, kilobytes in found}
    return {(start, end): size for (start, end), size in resident.items() if 4 * size >= end - start}
