"""Tools, typed turns and awaited replies, in process and across a socket."""

import asyncio
import contextlib
import datetime
import functools
import json
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest

from duplex import DuplexError, DuplexSession, ToolError, tool
from duplex.agent.history import History
from duplex.agent.responder import FILLER, MAX_ROUNDS
from duplex.agent.toolbox import EngineTools, Toolbox
from duplex.commands import ToolResult
from duplex.events import ToolCall
from duplex.streaming import wire
from duplex.tools import Tool, as_tools
from tests.agent.test_answering import NOISE, ONE, TWO, Echo, ToneTranscriber, answering, transcripts
from tests.support.audio import joined, silence
from tests.support.chat_server import RuleChat, call, results
from tests.support.conversation import loaded, of_type, until
from tests.support.relay import Relay
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import eventually, serving
from tests.test_session import Stalling


def with_chat(rules, model=None, **options):
    engine = loaded(
        model or ScriptedModel(modes=("turn", "duplex"), frames_per_word=1),
        ToneTranscriber,
        transcriber="tones",
        **options,
    )
    engine.backends.chat = engine.chat = RuleChat(rules)
    return engine


@pytest.fixture(params=["local", "remote"])
def connect(request):
    @contextlib.asynccontextmanager
    async def connect(rules, **options):
        engine = with_chat(rules)
        async with contextlib.AsyncExitStack() as stack:
            if request.param == "local":
                session = (await stack.enter_async_context(engine)).session
            else:
                session = functools.partial(DuplexSession.connect, stack.enter_context(serving(engine)).url)
            yield await stack.enter_async_context(session(**options)), engine.chat

    return connect


class Diary:
    """Its tool waits until it is let go."""

    def __init__(self):
        self.started, self.booked, self.proceed = 0, [], threading.Event()

    @tool(filler="One moment.")
    async def book(self, day: str) -> str:
        """Book a visit."""
        self.started += 1
        await eventually(self.proceed.is_set)
        self.booked.append(day)
        return "booked"


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


BOOKING = {"one": [call("book", day="Friday")]}


def test_the_schema_comes_from_the_signature():
    def find(day: datetime.date, schema: Literal["a", "b"] = "a", secret: str = ""):
        """Find a slot."""

    (found,) = as_tools([functools.partial(find, secret="ours")])
    properties = found.parameters["properties"]
    assert (found.name, found.description, found.parameters["required"]) == ("find", "Find a slot.", ["day"])
    assert (list(properties), properties["day"]["format"], properties["schema"]["enum"]) == (
        ["day", "schema"],
        "date",
        ["a", "b"],
    )


@pytest.mark.parametrize("tools", [[add, add], ["add"], [lambda: 1], [print], add])
def test_what_cannot_be_a_tool_is_refused(tools):
    with pytest.raises(DuplexError) as caught:
        DuplexSession.connect("ws://127.0.0.1:1", tools=tools)
    assert caught.value.code == "invalid_option"


async def test_parallel_and_chained_calls(connect):
    rules = {"sum": [call("add", a=1), call("add", a="2", b=2)], "4": ["Nearly. ", call("add", a=4, b=5)]}
    async with connect(rules, tools=[add], realtime=False) as (session, chat):
        await session.send_text("Sum <b>these</b>")
        reply = await session.reply()
    assert transcripts(reply.events) == [("user", "Sum <b>these</b>"), ("agent", "Nearly. Result 9")]
    assert sorted(event.result for event in of_type(reply.events, "tool")) == ["2", "4", "9"]
    assert results(chat.requests[-1]) == ["2", "4", "9"] and len(reply.pcm) > 0
    assert chat.requests[0].tools[0]["name"] == "add"


def fail():
    raise ToolError("No such patient.")


def crash():
    raise KeyError("postgresql://app:hunter2@db")


@tool(timeout_s=0.05)
async def hang():
    await asyncio.Future()


@pytest.mark.parametrize(
    ("made", "said"),
    [
        (call("add", a="x"), "a: Input should be a valid integer"),
        (call("add", a=1, c=2), "c: Extra inputs"),
        (ToolCall("1", "add", '{"a": '), "must be a JSON object"),
        (call("subtract"), "no such tool"),
        (call("fail"), "No such patient."),
        (call("crash"), "It failed. It may still have taken effect."),
        (call("hang"), "No result came within 0.05 s"),
    ],
)
async def test_failures_go_back_to_the_model_as_results(connect, made, said):
    async with connect({"go": [made]}, tools=[add, fail, crash, hang], realtime=False) as (session, chat):
        await session.send_text("go")
        (event,) = of_type((await session.reply()).events, "tool")
    assert event.result is None and said in event.error and said in results(chat.requests[-1])[0]


async def test_a_model_that_keeps_calling_is_made_to_answer(connect):
    rules = {"go": [call("add", a=1)]} | {str(sum_): ["Hm. ", call("add", a=sum_)] for sum_ in range(2, 20)}
    async with connect(rules, tools=[add], realtime=False) as (session, chat):
        await session.send_text("go")
        assert len(of_type((await session.reply()).events, "tool")) == MAX_ROUNDS
    assert [request.tool_choice for request in chat.requests] == ["auto"] * MAX_ROUNDS + ["none"]


async def test_a_tool_is_not_started_on_speculation(connect):
    diary = Diary()
    async with connect(BOOKING, tools=[diary.book], silence_ms=30_000) as (session, chat):
        await session.send(joined(ONE, silence(0.24)))
        await eventually(lambda: chat.requests)
        await session.clear()
        await until(session, "user_ended")
        await session.end()
        assert not [event async for event in session if event.type == "tool"]
    assert diary.started == 0


@pytest.mark.parametrize("disturbance", ["speech", "noise", "interrupt"])
async def test_a_tool_that_has_started_runs_once_and_its_result_is_not_lost(connect, disturbance):
    diary = Diary()
    async with connect(BOOKING, tools=[diary.book], barge_in_ms=240, silence_ms=240) as (session, chat):
        await session.send(joined(ONE, silence(0.32)))
        await until(session, "agent_started")
        if disturbance == "interrupt":
            await session.interrupt()
        else:
            await session.send(joined(TWO if disturbance == "speech" else NOISE, silence(0.32)))
        await until(session, "agent_ended")
        diary.proceed.set()
        reply = await session.reply()
    assert (diary.started, diary.booked, results(chat.requests[-1])) == (1, ["Friday"], ["booked"])
    assert reply.text.endswith("Anything else?" if disturbance == "speech" else "Result booked")
    assert "moment" not in str(chat.requests[-1].messages)


async def test_a_clients_tool_runs_once_across_a_resume():
    diary = Diary()
    with serving(with_chat(BOOKING)) as server:
        async with Relay(server.port) as relay, DuplexSession.connect(relay.url, tools=[diary.book]) as session:
            await session.send_text("one")
            await eventually(lambda: diary.started)
            relay.losing = True
            diary.proceed.set()
            await eventually(lambda: diary.booked)
            relay.cut()
            relay.losing = False
            assert (await session.reply()).text == "One moment. Result booked"
    assert (diary.started, relay.connections) == (1, 2)


async def test_time_that_a_client_is_away_does_not_count_against_its_tool(monkeypatch):
    monkeypatch.setattr("duplex.agent.toolbox.REMOTE_GRACE_S", 0)
    monkeypatch.setattr("duplex.tools.TICK_S", 0.01)
    told = []
    away = SimpleNamespace(id="", away=True, tell=told.append, instruct=lambda command: None)
    toolbox = Toolbox(away, History(), EngineTools(), lambda: None)
    toolbox.start(Tool("book", "", {}, timeout_s=0.01), ToolCall("c1", "book", "{}"), "")
    await asyncio.sleep(0.2)
    toolbox.take_result(ToolResult("c1", result="booked"))
    await asyncio.wait(toolbox.running)
    assert told[-1].result == "booked"


async def test_a_tool_finishes_after_the_caller_has_hung_up():
    diary = Diary()
    async with with_chat(BOOKING) as engine:
        async with engine.session(tools=[diary.book]) as session:
            await session.send_text("one")
            await eventually(lambda: diary.started)
        asyncio.get_running_loop().call_later(0.2, diary.proceed.set)
    assert diary.booked == ["Friday"]


async def test_a_slow_tool_gets_the_stock_filler_and_a_blocking_one_holds_up_nothing(monkeypatch):
    monkeypatch.setattr("duplex.agent.responder.FILLER_AFTER_S", 0.05)
    release = threading.Event()

    def look_up():
        return release.wait(20)

    async with with_chat({"go": [call("look_up")]}) as engine, engine.session(tools=[look_up]) as session:
        await session.send_text("go")
        timing = (await until(session, "timing"))[-1]
        release.set()
        assert (await session.reply()).text == f"{FILLER} Result true"
    assert list(timing.stages) == ["endpointing", "queue", "transcription", "chat", "tools", "voice"]
    assert timing.stages["tools"] >= 50 and timing.total_ms == pytest.approx(sum(timing.stages.values()))


@pytest.mark.parametrize("engine", [lambda: answering(Echo()), lambda: loaded(ScriptedModel())])
async def test_a_model_that_cannot_use_tools_says_so_at_the_start(engine):
    async with engine() as running:
        with pytest.raises(DuplexError) as caught:
            await running.session(tools=[add]).__aenter__()
    assert caught.value.code == "tools_unsupported"


@pytest.mark.parametrize("moved_on", [False, True])
async def test_a_duplex_model_keeps_talking_and_says_a_result_at_the_next_pause_however_late(moved_on):
    diary, model = Diary(), ScriptedModel("Let me see about that.", frames_per_word=1)
    async with with_chat({**BOOKING, "two": [""]}, model) as engine:  # noqa: SIM117
        async with engine.session(mode="duplex", tools=[diary.book], realtime=False) as session:
            await session.send(joined(ONE, silence(0.64)))
            await eventually(lambda: diary.started)
            diary.proceed.set()
            await eventually(lambda: results(engine.chat.requests[-1]))
            await asyncio.sleep(0.1)
            await session.send(joined(TWO if moved_on else silence(0), silence(4)))
            await session.end()
            said = " ".join([event.text async for event in session if event.type == "transcript"])
    assert "Let me see about that." in said and diary.started == 1
    assert said.count("Result booked") == 1


async def test_a_result_is_told_although_the_duplex_model_finished_a_sentence_while_the_tool_ran():
    diary, model = Diary(), ScriptedModel("Let me see about that.", frames_per_word=1)
    async with with_chat(BOOKING, model) as engine:  # noqa: SIM117
        async with engine.session(mode="duplex", tools=[diary.book], realtime=False) as session:
            await session.send(joined(ONE, silence(0.64)))
            await eventually(lambda: diary.started)
            await session.send(silence(2))
            assert (await session.reply()).text == "Let me see about that."
            diary.proceed.set()
            await eventually(lambda: results(engine.chat.requests[-1]))
            await asyncio.sleep(0.1)
            await session.send(silence(4))
            assert (await session.reply()).text.startswith("Result booked")
    assert [request.messages[-1]["role"] for request in engine.chat.requests] == ["user", "tool"]


MCP_SERVER = """
from mcp.server import MCPServer
server = MCPServer("clinic")

@server.tool()
def hours(day: str) -> str:
    "Opening hours."
    if day == "never":
        import os; os._exit(1)
    return f"nine on {day}"

server.run()
"""


async def test_tools_from_an_mcp_server_which_is_started_again_if_it_dies(tmp_path, monkeypatch):
    monkeypatch.setattr("duplex.agent.mcp.RECONNECT_S", 0)
    (tmp_path / "server.py").write_text(MCP_SERVER)
    rules = {"when": [call("hours", day="Friday")], "bad": [call("hours")], "die": [call("hours", day="never")]}
    async with with_chat(rules, mcp=f"{sys.executable} {tmp_path / 'server.py'}") as engine:  # noqa: SIM117
        async with engine.session(realtime=False) as session, asyncio.timeout(60):

            async def ask(text):
                await session.send_text(text)
                return of_type((await session.reply()).events, "tool")[0]

            assert (await ask("when")).result == "nine on Friday"
            assert "day" in (await ask("bad")).error
            assert "was lost" in (await ask("die")).error
            while (await ask("when")).error:
                await asyncio.sleep(0.5)


async def test_an_mcp_server_that_cannot_start_is_named():
    with pytest.raises(DuplexError, match="Cannot use the MCP server no-such-program"):
        await with_chat({}, mcp="no-such-program --key=secret").__aenter__()


@pytest.mark.parametrize("options", [{}, {"endpointing": "manual"}, {"mode": "duplex"}], ids=str)
async def test_an_offline_question_is_answered_with_no_silence_sent(connect, options):
    async with connect({"one": ["First."], "two": ["Second."]}, realtime=False, **options) as (session, _):
        replies = []
        for question in (ONE, joined(TWO, silence(3))):
            await session.send(question)
            replies.append((await asyncio.wait_for(session.reply(), 10)).text)
    assert replies == ([REPLY] * 2 if "mode" in options else ["First.", "Second."])


async def test_reply_raises_when_none_is_coming(connect):
    async with connect({"go": [DuplexError("answer_failed", "It broke.")], "hello": ["Hi."]}, realtime=False) as (
        session,
        _,
    ):
        for code, ask in (("no_response", session.send(silence(1))), ("answer_failed", session.send_text("go"))):
            await ask
            with pytest.raises(DuplexError) as caught:
                await asyncio.wait_for(session.reply(), 10)
            assert caught.value.code == code
        await session.send_text("Hello")
        assert (await session.reply()).text == "Hi."


async def test_a_speech_model_alone_says_that_it_cannot_read():
    async with loaded(ScriptedModel()) as engine, engine.session(mode="turn") as session:
        await session.send_text("Hello")
        with pytest.raises(DuplexError, match="cannot read text"):
            await session.reply()


async def test_say_at_a_pause_waits_for_both_speakers(connect):
    async with connect({"one": ["A long first answer."]}, realtime=False) as (session, _):
        await session.send(ONE)
        await session.say("By the way.", when="pause")
        assert [(await session.reply()).text for _ in range(2)] == ["A long first answer.", "By the way."]


@pytest.mark.parametrize("realtime", [True, False])
async def test_user_idle_repeats_and_speech_puts_it_off(connect, realtime):
    async with connect({}, idle_ms=400, realtime=realtime, auto_respond=False) as (session, _):
        await session.send(ONE if realtime else joined(ONE, silence(1.6)))
        kinds = [event.kind for _ in range(2) for event in of_type(await until(session, "user_idle"), "turn")]
    assert kinds == ["user_started", "user_ended", "user_idle", "user_idle"]


async def test_the_chat_model_is_given_the_calls_seed_temperature_and_id(connect):
    async with connect({}, seed=5, text_temperature=0.7, realtime=False) as (session, chat):
        await session.send_text("Hello")
        await session.reply()
    assert [(each.seed, each.temperature, each.call_id) for each in chat.requests] == [(5, 0.7, session.id)]


async def test_interrupt_drops_the_half_of_a_say_that_waits_for_a_pause():
    async with with_chat({}) as engine, engine.session(greeting="word " * 200) as session:
        await until(session, "agent_started")
        saying = asyncio.create_task(session.say(text := Stalling("Your balance is "), when="pause"))
        await eventually(lambda: text.waiting)
        await session.interrupt()
        await saying
        await session.say("Next.", when="pause")
        await session.end()
        assert [event.text async for event in session if event.type == "transcript"][1:] == ["Next."]


async def test_clearing_what_was_said_over_an_answer_leaves_the_answer_alone():
    diary = Diary()
    async with with_chat(BOOKING) as engine, engine.session(tools=[diary.book], barge_in=False) as session:
        await session.send_text("one")
        await until(session, "agent_started")
        await session.send(TWO)
        await session.clear()
        await until(session, "user_ended")
        diary.proceed.set()
        assert (await asyncio.wait_for(session.reply(), 10)).text == "One moment. Result booked"


async def test_none_switches_an_option_off(connect):
    async with connect({}, idle_ms=400, realtime=False) as (session, _):
        await session.send(silence(0.72))
        await until(session, "user_idle")
        await session.update(idle_ms=None)
        await session.send(silence(3))
        await session.end()
        assert not of_type([event async for event in session], "turn")


async def test_a_number_too_large_for_json_reaches_neither_the_tool_nor_the_wire():
    async def scale(by: float):
        raise AssertionError("it ran")

    def not_json(name):
        raise AssertionError(f"{name} is not JSON")

    with serving(with_chat({"go": [ToolCall("1", "scale", '{"by": 1e999}')]})) as server:
        async with DuplexSession.connect(server.url, tools=[scale], realtime=False) as session:
            await session.send_text("go")
            (event,) = of_type((await session.reply()).events, "tool")
    assert "must be a JSON object" in event.error
    json.loads(wire.encode_event(event, "s16"), parse_constant=not_json)


async def test_calls_share_their_tools_schemas_and_let_others_run_while_they_build_them(monkeypatch):
    def numbered(number):
        def function(day: datetime.date, guests: int = 2): ...

        function.__name__ = f"book_{number}"
        return function

    turns, built, create_model = 0, [], pydantic.create_model
    monkeypatch.setattr(pydantic, "create_model", lambda *a, **k: built.append(turns) or create_model(*a, **k))
    functions = [numbered(number) for number in range(128)]
    async with with_chat({}) as engine, contextlib.AsyncExitStack() as stack:
        opening = asyncio.gather(*(stack.enter_async_context(engine.session(tools=functions)) for _ in range(5)))
        while not opening.done():
            turns += 1
            await asyncio.sleep(0)
        await opening
    assert len(built) == 128 and max(Counter(built).values()) <= 5  # one for each call
