"""The operators that a model is built from, as a set that can be swapped whole."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from duplex.kernels import attention, twins


class Kernels(NamedTuple):
    paged_attention: Callable[..., Tensor]
    rope_write: Callable[..., Tensor]
    add_norm: Callable[..., Tensor]
    gate: Callable[..., Tensor]
    embed_sum: Callable[..., Tensor]
    depth_attention: Callable[..., Tensor]
    sample: Callable[..., Tensor]


def _triton(module: str, name: str) -> Callable[..., Tensor]:
    """Triton is imported by the first launch, so a machine without a GPU does not need it."""

    def launch(*args: Any) -> Tensor:
        result: Tensor = getattr(importlib.import_module(f"duplex.kernels.triton.{module}"), name)(*args)
        return result

    return launch


def _fake_attention(queries: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(queries, memory_format=torch.contiguous_format)


# Attention's CPU body reads its tables on the host. As an operator it stays opaque to tracing and to `meta` tensors.
_library = torch.library.Library("duplex", "DEF")
_library.define("paged_attention" + torch.library.infer_schema(attention.paged_attention, mutates_args=()))
_library.impl("paged_attention", attention.paged_attention, "CPU")
_library.impl("paged_attention", _triton("attention", "paged_attention"), "CUDA")
torch.library.register_fake("duplex::paged_attention", _fake_attention, lib=_library)

PLAIN = Kernels(
    attention.paged_attention,
    twins.rope_write,
    twins.add_norm,
    twins.gate,
    twins.embed_sum,
    twins.depth_attention,
    twins.sample,
)


def fast_kernels(device: torch.device) -> Kernels:
    return PLAIN._replace(paged_attention=torch.ops.duplex.paged_attention.default)
