"""A number is planted, and then looked for in everything that was written or sent."""

import asyncio
import json
import logging

import numpy as np
import pytest
import soundfile

from duplex import DuplexError, DuplexSession, tool
from duplex.commands import PressKey
from tests.agent.test_tools import with_chat
from tests.support.audio import joined, silence
from tests.support.carrier import SIGNED, Carrier
from tests.support.chat_server import call
from tests.support.conversation import of_type, until
from tests.support.hearing import ONE, TWO
from tests.support.server import eventually, serving

CARD = "4111"


@pytest.fixture
def kept(tmp_path, caplog):
    """All that outlives a call, as text."""
    caplog.set_level(logging.DEBUG, "duplex")

    def kept():
        logged = caplog.text + str([vars(record).get("fields") for record in caplog.records])
        return logged + "".join(path.read_text() for path in tmp_path.glob("*.jsonl"))

    return kept


def lines(folder, kind):
    return [line for path in folder.glob("*.jsonl") for line in map(json.loads, path.open()) if line["type"] == kind]


def loud_seconds(folder):
    """Of the caller's side, and of the agent's."""
    return (np.abs(soundfile.read(next(folder.glob("*.wav")))[0]) > 1e-3).sum(0) / 24_000


def hears_the_card_for_two(engine):
    words = engine.backends.transcriber.words

    async def with_card(pcm):
        return (await words(pcm)).replace("two", f"card {CARD} card")

    engine.backends.transcriber.words = with_card
    return engine


@pytest.mark.parametrize("realtime", [False, True])
@pytest.mark.parametrize("remote", [False, True])
async def test_what_is_heard_typed_and_said_in_a_private_block_is_kept_nowhere(tmp_path, kept, remote, realtime):
    async def converse(session):
        async with session:
            async with session.private():
                await session.send(joined(TWO, silence(0.64)))
                assert CARD in (await until(session, "transcript"))[-1].text
                await session.send_text(f"card {CARD} card")
                await until(session, "transcript")
                await session.say(f"You said card {CARD} card.")
            assert CARD in (await session.reply()).text  # it is spoken after the block has ended
            await session.send_text("Thanks.")
            assert (await session.reply()).text == "Anything else?"

    engine = hears_the_card_for_two(with_chat({}, record=tmp_path))
    if remote:
        with serving(engine) as server:
            await converse(DuplexSession.connect(server.url, realtime=realtime))
    else:
        async with engine:
            await converse(engine.session(realtime=realtime))
    assert f" {CARD} " not in kept() + str(engine.chat.requests) and "Thanks." in kept()
    assert [message["role"] for message in engine.chat.requests[-1].messages] == ["system", "user"]
    assert [line["text"].strip() for line in lines(tmp_path, "word")] == ["Anything", "else?"]
    caller, agent = loud_seconds(tmp_path)
    assert caller == 0 and 0 < agent < 0.3


async def test_a_turn_that_outlasts_the_block_is_private_to_its_end_and_the_next_is_not(tmp_path, kept):
    engine = hears_the_card_for_two(with_chat({}, record=tmp_path))
    async with engine, engine.session(realtime=False) as session:
        async with session.private():
            await session.send(TWO[: 4 * 1920])
        await session.send(joined(TWO[4 * 1920 :], silence(1), ONE))
        await session.reply()
    assert f" {CARD} " not in kept() + str(engine.chat.requests)
    assert [message["content"] for message in engine.chat.requests[-1].messages[1:]] == ["one"]


async def test_push_to_talk_audio_from_a_block_is_private_though_it_is_committed_later(tmp_path, kept):
    engine = hears_the_card_for_two(with_chat({}, record=tmp_path))
    async with engine, engine.session(endpointing="manual", greeting="word " * 20) as session:
        await until(session, "agent_started")
        async with session.private():
            await session.send(TWO)
        await session.commit()
        while CARD not in (await until(session, "transcript"))[-1].text:
            pass
        await until(session, "agent_ended")
        await session.send_text("Thanks.")
        await session.reply()
    assert f" {CARD} " not in kept() + str(engine.chat.requests) and engine.chat.requests


async def test_a_private_say_stays_so_while_a_phone_is_still_playing_the_last_turn(tmp_path, kept):
    said = []

    async def agent(call):
        async with call.answer(greeting="Hello there.") as session:
            await until(session, "dtmf")
            async with session.private():
                await session.say(f"It is card {CARD} card.")
            said.append(None)
            said.extend([event.text async for event in session if event.type == "transcript"])

    with serving(with_chat({}, agent=agent, record=tmp_path), **SIGNED) as server:
        async with Carrier(server.http) as phone:
            phone.playing = False
            calls = server.runtime.worker.calls
            await eventually(lambda: any(each.conversation._machine._ends_for for each in list(calls.values())))
            await phone.press("1")
            await eventually(lambda: said)
            await asyncio.sleep(0.2)  # for the worker to take it
            phone.playing = True
            await eventually(lambda: len(lines(tmp_path, "transcript")) == 2)
    assert CARD in said[-1] and f" {CARD} " not in kept()


async def test_a_trusted_callers_block_holds_on_a_server_with_an_agent(tmp_path, kept):
    async def agent(call):
        async with call.answer() as session:
            await until(session, "agent_ended")

    engine = with_chat({}, agent=agent, record=tmp_path)
    with serving(engine) as server:
        async with DuplexSession.connect(server.url, realtime=False) as session:
            async with session.private():
                await session.send_text(f"card {CARD} card")
            await session.send_text("Thanks.")
            assert not of_type((await session.reply()).events, "warning")
    assert f" {CARD} " not in kept() + str(engine.chat.requests)


async def test_a_private_say_inside_a_tool_is_kept_nowhere_and_the_result_is_still_told(tmp_path, kept):
    async def read_back():
        async with session.private():
            await session.say(f"It is card {CARD} card.")
        return "Read."

    engine = with_chat({"go": [call("read_back")]}, record=tmp_path)
    async with engine, engine.session(tools=[read_back]) as session:
        await session.send_text("go")
        said = ""
        while "Result Read." not in said or CARD not in said:
            said += (await until(session, "transcript"))[-1].text
        await session.send_text("Thanks.")
        await session.reply()
    assert f" {CARD} " not in kept() + str(engine.chat.requests)


@pytest.mark.parametrize(("record_keys", "expected"), [(False, "???"), (True, "1??")])
async def test_keys_are_masked_unless_the_operator_wants_them_and_always_in_private(tmp_path, record_keys, expected):
    async with with_chat({}, record=tmp_path, record_keys=record_keys) as engine:  # noqa: SIM117
        async with engine.session(realtime=False, auto_respond=False) as session:
            await session.send(ONE[: 3 * 1920])  # stands for the key's tone
            await session._link.from_caller(PressKey("1"))
            await session.send(silence(2))
            async with session.private():
                for digit in "23":
                    await session._link.from_caller(PressKey(digit))
            await session.end()
            assert [event.digit async for event in session if event.type == "dtmf"] == ["1", "2", "3"]
    assert "".join(line["digit"] for line in lines(tmp_path, "dtmf")) == expected
    assert (loud_seconds(tmp_path)[0] > 0) == record_keys


async def test_a_call_can_be_left_out_of_the_recordings(tmp_path):
    async with with_chat({}, record=tmp_path) as engine:
        for record in (False, True):
            async with engine.session(record=record, greeting="Hi.", realtime=False) as session:
                await session.reply()
    assert [path.stem.split("-")[1] for path in tmp_path.iterdir()] == [session.id] * 2


async def test_only_the_model_sees_a_private_tools_arguments_and_result(tmp_path, kept):
    @tool(private=True)
    def charge(card: str):
        return f"Charged {card}"

    made = [call(name, card=f"card {CARD} card") for name in ("charge_card", "charge")]
    rules = {"go": made, f"Charged card {CARD} card": ["Paid."]}
    async with with_chat(rules, record=tmp_path) as engine, engine.session(tools=[charge], realtime=False) as session:
        await session.send_text("go")
        reply = await session.reply()
    assert reply.text == "Paid." and of_type(reply.events, "tool")[-1].error is None
    assert f" {CARD} " not in kept() + str(reply.events) and "charge" in kept()


async def test_no_exception_brings_a_callers_words_to_the_log(tmp_path, kept):
    def charge(card: str):
        try:
            int(card)
        except ValueError as error:
            raise RuntimeError(f"Declined: {card}") from error

    async def agent(call):
        async with call.answer(tools=[charge]) as session:
            await until(session, "agent_ended")
            await until(session, "agent_ended")
            raise KeyError(planted)

    planted = f"card {CARD} card"
    rules = {"go": [call("charge", card=planted)], "again": [OSError(planted)]}
    with serving(with_chat(rules, agent=agent)) as server:
        async with DuplexSession.connect(server.url, realtime=False) as session:
            for text in ("go", "again"):
                await session.send_text(text)
                await asyncio.gather(session.reply(), return_exceptions=True)
            with pytest.raises(DuplexError, match="failed"):
                await until(session, "nothing")
    assert f" {CARD} " not in kept()
    assert all(name in kept() for name in ("ValueError", "RuntimeError", "OSError", "KeyError", "in charge"))
