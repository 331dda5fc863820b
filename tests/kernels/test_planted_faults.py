"""Start-up's checks pass each real kernel, and catch it once a fault is planted in its source."""

import importlib
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from duplex.kernels.ops import Kernels, triton_kernels
from duplex.models.personaplex.kernel_checks import KernelChecks
from tests.support.checkpoints import load

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="a planted fault could read outside a GPU's memory"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy, on NaN
]

# The operator, the bits of the weights and the cache, the module, a piece of its source, and what replaces that.
QUICK = {
    "no epsilon": ("add_norm", 16, "rows", "/ DIM + EPSILON", "/ DIM"),
    "residual not kept": ("add_norm", 16, "rows", "tl.store(x + offsets, rounded, mask=live)", "pass"),
    "halves swapped": ("gate", 16, "rows", "a * tl.sigmoid(a) * b", "b * tl.sigmoid(b) * a"),
    "token -1 embedded": ("embed_sum", 16, "rows", "token >= 0", "token + stream >= 0"),
    "own step unseen": ("depth_attention", 16, "depth", "steps <= step", "steps < tl.maximum(step, 1)"),
    "always token 0": ("sample", 16, "sampling", "output + row, token", "output + row, token * 0"),
    "page copied short": ("copy_rows", 16, "rows", "data, mask=dims < WIDTH", "data, mask=dims < WIDTH - 1"),
    "high slots wrap": ("rope_write", 16, "rope", "tl.load(slots + token)", "tl.load(slots + token) % 1024"),
    "one adapter for all": ("add_lora", 16, "lora", "owned + rows * ranks + columns", "owned + rows * 0 + columns"),
}
SLOW = {
    "top-k one too many": ("sample", 16, "sampling", "tl.load(top_ks + row)", "tl.load(top_ks + row) + 1"),
    "pinned query unpinned": ("rope_write", 16, "rope", "true_turn + HEAD_DIM", "true_turn"),
    "8 bits rounded down": ("rope_write", 8, "formats", "scale[:, None] + 0.5", "scale[:, None]"),
    "4 bits rounded down": ("rope_write", 4, "formats", "scale[:, None] + 8.5", "scale[:, None] + 8"),
    "window lags": ("paged_attention", 16, "attention", "numbers + gap", "numbers + gap - (gap > 0).to(tl.int32)"),
    "wrong page entry": ("paged_attention", 16, "attention", "pages - skipped", "pages % 8"),
    "high pages wrap": ("paged_attention", 16, "attention", ".to(tl.int32) * PAGE", ".to(tl.int32) % 64 * PAGE"),
    "large batches wrap": ("paged_attention", 16, "attention", "spans + sequence * 6", "spans + sequence % 16 * 6"),
    "chunks alike": ("paged_attention", 16, "attention", "tl.exp2(log_sum - tl.max(log_sum, 0))", "written * 1.0"),
    "prefill sees too far back": ("paged_attention", 16, "attention", "distance < context", "distance <= context"),
    "bytes unsigned": ("paged_attention", 8, "formats", "^ 0x64806480", "| 0x64006400"),
    "not rotated back": ("paged_attention", 4, "attention", "change_basis(mixed, BITS)", "mixed"),
    "a split left out": ("int8_linear", 8, "linear", "parts < splits", "parts < splits - 1"),
    "nibbles out of order": ("int4_linear", 4, "linear", "nibble_order(columns)", "columns"),
    "high ranks left out": ("add_lora", 16, "lora", "range(tl.cdiv(ranks, BLOCK_R))", "range(1)"),
    "last inputs left out": ("add_lora", 16, "lora", "static_range(SPLITS)", "static_range(1)"),
}  # fmt: skip
MODULES = {"paged_attention": "attention", "rope_write": "rope"}  # of the operators that use `formats`


@pytest.fixture(scope="module")
def checks(window_folder, adapters):
    made = {}

    def for_bits(bits):
        if bits not in made:
            model = load(window_folder(280), cache_bits=bits, lora=adapters)  # more than one chunk of keys
            made[bits] = KernelChecks(model.network, model.memory, weight_bits=bits)
        return made[bits]

    return for_bits


def edited_module(name, folder, old="", new=""):
    source = Path(importlib.import_module(f"duplex.kernels.triton.{name}").__file__).read_text()
    assert old in source
    (folder / f"{name}.py").write_text(source.replace(old, new))  # Triton reads a kernel's source from its file
    spec = importlib.util.spec_from_file_location(f"planted_{name}", folder / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("fault", [*QUICK, *(pytest.param(fault, marks=pytest.mark.slow) for fault in SLOW)])
@torch.inference_mode()
def test_start_up_catches_a_planted_fault(checks, tmp_path, monkeypatch, fault):
    operator, bits, name, old, new = (QUICK | SLOW)[fault]
    module = edited_module(name, tmp_path, old, new)
    if name == "formats":
        monkeypatch.setitem(sys.modules, "duplex.kernels.triton.formats", module)
        module = edited_module(MODULES[operator], tmp_path)
    assert not checks(bits).judge(operator, getattr(module, operator)).passed


def test_every_kernel_has_a_planted_fault():
    assert {operator for operator, *_ in (QUICK | SLOW).values()} == set(Kernels._fields)


@pytest.mark.parametrize(
    ("operator", "bits"),
    [
        *sorted({fault[:2] for fault in QUICK.values()}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in sorted({fault[:2] for fault in SLOW.values()} - {fault[:2] for fault in QUICK.values()})
        ),
    ],
)
@torch.inference_mode()
def test_start_up_passes_the_same_kernel_without_the_fault(checks, operator, bits):
    verdict = checks(bits).judge(operator, getattr(triton_kernels(), operator))
    assert verdict.passed and "no matrix" not in verdict.case, verdict
