"""How many calls a front end has time for: their sockets, speech detection, turns and agents share one interpreter."""

from collections.abc import Callable

from duplex.frames import FRAME_S
from duplex.scheduler.admission import Room
from duplex.scheduler.host import CpuPerFrame

ASSUMED_S = 600e-6  # for each frame of each call, until it has been measured: what a slow server core takes
LIMIT_S = 0.8 * FRAME_S


class HostLoad(CpuPerFrame):
    """`cpu_seconds` counts all of the process's threads, apart from the model's work."""

    def __init__(self, cpu_seconds: Callable[[], float]) -> None:
        super().__init__(cpu_seconds, ASSUMED_S)

    def room(self, live_calls: int) -> Room:
        why = f"with one more call the host would need {(live_calls + 1) * self.seconds * 1000:.0f} ms of each frame"
        return Room.counted(live_calls, max(1, int(LIMIT_S / self.seconds)), why)
