"""Reading a folder of knowledge, keeping its index, and searching it. The questions are model-written."""

import os
import re
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from duplex.agent import documents, knowledge
from duplex.agent.knowledge import Libraries, Passage
from duplex.agent.passages import split
from duplex.backends.embedder import unit
from duplex.errors import DuplexError

CAFE = """---
title: "Café"\x20
draft: false
---
# Café
<!-- The safe's code
is 1234. -->
## Opening hours
We are open from 7 am to 6 pm on weekdays,
and until 2 on **Saturdays**.

## Prices
| Drink | Small | Large |
|---|---|---|
| Latte | $3.50 | $4.50 |
| Tea | $2 | |

## Questions
Q: Is there parking?
A: Yes, behind the building.
Q: Can I bring my dog? A: On the terrace.

**Do you have Wi-Fi?**

Yes. The password is on your [receipt](https://example.com/receipt).

<details><summary>Do you deliver?</summary>
Text <your street> to 555.
</details>

Refunds
-------
- Have you kept the receipt?
- Then we refund you in full.

## We take no cheques
"""
CAFE_PASSAGES = [
    "Café > Opening hours\nWe are open from 7 am to 6 pm on weekdays, and until 2 on Saturdays.",
    "Café > Prices\nDrink: Latte; Small: $3.50; Large: $4.50\nDrink: Tea; Small: $2",
    "Café > Questions > Is there parking?\nYes, behind the building.",
    "Café > Questions > Can I bring my dog?\nOn the terrace.",
    "Café > Questions > Do you have Wi-Fi?\nYes. The password is on your receipt.",
    "Café > Questions > Do you deliver?\nText <your street> to 555.",
    "Café > Refunds\n- Have you kept the receipt?\n- Then we refund you in full.",
    "Café\nWe take no cheques",
]
BANK = (
    "If your card is lost or stolen, we block it at once and post a new one. An overdraft costs 19% a year. Transfers "
    "abroad cost $15 and take two days. Our savings account pays 3.1% interest. To open an account you need a "
    "passport. Our routing number is 123456789. Statements are sent on the first of each month."
)


class Words:
    """Stands in for the model: texts are alike as far as they share words."""

    def __init__(self):
        self.embedded = []

    def embed(self, text):
        self.embedded.append(text)
        counts = np.bincount([zlib.crc32(word) % 999 for word in re.findall(rb"\w+", text.lower().encode())], None, 999)
        return unit(counts.astype(np.float32))


@pytest.fixture
def words(monkeypatch):
    monkeypatch.setattr(knowledge, "Embedder", lambda: embedder)
    embedder = Words()
    return embedder


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder)


@pytest.mark.parametrize("question", ["Can I pay by card?", "カードは使えますか？", "هل تقبلون البطاقات؟"])
def test_a_question_heads_its_answer_in_any_script(question):
    assert list(split("faq.txt", f"{question}\nVisa.")) == [Passage("faq.txt", f"{question}\nVisa.")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_markdown_as_people_save_it(words, tmp_path, encoding, ending):
    folder = write(tmp_path, {"shop/CAFE.MD": CAFE.replace("\n", ending).encode(encoding)})
    assert Libraries().open(folder).passages == [Passage("shop/CAFE.MD", text) for text in CAFE_PASSAGES]


@pytest.mark.parametrize(
    ("name", "text", "passages"),
    [
        ("top up.txt", "    Dial *123*1# now.", ["top up\nDial *123*1# now."]),
        ("a.txt", "1. Why pay?\nTo eat\n2. Is it far?\n\nNo.", ["Why pay?\nTo eat", "Is it far?\nNo."]),
        ("a.txt", "q: is it very\nfar?\na: from where?", ["is it very far?\nfrom where?"]),
        ("a.md", "# Setup\n```\n# not a heading\n```", ["Setup\n# not a heading"]),
        ("a.md", "Type `<!--` or `<script>`. Then save.", ["a\nType <!-- or <script>. Then save."]),
        ("a.md", "---\nWe are shut.\n\n---\nReally.", ["a\nWe are shut.\nReally."]),
    ],
)
def test_text_is_not_mistaken_for_markup(name, text, passages):
    assert [passage.text for passage in split(name, text)] == passages


@pytest.mark.parametrize("text", [f"{BANK} " * 20, "word " * 900, "x" * 5000, "字" * 900], ids=len)
@pytest.mark.parametrize("heading", ["Fees", "long " * 100], ids=len)
def test_a_huge_paragraph_is_cut_and_nothing_is_lost(heading, text):
    passages = list(split("a.md", f"# {heading}\n{text}"))
    assert all(len(passage.text.split()) <= 130 and len(passage.text) < 1100 for passage in passages)
    kept = passages[0].heading + "".join(sentence for passage in passages for sentence in passage.sentences)
    assert kept.replace(" ", "") == (heading + text).replace(" ", "")
    assert BANK not in text or all(passage.text.endswith(".") for passage in passages)


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        ({}, "missing", "missing for knowledge: No such file"),
        ({}, ".", "no .md or .txt file"),
        ({"a.md": "Hello."}, "a.md", "a.md for knowledge: Not a directory"),
        ({"a.md": "<!-- later -->"}, ".", "no .md or .txt file with any text"),
        ({"menu.pdf": "%PDF"}, ".", "Save files such as menu.pdf as text"),
        ({"a.md": "Hello.", "b.txt": b"caf\xe9 au lait"}, ".", "b.txt is not UTF-8"),
        ({"a.md": "x" * (1 << 20), "b.md": "x" * (1 << 20), "c.md": "x"}, ".", "over 2 MiB of text"),
        ({f"{number}.md": "x" for number in range(6)}, ".", "over 5 files"),
        ({"a.md": CAFE}, ".", "over 5 passages"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(words, tmp_path, monkeypatch, files, name, cause):
    monkeypatch.setattr(documents, "MAX_ENTRIES", 5)
    monkeypatch.setattr(documents, "MAX_PASSAGES", 5)
    with pytest.raises(DuplexError, match=cause) as error:
        Libraries().open(os.path.join(write(tmp_path, files), name))
    assert error.value.code == "invalid_file"


def test_no_name_is_not_the_working_directory():
    with pytest.raises(DuplexError, match="needs the name of a folder"):
        Libraries().open("")


@pytest.mark.parametrize("module", ["tokenizers", "markdown_it"])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DuplexError, match=rf"{module}.*\[cascade\]"):
        Libraries().open(write(tmp_path, {"a.md": "Hello."}))


def test_other_files_are_logged_once_and_hidden_ones_never(words, tmp_path, caplog):
    files = {"a.md": "Hello.", "menu.pdf": "%PDF", "new.md": "", ".git/b.md": "Secret.", "._a.md": b"\0"}
    libraries, folder = Libraries(), write(tmp_path, files)
    assert libraries.open(folder).passages == [Passage("a.md", "a\nHello.")]
    libraries.open(write(tmp_path, {"a.md": "Goodbye."}))
    (message,) = caplog.messages
    assert message.endswith("['menu.pdf', 'new.md']")


def test_links_are_followed_but_not_in_circles(words, tmp_path):
    write(tmp_path, {"..data/shop/a.md": "Hello."})
    (tmp_path / "shop").symlink_to("..data/shop")
    (tmp_path / "shop/again").symlink_to(tmp_path)
    assert Libraries().open(str(tmp_path)).passages == [Passage("shop/a.md", "a\nHello.")]


def test_only_what_has_changed_is_indexed_again(words, tmp_path):
    libraries, folder = Libraries(), write(tmp_path, {"cafe.md": CAFE, "gate.md": "Gate code 1111", "old.md": "Old"})
    first = libraries.open(folder)
    words.embedded.clear()
    assert libraries.open(f"{folder}/") is first and not words.embedded

    (tmp_path / "old.md").unlink()
    second = libraries.open(write(tmp_path, {"gate.md": "Gate code 22222"}))
    assert words.embedded == ["gate\nGate code 22222", "gate"] and len(second.passages) == len(first.passages) - 1
    assert second.search("gate code") == [Passage("gate.md", "gate\nGate code 22222")]
    assert first.search("gate code") == [Passage("gate.md", "gate\nGate code 1111")]
    assert second.search("opening hours") == first.search("opening hours") == [Passage("cafe.md", CAFE_PASSAGES[0])]


def test_calls_share_one_indexing_which_holds_up_no_other_folder(words, tmp_path):
    libraries, ready, slow = Libraries(), write(tmp_path / "a", {"a.md": "A"}), write(tmp_path / "b", {"b.md": "B"})
    first, embed, started, release = libraries.open(ready), words.embed, threading.Event(), threading.Event()
    words.embed = lambda text: (started.set(), release.wait(30), embed(text))[-1]
    with ThreadPoolExecutor(5) as pool:
        opened = [pool.submit(libraries.open, slow) for _ in range(4)]
        assert started.wait(10) and pool.submit(libraries.open, ready).result(10) is first
        release.set()
    assert len({future.result() for future in opened}) == 1


def test_the_folder_that_was_opened_longest_ago_is_forgotten(words, tmp_path, monkeypatch):
    monkeypatch.setattr(knowledge, "MAX_KEPT", 4)
    libraries, (a, b, c) = Libraries(), (write(tmp_path / name, {"a.md": name}) for name in "abc")
    opened = {folder: libraries.open(folder) for folder in (a, b, a, c)}
    assert libraries.open(a) is opened[a] and libraries.open(b) is not opened[b]


def test_one_long_answer_does_not_take_all_three_places(words, tmp_path):
    long = "# Card fees\n" + " ".join(f"Row {number} is here." for number in range(200))
    found = Libraries().open(write(tmp_path, {"a.md": long, "b.md": "# Card fees abroad today\nNone."}))
    assert sorted(passage.source for passage in found.search("card fees")) == ["a.md", "a.md", "b.md"]


@pytest.mark.models
def test_the_model_finds_answers_and_nothing_for_small_talk(tmp_path):
    search = Libraries().open(write(tmp_path, {"cafe.md": CAFE, "bank.txt": BANK})).search
    answers = {
        "When do you close on Saturday?": "until 2",
        "Where can I leave my car?": "behind the building",
        "Are pets allowed? \ud83d": "terrace",
        "How much is a tea?": "$2",
        "What's your routing number?": "123456789",
        "Well, you see. " * 200 + "Is there internet? Can I get on the Wi-Fi?": "password",
    }
    for question, answer in answers.items():
        assert answer in "".join(passage.text for passage in search(question)[:1]), question
    for turn in ("", "...", "Yes.", "No, thanks.", "Hello, how are you?", "My name is Anna.", "Sorry, say that again?"):
        assert search(turn) == [], turn
