"""What fits in memory, in some formats: the pages, and how many calls."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from duplex.cache.formats import CacheFormat, Float
from duplex.cache.pages import PAGE, context_within, window_pages
from duplex.cache.store import page_bytes
from duplex.errors import DuplexError
from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.linear import lm_bytes
from duplex.models.personaplex.lora_files import Adapter
from duplex.models.personaplex.mimi import ring_pages
from duplex.models.personaplex.network import ENCODE_PASS_FRAMES, MAX_ENCODE_FRAMES
from duplex.models.personaplex.shapes import lm_layout, mimi_layout, used_size
from duplex.options import EngineOptions
from duplex.scheduler.admission import USUAL_PERSONA, usual_pages
from duplex.scheduler.background import MAX_UNITS
from duplex.scheduler.job import Capacity

GB = 10**9
MAX_SESSIONS = {"cpu": 16, "cuda": 320}  # unless asked for more
GPU_SLACK = 500 * 10**6  # for CUDA's modules, cuBLAS, graphs, and the allocator's fragments
PREFIX_PAGES = 256  # room for personas that no call is using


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

    @property
    def flags(self) -> str:
        return "--weight-bits {} --cache-bits {}".format(*self.bits)

    def __str__(self) -> str:
        """Such as "bfloat16+int8_cache+int4_weights"."""
        parts = {"cache": self.cache_bits, "weights": self.weight_bits}
        narrow = [f"int{bits}_{part}" for part, bits in parts.items() if bits < 16]
        return "+".join([str(self.dtype).removeprefix("torch."), *narrow])


class Machine(NamedTuple):
    on_gpu: bool
    free: int  # bytes on the device, before the weights load
    host_free: int
    bandwidth: float  # of the device's memory, in bytes a second
    has_bfloat16: bool = True

    @property
    def free_memory(self) -> str:
        return f"{self.free / GB:.1f} GB is free on the {'GPU' if self.on_gpu else 'host'}"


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
        heard = min(sessions * MAX_ENCODE_FRAMES, ENCODE_PASS_FRAMES)
        frames = max(sessions, heard // 2) + heard + MAX_ENCODE_FRAMES
        prefill = MAX_UNITS * self._geometry.temporal.dim * 128  # a token's activations are under 32 widths of float32
        ranks = max(MAX_UNITS, sessions) * self._ranks * 36  # the adapters' kernel keeps eight float32 sums, and a mask
        return frames * codec_frame + prefill + ranks + (GPU_SLACK if self._on_gpu else 0)

    def besides_calls(self, sessions: int) -> int:
        return self.weights + self.workspace(sessions) + self.codec_slot + self.page  # with the scratch slot and page

    @property
    def least(self) -> int:
        """To serve one call."""
        return self.besides_calls(1) + self.call


def plan_capacity(geometry: Geometry, sizes: Footprint, options: EngineOptions, machine: Machine) -> Capacity:
    on_gpu, free, host_free = machine[:3]
    window, longest = (
        window_pages(context := geometry.temporal.context),
        context_within(context, USUAL_PERSONA, options.window_s),
    )
    if (options.host_cache_gb or 0) * GB > host_free:
        raise DuplexError("out_of_memory", f"host_cache_gb is more than the {host_free / GB:.1f} GB that is free.")
    may_drop = options.window == "pinned" and not options.batch_invariant
    wanted = options.max_sessions or MAX_SESSIONS["cuda" if on_gpu else "cpu"]

    def host_bytes(cache_bytes: int) -> int:
        if options.host_cache_gb is None:
            return min(host_free // 2, 2 * cache_bytes) if on_gpu else 0
        return int(options.host_cache_gb * GB)

    def calls_in(cache_bytes: int) -> int:
        """`turn` calls of the usual length, of which about half are on the device at any moment.

        A parked call keeps its codec slot there, and at least one whole window must be there too.
        """
        usual = min(usual_pages(window, may_drop), window_pages(longest)) * sizes.page + sizes.codec_slot
        parked_or_not = min(cache_bytes + host_bytes(cache_bytes), 2 * cache_bytes) // usual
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

    sessions = min(most, calls_in(cache_bytes))
    pages = min((cache_bytes - sessions * sizes.codec_slot) // sizes.page, sessions * window + PREFIX_PAGES)
    shortfall = sessions * window - pages
    host_pages = min(host_bytes(cache_bytes) // sizes.page, shortfall + PAGE) if shortfall > 0 else 0
    return Capacity(sessions, context, pages, host_pages, may_drop)
