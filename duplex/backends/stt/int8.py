"""Products in 8-bit integers on a CPU, for the transcribers.

An encoder multiplies hundreds of rows at once. There this is twice as fast as `duplex.kernels.onnx_linear`, which is
made for a row or two.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from duplex.kernels.quantize import GROUP, quantize_int8, rotate


class Int8Linear(torch.nn.Module):
    """Weights and inputs are both rotated first. That spreads each outlier, and cuts Whisper's error to a third."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        codes, scales = quantize_int8(_spread(weight.detach()))
        zeros = torch.zeros(len(codes), dtype=torch.long)
        with warnings.catch_warnings(action="ignore"):  # PyTorch deprecates quantized tensors, and has nothing as quick
            codes = torch._make_per_channel_quantized_tensor(codes, scales.double(), zeros, 0)
            self._packed = torch.ops.quantized.linear_prepack(codes, None)
        self._bias = torch.zeros(len(zeros)) if bias is None else bias.detach().to(torch.float32, copy=True)

    def forward(self, x: Tensor) -> Any:
        x = _spread(x)
        if x.numel() == x.shape[-1]:  # one row
            return self._product(x).add_(self._bias)
        # The operator rounds all rows with one scale, so a loud row would leave the others a few levels.
        peaks = x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)
        return torch.addcmul(self._bias, self._product(x / peaks), peaks)

    def _product(self, x: Tensor) -> Any:
        return torch.ops.quantized.linear_dynamic(x, self._packed, True)  # 7-bit inputs, or AVX2's sums overflow


class Int8Pointwise(Int8Linear):
    """A convolution one step wide, over [batch, channels, time]."""

    def forward(self, x: Tensor) -> Any:
        return super().forward(x.mT).mT


def _spread(x: Tensor) -> Tensor:
    return x if x.shape[-1] % GROUP else rotate(x)


def has_int8() -> bool:
    """PyTorch has quick operators for it on x86."""
    return "fbgemm" in torch.backends.quantized.supported_engines


def place(model: Any, device: str) -> Any:
    """A float32 model as it runs best there: in 16 bits on a GPU, and with 8-bit products on a CPU."""
    if device != "cpu":
        return model.to(device, torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float32)
    for parent in list(model.modules()) if has_int8() else []:
        for name, child in list(parent.named_children()):
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, Int8Linear(child.weight, child.bias))
            elif isinstance(child, torch.nn.Conv1d) and child.kernel_size == (1,):
                setattr(parent, name, Int8Pointwise(child.weight[..., 0], child.bias))
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # the weight file stays mapped while any is a view of it
    return model
