"""Where to cut a text that is still arriving, so that speech can begin before it ends."""

import re

MOST_CHARACTERS = 160
FEWEST_WORDS = 3  # of a piece that is cut with no punctuation
_BREAK = re.compile(r"""(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)[.!?;:,]["')”’]*(?=\s)|\n""")


def next_clause(text: str, final: bool, hurry: bool) -> int:
    """How many characters to speak next, or 0 to wait for more. In a `hurry`, whole words will do."""
    start = len(text) - len(text.lstrip())
    if found := _BREAK.search(text, start + 1, start + MOST_CHARACTERS):
        return found.end()
    if len(text) - start > MOST_CHARACTERS:
        space = text.rfind(" ", start, start + MOST_CHARACTERS)
        return space if space > start else start + MOST_CHARACTERS
    if final:
        return len(text)
    whole_words = text.rpartition(" ")[0]
    return len(whole_words) if hurry and len(whole_words.split()) >= FEWEST_WORDS else 0
