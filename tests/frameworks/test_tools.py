"""Each framework, unchanged, runs a tool of its own for a spoken question, and has the result said."""

import asyncio

import pytest

from duplex.streaming.pcm import to_int16
from tests.agent.test_answering import ONE
from tests.agent.test_tools import with_chat
from tests.support.chat_server import call, results
from tests.support.server import serving

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(method="thread")]

QUESTION, ANSWER = to_int16(ONE), "Result sunny"


@pytest.fixture(params=[[], ["Let me look."]], ids=["at once", "after a preamble"])
def server(request):
    """Afterwards, the model must have been offered the tool, and given its result once."""
    engine = with_chat({"one": [*request.param, call("weather", city="Oslo")]})
    with serving(engine) as served:
        yield served
    last = engine.chat.requests[-1]
    (offered,) = last.tools
    assert (offered["name"], offered["parameters"]["required"]) == ("weather", ["city"])
    given = [result for each in engine.chat.requests for result in results(each)]
    assert given in (["sunny"], ['"sunny"'])  # Pipecat sends JSON


async def test_openai_agents(server):
    from agents import function_tool, set_tracing_disabled
    from agents.realtime import RealtimeAgent, RealtimeRunner

    set_tracing_disabled(True)
    cities, said = [], ""

    @function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "sunny"

    agent = RealtimeAgent(name="guide", instructions="Be brief.", tools=[weather])
    runner = RealtimeRunner(agent, config={"tracing_disabled": True})
    async with await runner.run(model_config={"url": f"{server.url}/v1/realtime", "api_key": "unused"}) as session:
        await session.send_audio(QUESTION)
        async for event in session:
            assert event.type != "error", event
            if event.type == "raw_model_event" and event.data.type == "transcript_delta":
                said += event.data.delta
            if event.type == "agent_end" and said.endswith(ANSWER):
                break
    assert cities == ["Oslo"] and said.endswith(ANSWER)


async def test_pipecat(server):
    from examples.pipecat_call import pipecat_call

    cities = []

    async def weather(params, city: str):
        """The weather in a city.

        Args:
            city: Its name.
        """
        cities.append(city)
        await params.result_callback("sunny")

    async def next_reply():
        said = ""
        while (name := type(frame := await frames.get()).__name__) != "LLMFullResponseEndFrame":
            assert "Error" not in name, frame
            said += frame.text if name == "TTSTextFrame" else ""
        return said

    async with pipecat_call(server.url, [weather]) as (send, frames):
        await next_reply()
        await send(QUESTION)
        while "Result" not in (said := await next_reply()):
            pass
    assert cities == ["Oslo"] and said.replace('"', "") == ANSWER


async def test_pipecat_outlives_a_long_result():
    from examples.pipecat_call import pipecat_call

    async def weather(params):
        """The weather."""
        await params.result_callback("sunny " * 10_000)

    with serving(with_chat({"one": [call("weather")]})) as server:
        async with pipecat_call(server.url, [weather]) as (send, frames):
            while type(await frames.get()).__name__ != "LLMFullResponseEndFrame":
                pass
            await send(QUESTION)
            async with asyncio.timeout(60):
                while "sunny" not in getattr(await frames.get(), "text", ""):
                    pass


async def test_livekit(server):
    import aiohttp
    from livekit import rtc
    from livekit.agents import Agent, AgentSession, function_tool
    from livekit.agents.voice.io import AudioInput
    from livekit.plugins.openai.realtime import RealtimeModel

    cities, errors, items, frames = [], [], asyncio.Queue(), asyncio.Queue()

    class Microphone(AudioInput):
        async def __anext__(self):
            return await frames.get()

    @function_tool
    async def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "sunny"

    async with aiohttp.ClientSession() as http:
        model = RealtimeModel(base_url=f"{server.url}/v1", api_key="unused", http_session=http)
        async with AgentSession(llm=model, vad=None, turn_handling={"turn_detection": "realtime_llm"}) as session:
            session.input.audio = Microphone(label="recording")
            session.on("error", errors.append)
            session.on("conversation_item_added", lambda event: items.put_nowait(event.item))
            await session.start(Agent(instructions="Be brief.", tools=[weather]), record=False)
            frames.put_nowait(rtc.AudioFrame(QUESTION, 24_000, 1, len(QUESTION) // 2))
            while getattr(await items.get(), "text_content", None) != ANSWER:
                pass
    assert cities == ["Oslo"] and not errors
