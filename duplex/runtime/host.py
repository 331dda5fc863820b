"""How many calls a front end has time for: their sockets, speech detection, turns and agents share one interpreter."""

from collections.abc import Callable

from duplex.frames import FRAME_S
from duplex.scheduler.admission import Room

ASSUMED_S = 850e-6  # for each frame of each call, until it has been measured: what a slow server core takes
LIMIT_S = 0.8 * FRAME_S
SAMPLE_FRAMES, SAMPLE_S = 2000, 4.0  # which takes 40 live calls. With fewer, a frame has no batch to share its costs


class HostLoad:
    """`cpu_seconds` is the CPU time of all of the process's threads so far, apart from the model's."""

    def __init__(self, cpu_seconds: Callable[[], float]) -> None:
        self.per_frame = ASSUMED_S
        self._cpu_seconds = cpu_seconds
        self._sample: tuple[float, float, int] | None = None  # the time, the CPU time, and the frames taken by then

    def update(self, now: float, frames: int) -> None:
        began, cpu_before, frames_before = self._sample = self._sample or (now, self._cpu_seconds(), frames)
        if frames - frames_before < SAMPLE_FRAMES and now - began <= SAMPLE_S:
            return
        self._sample = _, cpu, _ = now, self._cpu_seconds(), frames
        if now - began <= SAMPLE_S:
            measured = (cpu - cpu_before) / (frames - frames_before)
            self.per_frame += 0.5 * (min(measured, 2 * self.per_frame) - self.per_frame)
        else:  # a high figure would keep away the calls that could correct it
            faded = ASSUMED_S + 0.5 ** ((now - began) / SAMPLE_S) * (self.per_frame - ASSUMED_S)
            self.per_frame = min(self.per_frame, faded)

    def room(self, live_calls: int) -> Room:
        why = f"with one more call the host would need {(live_calls + 1) * self.per_frame * 1000:.0f} ms of each frame"
        return Room.counted(live_calls, max(1, int(LIMIT_S / self.per_frame)), why)
