"""Chooses the formats of the weights and the cache: the widest that serve the calls that were asked for, on time."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from duplex.cache.formats import CacheFormat
from duplex.errors import DuplexError
from duplex.models.personaplex.budget import GB, Footprint, Formats, Machine, plan_capacity
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.lora_files import Adapter
from duplex.models.personaplex.runner import bucket_sizes, piggyback_sizes
from duplex.options import EngineOptions
from duplex.scheduler.admission import Load, Wanted
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Capacity

# Bits for the weights and for the cache, from the least loss of quality to the most. 8 bits lose almost nothing, and a
# 4-bit cache loses less than 4-bit weights.
WIDEST_FIRST = ((16, 16), (16, 8), (8, 16), (8, 8), (16, 4), (8, 4), (4, 16), (4, 8), (4, 4))
LOADING_GAPS = 200 * 10**6  # that loading may leave in a GPU's allocator

# For a step's time before there is a model to time. Once there is one, admission goes by what it measures.
KERNEL_SHARE = {16: 0.85, 8: 0.8, 4: 0.7}  # of the speed of a plain read, by the width of what a kernel reads
SMALL_KERNELS_S, ROW_S, ROW_BYTES = 0.003, 30e-6, 50e6
HOST_LINK = 20e9


class Budget(NamedTuple):
    sizes: Footprint
    capacity: Capacity
    calls: dict[str, int]  # that it is expected to serve, in each mode

    @property
    def formats(self) -> Formats:
        return self.sizes.formats


class Choice(NamedTuple):
    budget: Budget
    notice: str | None  # says so, if narrower formats had to be chosen
    next_up: Budget | None  # the widest narrower one that would serve more calls


def choose_formats(
    name: str,
    geometry: Geometry,
    options: EngineOptions,
    machine: Machine,
    adapters: Collection[Adapter] = (),
    loaded: Formats | None = None,
) -> Choice:
    """Once weights are `loaded`, only the cache's format is still open."""
    footprints = [Footprint(geometry, each, machine.on_gpu, adapters) for each in _allowed(geometry, options, machine)]
    gaps = LOADING_GAPS if machine.on_gpu and not loaded else 0
    still_open = [each for each in footprints if not loaded or each.formats[:2] == loaded[:2]]
    fitting = [each for each in still_open if each.least + gaps <= machine.free]
    if not (fitting := fitting or [each for each in still_open[-1:] if each.least <= machine.free]):
        raise _too_small(name, min(still_open, key=lambda each: each.least), machine)

    wanted, mode = options.max_sessions or 1, default_mode(options)
    budgets = _budgets(geometry, fitting, options, machine)
    chosen = _widest_that_serves(budgets, wanted, mode) if machine.on_gpu else budgets[0]
    if chosen.formats.bits == footprints[0].formats.bits:
        notice = None
    else:
        aim = f"that serve {'one call' if wanted == 1 else f'{wanted} calls'} on time" if machine.on_gpu else "that fit"
        aim = aim if max(chosen.calls.values()) >= wanted or not machine.on_gpu else "that come closest to max_sessions"
        notice = f"Using {chosen.formats.flags}, the widest formats {aim}: {machine.free_memory}."
        notice += " `duplex check` measures what that changes."
    narrower = [each for each in footprints[footprints.index(chosen.sizes) + 1 :] if each.least <= machine.free]
    better = (each for each in _budgets(geometry, narrower, options, machine) if each.calls[mode] > chosen.calls[mode])
    return Choice(chosen, notice, next(better, None))


def default_mode(options: EngineOptions) -> str:
    return "turn" if options.has_chat_model else "duplex"


def _widest_that_serves(budgets: list[Budget], wanted: int, mode: str) -> Budget:
    """If none serves them in `mode`, they may be meant as `turn` calls. Failing that, it is the one that serves most.

    Many give `max_sessions` only as a ceiling, so one that is out of reach is no reason for 4-bit weights.
    """
    served = (each for kind in (mode, "turn") for each in budgets if each.calls[kind] >= wanted)
    sound = [each for each in budgets if each.formats.weight_bits > 4 and each.calls[mode]] or budgets
    return next(served, None) or max(
        sound, key=lambda each: (each.calls[mode], not each.calls[mode] and -each.sizes.weights)
    )


def _budgets(geometry: Geometry, footprints: list[Footprint], options: EngineOptions, machine: Machine) -> list[Budget]:
    """Without those that `cache_gb` does not suit, unless that is all of them."""
    budgets, refusals = [], []
    for sizes in footprints:
        try:
            capacity = plan_capacity(geometry, sizes, options, machine)
        except DuplexError as error:
            refusals.append(error)
            continue
        budgets.append(
            Budget(sizes, capacity, calls_served(capacity, _expected_costs(sizes, capacity, machine), options))
        )
    if refusals and not budgets:
        raise refusals[0]
    return budgets


def calls_served(capacity: Capacity, costs: Costs, options: EngineOptions) -> dict[str, int]:
    """In each mode. Admission takes a lone call however slow it will be, but here that counts as none."""
    load = Load(capacity, costs)
    on_time = load.serves_one(Wanted(True, options.window_s))
    return {mode: on_time * load.most_calls(Wanted(mode == "duplex", options.window_s)) for mode in ("duplex", "turn")}


def _expected_costs(sizes: Footprint, capacity: Capacity, machine: Machine) -> Costs:
    speed, (weight_bits, cache_bits) = machine.bandwidth, sizes.formats.bits
    row_s = ROW_S + ROW_BYTES / speed
    return Costs(
        Cost(SMALL_KERNELS_S + sizes.read_by_step / (speed * KERNEL_SHARE[weight_bits]), row_s),
        move=Cost(0, sizes.page / HOST_LINK),
        rows_per_page=sizes.page / (speed * KERNEL_SHARE[cache_bits]) / row_s,
        asynchronous=True,
        batch_sizes=tuple(bucket_sizes(capacity.sessions)),
        piggybacks=tuple(each._replace(rows=each.heard / 2) for each in piggyback_sizes(capacity)),
    )


def _allowed(geometry: Geometry, options: EngineOptions, machine: Machine) -> Iterator[Formats]:
    if options.dtype:
        dtypes = [getattr(torch, options.dtype)]
    elif machine.on_gpu:
        dtypes = [torch.bfloat16 if machine.has_bfloat16 else torch.float16]
    else:
        dtypes = [torch.float32, torch.bfloat16]
    asked_weights, asked_cache, head_dim = options.weight_bits, options.cache_bits, geometry.temporal.head_dim
    for weight_bits, cache_bits in WIDEST_FIRST:
        if asked_weights not in (None, weight_bits) or asked_cache not in (None, cache_bits):
            continue
        # An 8-bit cache costs less quality than narrow weights do. On a CPU it costs time, though.
        if machine.on_gpu and weight_bits < cache_bits == 16 and not (asked_weights or asked_cache):
            continue
        if CacheFormat.for_bits(cache_bits, dtypes[0]).supports(head_dim):
            yield from (Formats(dtype, weight_bits, cache_bits) for dtype in dtypes)
        elif asked_cache:
            message = f"cache_bits=4 needs heads whose size is a power of two, from 16, and this model's is {head_dim}."
            raise DuplexError("invalid_option", message)


def _too_small(name: str, smallest: Footprint, machine: Machine) -> DuplexError:
    flags = {"--weight-bits 4": smallest.formats.weight_bits, "--cache-bits 4": smallest.formats.cache_bits}
    narrower = " ".join(flag for flag, bits in flags.items() if bits > 4)
    tuned = f", {smallest.adapters / GB:.1f} GB of adapters" if smallest.adapters else ""
    return DuplexError(
        "out_of_memory",
        f"{name} needs {smallest.least / GB:.1f} GB for its weights{tuned} and one call, and {machine.free_memory}. "
        f"Free some, {f'pass {narrower}, ' if narrower else ''}or use a larger machine.",
    )
