"""Pipecat and LiveKit, unchanged, against the server. Run with `make test-frameworks`."""

import importlib

import pytest
import soundfile

from duplex.streaming.pcm import to_int16
from tests.support.audio import tone
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import eventually, serving

# Pipecat's tasks can outlast a cancellation, so a timeout has to end the process.
pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(method="thread")]

# No silence follows, so the server's clock ends each turn. A reply in the same instant as the interruption
# before it would be thrown away with it.
TURN, OVER_THE_AGENT = to_int16(tone(0.8)), to_int16(tone(1, hertz=900))


@pytest.fixture
def server():
    """Its first answer goes on until it is interrupted."""
    model = ScriptedModel(frames_per_word=1)
    replies = iter(["word " * 700])
    model.next_reply = lambda stream: next(replies, REPLY)
    with serving(model) as served:
        yield served


async def test_pipecat_completes_an_interruption_and_a_turn(server):
    from examples.pipecat_call import pipecat_call

    async def until(name):
        seen = []
        while not seen or type(seen[-1]).__name__ != name:
            seen.append(await frames.get())
            assert "Error" not in type(seen[-1]).__name__, seen[-1]
        return seen

    async with pipecat_call(server.url) as (send, frames):
        await send(TURN)
        for _ in range(5):
            await until("TTSAudioRawFrame")
        await send(OVER_THE_AGENT)
        await until("InterruptionFrame")
        await until("LLMFullResponseStartFrame")
        answer = await until("LLMFullResponseEndFrame")
    assert "".join(frame.text for frame in answer if type(frame).__name__ == "TTSTextFrame") == REPLY
    assert "helpful assistant" in server.runtime.model.streams[0].persona.prompt


async def test_livekit_completes_an_interruption_a_turn_and_a_requested_reply(server):
    from examples.livekit_call import livekit_call, push

    async def whole(reply):
        message = await anext(aiter(reply.message_stream))
        assert sum([frame.duration async for frame in message.audio_stream]) > 0.5
        return "".join([text async for text in message.text_stream])

    async with livekit_call(server.url) as (session, replies):
        errors, onsets = [], []
        session.on("error", errors.append)
        session.on("input_speech_started", onsets.append)
        push(session, TURN)
        first = await anext(aiter((await replies.get()).message_stream))
        await anext(aiter(first.audio_stream))
        push(session, OVER_THE_AGENT)
        await eventually(lambda: len(onsets) == 2)
        session.truncate(message_id=first.message_id, modalities=["audio"], audio_end_ms=80)
        assert await whole(await replies.get()) == REPLY
        assert await whole(await session.generate_reply(instructions="Greet the user.")) == REPLY
    assert not errors
    assert "helpful assistant" in server.runtime.model.streams[0].persona.prompt


@pytest.mark.parametrize("name", ["pipecat_call", "livekit_call"])
async def test_the_example_prints_an_answer(name, tmp_path, capsys):
    soundfile.write(tmp_path / "question.wav", tone(1), 24_000)
    with serving(ScriptedModel(frames_per_word=1)) as server:
        await importlib.import_module(f"examples.{name}").main(server.url, tmp_path / "question.wav")
    assert capsys.readouterr().out == REPLY
