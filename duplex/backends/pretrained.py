"""Loading for the models that come through `transformers`."""

import inspect
from pathlib import Path
from typing import Any

import torch

from duplex.errors import DuplexError
from duplex.system.hub import hub_file, optional_hub_file


class HalfLinear(torch.nn.Module):
    """Weights in 16 bits and arithmetic in 32: half the memory to read for each token, and the same answers."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.to(torch.float32, copy=True)
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.float(), bias)

    def forward(self, x: torch.Tensor) -> Any:
        return torch.ops.quantized.linear_dynamic_fp16(x, self._packed)


def halve(model: Any) -> None:
    """Where PyTorch has the operator, which is on x86."""
    if "fbgemm" in torch.backends.quantized.supported_engines:
        for parent in [module for module in model.modules() if not isinstance(module, torch.nn.Linear)]:
            for name in [name for name, child in parent.named_children() if isinstance(child, torch.nn.Linear)]:
                setattr(parent, name, HalfLinear(getattr(parent, name)))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32, copy=True)  # the weight file stays mapped while any is a view


def cache_argument(module: Any) -> str:
    """Its name differs between releases of `transformers`. The cache is updated in place in all of them."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def pretrained(loader: Any, name: str, *files: str, **options: Any) -> Any:
    """From a folder, from the cache without asking the network, or else from the hub.

    `files` are any more that it needs, whose absence from the cache `transformers` would pass over in silence.
    """
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if not Path(name).is_dir():
        if hub_file(name, "config.json") is None:  # this explains a refusal or a wrong name
            raise DuplexError("unknown_model", f"{name} has no config.json, so it is not a transformers model.")
        for file in ("tokenizer.json", "tokenizer_config.json", "model.safetensors", *files):  # with progress
            optional_hub_file(name, file)
    try:
        return loader.from_pretrained(name, local_files_only=True, **options)
    except OSError:
        return loader.from_pretrained(name, **options)
