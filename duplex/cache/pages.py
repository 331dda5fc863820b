"""Page bookkeeping. No tensors here, so the scheduler and the simulator use it as it is."""

import functools
from dataclasses import dataclass, field

import numpy as np

from duplex.frames import FRAME_S, Tokens

PAGE = 16  # positions in a page
SCRATCH_PAGE = 0  # padding rows write here, and no call ever holds it


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


@functools.lru_cache(4096)
def window_pages(context: int) -> int:
    """The most pages that one call holds.

    The pinned part and both ends of the window may each fill only part of a page, and one more
    leaves room for a prefill span once the window is full.
    """
    return pages_for(context) + 4 if context else 0


def context_within(most: int, persona_frames: int, window_s: float | None) -> int:
    """The positions that a call keeps in view, if it is to remember only `window_s` of its conversation."""
    return most if window_s is None else min(most, persona_frames + round(window_s / FRAME_S))


class PagePool:
    """Counts references to pages 1..size.

    With `in_runs`, calls lie in a few long runs, which a CPU's attention reads in place with one product each. Without,
    the pages that have ever been used stay as few and as low as they can be.
    """

    def __init__(self, size: int, in_runs: bool = False) -> None:
        self.size, self._in_runs = size, in_runs
        self._free = dict.fromkeys(range(size, 0, -1))  # the last is the next to go
        self._references = [1, *[0] * size, 1]  # with fences, so that every gap has two ends

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, *preferred: int) -> int:
        """For runs, the first free page of `preferred`, or else the middle of the widest gap."""
        if not self._free:
            raise RuntimeError("no free page: the scheduler granted more than the pool holds")
        page = next((page for page in preferred if page in self._free), None) if self._in_runs else None
        if page is None and self._in_runs:
            taken = np.flatnonzero(self._references)
            widest = int(np.diff(taken).argmax())
            page = int(taken[widest] + taken[widest + 1]) // 2
        if page is None:
            page, _ = self._free.popitem()
        self._free.pop(page, None)
        self._references[page] = 1
        return page

    def share(self, page: int) -> None:
        self._references[page] += 1

    def release(self, page: int) -> None:
        if not 0 < page <= self.size or not self._references[page]:
            raise RuntimeError(f"page {page} was released twice")
        self._references[page] -= 1
        if not self._references[page]:
            self._free[page] = None

    def references(self, page: int) -> int:
        return self._references[page]


@dataclass(eq=False)
class PageTable:
    """One call's pages, in order: those that hold pinned positions, then those in the window.

    A page parked in host memory is stored as its negated host page number.
    """

    context: int
    pinned: int = 0  # positions below this stay in view for the whole call
    length: int = 0  # positions written so far
    skipped: int = 0  # pages that have slid out between the pinned ones and the window
    pages: list[int] = field(default_factory=list)

    def missing(self, count: int) -> int:
        """How many pages must be added before `count` more positions can be written."""
        wanted = min(pages_for(self.length + count) - self.skipped, window_pages(self.context))
        return max(0, wanted - len(self.pages))

    def room(self, pages: int) -> int:
        """How many more positions a table of `pages` pages could take before it has to slide."""
        return (min(pages, window_pages(self.context)) + self.skipped) * PAGE - self.length

    def slots(self, count: int) -> Tokens:
        """Where in the store the next `count` positions go."""
        positions = np.arange(self.length, self.length + count)
        first = self.length // PAGE
        pages = np.array(self.pages[first - self.skipped :])
        return np.asarray(pages[positions // PAGE - first] * PAGE + positions % PAGE)

    def slide(self) -> list[int]:
        """Remove and return the pages that no later query can see."""
        start = pages_for(self.pinned)
        oldest_visible = self.length - (self.context - self.pinned) + 1
        count = max(0, oldest_visible // PAGE - start - self.skipped) if self.context else 0
        gone = self.pages[start : start + count]
        del self.pages[start : start + count]
        self.skipped += count
        return gone
