"""From a model's name to a model that is ready to serve."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from duplex.errors import DuplexError
from duplex.frames import FRAME_S
from duplex.kernels.ops import PLAIN, fast_kernels, triton_candidates
from duplex.models.personaplex import seeded
from duplex.models.personaplex.budget import Footprint, Formats, Machine
from duplex.models.personaplex.calibration import calibrated_matrices
from duplex.models.personaplex.checkpoint import Checkpoint, find_checkpoint
from duplex.models.personaplex.fast_path import FastPathReport, adopt_fast_path
from duplex.models.personaplex.formats import Budget, Choice, calls_served, choose_formats
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.invariance import require_invariance
from duplex.models.personaplex.model import PersonaPlex
from duplex.models.personaplex.network import Network
from duplex.models.personaplex.probe import ProbeWork
from duplex.models.personaplex.runner import CudaGraphs, Runner
from duplex.models.personaplex.shapes import lm_layout, mimi_layout, used_size
from duplex.models.personaplex.text import Tokenizer
from duplex.models.personaplex.voices import Loader, find_voices
from duplex.models.personaplex.weights import Weights
from duplex.options import EngineOptions
from duplex.prefill.persona import Voice, voice_from_codes
from duplex.scheduler.costs import FRAME_LIMIT_S
from duplex.scheduler.measure import measure_costs
from duplex.system.devices import bandwidth, choose_device, configure_cuda, free_bytes
from duplex.system.progress import progress_bar

CPU = torch.device("cpu")
TRANSCRIBER_BYTES = 46 * 10**8  # what it asks to find free, and the CUDA context of its process
WEIGHTS_SHARE = 0.55  # of a step on a CPU, that is reading the weights at the speed of memory

log = logging.getLogger("duplex")


class Loaded(NamedTuple):
    model: PersonaPlex
    formats: Formats
    fast_path: FastPathReport | None = None  # what start-up found, if it tried the fast path
    next_up: Budget | None = None


def load_personaplex(name: str, options: EngineOptions) -> PersonaPlex:
    return load_and_report(name, options).model


@torch.inference_mode()
def load_and_report(name: str, options: EngineOptions) -> Loaded:
    """The model on the fastest path that proves itself here, with its costs measured."""
    model, formats, report, next_up = load_plain(name, options)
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
        model.costs = measure_costs(ProbeWork(model), model.capacity, time.perf_counter)
    if model.network.device == CPU:
        log.info(cpu_speed(model, formats))
    else:
        log.info(capacity_line(calls_served(model.capacity, model.costs, options), formats, next_up))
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
    choose = partial(choose_formats, name, checkpoint.geometry, options, adapters=checkpoint.adapters.values())
    machine = describe_machine(device)
    reserved = TRANSCRIBER_BYTES if options.loads_transcriber and can_spare(choose, machine, TRANSCRIBER_BYTES) else 0
    choice = choose(machine._replace(free=machine.free - reserved))

    with _enough_memory(name, device):
        if on_gpu:
            configure_cuda()
        network = build_network(name, checkpoint, choice.budget.formats, device, tokenizer)
        if on_gpu:  # loading leaves gaps in the allocator, so the cache is chosen by what is really left
            free = free_bytes(device) + choice.budget.sizes.weights - reserved
            choice = choose(machine._replace(free=free), loaded=choice.budget.formats)
        sizes, capacity, _ = choice.budget
        memory = network.allocate(capacity.sessions, capacity.pages, capacity.host_pages, sizes.formats.cache)
    runner = Runner(network, memory, PLAIN if on_gpu else fast_kernels(device))
    model = PersonaPlex(name, network, memory, runner, capacity, tokenizer, voices, options.window == "pinned")
    model.step_bytes, model.page_bytes = sizes.read_by_step, sizes.page
    model.info = dataclasses.replace(model.info, precision=str(sizes.formats), notice=choice.notice)
    return Loaded(model, sizes.formats, next_up=choice.next_up)


def describe_machine(device: torch.device) -> Machine:
    if device.type != "cuda":  # there, formats are chosen by memory alone
        return Machine(False, free_bytes(CPU), free_bytes(CPU), bandwidth=math.inf)
    with _enough_memory("the model", device):
        speed, has_bfloat16 = bandwidth(device), torch.cuda.get_device_capability(device) >= (8, 0)
    return Machine(True, free_bytes(device), free_bytes(CPU), speed, has_bfloat16)


def can_spare(choose: Callable[[Machine], Choice], machine: Machine, size: int) -> bool:
    """Whether a GPU can keep that much for another model, at the cost of no more than an 8-bit cache."""
    try:
        whole, rest = (choose(machine._replace(free=machine.free - kept)).budget.formats for kept in (0, size))
    except DuplexError:
        return False
    return machine.on_gpu and rest.weight_bits == whole.weight_bits and rest.cache_bits >= min(8, whole.cache_bits)


def capacity_line(calls: dict[str, int], formats: Formats, next_up: Budget | None) -> str:
    if not calls["duplex"]:
        return f"With {formats.flags}, this GPU is too slow for a long call in real time."
    line = (
        f"With {formats.flags}, this GPU serves {calls['duplex']} duplex calls or {calls['turn']} turn calls on time."
    )
    if next_up:
        line += f" {next_up.formats.flags} would serve about {next_up.calls['duplex']} or {next_up.calls['turn']}."
    return line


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
    if old <= FRAME_LIMIT_S:
        return f"This CPU is quick enough for real time: {times}."
    if new <= FRAME_LIMIT_S:
        return f"This CPU is quick enough for short real-time calls: {times}, and {old * 1000:.0f} at a full window."
    quicker = " --weight-bits 4 is quicker." if formats.weight_bits > 4 else ""
    return f"This CPU is too slow for real time: {times}.{quicker}"


def require_gpu(name: str, options: EngineOptions) -> None:
    """Raise unless a GPU has room for the published model. This costs no download."""
    device = choose_device(options.device)
    if device.type == "cuda":
        choose_formats(name, Geometry(), options, describe_machine(device))
        return
    smallest, speed = Footprint(Geometry(), Formats(torch.float32, 4, 16), on_gpu=False), bandwidth(CPU)
    if smallest.read_by_step / speed <= WEIGHTS_SHARE * FRAME_LIMIT_S and smallest.least <= free_bytes(CPU):
        raise DuplexError(
            "no_device",
            f"No GPU is in use, but this CPU reads memory at {speed / 1e9:.0f} GB/s, which may be quick enough for "
            "PersonaPlex in real time with --weight-bits 4. `duplex check --weight-bits 4` will tell.",
        )
    raise DuplexError("no_device", "PersonaPlex needs a GPU to talk in real time, and none is in use.")


def build_network(
    name: str, checkpoint: Checkpoint, formats: Formats, device: torch.device, tokenizer: Tokenizer
) -> Network:
    layouts = lm_layout(checkpoint.geometry), mimi_layout(checkpoint.geometry.mimi)
    lm, mimi = (
        Weights(checkpoint.lm, layouts[0], formats.dtype, device),
        Weights(checkpoint.mimi, layouts[1], torch.float32, device),
    )
    is_noise = isinstance(checkpoint.lm, seeded.SeededSource)
    calibrated = (
        calibrated_matrices(checkpoint.geometry, lm, tokenizer) if formats.weight_bits == 4 and not is_noise else {}
    )
    to_read = sum(map(used_size, layouts)) - sum(layouts[0][each].used_size for each in calibrated)
    with progress_bar(f"Loading {name}", to_read, " weights") as advance:
        lm.on_read = mimi.on_read = advance
        return Network(checkpoint.geometry, lm, mimi, formats.weight_bits, checkpoint.adapters, calibrated)


def _named_voices(checkpoint: Checkpoint) -> dict[str, Loader]:
    def seeded_voice(name: str) -> Voice:
        return voice_from_codes(seeded.seeded_voice(name))

    if checkpoint.voices:
        return find_voices(checkpoint.voices)
    return {f"{name}.pt": partial(seeded_voice, name) for name in seeded.VOICES if checkpoint.is_seeded}
