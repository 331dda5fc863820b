"""Persona pages that outlive their call, so that the next call with the same opening can share them."""

from collections import OrderedDict
from collections.abc import Sequence

from duplex.cache.pages import PagePool

MAX_PREFIX_PAGES = 1024


class PrefixCache:
    """Holds one reference to each of at most `limit` pages. A key hashes a page and all that precede it."""

    def __init__(self, pool: PagePool, limit: int) -> None:
        self._pool, self._limit = pool, limit
        self._pages: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self.hits = 0

    def __len__(self) -> int:
        return len(self._pages)

    def share(self, key: bytes) -> int | None:
        """The page for `key` with a new reference on it, if there is one."""
        page = self._pages.get(key)
        if page is not None:
            self._pool.share(page)
            self.hits += 1
        return page

    def publish(self, keys: Sequence[bytes], pages: Sequence[int]) -> None:
        # Last page first, so that a persona is evicted from its end and what remains is still a prefix.
        for key, page in reversed(list(zip(keys, pages, strict=False))):
            if key not in self._pages:
                self._pool.share(page)
                self._pages[key] = page
            self._pages.move_to_end(key)
        while len(self._pages) > self._limit:
            self._pool.release(self._pages.popitem(last=False)[1])

    def evict(self) -> None:
        """Free the least recently used page that no call holds."""
        key = next((key for key, page in self._pages.items() if self._pool.references(page) == 1), None)
        if key is not None:
            self._pool.release(self._pages.pop(key))
