"""A whole call's tools against llama.cpp's real server, with Granite and its own chat template."""

import pytest

from duplex import Engine
from duplex.backends.llm.local import CHAT_MODEL
from tests.support.conversation import of_type
from tests.support.llama import llama_server

pytestmark = pytest.mark.models


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Paris": "It is snowing.", "Rome": "It is foggy."}[city]


async def test_granite_calls_a_tool_in_each_turn_and_says_its_result(tmp_path):
    with llama_server(tmp_path, name=CHAT_MODEL) as url:
        engine = Engine("cascade", llm_url=url, llm_timeout_s=120)
        async with engine, engine.session(tools=[weather], realtime=False, greedy=True) as session:
            for city, word in (("Paris", "snow"), ("Rome", "fog")):
                await session.send_text(f"What is the weather in {city}?")
                reply = await session.reply()
                assert [(event.arguments, event.error) for event in of_type(reply.events, "tool")] == [
                    ({"city": city}, None)
                ]
                assert word in reply.text and "{" not in reply.text
