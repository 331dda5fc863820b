"""Which pages are on the device, which are parked, and which are shared.

A `turn` call's pages are only a cache of its tape, so they can also be nowhere.
"""

from collections.abc import Callable

from duplex.cache.pages import PAGE, PagePool
from duplex.prefill.prefix import MAX_PREFIX_PAGES, PrefixCache
from duplex.scheduler.job import Capacity, Job, Move


class Residency:
    """Keeps one promise: the jobs' claims never add up to more than the device's pages.

    A shared page counts in the claim of each job that holds it, so the pages in use are never more than the claims.
    Within its claim a job therefore always gets a page, at worst by evicting a persona that no call holds.
    """

    def __init__(self, capacity: Capacity, in_runs: bool = True, pinned: Callable[[int], int] | None = None) -> None:
        """`pinned` is told how many host pages are in use, and says how many could be without a wait."""
        self.jobs: list[Job] = []
        self._pinned = pinned or (lambda used: capacity.host_pages)
        self.drops, self.may_drop = 0, capacity.may_drop
        self.pool = PagePool(capacity.pages, in_runs)
        self.host = PagePool(capacity.host_pages)
        self.prefixes = PrefixCache(self.pool, min(capacity.pages // 2, MAX_PREFIX_PAGES))
        # A full page never changes. It keeps its host page while there is room, so parking it again copies nothing.
        self.host_copies: dict[tuple[Job, int], int] = {}

    def unclaimed(self) -> int:
        """Each `claim` is spelt out, since this runs for every call in every step."""
        return self.pool.size - sum([max(job.reserved or 0, len(job.table.pages) - job.parked) for job in self.jobs])

    @property
    def host_is_full(self) -> bool:
        return not (self.host.free or self.host_copies)

    def _host_page(self) -> int | None:
        """None if the host is full, or has yet to pin more."""
        used = self.host.size - self.host.free
        if used < self._pinned(used):
            return self.host.allocate()
        return self.host_copies.popitem()[1] if self.host_copies else None

    def _allocate(self, after: int, *vacated: int) -> int:
        if not self.pool.free:
            self.prefixes.evict()
        return self.pool.allocate(*vacated, *([after + 1] if after > 0 else []))

    def grow(self, job: Job, count: int) -> None:
        """Give a resident job the pages for `count` more positions, and free those that have slid out of view."""
        pages = job.table.pages
        vacated = self.slide(job) if job.table.room(len(pages)) < count else []
        for _ in range(job.table.missing(count)):
            pages.append(self._allocate(pages[-1] if pages else 0, *vacated))

    def slide(self, job: Job) -> list[int]:
        vacated = job.table.slide()
        for page in vacated:
            self._release(job, page)
        return vacated

    def share_prefix(self, job: Job, most_pages: int) -> None:
        """Take the job's next pages from the prefix cache, for as long as it has them."""
        table, keys = job.table, job.prefix_keys
        while len(table.pages) < min(len(keys), most_pages) and table.length == len(table.pages) * PAGE:
            page = self.prefixes.share(keys[len(table.pages)])
            if page is None or job.backlog is None:
                break
            table.pages.append(page)
            table.length += PAGE
            job.backlog.skip(PAGE)

    def publish_prefix(self, job: Job) -> None:
        table = job.table
        if not table.skipped and not job.parked:
            self.prefixes.publish(job.prefix_keys, table.pages[: table.length // PAGE])

    def copies_to_park(self, job: Job, count: int) -> int:
        """How many of the next `count` pages to be parked have no copy in host memory."""
        resident = job.table.pages[: job.resident]
        return sum((job, page) not in self.host_copies for page in resident[max(0, len(resident) - count) :])

    def park(self, job: Job, count: int, most_copies: int) -> list[Move]:
        """Park up to `count` pages, the last first, since the first are the ones most likely shared."""
        moves: list[Move] = []
        for index in reversed(range(max(0, job.resident - count), job.resident)):
            page = job.table.pages[index]
            host_page = self.host_copies.pop((job, page), None)
            if host_page is None:
                if len(moves) == most_copies or (host_page := self._host_page()) is None:
                    break
                moves.append(Move(page, host_page, to_host=True))
            self.pool.release(page)
            job.table.pages[index] = -host_page
            job.parked += 1
        return moves

    def restore(self, job: Job, count: int) -> list[Move]:
        moves, pages = [], job.table.pages
        for _ in range(min(count, job.parked)):
            index = job.resident
            page, host_page = self._allocate(pages[index - 1] if index else 0), -pages[index]
            moves.append(Move(page, host_page, to_host=False))
            if (index + job.table.skipped + 1) * PAGE <= job.table.length:
                self.host_copies[job, page] = host_page
            else:
                self.host.release(host_page)
            pages[index] = page
            job.parked -= 1
        return moves

    def drop(self, job: Job) -> None:
        """Give up all of its pages. It loses nothing but the time to prefill them again."""
        assert job.backlog
        waiting = job.to_prefill - job.dropped
        self.release(job)
        job.backlog.rewind()
        job.dropped = max(0, job.to_prefill - max(0, waiting))
        self.drops += 1

    def release(self, job: Job) -> None:
        """Empty the job's table."""
        for page in job.table.pages:
            self._release(job, page) if page > 0 else self.host.release(-page)
        job.table.pages.clear()
        job.table.length = job.table.skipped = job.parked = job.dropped = 0

    def _release(self, job: Job, page: int) -> None:
        self.pool.release(page)
        if host_page := self.host_copies.pop((job, page), None):
            self.host.release(host_page)
