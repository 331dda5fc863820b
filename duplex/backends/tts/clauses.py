"""Where to cut a text that is still arriving, so that speech can begin before it ends."""

import re

from duplex.text.reader import Reader, Word

MAX_CHARACTERS = 160
MAX_WORDS = 64  # emoji and the like have no spoken characters to count
MIN_WORDS = 3  # of a piece that is cut with no punctuation
_BREAK = re.compile(r"""(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)[.!?;:,。！？，；：।؟]["')”’]*(?=\s)|\n""")


def next_clause(text: str, final: bool, hurry: bool) -> int:
    """How many characters to speak next, or 0 to wait for more. In a `hurry`, whole words will do."""
    start = len(text) - len(text.lstrip())
    if found := _BREAK.search(text, start + 1, start + MAX_CHARACTERS):
        return found.end()
    if len(text) - start > MAX_CHARACTERS:
        space = text.rfind(" ", start, start + MAX_CHARACTERS)
        return space if space > start else start + MAX_CHARACTERS
    if final:
        return len(text)
    whole_words = text.rpartition(" ")[0]
    return len(whole_words) if hurry and len(whole_words.split()) >= MIN_WORDS else 0


class Clauses:
    """A reader's words, a clause at a time."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.final = False
        self._words: list[Word] = []

    def __len__(self) -> int:
        return len(self.reader) + len(self._words)

    def add(self, text: str, final: bool) -> None:
        self.reader.add(text, final)
        self.final = final

    def take(self, hurry: bool) -> list[Word]:
        """The next clause, or nothing if it is better to wait for more text."""
        text = "".join(f"{word.spoken} " for word in self._words)
        while len(self._words) < MAX_WORDS and len(text) <= MAX_CHARACTERS and (word := self.reader.next_word()):
            self._words.append(word)
            text += f"{word.spoken} "
            if not word.spoken[-1:].isalnum() and next_clause(text, final=False, hurry=False):
                break
        is_all = len(self._words) == MAX_WORDS or len(text) > MAX_CHARACTERS or (self.final and not self.reader)
        characters, clause = next_clause(text, is_all, hurry), []
        while characters > 0:
            clause.append(self._words.pop(0))
            characters -= len(clause[-1].spoken) + 1
        return clause
