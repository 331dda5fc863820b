import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import duplex.kernels

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.slow

SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most that a block may have
LORA = {"shrink_kernel", "expand_kernel"}  # the same for all formats, so only the 16-bit model has adapters
UNUSED = {
    16: {"product_kernel", "sum_splits_kernel", "rotate_inputs_kernel"},
    8: {"rotate_inputs_kernel", *LORA},
    4: LORA,
}


def compiled(architecture, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_all", str(architecture), *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-3000:]
    shared = json.loads(result.stdout)
    assert max(shared.values()) <= SHARED_MEMORY[architecture], shared
    return set(shared)


@pytest.mark.parametrize(("architecture", "bits"), [(75, 8), (80, 8), (89, 4), (90, 16)])
def test_every_kernel_compiles_in_16_bits_and_fits_the_card(architecture, bits):
    source = "".join(path.read_text() for path in Path(duplex.kernels.__file__).parent.glob("triton/*.py"))
    assert compiled(architecture, bits) == set(re.findall(r"def (\w+_kernel)\(", source)) - UNUSED[bits]


@pytest.mark.parametrize("bits", UNUSED)
@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_every_format_and_tiling_compiles_for_every_card(architecture, bits):
    assert {"decode_kernel", "prefill_kernel"} <= compiled(architecture, bits, "all")
