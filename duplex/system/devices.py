"""What this machine has to run a model on."""

import gc
import logging
import os
import time
from pathlib import Path

import torch

from duplex.errors import DuplexError

log = logging.getLogger("duplex")


def choose_device(wanted: str | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise DuplexError("invalid_option", f"{wanted!r} is not a device. Use cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        if not wanted and torch.version.cuda and torch.cuda.device_count():  # counted without starting CUDA
            log.warning("This machine's GPU cannot be used. %s", why_no_gpu())
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DuplexError("no_device", f"PyTorch finds no GPU for {device}. {why_no_gpu()} Or use the device cpu.")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise DuplexError("no_device", f"PyTorch finds no GPU for {device}. The last one is cuda:{count - 1}.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def has_gpu() -> bool:
    """Without starting CUDA, which would take some of its memory."""
    return torch.cuda.device_count() > 0


def why_no_gpu() -> str:
    """Why CUDA is not available, and what to do about it."""
    if not torch.version.cuda:
        return "This build of PyTorch has no CUDA. Install a CUDA build."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if "too old" in str(error) or "driver version is insufficient" in str(error):
            return (
                f"The NVIDIA driver is too old for this PyTorch, which was built for CUDA {torch.version.cuda}. "
                "Update the driver, or install a build of PyTorch for the CUDA version that nvidia-smi shows."
            )
        return f"CUDA did not start: {str(error).splitlines()[0].rstrip('.')}."
    return "CUDA started, and lists no device."


def configure_cuda() -> None:
    """Set the process-wide switches that serving on a GPU depends on."""
    torch.set_float32_matmul_precision("highest")  # TF32 would change the codec's codes
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and every step has one


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()  # an earlier model may be waiting in a reference cycle
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    try:
        available = _fields(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    except (OSError, KeyError):
        # No figure for what is free outside Linux, so count on most of what is fitted.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4 if hasattr(os, "sysconf") else 2**34
    try:  # a container's limit
        group = Path("/sys/fs/cgroup")
        return min(available, int((group / "memory.max").read_text()) - _fields(group / "memory.stat")["anon"])
    except (OSError, KeyError, ValueError):
        return available


def bandwidth(device: torch.device) -> float:
    """Bytes a second, reading more than any cache holds: the best of a few tries."""
    data, passes = torch.ones(2**26, device=device), 32 if device.type == "cuda" else 1
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        torch.stack([data.sum() for _ in range(passes)]).cpu()
        seconds.append(time.perf_counter() - started)
    return passes * data.nbytes / min(seconds)


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
