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
from duplex.models.personaplex.network import Memory, Network, StepInputs, StepOutputs
from duplex.prefill.columns import CODES, STREAMS, UNKNOWN

Step = Callable[[], StepOutputs]
Capture = Callable[[Step], Step]
NewCapture = Callable[[], Capture]  # the steps of one `Capture` share memory, so each runner needs its own
HostInputs = StepInputs[NDArray[Any]]


def bucket_sizes(most: int) -> list[int]:
    """Batch sizes to capture. Padding is cheap, since a step is bound by reading the weights."""
    return [size for size in (1, 2, 4, 8, 16, 24, 32, 48, *range(64, most, 32)) if size < most] + [most]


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


class Buffers:
    """The inputs for one batch size, as two flat buffers on the host and two on the device."""

    def __init__(self, batch: int, width: int, device: torch.device) -> None:
        integers = [(batch, STREAMS), (batch, 1 + CODES), (batch,), (batch,), (batch, 5), (batch, width)]
        integers += [(4, batch), (batch,), (2, batch)]
        floats = [(2, batch), (1 + CODES, batch), (batch, FRAME_SAMPLES)]
        self._copies: list[tuple[Tensor, Tensor]] = []
        host_views, device_views = [], []
        for shapes, dtype in ((integers, torch.int64), (floats, torch.float32)):
            sizes = [math.prod(shape) for shape in shapes]
            on_host = torch.zeros(sum(sizes), dtype=dtype, pin_memory=device.type == "cuda")
            on_device = on_host.to(device)
            self._copies.append((on_device, on_host))
            host_views += [part.view(shape).numpy() for part, shape in zip(on_host.split(sizes), shapes, strict=True)]
            device_views += [part.view(shape) for part, shape in zip(on_device.split(sizes), shapes, strict=True)]
        self.host: HostInputs = StepInputs(*host_views)
        self.device: StepInputs[Tensor] = StepInputs(*device_views)
        self.clear()
        self.upload()

    def clear(self) -> None:
        """Make every row padding: position 0 of the scratch page, and the scratch codec slot."""
        for _, on_host in self._copies:
            on_host.numpy().fill(0)
        self.host.forced.fill(UNKNOWN)
        self.host.word.fill(UNKNOWN)
        self.host.top_k.fill(1)
        self.host.spans[:, 0] = np.arange(len(self.host.spans))
        self.host.spans[:, 1] = 1

    def upload(self) -> None:
        for on_device, on_host in self._copies:
            if on_device is not on_host:
                on_device.copy_(on_host, non_blocking=True)


class Runner:
    """Pads each batch to the next of `sizes`, if there is one. With no `capture`, steps run eagerly."""

    def __init__(
        self, network: Network, memory: Memory, ops: Kernels, capture: Capture | None = None, sizes: Sequence[int] = ()
    ) -> None:
        self.ops = ops
        self.logits: list[Tensor] = []  # of the latest step
        self._network, self._memory = network, memory
        self._sizes = sorted(sizes)
        self._steps: dict[int, tuple[Buffers, Step]] = {}
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            buffers, step = self._build(size)
            self._steps[size] = buffers, capture(step) if capture else step

    def _build(self, size: int) -> tuple[Buffers, Step]:
        buffers = Buffers(size, window_pages(self._network.geometry.temporal.context), self._network.device)
        return buffers, lambda: self._network.step(self.ops, self._memory, buffers.device)

    def run(self, rows: int, fill: Callable[[HostInputs], None]) -> NDArray[np.float32]:
        """Let `fill` write the first `rows` rows, step, and return their packed outputs."""
        return self.launch(rows, fill)()

    def launch(self, rows: int, fill: Callable[[HostInputs], None]) -> Callable[[], NDArray[np.float32]]:
        """Queue a step, and return a function that waits for its outputs. Call that before the next launch."""
        size = next((size for size in self._sizes if size >= rows), rows)
        if size not in self._steps:
            self._steps[size] = self._build(size)
        buffers, step = self._steps[size]
        buffers.clear()
        fill(buffers.host)
        buffers.upload()
        packed, self.logits = step()
        if not packed.is_cuda:
            return lambda: packed[:rows].numpy()
        on_host = packed.to("cpu", non_blocking=True)  # into pinned memory of its own, which no later step overwrites
        copied = torch.cuda.Event(blocking=True)  # waiting sleeps, and leaves the core to the event loop
        copied.record()

        def wait() -> NDArray[np.float32]:
            copied.synchronize()  # the step's one synchronisation
            return on_host.numpy()[:rows]

        return wait
