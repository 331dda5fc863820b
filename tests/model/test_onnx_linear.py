"""Narrow products on a CPU, through onnxruntime."""

import sys
import weakref

import pytest
import torch

from duplex.kernels import onnx_linear
from duplex.kernels.ops import PLAIN
from duplex.kernels.quantize import quantize, quantize_int4
from duplex.models.personaplex.linear import Linears
from tests.model.test_quantize import dequantized, error, normal


@pytest.fixture
def no_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    onnx_linear.available.cache_clear()
    yield
    onnx_linear.available.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("bits", "most"), [(8, 0.015), (4, 0.12)])
def test_each_product_uses_its_own_matrix(bits, most, dtype):
    shapes = [(40, 128), (33, 176), (64, 192)] * onnx_linear.BANK_SIZE  # several banks, and partial blocks
    weights = [normal(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]
    banks = onnx_linear.Banks()
    products = [banks.add(weight, bits, sequence=i % 2) for i, weight in enumerate(weights)]
    banks.build()
    for (_, inputs), weight, product in zip(shapes, weights, products, strict=True):
        for x in (normal(1, inputs, seed=99).to(dtype), normal(inputs, 7, seed=99).T.to(dtype)):
            assert product(x).dtype == dtype
            assert error(product(x), x.float() @ weight.float().T) < most


def test_the_four_bit_product_adds_only_the_rounding_of_its_inputs():
    weight, x, banks = normal(256, 256) * normal(256, seed=1).exp(), normal(2, 256, seed=2), onnx_linear.Banks()
    product = banks.add(weight, 4)
    banks.build()
    assert error(product(x), x @ dequantized(quantize_int4(weight, onnx_linear.BLOCK[4])).T) < 0.01


def test_an_outlier_among_the_inputs_does_not_drown_the_others():
    weight, x, banks = normal(256, 128), normal(8, 128, seed=1), onnx_linear.Banks()
    weight[:, 0], x[:, 0] = 0, 100  # unrotated, the others would be rounded in steps of 0.8: an error of 0.23
    product = banks.add(weight, 8)
    banks.build()
    assert error(product(x), x @ weight.T) < 0.1


@pytest.mark.parametrize("bits", [8, 4])
def test_a_built_bank_needs_nothing_of_the_matrix(bits):
    bank, matrix, x = onnx_linear.Bank(1), onnx_linear.block_matrix(normal(256, 256), bits), normal(2, 256)
    product, codes = bank.add(matrix), weakref.ref(matrix.codes)
    bank.build()
    before = product(x)
    matrix.codes.zero_(), matrix.scales.zero_()
    del matrix
    assert codes() is None
    assert torch.equal(product(x), before)


def test_a_pass_gives_pytorch_its_threads_back_even_if_it_fails():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    try:
        with pytest.raises(KeyError, match="2"), onnx_linear.Banks().running():
            raise KeyError(torch.get_num_threads())
        assert torch.get_num_threads() == 6
    finally:
        torch.set_num_threads(before)


def test_the_installed_onnxruntime_is_used():
    assert onnx_linear.available()


@pytest.mark.parametrize("bits", [8, 4])
def test_without_onnxruntime_the_plain_product_is_used_and_the_user_is_told(no_onnxruntime, caplog, bits):
    weight, x = normal(32, 128), normal(2, 128, seed=1)
    with Linears(bits, on_cpu=True) as linears:
        linear = linears.temporal(weight)
    assert error(linear(PLAIN, x), x @ dequantized(quantize(weight, bits)).T) < 1e-5
    assert "onnxruntime" in caplog.text
