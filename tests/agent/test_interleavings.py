"""Seeded random calls with an agent whose transcriber and chat model are slow, and sometimes fail."""

import asyncio
import random
from unittest import mock

import pytest

from duplex import DuplexError
from duplex.agent.pipeline import Pipeline
from duplex.agent.toolbox import EngineTools
from duplex.backends.pool import Backends
from duplex.options import EngineOptions
from duplex.turns.values import Capabilities, Setup
from tests.agent.test_answering import ToneTranscriber
from tests.scheduler.test_interleavings import check_boundaries, improvise
from tests.support.scripted import ScriptedModel
from tests.support.virtual import Rig


async def dawdle(rng):
    for _ in range(rng.choice([0, 1, 5, 60])):
        await asyncio.sleep(0)
    if rng.random() < 0.1:
        raise DuplexError("helper_failed", "It failed.")


@pytest.mark.parametrize("seed", range(30))
async def test_every_turn_is_transcribed_once_answers_never_mix_and_nothing_is_left_running(seed, monkeypatch):
    monkeypatch.setattr("duplex.turns.failures.MAX_FAILURES", 1000)  # so that each call is played to its end
    rng, writing, asked = random.Random(seed), set(), []

    async def answerer(messages):
        asked.append(messages)
        writing.add(number := len(asked))
        try:
            for word in range(3):
                await dawdle(rng)
                yield f"a{number}.{word} "
        finally:
            writing.remove(number)

    async def transcribe(pcm):
        await dawdle(rng)
        return rng.choice(["", "words", "more words"])

    with mock.patch("duplex.backends.pool.make_transcriber", lambda *given: ToneTranscriber()):
        backends, rig = Backends(EngineOptions(answerer=answerer), hears_voices=False), Rig(ScriptedModel())
    backends.transcriber.words = transcribe

    async def follow(caller, pipeline):
        assert await pipeline.run()
        caller.mailbox.close()

    callers, agents = [improvise(rig, rng, hangs_up=False) for _ in range(3)], []
    for caller in callers:
        caller.setup = Setup(Capabilities(voices=True, words=True), transcribed=True, has_chat_model=True)
        pipeline = Pipeline(caller, caller.setup, backends, EngineTools())
        caller.mailbox.agent_events = pipeline.events
        agents.append(asyncio.create_task(follow(caller, pipeline)))
    while not all(caller.closed for caller in callers):
        assert rig.now < 600, "a call did not end"
        rig.run(0.08)
        for _ in range(3):
            await asyncio.sleep(0)
    await asyncio.gather(*agents)

    assert not writing and asyncio.all_tasks() == {asyncio.current_task()}
    for caller in callers:
        assert caller.error is None
        check_boundaries(caller)
        ended = [e.turn_id for e in caller.of_type("turn") if e.kind == "user_ended" and e.reason != "cleared"]
        assert [e.turn_id for e in caller.of_type("transcript") if e.role == "user" and e.final] == ended
        for text in caller.transcripts:
            words = [word for word in text.split() if word[0] == "a" and "." in word]
            assert words == [f"{words[0][:-2]}.{index}" for index in range(len(words))]
