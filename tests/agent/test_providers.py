"""Calls with tools, against stand-ins that apply the rules of OpenAI, Azure, Gemini and Ollama."""

import contextlib
import datetime
import enum

import pytest
from openai import AsyncOpenAI

from duplex import DuplexError
from duplex.agent.history import History
from duplex.backends.llm.remote import WARM_UP, RemoteChat
from duplex.tools import Tool, as_tools
from tests.agent.test_answering import ToneTranscriber
from tests.agent.test_chat_servers import probed
from tests.server.test_realtime import Client
from tests.support.chat_server import RuleChat, call, chat_server
from tests.support.chats import WEATHER, everything, spoken, user
from tests.support.conversation import loaded, of_type
from tests.support.providers import Gemini, Ollama, OpenAI, calls_in, signature_of
from tests.support.scripted import ScriptedModel
from tests.support.server import serving


def engine_for(url, **options):
    model = ScriptedModel(modes=("turn",), frames_per_word=1)
    return loaded(model, ToneTranscriber, transcriber="tones", llm_url=url, **options)


async def replies(url, *turns, engine=None, **options):
    async with engine_for(url, **engine or {}) as engine, engine.session(realtime=False, **options) as session:
        return [await session.send_text(turn) or await session.reply() for turn in turns]


@contextlib.asynccontextmanager
async def chat_on(provider, rules=None):
    with chat_server(RuleChat(rules or {}), provider) as url:
        async with contextlib.aclosing(RemoteChat([url], None, None, {}, 60)) as chat:
            yield chat


def book(day: str) -> str:
    return f"booked {day}"


async def test_gemini_gets_its_signatures_back_with_parallel_calls_in_one_message():
    first = [call("book", day="Monday"), call("book", day="Monday"), call("book", day="Friday")]
    with chat_server(
        RuleChat({"both": first, "booked Friday": [call("book", day="Sunday")]}), gemini := Gemini()
    ) as url:
        (reply,) = await replies(url, "Book both.", tools=[book], seed=7)
    assert reply.text == "Result booked Sunday" and len(of_type(reply.events, "tool")) == 3
    steps = [
        list(map(signature_of, each["tool_calls"])) for each in gemini.bodies[-1]["messages"] if "tool_calls" in each
    ]
    assert steps == [["signature-1", None], ["signature-2"]]
    assert sum("seed" in body for body in gemini.bodies) == 1


async def test_a_realtime_clients_call_keeps_its_signature_and_the_client_never_sees_it():
    rules = {"weather": [call("weather", city="Rome")]}
    with chat_server(RuleChat(rules), gemini := Gemini()) as url, serving(engine_for(url)) as server:
        async with (
            AsyncOpenAI(api_key="k", base_url=f"{server.http}/v1") as sdk,
            sdk.realtime.connect(model="m") as live,
        ):
            client = Client(live)

            async def answer_to(item):
                await live.conversation.item.create(item=item)
                await live.response.create()
                return (await client.until("response.done")).response.output[0]

            await client.update(tools=[{"type": "function", **WEATHER}], output_modalities=["text"])
            words = [{"type": "input_text", "text": "The weather?"}]
            made = await answer_to({"type": "message", "role": "user", "content": words})
            answer = await answer_to({"type": "function_call_output", "call_id": made.call_id, "output": "Sunny."})
    assert answer.content[0].text == "Result Sunny." and "signature" not in str(client.events)
    assert list(map(signature_of, calls_in(gemini.bodies[-1]))) == ["signature-1"]


async def test_a_signature_goes_to_no_other_server_and_a_call_that_has_none_is_marked():
    rules, history = {"weather": [call("weather", city="Rome")]}, History()
    history.add(1, "user", "The weather?")
    async with chat_on(Gemini(), rules) as signer, chat_on(OpenAI()) as openai, chat_on(other := Gemini()) as gemini:
        history.add_call(made := (await everything(signer, history.messages(""), tools=[WEATHER]))[0])
        history.edit(made.id, "Sunny.")
        for chat in (signer, openai, gemini):
            assert await spoken(chat, history.messages(""), tools=[WEATHER]) == "Result Sunny."
    assert list(map(signature_of, calls_in(other.bodies[-1]))) == ["skip_thought_signature_validator"]


async def test_gpt_5_6_on_azure_calls_tools_whatever_it_refuses_and_the_log_says_what_changed(caplog):
    extra = {"max_tokens": 50, "chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    with chat_server(RuleChat({"book": [call("book", day="Friday")]}), azure := OpenAI("2024-10-21")) as url:
        url += "/chat/completions?api-version=2024-10-21"
        (reply,) = await replies(url, "Book it.", engine={"llm_extra": extra}, tools=[book], greedy=True)
        with_tools = azure.bodies[-1]
        await replies(url, "Hello.", engine={"llm_extra": extra})
    assert reply.text == "Result booked Friday" and with_tools["max_completion_tokens"] == 50
    assert (with_tools["reasoning_effort"], azure.bodies[-1]["reasoning_effort"]) == ("none", "low")
    for change in ("max_tokens is sent as max_completion", "temperature is left out", "effort is 'none' when there"):
        assert change in caplog.text


async def test_names_and_schemas_that_openai_would_refuse_are_sent_in_its_form():
    names = ["diary.book", "diary_book", "a" * 64 + ".one", "a" * 64 + ".two", "notes.read"]

    def named(name):
        async def invoke(arguments):
            return name

        return Tool(name, schema={"type": "object"}, invoke=invoke)

    class CallsAll(RuleChat):
        def parts(self, request):
            is_asked = request.messages != WARM_UP and request.messages[-1]["role"] == "user"
            return [*(call(tool["name"]) for tool in request.tools), call("made up")] if is_asked else ["Done."]

    with chat_server(CallsAll({}), openai := OpenAI()) as url:
        (reply,) = await replies(url, "All of them.", tools=list(map(named, names)))
    ran = {event.name: event.result for event in of_type(reply.events, "tool")}
    assert ran == dict(zip(names, names, strict=True)) | {"made up": None} and reply.text == "Done."
    assert {"diary_book", "notes_read"} < {tool["function"]["name"] for tool in openai.bodies[-1]["tools"]}


async def test_the_reason_for_refusing_a_calls_tools_is_logged_without_the_callers_words(caplog):
    odd = WEATHER | {"parameters": {"type": "object", "properties": {"days": {"type": "array"}}}}
    async with chat_on(openai := OpenAI()) as chat:
        for _ in range(2):
            with pytest.raises(DuplexError, match="status 400") as raised:
                await spoken(chat, [user("I am Anna.")], tools=[odd])
            await probed(chat)
        assert chat.supports_tools and "missing items" not in raised.value.message
    assert caplog.text.count("array schema missing items") == 1 and openai.bodies[-2]["messages"] == WARM_UP


async def test_ollamas_model_is_shown_the_whole_schema_at_its_usual_temperature():
    class Room(enum.Enum):
        NORTH = "north"

    def reserve(day: datetime.date, room: Room):
        pass

    async with chat_on(ollama := Ollama()) as chat:
        await spoken(chat, [user("Hi.")], tools=[as_tools([reserve])[0].spec])
        day, room = ollama.shown[0]["properties"].values()
        assert (day["description"], room["enum"], ollama.temperature) == ("(format: date)", ["north"], 0.8)
        await spoken(chat, [user("Hi.")], temperature=0)
        assert ollama.temperature == 0


@pytest.mark.parametrize(("context", "history_tokens"), [(4096, 1500), (32_768, 10_922)])
async def test_ollamas_context_is_asked_for_and_outgrowing_it_is_warned_of(context, history_tokens, caplog):
    async with chat_on(Ollama(context)) as chat:
        await spoken(chat, [user("word " * 4000)])
        assert chat.history_tokens == history_tokens
    assert ("OLLAMA_CONTEXT_LENGTH" in caplog.text) == (context == 4096)


async def test_a_call_that_comes_as_text_is_run_or_sent_back_and_never_said():
    rules = {
        "friday": ["Let me see. <tool_", 'call>{"name": "book", "arguments": {"day": "Friday"}}</tool_call> Booked!'],
        "monday": ['functions.book({"day": Monday})'],
    }
    with chat_server(RuleChat(rules)) as url:
        run, refused = await replies(url, "Friday.", "Monday.", tools=[book])
    assert " ".join(run.text.split()) == "Let me see. Result booked Friday"
    assert refused.text.startswith("Result Error: The arguments must be a JSON object")
