"""The narrow weight formats, against the layouts and the errors that they promise."""

import pytest
import torch

from duplex.kernels.quantize import GROUP, Int8Matrix, int4_linear, matrix_bytes, quantize, rotate, unpack_int4


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def dequantized(matrix):
    if isinstance(matrix, Int8Matrix):
        return matrix.codes * matrix.scales[:, None]
    return rotate(unpack_int4(matrix.codes, matrix.scales)) * matrix.input_scales


def error(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("bits", "most"), [(8, 0.01), (4, 0.095)])
def test_a_matrix_comes_back_close_and_takes_the_stated_bytes(bits, most, dtype):
    weight = (normal(1100, 512) / 50).to(dtype)  # more than one block of rows
    before = weight.clone()
    matrix = quantize(weight, bits)
    assert error(dequantized(matrix), weight) < most
    assert sum(part.nbytes for part in matrix) == matrix_bytes(1100, 512, bits, dtype)
    assert torch.equal(weight, before)


def test_a_width_that_is_not_whole_groups_gets_eight_bits():
    matrix = quantize(normal(8, GROUP + 16), 4)
    assert matrix.codes.dtype == torch.int8
    assert sum(part.nbytes for part in matrix) == matrix_bytes(8, GROUP + 16, 4, torch.float32)


def test_the_low_half_of_a_byte_is_the_even_input():
    codes = torch.full((1, GROUP), 0x88, dtype=torch.uint8)
    codes[0, 0], codes[0, GROUP // 2] = 0xF0, 0x79
    wanted = torch.zeros(1, 2 * GROUP)
    wanted[0, :2], wanted[0, GROUP : GROUP + 2] = torch.tensor([-4, 3.5]), torch.tensor([-2, 2])
    assert torch.equal(unpack_int4(codes, torch.tensor([[0.5, -2]]).half()), wanted)


def test_the_four_bit_product_is_the_product_with_the_dequantised_matrix():
    matrix, x = quantize(normal(1100, 512) * normal(512, seed=1).exp(), 4), normal(3, 512, seed=2)
    got = int4_linear(rotate(x * matrix.input_scales), matrix.codes, matrix.scales)
    assert error(got, x @ dequantized(matrix).T) < 1e-5


def test_large_columns_do_not_cost_the_others_their_precision():
    weight = normal(256, 256)
    weight[:, ::GROUP] *= 30
    assert error(dequantized(quantize(weight, 4))[:, 1:GROUP], weight[:, 1:GROUP]) < 0.11


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_and_columns_of_zeros_stay_near_zero(bits):
    weight = normal(64, 128)
    weight[3], weight[:, 5] = 0, 0
    restored = dequantized(quantize(weight, bits))
    assert not restored[3].any()
    assert restored[:, 5].abs().max() < 0.01
    assert not dequantized(quantize(torch.zeros(4, 128), bits)).any()
