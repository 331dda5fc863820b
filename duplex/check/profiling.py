"""What a step is made of. The profiler slows every later launch in its process, so this runs after all timing."""

from collections import Counter
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile

from duplex.cache.pages import PAGE
from duplex.frames import SILENT_FRAME
from duplex.models.personaplex.stepper import Stepper

SLOWEST = 8
WAITS = ("cudaEventSynchronize", "cudaStreamSynchronize")  # not cudaDeviceSynchronize, which the profiler itself calls


class KernelTime(NamedTuple):
    name: str
    runs: int
    ms: float  # over all its runs in one step


def count_step(stepper: Stepper) -> dict[str, int]:
    """What one step asks of a GPU. On a CPU, where nothing is launched, its operators."""
    if stepper.model.network.device.type != "cuda":
        return {"operators": len(_kernels(stepper, _profile_step(stepper, 1, PAGE)))}
    events = _profile_step(stepper, 1, PAGE)
    return {
        "host_synchronisations": sum(event.name in WAITS for event in events),
        "launches": sum("Launch" in event.name and event.name.startswith("cu") for event in events),
        "kernels": len(_kernels(stepper, events)),
    }


def slowest_kernels(stepper: Stepper, calls: int, frames: int) -> list[KernelTime]:
    """For one step of `calls` that are `frames` old."""
    runs: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in _kernels(stepper, _profile_step(stepper, calls, frames)):
        runs[event.name] += 1
        microseconds[event.name] += event.time_range.elapsed_us()
    return [KernelTime(name, runs[name], total / 1000) for name, total in microseconds.most_common(SLOWEST)]


def _profile_step(stepper: Stepper, count: int, frames: int) -> list[Any]:
    calls, on_gpu = stepper.aged(count, frames), stepper.model.network.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]) as profiled:
        stepper.step(calls, [SILENT_FRAME] * count)
    stepper.close(*calls)
    return list(profiled.events() or ())


def _kernels(stepper: Stepper, events: list[Any]) -> list[Any]:
    """A GPU's kernels, or a CPU's outermost operators."""
    if stepper.model.network.device.type == "cuda":
        return [event for event in events if event.device_type.name == "CUDA"]
    return [event for event in events if event.cpu_parent is None]
