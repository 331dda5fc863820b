"""Pipecat's and LiveKit's clients for OpenAI Live, unchanged, against the server."""

import asyncio
import contextlib

import pytest

from duplex.streaming.pcm import to_int16
from tests.agent.test_answering import ONE, TWO
from tests.server.test_live import nothing_is_left, speaking
from tests.support.audio import silence
from tests.support.chat_server import call
from tests.support.live import cascade, speech_model
from tests.support.server import eventually, serving

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(method="thread")]

RULES = {"introduce": ["Hello there."], "one": [call("weather", city="Oslo")]}
both_modes = pytest.mark.parametrize("make", [cascade, speech_model])


class Microphone:
    """It never stops: 20 ms of 16-bit audio at a time, with silence when nothing is being said."""

    def __init__(self):
        self._waiting = b""

    def say(self, pcm):
        self._waiting += to_int16(pcm)

    async def read(self):
        await asyncio.sleep(0.02)
        data, self._waiting = self._waiting[:960], self._waiting[960:]
        return data or to_int16(silence(0.02))


class Pipeline:
    def __init__(self, service, context):
        self.service, self.context, self.microphone, self.frames = service, context, Microphone(), []

    def named(self, name):
        return [frame for frame in self.frames if type(frame).__name__ == name]

    async def until_said(self, words):
        await eventually(lambda: words in "".join(frame.text for frame in self.named("TTSTextFrame")))

    def said_by(self, role):
        return [each["content"].strip() for each in self.context.messages if each["role"] == role and "content" in each]


@contextlib.asynccontextmanager
async def pipecat_call(server, messages=(), tools=(), delegation=None):
    from pipecat.frames.frames import InputAudioRawFrame, LLMRunFrame
    from pipecat.pipeline import pipeline, worker
    from pipecat.processors.aggregators.llm_context import LLMContext
    from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
    from pipecat.services.openai.live.llm import OpenAILiveLLMService
    from pipecat.workers.runner import WorkerRunner

    from examples.pipecat_call import Output

    service = OpenAILiveLLMService(
        api_key="k",
        base_url=f"{server.url}/v1/live/sessions",
        settings=OpenAILiveLLMService.Settings(system_instruction="Be brief.", voice="cedar"),
        delegation=delegation,
    )
    made, output, errors = Pipeline(service, LLMContext(list(messages), list(tools))), Output(), []
    output.frames.put_nowait, pair = made.frames.append, LLMContextAggregatorPair(made.context)
    task = worker.PipelineWorker(
        pipeline.Pipeline([pair.user(), service, output, pair.assistant()]),
        params=worker.PipelineParams(audio_in_sample_rate=24_000),
    )
    task.add_event_handler("on_pipeline_error", lambda task, frame: errors.append(frame))
    started = asyncio.Event()
    service.add_event_handler("on_session_started", lambda service, session: started.set())

    async def speak():
        while True:
            await task.queue_frame(InputAudioRawFrame(await made.microphone.read(), 24_000, 1))

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(task)
    running, talking = asyncio.create_task(runner.run()), asyncio.create_task(speak())
    try:
        await task.queue_frame(LLMRunFrame())
        await asyncio.wait_for(started.wait(), 60)
        yield made
        talking.cancel()
        await task.stop_when_done()
        await running
        assert service._session_closed_event.is_set() and not errors
    finally:
        talking.cancel()
        await task.cancel()
        await running


async def test_pipecat_has_a_speech_model_speak_first_and_keeps_both_transcripts():
    with serving(speaking(), api_keys=("k",)) as server:
        model = server.runtime.model
        async with pipecat_call(server, [{"role": "developer", "content": "Introduce yourself."}]) as made:
            await eventually(lambda: made.said_by("assistant"))
            made.microphone.say(ONE)
            await eventually(lambda: len(made.said_by("assistant")) == 2 and made.said_by("user"))
        await nothing_is_left(server)
    assert (made.said_by("user"), made.said_by("assistant")) == (["one"], ["Good morning."] * 2)
    assert any(any(frame.audio) for frame in made.named("SpeechOutputAudioRawFrame"))
    assert model.streams[0].persona.prompt == "Be brief.\nIntroduce yourself."


@both_modes
async def test_pipecat_runs_its_tool(make):
    from pipecat.services.openai.live.llm import ResponsesDelegation
    from pipecat.services.openai.responses.llm import OpenAIResponsesLLMService

    cities = []

    async def weather(params, city: str):
        """The weather in a city.

        Args:
            city: Its name.
        """
        cities.append(city)
        await params.result_callback("sunny")

    delegation = ResponsesDelegation(OpenAIResponsesLLMService.Settings(model="gpt"))
    with serving(make(RULES)) as server:
        async with pipecat_call(server, tools=[weather], delegation=delegation) as made:
            made.microphone.say(ONE)
            await made.until_said('Result "sunny"')
    assert cities == ["Oslo"]


async def test_pipecat_answers_a_delegation_to_the_client():
    with serving(cascade({"one": [call("delegate")]})) as server:
        async with pipecat_call(server) as made:
            made.microphone.say(ONE)
            await made.until_said("Result No backend is available")


@contextlib.asynccontextmanager
async def livekit_call(server, tools=(), **settings):
    import aiohttp
    from livekit import rtc
    from livekit.agents import Agent, AgentSession
    from livekit.agents.voice.io import AudioInput
    from livekit.plugins.openai.realtime import GPTLiveModel

    microphone, errors = Microphone(), []

    class Input(AudioInput):
        async def __anext__(self):
            data = await microphone.read()
            return rtc.AudioFrame(data, 24_000, 1, len(data) // 2)

    async with aiohttp.ClientSession() as http:
        model = GPTLiveModel(base_url=f"{server.http}/v1", api_key="k", http_session=http, **settings)
        async with AgentSession(llm=model, vad=None, turn_handling={"turn_detection": "realtime_llm"}) as session:
            session.input.audio = Input(label="recording")
            session.on("error", errors.append)
            await session.start(Agent(instructions="Be brief.", tools=list(tools)), record=False)
            yield session, microphone
    assert not errors


def transcript(session):
    return [(item.role, item.text_content.strip()) for item in session.history.items if item.type == "message"]


@pytest.mark.parametrize("engine", [speaking, lambda: cascade({"": ["Good morning."]})], ids=["duplex", "turn"])
async def test_livekit_with_its_defaults_gets_a_greeting_and_a_turn(engine, monkeypatch):
    monkeypatch.setattr("tests.support.scripted.CUE_FRAMES", 12)  # LiveKit lists words in the order that they arrive
    with serving(engine(), api_keys=("k",)) as server:
        async with livekit_call(server) as (session, microphone):
            await session.generate_reply(instructions="Offer your help.")
            microphone.say(TWO)
            await eventually(lambda: len(transcript(session)) == 3)
        await nothing_is_left(server)
    assert transcript(session) == [("assistant", "Good morning."), ("user", "two"), ("assistant", "Good morning.")]


async def test_livekit_keeps_both_sides_words_when_the_answer_comes_before_the_questions_transcript():
    with serving(speaking()) as server:
        async with livekit_call(server) as (session, microphone):
            microphone.say(TWO)
            await eventually(lambda: len(transcript(session)) == 2)
    assert sorted(transcript(session)) == [("assistant", "Good morning."), ("user", "two")]


@both_modes
async def test_livekit_runs_its_tool(make):
    from livekit.agents import function_tool

    cities = []

    @function_tool
    async def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "sunny"

    with serving(make(RULES)) as server:
        async with livekit_call(server, [weather]) as (session, microphone):
            microphone.say(ONE)
            await eventually(lambda: any("Result sunny" in text for _, text in transcript(session)))
    assert cities == ["Oslo"]


async def test_livekit_answers_a_delegation_to_the_client():
    with serving(cascade({"one": [call("delegate")]})) as server:
        async with livekit_call(server, delegation="client") as (session, microphone):
            live = session.current_agent.duplex_session
            live.on(
                "delegation_created",
                lambda work: live.append_commentary(f"for {work.pending_transcript}", delegation_id=work.id),
            )
            microphone.say(ONE)
            await eventually(lambda: ("assistant", "Result for one") in transcript(session))
