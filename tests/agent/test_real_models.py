"""Whisper, SmolLM2 and Piper themselves."""

import asyncio
import contextlib
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from openai import AsyncOpenAI

from duplex import DuplexError, DuplexSession, Engine
from duplex.backends.llm.base import ChatRequest
from duplex.models.personaplex.budget import GB, Machine
from duplex.options import EngineOptions
from duplex.runtime.load import load_model
from tests.server.test_chat import Listener, connect, pages
from tests.server.test_realtime import Client
from tests.support.audio import joined, silence, tone
from tests.support.cli import ROOT
from tests.support.conversation import audio_of, converse, of_type, until
from tests.support.hearing import words_in
from tests.support.llama import MODEL
from tests.support.server import serving

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def server():
    with serving(Engine(device="cpu", llm_model=MODEL, transcriber="openai/whisper-base")) as served:
        stream, served.runtime.asked = served.backends.chat.stream, []
        served.backends.chat.stream = lambda ask: (served.runtime.asked.append(ask.messages), stream(ask))[1]
        yield served


@pytest.fixture(scope="module")
def spoken(server):
    """Greedy speech, which is the same every time. Whisper mishears the odd random take."""
    model = server.runtime.model
    return lambda text: model._process.submit("speak", model.prepare(None, None), text, None, True).result()[0]


def test_with_no_gpu_the_default_is_the_cascade_and_says_why(server):
    info = server.runtime.model.info
    assert (info.name, info.modes) == ("cascade", ("turn",))
    assert "needs a GPU" in info.notice and "--model nvidia/personaplex-7b-v1" in info.notice


@pytest.mark.parametrize(("free_gb", "reason"), [(4, "GB"), (80, "Accept its licence")])
def test_a_small_gpu_or_a_gated_model_also_gives_the_cascade(free_gb, reason, monkeypatch):
    def gated(name, options):
        raise DuplexError("model_gated", "Accept its licence.")

    monkeypatch.setattr("duplex.models.personaplex.load.choose_device", lambda name: torch.device("cuda"))
    card = Machine(True, free_gb * GB, 64 * GB, 1000 * GB)
    monkeypatch.setattr("duplex.models.personaplex.load.describe_machine", lambda device: card)
    monkeypatch.setattr("duplex.models.personaplex.load.find_checkpoint", gated)
    with contextlib.closing(load_model(None, EngineOptions())) as model:
        assert model.info.name == "cascade" and reason in model.info.notice


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_model_asked_for_by_name_never_falls_back():
    with pytest.raises(DuplexError, match="no GPU"):
        load_model("nvidia/personaplex-7b-v1", EngineOptions(device="cuda"))


async def test_a_question_over_the_socket_is_answered_aloud(server, spoken):
    question = joined(silence(0.5), spoken("What is the capital of France?"), silence(1))
    events = await converse(DuplexSession.connect(server.url, realtime=False, greedy=True), question)
    assert "capital of france" in of_type(events, "transcript")[0].text.lower()
    assert "Paris" in await words_in(server.backends, audio_of(events))


async def test_a_moshi_client_with_a_stock_voice_gets_an_answer(server, spoken):
    question = joined(silence(0.5), spoken("What is the capital of France?"), silence(1))
    async with connect(f"{server.url}/api/chat?voice_prompt=NATF0.pt&text_prompt=") as socket:
        await socket.send(b"\x01" + b"".join(pages(question)))
        listener = Listener(socket)
        await asyncio.wait_for(listener.until(lambda: "Paris" in listener.text), 60)
    assert np.abs(listener.pcm).max() > 0.05 and not listener.errors


async def test_the_openai_sdk_with_a_stock_voice_gets_an_answer(server, spoken):
    sdk = AsyncOpenAI(api_key="unused", base_url=f"{server.http}/v1")
    async with sdk, sdk.realtime.connect(model="gpt-realtime") as connection:
        client = Client(connection)
        await client.update(audio={"output": {"voice": "marin"}})
        await client.append(joined(silence(0.5), spoken("What is the capital of France?"), silence(1)))
        done = await client.until("response.done")
    assert "Paris" in done.response.output[0].content[0].transcript
    assert len(client.joined("output_audio")) > 10


async def test_the_speaker_obeys_seed_and_greedy(server):
    async def take(**options):
        session = DuplexSession.connect(server.url, greeting="Hello, and welcome.", realtime=False, **options)
        return audio_of(await converse(session, silence(0.1))).tobytes()

    seeded, greedy = await take(seed=1), await take(greedy=True, seed=1)
    assert len({seeded, greedy, await take(seed=2**64 - 1), await take(), await take()}) == 5
    assert seeded == await take(seed=1) and greedy == await take(greedy=True)


async def test_words_are_timed_to_their_audio(server):
    greeting = "Good morning, everyone. The train leaves from platform nine."
    session = DuplexSession.connect(server.url, greeting=greeting, realtime=False, seed=0)
    events = await converse(session, silence(0.1))
    assert "".join(event.text for event in of_type(events, "text")) == f" {greeting}"
    cut = next(event.at_ms for event in of_type(events, "text") if "leaves" in event.text)
    before = (await words_in(server.backends, audio_of([e for e in events if getattr(e, "at_ms", cut) < cut]))).lower()
    assert "everyone" in before and "platform" not in before


async def test_an_interrupted_answer_stays_in_the_history_only_as_far_as_it_was_heard(server, spoken):
    async with DuplexSession.connect(server.url, realtime=False, seed=0) as session:
        first, second = spoken("Why is the sky blue?"), spoken("Wait, what is the capital of Italy?")
        await session.send(joined(first, silence(1.6), second, silence(1)))
        events = await until(session, "interrupted")
        heard = (await until(session, "transcript"))[-1].text
        await until(session, "agent_started")
    assert heard and "".join(event.text for event in of_type(events, "text")).strip().startswith(heard)
    assert len(heard.split()) < 10
    question, answer, follow_up = (message["content"] for message in server.runtime.asked[-1][1:])
    assert ("sky" in question, answer, "Italy" in follow_up) == (True, heard, True)


async def test_a_turn_of_over_30_s_keeps_its_first_and_last_words(server, spoken):
    middle = joined(spoken("Then we walked along the river and talked about the weather."), silence(0.2))
    turn = joined(spoken("My name is Elizabeth."), *[middle] * 9, spoken("That was last Saturday."))
    assert len(turn) > 31 * 24_000
    events = await converse(
        DuplexSession.connect(server.url, realtime=False, auto_respond=False, silence_ms=2000), turn
    )
    assert "Elizabeth" in events[-1].text and "Saturday" in events[-1].text


@pytest.mark.parametrize("level", [0, 0.003, 0.05, 0.3, None])
async def test_silence_and_noise_give_no_words(server, level):
    pcm = tone(2) if level is None else np.random.default_rng(0).normal(0, level, 72_000).astype(np.float32)
    assert await words_in(server.backends, pcm) == ""


async def test_the_embedded_model_keeps_its_cache_between_turns(server):
    helper, messages = server.backends.chat._process, [{"role": "user", "content": "Name a fruit. " * 20}]

    async def answer(messages):
        cached = await helper.call("begin", -1, ChatRequest(messages))
        pieces = [await helper.call("advance", -1) for _ in range(5)]
        await helper.call("end", -1)
        return cached, list(filter(None, pieces))[:3]

    (cold, first), (warm, again) = await answer(messages), await answer(messages)
    assert cold < 30 < 80 < warm and first == again != []


async def test_a_helper_that_dies_is_replaced(server, spoken):
    helper = server.backends.transcriber.process
    helper._child.kill()
    await asyncio.to_thread(helper._child.wait)
    assert "morning" in await words_in(server.backends, spoken("Good morning to you."))


def test_the_order_example(spoken, tmp_path):
    soundfile.write(tmp_path / "in.wav", spoken("Where is my order number 42?"), 24_000)
    command = [sys.executable, ROOT / "examples" / "order_lookup.py", tmp_path / "in.wav", tmp_path / "out.wav"]
    assert "agent: Order 42 shipped yesterday" in subprocess.check_output(command, text=True)
    assert soundfile.info(tmp_path / "out.wav").duration > 2
