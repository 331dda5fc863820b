"""What narrow weights cost in perplexity, on a trained text model.

Seeded weights have no outliers, so they say nothing about quality. This puts a small Llama's matrices through the
engine's own quantisers and products. It is a stand-in: it is not PersonaPlex, and it is fifty times smaller.
"""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))

from duplex.kernels.ops import PLAIN
from duplex.models.personaplex.linear import Linears

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


@contextlib.contextmanager
def narrow_weights(model, bits, cpu_products):
    """Run a Llama's layers as the engine runs its temporal ones, and its head as the engine's heads."""
    modules = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    if any(module.bias is not None for module in modules):
        raise SystemExit("This model has biases, and the engine's products have none.")
    with torch.inference_mode(), Linears(bits, cpu_products) as linears:
        for module in modules:
            linear = (linears.sensitive if module is model.lm_head else linears.temporal)(module.weight)
            module.forward = lambda x, linear=linear: linear(PLAIN, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text; default: Python's language reference")
    parser.add_argument("--windows", type=int, default=16, help="how many windows of 512 tokens to score")
    parser.add_argument("--bits", type=int, nargs="+", choices=(8, 4), default=(8, 4))
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    model, tokenizer = load_model(arguments.model)
    windows = text_windows(tokenizer, arguments.text, arguments.windows)
    baseline = window_losses(model, windows)
    results = {"model": arguments.model, "tokens": windows.numel(), "perplexity": math.exp(baseline.mean())}
    print(f"{arguments.model} on {windows.numel()} tokens: perplexity {results['perplexity']:.3f} in float32")
    for bits in arguments.bits:
        for key, label in (("weights", "weights only, as on a GPU"), ("cpu", "inputs in 8 bits, as on a CPU")):
            with narrow_weights(model, bits, cpu_products=key == "cpu"):
                change = perplexity_change(window_losses(model, windows), baseline)
            results[f"{key}_{bits}bit"] = change._asdict()
            print(f"{bits} bits, {label:30} {change}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
