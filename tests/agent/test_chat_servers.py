"""Answers over HTTP, from a server that sends what each test says. `test_llama_cpp.py` has a real one."""

import asyncio
import contextlib
import json
import random
import re
import time
from types import SimpleNamespace

import pytest

from duplex import DuplexError
from duplex.backends.llm.base import ChatRequest, Finish, ToolCall
from duplex.backends.llm.load import load_chat
from duplex.backends.llm.remote import WARM_UP
from duplex.options import EngineOptions
from tests.support.chats import WEATHER, calling, everything, result, spoken, user
from tests.support.server import free_port

QUESTION = [user("What is the capital of France?")]
OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"
DONE = b"data: [DONE]\n\n"
HANG = object()


def data(**body):
    return f"data: {json.dumps(body, ensure_ascii=False)}\r\n\r\n".encode()


def event(text=None, finish=None, **delta):
    return data(choices=[{"delta": {"content": text, **delta}, "finish_reason": finish}])


def fragment(name=None, arguments=None, **fields):
    return event(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def sized(body=b"", status=200, headers="Content-Type: text/event-stream"):
    """A response that leaves the connection open."""
    return f"HTTP/1.1 {status} -\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def as_json(status=200, **body):
    return sized(json.dumps(body).encode(), status, "Content-Type: application/json")


PARIS = sized(event("Paris", "stop") + DONE)
OLLAMA = sized(data(choices=[{"delta": {"content": "OK"}, "finish_reason": "stop"}], system_fingerprint="fp_ollama"))


@contextlib.asynccontextmanager
async def canned(*responses, warm_up=lambda body: PARIS, models=(), port=0, **options):
    """A chat whose server sends each of `responses` in turn, and then the last again.

    A response is bytes, or a list of bytes, seconds to wait and HANG.
    """
    seen = SimpleNamespace(heads=[], bodies=[], warm_ups=[], connections=0, hung_up=asyncio.Event())

    def respond(head, body):
        if body is None:
            return as_json(data=[{"id": name} for name in models])
        if body["messages"] == WARM_UP:
            seen.warm_ups.append(body)
            return warm_up(body)
        seen.heads.append(head), seen.bodies.append(body)
        return responses[min(len(seen.bodies), len(responses)) - 1]

    async def serve(reader, writer):
        seen.connections += 1
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while head := (await reader.readuntil(b"\r\n\r\n")).decode():
                length = re.search(r"content-length: (\d+)", head.lower())
                response = respond(head, length and json.loads(await reader.readexactly(int(length[1]))))
                parts = response if isinstance(response, list) else [response]
                for part in parts:
                    if part is HANG:
                        await reader.read()
                        return seen.hung_up.set()
                    writer.write(part) if isinstance(part, bytes) else await asyncio.sleep(part)
                    await writer.drain()
                if not any(b"Content-Length" in part for part in parts if isinstance(part, bytes)):
                    return

    async with await asyncio.start_server(serve, "127.0.0.1", port) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        options = {"llm_model": "chat", "llm_api_key": "key"} | options
        chat = load_chat(EngineOptions(llm_url=(url,), **options), must_answer=True)
        try:
            yield chat, seen
        finally:
            await chat.aclose()


async def test_the_request_has_only_fields_that_every_server_knows():
    async with canned(OK + b": ping\n\n" + event("Par") + event("is") + event(finish="stop")) as (chat, seen):
        assert await spoken(chat, QUESTION) == "Paris"
    assert seen.heads[0].startswith("POST /v1/chat/completions") and "Bearer key" in seen.heads[0]
    usage = {"stream_options": {"include_usage": True}}
    assert seen.bodies == [
        {"model": "chat", "messages": QUESTION, "stream": True, "max_completion_tokens": 300} | usage
    ]


async def test_a_call_wins_over_llm_extra_and_none_leaves_a_field_out():
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 1, "max_tokens": 50}
    async with canned(PARIS, llm_extra=extra | {"stream_options": None}) as (chat, seen):
        await spoken(chat, QUESTION)
        await spoken(chat, QUESTION, seed=2**64 - 2, temperature=0, max_tokens=7, call_id="call-1")
    plain, chosen = seen.bodies
    assert plain == {"model": "chat", "messages": QUESTION, "stream": True} | extra
    assert chosen == plain | {"seed": 2**32 - 2, "temperature": 0, "max_tokens": 7, "user": "call-1"}


@pytest.mark.parametrize(
    "extra", [{"stream": False}, {"n": 2}, {"top_p": {1}}, {"max_tokens": "9"}, {"chat_template_kwargs": "x"}]
)
def test_llm_extra_that_cannot_work_is_refused(extra):
    with pytest.raises(DuplexError, match="llm_extra"):
        load_chat(EngineOptions(llm_url="http://127.0.0.1:1", llm_extra=extra), must_answer=True)


async def test_credentials_for_openai_stay_at_home(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: private")
    async with canned(PARIS, llm_api_key=None) as (chat, seen):
        await spoken(chat, QUESTION)
    assert "private" not in seen.heads[0] and "authorization" not in seen.heads[0].lower()


async def test_cancelling_hangs_up():
    async with canned([OK + event("Once"), HANG]) as (chat, seen):
        async with contextlib.aclosing(chat.stream(ChatRequest(QUESTION))) as pieces:
            await anext(pieces)
        await seen.hung_up.wait()


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n", "status 503"),
        ([OK + event("Par"), HANG], "sent nothing for"),
        ([OK, *[b": ping\n\n", event(""), 0.05] * 40, event("Late", "stop")], "sent nothing for"),
        (OK + event("Par"), "hung up in the middle"),
        (OK + event("Par") + b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n', "failed in the middle"),
        (OK + b"data: [1, 2]\n\n", "not a chat completion"),
        (OK + event(7), "not a chat completion"),
        (OK + b"data: " + b"x" * 2**24, "not a chat completion"),
        (b"", "could not be reached, or hung up"),
        (OK + event(None, "length", reasoning="Hm"), "used up its tokens"),
    ],
    ids=range(10),
)
async def test_each_failure_is_named(response, said):
    async with canned(response, llm_timeout_s=0.3 if "nothing" in said else None) as (chat, _):
        with pytest.raises(DuplexError, match=said):
            await spoken(chat, QUESTION)


async def test_the_words_of_a_refusal_are_kept_from_the_log_and_the_caller_since_they_may_echo_the_request(caplog):
    refusal = as_json(400, error={"message": "Too long for s3cret"})
    async with canned(refusal, llm_api_key="s3cret") as (chat, _):
        with pytest.raises(DuplexError, match=r"status 400\.$"):
            await spoken(chat, QUESTION)
    assert "Too long" not in caplog.text and "s3cret" not in caplog.text


@pytest.mark.parametrize("seed", range(3))
async def test_a_stream_cut_anywhere_gives_the_same_text(seed):
    words = ["Grüße", " 世界", "\u2028", " data: x\n"]
    stream = b"".join(map(event, words)) + DONE
    cuts = sorted(random.Random(seed).sample(range(len(stream)), 30))
    parts = [part for a, b in zip([0, *cuts], [*cuts, None], strict=True) for part in (stream[a:b], 0.001)]
    async with canned([OK, *parts]) as (chat, _):
        assert await spoken(chat, QUESTION) == "".join(words)


async def test_turns_share_a_connection_and_survive_its_closing():
    async with canned(PARIS, PARIS, b"", PARIS) as (chat, seen):
        assert [await spoken(chat, QUESTION) for _ in range(2)] == ["Paris"] * 2 and seen.connections == 1
        assert await spoken(chat, QUESTION) == "Paris" and len(seen.warm_ups) == 1


async def test_retry_after_is_waited_out():
    async with canned(sized(status=429, headers="Retry-After: 0.5"), PARIS) as (chat, seen):
        await chat.prepare()
        began = time.monotonic()
        assert await spoken(chat, QUESTION) == "Paris"
    assert time.monotonic() - began >= 0.49 and len(seen.bodies) == 2


@pytest.mark.parametrize("when", ["30", "Fri, 31 Dec 2100 23:59:59 GMT"])
async def test_a_long_retry_after_fails_at_once_and_spares_the_server(when):
    async with canned(sized(status=503, headers=f"Retry-After: {when}"), PARIS) as (chat, seen):
        for _ in range(2):
            with pytest.raises(DuplexError, match="status 503, and asked us to wait"):
                await spoken(chat, QUESTION)
    assert len(seen.bodies) == 1


async def test_reasoning_leaves_the_answer_its_tokens():
    thought = event(reasoning_content="Hm.") * 300
    ran_out, long = OK + thought + event(finish="length"), OK + thought + event("Paris. ") * 400
    async with canned(ran_out, long) as (chat, seen):
        *words, finish = await everything(chat, QUESTION)
    assert words == ["Paris. "] * 300 and finish.truncated
    assert [body["max_completion_tokens"] for body in seen.bodies] == [300, 2348]


@pytest.mark.parametrize("opening", ["<think>", ""])
async def test_thoughts_are_never_spoken_even_if_the_template_opens_them(opening):
    response = OK + b"".join(map(event, f"{opening}France, so...</think>\n\nParis.")) + DONE
    async with canned(response, warm_up=lambda body: response) as (chat, seen):
        assert [await spoken(chat, QUESTION) for _ in range(2)] == ["Paris."] * 2
    assert seen.bodies[0]["max_completion_tokens"] == 2348


async def test_one_stray_closing_tag_holds_back_no_other_answer():
    async with canned(OK + event("a</think>b", "stop"), [OK + event("Once"), HANG]) as (chat, _):
        assert await spoken(chat, QUESTION) == "ab"
        async with contextlib.aclosing(chat.stream(ChatRequest(QUESTION))) as pieces:
            assert await anext(pieces) == "Once"


async def test_a_thought_that_outlasts_the_warm_up_is_found_out_with_our_own_words():
    long = OK + event("Hm. ") * 400 + event("</think>OK", "stop")
    async with canned(OK + event("So.") + event("</think>Paris.", "stop"), warm_up=lambda body: long) as (chat, _):
        await spoken(chat, QUESTION)
        await probed(chat)
        assert await spoken(chat, QUESTION) == "Paris."


async def probed(chat):
    await asyncio.gather(*(task for task, _ in next(iter(chat._chats.values()))._probes.values()))


async def test_thinking_that_shows_only_in_the_total_gets_room():
    usage = {"prompt_tokens": 10, "completion_tokens": 0, "total_tokens": 307}
    ran_out = OK + event(finish="length") + data(usage=usage)
    answered = OK + event("Paris", "stop") + data(usage=usage | {"completion_tokens": 1, "total_tokens": 511})
    async with canned(ran_out, answered) as (chat, seen):
        assert await everything(chat, QUESTION) == ["Paris", Finish(False, 10, 501, 0)]
    assert [body["max_completion_tokens"] for body in seen.bodies] == [300, 2348]


@pytest.mark.parametrize("start", [b"", event("It is") + fragment("weather", "{}")], ids=["at once", "later"])
async def test_an_answer_that_a_content_filter_stops_fails_once_and_runs_nothing(start):
    parts = []
    async with canned(OK + start + event(finish="content_filter") + DONE) as (chat, seen):
        with pytest.raises(DuplexError, match="content filter"):
            async for part in chat.stream(ChatRequest(QUESTION, [WEATHER])):
                parts.append(part)
    assert parts == ["It is"] * bool(start) and len(seen.bodies) == 1


async def test_a_refusal_that_quotes_a_caller_changes_nothing_for_other_calls(caplog):
    echo = as_json(400, error={"message": "Bad: unsupported seed, reasoning_effort 'none'", "code": "too_long"})
    async with canned(echo, echo, echo, PARIS) as (chat, seen):
        with pytest.raises(DuplexError, match=r"status 400 \(too_long\)"):
            await spoken(chat, QUESTION, seed=1)
        await probed(chat)
        await spoken(chat, QUESTION, seed=1)
    assert seen.bodies[-1] == seen.bodies[0]
    assert "refused the conversation itself" in caplog.text and "Bad" not in caplog.text


@pytest.mark.parametrize(
    ("status", "words", "takes_tools"),
    [
        (400, "registry.ollama.ai/library/gemma3:latest does not support tools", False),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set', False),
        (500, "tools param requires --jinja flag", False),
        (400, "Unrecognized request argument supplied: tools", False),
        (400, "Invalid schema for function 'wait': tools[0].function.parameters is empty", True),
        (400, "Function tools with logprobs are not supported", True),
    ],
)
async def test_a_refusal_means_no_tools_only_if_it_says_so_and_the_log_has_it(status, words, takes_tools, caplog):
    refusal = as_json(status, error={"message": words})
    options = {"models": ["chat"], "llm_model": None}
    async with canned(PARIS, warm_up=lambda body: refusal if "tools" in body else PARIS, **options) as (chat, _):
        assert await spoken(chat, QUESTION) == "Paris"
        assert chat.supports_tools == takes_tools and words in caplog.text


@pytest.mark.parametrize("structured", [b"", fragment("weather", '{"city": "Rome"}')], ids=["alone", "parsed too"])
async def test_a_call_in_the_text_is_made_once_and_only_if_tools_were_offered(structured):
    text = b"".join(map(event, 'One moment. functions.weather({"city": "Rome"}) It is sunny.'))
    async with canned(OK + text + structured + DONE) as (chat, _):
        *words, call, _ = await everything(chat, QUESTION, tools=[WEATHER])
        assert ("".join(words), call.name, call.arguments) == ("One moment. ", "weather", '{"city": "Rome"}')
        *words, _ = await everything(chat, QUESTION, tools=[WEATHER], tool_choice="none")
        assert "".join(words) == "One moment. "


async def test_a_call_in_the_text_that_names_no_tool_fails_the_answer():
    async with canned(OK + event("Booking it. <tool_call>Friday</tool_call>", "stop")) as (chat, _):
        with pytest.raises(DuplexError, match="names no tool"):
            await spoken(chat, QUESTION, tools=[WEATHER])


CALLS = {
    "interleaved": fragment("weather", "", index=0, id="a")
    + fragment("weather", '{"city":', index=1, id="b")
    + fragment(None, '{"city":1}', index=0)
    + fragment(None, "2}", index=1),
    "no ids": fragment("weather", '{"city":1}', index=0) + fragment("weather", '{"city":2}', index=1),
    "one index": fragment("weather", '{"city":1}', index=0, id="a")
    + fragment("weather", '{"city":2}', index=0, id="b"),
    "neither": fragment("weather", '{"city":')
    + fragment(None, "1}")
    + fragment("weather")
    + fragment(None, '{"city":2}'),
    "one id": fragment("weather", '{"city":1}', index=0, id="a") + fragment("weather", '{"city":2}', index=1, id="a"),
    "an earlier id": fragment("weather", {"city": 1}, id="old") + fragment("weather", {"city": 2}, id="b"),
    "names repeated": fragment("weather", '{"city"', index=0, id="a")
    + fragment("weather", ":1}", index=0, id="a")
    + fragment("weather", "", index=0, id="a")
    + fragment("weather", '{"city":2}', index=1, id="b"),
}


@pytest.mark.parametrize("fragments", CALLS.values(), ids=CALLS)
async def test_parallel_calls_come_out_whole_with_ids_of_their_own(fragments):
    usage = {"prompt_tokens": 30, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 20}}
    async with canned(OK + event("Wait.") + fragments + event(finish="tool_calls") + data(usage=usage)) as (chat, _):
        text, *calls, finish = await everything(chat, [*QUESTION, calling("old"), result("old")], tools=[WEATHER])
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": n}) for n in (1, 2)]
    assert len({"", "old", *(call.id for call in calls)}) == 4
    assert (text, finish) == ("Wait.", Finish(False, 30, 9, 20))


async def test_a_call_that_the_limit_cut_short_is_not_made():
    fragments = fragment("weather", "{}", index=0, id="a") + fragment("weather", "", index=1, id="b")
    async with canned(OK + fragments + event(finish="length")) as (chat, _):
        call, finish = await everything(chat, QUESTION, tools=[WEATHER])
    assert call == ToolCall("a", "weather", "{}") and finish.truncated


async def test_tool_choice_holds_on_a_server_that_ignores_it():
    tools = [WEATHER | {"name": "other"}, WEATHER]
    async with canned(OK + event("Hm.") + fragment("weather", "{}") + DONE, PARIS) as (chat, seen):
        assert [type(each) for each in await everything(chat, QUESTION, tools=tools, tool_choice="none")] == [
            str,
            Finish,
        ]
        with pytest.raises(DuplexError, match="called no tool"):
            await everything(chat, QUESTION, tools=tools, tool_choice={"name": "weather"})
        with pytest.raises(DuplexError, match="does not have"):
            await everything(chat, QUESTION, tools=tools, tool_choice={"name": "unknown"})
    none, named = seen.bodies
    assert "tools" not in none
    assert (named["tools"], named["tool_choice"]) == ([{"type": "function", "function": WEATHER}], "required")


async def test_the_warm_up_passes_over_embedding_models_and_learns_ollamas_ways():
    def ollama(body):
        lacks = "chat" if body["model"] == "all-minilm" else "tools" if "tools" in body else None
        return as_json(400, error={"message": f"It does not support {lacks}"}) if lacks else OLLAMA

    models = ["nomic-embed-text", "all-minilm", "gemma3"]
    async with canned(PARIS, warm_up=ollama, models=models, llm_model=None) as (chat, seen):
        await chat.prepare()
        assert not chat.supports_tools
        await spoken(chat, QUESTION)
        with pytest.raises(DuplexError, match="cannot use tools"):
            await spoken(chat, QUESTION, tools=[WEATHER])
    (body,) = seen.bodies
    assert (body["model"], body["max_tokens"]) == ("gemma3", 300) and "max_completion_tokens" not in body


async def test_a_model_that_loads_slowly_is_never_hung_up_on():
    async with canned(PARIS, warm_up=lambda body: [1.0, PARIS], models=["big"], llm_model=None, llm_timeout_s=0.3) as (
        chat,
        seen,
    ):
        with pytest.raises(DuplexError, match="sent nothing for"):
            await spoken(chat, QUESTION)
        await warmed(chat)
        assert await spoken(chat, QUESTION) == "Paris" and len(seen.warm_ups) == 1


async def warmed(chat):
    await next(iter(chat._chats.values()))._warming


async def test_a_model_that_ollama_has_unloaded_is_loaded_again():
    async with canned([HANG], warm_up=lambda body: OLLAMA, llm_timeout_s=0.3) as (chat, seen):
        await chat.prepare()
        await warmed(chat)
        with pytest.raises(DuplexError, match="sent nothing for"):
            await spoken(chat, QUESTION)
        await warmed(chat)
    assert len(seen.warm_ups) == 3  # at the start, and after each of the two tries


async def test_a_server_that_is_down_at_start_gives_a_warning_and_is_used_once_it_is_up(caplog):
    port = free_port()
    chat = load_chat(EngineOptions(llm_url=(f"http://127.0.0.1:{port}",)), must_answer=True)
    await chat.prepare()
    assert "could not be reached" in caplog.text
    async with canned(PARIS, models=["chat"], port=port):
        assert await spoken(chat, QUESTION) == "Paris"
        await chat.aclose()
