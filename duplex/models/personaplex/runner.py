"""Runs the step from fixed buffers, so that it can be captured once for each batch size and replayed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex.cache.pages import window_pages
from duplex.frames import FRAME_SAMPLES
from duplex.kernels.ops import Kernels
from duplex.models.personaplex.network import MAX_ENCODE_FRAMES, Memory, Network, StepInputs, StepOutputs
from duplex.models.personaplex.piggyback import PiggybackInputs, fill_heard, fill_spans, shapes
from duplex.prefill.columns import CODES, STREAMS, UNKNOWN
from duplex.scheduler.costs import Piggyback
from duplex.scheduler.job import Capacity

Step = Callable[[], StepOutputs]
Capture = Callable[[Step], Step]
NewCapture = Callable[[], Capture]  # the steps of one `Capture` share memory, so each runner needs its own
HostInputs = StepInputs[NDArray[Any]]
HostPiggyback = PiggybackInputs[NDArray[Any]]
CHECKED_ROWS = 32  # only checks read logits. A graph keeps its outputs for good, and all of those would take 0.8 GB
Shapes = Sequence[tuple[int, ...]]


def bucket_sizes(most: int) -> list[int]:
    """Batch sizes to capture. Padding is cheap, since a step is bound by reading the weights."""
    return [size for size in (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, *range(96, most, 32)) if size < most] + [most]


def piggyback_sizes(capacity: Capacity) -> tuple[Piggyback, ...]:
    """Each is captured beside every batch size."""
    most = min(capacity.context, MAX_ENCODE_FRAMES * capacity.sessions)
    return tuple(Piggyback(frames) for frames in (16, 64, 256) if frames <= most)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class CudaGraphs:
    """Captures steps that share one memory pool. They never run at once, and each result is read at once."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream(torch.cuda.current_device())

    def __call__(self, step: Step) -> Step:
        # Triton compiles, and cuBLAS allocates, on first use. Neither may happen during capture.
        side = self._stream
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)

        graph = torch.cuda.CUDAGraph()
        # A failed capture leaves `side` as the current stream. The outer block puts the usual one back.
        with torch.cuda.stream(side), torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
            outputs = step()

        def replay() -> StepOutputs:
            graph.replay()
            return outputs

        return replay


class Staging:
    """Tensors of these shapes, as two flat buffers on the host and two on the device."""

    def __init__(self, integers: Shapes, floats: Shapes, device: torch.device) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        self.on_host: list[NDArray[Any]] = []
        self.on_device: list[Tensor] = []
        for group, dtype in ((integers, torch.int64), (floats, torch.float32)):
            sizes = [math.prod(shape) for shape in group]
            host = torch.zeros(sum(sizes), dtype=dtype, pin_memory=device.type == "cuda")
            self._copies.append((there := host.to(device), host))
            self.on_host += [part.view(shape).numpy() for part, shape in zip(host.split(sizes), group, strict=True)]
            self.on_device += [part.view(shape) for part, shape in zip(there.split(sizes), group, strict=True)]

    def clear(self) -> None:
        for _, host in self._copies:
            host.numpy().fill(0)

    def upload(self) -> None:
        for there, host in self._copies:
            if there is not host:
                there.copy_(host, non_blocking=True)


class Buffers(Staging):
    """The inputs for one batch size."""

    def __init__(self, batch: int, context: int, device: torch.device) -> None:
        integers: list[tuple[int, ...]] = [(batch, STREAMS), (batch, 1 + CODES), (batch,), (batch,), (batch, 6)]
        integers += [(batch, window_pages(context)), (4, batch), (batch,), (2, batch)]
        super().__init__(integers, [(2, batch), (1 + CODES, batch), (batch, FRAME_SAMPLES)], device)
        self.host: HostInputs = StepInputs(*self.on_host)
        self.device: StepInputs[Tensor] = StepInputs(*self.on_device)
        self._context = context
        self.clear()
        self.upload()

    def clear(self) -> None:
        """Make every row padding: position 0 of the scratch page, and the scratch codec slot."""
        super().clear()
        self.host.forced.fill(UNKNOWN)
        self.host.word.fill(UNKNOWN)
        self.host.top_k.fill(1)
        self.host.spans[:, 0] = np.arange(len(self.host.spans))
        self.host.spans[:, 1], self.host.spans[:, 5] = 1, self._context


class PiggybackBuffers(Staging):
    """The inputs for one size of piggyback, whichever batch it goes with. They begin as padding."""

    def __init__(self, size: Piggyback, network: Network) -> None:
        stack = network.geometry.temporal
        super().__init__(*shapes(size, window_pages(stack.context)), network.device)
        embedded = torch.zeros(size.frames, stack.dim, dtype=network.dtype, device=network.device)
        self.host: HostPiggyback = PiggybackInputs._make([*self.on_host, embedded])
        self.device: PiggybackInputs[Tensor] = PiggybackInputs._make([*self.on_device, embedded])
        fill_spans(self.host, [], stack.context)
        fill_heard(self.host, [], [])
        self.upload()


class Runner:
    """Pads each batch to the next of `sizes`, if there is one. With no `capture`, steps run eagerly."""

    def __init__(
        self, network: Network, memory: Memory, ops: Kernels, capture: Capture | None = None, sizes: Sequence[int] = ()
    ) -> None:
        self.ops, self.sizes = ops, tuple(sorted(sizes))
        self.piggybacks: tuple[Piggyback, ...] = ()
        self.logits: list[Tensor] = []  # of the latest step
        self._network, self._memory, self._capture = network, memory, capture
        self._buffers: dict[int, Buffers] = {}
        self._others: dict[int, PiggybackBuffers] = {}  # by their frames
        self._steps: dict[tuple[int, int], Step] = {}  # by their rows, and those frames or 0
        self._capture_all(0)

    def add_piggybacks(self, sizes: Sequence[Piggyback]) -> None:
        """Capturing runs a step, so every batch must be padding again first."""
        for buffers in self._buffers.values():
            buffers.clear()
            buffers.upload()
        for size in reversed(sizes):
            self._others[size.frames] = PiggybackBuffers(size, self._network)
            self._capture_all(size.frames)
        self.piggybacks = tuple(sizes)

    def _capture_all(self, frames: int) -> None:
        for size in reversed(self.sizes):  # largest first, so that the others fit in its memory
            if self._capture:
                self._steps[size, frames] = self._capture(self._eager(size, frames))

    def _eager(self, size: int, frames: int) -> Step:
        inputs, others = self._inputs(size).device, self._others[frames].device if frames else None

        def step() -> StepOutputs:
            packed, logits = self._network.step(self.ops, self._memory, inputs, others)
            return StepOutputs(packed, logits if size <= CHECKED_ROWS else [])

        return step

    def _inputs(self, size: int) -> Buffers:
        if size not in self._buffers:
            self._buffers[size] = Buffers(size, self._network.geometry.temporal.context, self._network.device)
        return self._buffers[size]

    def stage(self, size: Piggyback, fill: Callable[[HostPiggyback], None]) -> None:
        """Let `fill` write a piggyback for the next launch."""
        buffers = self._others[size.frames]
        buffers.clear()
        fill(buffers.host)
        buffers.upload()

    def launch(
        self, rows: int, fill: Callable[[HostInputs], None], piggyback: Piggyback | None = None
    ) -> Callable[[], NDArray[np.float32]]:
        """Let `fill` write the first `rows` rows, and queue a step.

        Returns a function that waits for the packed outputs, padding included. Call that before the next launch.
        """
        size, frames = next((size for size in self.sizes if size >= rows), rows), piggyback.frames if piggyback else 0
        buffers = self._inputs(size)
        buffers.clear()
        fill(buffers.host)
        buffers.upload()
        packed, self.logits = (self._steps.get((size, frames)) or self._eager(size, frames))()
        if not packed.is_cuda:
            return packed.numpy
        on_host = packed.to("cpu", non_blocking=True)  # into pinned memory of its own, which no later step overwrites
        copied = torch.cuda.Event(blocking=True)  # waiting sleeps, and leaves the core to the event loop
        copied.record()

        def wait() -> NDArray[np.float32]:
            copied.synchronize()  # the step's one synchronisation
            return on_host.numpy()

        return wait
