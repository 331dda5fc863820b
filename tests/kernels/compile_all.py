"""Compiles every launch of the full-size model for one GPU architecture, with no GPU.

    python -m tests.kernels.compile_all 90

Steps and prefills run on `meta` tensors, so Triton specialises each kernel as it would when serving.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from duplex.kernels.ops import triton_kernels
from tests.support.meta import meta_network, meta_prefill, meta_step


class AbsentGpu:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_all(architecture):
    """Each kernel's name, and the most shared memory that any of its forms needs."""
    shared, launch = {}, triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = launch(kernel, *args, grid=grid, warmup=True, **options)
        assert compiled.asm["cubin"]
        shared[compiled.name] = max(shared.get(compiled.name, 0), compiled.metadata.shared)

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    for int8 in (False, True):
        network = meta_network(int8, layers=2)
        memory = network.allocate(64, 12_000, 1, torch.int8 if int8 else torch.bfloat16)
        for batch in (1, 64):
            meta_step(network, memory, triton_kernels(), batch)
        memory.cache.restore(triton_kernels(), 5, 1)
        meta_prefill(network, memory, triton_kernels(), 250)
    return shared


if __name__ == "__main__":
    print(json.dumps(compile_all(int(sys.argv[1]))))
