"""Calls on different LoRA adapters share a batch, and each gets what its merged weights would give."""

import copy
import functools
import re

import numpy as np
import pytest
import torch

from duplex.errors import DuplexError
from duplex.kernels.ops import fast_kernels, triton_kernels
from duplex.models.base import Directive
from duplex.models.personaplex import linear
from duplex.models.personaplex.budget import GB, Footprint, Formats, Machine
from duplex.models.personaplex.checkpoint import find_checkpoint
from duplex.models.personaplex.formats import choose_formats
from duplex.models.personaplex.lora import Adapters
from duplex.models.personaplex.probe import largest_error, trial
from duplex.models.personaplex.runner import Runner
from duplex.models.personaplex.stepper import Stepper
from duplex.options import EngineOptions, engine_options
from tests.model.test_fast_path import traced
from tests.support.adapters import edit_adapter, write_adapter, write_merged
from tests.support.checkpoints import TINY, USER_FRAMES, load
from tests.support.conversation import free_run, opened, step_through

FRAMES = USER_FRAMES[:4]
CALLS = ["french", None, "clinic", "boats", "french"]


@pytest.fixture(scope="module")
def merged(tiny, tiny_folder, adapters):
    """The model with one adapter in its weights."""

    @functools.cache
    def model(name):
        folder = adapters.get(name)
        return load(tiny_folder, lm_weights=write_merged(folder, folder.with_suffix(".sft"))) if name else tiny

    return model


def together(model, names, directive=Directive.FREE, frames=FRAMES):
    """Each call's logits, [steps, all tokens], from one prefill and one batch."""
    stepper = Stepper(model)
    calls, logits = [opened(stepper, lora=name) for name in names], []
    stepper.prefill(calls)
    for frame in [None, *frames]:
        stepper.step(calls, [frame] * len(calls), directive)
        logits.append(torch.cat(model.runner.logits, 1)[: len(calls)].float().cpu())
    return torch.stack(logits, 1)


def distance(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("names", [CALLS, ["french", "clinic"], ["boats"], [None]], ids=str)
def test_every_row_of_a_mixed_batch_equals_its_merged_weights(tuned, merged, names):
    for name, logits in zip(names, together(tuned, names), strict=True):
        torch.testing.assert_close(logits, together(merged(name), [None])[0], atol=2e-4, rtol=0)


def test_each_adapter_changes_the_model_and_a_call_with_none_is_the_reference(tuned):
    base, *others = together(tuned, [None, *tuned.info.adapters], Directive.HOLD)
    assert all(distance(logits, base) > 0.3 for logits in others)
    np.testing.assert_array_equal(free_run(tuned, frames=FRAMES, lora="").tokens, TINY["free_tokens"][:5])


@pytest.mark.parametrize("name", ["clinic", "french"])
def test_lora_weight_merges_an_adapter_for_every_call(tiny_folder, adapters, merged, name):
    model = load(tiny_folder, lora_weight=adapters[name] / "lora.safetensors")
    torch.testing.assert_close(together(model, [None]), together(merged(name), [None]), atol=2e-4, rtol=0)
    assert not model.info.adapters


@pytest.mark.parametrize("frozen", ["depformer", r"depformer|linear|gating|layers\.0", r"^transformer|_projs\.[25]\."])
def test_an_adapter_may_cover_only_some_layers(tiny_folder, adapters, merged, tmp_path, frozen, caplog):
    """The first is what personaplex-finetune saves by default: no tensor that has "depformer" in its name."""
    folder = edit_adapter(
        write_adapter(tmp_path / "some"),
        lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(frozen, name)],
    )
    wanted = together(load(tiny_folder, lm_weights=write_merged(folder, tmp_path / "merged.sft")), [None])[0]
    mixed = together(load(tiny_folder, lora={"boats": adapters["boats"], "some": folder}), ["some", "boats", None])
    torch.testing.assert_close(mixed[0], wanted, atol=2e-4, rtol=0)
    torch.testing.assert_close(mixed[1], together(merged("boats"), [None])[0], atol=2e-4, rtol=0)
    torch.testing.assert_close(together(load(tiny_folder, lora_weight=folder), [None])[0], wanted, atol=2e-4, rtol=0)
    assert distance(mixed[2], wanted) > 0.1 and "depth steps" not in caplog.text


@pytest.mark.parametrize(
    ("form", "options", "tolerance"),
    [
        ("onnx", {"weight_bits": 8}, 0.05),
        ("onnx", {"weight_bits": 4}, 0.3),
        ("twins", {"weight_bits": 8}, 0.05),
        ("packed", {}, 1e-4),
        ("plain", {"dtype": "bfloat16"}, 0.05),
    ],
    ids=str,
)
def test_adapters_work_over_every_form_of_the_base_weights(
    tiny_folder, adapters, tuned, monkeypatch, form, options, tolerance
):
    if form == "twins":
        monkeypatch.setattr(linear.onnx_linear, "available", lambda: False)
    if form == "packed":
        monkeypatch.setattr(linear, "WORTH_PACKING", 0)
    # With the agent held, rounding cannot choose other tokens. The first step's tokens are forced by the persona.
    got, exact = (
        together(each, CALLS, Directive.HOLD) for each in (load(tiny_folder, lora=adapters, **options), tuned)
    )
    for row, logits in enumerate(got):
        assert distance(logits, exact[row]) < tolerance
        assert all(distance(logits, exact[other]) > 0.4 for other in range(len(CALLS)) if CALLS[other] != CALLS[row])


def test_a_persona_is_shared_only_between_calls_on_the_same_adapter(tuned, merged):
    stepper, hits = Stepper(tuned), []
    for name in [None, "clinic", "boats", "clinic", None]:
        call, before = opened(stepper, lora=name), stepper.residency.prefixes.hits
        stepper.prefill([call])
        hits.append(stepper.residency.prefixes.hits - before)
        got = step_through(stepper, call, [None]).logits[0][0]
        stepper.close(call)
        if name:  # `merged(None)` would do too, but an adapter's pages are the ones at risk
            np.testing.assert_allclose(got, free_run(merged(name), frames=[]).logits[0][0], atol=2e-4)
    pages = len(call.stream.prefix_keys)
    assert pages and hits == [0, 0, 0, pages, pages]


def test_a_new_prompt_keeps_the_calls_adapter(tuned):
    streams = [opened(Stepper(tuned), lora=name).stream for name in ("boats", None)]
    for stream in streams:
        stream.restart(tuned.prepare("You sell boats.", "alto"), forget=0)
    assert streams[0].prefix_keys and not set(streams[0].prefix_keys) & set(streams[1].prefix_keys)


def test_an_adapter_that_overflows_harms_no_other_call(tiny_folder, adapters, tuned, tmp_path):
    def blow_up(tensors):
        tensors["transformer.layers.0.gating.linear_in.lora_A.weight"].fill_(3e38)

    model = load(tiny_folder, lora={"wild": edit_adapter(write_adapter(tmp_path / "wild"), blow_up), **adapters})
    stepper = Stepper(model)
    calls = [opened(stepper, lora=name) for name in ("wild", "clinic", None)]
    stepper.prefill(calls)
    with pytest.raises(FloatingPointError):
        stepper.step(calls, [None] * 3)
    wanted = together(tuned, ["clinic", None], frames=[])[:, 0]
    torch.testing.assert_close(torch.cat(model.runner.logits, 1)[1:], wanted, atol=2e-4, rtol=0)


@torch.inference_mode()
@pytest.mark.slow
def test_one_traced_step_serves_every_mix_of_adapters(tuned, monkeypatch):
    model, mixes = copy.copy(tuned), [CALLS, ["boats", None, "boats"], [None]]
    eager = [together(tuned, names) for names in mixes]
    monkeypatch.setattr(model.network.adapters, "routes_on_host", False)  # as on a GPU
    model.runner = Runner(model.network, model.memory, fast_kernels(torch.device("cpu")), traced, [5])
    for names, wanted in zip(mixes, eager, strict=True):
        torch.testing.assert_close(together(model, names), wanted, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the kernels themselves")
@torch.inference_mode()
def test_the_interpreted_kernel_runs_whole_mixed_steps(window_folder, adapters):
    pytest.importorskip("triton", reason="Triton is not installed")
    model = load(window_folder(20), lora={"clinic": adapters["clinic"], "boats": adapters["boats"]})
    wanted = trial(model, model.runner, calls=3)
    model.network.adapters.routes_on_host = False
    ops = model.runner.ops._replace(add_lora=triton_kernels().add_lora)
    assert largest_error(trial(model, Runner(model.network, model.memory, ops), calls=3), wanted) < 1e-4


@pytest.mark.gpu
def test_kernels_and_graphs_serve_a_mixed_batch(tiny_folder, adapters, tuned):
    model = load(tiny_folder, device="cuda", dtype="float32", lora=adapters)
    assert (model.info.path, model.info.notice) == ("triton+graphs", None)
    torch.testing.assert_close(together(model, CALLS), together(tuned, CALLS), atol=1e-3, rtol=0)


def test_a_cpu_reads_only_the_adapters_that_a_batch_uses(tuned):
    def ranks(*numbers):
        return [(run.start, run.stop) for run, _ in tuned.network.adapters.route(torch.tensor(numbers)).parts]

    assert (ranks(0, 0), ranks(2, 0), ranks(3, 1), ranks(3, 2, 3)) == ([], [(4, 23)], [(0, 4), (23, 71)], [(4, 71)])


def test_the_budget_counts_the_bytes_that_the_adapters_hold(tiny_folder, adapters, monkeypatch):
    held, factors, embeddings = [], Adapters.factors, Adapters.embeddings

    def counted_factors(*arguments):
        held.extend(each.nbytes for each in factors(*arguments))
        return factors(*arguments)

    def counted_embeddings(self, weights, names):
        made = embeddings(self, weights, names)
        held.append(made.table.nbytes - sum(weights[name].nbytes for name in names))
        return made

    monkeypatch.setattr(Adapters, "factors", counted_factors)
    monkeypatch.setattr(Adapters, "embeddings", counted_embeddings)
    load(tiny_folder, lora=adapters)
    found = find_checkpoint(str(tiny_folder), engine_options({"lora": adapters}))
    formats = Formats(torch.float32, 16, 16)
    plain, with_adapters = (Footprint(found.geometry, formats, False, each) for each in ((), found.adapters.values()))
    assert with_adapters.weights - plain.weights == sum(held)

    wide = EngineOptions(dtype="float32", weight_bits=16, cache_bits=16)
    plan = functools.partial(choose_formats, "tiny", found.geometry, wide, Machine(False, plain.least, GB, GB))
    assert plan().budget.capacity.sessions == 1
    with pytest.raises(DuplexError, match="GB of adapters"):
        plan(found.adapters.values())


def test_a_model_is_not_loaded_where_only_its_adapters_do_not_fit(tiny_folder, adapters, tiny, monkeypatch):
    least = Footprint(tiny.network.geometry, Formats(torch.float32, 16, 16), on_gpu=False).least
    monkeypatch.setattr("duplex.models.personaplex.load.free_bytes", lambda device: least)
    with pytest.raises(DuplexError, match="GB of adapters"):
        load(tiny_folder, lora=adapters, dtype="float32", weight_bits=16, cache_bits=16)
