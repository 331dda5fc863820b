"""What the inner loops of decode attention and of the narrow products compile to. This needs no GPU.

    python -m benchmarks.kernel_counts [--architecture 90] [--json]

It counts the machine instructions in each kernel's longest loop, at the 7B model's sizes. A program's warps each run
the whole loop, so the work is instructions times warps. These are counts, not times.
"""

import argparse
import json
import re
import subprocess
import tempfile
from functools import partial

import torch
import triton

from duplex.cache.formats import CacheFormat
from duplex.cache.store import PageStore
from duplex.kernels.ops import triton_candidates
from duplex.kernels.quantize import quantize
from tests.kernels.compile_all import compiling_for
from tests.support.meta import META, integers


def disassemble(compiled, flag):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def longest_loop(compiled):
    """The opcodes between a backward branch and its target."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*?);", disassemble(compiled, "-sass"))
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    branches = [(int(operands.split()[-1], 16), address) for address, opcode, operands in code if opcode == "BRA"]
    start, end = max(branches, key=lambda branch: branch[1] - branch[0])
    return [opcode for address, opcode, _ in code if start <= address <= end]


def counts(compiled, turns):
    """`turns` of the loop do one unit of work."""
    loop, warps = longest_loop(compiled), compiled.metadata.num_warps
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", disassemble(compiled, "-res-usage")).groups()
    return {
        "warps": warps,
        "instructions": round(len(loop) * warps * turns),
        "barriers": round(loop.count("BAR") * turns, 1),
        "prefetches": "LDGSTS" in loop,
        "registers": int(registers),
        "spilled_bytes": int(spilled),
        "shared_kb": round(compiled.metadata.shared / 1024),
    }


def decode(kernel, bits, dtype=torch.bfloat16, heads=32, head_dim=128, context=3000):
    (cache,) = PageStore(1, heads, head_dim, 999, CacheFormat.for_bits(bits, dtype), META).layers
    queries = torch.empty(32, heads, head_dim, dtype=dtype, device=META)
    kernel(queries, queries, *cache, integers(32, 192), integers(32, 6), context, 1)


def product(kernel, bits):
    weight = torch.empty(4096, 4096, dtype=torch.bfloat16, device=META)
    kernel(weight[:1], *quantize(weight, bits))


def launches():
    """Each row's label, and a function that launches its kernel."""
    candidates = triton_candidates()
    for bits in (16, 8, 4):
        for kernel in candidates["paged_attention"]:
            yield f"decode, {bits} bits, {tuple(kernel.keywords['tiling'])}", partial(decode, kernel, bits)
    yield "decode, the codec", partial(decode, candidates["paged_attention"][0], 16, torch.float32, 8, 64, 250)
    for bits in (8, 4):
        for kernel in candidates[f"int{bits}_linear"]:
            yield f"product, {bits} bits, {tuple(kernel.keywords['tiling'])}", partial(product, kernel, bits)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--architecture", type=int, default=90, help="80 is an A100, 89 an RTX 4090 and 90 an H100")
    parser.add_argument("--json", action="store_true")
    arguments, rows = parser.parse_args(), {}
    with compiling_for(arguments.architecture) as launched:
        for label, launch in launches():
            launched.clear()
            launch()
            compiled, sizes = next(each for each in launched if "BLOCK_K" in each.constants)
            # The unit is 64 keys of one head, or 8192 weights.
            turns = 8192 / (sizes["BLOCK_N"] * sizes["BLOCK_K"]) if "BLOCK_N" in sizes else 64 / sizes["BLOCK_K"]
            rows[label] = counts(compiled, turns)
            if not arguments.json:
                print(f"{label:36}", ", ".join(f"{name} {value}" for name, value in rows[label].items()), flush=True)
    if arguments.json:
        print(json.dumps({"schema_version": 1, "kernels": rows}))


if __name__ == "__main__":
    main()
