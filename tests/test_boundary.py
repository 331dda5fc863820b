"""What stands between a call's parts: the core's messages, and what the engine knows of itself."""

import pickle
import sys

import pytest

from duplex import DuplexError, Engine
from duplex.core.core import Core
from duplex.engine import runtime_of
from duplex.options import SessionOptions
from tests.support.audio import joined, silence, tone
from tests.support.checkpoints import load
from tests.support.conversation import audio_of, converse, loaded, of_type


def copied(messages):
    return pickle.loads(pickle.dumps(messages))


@pytest.mark.parametrize("mode", ["duplex", "turn"])
async def test_a_call_is_the_same_when_only_copies_pass_to_and_from_the_core(tiny_folder, monkeypatch, mode):
    async def call():
        async with loaded(load(tiny_folder)) as engine:
            session = engine.session(mode=mode, realtime=False, seed=1, greeting="Hello.", max_turn_ms=800)
            return await converse(session, joined(silence(1), tone(0.8), silence(1.6)))

    direct, begin, receive = await call(), Core.__init__, Core.receive

    def begin_apart(core, model, clock, cpu, send):
        begin(core, model, clock, cpu, lambda reports: send(copied(reports)))

    monkeypatch.setattr(Core, "__init__", begin_apart)
    monkeypatch.setattr(Core, "receive", lambda core, messages: receive(core, copied(messages)))
    apart = await call()
    assert of_type(direct, "turn") == of_type(apart, "turn") != []
    assert audio_of(direct).tobytes() == audio_of(apart).tobytes() != b""


async def test_without_silero_the_engine_knows_that_it_cannot_tell_a_voice_from_a_noise(tiny_folder, monkeypatch):
    async def hears_voices(**options):
        async with Engine(load(tiny_folder), **options) as engine:
            return runtime_of(engine).setup(SessionOptions(mode="turn")).capabilities.voices

    monkeypatch.setattr("duplex.backends.turn_model.REPOSITORY", "no such folder")
    assert await hears_voices()
    monkeypatch.setitem(sys.modules, "duplex.runtime.silero", None)
    assert not await hears_voices()
    with pytest.raises(DuplexError, match="needs Silero"):
        await hears_voices(turn_model="any")
