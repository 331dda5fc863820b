"""Calls that pass the window, and calls that are parked."""

import asyncio
import dataclasses

import numpy as np
import pytest
import torch

from duplex import DuplexError, Engine
from duplex.cache.formats import Float
from duplex.cache.pages import PageTable
from duplex.cache.store import PageStore
from duplex.engine import runtime_of
from duplex.kernels.ops import PLAIN
from duplex.models.personaplex.attention import Placement, RotaryAttention
from duplex.models.personaplex.geometry import Stack
from duplex.models.personaplex.runner import Runner
from duplex.models.personaplex.stepper import Stepper
from tests.support.checkpoints import CONFORMING, USER, USER_FRAMES, load
from tests.support.conversation import audio_of, converse, free_run, opened, running, until


def turned(rows, positions):
    """[keys, heads, head_dim]"""
    angles = positions[:, None, None] * 10_000.0 ** -(torch.arange(0, 16, 2) / 16)
    return torch.view_as_real(torch.view_as_complex(rows.unflatten(-1, (-1, 2))) * torch.exp(1j * angles)).flatten(-2)


@pytest.mark.parametrize("pinned", [0, 7, 16])
def test_pinned_attention_equals_attention_over_keys_renumbered_by_their_place(pinned):
    torch.manual_seed(pinned)
    context, length = 30, 100
    attention = RotaryAttention(Stack(32, 1, 2, 0, context), torch.device("cpu"))
    (cache,) = PageStore(1, 2, 16, 8, Float(torch.float32), torch.device("cpu")).layers
    qkv, table, positions = (
        torch.randn(length, 3, 2, 16),
        PageTable(context, pinned, pages=[3, 1, 7, 2, 6, 5, 4]),
        torch.arange(length),
    )
    spans = torch.tensor([[0, length, 0, pinned, 0, table.context]])
    place = Placement(positions, torch.as_tensor(table.slots(length)), torch.tensor([table.pages]), spans, length)
    got = attention.read(PLAIN, attention.write(PLAIN, qkv, attention.turns(positions), place, cache), place, cache)

    for at in range(length):
        seen = qkv[[i for i in range(at + 1) if i < pinned or at - i < context - pinned]]
        query, keys = (turned(seen[:, part].contiguous(), torch.arange(len(seen))) for part in (0, 1))
        weights = ((keys * query[-1]).sum(-1) / 4).softmax(0)
        torch.testing.assert_close(got[at], (weights[..., None] * seen[:, 2]).sum(0).flatten(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_pinned_window_is_the_plain_model_until_it_fills(window_folder):
    models = [load(window_folder(100), window=window) for window in ("pinned", "sliding")]
    room = 100 - len(opened(Stepper(models[0])).stream.persona.frames)
    pinned, sliding = (free_run(model, frames=USER_FRAMES * 2) for model in models)
    np.testing.assert_array_equal(pinned.tokens[: room + 1], sliding.tokens[: room + 1])
    assert (pinned.tokens != sliding.tokens).any()


@pytest.mark.slow
async def test_one_call_passes_the_window_beside_another(window_folder):
    async with Engine(str(window_folder(100)), device="cpu") as engine:
        alone = await converse(engine.session(**CONFORMING), USER)
        long, short = await asyncio.gather(*(converse(engine.session(**CONFORMING), np.tile(USER, n)) for n in (4, 1)))
    assert len(audio_of(long)) == 4 * len(USER) + 1920
    np.testing.assert_allclose(audio_of(short), audio_of(alone), atol=1e-4)


async def test_three_callers_who_connect_together_each_get_their_own_persona(tiny_folder):
    async with Engine(str(tiny_folder), device="cpu") as engine:

        async def call(prompt):
            return audio_of(await converse(engine.session(**{**CONFORMING, "prompt": prompt}), USER[: 8 * 1920]))

        prompts = ["You sell boats.", "You sell boats and cars.", "You teach."]
        together = await asyncio.gather(*map(call, prompts))
    for prompt, audio in zip(prompts, together, strict=True):
        wanted = free_run(load(tiny_folder), frames=USER_FRAMES[:8], prompt=prompt).pcm
        np.testing.assert_allclose(audio, wanted, atol=1e-4)
    assert not np.allclose(together[0], together[1], atol=1e-2)


@pytest.mark.parametrize("cache_bits", [16, 8, 4])
@pytest.mark.slow
async def test_parked_calls_say_what_they_would_have_said(window_folder, monkeypatch, cache_bits):
    restored, restore = [], PageStore.restore
    monkeypatch.setattr(PageStore, "restore", lambda *arguments: (restored.append(1), restore(*arguments)))

    async def three_calls(model):
        model.make_invariant()  # restored pages lie elsewhere, and plain attention's rounding could then flip a tie
        options = {**CONFORMING, "mode": "turn", "endpointing": "manual", "max_turn_ms": 640}
        async with running(model) as engine:
            a, b, c = (engine.session(**{**options, "prompt": f"{n} things"}) for n in range(3))
            async with a, b, c:
                heard = []
                for session in (a, b, c) * 3:
                    await session.send(USER[: 20 * 1920])
                    await session.commit()
                    heard += await until(session, "agent_ended")
        return audio_of(heard)

    model = load(window_folder(100), cache_bits=cache_bits)
    roomy = await three_calls(model)
    assert not restored

    window = model.capacity.window
    model.capacity = dataclasses.replace(model.capacity, pages=window + 2, host_pages=4 * window)
    model.memory = model.network.allocate(6, window + 2, 4 * window, model.memory.cache.format)
    model.runner = Runner(model.network, model.memory, PLAIN)
    tight = await three_calls(model)
    assert restored
    np.testing.assert_array_equal(tight, roomy)


def test_a_call_with_a_short_window_gets_what_a_model_with_that_context_gives(tiny, window_folder):
    def audio(model, **options):
        """Beside a call that has the model's whole window."""
        stepper = Stepper(model)
        calls = [stepper.open(model.prepare("", "alto"), greedy=True, **each) for each in (options, {})]
        stepper.prefill(calls)
        steps = [stepper.step(calls, [frame] * 2)[0].pcm for frame in (None, *(USER_FRAMES * 3)[:110])]
        return np.stack(steps), calls[0].job.table

    short, table = audio(tiny, window_s=5)
    assert table.skipped and table.context == table.pinned + 62
    np.testing.assert_allclose(short, audio(load(window_folder(table.context)))[0], atol=1e-4)


async def test_an_engines_window_is_the_default_and_the_most(tiny_folder):
    async with Engine(load(tiny_folder), window_s=20, detector="energy") as engine:
        runtime = runtime_of(engine)
        assert [runtime.resolve(given).window_s for given in ({}, {"window_s": 10})] == [20, 10]
        with pytest.raises(DuplexError, match="at most 20"):
            engine.session(window_s=21)
