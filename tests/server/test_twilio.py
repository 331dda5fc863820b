"""Phone calls through a stand-in carrier: what is heard, keys, hanging up and transfers."""

import asyncio
import contextlib
import json
import signal
from urllib.parse import urlencode

import httpx
import numpy as np
import pytest

from duplex import DuplexError, DuplexSession, sign_twilio_stream
from duplex.frames import SAMPLE_RATE
from duplex_server.protocols.twilio.twiml import APOLOGY
from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import with_chat
from tests.support.audio import tone
from tests.support.carrier import ACCOUNT, CALLED, CALLER, PUBLIC_URL, SIGNED, TOKEN, Carrier, from_mulaw
from tests.support.chat_server import call as tool_call
from tests.support.cli import served
from tests.support.conversation import loaded, of_type
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving
from tests.test_docs import blocks

COUNTING = " ".join(f"word{number}" for number in range(300))  # a word to each frame


class Listener:
    """An agent that keeps its calls and their events, and leaves its block at the key #."""

    def __init__(self, **options):
        self.options, self.calls, self.events = options, [], []

    async def __call__(self, call):
        self.calls.append(call)
        async with call.answer(**self.options) as session:
            async for event in session:
                self.events.append(event)
                if event.type == "dtmf" and event.digit == "#":
                    await session.say("Goodbye for now.")
                    break

    def said(self, role):
        return [event.text for event in of_type(self.events, "transcript") if event.role == role]

    def turns(self):
        return [event.kind for event in of_type(self.events, "turn")]


async def assert_nothing_is_left(server):
    gateway = server.server.gateway
    await eventually(
        lambda: not (gateway.connections or gateway.agents or sum(gateway.runtime.worker.snapshot().calls.values()))
    )
    loop = server.server.servers[0].get_loop()
    await eventually(lambda: len(asyncio.all_tasks(loop)) == 1)  # the server's own


@contextlib.asynccontextmanager
async def phone_server(agent, rules=None, **options):
    with serving(with_chat(rules or {}, agent=agent, **options), api_keys=("key",), **SIGNED) as server:
        yield server
        await assert_nothing_is_left(server)


def outline(verbs):
    return [(each.tag, each.text) for verb in verbs for each in verb.iter()]


async def test_a_call_is_heard_answered_recorded_and_counted(tmp_path):
    agent = Listener(greeting="Hello.")
    async with phone_server(agent, record=tmp_path) as server:
        async with Carrier(server.http, "?metadata.branch=elm&campaign=spring&from=me") as phone:
            await eventually(lambda: agent.said("agent"))
            await phone.press("1*")
            phone.say(ONE)
            await eventually(lambda: len(agent.said("agent")) == 2 and not phone.queue)
            metrics = httpx.get(f"{server.http}/metrics", headers={"Authorization": "Bearer key"}).text
        [call] = agent.calls
    assert (call.protocol, agent.said("user")) == ("twilio", ["one"])
    assert call.metadata == {
        **{"from": CALLER, "to": CALLED, "direction": "inbound", "call_sid": phone.call_sid, "account_sid": ACCOUNT},
        **{"branch": "elm", "campaign": "spring"},
    }
    heard = from_mulaw(phone.heard)
    assert np.abs(np.fft.rfft(heard)).argmax() * SAMPLE_RATE / len(heard) == pytest.approx(225, abs=5)
    assert np.abs(heard).max() == pytest.approx(0.2, abs=0.03) and not phone.clears
    assert "duplex_connections 1.0" in metrics
    header, *lines = map(json.loads, next(tmp_path.glob("*.jsonl")).read_text().splitlines())
    assert header["metadata"] == call.metadata
    assert [line["digit"] for line in lines if line["type"] == "dtmf"] == ["?", "?"]
    assert [event.digit for event in of_type(agent.events, "dtmf")] == ["1", "*"]


@pytest.mark.parametrize("words", [300, 20], ids=["being sent", "already sent"])
async def test_an_interruption_clears_the_queue_and_keeps_only_what_was_heard(words):
    agent = Listener(greeting=" ".join(COUNTING.split()[:words]), barge_in_ms=160, auto_respond=False)
    async with phone_server(agent) as server, Carrier(server.http) as phone:
        phone.playing = False
        await eventually(lambda: phone.queued_ms >= 20 * 80)
        for _ in range(5 * 4 + 2):  # five frames and a half
            await phone.play_packet()
        assert "agent_ended" not in agent.turns()
        phone.say(TWO)
        await eventually(lambda: agent.said("agent") and agent.said("user"))
        assert (phone.clears, phone.queued_ms) == (1, 0)
    assert "interrupted" in agent.turns()
    (heard,) = (text.split() for text in agent.said("agent"))
    assert heard == COUNTING.split()[: len(heard)] and len(heard) in (4, 5)  # a turn may open with silence


async def test_it_hangs_up_only_once_its_goodbye_has_played():
    agent = Listener(auto_respond=False)
    async with phone_server(agent) as server, Carrier(server.http) as phone:
        phone.playing = False
        await phone.press("#")  # before the call has been answered
        await eventually(
            lambda: phone.queued_ms and not sum(server.server.gateway.runtime.worker.snapshot().calls.values())
        )
        await asyncio.sleep(0.2)
        assert phone.connected
        phone.playing = True
        assert outline(await phone.next_verbs()) == [("Hangup", None)]
        assert len(phone.heard) >= 3 * 640 and not phone.queue


@pytest.mark.slow
async def test_it_hangs_up_even_if_no_mark_comes_back():
    async with phone_server(Listener(auto_respond=False)) as server, Carrier(server.http) as phone:
        phone.playing = False
        await phone.press("#")
        assert outline(await phone.next_verbs()) == [("Hangup", None)]


async def test_a_tool_transfers_the_caller_after_the_agents_last_words():
    said = []

    async def agent(call):
        async def front_desk() -> str:
            """Put the caller through."""
            await call.transfer("+1 (202) 555-0142")
            return "Putting you through."

        async with call.answer(tools=[front_desk]) as session:
            await session.send_text("person")
            said.extend([event.text async for event in session if event.type == "transcript" and event.role == "agent"])

    async with phone_server(agent, {"person": [tool_call("front_desk")]}) as server, Carrier(server.http) as phone:
        assert outline(await phone.next_verbs()) == [("Dial", None), ("Number", "+12025550142")]
        assert phone.heard and not phone.queue
    assert "Putting you through." in said[-1]


async def test_an_agent_can_transfer_or_refuse_before_it_answers_and_its_failure_is_an_apology():
    async def agent(call):
        match call.metadata["caller_name"]:
            case "sip":
                await call.transfer("sip:desk@example.com?a=<1>&b=2")
            case "crash":
                raise ValueError("a secret")
            case name:
                call.refuse(f"Sorry, {name}\0.")

    markup = '</Say><Dial>+1</Dial>&amp; "Zoë"\n]]>'
    expected = {
        "sip": [("Dial", None), ("Sip", "sip:desk@example.com?a=<1>&b=2")],
        "crash": [("Say", APOLOGY), ("Hangup", None)],
        markup: [("Say", f"Sorry, {markup}\ufffd."), ("Hangup", None)],
    }
    async with phone_server(agent) as server:
        for name, verbs in expected.items():
            async with Carrier(server.http, CallerName=name) as phone:
                assert outline(await phone.next_verbs()) == verbs


async def test_a_transfer_shows_a_number_even_for_a_caller_who_has_none():
    async def agent(call):
        try:
            await call.transfer("+12025550142", caller_id=call.metadata.get("show"))
        except DuplexError as error:
            call.refuse(error.message)

    async def first_verb(query="", **form):
        async with Carrier(server.http, query, **form) as phone:
            return (await phone.next_verbs())[0]

    async with phone_server(agent) as server:
        assert (await first_verb()).attrib == {}
        for caller in ("client:ann", "sip:ann@example.com", "Anonymous"):
            assert (await first_verb(From=caller)).attrib == {"callerId": CALLED}
        assert (await first_verb("?show=%2B1+202+555+0177", From="client:ann")).attrib == {"callerId": "+12025550177"}
        for verb in (await first_verb(From="client:ann", To=""), await first_verb("?show=me")):
            assert verb.tag == "Say" and "needs a caller_id" in verb.text


async def test_parameters_that_are_too_long_for_twilio_arrive_whole():
    agent, prompt, note = Listener(auto_respond=False), "Sé breve & 简短.\n" * 200, "n" * 496
    query = "?" + urlencode({"option.prompt": prompt, "note": note})
    async with phone_server(agent) as server:
        async with Carrier(server.http, query, AnsweredBy="machine_start") as phone:
            await eventually(lambda: phone.answered)
        own = Carrier(server.http)
        parameters = sign_twilio_stream(TOKEN, own.call_sid, {"option.prompt": prompt, "note": note})
        assert max(len(name + value) for name, value in parameters.items()) < 500
        await own.start("wss://voice.example.com/v1/twilio", parameters)
        await own.socket.recv()
        await own.socket.close()
    assert [(call.options["prompt"], call.metadata["note"]) for call in agent.calls] == [(prompt, note)] * 2
    assert agent.calls[0].identity["answered_by"] == "machine_start"


async def test_a_transfer_that_cannot_be_made_raises_and_the_call_goes_on():
    codes = []

    async def attempt(call, to):
        try:
            await call.transfer(to)
        except DuplexError as error:
            codes.append(error.code)

    async def agent(call):
        async with call.answer(auto_respond=False) as session:
            for to in ("555 0142", "+12025550142</Number>", None):
                await attempt(call, to)
            await session.say("Still here.")
        await attempt(call, "+12025550142")

    async with phone_server(agent) as server:
        async with Carrier(server.http) as phone:
            assert outline(await phone.next_verbs()) == [("Hangup", None)] and phone.heard
        await eventually(lambda: len(codes) == 4)
        async with DuplexSession.connect(server.url, api_key="key") as session:
            assert (await session.reply()).text == "Still here."
    assert codes == [*["invalid_argument"] * 3, "session_closed", *["transfer_unsupported"] * 4]


@pytest.mark.slow
async def test_a_caller_who_is_pressing_keys_is_not_idle():
    agent = Listener(auto_respond=False, idle_ms=2000)
    async with phone_server(agent) as server, Carrier(server.http) as phone:
        for _ in range(30):
            await asyncio.gather(phone.press("5"), asyncio.sleep(0.1))
        assert not agent.turns()
        await eventually(lambda: agent.turns() == ["user_idle"])


async def test_words_spoken_while_the_agent_decides_are_kept():
    agent, may_answer = Listener(auto_respond=False), False

    async def slow(call):
        await eventually(lambda: may_answer)
        await agent(call)

    async with phone_server(slow) as server, Carrier(server.http) as phone:
        phone.say(TWO)
        await eventually(lambda: not phone._mouth)
        may_answer = True
        await eventually(lambda: agent.said("user") == ["two"])


async def test_a_caller_who_hangs_up_before_the_answer_leaves_nothing():
    gone, agent = False, Listener()

    async def slow(call):
        await eventually(lambda: gone)
        await agent(call)

    async with phone_server(slow) as server:
        async with Carrier(server.http) as phone:
            await eventually(lambda: server.server.gateway.agents)
        gone = True
    assert not phone.heard


async def test_a_full_duplex_model_needs_no_agent_and_takes_its_options_from_the_url():
    model = ScriptedModel(frames_per_word=1)
    with serving(loaded(model), **SIGNED) as server:
        async with Carrier(server.http, "?option.prompt=You+sell+boats+%26+oars.&option.barge_in=True") as phone:
            await eventually(lambda: phone.heard)
            assert np.abs(from_mulaw(phone.heard)).max() < 0.01
            phone.say(tone(0.3))
            await eventually(lambda: np.abs(from_mulaw(phone.heard)).max() > 0.1)
    options = model.streams[0].options
    assert (options.mode, options.prompt, options.barge_in) == ("duplex", "You sell boats & oars.", True)
    assert "option.prompt" not in options.metadata


@pytest.mark.parametrize(
    ("key", "caller", "last"), [("0", CALLER, "Number"), ("1", CALLER, "Hangup"), ("", "+12025550111", "Say")]
)
async def test_the_guides_switchboard(key, caller, last):
    exec(*blocks("python", "phone.md"), names := {})
    async with phone_server(names["switchboard"]) as server, Carrier(server.http, From=caller) as phone:
        await eventually(lambda: phone.heard or not key)
        await phone.press(key)
        assert last in dict(outline(await phone.next_verbs())) and bool(phone.heard) == bool(key)


TRANSFERRING = """
async def agent(call):
    async with call.answer(mode="turn") as session:
        async for event in session:
            if event.type == "dtmf":
                await call.transfer("+12025550142")
"""


@pytest.mark.slow
async def test_a_draining_server_refuses_new_calls_and_waits_to_hand_over_a_transfer(tmp_path):
    (tmp_path / "desk.py").write_text(TRANSFERRING)
    variables = {"DUPLEX_TWILIO_AUTH_TOKEN": f"old,{TOKEN}\n", "DUPLEX_PUBLIC_URL": f"{PUBLIC_URL}/"}
    with served("--detector=energy", f"--agent={tmp_path}/desk.py:agent", **variables) as server:
        async with Carrier(server.http) as phone:
            await eventually(lambda: phone.answered)
            server.process.send_signal(signal.SIGTERM)
            await eventually(lambda: not httpx.get(f"{server.http}/ready").is_success)
            assert (await Carrier(server.http).post()).json()["code"] == "server_stopping"
            await phone.press("0")
            await eventually(lambda: not phone.connected)
            await asyncio.sleep(0.5)
            assert outline(await phone.next_verbs())[-1] == ("Number", "+12025550142")
        assert server.process.wait(20) == 0
    assert not [line for line in server.log if TOKEN in line or CALLER in line]
