"""`batch_invariant`: the same bits alone and in any company."""

import asyncio
import dataclasses
import random

import numpy as np
import pytest
import torch

from duplex import DuplexError
from duplex.check import report
from duplex.commands import Clear, Commit, Interrupt
from duplex.models.base import Output
from duplex.models.personaplex.invariance import FRAMES, require_invariance, same_frames
from duplex.scheduler.costs import Cost, Costs
from duplex_clients.harness.load import Load, run_load
from duplex_clients.harness.results import judge, read_results
from duplex_clients.harness.validation import determinism
from tests.harness.test_command import STORED
from tests.support.audio import joined, tone
from tests.support.checkpoints import PROMPT, USER, load
from tests.support.conversation import converse, of_type, running
from tests.support.scripted import ScriptedModel
from tests.support.server import serving
from tests.support.virtual import Rig

SEEDED = {"prompt": PROMPT, "voice": "alto", "seed": 7, "realtime": False, "codes": True}
PROMPTS = (PROMPT, f"{PROMPT} And more.", "Short.")  # two of them share pages with the call that is watched


def bits(events):
    return [(event.codes, event.pcm.tobytes()) for event in of_type(events, "audio")]


def duplex_call(rig):
    return rig.connect(**SEEDED).send(USER[: 24 * 1920], burst=True).end()


def turn_call(rig):
    """Two turns, with a false start that is cleared. Its audio arrives in time, so slack decides how it is cut up."""
    caller = rig.connect(**SEEDED, mode="turn", max_turn_ms=400, silence_ms=30_000)
    caller.send(tone(1.7)).command(Clear()).send(joined(tone(0.4), USER[: 21 * 1920])).command(Commit())
    return caller.send(tone(0.8)).command(Commit()).command(Interrupt()).send(tone(0.5)).command(Commit()).end()


def run(model, make_call, company_seed=None):
    """On a virtual clock. In company, others join and leave at random, and there is slack for little at a time."""
    chunk, per_frame = model.costs.prefill.chunk, 1e-6 if company_seed is None else 1.1e-3
    model.costs = Costs(Cost(1e-3), Cost(0, per_frame, chunk=chunk), Cost(0, per_frame, chunk=chunk))
    for cost in (model.costs.step, model.costs.encode, model.costs.prefill):
        cost.observe = lambda units, seconds: None
    rig, rng = Rig(model), random.Random(company_seed)

    def join(mode):
        other = rig.connect(prompt=rng.choice(PROMPTS), voice="alto", mode=mode, max_turn_ms=240)
        other.send(tone(rng.uniform(0.3, 0.9))).end()

    if company_seed is not None:
        join("duplex")
        rig.run(0.1)
        for at in (0.1, 0.5, 1.6, 3.3):
            rig.at(at + rng.random() / 5, lambda: join(rng.choice(["duplex", "turn"])))
    caller = make_call(rig)
    if company_seed is not None and make_call is duplex_call:  # or it would be over before anyone had joined
        rig.after_pass = lambda: rig._spend(0.02)
    rig.finish(caller)
    assert (
        company_seed is None
        or max(rows for rows, _ in rig.worker.core.stats.recent_steps) > 1
        or make_call is turn_call
    )
    return bits(caller.events)


@pytest.fixture(scope="module")
def invariant(window_folder):
    """Its window is short, so the calls run past it."""
    return load(window_folder(128), dtype="bfloat16", batch_invariant=True)


@pytest.mark.parametrize("make_call", [duplex_call, turn_call])
def test_bfloat16_calls_repeat_while_others_join_and_leave(invariant, make_call):
    alone = run(invariant, make_call)
    assert len(alone) > 8 and run(invariant, make_call, company_seed=1) == alone


def test_without_the_option_company_changes_the_bits(window_folder):
    model = load(window_folder(128), dtype="bfloat16")
    assert run(model, duplex_call, company_seed=1) != run(model, duplex_call)


@pytest.mark.slow
@pytest.mark.parametrize("formats", [{"dtype": "float32"}, {"weight_bits": 8, "cache_bits": 4}, {"window": "sliding"}])
@pytest.mark.parametrize("make_call", [duplex_call, turn_call])
def test_other_formats_repeat_too(window_folder, formats, make_call):
    model = load(window_folder(128), batch_invariant=True, **formats)
    alone = run(model, make_call)
    assert [run(model, make_call, seed) for seed in (2, 3)] == [alone, alone]


@pytest.mark.slow
async def test_on_real_threads_with_silero(invariant):
    async with running(invariant, detector="silero") as engine:

        async def call(delay, **options):
            await asyncio.sleep(delay)
            return bits(await converse(engine.session(**SEEDED | {"max_turn_ms": 800} | options), USER))

        alone = [await call(0), await call(0, mode="turn")]
        together = await asyncio.gather(call(0.1), call(0.2, mode="turn"), call(0, seed=1), call(0.5, prompt="No."))
    assert all(alone) and together[:2] == alone and together[2] != alone[0]


@torch.inference_mode()
def test_the_check_sees_a_row_that_depends_on_its_place(tiny_folder):
    """With one padded batch, as on a GPU."""
    model = load(tiny_folder, max_sessions=4)
    found = report.check_invariance(model, report.Report(print))
    assert found["holds"] and found["default"]["same_frames"] < FRAMES and not model.info.batch_invariant

    model.make_invariant()
    model.fixed_batch, gate = 4, model.runner.ops.gate
    model.runner.ops = model.runner.ops._replace(gate=lambda x: gate(x) * (1 + 2e-7 * torch.arange(len(x))[:, None]))
    with pytest.raises(DuplexError, match="does not hold"):
        require_invariance(model)


def test_a_padded_batch_has_one_shape_whoever_is_in_it(tiny_folder):
    model, sizes = load(tiny_folder, max_sessions=4, batch_invariant=True), set()
    model.fixed_batch, launch = 4, model.runner.launch
    model.runner.launch = lambda rows, *rest: sizes.add(rows) or launch(rows, *rest)
    same_frames(model)
    assert sizes == {4}


@pytest.mark.parametrize(("error", "verdict"), [(0, "pass"), (1e-7, "fail")])
async def test_the_harness_holds_a_server_to_its_claim(error, verdict):
    model = ScriptedModel()
    model.info, step = dataclasses.replace(model.info, precision="bfloat16", batch_invariant=True), model.step
    model.step = lambda rows: [Output(out.pcm + np.float32(error * len(model.streams))) for out in step(rows)]
    with serving(model) as server:
        (trace,) = await run_load(Load(server.url, duration_s=0.1))
        repeat = await determinism(Load(server.url), trace.server)
    assert repeat["required"] and judge({**read_results(STORED), "determinism": repeat}, {})["verdict"] == verdict
