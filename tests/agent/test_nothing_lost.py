"""What was said and what tools did survives long results, interruptions, hang-ups and tools that misbehave."""

import asyncio
import json
import logging
import signal
import sys
import threading

import pytest

from duplex import DuplexSession, tool
from duplex.agent.history import History
from duplex.events import ToolCall
from tests.agent.test_tools import add, with_chat
from tests.support.audio import silence
from tests.support.chat_server import RuleChat, call, chat_server, results
from tests.support.cli import served
from tests.support.conversation import of_type, until
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

LONG = "x" * 3400


def looked_up(history, key):
    history.add_call(ToolCall(key, "look_up", "{}"))
    history.edit(key, LONG)


def test_old_results_shrink_before_anything_that_was_said_is_dropped():
    history = History(on_forgetting=pytest.fail)
    history.add(1, "user", "I am Anna.")
    for number in range(6):
        history.add(f"q{number}", "user", "Look it up.")
        looked_up(history, f"a{number}")
        looked_up(history, f"b{number}")
        messages = history.messages("")
        assert messages[0]["content"].startswith("I am Anna.") and messages[-1]["content"] == LONG
    assert messages[2]["content"].endswith("[cut short]") and len(str(messages)) < 16_000


async def test_dropping_what_was_said_gives_a_warning_and_the_budget_is_the_calls_to_set():
    async with with_chat({}) as engine, engine.session(history_tokens=100, realtime=False) as session:
        events = []
        for number in range(3):
            await session.send_text(f"Turn {number}. " + "words " * 30)
            events += (await session.reply()).events
    assert {event.code for event in of_type(events, "warning")} == {"history_trimmed"}
    assert "Turn 0" not in str(engine.chat.requests[-1].messages) and "Turn 2" in str(engine.chat.requests[-1].messages)


@pytest.mark.parametrize("heard", [0, 3])
async def test_the_model_is_told_only_what_was_heard_of_its_words_before_a_tool(heard):
    words = "I will book that now, and there is a fee of ninety dollars."
    model = ScriptedModel(modes=("turn",), frames_per_word=3)
    async with with_chat({"go": [words, call("add", a=1)]}, model) as engine, engine.session(tools=[add]) as session:
        await session.send_text("go")
        events = await until(session, "tool")
        while len(of_type(events, "text")) < heard:
            events += await until(session, "text")
        await session.interrupt()
        await session.send_text("Wait.")
        await eventually(lambda: "Wait." in str(engine.chat.requests[-1].messages))
    [told] = [message["content"] for message in engine.chat.requests[-1].messages if message.get("tool_calls")]
    assert words.startswith(told) and heard - 1 <= len(told.split()) < 9
    assert "fee" not in str(engine.chat.requests[-1].messages)


@pytest.mark.parametrize("realtime", [False, True])
async def test_a_say_inside_a_quick_tool_and_the_models_answer_are_both_spoken(realtime):
    async def book():
        await session.say("Booking now.")
        return "booked"

    async with with_chat({"go": [call("book")]}) as engine, engine.session(tools=[book], realtime=realtime) as session:
        await session.send_text("go")
        assert (await session.reply()).text.split() == ["Booking", "now.", "Result", "booked"]


@pytest.mark.parametrize("ending", ["hang-up", "grace"])
async def test_a_tool_that_outlasts_its_call_is_recorded_logged_and_told_to_the_agent(tmp_path, caplog, ending):
    caplog.set_level(logging.INFO, "duplex")
    proceed, events = threading.Event(), []

    def book(day: str):
        proceed.wait(30)
        return "booked"

    async def agent(call):
        async with call.answer(tools=[book]) as session:
            events.extend([event async for event in session if event.type == "tool"])

    with serving(with_chat({"go": [call("book", day="Friday")]}, agent=agent, record=tmp_path), grace_s=0.1) as server:
        async with DuplexSession.connect(server.url) as session:
            await session.send_text("go")
            await eventually(lambda: server.runtime.tools.running)
            if ending == "grace":
                server.server.handle_exit(signal.SIGTERM, None)
                await eventually(lambda: events)
        await eventually(lambda: not server.server.gateway.connections)
        proceed.set()
        await eventually(lambda: events)
    [event], lines = events, list(map(json.loads, next(tmp_path.glob("*.jsonl")).open()))
    assert event.result == "booked" if ending == "hang-up" else "The server stopped" in event.error
    started, ended = (line for line in lines if line.get("id") == event.id)
    assert (started["type"], started["arguments"], ended["error"]) == ("tool_started", {"day": "Friday"}, event.error)
    assert lines[-1]["type"] == "end" and {"tool started", "tool ended"} <= set(caplog.messages)


async def test_a_result_waits_for_a_pause_however_long_a_duplex_model_talks():
    model = ScriptedModel("On and on. " * 100, frames_per_word=1)
    async with with_chat({"go": [call("add", a=1)]}, model) as engine:  # noqa: SIM117
        async with engine.session(mode="duplex", tools=[add], greeting=True, realtime=False) as session:
            await session.send(silence(1))
            await session.send_text("go")
            await eventually(lambda: engine.chat.requests and results(engine.chat.requests[-1]))
            await eventually(lambda: not session._link._pipeline._responder.replying)
            await session.send(silence(60))
            await session.end()
            said = [event async for event in session if event.type == "text" and "Result" in event.text]
    assert len(said) == 1 and said[0].at_ms > 22_000


@pytest.mark.parametrize("rules", [{"go": [call("add", a=1, b=1), call("add", b=1, a=1)]}, {"2": [call("add", a=1)]}])
async def test_the_same_call_twice_in_one_reply_runs_once(rules):
    rules = {"go": [call("add", a=1)]} | rules
    async with with_chat(rules) as engine, engine.session(tools=[add], realtime=False, apology="") as session:
        await session.send_text("go")
        await session.end()
        assert [event.result async for event in session if event.type == "tool"] == ["2"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_that_exits_fails_alone(is_async):
    def leave():
        sys.exit(3)

    async def leave_soon():
        sys.exit(3)

    function = leave_soon if is_async else leave
    async with with_chat({"go": [call(function.__name__)]}) as engine:  # noqa: SIM117
        async with engine.session(tools=[function], realtime=False) as session:
            await session.send_text("go")
            assert "It failed." in (await session.reply()).text


async def test_tools_that_hang_hold_up_no_other_calls():
    let_go = threading.Event()

    @tool(timeout_s=0.05)
    def stick(number: int):
        let_go.wait(60)

    def count(a: int):
        return a

    rules = {"stick": [call("stick", number=each) for each in range(16)], "count": [call("count", a=7)]}
    try:
        async with with_chat(rules) as engine:
            for text in ["stick"] * 5 + ["count"]:
                async with engine.session(tools=[stick, count], realtime=False) as session:
                    await session.send_text(text)
                    reply = await session.reply()
        assert reply.text == "Result 7" and threading.active_count() > 80
    finally:
        let_go.set()


STUBBORN = """
import asyncio, time

async def swallow():
    while True:
        try:
            await asyncio.to_thread(time.sleep, 600)
        except asyncio.CancelledError:
            pass

def stick():
    time.sleep(600)

async def agent(call):
    async with call.answer(tools=[swallow, stick], transcribe=False) as session:
        async for _ in session:
            pass
"""


@pytest.mark.slow
async def test_the_server_stops_on_time_whatever_its_tools_do(tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    with chat_server(RuleChat({"go": [call("swallow"), call("stick")]})) as url:
        flags = f"--llm-url={url}", f"--stt-url={url}", f"--agent={tmp_path}/stubborn.py:agent", "--grace-s=0.5"
        with served("--detector=energy", *flags) as server:
            async with DuplexSession.connect(server.url, mode="turn") as session:
                await session.send_text("go")
                await until(session, "agent_started")  # the filler
            server.process.terminate()
            assert await asyncio.to_thread(server.process.wait, 25) == 0
