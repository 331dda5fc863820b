"""The manual's examples run, and its tables match the code."""

import dataclasses
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import soundfile

from duplex import DuplexSession
from duplex.options import EngineOptions, SessionOptions, engine_options
from duplex.turns.table import TRANSITIONS
from duplex_clients.cli.main import main
from tests.agent.test_tools import with_chat
from tests.support.audio import tone
from tests.support.carrier import SIGNED, Carrier
from tests.support.chat_server import RuleChat, call, chat_server, running_app
from tests.support.cli import REAL, ROOT, duplex
from tests.support.conversation import of_type, until
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import serving

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def text(*names):
    return "".join(PAGES[name].read_text("utf-8") for name in names)


def blocks(language, *names):
    return re.findall(rf"```{language}\n(.*?)```", text(*names), re.DOTALL)


PRINTED = {"talk.md": REPLY, "api.md": "14 frames", "chat-models.md": "agent: You said", "protocols.md": REPLY}
PRINTED |= {"live.md": "Your table is ready.", "scoring.md": "(25,) (25, 8)"}


def test_no_python_example_is_left_out():
    """The agents' are run below, and the phone's and the browser's with the tests of those."""
    agents = {"README.md", "agents.md", "tools.md", "directing.md", "knowledge.md", "phone.md", "browser.md"}
    assert {name for name in PAGES if blocks("python", name)} == {*PRINTED, *agents}
    assert {name for name in PAGES if blocks("yaml", name)} == {"README.md", "testing.md", "phone.md", "deploying.md"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=pytest.mark.models if name == "chat-models.md" else pytest.mark.slow)
        for name in PRINTED
    ],
)
def test_python_examples_run(page, tmp_path):
    soundfile.write(tmp_path / "question.wav", tone(1, 16_000), 16_000)
    code = "".join(blocks("python", page))
    with serving(ScriptedModel(frames_per_word=1)) as server:
        code = code.replace("localhost:8998", f"127.0.0.1:{server.port}")
        assert PRINTED[page] in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("agent", "script"),
    [
        ("notice", ["This call is recorded."]),
        ("verify", ["Who is calling?", "Anna", "Please say or key in your PIN.", "1 2 3 4", "Welcome, Anna."]),
        (
            "limits",
            [
                *("Is this about your daily limit?", "Yes", "What would you like it to be?", "Five dollars"),
                *("Shall I set your daily limit to $5?", "Yes", "Result The limit has been changed."),
            ],
        ),
        ("hold", ["", None, "Thank you for holding."]),
        ("front_desk", [None, "Limits, please", "Result They have reached the limits desk."]),
        ("remember", [None, "Hello", "Anything else?"]),
    ],
)
async def test_the_recipes_for_directing_a_call(agent, script, monkeypatch):
    """A script is the agent's turns and the caller's by turns, with None where one is left out."""
    monkeypatch.chdir(ROOT)
    exec("".join(blocks("python", "directing.md")).replace('"john"', '"NATF2"'), names := {})
    engine = with_chat({"five": [call("set_limit", dollars=5)], "limits": [call("change_limits")]}, agent=names[agent])
    with serving(engine) as server:
        async with DuplexSession.connect(server.url, realtime=False) as session:
            for at, line in enumerate(script):
                if line is not None and at % 2:
                    await session.send_text(line)
                elif line is not None and at == 0:
                    assert (await until(session, "transcript"))[-1].text == line
                elif line is not None:
                    assert (await session.reply()).text == line


@pytest.fixture
def guide():
    """The names that the guide to agents defines, on a scripted model, and the one example that is a whole program."""
    clinic, menu, alone, mounted, caller, payments, shop = blocks("python", "README.md", "agents.md", "tools.md")
    rules = {"book": [call("book", day="Friday", patient="Anna")]}
    engine, names = with_chat(rules | {str(n): [call("find_order", number=n)] for n in (42, 7)}), {}

    def scripted_engine(model, **options):
        engine_options(options)
        return engine

    with mock.patch("duplex.Engine", scripted_engine):
        exec(clinic + alone + mounted + menu + payments + shop, names)
    return SimpleNamespace(**names, caller=caller)


@pytest.mark.parametrize(("app", "path"), [("app", ""), ("site", "/voice")])
def test_the_guides_agent_books_for_the_guides_caller(guide, app, path):
    with running_app(getattr(guide, app)) as port:
        code = guide.caller.replace("localhost:8998", f"127.0.0.1:{port}{path}")
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines() == [
        "Thank you for calling Elm Street Dental. How can I help you today?",
        "['Booked for Anna on Friday.']",
    ]


@pytest.mark.models
def test_the_readmes_agent_passes_the_manuals_tests(tmp_path):
    (tmp_path / "clinic.py").write_text(*blocks("python", "README.md"))
    for name in ("README.md", "testing.md"):
        (tmp_path / f"{name}.yaml").write_text(*blocks("yaml", name))
    with chat_server(RuleChat({"book a visit": [call("book", day="Friday", patient="Anna")]})) as url:
        flags = "--model=cascade", "--transcriber=openai/whisper-base", f"--llm-url={url}"
        result = duplex("test", *tmp_path.glob("*.yaml"), *flags)
    assert result.stdout.count("book Booked for Anna") == 2 and "2 passed" in result.stdout, (
        result.stdout + result.stderr
    )


@pytest.mark.models
def test_the_switchboard_passes_its_test_on_a_stand_in_line(tmp_path):
    (tmp_path / "switchboard.py").write_text(*blocks("python", "phone.md"))
    (tmp_path / "switchboard.yaml").write_text(*blocks("yaml", "phone.md"))
    result = duplex("test", tmp_path / "switchboard.yaml", "--model=cascade")
    assert "1 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.models
def test_the_readmes_agent_passes_its_test_word_for_word_with_no_other_server(tmp_path):
    (tmp_path / "clinic.py").write_text(*blocks("python", "README.md"))
    (tmp_path / "clinic.yaml").write_text(*blocks("yaml", "README.md"))
    (command,) = re.findall(r"^duplex (test .*)", text("README.md"), re.MULTILINE)
    result = subprocess.run([*REAL, *shlex.split(command)], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.count("book Booked for Anna on Friday.") == 1, result.stdout + result.stderr
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.models
def test_the_banks_line_passes_its_tests_on_the_default_cascade():
    result = subprocess.run([*REAL, "test", "examples/bank.yaml", "--model=cascade"], cwd=ROOT, capture_output=True)
    assert result.returncode == 0 and b"2 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.models
async def test_the_cafe_is_given_the_passage_that_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faq").mkdir()
    (tmp_path / "faq/cafe.md").write_text(*blocks("markdown", "knowledge.md"))
    exec(*blocks("python", "knowledge.md"), names := {})
    with serving(engine := with_chat({}, agent=names["cafe"])) as server:
        async with DuplexSession.connect(server.url, realtime=False) as session:
            await session.send_text("Where can I leave my car?")
            await session.reply()
    assert "behind the building" in str(engine.chat.requests[0].messages)


async def test_the_guides_payment_takes_keys_in_private(guide):
    with running_app(guide.engine.asgi(agent=guide.payments, **SIGNED)) as port:
        async with Carrier(f"http://127.0.0.1:{port}") as phone:
            await phone.press("4111#")
            assert [verb.tag for verb in await phone.next_verbs()] == ["Hangup"]
    assert len(phone.heard) > 15 * 640 and not guide.engine.chat.requests


async def test_the_guides_shop_finds_an_order_or_tells_the_model_why_not(guide):
    with running_app(guide.engine.asgi(agent=guide.shop)) as port:
        async with DuplexSession.connect(f"ws://127.0.0.1:{port}", realtime=False) as session:
            for number, told in ((42, "It will arrive on Friday."), (7, "There is no such order.")):
                await session.send_text(f"Where is order {number}?")
                said = (await session.reply()).text
                assert said.startswith("Let me look.") and told in said


async def test_the_guides_menu_needs_no_chat_model(guide):
    with running_app(guide.engine.asgi(agent=guide.menu)) as port:
        async with DuplexSession.connect(f"ws://127.0.0.1:{port}") as session:
            said = [(await session.reply()).text]
            for words in ("Pardon?", "Sales, please."):
                await session.send_text(words)
                said.append((await session.reply()).text)
            assert not of_type([event async for event in session], "text")
    assert said == ["Sales or support?", "Sorry, was that sales or support?", "Sales opens at nine. Goodbye."]
    assert not guide.engine.chat.requests


@pytest.mark.parametrize("line", re.findall(r"^duplex .*", "".join(blocks("sh", *PAGES)), re.MULTILINE))
def test_commands_parse(line):
    arguments = shlex.split(line, comments=True)[1:]
    with mock.patch(f"duplex_clients.cli.{arguments[0]}.run", return_value=7):
        assert main(arguments) == 7


def test_the_table_of_transitions_is_the_machines():
    rows = re.findall(r"^\| ([A-Z]+) \| ([A-Z_]+) \| ([A-Z]+) \|(.*)\|$", text("turns.md"), re.MULTILINE)
    shown = [(state, trigger, after, tuple(re.findall(r"\w+", events))) for state, trigger, after, events in rows]
    assert shown == [
        (state.name, trigger.name, after.name, kinds) for (state, trigger), (after, kinds) in TRANSITIONS.items()
    ]


def test_every_option_is_described():
    names = [field.name for options in (SessionOptions, EngineOptions) for field in dataclasses.fields(options)]
    manual = text(*PAGES)
    assert not [name for name in names if f"`{name}`" not in manual]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text(page)):
        path = PAGES[page].parent / target
        assert path.exists(), target
        if anchor:
            assert anchor in [
                re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))  # as GitHub makes them
                for title in re.findall(r"^#+ (.*)", text(path.name), re.M)
            ]
