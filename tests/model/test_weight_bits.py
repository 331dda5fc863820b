"""Whole models with narrow weights."""

import numpy as np
import pytest
import torch

from benchmarks import quality
from duplex.kernels import quantize
from duplex.models.personaplex import linear
from duplex.models.personaplex.shapes import lm_layout, used_size
from tests.support.checkpoints import load
from tests.support.conversation import free_run
from tests.support.meta import meta_network


def test_each_narrower_width_moves_the_logits_further_but_keeps_them(tiny, tiny_folder):
    models = tiny, load(tiny_folder, weight_bits=8), load(tiny_folder, weight_bits=4)
    exact, *rounded = (free_run(model, frames=[]).logits[0][0] for model in models)
    eight, four = (np.linalg.norm(logits - exact) / np.linalg.norm(exact) for logits in rounded)
    assert 0 < 1.5 * eight < four < 0.05


@pytest.mark.parametrize("bits", [8, 4])
def test_the_budgeted_bytes_are_those_that_the_network_holds(monkeypatch, bits):
    weights, held = [], []

    def recording(weight, bits):
        matrix = quantize.quantize(weight, bits)
        weights.append(weight.numel())
        held.extend(part.nbytes for part in matrix)
        return matrix

    monkeypatch.setattr(linear, "quantize", recording)
    geometry = meta_network(bits, layers=2).geometry
    wide = used_size(lm_layout(geometry)) - sum(weights)
    assert linear.lm_bytes(geometry, torch.bfloat16, bits, on_gpu=True) == sum(held) + 2 * wide


@pytest.mark.models
def test_a_trained_model_keeps_its_perplexity_at_eight_bits_and_calibration_saves_much_of_it_at_four():
    model, tokenizer = quality.load_model()
    windows = quality.text_windows(tokenizer, count=8, length=128)
    baseline, sample = quality.window_losses(model, windows), quality.calibration_windows(tokenizer, 16, 128)

    def percent(bits, calibration=None):
        with quality.narrow_weights(model, bits, cpu_products=True, calibration=calibration):
            return quality.perplexity_change(quality.window_losses(model, windows), baseline).percent

    assert 0 < abs(percent(8)) < 2  # so few tokens measure to about 1%
    assert percent(4, sample) < 0.75 * (plain := percent(4)) and plain < 25
    assert torch.equal(quality.window_losses(model, windows), baseline)
