"""Real llama.cpp. To try your own server: CHAT_SERVER_URL=http://localhost:8000/v1 pytest -m '' -k real_server"""

import contextlib
import json
import os

import httpx
import pytest

from duplex.backends.llm.base import ChatRequest
from duplex.backends.llm.remote import RemoteChat
from tests.support.chats import (
    AWKWARD_HISTORIES,
    WEATHER,
    A,
    assistant,
    calling,
    everything,
    result,
    spoken,
    system,
    user,
)
from tests.support.llama import STRICT_TEMPLATE, llama_server

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def url(folder):
    own = os.environ.get("CHAT_SERVER_URL")
    with contextlib.nullcontext(own) if own else llama_server(folder, STRICT_TEMPLATE) as url:
        yield url


@pytest.fixture
async def chat(url):
    chat = RemoteChat([url], os.environ.get("CHAT_SERVER_MODEL"), os.environ.get("CHAT_SERVER_KEY"), {}, timeout_s=120)
    yield chat
    await chat.aclose()


async def test_a_real_server_answers_and_can_be_cut_off(chat):
    async with contextlib.aclosing(chat.stream(ChatRequest([user("Tell a long story.")]))) as story:
        assert await anext(story)
    assert "Paris" in await spoken(chat, [system("Be brief."), user("What is the capital of France?")])


async def test_a_real_server_calls_a_tool_and_uses_its_result(chat):
    # SmolLM2-135M was not trained for tools, so it needs examples.
    example = [user("What is the weather in Rome?"), calling(A, arguments='{"city": "Rome"}'), result(A, "Hot.")]
    question = [*[*example, assistant("Hot.")] * 2, user("What is the weather in Paris?")]
    *_, call, finish = await everything(chat, question, tools=[WEATHER], tool_choice={"name": "weather"}, max_tokens=40)
    assert chat.supports_tools and (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    assert finish.input_tokens > 30 and finish.output_tokens > 5
    history = [*question, calling(call.id), result(call.id, "It is snowing in Paris.")]
    assert "snow" in await spoken(chat, history, tools=[WEATHER], tool_choice="none", max_tokens=40)


async def test_a_real_server_obeys_the_seed_and_the_limit(chat):
    story = [user("Tell a story.")]
    takes = [await everything(chat, story, seed=seed, temperature=2, max_tokens=8) for seed in (0, 1, 1, 2**64 - 1)]
    assert takes[1][:-1] == takes[2][:-1] != takes[0][:-1]
    assert all(take[-1].truncated and take[-1].output_tokens == 8 for take in takes)


async def test_a_strict_template_takes_each_awkward_history(chat, url):
    for history in AWKWARD_HISTORIES.values():
        *_, finish = await everything(chat, history, tools=[WEATHER], max_tokens=1)
        assert finish.output_tokens == 1
    async with httpx.AsyncClient() as client:  # the template does refuse such a history as it stands
        refusal = await client.post(f"{url}/chat/completions", json={"messages": AWKWARD_HISTORIES["a greeting"]})
    assert "must alternate" in refusal.text


async def test_a_template_that_drops_tools_is_found_out_at_the_start(folder):
    with llama_server(folder) as url:
        chat = RemoteChat([url], None, None, {}, timeout_s=120)
        await chat.prepare()
        await chat.aclose()
    assert not chat.supports_tools
