"""What a chat model is shown, and what is taken out of its words."""

import asyncio
import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from duplex import DuplexError
from duplex.backends.llm.load import load_chat
from duplex.backends.llm.markup import THOUGHT_TAGS, Sections
from duplex.backends.llm.templates import for_template
from duplex.backends.llm.written_calls import WrittenCalls
from duplex.options import EngineOptions
from duplex.tools import parse_arguments
from tests.support.chats import AWKWARD_HISTORIES, A, B, assistant, calling, result, spoken, system, user
from tests.support.llama import STRICT_TEMPLATE


@pytest.mark.parametrize("supports_tools", [True, False])
def test_any_history_passes_a_strict_template_and_loses_no_words(supports_tools):
    rng = random.Random(0)
    makers = [system, user, assistant, lambda text: result(rng.choice([A, B]), text)]
    makers += [lambda text: calling(*rng.sample([A, B], rng.randint(1, 2))) | {"content": text}]
    for _ in range(300):
        history = [rng.choice(makers)(f"<{i}>") for i in range(rng.randint(0, 9))]
        messages = for_template(history, supports_tools)
        (text,), _ = render_jinja_template([messages], chat_template=STRICT_TEMPLATE)
        assert all(text.count(each["content"]) == 1 for each in history)
        assert messages[-1]["role"] in ("user", "tool") and (supports_tools or "tool_call" not in str(messages))
        for at, message in enumerate(messages):
            ids = [call["id"] for call in message.get("tool_calls", ())]
            assert [each.get("tool_call_id") for each in messages[at + 1 :][: len(ids)]] == ids


def test_a_late_system_message_keeps_its_place_and_the_start_stays_the_same():
    history = [system("Be brief."), *AWKWARD_HISTORIES["a late system message"]]
    *start, last = for_template(history, True)
    assert start == history[:3] and last == user("[Note from the system: Be formal.]\nWho are you?")


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("<think>a < b</think>\n\nYes. <think></think>No.", "Yes. No."),
        ("[THINK]Hm.[/THINK]1 <2 [sic] <thin", "1 <2 [sic] <thin"),
        ("<thinking>Not </think> yet.</thinking>Now.", "Now."),
        ("Well. <think>It never ends", "Well. "),
    ],
)
def test_thoughts_are_taken_out_wherever_the_text_is_cut(written, said):
    for first in range(len(written)):
        for second in range(first, len(written)):
            thoughts = Sections(THOUGHT_TAGS)
            pieces = map(thoughts.feed, (written[:first], written[first:second], written[second:]))
            assert "".join(pieces) + thoughts.finish(truncated=False) == said


def sorted_out(text, names=("book", "notes.read")):
    """The words and the calls, which must be the same wherever the text is cut."""
    outcomes = []
    for pieces in [text, *((text[:at], text[at:]) for at in range(len(text)))]:
        written = WrittenCalls(names)
        words, (rest, calls) = "".join(map(written.feed, pieces)), written.finish()
        outcomes.append((words + rest, calls))
    assert outcomes == outcomes[:1] * len(outcomes)
    return outcomes[0]


BOOK = '{"name": "book", "arguments": {"day": "Fri (am)"}}'


@pytest.mark.parametrize(
    "written",
    [
        f"<tool_call>\n{BOOK}\n</tool_call>",
        f"<tool_call>{BOOK}",
        f"<|tool_call|>[{BOOK}]",
        f"[TOOL_CALLS] [{BOOK}]",
        '[TOOL_CALLS]book[ARGS]{"day": "Fri (am)"}',
        '<|python_tag|>{"type": "function", "name": "book", "parameters": {"day": "Fri (am)"}}',
        '<function=book>{"day": "Fri (am)"}</function>',
        'to=functions.book json{"day": "Fri (am)"}',
        'functions.book({"day": "Fri (am)"})',
        'book( {"day": "Fri (am)"} )',
        "[book(day='Fri (am)')]",
        '`book(day="Fri (am)")`',
        BOOK,
        f"```json\n{BOOK}\n```",
        json.dumps({"type": "function", "function": {"name": "book", "arguments": '{"day": "Fri (am)"}'}}),
    ],
)
def test_a_call_that_is_written_as_text_is_taken_out_with_all_that_follows(written):
    assert sorted_out(f"I will book it. {written} Done!") == ("I will book it. ", [("book", '{"day": "Fri (am)"}')])


def test_written_calls_may_be_several_or_to_an_unknown_tool():
    assert sorted_out("[notes.read(), book(days=[1])]") == ("", [("notes.read", "{}"), ("book", '{"days": [1]}')])
    assert sorted_out('functions.rebook({"a": 1})') == ("", [("rebook", '{"a": 1}')])


@pytest.mark.parametrize(
    "written",
    [
        '<tool_call>{"name": "book", "arguments": {"day": Friday}}</tool_call>',
        "<tool_call><function=book><parameter=day>Friday</parameter></function></tool_call>",
        '{"name": "book", "day": "Friday"}',
        'book("Friday")',
        "book(day=today())",
    ],
)
def test_a_written_call_that_cannot_be_read_is_neither_spoken_nor_given_arguments(written):
    words, [(name, arguments)] = sorted_out(written)
    assert (words, name, parse_arguments(arguments)) == ("", "book", None)


@pytest.mark.parametrize(
    "text",
    [
        "Your book(s) and my book (new) have functions. See functions.php, 1 <2 [sic] or `x`. I will book",
        'rebook(day="Friday") is no tool.',
        'It is {"name": "Anna", "age": 3}, in JSON.',
        "```python\nprint({1: 2})\n```",
    ],
)
def test_words_that_only_look_like_a_call_stay_words(text):
    assert sorted_out(text) == (text, [])


def test_words_wait_only_while_they_may_begin_a_call_and_json_is_text_where_there_are_no_tools():
    pieces = ["Sure.", " I can", " book", " it."]
    assert list(map(WrittenCalls(["book"]).feed, pieces)) == ["Sure.", " I can", " ", "book it."]
    assert WrittenCalls([]).feed(BOOK) == BOOK and sorted_out(f"Hi.<tool_call>{BOOK}", [])[0] == "Hi."


async def test_an_answerer_gets_plain_messages_of_its_own():
    async def answerer(messages):
        yield str(messages)
        messages[0]["content"] = "changed"

    history = [assistant("Hello."), user("Weather?"), calling(A), result(A)]
    said = await spoken(load_chat(EngineOptions(answerer=answerer), must_answer=True), history)
    assert said == str([assistant("Hello."), user("Weather?")]) and history[0] == assistant("Hello.")


async def test_llm_timeout_s_holds_for_an_answerer_and_llm_extra_warns(caplog):
    async def answerer(messages):
        yield await asyncio.Future()

    chat = load_chat(EngineOptions(answerer=answerer, llm_timeout_s=0.01, llm_extra={"top_p": 1}), must_answer=True)
    with pytest.raises(DuplexError, match=r"nothing for 0\.01 s"):
        await spoken(chat, [user("Hi.")])
    assert "no effect: top_p" in caplog.text
