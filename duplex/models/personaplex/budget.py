"""Decides what fits: the formats of the weights and the cache, the pages, and how many calls."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from duplex.cache.formats import CacheFormat, Float
from duplex.cache.pages import PAGE, window_pages
from duplex.cache.store import page_bytes
from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.linear import lm_bytes
from duplex.models.personaplex.lora_files import Adapter
from duplex.models.personaplex.mimi import ring_pages
from duplex.models.personaplex.network import MAX_ENCODE_FRAMES
from duplex.models.personaplex.shapes import lm_layout, mimi_layout, used_size
from duplex.options import EngineOptions
from duplex.scheduler.background import MAX_UNITS
from duplex.scheduler.job import Capacity

GB = 10**9
MAX_SESSIONS = {"cpu": 16, "cuda": 256}  # unless asked for more
GPU_SLACK = 500 * 10**6  # for CUDA's modules, cuBLAS, graphs, and the allocator's fragments
PREFIX_PAGES = 256  # room for personas that no call is using
# Bits for the weights and for the cache, from the least loss of quality to the most. 8 bits lose almost nothing, and a
# 4-bit cache loses less than 4-bit weights.
WIDEST_FIRST = ((16, 16), (16, 8), (8, 16), (8, 8), (16, 4), (8, 4), (4, 16), (4, 8), (4, 4))


class Formats(NamedTuple):
    """16 bits stands for not quantised, whatever the dtype."""

    dtype: torch.dtype
    weight_bits: int
    cache_bits: int

    @property
    def bits(self) -> tuple[int, int]:
        return self.weight_bits, self.cache_bits

    @property
    def cache(self) -> CacheFormat:
        return CacheFormat.for_bits(self.cache_bits, self.dtype)

    def __str__(self) -> str:
        """Such as "bfloat16+int8_cache+int4_weights"."""
        parts = {"cache": self.cache_bits, "weights": self.weight_bits}
        narrow = [f"int{bits}_{part}" for part, bits in parts.items() if bits < 16]
        return "+".join([str(self.dtype).removeprefix("torch."), *narrow])


@dataclass(frozen=True)
class Budget:
    formats: Formats
    capacity: Capacity
    weight_bytes: int
    step_bytes: int  # the weights that each step reads: all but the embeddings
    page_bytes: int
    notice: str | None  # says so, if narrower formats had to be chosen


class Footprint:
    """The device memory that each part of a model takes, in bytes."""

    def __init__(self, geometry: Geometry, formats: Formats, on_gpu: bool, adapters: Collection[Adapter] = ()) -> None:
        stack, codec = geometry.temporal, geometry.mimi.transformer
        self._geometry, self._on_gpu, self.formats = geometry, on_gpu, formats
        self.weights = lm_bytes(geometry, formats.dtype, formats.weight_bits, on_gpu)
        self.weights += used_size(mimi_layout(geometry.mimi)) * 4
        embeddings = sum(stored.used_size for name, stored in lm_layout(geometry).items() if "emb." in name)
        self.read_by_step = self.weights - embeddings * formats.dtype.itemsize
        self.adapters = sum(used_size(adapter.layout) for adapter in adapters) * formats.dtype.itemsize
        self.weights += self.adapters
        self._ranks = sum(adapter.rank for adapter in adapters)
        self.page = page_bytes(stack.layers, stack.heads, stack.head_dim, formats.cache)
        self.window = window_pages(stack.context) * self.page
        codec_page = page_bytes(codec.layers, codec.heads, codec.head_dim, Float(torch.float32))
        self.codec_slot = 2 * ring_pages(codec, MAX_ENCODE_FRAMES) * codec_page  # one call's encoder and decoder
        self.call = self.window + self.codec_slot

    def workspace(self, sessions: int) -> int:
        """For results that live within a pass. It grows with the calls, so a small card sets little aside."""
        codec_frame = FRAME_SAMPLES * self._geometry.mimi.filters * 4 * 6  # six copies of its widest layer, in float32
        # Frames in the codec at once: a step's, which its graph keeps; a pass that encodes users; a voice clip's chunk.
        frames = sessions + min(sessions * MAX_ENCODE_FRAMES, MAX_UNITS) + MAX_ENCODE_FRAMES
        prefill = MAX_UNITS * self._geometry.temporal.dim * 128  # a token's activations are under 32 widths of float32
        ranks = max(MAX_UNITS, sessions) * self._ranks * 36  # the adapters' kernel keeps eight float32 sums, and a mask
        return frames * codec_frame + prefill + ranks + (GPU_SLACK if self._on_gpu else 0)

    def besides_calls(self, sessions: int) -> int:
        return self.weights + self.workspace(sessions) + self.codec_slot + self.page  # with the scratch slot and page

    @property
    def least(self) -> int:
        """To serve one call."""
        return self.besides_calls(1) + self.call


def plan_budget(
    name: str,
    geometry: Geometry,
    options: EngineOptions,
    on_gpu: bool,
    free: int,
    host_free: int,
    formats: Formats | None = None,
    adapters: Collection[Adapter] = (),
) -> Budget:
    """`free` is the bytes free on the device before the weights load, and `host_free` those in host memory.

    Unless `formats` are given, this takes the widest that the options allow and that leave room for one call.
    """
    allowed = [formats] if formats else list(_allowed_formats(geometry, options, on_gpu))
    footprints = [Footprint(geometry, each, on_gpu, adapters) for each in allowed]
    chosen = next((each for each in footprints if each.least <= free), None)
    where = f"{free / GB:.1f} GB is free on the {'GPU' if on_gpu else 'host'}"
    if chosen is None:
        smallest = min(footprints, key=lambda each: each.least)
        flags = {"--weight-bits 4": smallest.formats.weight_bits, "--cache-bits 4": smallest.formats.cache_bits}
        narrower = " ".join(flag for flag, bits in flags.items() if bits > 4)
        tuned = f", {smallest.adapters / GB:.1f} GB of adapters" if adapters else ""
        raise DuplexError(
            "out_of_memory",
            f"{name} needs {smallest.least / GB:.1f} GB for its weights{tuned} and one call, and {where}. "
            f"Free some, {f'pass {narrower}, ' if narrower else ''}or use a larger machine.",
        )

    notice, widest = None, [each for each in footprints if each.formats.bits == allowed[0].bits]
    if chosen not in widest:
        notice = (
            f"Using --weight-bits {chosen.formats.weight_bits} --cache-bits {chosen.formats.cache_bits}, the widest "
            f"formats that fit: {where}, and the widest of all need {widest[-1].least / GB:.1f} GB. "
            "`duplex check` measures what that changes."
        )
    capacity = _capacity(geometry, chosen, options, on_gpu, free, host_free)
    return Budget(chosen.formats, capacity, chosen.weights, chosen.read_by_step, chosen.page, notice)


def _allowed_formats(geometry: Geometry, options: EngineOptions, on_gpu: bool) -> Iterator[Formats]:
    if options.dtype:
        dtypes = [getattr(torch, options.dtype)]
    else:
        dtypes = [torch.bfloat16] if on_gpu else [torch.float32, torch.bfloat16]
    asked_weights = options.weight_bits
    asked_cache = options.cache_bits
    head_dim = geometry.temporal.head_dim
    for weight_bits, cache_bits in WIDEST_FIRST:
        if asked_weights not in (None, weight_bits) or asked_cache not in (None, cache_bits):
            continue
        if CacheFormat.for_bits(cache_bits, dtypes[0]).supports(head_dim):
            yield from (Formats(dtype, weight_bits, cache_bits) for dtype in dtypes)
        elif asked_cache:
            message = f"cache_bits=4 needs heads whose size is a power of two, from 16, and this model's is {head_dim}."
            raise DuplexError("invalid_option", message)


def _capacity(
    geometry: Geometry, sizes: Footprint, options: EngineOptions, on_gpu: bool, free: int, host_free: int
) -> Capacity:
    if (options.host_cache_gb or 0) * GB > host_free:
        raise DuplexError("out_of_memory", f"host_cache_gb is more than the {host_free / GB:.1f} GB that is free.")
    wanted = options.max_sessions or MAX_SESSIONS["cuda" if on_gpu else "cpu"]

    def host_bytes(cache_bytes: int) -> int:
        if options.host_cache_gb is None:
            return min(host_free // 2, 2 * cache_bytes) if on_gpu else 0
        return int(options.host_cache_gb * GB)

    def calls_in(cache_bytes: int) -> int:
        """A parked call keeps its codec slot on the device, and at least one whole window must be there too."""
        parked_or_not = (cache_bytes + host_bytes(cache_bytes)) // sizes.call
        return min(wanted, parked_or_not, (cache_bytes - sizes.window) // sizes.codec_slot)

    # More calls need more workspace, which leaves less for their cache. This is the most calls for which both fit.
    most = next(count for count in range(wanted, 0, -1) if calls_in(free - sizes.besides_calls(count)) >= count)
    cache_bytes = free - sizes.besides_calls(most)
    if options.cache_gb is not None:
        if not sizes.call <= options.cache_gb * GB <= cache_bytes:
            limits = f"from {math.ceil(sizes.call / 10**6) / 1000} (one call) to {cache_bytes // 10**6 / 1000}"
            raise DuplexError("out_of_memory", f"cache_gb must be {limits} here.")
        cache_bytes = round(options.cache_gb * GB)
    elif not on_gpu:
        cache_bytes = max(sizes.call, cache_bytes // 2)  # host memory is shared with everything else

    sessions, window = min(most, calls_in(cache_bytes)), window_pages(geometry.temporal.context)
    pages = min((cache_bytes - sessions * sizes.codec_slot) // sizes.page, sessions * window + PREFIX_PAGES)
    shortfall = sessions * window - pages
    host_pages = min(host_bytes(cache_bytes) // sizes.page, shortfall + PAGE) if shortfall > 0 else 0
    return Capacity(sessions, geometry.temporal.context, pages, host_pages)
