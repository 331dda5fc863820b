"""What a caller says is not lost, and what is no interruption does not interrupt. The words are planted."""

import asyncio

import numpy as np
import pytest

from duplex import tool
from duplex.frames import SAMPLE_RATE
from tests.support.audio import joined, silence, speech
from tests.support.chat_server import RuleChat, call
from tests.support.conversation import converse, of_type
from tests.support.planted import STORY, engine_with, kinds, no_hub, user_said  # noqa: F401
from tests.support.server import eventually

pytestmark = pytest.mark.usefixtures("no_hub")


async def answer(messages):
    yield f"You said {messages[-1]['content']}"


def agent_said(events):
    return [event.text for event in of_type(events, "transcript") if event.role == "agent"]


async def call_with(texts, pcm, **options):
    async with engine_with(texts, answerer=answer) as engine:
        return await converse(engine.session(realtime=False, **options), pcm)


@pytest.mark.parametrize(
    ("first", "said", "is_answer"),
    [("Shall I book it?", "Yes, that's right.", True), ("I booked it.", "Yes.", False), ("Shall I?", "Uh-huh.", False)],
)
async def test_a_yes_to_a_question_waits_for_the_agent_to_finish(first, said, is_answer):
    greeting = f"{first} {STORY}."
    events = await call_with([said], joined(silence(1.2), speech("Yes please"), silence(8)), greeting=greeting)
    assert agent_said(events) == [greeting, *[f"You said {said}"] * is_answer] and "interrupted" not in kinds(events)


@pytest.mark.parametrize(("said", "is_turn"), [("Hello?", False), ("Anna Smith speaking.", True)])
async def test_a_hello_or_a_name_does_not_cut_the_greeting(said, is_turn):
    events = await call_with([said], joined(silence(0.6), speech("Hello"), silence(8)), greeting=STORY)
    assert agent_said(events) == [STORY, *[f"You said {said}"] * is_turn] and "interrupted" not in kinds(events)


@pytest.mark.parametrize(("said", "is_answered"), [("When do you open?", True), ("Hello?", False)])
async def test_a_question_that_comes_before_the_greeting_is_answered_after_it(said, is_answered):
    async with engine_with([said], answerer=answer) as engine, engine.session(realtime=False) as session:
        await session.send(speech("When do you open"))
        await session.say("Welcome.")
        await session.send(silence(2))
        assert (await session.reply()).text == "Welcome."
        if is_answered:
            assert (await session.reply()).text == f"You said {said}"
        await session.end()
        assert not agent_said([event async for event in session])


@pytest.mark.parametrize("gap_s", [2.4, 8], ids=["over the agent", "in nobody's turn"])
@pytest.mark.parametrize(("said", "is_heard"), [("And on Sunday?", True), ("The bridge is closed.", False)])
async def test_speech_18_db_quieter_is_the_callers_if_its_words_are_for_the_agent(said, is_heard, gap_s):
    loud = speech("When do you open")
    events = await call_with([f"{STORY}?", said], joined(loud, silence(gap_s), loud / 8, silence(3)))
    assert user_said(events) == [f"{STORY}?", *[said] * is_heard]
    assert (agent_said(events)[-1] == f"You said {said}") == is_heard


@pytest.mark.parametrize(("pitches", "on_s", "off_s"), [((770, 1336), 0.2, 0.13), ((440, 480), 2, 1), ((425,), 1, 1)])
async def test_keys_and_ringing_are_not_speech(pitches, on_s, off_s, monkeypatch):
    def takes_any_sound(self, streams, frames):
        return [80 * bool(frame.any()) for frame in frames]

    monkeypatch.setattr("duplex.runtime.silero.SileroDetector.detect", takes_any_sound)
    times = np.arange(round(on_s * SAMPLE_RATE)) / SAMPLE_RATE
    beep = sum(0.1 * np.sin(2 * np.pi * hertz * times) for hertz in pitches).astype(np.float32)
    events = await call_with(["BEEP!"], joined(silence(0.5), *[beep, silence(off_s)] * 6), greeting=STORY)
    assert kinds(events) == ["agent_started", "agent_ended"]


@pytest.mark.parametrize("realtime", [True, False])
async def test_no_tool_runs_on_the_first_half_of_a_turn(realtime):
    ran, chat = [], RuleChat({"coffee": [call("order", milk=False)], "please. with milk": [call("order", milk=True)]})

    @tool
    def order(milk: bool):
        ran.append(milk)

    halves = ["A coffee, please.", "With milk, please."]  # offline, the turn is not cut at all
    async with engine_with(halves if realtime else [" ".join(halves)], answerer=answer) as engine:
        engine.backends.chat = chat
        async with engine.session(realtime=realtime, tools=[order]) as session:
            await session.send(joined(speech("A coffee please"), silence(1.04)))
            if realtime:
                await asyncio.wait_for(anext(e async for e in session if getattr(e, "kind", "") == "user_ended"), 20)
            await session.send(joined(speech("With milk"), silence(2)))
            await eventually(lambda: ran)
    assert ran == [True] and len(engine.heard) == 1 + realtime
