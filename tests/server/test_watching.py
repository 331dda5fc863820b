"""Traces, as a collector receives them, and the metrics of tools and tokens."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import threading

import httpx
import pytest
from openai import AsyncOpenAI
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from starlette.applications import Starlette

from duplex import DuplexError, DuplexSession, Engine, ToolError, tool
from duplex.commands import PressKey
from duplex.runtime import stats, tracing
from tests.agent.test_private import hears_the_card_for_two
from tests.agent.test_tools import BOOKING, Diary, add, with_chat
from tests.agent.test_transcription_server import Transcriptions
from tests.support.audio import joined, silence
from tests.support.chat_server import RuleChat, call, chat_server, running_app
from tests.support.cli import ROOT, metric, served
from tests.support.collector import collecting
from tests.support.conversation import of_type, until
from tests.support.directed import directed
from tests.support.hearing import ONE, TWO
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

SECRET = "card 4111 card"


@pytest.fixture
def receiver():
    with collecting() as collector:
        yield collector


@pytest.fixture
def collector(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    return receiver


@pytest.fixture
def apps_provider(receiver, monkeypatch):
    """It exports each span as it ends, on the thread that ends it."""
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{receiver.url}/v1/traces", timeout=600)))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # `set_tracer_provider` works once in a process
    return provider


async def ask(session, text):
    await session.send_text(text)
    return await session.reply()


def refuse(card: str):
    raise ToolError(f"No {card}.")


def said(spans, attribute):
    messages = [json.loads(span.attributes[attribute]) for span in spans if attribute in span.attributes]
    return [message["parts"][0]["content"] for (message,) in messages]


async def test_a_call_has_its_turns_and_they_have_their_stages_and_tools(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=voice")
    async with with_chat({"one": [call("add", a=1)]}) as engine, engine.session(tools=[add]) as session:
        await session.send(joined(ONE, silence(0.08)))
        (timing,) = of_type((await session.reply()).events, "timing")

    (root,) = collector.named("call")
    user, agent = collector.under(root)
    assert (user.name, agent.name) == ("user_turn", "agent_turn")
    assert root.start < user.start < user.end == agent.start < agent.end < root.end
    assert {span.attributes["gen_ai.conversation.id"] for span in collector.spans} == {session.id}
    assert (root.resource["service.name"], collector.headers["x-team"]) == ("duplex", "voice")
    usage = [agent.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output", "cache_read.input")]
    assert usage == [22, 14, 6] and agent.attributes["duplex.turn.id"] == timing.turn_id

    stages = [collector.named(stage)[0] for stage in timing.stages]
    assert [(span.end - span.start) / 1e6 for span in stages] == pytest.approx([*timing.stages.values()], abs=1e-3)
    assert all(before.end == after.start for before, after in itertools.pairwise(stages))
    assert (stages[0].name, stages[0].parent, stages[-1].parent) == ("endpointing", user.id, agent.id)
    (used,) = collector.named("execute_tool add")
    assert (used.parent, used.attributes["gen_ai.tool.name"], used.failed) == (agent.id, "add", False)


async def test_a_filler_does_not_hide_its_tool_or_draw_the_stages_twice(collector):
    @tool(filler="One moment.")
    async def slow():
        await eventually(lambda: of_type(line.caller.events, "timing"))
        return "done"

    async with directed("local", {"look": [call("slow")]}, tools=[slow]) as line:
        await line.app.send_text("Look it up")
        await line.caller.hears("Result done")
    _, timing = of_type(line.caller.events, "timing")
    drawn = {stage: [(span.end - span.start) / 1e6 for span in collector.named(stage)] for stage in timing.stages}
    assert "tools" in drawn and drawn == {stage: [pytest.approx(ms, abs=1e-3)] for stage, ms in timing.stages.items()}


async def test_by_default_failures_are_shown_and_no_words_are(collector):
    rules = {"go": [call("refuse", card=SECRET), call("card_4111_card")], "again": [DuplexError("x", SECRET)]}
    engine = hears_the_card_for_two(with_chat(rules))
    async with engine, engine.session(tools=[refuse], realtime=False, prompt=SECRET, greeting=SECRET) as session:
        await session.reply()
        await session.send(TWO)
        await session.reply()
        await ask(session, f"go {SECRET}")
        with pytest.raises(DuplexError, match=SECRET):
            await ask(session, "again")
        session._link.end(DuplexError("engine_failed", SECRET))
    assert b"card" not in collector.bytes and len(collector.named("user_turn")) == 3
    assert {span.name: span.attributes["error.type"] for span in collector.spans if span.failed} == {
        "execute_tool refuse": "tool_error",
        "execute_tool (unknown)": "tool_error",
        "agent_turn": "answer_failed",
        "call": "engine_failed",
    }
    assert collector.named("call")[0].events == [("error", "answer_failed")]


@pytest.mark.parametrize("recorded", [False, True])
async def test_content_that_is_asked_for_leaves_out_what_is_private(collector, monkeypatch, tmp_path, recorded):
    @tool(private=True)
    def charge(number: str):
        return number

    monkeypatch.setenv(tracing.CONTENT, "SPAN_ONLY")
    monkeypatch.setattr("duplex.runtime.spans.HELD_TURNS", 3)
    rules = {"pay": [call("charge", number=SECRET)], SECRET: ["Paid."], "one": [call("add", a=1)]}
    async with hears_the_card_for_two(with_chat(rules, record=tmp_path if recorded else None)) as engine:
        async with engine.session(tools=[add, charge], realtime=False) as session:
            await session.send(ONE)
            await session.reply()
            async with session.private():
                await session.send(joined(TWO, silence(0.64)))
                while SECRET not in (await until(session, "transcript"))[-1].text:
                    pass
                await session.send_text(SECRET)
                await session.say(SECRET)
            assert SECRET in (await session.reply()).text
            await session._link.from_caller(PressKey("#"))
            await ask(session, "Pay.")
        async with engine.session(realtime=False, record=False) as session:
            await ask(session, SECRET)
    assert b"card" not in collector.bytes and "#" not in str([(s.attributes, s.events) for s in collector.spans])
    assert said(collector.named("user_turn"), "gen_ai.input.messages") == ["one", "Pay."]
    assert said(collector.named("agent_turn"), "gen_ai.output.messages") == ["Result 2", "Paid."]
    (added,), (charged,) = collector.named("execute_tool add"), collector.named("execute_tool charge")
    assert [added.attributes[f"gen_ai.tool.call.{each}"] for each in ("arguments", "result")] == ['{"a": 1}', "2"]
    assert not charged.failed
    recording = "".join(path.read_text() for path in tmp_path.glob("*.jsonl"))
    assert SECRET not in recording and ("Paid." in recording) == recorded


async def test_a_tool_that_outlives_its_call_is_sent_and_counted(collector):
    diary = Diary()
    async with with_chat(BOOKING) as engine:
        async with engine.session(tools=[diary.book]) as session:
            await session.send_text("one")
            await eventually(lambda: diary.started)
        diary.proceed.set()
    (root,), (booking,) = collector.named("call"), collector.named("execute_tool book")
    assert booking.start < root.end < booking.end and not booking.failed
    assert engine.runtime.agent_stats.tool_calls == {("book", "ok"): 1}


async def test_an_apps_provider_wins_and_its_spans_go_around_the_call_and_inside_tools(
    receiver, apps_provider, monkeypatch
):
    def look_up():
        with tracer.start_as_current_span("query"):
            return "found"

    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "not_installed")
    tracer = trace.get_tracer("app")
    async with with_chat({"go": [call("look_up")]}) as engine:
        with tracer.start_as_current_span("request"):
            async with engine.session(tools=[look_up], realtime=False) as session:
                await ask(session, "go")
    for outer, inner in (("request", "call"), ("execute_tool look_up", "query")):
        assert [span.name for span in receiver.under(*receiver.named(outer))] == [inner]


@pytest.mark.parametrize("whose", ["collector", "apps_provider"])
async def test_a_collector_that_never_answers_holds_up_no_call_and_no_exit(
    receiver, whose, request, monkeypatch, caplog
):
    request.getfixturevalue(whose)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setattr(tracing, "FLUSH_S", 0.05)
    monkeypatch.setattr(tracing, "MAX_SPANS", 4)
    receiver.answering.clear()
    async with with_chat({}) as engine, engine.session(realtime=False) as session:
        await ask(session, "Hello.")
        await eventually(lambda: receiver.spans)
        assert [(await ask(session, "Hello.")).text for _ in range(3)] == ["Anything else?"] * 3
    assert "may be lost" in caplog.text and (whose == "collector" or caplog.text.count("being dropped") == 1)
    receiver.answering.set()
    await eventually(lambda: "duplex-tracing" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_provider_that_raises_ends_no_call(apps_provider, hook, caplog):
    def fail(self, span, parent_context=None):
        raise RuntimeError

    apps_provider.add_span_processor(type("Faulty", (SpanProcessor,), {hook: fail})())
    async with with_chat({}) as engine, engine.session(realtime=False) as session:
        assert (await ask(session, "Hello.")).text == "Anything else?"
    assert "The tracer provider failed" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_TRACES_SAMPLER", "always_off")],
)
async def test_the_standard_variables_turn_it_off(collector, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    async with with_chat({}) as engine, engine.session(realtime=False) as session:
        await ask(session, "Hello.")
    assert not collector.bytes


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:4318", "must begin with http"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf"),
        ("OTEL_TRACES_EXPORTER", "otlp,pigeon", "opentelemetry-exporter-pigeon"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
        (tracing.CONTENT, "yes", "must be SPAN_ONLY"),
    ],
)
async def test_a_variable_that_cannot_be_obeyed_stops_the_start(collector, monkeypatch, name, value, told):
    monkeypatch.setenv(name, value)
    with pytest.raises(DuplexError, match=told):
        async with Engine(ScriptedModel(), detector="energy"):
            pass


WITHOUT_OPENTELEMETRY = """
import asyncio, os, sys
sys.modules["opentelemetry"] = None
from duplex import Engine
from tests.support.scripted import ScriptedModel

async def main():
    async with Engine(ScriptedModel(), detector="energy") as engine:
        async with engine.session(mode="turn", greeting="Hello.", realtime=False) as session:
            print((await session.reply()).text)

asyncio.run(main())
os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = sys.argv[1]
asyncio.run(main())
"""


def test_opentelemetry_is_needed_only_when_it_is_asked_for_and_then_the_extra_is_named(receiver):
    command = [sys.executable, "-c", WITHOUT_OPENTELEMETRY, receiver.url]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.stdout == "Hello.\n" and "pip install '.[tracing]'" in result.stderr.splitlines()[-1]


async def test_names_that_are_made_up_make_no_new_series(collector, monkeypatch):
    async def agent(call):
        async with call.answer(tools=[add, refuse, more], client_tools=True) as session:
            async for _ in session:
                pass

    def more(): ...
    def mine(): ...

    monkeypatch.setattr(stats, "MAX_TOOLS", 2)
    made = [call("add", a=1), call("add", a=2), call("refuse", card="x"), call("more"), call("mine"), call("made_up")]
    with serving(with_chat({"go": made, "yours": [call("yours")]}, agent=agent)) as server:
        async with DuplexSession.connect(server.url, tools=[mine], realtime=False) as session:
            await ask(session, "go")
        assert [metric(server, "tokens_total", kind=kind) for kind in stats.TOKENS] == [22, 14, 6]
        async with (
            AsyncOpenAI(api_key="none", websocket_base_url=f"{server.url}/v1") as client,
            client.realtime.connect(model="duplex") as realtime,
        ):
            await realtime.session.update(
                session={"type": "realtime", "tools": [{"type": "function", "name": "yours"}]}
            )
            content = [{"type": "input_text", "text": "yours"}]
            await realtime.conversation.item.create(item={"type": "message", "role": "user", "content": content})
            await realtime.response.create()
            while (await realtime.recv()).type != "response.done":
                pass
        lines = httpx.get(f"{server.http}/metrics").text.splitlines()
        assert metric(server, "tool_seconds_count") == 6 and metric(server, "tool_seconds_sum", tool="add") > 0
    assert {line.removeprefix("duplex_tool_calls_total") for line in lines if line.startswith("duplex_tool_calls")} == {
        '{outcome="ok",tool="add"} 2.0',
        '{outcome="error",tool="refuse"} 1.0',
        '{outcome="ok",tool="(other)"} 1.0',
        '{outcome="ok",tool="(client)"} 1.0',
        '{outcome="sent",tool="(client)"} 1.0',
        '{outcome="error",tool="(unknown)"} 1.0',
    }
    assert len(collector.named("execute_tool mine")) == len(collector.named("execute_tool yours")) == 1


async def test_every_front_end_counts_and_sends_its_last_spans_as_it_exits(receiver):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": 600_000}
    hearing = Starlette(routes=Transcriptions("").routes)
    with chat_server(RuleChat({"go": [call("add", a=1)]})) as url, running_app(hearing) as port:
        flags = "--frontends=2", "--detector=energy", f"--llm-url={url}", f"--stt-url=http://127.0.0.1:{port}/v1"
        with served(*flags, **variables, OTEL_SERVICE_NAME="bank") as server:
            async with contextlib.AsyncExitStack() as stack:
                for _ in range(2):
                    session = DuplexSession.connect(server.url, tools=[add], realtime=False)
                    await ask(await stack.enter_async_context(session), "go")
            await eventually(lambda: metric(server, "tool_calls_total") == metric(server, "tool_seconds_count") == 2)
            assert not receiver.spans
            server.process.terminate()
            assert await asyncio.to_thread(server.process.wait, 30) == 0
    first, second = (span.resource for span in receiver.named("call"))
    assert first["service.instance.id"] != second["service.instance.id"] and first["service.name"] == "bank"
