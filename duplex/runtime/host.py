"""How many calls a front end has time for: their sockets, speech detection, turns and agents share one interpreter."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from duplex.frames import FRAME_S
from duplex.scheduler.admission import Room
from duplex.scheduler.host import CpuPerFrame

# For each frame of each call, until it has been measured: what a slow core takes, without a chat model and with one.
ASSUMED_S, ASSUMED_WITH_CHAT_S = 750e-6, 1590e-6
LIMIT_S = 0.8 * FRAME_S
WAITING_COUNTS = 0.5  # some of the wait for a processor is only the price of sharing one


def busy_seconds() -> float:
    """The CPU time of all of this process's threads, and part of the time that its first has waited for a processor.

    CPU time alone stops rising when the machine has none left to give.
    """
    with contextlib.suppress(OSError, IndexError):
        return time.process_time() + WAITING_COUNTS * int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9
    return time.process_time()


class HostLoad(CpuPerFrame):
    def __init__(self, busy: Callable[[], float], chats: bool) -> None:
        super().__init__(busy, ASSUMED_WITH_CHAT_S if chats else ASSUMED_S)

    def room(self, live_calls: int) -> Room:
        why = f"with one more call the host would need {(live_calls + 1) * self.seconds * 1000:.0f} ms of each frame"
        return Room.counted(live_calls, max(1, int(LIMIT_S / self.seconds)), why)
