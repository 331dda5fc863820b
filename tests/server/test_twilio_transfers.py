"""Transfers that brief the person first, and bring the caller back if nobody answers."""

import asyncio
import contextlib

import pytest

from duplex import DuplexError
from duplex_server.protocols.twilio import transfer
from duplex_server.protocols.twilio.twiml import APOLOGY
from duplex_server.routes import twilio_line
from tests.agent.test_answering import ONE
from tests.agent.test_tools import with_chat
from tests.server.test_twilio import assert_nothing_is_left, outline
from tests.support.carrier import SIGNED, Carrier
from tests.support.chat_server import call as tool_call
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

DESK, BRIEF = "+12025550142", 'Zoë, about </Say><Dial>a "lost" card & more.'


class Agent:
    """It tries the desk as soon as it has answered, and then listens."""

    def __init__(self, words="", **options):
        self.words, self.options, self.results, self.said = words, options, [], []

    async def __call__(self, call):
        async with call.answer(**self.options) as session:
            await session.say(self.words)
            try:
                self.results.append(await call.transfer(DESK, brief=BRIEF, come_back=True))
            except DuplexError as error:
                self.results.append(error.code)
                raise
            await session.say("Nobody is free.")
            async for event in session:
                self.said += [event.text] if event.type == "transcript" else []


@contextlib.asynccontextmanager
async def calling(agent, rules=None, model=None, **settings):
    with serving(with_chat(rules or {}, model, agent=agent), **SIGNED, **settings) as server:
        async with Carrier(server.http) as phone:
            yield server, phone
        await assert_nothing_is_left(server)
        assert not server.server.gateway.resumable


@pytest.mark.parametrize("mode", ["turn", "duplex"])
async def test_a_person_is_briefed_and_the_agent_is_done_once_they_are_connected(mode):
    async with calling(agent := Agent("Please hold.", mode=mode)) as (server, phone):
        [dial] = await phone.next_verbs()
        assert dial[0].text == DESK and len(phone.heard) >= 2 * 640 and "Zo" not in dial[0].get("url")
        assert await phone.pick_up(dial) == [BRIEF]
        await assert_nothing_is_left(server)  # while the two are still talking
        assert agent.results == [True]
        assert outline(await phone.end_dial(dial, "completed", bridged=True)) == [("Hangup", None)]


async def test_a_long_word_is_not_taken_for_the_last():
    async with calling(Agent("4111222233334444"), model=ScriptedModel(frames_per_word=14)) as (_, phone):
        [dial] = await phone.next_verbs()
        assert len(phone.heard) >= 14 * 640 and await phone.pick_up(dial)


async def test_the_caller_comes_back_even_to_a_full_and_draining_server_and_only_by_its_own_stream():
    async with calling(agent := Agent(), max_connections=1) as (server, phone):
        [dial] = await phone.next_verbs()
        await phone.pick_up(dial, stays=False)
        server.server.gateway.draining, verbs = True, await phone.end_dial(dial, "completed")
        await phone.start(verbs[0][0].get("url"), {"duplex.back": "1"})
        await phone.socket.wait_closed()
        assert phone.socket.close_reason == "invalid_signature"
        await eventually(lambda: server.server.gateway.connections == 1)
        phone.heard = b""
        await phone.follow(verbs)
        await eventually(lambda: "Nobody is free." in agent.said)
        assert agent.results == [False] and phone.heard and server.server.gateway.connections == 1
        server.server.gateway.draining = False


async def test_a_tool_tries_two_desks_and_the_conversation_goes_on():
    said = []

    async def agent(call):
        async def front_desk() -> str:
            """Put the caller through."""
            await session.say("Trying now.")
            return str([await call.transfer(to, come_back=True) for to in (DESK, "sip:desk@example.com")])

        async with call.answer(prompt="Be brief.", tools=[front_desk]) as session:
            await session.send_text("person")
            async for event in session:
                said.extend([event.text] if event.type == "transcript" else [])

    async with calling(agent, {"person": [tool_call("front_desk")]}) as (server, phone):
        for to, status in ((DESK, "busy"), ("sip:desk@example.com", "no-answer")):
            [dial] = await phone.next_verbs()
            assert dial[0].text == to and phone.heard
            await phone.follow(await phone.end_dial(dial, status))
        await eventually(lambda: "[False, False]" in "".join(said))
        phone.say(ONE)
        await eventually(lambda: server.backends.chat.requests[-1].messages[-1]["content"] == "one")
    request = server.backends.chat.requests[-1]
    assert {"Be brief.", "person", "[False, False]"} <= {message["content"] for message in request.messages}
    assert [each["name"] for each in request.tools] == ["front_desk"]


@pytest.mark.parametrize("when", ["being told", "between", "ringing"])
async def test_a_caller_who_hangs_up_was_not_put_through(when):
    async with calling(agent := Agent("Please hold." * (when == "being told"))) as (_, phone):
        if when == "being told":
            phone.playing = False
            await eventually(lambda: phone.queued_ms)
        elif when == "between":
            phone.form["CallStatus"] = "completed"
            await phone.next_verbs()
        else:
            [dial] = await phone.next_verbs()
            assert outline(await phone.end_dial(dial, "no-answer", CallStatus="completed")) == [("Hangup", None)]
    assert agent.results == [False] and not agent.said


@pytest.mark.parametrize(
    ("module", "limit", "result"),
    [
        (twilio_line, "NEXT_STEP_S", "transfer_failed"),
        (transfer, "REPORT_WITHIN_S", "transfer_failed"),
        (twilio_line, "BACK_WITHIN_S", False),
    ],
)
async def test_a_carrier_that_does_not_call_back_ends_the_call(module, limit, result, monkeypatch, caplog):
    monkeypatch.setattr(module, limit, 0.05)
    monkeypatch.setattr(transfer, "BRIEF_CHARS_PER_S", 1e9)
    async with calling(agent := Agent()) as (server, phone):
        await eventually(lambda: not phone.connected)
        if limit != "NEXT_STEP_S":
            [dial] = await phone.next_verbs()
        if limit == "BACK_WITHIN_S":
            way_back = await phone.end_dial(dial, "no-answer")
        await assert_nothing_is_left(server)
        if limit == "REPORT_WITHIN_S":
            assert outline(await phone.end_dial(dial, "no-answer"))[0] == ("Say", APOLOGY)
        if limit == "BACK_WITHIN_S":  # too late, and no new call begins
            await phone.follow(way_back)
            assert outline(await phone.next_verbs())[0] == ("Say", APOLOGY)
    assert agent.results == [result] and "A transfer failed" in caplog.text and "agent failed" not in caplog.text


async def test_a_brief_needs_no_answered_call_and_bad_transfers_are_named():
    codes = []

    async def agent(call):
        for bad in ({"come_back": True}, {"brief": 7}, {"brief": "x" * 1001}):
            with pytest.raises(DuplexError, match=r"answered|brief") as raised:
                await call.transfer(DESK, **bad)
            codes.append(raised.value.code)
        codes.append(await call.transfer(DESK, brief=BRIEF))

    async with calling(agent) as (_, phone):
        [dial] = await phone.next_verbs()
        assert await phone.pick_up(dial) == [BRIEF]
    assert codes == [*["invalid_argument"] * 3, True]


async def test_a_transfer_goes_on_when_its_waiter_gives_up_and_cannot_be_doubled():
    codes, keys = [], []

    async def agent(call):
        async with call.answer() as session:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(call.transfer(DESK, come_back=True), 0.001)
            with pytest.raises(DuplexError) as raised:
                await call.transfer(DESK)
            codes.append(raised.value.code)
            async for event in session:
                keys.extend([event.digit] if event.type == "dtmf" else [])

    async with calling(agent) as (_, phone):
        [dial] = await phone.next_verbs()
        await eventually(lambda: codes)
        await phone.follow(await phone.end_dial(dial, "failed"))
        await phone.press("7")
        await eventually(lambda: keys)
    assert codes == ["transfer_in_progress"]
