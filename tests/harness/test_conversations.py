"""`duplex test`."""

import asyncio
import textwrap
from xml.etree import ElementTree

import pytest
import soundfile

from duplex import DuplexError, ToolEvent
from duplex_clients.cli.main import main
from duplex_clients.conversations.caller import SETTLE_S
from duplex_clients.conversations.checks import Observed, contains, missing, wrong
from duplex_clients.conversations.script import Expectation, ToolUse, read_script
from tests.agent.test_answering import ONE, TWO, Echo, answering
from tests.agent.test_tools import with_chat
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
