"""From a model's name to a model that is ready to serve."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from duplex.errors import DuplexError
from duplex.frames import FRAME_S
from duplex.kernels.ops import PLAIN, fast_kernels, triton_candidates
from duplex.models.personaplex import seeded
from duplex.models.personaplex.budget import Footprint, Formats, plan_budget
from duplex.models.personaplex.checkpoint import Checkpoint, find_checkpoint
from duplex.models.personaplex.fast_path import FastPathReport, adopt_fast_path
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.invariance import require_invariance
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.network import Network
from duplex.models.personaplex.probe import measure_costs
from duplex.models.personaplex.runner import CudaGraphs, Runner
from duplex.models.personaplex.shapes import lm_layout, mimi_layout, used_size
from duplex.models.personaplex.text import Tokenizer
from duplex.models.personaplex.voices import Loader, find_voices
from duplex.models.personaplex.weights import Weights
from duplex.options import EngineOptions
from duplex.prefill.persona import Voice, voice_from_codes
from duplex.scheduler.admission import STEP_LIMIT_S
from duplex.system.devices import bandwidth, choose_device, configure_cuda, free_bytes
from duplex.system.progress import progress_bar

CPU = torch.device("cpu")
WEIGHTS_SHARE = 0.6  # of a step on a CPU, that is reading the weights at the speed of memory

log = logging.getLogger("duplex")


class Loaded(NamedTuple):
    model: PersonaPlex
    formats: Formats
    fast_path: FastPathReport | None = None  # what start-up found, if it tried the fast path


def load_personaplex(name: str, options: EngineOptions) -> PersonaPlex:
    return load_and_report(name, options).model


@torch.inference_mode()
def load_and_report(name: str, options: EngineOptions) -> Loaded:
    """The model on the fastest path that proves itself here, with its costs measured."""
    model, formats, report = load_plain(name, options)
    with _enough_memory(name, model.network.device), model.on_device():
        if model.network.device.type == "cuda":
            log.info("Compiling and checking the GPU kernels. The first start on a machine takes a minute or two.")
            report = adopt_fast_path(
                model, formats.weight_bits, triton_candidates, CudaGraphs, not options.batch_invariant
            )
        if options.batch_invariant:
            model.make_invariant()
        if options.batch_invariant and model.network.device.type == "cuda":
            require_invariance(model)
        model.costs = measure_costs(model)
    if model.network.device == CPU:
        log.info(cpu_speed(model, formats))
    return Loaded(model, formats, report)


@torch.inference_mode()
def load_plain(name: str, options: EngineOptions) -> Loaded:
    """The model on the plain path. It can be stepped and scored, but not served, as it has no costs yet."""
    device = choose_device(options.device)
    on_gpu = device.type == "cuda"
    checkpoint = find_checkpoint(name, options)
    tokenizer = Tokenizer(checkpoint.tokenizer)
    if tokenizer.size > checkpoint.geometry.text_card:
        raise DuplexError("invalid_model", f"{checkpoint.tokenizer} has more pieces than {name} has text tokens.")
    voices = _named_voices(checkpoint)
    plan = partial(plan_budget, name, checkpoint.geometry, options, on_gpu, adapters=checkpoint.adapters.values())
    budget = plan(free_bytes(device), free_bytes(CPU))
    formats, notice = budget.formats, budget.notice

    with _enough_memory(name, device):
        if on_gpu:
            configure_cuda()
        network = build_network(name, checkpoint, formats.dtype, device, formats.weight_bits)
        if on_gpu:  # loading leaves gaps in the allocator, so the cache is sized by what is really left
            budget = plan(free_bytes(device) + budget.weight_bytes, free_bytes(CPU), formats)
        capacity = budget.capacity
        memory = network.allocate(capacity.sessions, capacity.pages, capacity.host_pages, formats.cache)
    runner = Runner(network, memory, PLAIN if on_gpu else fast_kernels(device))
    model = PersonaPlex(name, network, memory, runner, capacity, tokenizer, voices, options.window == "pinned")
    model.step_bytes, model.page_bytes = budget.step_bytes, budget.page_bytes
    model.info = dataclasses.replace(model.info, precision=str(formats), notice=notice)
    return Loaded(model, formats)


@contextlib.contextmanager
def _enough_memory(name: str, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise DuplexError(
            "out_of_memory", f"Memory ran out while loading {name}. Stop other programs on {device}, or lower cache_gb."
        ) from None


def cpu_speed(model: PersonaPlex, formats: Formats) -> str:
    """Says whether this CPU keeps up with one call, going by the costs that were measured."""
    costs = model.costs
    new, old = (costs.step.seconds(costs.step_units(1, pages)) for pages in (0, model.capacity.window))
    times = f"a step takes {new * 1000:.0f} ms of each {FRAME_S * 1000:.0f} ms frame"
    if old <= STEP_LIMIT_S:
        return f"This CPU is quick enough for real time: {times}."
    if new <= STEP_LIMIT_S:
        return f"This CPU is quick enough for short real-time calls: {times}, and {old * 1000:.0f} at a full window."
    quicker = " --weight-bits 4 is quicker." if formats.weight_bits > 4 else ""
    return f"This CPU is too slow for real time: {times}.{quicker}"


def require_gpu(name: str, options: EngineOptions) -> None:
    """Raise unless a GPU has room for the published model. This costs no download."""
    device = choose_device(options.device)
    if device.type == "cuda":
        plan_budget(name, Geometry(), options, True, free_bytes(device), free_bytes(CPU))
        return
    smallest, speed = Footprint(Geometry(), Formats(torch.float32, 4, 16), on_gpu=False), bandwidth(CPU)
    if smallest.read_by_step / speed <= WEIGHTS_SHARE * STEP_LIMIT_S and smallest.least <= free_bytes(CPU):
        raise DuplexError(
            "no_device",
            f"No GPU is in use, but this CPU reads memory at {speed / 1e9:.0f} GB/s, which may be quick enough for "
            "PersonaPlex in real time with --weight-bits 4. `duplex check --weight-bits 4` will tell.",
        )
    raise DuplexError("no_device", "PersonaPlex needs a GPU to talk in real time, and none is in use.")


def build_network(
    name: str, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, weight_bits: int = 16
) -> Network:
    layouts = lm_layout(checkpoint.geometry), mimi_layout(checkpoint.geometry.mimi)
    lm, mimi = (
        Weights(checkpoint.lm, layouts[0], dtype, device),
        Weights(checkpoint.mimi, layouts[1], torch.float32, device),
    )
    with progress_bar(f"Loading {name}", sum(map(used_size, layouts)), " weights") as advance:
        lm.on_read = mimi.on_read = advance
        return Network(checkpoint.geometry, lm, mimi, weight_bits, checkpoint.adapters)


def _named_voices(checkpoint: Checkpoint) -> dict[str, Loader]:
    def seeded_voice(name: str) -> Voice:
        return voice_from_codes(seeded.seeded_voice(name))

    if checkpoint.voices:
        return find_voices(checkpoint.voices)
    return {f"{name}.pt": partial(seeded_voice, name) for name in seeded.VOICES if checkpoint.is_seeded}
