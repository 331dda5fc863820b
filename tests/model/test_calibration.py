"""Calibrated 4-bit weights, and the file that keeps them."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from duplex.kernels.calibrate import fit_int4
from duplex.kernels.quantize import dequantize, quantize_int4
from duplex.models.personaplex import calibration
from duplex.models.personaplex.stepper import Stepper
from duplex.prefill.persona import Persona
from tests.support.checkpoints import load
from tests.support.conversation import free_run


@pytest.mark.parametrize("group", [32, 64])
def test_a_calibrated_matrix_is_closer_on_inputs_that_it_has_not_seen(group):
    torch.manual_seed(0)
    weight, mixing = torch.randn(96, 128), torch.randn(128, 128) * torch.logspace(0, -2, 128)[:, None]
    seen, unseen = torch.randn(2, 2000, 128) @ mixing * torch.randn(128).exp()
    seen[0, 5], seen[:, 9], weight[3] = 1e5, 0, 0  # as at position 0; an input that is never used; a row that is not
    unseen[:, 9] = 0
    matrices = fit_int4(weight, [seen], group), quantize_int4(weight, group)
    calibrated, plain = ((unseen @ (dequantize(each) - weight).T).norm() for each in matrices)
    assert calibrated < 0.6 * plain and not dequantize(matrices[0])[3].any()
    assert [(part.shape, part.dtype) for part in matrices[0]] == [(part.shape, part.dtype) for part in matrices[1]]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Each calibration, on only two of the conversations."""
    monkeypatch.setenv("DUPLEX_CACHE_DIR", str(tmp_path / "cache"))
    runs, conversations = [], calibration._conversations
    monkeypatch.setattr(calibration, "_conversations", lambda *given: runs.append(1) or conversations(*given)[:2])
    return runs


def logits(folder, **options):
    return free_run(load(folder, weight_bits=4, max_sessions=1, **options), frames=[]).logits[0][0]


def test_it_is_done_once_for_each_set_of_weights(tiny_folder, adapters, runs, tmp_path):
    first = logits(tiny_folder)
    np.testing.assert_array_equal(logits(tiny_folder), first)
    (file,) = (tmp_path / "cache").iterdir()
    with safe_open(file, "pt") as opened:
        assert len(runs) == 1 and opened.metadata() == {"version": "1"}
    assert not np.allclose(logits(tiny_folder, lora_weight=next(iter(adapters.values()))), first) and len(runs) == 2


@pytest.mark.parametrize("damage", ["cut short", "another version"])
def test_a_file_that_cannot_be_used_is_made_again(tiny_folder, runs, tmp_path, damage):
    first, (file,) = logits(tiny_folder), (tmp_path / "cache").iterdir()
    if damage == "cut short":
        file.write_bytes(file.read_bytes()[:-100])
    else:
        save_file({name: torch.zeros_like(each) for name, each in load_file(file).items()}, file, {"version": "0"})
    np.testing.assert_array_equal(logits(tiny_folder), first)
    assert len(runs) == 2


def test_a_folder_that_cannot_be_written_costs_only_time(tiny_folder, runs, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert np.isfinite(logits(tiny_folder)).all() and "every start will calibrate" in caplog.text


@torch.inference_mode()
def test_calibration_runs_the_network_that_is_served(tiny_folder, tiny, runs, monkeypatch):
    """With nothing rounded, its last residual stream gives the logits that the model does."""
    streams, embed = [], calibration._embedded

    def keep(conversations, weights):
        streams.extend([conversations[0], *(embedded := embed(conversations, weights)), weights["out_norm.alpha"]])
        return embedded

    monkeypatch.setattr(calibration, "_embedded", keep)
    exact = []
    monkeypatch.setattr(
        "duplex.kernels.calibrate.fit_int4", lambda weight, *_: exact.append(weight) or quantize_int4(weight, 32)
    )
    monkeypatch.setattr("duplex.kernels.calibrate.dequantize", lambda matrix: exact[-1])
    load(tiny_folder, weight_bits=4, max_sessions=1)
    columns, stream, alpha = streams[0][:200], streams[1][:200], streams[-1].flatten()

    stepper = Stepper(tiny)
    span = stepper.next_span(stepper.open(Persona(np.zeros((200, 17), np.int64)), mode="turn"))
    network, ops = tiny.network, tiny.runner.ops
    served = network.temporal(ops, network.temporal.embed(ops, columns), [tiny.place([span])], tiny.memory.cache.layers)
    torch.testing.assert_close(torch.rms_norm(stream, alpha.shape, alpha, 1e-8), served, atol=1e-3, rtol=1e-3)
