"""Finds a tool's values in what was said, allowing for how a transcriber spells."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from duplex.text.numbers import cardinal

MIN_LETTERS = 3  # "M" and "in" are in many a sentence that does not mean them
ALIKE = 0.85  # "ice mocha" is "iced mocha", and "light" is not "night"
MIN_ALIKE_LETTERS = 6  # a shorter value must be exact, or plural: "think" is not "thin"
MAX_WORDS = 300  # of a text, from its end


def words_of(text: str) -> list[str]:
    """Numbers are spelt out, so that "12-ounce" and "twelve_ounce" are the same."""
    spelt = re.sub(r"[0-9]+", lambda number: f" {cardinal(number[0])} ", text)
    return re.findall(r"[^\W_]+", spelt.casefold())


def draws_on(value: str, text: str) -> bool:
    """Whether a word of the value is in the text. Its shortest words count only if it has no others."""
    words = words_of(value)
    if value.isdigit():  # a number must be there whole: 949 and 123 share "hundred"
        return f" {' '.join(words)} " in f" {' '.join(words_of(text))} "
    return not set(words_of(text)).isdisjoint([word for word in words if len(word) >= MIN_LETTERS] or words)


def is_quoted(value: str, text: str) -> bool:
    """Whether the whole value is in the text as it is written."""
    return len(value) >= MIN_LETTERS and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text, re.IGNORECASE))


def mentioned(values: Iterable[str], text: str) -> set[str]:
    """A word counts for the value that fits most of the text: "iced tea" is no mention of "tea"."""
    words, fits = words_of(text)[-MAX_WORDS:], list[tuple[float, int, int, str]]()
    for value in values:
        parts = words_of(value)
        if len(letters := "".join(parts)) < MIN_LETTERS:
            continue
        matcher = SequenceMatcher(b=letters)
        for start in range(len(words)):
            for size in range(max(1, len(parts) - 1), len(parts) + 2):  # "ice cream" may be written as one word
                matcher.set_seq1(said := "".join(words[start : start + size]))
                if len(letters) < MIN_ALIKE_LETTERS and said not in (letters, f"{letters}s"):
                    continue
                if said[0] == letters[0] and matcher.quick_ratio() >= ALIKE and (ratio := matcher.ratio()) >= ALIKE:
                    fits.append((len(letters) * ratio**4, start, start + size, value))
    found, claims = set[str](), dict[int, float]()
    for fit, start, end, value in sorted(fits, reverse=True):
        if all(claims.get(at, fit) == fit for at in range(start, end)):
            claims |= dict.fromkeys(range(start, end), fit)
            found.add(value)
    return found
