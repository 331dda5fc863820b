"""Compiles the full-size model's launches for one GPU architecture, with no GPU.

    python -m tests.kernels.compile_all 90 4         # with 4-bit weights and cache
    python -m tests.kernels.compile_all 90 4 all     # and every tiling that start-up may choose

Steps and prefills run on `meta` tensors, so Triton specialises each kernel as it would when serving.
"""

import contextlib
import json
import sys
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from duplex.cache.formats import CacheFormat
from duplex.kernels.ops import Kernels, triton_candidates
from duplex.scheduler.costs import Piggyback
from tests.support.meta import meta_network, meta_prefill, meta_step


class AbsentGpu:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Launch(NamedTuple):
    compiled: Any
    constants: dict


@contextlib.contextmanager
def compiling_for(architecture):
    """Launches compile and do not run. Yields a list that gains each one."""
    launched, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        launched.append(Launch(compiled, dict(zip(kernel.arg_names, args, strict=False)) | options))

    triton.runtime.driver.set_active(AbsentGpu(architecture))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield launched


def compile_all(architecture, bits, every_tiling):
    """Each kernel's name, and the most shared memory that any of its forms needs."""
    dtype = torch.bfloat16 if architecture >= 80 else torch.float16
    network = meta_network(bits, layers=2, ranks=(32, 100) if bits == 16 else (), dtype=dtype)
    candidates, shared = triton_candidates(), {}
    memory = network.allocate(64, 12_000, 1, CacheFormat.for_bits(bits, dtype))
    with compiling_for(architecture) as launched:
        for index in range(max(map(len, candidates.values())) if every_tiling else 1):
            ops = Kernels(**{name: kernels[index % len(kernels)] for name, kernels in candidates.items()})
            for batch in (1, 64) if every_tiling else (1,):
                meta_step(network, memory, ops, batch)
            meta_step(network, memory, ops, 1, Piggyback(64))
            memory.cache.restore(ops, 5, 1)
            meta_prefill(network, memory, ops, 250)
    for compiled, _ in launched:
        shared[compiled.name] = max(shared.get(compiled.name, 0), compiled.metadata.shared)
    return shared


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] == ["all"])))
