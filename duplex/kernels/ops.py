"""The operators that a model is built from, as a set that can be swapped whole."""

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
    int8_linear: Callable[..., Tensor]
    copy_rows: Callable[..., Tensor]


PLAIN = Kernels(
    attention.paged_attention,
    twins.rope_write,
    twins.add_norm,
    twins.gate,
    twins.embed_sum,
    twins.depth_attention,
    twins.sample,
    twins.int8_linear,
    twins.copy_rows,
)


def triton_kernels() -> Kernels:
    """Triton is imported here, so a machine without a GPU does not need it."""
    from duplex.kernels.triton import attention, depth, linear, rope, rows, sampling

    return Kernels(
        attention.paged_attention,
        rope.rope_write,
        rows.add_norm,
        rows.gate,
        rows.embed_sum,
        depth.depth_attention,
        sampling.sample,
        linear.int8_linear,
        rows.copy_rows,
    )


def _fake_attention(queries: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(queries, memory_format=torch.contiguous_format)


# Attention's CPU body reads its tables on the host. As an operator it stays opaque to tracing and to `meta` tensors.
_library = torch.library.Library("duplex", "DEF")
_library.define("paged_attention" + torch.library.infer_schema(attention.paged_attention, mutates_args=()))
_library.impl("paged_attention", attention.paged_attention, "CPU")
_library.impl("paged_attention", lambda *args: triton_kernels().paged_attention(*args), "CUDA")
torch.library.register_fake("duplex::paged_attention", _fake_attention, lib=_library)


def fast_kernels(device: torch.device) -> Kernels:
    """The set that a step can be captured with: nothing in it reads a tensor on the host."""
    kernels = triton_kernels() if device.type == "cuda" else PLAIN
    return kernels._replace(paged_attention=torch.ops.duplex.paged_attention.default)
