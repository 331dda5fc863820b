"""Fair shares of the interpreter, which a server's event loop, its worker and their threads all take turns on.

Each connection has a `Share`. The CPU time of all that is done for it is charged there, on whichever thread. A caller
who has spent more than its share waits at the next `pause()`, so its input is slowed and nobody else's is.
"""

import asyncio
import contextlib
import contextvars
import gc
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from duplex.errors import DuplexError

OWN = 0.1  # of the interpreter's time, for each caller. A live call uses a few hundredths
SPARE = 0.15  # for all who have used up their own, together
OWN_ON_THREADS = 0.01  # no frame waits for that work, so it lives on the spare time, however many callers have some
BURST_S = 0.02
WELCOME = 0.05  # for the opening bursts of all new connections, or a caller could reconnect for a fresh one each time
NEGLIGIBLE_S = 0.0002  # a debt that is not worth a timer
FRESH_S = 0.0003
STRETCH_S = 0.001  # of one caller's work, after which the others get a turn

T = TypeVar("T")


class TokenBucket:
    def __init__(self, per_second: float, burst: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_second, self._burst, self._clock = per_second, burst, clock
        self._left, self._at = burst, clock()

    def spend(self, amount: float) -> float:
        """The seconds until it is no longer overdrawn, or 0."""
        now = self._clock()
        self._left = min(self._burst, self._left + (now - self._at) * self._per_second) - amount
        self._at = now
        return max(0, -self._left / self._per_second)


class Shares:
    """`is_contended` says whether a live call other than that share's is running. If none is, nobody has to wait."""

    def __init__(self, is_contended: Callable[["Share"], bool], clock: Callable[[], float] = time.monotonic) -> None:
        self.is_contended, self.clock = is_contended, clock
        self.spare_from = 0.0  # the spare time is booked until then
        self.welcome = TokenBucket(WELCOME, 5 * BURST_S, clock)
        if _time_collection not in gc.callbacks:
            gc.callbacks.append(_time_collection)


class Share:
    """`with share:` charges the block, which must not await, to it."""

    def __init__(self, shares: Shares) -> None:
        self.spent_s = 0.0
        self.hung_up = asyncio.Event()  # its WebSocket has closed
        self._shares = shares
        self._opening_s = 0 if shares.welcome.spend(0) else BURST_S
        self._covered_s, self._at = self._opening_s, shares.clock()  # what it may have spent by that time

    def charge(self, seconds: float) -> None:
        if self.spent_s < self._opening_s:
            self._shares.welcome.spend(min(seconds, self._opening_s - self.spent_s))
        self.spent_s += seconds

    def delay(self, own: float = OWN) -> float:
        """How long its next work must wait. Meanwhile its own allowance pays, and spare time once its turn comes."""
        shares, now = self._shares, self._shares.clock()
        self._covered_s, self._at = min(self._covered_s + (now - self._at) * own, self.spent_s + BURST_S), now
        debt = self.spent_s - self._covered_s
        if debt < NEGLIGIBLE_S:
            return 0
        if not shares.is_contended(self):
            self._covered_s = self.spent_s
            return 0
        turn_in = max(0, shares.spare_from - now)
        if debt / own <= turn_in:
            return debt / own
        wait = (debt + turn_in * SPARE) / (own + SPARE)
        self._covered_s += (wait - turn_in) * SPARE
        shares.spare_from = now + wait
        return wait

    def __enter__(self) -> None:
        _thread.charging = self
        _thread.began = _thread.charged_until = cpu_time()

    def __exit__(self, *exception: object) -> None:
        _settle()
        _thread.charging = None

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Make this the share of `work`, and of the tasks and sessions that it starts."""
        token = _current.set(self)
        try:
            return await metered(work)
        finally:
            _current.reset(token)


class _ThisThread(threading.local):
    charging: Share | None = None
    began = charged_until = 0.0
    collecting_s = read = read_at = 0.0
    unwanted: Callable[[], bool] | None = None  # of the result that `in_thread` waits for


_thread = _ThisThread()
_current: contextvars.ContextVar[Share | None] = contextvars.ContextVar("share", default=None)


def current_share() -> Share | None:
    return _current.get()


def cpu_time() -> float:
    """This thread's. A full garbage collection falls on whoever happens to be running, so it is left out.

    Its clock takes a system call, and a frame reads it a dozen times. So for a moment after each reading, all the time
    that passes is taken for this thread's.
    """
    thread, now = _thread, time.perf_counter()
    if now - thread.read_at > FRESH_S:
        thread.read_at, thread.read = now, time.thread_time() - thread.collecting_s
    return thread.read + now - thread.read_at


def _time_collection(phase: str, info: dict[str, int]) -> None:
    if info["generation"] == 2:
        _thread.collecting_s += time.thread_time() * (-1 if phase == "start" else 1)


def _settle() -> None:
    if share := _thread.charging:
        before, _thread.charged_until = _thread.charged_until, cpu_time()
        share.charge(_thread.charged_until - before)


def due_wait(own: float = OWN) -> float | None:
    """Inside `with share:`, how long to wait before the next piece of work. 0 is just for others to get a turn."""
    if not (share := _thread.charging):
        return None
    _settle()
    return share.delay(own) or (0 if _thread.charged_until - _thread.began > STRETCH_S else None)


async def pause() -> None:
    """Call this between pieces of a caller's work. It costs next to nothing while the caller is within its share."""
    if not _thread.charging:  # nothing times this task
        await asyncio.sleep(share.delay() if (share := _current.get()) else 0)
    elif (wait := due_wait()) is not None:
        await asyncio.sleep(wait)


def pause_thread() -> None:
    """`pause`, for a function that `in_thread` runs. It raises if the result is no longer wanted."""
    if _thread.unwanted is None:
        return
    if wait := due_wait(OWN_ON_THREADS):
        time.sleep(wait)
    if _thread.unwanted():
        raise DuplexError("session_closed", "The caller has gone.")


async def in_thread(function: Callable[[], T], unwanted: Callable[[], bool] = lambda: False) -> T:
    """Like `asyncio.to_thread`, but charged, and on a thread of its own: in a pool, slow callers could hold all."""
    result: Future[T] = Future()
    share = _current.get()

    def run() -> None:
        _thread.unwanted = lambda: result.cancelled() or unwanted()
        try:
            with share or contextlib.nullcontext():
                value = function()
        except BaseException as error:
            if result.set_running_or_notify_cancel():
                result.set_exception(error)
        else:
            if result.set_running_or_notify_cancel():
                result.set_result(value)

    threading.Thread(target=run, name="duplex-caller").start()
    return await asyncio.wrap_future(result)


def metered(work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """For a new task: `work`, with its time charged to the current share."""
    share = _current.get()
    return cast(Coroutine[Any, Any, T], _Metered(work, share)) if share else work


class _Metered(Coroutine[Any, Any, Any]):
    """Times each stretch of a coroutine, from when it is resumed until it next waits."""

    def __init__(self, work: Coroutine[Any, Any, Any], share: Share) -> None:
        self._work, self._share = work, share

    def send(self, value: Any = None) -> Any:
        with self._share:
            return self._work.send(value)

    __next__ = send

    def throw(self, *error: Any) -> Any:
        with self._share:
            return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return cast(Generator[Any, Any, Any], self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)  # debuggers and anyio look at a task's frame
