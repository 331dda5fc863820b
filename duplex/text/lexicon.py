"""A call's `pronounce` option: its own spoken forms for words and phrases."""

import re
from collections.abc import Mapping

from duplex.text.tokens import MAX_CHARACTERS, Token, Tokens

MAX_WORDS = 12  # of a phrase
MAX_SPOKEN = 2000  # characters that one token may grow to, if it holds many entries
_PART = re.compile(r"\w+")
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff]")  # Thai, Lao, Chinese and Japanese


def can_match(written: str) -> bool:
    words = written.split()
    return 1 <= len(words) <= MAX_WORDS and max(map(len, words)) <= MAX_CHARACTERS


class Lexicon:
    """Case is ignored, except by an entry in capitals: "US" must leave "us" alone. The longest phrase wins."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = {
            " ".join((written if written.isupper() else written.casefold()).split()): spoken
            for written, spoken in entries.items()
            if can_match(written)
        }
        phrases = [written.casefold().split() for written in self._entries]
        self._beginnings = {" ".join(words[:end]) for words in phrases for end in range(1, len(words))}
        self._unspaced = sorted(filter(_UNSPACED.search, self._entries), key=len, reverse=True)

    def get(self, written: str) -> str | None:
        return self._entries.get(written, self._entries.get(written.casefold()))

    def look_up(self, tokens: Tokens) -> tuple[int, str] | None:
        """How many tokens an entry covers from here, and what to say for them."""
        found, so_far = None, ""
        for index in range(MAX_WORDS if self._entries else 0):
            token = tokens[index]
            for form, ending in _forms(token):
                if (spoken := self.get(so_far + form)) is not None:
                    found = index + 1, tokens[0].opening + spoken + ending
                    break
            so_far += token.body + token.closing
            if so_far.casefold() not in self._beginnings:
                break
            so_far += " "
        return found

    def within(self, text: str) -> str:
        """`text`, with any parts of it that have entries replaced, such as the first half of "SQL-based"."""
        if not self._entries:
            return text
        for written in self._unspaced if _UNSPACED.search(text) else ():
            text = text.replace(written, self._entries[written][:MAX_CHARACTERS])[: MAX_CHARACTERS * 2]
        return _PART.sub(lambda part: (self.get(part[0]) or part[0])[:MAX_CHARACTERS], text)[:MAX_SPOKEN]


def _forms(token: Token) -> list[tuple[str, str]]:
    """What an entry might call this token, each with what is then left of it."""
    body, closing = token.body, token.closing
    forms = [(token.written, ""), (body + closing[:1], closing[1:]), (body, closing)]
    return [*forms, (body[:-2], body[-2:] + closing)] if body.endswith(("'s", "’s")) else forms
