"""The step between a script and a voice: written text goes in, in any pieces, and spoken words come out."""

import re
from collections import deque
from typing import NamedTuple

from duplex.options import SessionOptions
from duplex.text import english, other_languages
from duplex.text.lexicon import Lexicon
from duplex.text.locales import Language, load_language
from duplex.text.tokens import MAX_CHARACTERS, NOTHING, MoreTextNeeded, Tokens

_SPOKEN_WORD = re.compile(rf"\S{{1,{MAX_CHARACTERS}}}")
_OTHER_SCRIPT = re.compile("[\u0370-\u1dff\u2e80-\ud7ff]{2}")


class Word(NamedTuple):
    """Joined, the `written` parts are the text itself, with one space before each word.

    `$5` is Word("five", "") and Word("dollars", " $5"), so that a transcript which an interruption cuts short
    claims no number that was only half said. An emoji is a Word with nothing `spoken`.
    """

    spoken: str
    written: str

    @property
    def is_audible(self) -> bool:
        """Otherwise it is at most punctuation, as is left of "😊!"."""
        return bool(self.spoken.strip(".,;:!?…—"))


class Reader:
    """It reads only when it is asked for a word, so a long text costs no single step much."""

    def __init__(self, options: SessionOptions, voice_language: str | None = None) -> None:
        self.configure(options, voice_language)
        self._texts: deque[Tokens] = deque()  # no rule looks from one into the next
        self._words: deque[Word] = deque()
        self._characters = 0

    def configure(self, options: SessionOptions, voice_language: str | None = None) -> None:
        """The text is taken to be in the call's language, or else in the voice's, or else in English."""
        language = None if options.language == "auto" else options.language
        self._language = language or voice_language or "en"
        self._lexicon = Lexicon(options.pronounce)

    def __len__(self) -> int:
        """Roughly how many characters are left."""
        return self._characters + len(self._words)

    def add(self, text: str, final: bool) -> None:
        if not self._texts or self._texts[-1].final:
            if final and not text.strip():
                return
            self._texts.append(Tokens())
        tokens = self._texts[-1]
        self._characters -= tokens.characters
        tokens.add(text, final)
        self._characters += tokens.characters

    def next_word(self) -> Word | None:
        """None if there is no more, or if what is left depends on text that has yet to come."""
        try:
            while self._texts and not self._words:
                if self._texts[0][0] is NOTHING:
                    self._texts.popleft()
                else:
                    self._read(self._texts[0])
        except MoreTextNeeded:
            return None
        return self._words.popleft() if self._words else None

    def _read(self, tokens: Tokens) -> None:
        entry = None if tokens[0].rewritten else self._lexicon.look_up(tokens)  # it was looked up as it was written
        count, spoken = entry or self._by_rule(tokens)
        if spoken[-1:].isalnum():
            spoken += _pause_after(tokens, count - 1)
        written = ""
        for _ in range(count):
            written += " " * tokens[0].spaced + tokens[0].written
            self._characters -= tokens[0].size
            tokens.advance()
        *first, last = _SPOKEN_WORD.findall(spoken) or [""]
        self._words += [*(Word(word, "") for word in first), Word(last, written)]

    def _by_rule(self, tokens: Tokens) -> tuple[int, str]:
        token = tokens[0]
        if token.is_line_marker and tokens[1] is not NOTHING:
            return 1, ""
        if not token.body:
            return 1, "".join(mark for mark in token.closing if mark in ".!?,…")[:3]
        is_english = self._language == "en"
        if is_english and not _OTHER_SCRIPT.search(f"{tokens[-1].body} {token.body}"):
            return 1, token.opening + english.read(tokens, self._lexicon).strip()
        count, spoken = other_languages.read(tokens, Language() if is_english else load_language(self._language))
        return count, token.opening + self._lexicon.within(spoken).strip()


def _pause_after(tokens: Tokens, index: int) -> str:
    """The punctuation that layout stands for: headings, list items and table cells have none of their own."""
    token = tokens[index]
    if token.ends_line:
        return "" if tokens[index + 1].written[:1].islower() else "."
    return "," if tokens.in_table and tokens[index + 1].written == "|" else ""
