"""Top-k sampling with no sort: the k-th best logit is found one bit at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def sample_kernel(
    logits, temperatures, top_ks, uniforms, output, CARD: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr
):
    row, tokens = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores = tl.load(logits + row * CARD + tokens, mask=tokens < CARD, other=float("-inf")).to(tl.float32)
    best = tl.max(scores, 0)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        # Floats order as these integers do, and equal floats get equal ranks (-0.0 is 0.0).
        bits = scores.to(tl.int32, bitcast=True)
        ranks = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        top_k = tl.load(top_ks + row)
        threshold = tl.where(tl.sum((ranks >= 0).to(tl.int32), 0) >= top_k, 0, -(2**31)).to(tl.int32)
        for bit in range(1, BITS):
            raised = threshold | (2**30 >> (bit - 1))
            threshold = tl.where(tl.sum((ranks >= raised).to(tl.int32), 0) >= top_k, raised, threshold)

        weights = tl.where(ranks >= threshold, tl.exp((scores - best) / tl.maximum(temperature, 1e-6)), 0)
        cumulative = tl.cumsum(weights, 0)
        # A parallel sum need not rise monotonically, so only tokens with weight may be drawn.
        passed = (cumulative > tl.max(cumulative, 0) * tl.load(uniforms + row)) & (weights > 0)
        token = tl.minimum(tl.min(tl.where(passed, tokens, BLOCK), 0), tl.max(tl.where(weights > 0, tokens, 0), 0))
    else:
        token = tl.min(tl.where(scores == best, tokens, CARD - 1), 0)
    tl.store(output + row, token)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, uniform: Tensor) -> Tensor:
    rows, card = logits.shape
    output, block = top_k.new_empty(rows), triton.next_power_of_2(card)
    bits = 16 if logits.dtype == torch.bfloat16 else 32  # the rest of a widened bfloat16 is zeros
    sample_kernel[(rows,)](
        logits.contiguous(), temperature.contiguous(), top_k.contiguous(), uniform.contiguous(), output,
        card, block, bits, num_warps=16 if block > 4096 else 4,
    )  # fmt: skip
    return output
