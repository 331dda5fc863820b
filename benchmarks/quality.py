"""What narrow weights cost in perplexity, on a trained text model.

Seeded weights have no outliers, so they say nothing about quality. This puts a small Llama's matrices through the
engine's own quantisers and products. It is a stand-in: it is not PersonaPlex, and it is fifty times smaller.
"""

import argparse
import contextlib
import importlib
import json
import math
import pydoc
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))

from duplex.kernels.calibrate import WideLayer, calibrate_layer
from duplex.kernels.ops import PLAIN
from duplex.kernels.quantize import Int4Matrix
from duplex.models.personaplex.linear import Linears, int4_group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTED = "argparse configparser difflib doctest ftplib heapq logging mailbox pickle smtplib statistics threading"


class Change(NamedTuple):
    perplexity: float
    percent: float  # worse than the baseline
    error: float  # the standard error of `percent`, over windows

    def __str__(self):
        return f"perplexity {self.perplexity:7.3f}, {self.percent:+6.2f}% ± {self.error:.2f}"


def load_model(name=MODEL):
    """A float32 model and its tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def text_windows(tokenizer, file=None, count=16, length=512):
    """[count, length] tokens, spread evenly over `file`, or over the language reference that comes with Python."""
    from pydoc_data.topics import topics

    text = file.read_text(encoding="utf-8") if file else " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    whole = len(tokens) // length
    if min(whole, count) < 2:
        raise SystemExit(f"An error bar takes two windows of {length} tokens, and the text has {len(tokens)} tokens.")
    return tokens[: whole * length].view(whole, length)[:: max(1, whole // count)][:count]


@torch.inference_mode()
def window_losses(model, windows):
    """[windows]: the mean negative log-likelihood of each one's tokens."""
    return torch.stack([F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:]) for tokens in windows])


def perplexity_change(losses, baseline):
    """Compare two results of `window_losses` on the same windows."""
    differences = (losses - baseline).double()
    ratio = math.exp(differences.mean())
    error = ratio * float(differences.std()) / math.sqrt(len(differences))
    return Change(math.exp(losses.mean()), 100 * (ratio - 1), 100 * error)


def calibration_windows(tokenizer, count=32, length=512):
    """Other text than what is scored: the docstrings of some of Python's own modules."""
    modules = [importlib.import_module(name) for name in DOCUMENTED.split()]
    words = " ".join(pydoc.render_doc(module, renderer=pydoc.plaintext) for module in modules).replace("|", "").split()
    tokens = torch.tensor(tokenizer(" ".join(words), verbose=False).input_ids)
    whole = tokens[: len(tokens) // length * length].view(-1, length)
    return whole[:: len(whole) // count][:count]


@torch.inference_mode()
def calibrated(model, windows, group):
    """Each of a Llama's 4-bit matrices by its module, from the function that calibrates the engine's own layers."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    streams, matrices = model.model.embed_tokens(windows).unbind(), {}
    turns = model.model.rotary_emb(streams[0], torch.arange(windows.shape[1])[None])

    def attend(attention, qkv):
        parts = qkv.split([each.out_features for each in (attention.q_proj, attention.k_proj, attention.v_proj)], 1)
        q, k, v = (part.unflatten(1, (-1, attention.head_dim)).transpose(0, 1)[None] for part in parts)
        mixed = F.scaled_dot_product_attention(*apply_rotary_pos_emb(q, k, *turns), v, is_causal=True, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)

    for layer in model.model.layers:
        own, mlp = layer.self_attn, layer.mlp
        joined = (own.q_proj, own.k_proj, own.v_proj), (own.o_proj,), (mlp.gate_proj, mlp.up_proj)
        qkv, out, gate_up = (torch.cat([each.weight for each in modules]) for modules in joined)
        norm1, norm2 = layer.input_layernorm, layer.post_attention_layernorm
        wide = WideLayer(norm1, qkv, partial(attend, own), out, norm2, gate_up, mlp.down_proj.weight)
        for modules, (codes, scales, input_scales) in zip(joined, calibrate_layer(wide, streams, group), strict=True):
            sizes = [each.out_features for each in modules]
            for module, *rows in zip(modules, codes.split(sizes), scales.split(sizes), strict=True):
                matrices[module] = Int4Matrix(*rows, input_scales)
    return matrices


@contextlib.contextmanager
def narrow_weights(model, bits, cpu_products, calibration=None):
    """Run a Llama's layers as the engine runs its temporal ones, and its head as the engine's heads."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    if any(module.bias is not None for module in modules.values()):
        raise SystemExit("This model has biases, and the engine's products have none.")
    matrices = {} if calibration is None else calibrated(model, calibration, int4_group(cpu_products))
    with torch.inference_mode(), Linears(bits, cpu_products) as linears:
        for name, module in modules.items():
            make = linears.sensitive if name.endswith(("lm_head", "down_proj")) else linears.temporal
            linear = make(matrices.get(module, module.weight))
            module.forward = lambda x, linear=linear: linear(PLAIN, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
    try:
        yield
    finally:
        for module in modules.values():
            del module.forward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text; default: Python's language reference")
    parser.add_argument("--windows", type=int, default=16, help="how many windows of 512 tokens to score")
    parser.add_argument("--bits", type=int, nargs="+", choices=(8, 4), default=(8, 4))
    parser.add_argument("--uncalibrated", action="store_true", help="round each 4-bit weight by itself")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    model, tokenizer = load_model(arguments.model)
    windows = text_windows(tokenizer, arguments.text, arguments.windows)
    baseline = window_losses(model, windows)
    results = {"model": arguments.model, "tokens": windows.numel(), "perplexity": math.exp(baseline.mean())}
    print(f"{arguments.model} on {windows.numel()} tokens: perplexity {results['perplexity']:.3f} in float32")
    for bits in arguments.bits:
        calibration = None if bits == 8 or arguments.uncalibrated else calibration_windows(tokenizer)
        for key, label in (("weights", "weights only, as on a GPU"), ("cpu", "inputs in 8 bits, as on a CPU")):
            with narrow_weights(model, bits, key == "cpu", calibration):
                change = perplexity_change(window_losses(model, windows), baseline)
            results[f"{key}_{bits}bit"] = change._asdict()
            print(f"{bits} bits, {label:30} {change}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
