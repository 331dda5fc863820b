"""What a transport is: it carries a call's messages, and perhaps its audio."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from duplex.errors import DuplexError
from duplex.frames import Pcm
from duplex.runtime.handle import CallHandle
from duplex.streaming.playout import Playout
from duplex.system.share import TokenBucket, metered, pause
from duplex_server.gateway import Gateway

FLUSH_S = 2.0  # for a caller that has stopped reading
MESSAGES_PER_S, MESSAGE_BURST = 1000, 5000  # a browser's audio thread, unbuffered, sends 375 a second
BYTES_PER_S, BYTE_BURST = 2 * 2**20, 40 * 2**20  # 192 kHz in float32 is 0.73 MiB a second


class Transport(ABC):
    """Once the caller has gone, its methods raise `HungUp`."""

    track: Playout | None = None  # if it carries the audio itself

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway

    async def open(self) -> None:  # noqa: B027
        """Before anything else. `close` follows, even if this fails."""

    async def connect(self, call: CallHandle) -> None:  # noqa: B027
        """The call has been answered. Returns when its caller can hear it."""

    @abstractmethod
    async def receive(self) -> str | bytes: ...

    @abstractmethod
    async def send(self, data: str | bytes) -> None: ...

    @abstractmethod
    async def watch(self, hear: Callable[[Pcm], Awaitable[None]]) -> None:
        """Runs until the caller has gone. Meanwhile it gives `hear` the caller's audio, if it has a track."""

    async def linger(self) -> None:  # noqa: B027
        """Everything has been sent."""

    @abstractmethod
    async def close(self, last: Sequence[str | bytes], error: DuplexError | None) -> None:
        """Send the last messages and hang up, without waiting long. It never raises."""


class RateLimit:
    def __init__(self) -> None:
        self.realtime = True  # a caller who is not is slowed instead of refused
        self._messages, self._bytes = TokenBucket(MESSAGES_PER_S, MESSAGE_BURST), TokenBucket(BYTES_PER_S, BYTE_BURST)

    async def admit(self, data: str | bytes) -> None:
        """Returns when it is this message's turn."""
        overdrawn = max(self._messages.spend(1), self._bytes.spend(len(data)) if self.realtime else 0)
        if overdrawn and self.realtime:
            message = f"Input came too fast. The limits are {MESSAGES_PER_S} messages and 2 MiB a second."
            raise DuplexError("rate_limited", message)
        if overdrawn:
            await asyncio.sleep(overdrawn)
        await pause()


async def first_to_finish(*work: Coroutine[Any, Any, object] | asyncio.Task[None]) -> None:
    """Run coroutines until one returns or raises, and leave none of them behind."""
    tasks = [each if isinstance(each, asyncio.Task) else asyncio.create_task(metered(each)) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
