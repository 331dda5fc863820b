"""What this machine has to run a model on."""

import gc
import os
from pathlib import Path

import torch

from duplex.errors import DuplexError


def choose_device(wanted: str | None) -> torch.device:
    try:
        device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise DuplexError("invalid_option", f"{wanted!r} is not a device. Use cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise DuplexError(
            "no_device", f"PyTorch finds no GPU for {device}. Install a CUDA build, or use the device cpu."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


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


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
