"""What can be known about the GPU path without a GPU, and the rest for when there is one."""

import copy
import random
import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from duplex.cache.formats import CacheFormat
from duplex.cache.store import PageStore
from duplex.errors import DuplexError
from duplex.kernels.ops import PLAIN, fast_kernels, triton_kernels
from duplex.models.base import Directive, Row
from duplex.models.personaplex.fast_path import (
    PLAIN_PATH_SESSIONS,
    SKIP_VARIABLE,
    FastPathReport,
    adopt_fast_path,
    choose_tilings,
)
from duplex.models.personaplex.piggyback import fill_heard
from duplex.models.personaplex.probe import largest_error, piggyback_trial, trial
from duplex.models.personaplex.runner import Runner, bucket_sizes
from duplex.models.personaplex.stepper import Stepper
from duplex.scheduler.costs import Piggyback
from tests.support.checkpoints import TINY, USER_FRAMES, load
from tests.support.conversation import free_run, opened
from tests.support.meta import META, meta_network, meta_prefill, meta_step

CPU = torch.device("cpu")


def traced(step):
    """Like a CUDA graph: the same operations on the same buffers, with no Python in between."""
    graph = make_fx(lambda: tuple(step()))()
    return graph.forward


def crowd(model, seed):
    """The audio of calls that join, are steered at random and leave."""
    rng, stepper, calls, audio = random.Random(seed), Stepper(model), [], []
    for frame in USER_FRAMES[:30]:
        if len(calls) < 4 and rng.random() < 0.4:
            calls.append(opened(stepper, "ab " * rng.randint(0, 3), greedy=rng.random() < 0.3, seed=rng.randrange(99)))
            stepper.prefill(calls[-1:])
        if calls and rng.random() < 0.2:
            stepper.close(calls.pop(rng.randrange(len(calls))))
        directive = rng.choice([Directive.FREE, Directive.FREE, Directive.HOLD, Directive.START])
        audio += [output.pcm for output in stepper.step(calls, [frame] * len(calls), directive)]
    return np.stack(audio)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_full_size_step_and_prefill_read_nothing_on_the_host(bits):
    network = meta_network(bits, layers=32 if bits == 16 else 2, ranks=() if bits == 16 else (32, 128))
    memory = network.allocate(8, 2000, 0, CacheFormat.for_bits(bits, torch.bfloat16))
    assert meta_step(network, memory, fast_kernels(META), 8).packed.shape == (8, 1920 + 17)
    assert meta_step(network, memory, fast_kernels(META), 8, Piggyback(256)).packed.shape == (8 + 1, 1920 + 17)
    assert meta_prefill(network, memory, fast_kernels(META), 250).shape == (1, 8, 8)


@torch.inference_mode()
@pytest.mark.slow
def test_a_step_traced_once_replays_right_while_calls_come_and_go(tiny_folder):
    model = load(tiny_folder)
    eager = crowd(model, seed=1)
    model.runner = Runner(model.network, model.memory, fast_kernels(CPU), traced, [2, 4])
    np.testing.assert_allclose(crowd(model, seed=1), eager, atol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the kernels themselves")
@torch.inference_mode()
@pytest.mark.slow
def test_the_interpreted_kernels_run_a_whole_step(window_folder):
    pytest.importorskip("triton", reason="Triton is not installed")
    model = load(window_folder(40))
    interpreted = Runner(model.network, model.memory, triton_kernels())
    assert largest_error(trial(model, interpreted, calls=1), trial(model, model.runner, calls=1)) < 1e-4
    apart, model.runner = piggyback_trial(model, None), interpreted
    interpreted.add_piggybacks([Piggyback(16)])
    assert largest_error(piggyback_trial(model, Piggyback(16)), apart) < 1e-4


@pytest.fixture(scope="module")
def loaded(window_folder):
    model = load(window_folder(100))
    return model, free_run(model, frames=USER_FRAMES[:3]).tokens


@pytest.fixture
def start_up(loaded):
    """Starts a model whose "kernels" are its twins, except those given, and checks that it then computes rightly."""

    @torch.inference_mode()
    def start(capture=lambda step: step, candidates=None, **kernels):
        model = copy.copy(loaded[0])
        offered = {name: [kernels.get(name) or partial(twin)] for name, twin in PLAIN._asdict().items()}
        adopt_fast_path(model, 16, candidates or (lambda: offered), lambda: capture)
        np.testing.assert_array_equal(free_run(model, frames=USER_FRAMES[:3]).tokens, loaded[1])
        return model

    return start


def on_twins(model):
    """The operators that fell back. This model has no narrow weights or adapters, so it keeps their twins."""
    same = {name for name, twin in PLAIN._asdict().items() if getattr(model.runner.ops, name) == twin}
    return same - {"int8_linear", "int4_linear", "add_lora"}


def raising(error):
    def kernel(*arguments):
        raise error

    return kernel


def test_start_up_keeps_a_fast_path_that_is_right(start_up):
    model = start_up()
    assert (model.info.path, model.info.notice, model.capacity.sessions) == ("triton+graphs", None, 6)
    assert not on_twins(model) and [each.frames for each in model.runner.piggybacks] == [16, 64]


def test_a_fault_in_piggybacks_costs_only_them(start_up, monkeypatch):
    monkeypatch.setattr(
        "duplex.models.personaplex.model.fill_heard", lambda inputs, segments, pcm: fill_heard(inputs, segments, [])
    )
    model = start_up()
    assert model.info.notice.startswith("Not using piggybacks") and not model.runner.piggybacks
    assert model.info.path == "triton+graphs"


def test_start_up_drops_only_the_kernels_that_are_wrong(start_up):
    model = start_up(
        gate=lambda x: PLAIN.gate(x) * 1.001,
        add_norm=lambda *arguments: PLAIN.add_norm(*arguments) * torch.nan,
        sample=lambda logits, temperature, top_k, uniform: torch.zeros_like(top_k),
    )
    assert on_twins(model) == {"gate", "add_norm", "sample"}
    assert all(f"Not using {name}: an error of" in model.info.notice for name in on_twins(model))
    assert (model.info.path, model.capacity.sessions) == ("triton+graphs", 6)


def test_without_its_attention_kernel_a_step_is_not_captured_and_takes_few_calls(start_up):
    def wrong_in_large_batches(queries, *rest):
        return PLAIN.paged_attention(queries, *rest) * (1.01 if len(rest[5]) >= 16 else 1)

    model = start_up(capture=raising(AssertionError()), paged_attention=wrong_in_large_batches)
    assert on_twins(model) == {"paged_attention"} and "graphs" not in model.info.notice
    assert (model.info.path, model.capacity.sessions) == ("triton", PLAIN_PATH_SESSIONS)


def stale(step):
    outputs = step()
    return lambda: outputs


@pytest.mark.parametrize("capture", [stale, raising(RuntimeError("operation not permitted when stream is capturing"))])
def test_a_fault_in_the_graphs_keeps_the_kernels(start_up, capture):
    model = start_up(capture)
    assert model.info.notice.startswith("Not using CUDA graphs") and not on_twins(model)
    assert (model.info.path, model.capacity.sessions) == ("triton", 6)


def test_a_fault_that_only_whole_steps_show_drops_every_kernel(start_up):
    model = start_up(gate=lambda x: PLAIN.gate(x) * (1.05 if len(x) == 1 else 1))
    assert "kernels against the plain path" in model.info.notice
    assert (model.info.path, model.capacity.sessions) == ("plain", PLAIN_PATH_SESSIONS)


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (ImportError("No module named 'triton'"), "pip install triton"),
        (RuntimeError("Failed to find C compiler. Please specify via CC environment variable."), "build-essential"),
        (subprocess.CalledProcessError(1, ["gcc"]), "python3-dev"),
    ],
)
def test_a_fallback_logs_one_traceback_and_says_what_to_do(start_up, caplog, failure, advice):
    broken = raising(failure)
    every_kernel = dict.fromkeys(PLAIN._fields, broken)
    model = start_up(candidates=broken) if isinstance(failure, ImportError) else start_up(**every_kernel)
    assert model.info.notice.count(advice) == 1
    assert (model.info.path, model.capacity.sessions) == ("plain", PLAIN_PATH_SESSIONS)
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [failure]


def test_a_fault_in_the_plain_path_is_not_blamed_on_the_fast_one(start_up, loaded, monkeypatch):
    monkeypatch.setattr(loaded[0].runner, "ops", PLAIN._replace(gate=lambda x: PLAIN.gate(x) * torch.nan))
    with pytest.raises(DuplexError, match="even on the plain path"):
        start_up()
    monkeypatch.setattr(loaded[0].runner, "ops", PLAIN._replace(gate=raising(ZeroDivisionError())))
    with pytest.raises(ZeroDivisionError):
        start_up()


def test_a_kernel_that_kills_cuda_is_named_with_a_way_to_start_without_it(start_up, monkeypatch):
    fault = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
    with monkeypatch.context() as dead, pytest.raises(DuplexError, match=f"{SKIP_VARIABLE}=gate"):
        dead.setattr(torch.cuda, "is_initialized", lambda: True)
        dead.setattr(torch.cuda, "synchronize", fault)
        start_up(gate=fault)
    monkeypatch.setenv(SKIP_VARIABLE, "gate")
    assert on_twins(start_up(gate=lambda x: pytest.fail("it was run"))) == {"gate"}
    monkeypatch.setenv(SKIP_VARIABLE, "gates")
    with pytest.raises(DuplexError, match="names 'gates'"):
        start_up()


def test_a_wrong_tiling_is_never_chosen(start_up):
    def first_only(*arguments):
        return PLAIN.paged_attention(*arguments)[:1]

    right = [partial(PLAIN.paged_attention) for _ in range(2)]
    model = start_up(candidates=lambda: {"paged_attention": [first_only, *right]})
    assert model.runner.ops.paged_attention in right
    assert (model.info.path, model.info.notice) == ("triton+graphs", None)


def test_the_quickest_tiling_is_chosen_unless_it_gains_too_little_to_tell_from_noise():
    proven, report = {"paged_attention": [5, 3, 4], "int8_linear": [5, 4.9, 6]}, FastPathReport()  # as their times
    first = PLAIN._replace(paged_attention=5, int8_linear=5)
    chosen = choose_tilings(first, proven, lambda ops: ops.paged_attention + ops.int8_linear, report)
    assert (chosen.paged_attention, chosen.int8_linear) == (3, 5)
    assert report.tilings == {"paged_attention": 1, "int8_linear": 0}


def test_a_step_changes_no_call_until_it_is_waited_for_and_its_outputs_outlive_the_next(tiny):
    stepper = Stepper(tiny)
    call = opened(stepper)
    stepper.prefill([call])
    stepper.residency.grow(call.job, 2)
    length, finish = call.job.table.length, tiny.start_step([Row(call.stream, call.job.table, None)])
    assert call.job.table.length == length
    outputs = finish() + tiny.step([Row(call.stream, call.job.table, USER_FRAMES[0])])
    np.testing.assert_allclose(np.concatenate([each.pcm for each in outputs]), TINY["free_pcm"][:3840], atol=1e-4)


def test_every_batch_has_a_bucket():
    assert bucket_sizes(1) == [1]
    assert bucket_sizes(100) == [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 100]


@pytest.mark.gpu
def test_kernels_and_graphs_reproduce_the_reference(tiny_folder):
    model = load(tiny_folder, device="cuda", dtype="float32")
    assert model.info.path == "triton+graphs", model.info.notice
    np.testing.assert_array_equal(free_run(model).tokens[:48], TINY["free_tokens"])
    np.testing.assert_allclose(crowd(model, seed=1), crowd(load(tiny_folder), seed=1), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_floats_pass_the_start_up_checks(dtype, bits):
    model = load("seeded:small", device="cuda", dtype=dtype, cache_bits=bits, weight_bits=bits)
    assert (model.info.path, model.info.notice) == ("triton+graphs", None)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 4])
@torch.inference_mode()
def test_a_page_goes_to_pinned_memory_and_comes_back(bits):
    store = PageStore(3, 4, 32, 9, CacheFormat.for_bits(bits, torch.bfloat16), torch.device("cuda"), host_pages=5)
    for paged in store.paged:
        paged.random_(0, 100)
    store.park(triton_kernels(), 9, 5)
    store.restore(triton_kernels(), 2, 5)
    assert all(torch.equal(paged[:, 2], paged[:, 9]) for paged in store.paged) and store.host[5].is_pinned()
