"""Phone calls through a stand-in for Asterisk: what is heard, keys, hanging up, and who is believed."""

import asyncio

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from duplex import DuplexError
from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import with_chat
from tests.server.test_twilio import COUNTING, Listener, phone_server
from tests.support.conversation import of_type
from tests.support.pbx import CHANNEL_ID, Pbx
from tests.support.server import eventually, serving

CALLER = "+12025550100"
DIALPLAN = {"duplex.from": CALLER, "__duplex.branch": "elm", "duplex.option.greeting": "Hello.", "TRUNK_PIN": "1234"}


async def test_a_call_is_heard_and_answered_in_each_format():
    agent, formats = Listener(), ["ulaw", "alaw", "slin", "slin16", "slin24"]

    async def call(audio):
        async with Pbx(server, audio=audio) as phone:
            await eventually(lambda: phone.commands == ["ANSWER"])
            await phone.say(ONE)
            await eventually(lambda: len(agent.said("agent")) == len(formats))
        pitch, peak = phone.pitch_and_peak()
        assert pitch == pytest.approx(225, abs=5) and peak == pytest.approx(0.2, abs=0.03), audio
        assert "FLUSH_MEDIA" not in phone.commands

    async with phone_server(agent) as server:
        await asyncio.gather(*map(call, formats))
    assert agent.said("user") == ["one"] * len(formats)


async def test_an_interruption_flushes_the_queue_and_keeps_only_what_was_heard():
    agent = Listener(greeting=COUNTING, barge_in_ms=160, auto_respond=False)
    async with phone_server(agent) as server, Pbx(server) as phone:
        phone.playing = False
        await eventually(lambda: phone.queued_ms >= 10 * 80)
        for _ in range(5 * 4 + 2):  # five frames and a half
            await phone.play_frame()
        await phone.say(TWO)
        await eventually(lambda: agent.said("agent") and agent.said("user") and "FLUSH_MEDIA" in phone.commands)
        assert not phone.queue
    (heard,) = (text.split() for text in agent.said("agent"))
    assert heard == COUNTING.split()[: len(heard)] and len(heard) in (4, 5)  # a turn may open with silence


async def test_keys_arrive_and_the_agent_hangs_up_once_its_goodbye_has_played(caplog):
    agent = Listener(auto_respond=False)
    async with phone_server(agent) as server, Pbx(server) as phone:
        await phone.press("1x*")  # before the call has been answered
        await phone.socket.send("MEDIA_XOFF")
        await phone.send("AN_EVENT_OF_A_LATER_RELEASE")
        await eventually(lambda: phone.commands)
        await phone.press("#")
        assert await phone.dial_status() == "ANSWER"
    assert [event.digit for event in of_type(agent.events, "dtmf")] == ["1", "*", "#"]
    assert len(phone.heard) >= 3 * 640 and not phone.queue
    assert caplog.text.count("could not be used") == 1


@pytest.mark.parametrize("interrupted", [False, True])
async def test_audio_waits_while_asterisks_queue_is_full(interrupted):
    sent = []

    async def agent(call):
        async with call.answer(auto_respond=False, barge_in_ms=160) as session:
            await anext(event async for event in session if event.type == "dtmf")
            await session.say(COUNTING if interrupted else "One two three four five six.")
            async for event in session:
                sent.append(event)
                if event.type == "dtmf":
                    break

    async with phone_server(agent) as server, Pbx(server) as phone:
        await phone.send("MEDIA_XOFF")
        await phone.press("1")
        await eventually(lambda: len(of_type(sent, "text")) >= 5)
        assert phone.commands == ["ANSWER"] and not phone.heard
        if interrupted:
            await phone.say(TWO)
            await eventually(lambda: "FLUSH_MEDIA" in phone.commands)
        await phone.send("MEDIA_XON")
        await phone.press("#")
        assert await phone.dial_status() == "ANSWER"
    assert "MARK_MEDIA" not in phone.commands if interrupted else len(phone.heard) >= 6 * 640


async def test_a_call_that_cannot_be_served_is_left_to_the_dialplan(caplog):
    codes = []

    async def agent(call):
        if "refuse" in call.metadata:
            return call.refuse()
        async with call.answer() as session:
            await anext(event async for event in session if event.type == "dtmf")
            try:
                await call.transfer("+12025550142")
            except DuplexError as error:
                codes.append(error.code)

    async with phone_server(agent) as server:
        for call in (
            Pbx(server, {"duplex.refuse": "yes"}),
            Pbx(server, {"duplex.option.record": "false"}),
            Pbx(server, audio="gsm"),
        ):
            async with call as phone:
                assert await phone.dial_status() == "NOANSWER"
        async with Pbx(server) as phone:
            await phone.press("1")
            assert await phone.dial_status() == "ANSWER"
        async with Pbx(server) as phone:
            await eventually(lambda: phone.commands)
            await phone.send("ERROR", error_text="MARK_MEDIA not supported in passthrough mode")
            assert await phone.dial_status() == "ANSWER"
        async with Pbx(server).dial() as socket:
            await socket.send("MEDIA_START connection_id:duplex format:ulaw optimal_frame_size:160 ptime:20")
            with pytest.raises(ConnectionClosedError, match=r"1008.*invalid_message"):
                await socket.recv()
    assert codes == ["transfer_unsupported"]
    for advice in ("'option.record' cannot be set", "in c(): ulaw", "without p", "with f(json)"):
        assert advice in caplog.text


@pytest.mark.parametrize(
    ("keys", "headers", "believed"),
    [(("k:é",), {"Via": "proxy"}, True), ((), {}, True), ((), {"Via": "proxy"}, False)],
    ids=["key", "loopback", "stranger"],
)
async def test_the_caller_is_a_guest_and_only_a_trusted_dialplan_is_believed(keys, headers, believed):
    calls, said = [], []

    async def agent(call):
        calls.append(call)
        async with call.answer() as session:
            await session.say("Bye.")
            async for event in session:
                said.append(event.text if event.type == "text" else "")
                if "Bye." in "".join(said):
                    break

    with serving(with_chat({}, agent=agent), api_keys=keys) as server:
        async with Pbx(server, DIALPLAN, "k:é", query="?metadata.site=north", headers=headers) as phone:
            assert await phone.dial_status() == "ANSWER"
    [call], identity = calls, {"from": CALLER} if believed else {}
    assert (call.protocol, call.trusted, call.identity) == ("asterisk", False, identity)
    assert call.metadata == {"site": "north", "branch": "elm", "channel_id": CHANNEL_ID, **identity}
    assert ("Hello." in "".join(said)) == believed


async def test_only_an_api_key_opens_the_route_and_a_password_opens_no_other():
    async with phone_server(Listener()) as server:
        made = httpx.post(f"{server.http}/v1/realtime/client_secrets", headers={"Authorization": "Bearer key"}, json={})
        for call, status in (
            (Pbx(server, password="wrong"), 401),
            (Pbx(server, password=made.json()["value"]), 401),
            (Pbx(server, headers={"Authorization": "Basic é="}), 401),
            (Pbx(server, headers={"Origin": "https://example.com"}), 403),
        ):
            with pytest.raises(InvalidStatus, match=str(status)):
                await call.dial()
        assert httpx.get(f"{server.http}/v1/models", auth=("asterisk", "key")).status_code == 401
