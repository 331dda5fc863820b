"""`duplex test`."""

import asyncio
import textwrap
from xml.etree import ElementTree

import pytest
import soundfile

from duplex import DuplexError, ToolEvent
from duplex_clients.cli.main import main
from duplex_clients.conversations.caller import SETTLE_S
from duplex_clients.conversations.checks import Observed, Transferred, contains, missing, wrong
from duplex_clients.conversations.script import Expectation, ToolUse, read_script
from tests.agent.test_answering import ONE, TWO, Echo, answering
from tests.agent.test_tools import with_chat
from tests.support.carrier import PUBLIC_URL, SIGNED, TOKEN
from tests.support.chat_server import call
from tests.support.scripted import ScriptedModel
from tests.support.server import serving

PASSING = """
tests:
  - name: Everything
    options: {metadata: {zip: 01234}}
    steps:
      - expect: {says: "zip 01234", within_ms: 10000}
      - play: one.wav
        expect: {hears: one, says: w1}
      - play: two.wav
        over_agent_ms: 200
        expect: {interrupted: true, tool: {name: book, arguments: {hour: 9, day: friday}}, never_says: w1}
      - type: No
        expect: {says: Bye, hangs_up: true}
"""
FAILING = """
  - name: "Wrong <hour> \\a"
    timeout_s: 2
    steps:
      - type: two
        expect: {tool: {name: book, arguments: {hour: 10}}}
      - type: never reached
  - name: Refused
    options: {metadata: {zip: none}}
    steps: [type: Hello]
"""


def book(day: str, hour: int) -> str:
    return "Booked."


async def agent(call):
    if (code := call.metadata.get("zip")) == "none":
        return call.refuse("Not in our area.")
    async with call.answer(greeting=code is not None and f"ZIP: {code}.", tools=[book], barge_in_ms=160) as session:
        async for event in session:
            if event.type == "transcript" and event.text == "Bye.":
                await asyncio.sleep(0.1)
                break


def test_it_talks_to_a_server_and_shows_what_differed(tmp_path, capsys):
    for name, pcm in (("one", ONE), ("two", TWO)):
        soundfile.write(tmp_path / f"{name}.wav", pcm, 24_000)
    (tmp_path / "t.yaml").write_text(PASSING + FAILING, "utf-16", newline="\r\n")
    rules = {
        "one": [" ".join(f"w{n}" for n in range(200))],
        "two": [call("book", day="Friday", hour=9)],
        "no": ["Bye."],
    }
    with serving(with_chat(rules, agent=agent), api_keys=("k",)) as server:
        status = main(
            ["test", str(tmp_path / "t.yaml"), "--url", server.url, "--api-key=k", f"--junit={tmp_path}/j.xml"]
        )
    out = capsys.readouterr().out
    assert status == 1 and "pass  Everything" in out and out.endswith("1 passed, 2 failed\n"), out
    difference = "Step 1 (type 'two'): Expected the tool call book(hour=10), and got book(day=Friday, hour=9)."
    assert difference in out and "agent: Result Booked." in out and "never reached" not in out
    root = ElementTree.parse(tmp_path / "j.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert root.find(".//failure").get("message") == difference and "our area" in root.find(".//error").text


def test_a_step_that_only_forbids_listens_to_the_agents_turn(tmp_path, capsys):
    (tmp_path / "t.yaml").write_text("""
tests:
  - {name: Greeted, options: {metadata: {zip: 7}}, steps: [expect: {never_says: zip}]}
  - {name: Silent, timeout_s: 0.5, steps: [expect: {never_says: zip}]}
""")
    with serving(with_chat({}, agent=agent)) as server:
        status = main(["test", str(tmp_path / "t.yaml"), "--url", server.url])
    out = capsys.readouterr().out
    assert status == 1 and "never to say 'zip'" in out and "pass  Silent" in out, out


def test_a_step_over_the_agent_is_judged_by_the_late_reply_or_by_the_turn_that_goes_on(tmp_path, capsys):
    async def answer(messages):
        if messages[-1]["content"] == "two":
            await asyncio.sleep(2 * SETTLE_S)
            yield "Sorry."
        else:
            yield " ".join(f"w{n}" for n in range(int(messages[-1]["content"])))

    soundfile.write(tmp_path / "two.wav", TWO, 24_000)
    soundfile.write(tmp_path / "blip.wav", TWO[:2400], 24_000)
    (tmp_path / "t.yaml").write_text("""
tests:
  - {name: Cut off, steps: [type: 200, {play: two.wav, over_agent_ms: 100, expect: {never_says: sorry}}]}
  - {name: Goes on, steps: [type: 30, {play: blip.wav, over_agent_ms: 100, expect: {never_says: w29}}]}
""")
    with serving(answering(answer, ScriptedModel(frames_per_word=1))) as server:
        status = main(["test", str(tmp_path / "t.yaml"), "--url", server.url])
    out = capsys.readouterr().out
    assert status == 1 and "never to say 'sorry'" in out and "never to say 'w29'" in out, out


PHONE = """
tests:
  - name: Keys
    phone: +1 (202) 555-0123
    options: {metadata: {branch: yes}}
    steps:
      - expect: {says: twilio 12025550123 yes guest, hangs_up: no}
      - expect: {says: Which desk, within_ms: 10000}
      - play: two.wav
        expect: {hears: two, tool: {name: book, arguments: {hour: 9}}}
      - press: "4-2 #"
        expect: {says: Through to 42}
      - expect: {transfers_to: +1 202 555 0142}
  - name: Machine
    phone: {answered_by: machine_start}
    steps: [expect: {says: machine_start, hangs_up: Yes}]
  - name: Back
    phone: {transfer_answered: no}
    options: {metadata: {desk: "+12025550142"}}
    steps: [expect: {transfers_to: +12025550142, says: Nobody, hangs_up: yes}]
  - name: Refused
    phone: yes
    steps: [type: Hello]
"""


async def switchboard(call):
    if machine := call.identity.get("answered_by"):
        async with call.answer(greeting=machine):
            return
    if desk := call.metadata.get("desk"):
        async with call.answer() as session:
            return await call.transfer(desk, brief="Anna.", come_back=True) or await session.say("Nobody is free.")
    if "branch" not in call.metadata:
        return call.refuse("Closed.")
    notice = f"{call.protocol} {call.identity['from']} {call.metadata['branch']} {'' if call.trusted else 'guest'}."
    async with call.answer(greeting=notice, tools=[book]) as session:
        await session.say("Which desk?", when="pause")
        keys = ""
        async for event in session:
            keys += event.digit if event.type == "dtmf" else ""
            if keys.endswith("#"):
                await session.say(f"Through to {keys}.")
                return await call.transfer(f"+120255501{keys[:-1]}")


def test_it_calls_as_a_phone(tmp_path, monkeypatch, capsys):
    soundfile.write(tmp_path / "two.wav", TWO, 24_000)
    (tmp_path / "t.yaml").write_text(PHONE)
    engine = with_chat({"two": [call("book", day="Friday", hour=9)]})
    monkeypatch.setattr("duplex_clients.conversations.caller.SETTLE_S", 0.4)
    monkeypatch.setattr("duplex_clients.cli.test.Engine", lambda model, **settings: engine)
    assert main(["test", str(tmp_path / "t.yaml"), f"--agent={__file__}:switchboard"]) == 1
    out = capsys.readouterr().out
    assert out.endswith("3 passed, 1 failed\n") and "Closed. (refused)" in out, out


def test_a_running_server_shows_a_phone_calls_events_only_to_its_key(tmp_path, capsys):
    (tmp_path / "t.yaml").write_text("tests: [{name: a, phone: yes, steps: [{type: no, expect: {hangs_up: yes}}]}]")
    with serving(with_chat({"no": ["Bye."]}, agent=agent), api_keys=("k",), **SIGNED) as server:
        flags = f"--url={server.url}", f"--twilio-auth-token={TOKEN}", f"--public-url={PUBLIC_URL}"
        statuses = [main(["test", str(tmp_path / "t.yaml"), *flags, f"--api-key={key}"]) for key in ("k", "wrong")]
    assert statuses == [0, 1] and "(unauthorized)" in capsys.readouterr().out


def test_yes_and_no_are_flags_only_where_a_flag_belongs(tmp_path):
    expect = "{says: no, interrupted: NO, hangs_up: yes, tool: {name: a, arguments: {phone: yes, urgent: yes}}}"
    steps = f"{{say: yes, expect: {expect}}}, expect: {{hangs_up: no}}"
    (tmp_path / "t.yaml").write_text(f"tests: [{{name: no, phone: no, steps: [{steps}]}}]")
    [test] = read_script(tmp_path / "t.yaml").tests
    step, last = test.steps
    assert last.expect.stays and not step.expect.stays
    assert (test.name, test.phone, step.say, step.expect.interrupted) == ("no", None, "yes", False)
    used = ToolEvent(name="a", arguments={"phone": "yes", "urgent": True}, result="", error=None)
    assert step.expect.hangs_up and not missing(step.expect, Observed({1: "No."}, tools=[used], hung_up=True))


def test_a_turn_that_one_step_needed_does_not_count_for_the_next():
    seen = Observed({1: "This call", 2: "is recorded.", 3: "Who is calling?"})
    assert [list(seen.turns_after(phrases)) for phrases in (["recorded"], ["who"], [])] == [[3], [], [2, 3]]


@pytest.mark.parametrize(
    ("expect", "seen"),
    [
        ({"says": "nine"}, {"said": {1: "At nineteen."}}),
        ({"never_says": "sorry"}, {"said": {1: "I'm SORRY!"}}),
        ({"hears": "Friday"}, {"heard": {1: "Monday"}}),
        ({"within_ms": 500}, {"delay_ms": 501}),
        ({"within_ms": 500}, {}),
        ({"interrupted": True}, {}),
        ({"interrupted": False}, {"interrupted": True}),
        ({"hangs_up": True}, {}),
        ({"stays": True}, {"hung_up": True}),
        ({"hangs_up": True}, {"hung_up": True, "transfer": Transferred("+12025550142")}),
        ({"transfers_to": "+12025550142"}, {"hung_up": True}),
        ({"transfers_to": "+12025550142"}, {"transfer": Transferred("+12025550143")}),
        ({"never_tool": "book"}, {"tools": [ToolEvent(name="book", arguments={}, result="", error=None)]}),
        ({"tool": ["book", "book"]}, {"tools": [ToolEvent(name="book", arguments={}, result="", error=None)]}),
        ({"tool": "book"}, {"tools": [ToolEvent(name="book", arguments={}, result=None, error="Boom")]}),
        (
            {"tool": ToolUse("a", {"n": "1"})},
            {"tools": [ToolEvent(name="a", arguments={"n": True}, result="", error=None)]},
        ),
        ({}, {"errors": ["The chat model failed."]}),
    ],
)
def test_each_expectation_can_fail(expect, seen):
    assert len(missing(Expectation(**expect), Observed(**seen)) + wrong(Expectation(**expect), Observed(**seen))) == 1


def test_words_match_whatever_their_case_and_punctuation():
    assert contains("Well, it’s at 9:00 — on FRIDAY.", "its at 9 00 on Friday") and contains("予約しました。", "予約")


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("- expect: {say: Hello}", "unknown field `say`"),
        ("- {type: a, say: b}", "only one of"),
        ("- expect: {}", "needs type, say or play"),
        ("- expect: {says: '?!'}", "says"),
        ("- expect: {says: a, says: b}", "duplicate key"),
        ("- say: Note: this", "Line 4"),
        ("-\tsay: Hi\n\texpect: x", "Indent with spaces"),
        ("- {type: a, expect: {within_ms: 2s}}", "within_ms"),
        ("- press: 1", "need `phone: yes`"),
        ("- press: one", "press"),
        ("- expect: {transfers_to: 555 0142}", "country code"),
        ("- expect: {hangs_up: maybe}", "hangs_up"),
        ("[]", "length >= 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, steps, cause):
    (tmp_path / "t.yaml").write_text(f"tests:\n- name: a\n  steps:\n{textwrap.indent(steps, '    ')}\n")
    with pytest.raises(DuplexError, match=cause):
        read_script(tmp_path / "t.yaml")


def test_a_later_version_is_refused_as_such(tmp_path):
    (tmp_path / "t.yaml").write_text("version: 2\nscenes: []")
    with pytest.raises(DuplexError, match="not of version 1"):
        read_script(tmp_path / "t.yaml")


def test_a_model_that_cannot_call_tools_is_one_line_and_no_traceback(tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "t.yaml").write_text("tests: [{name: Books, steps: [type: Hello]}]")
    monkeypatch.setattr("duplex_clients.cli.test.Engine", lambda model, **settings: answering(Echo()))
    assert main(["test", str(tmp_path / "t.yaml"), f"--agent={__file__}:agent"]) == 1
    out, err = capsys.readouterr()
    (line,) = (out + err + caplog.text).splitlines()
    assert "cannot call them" in line and "--llm-model" in line
