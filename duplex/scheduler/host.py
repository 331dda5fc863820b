"""What the host's work costs, learnt from the calls that it has."""

from collections.abc import Callable

SAMPLE_FRAMES, SAMPLE_S = 1200, 4.0  # which takes 24 live calls. With fewer, a frame has no batch to share its costs
RISE, FALL = 0.5, 0.1  # of the way to each sample. Calls that have just begun cost less than they will


class CpuPerFrame:
    """`cpu_seconds` is the CPU time so far. Until there are enough frames to measure, each takes `assumed_s`."""

    def __init__(self, cpu_seconds: Callable[[], float], assumed_s: float) -> None:
        self.seconds = self._assumed_s = assumed_s
        self._cpu_seconds = cpu_seconds
        self._sample: tuple[float, float, int] | None = None  # the time, the CPU time, and the frames taken by then

    def update(self, now: float, frames: int) -> float:
        began, cpu_before, frames_before = self._sample = self._sample or (now, self._cpu_seconds(), frames)
        if frames - frames_before < SAMPLE_FRAMES and now - began <= SAMPLE_S:
            return self.seconds
        self._sample = _, cpu, _ = now, self._cpu_seconds(), frames
        if now - began <= SAMPLE_S:
            measured = (cpu - cpu_before) / (frames - frames_before)
            weight = RISE if measured > self.seconds else FALL
            self.seconds += weight * (min(measured, 2 * self.seconds) - self.seconds)
        else:  # a high figure would keep away the calls that could correct it
            faded = self._assumed_s + 0.5 ** ((now - began) / SAMPLE_S) * (self.seconds - self._assumed_s)
            self.seconds = min(self.seconds, faded)
        return self.seconds
