"""Reads a caller's answer for its digits, or for a yes or a no. Number words count only in English."""

import itertools
import re
import unicodedata

from duplex.text.numbers import cardinal
from duplex.turns.words import is_question

NUMBERS = {cardinal(str(value)): value for value in (*range(20), *range(20, 100, 10))}
SOUND_ALIKE = {"oh": 0, "o": 0, "nought": 0, "won": 1, "to": 2, "too": 2, "for": 4, "ate": 8}
REPEATS, ZEROS = {"double": 2, "triple": 3}, {"hundred": 2, "thousand": 3}
HESITATIONS = {"um", "uh", "er", "and", "then", "dash"}
STARTS_AGAIN = re.compile(r".*\b(sorry|no|i mean|start (again|over))\b", re.DOTALL)

YES = (
    r"y[ae]+h|yes|y[eu]p|sure|ok|okay|all ?right|right|correct|absolutely|definitely|certainly|of course|confirm(ed)?"
    r"|go ahead|do (it|that)|please do|i (do|would|agree|confirm)"
    r"|(that's|that is|that would be|sounds) (fine|good|great)"
    r"|ja|sí|si|sì|oui|sim|tak|да|はい|是的?|对|हाँ|हां"
)
NO = (
    r"no(?! problem| worries)|nope|nah|not|never|\w+n't|cancel|stop|wait|wrong|incorrect|but|instead"
    r"|nein|non|não|nej|nie|нет|いいえ|不是?|नहीं"
)
COURTESIES = (
    r"please|thanks|thank you|u+[hm]+|oh|well|that's|that is|it is|sir|ma'am|no (problem|worries)"
    r"|bitte|danke|por favor|gracias|merci|s'il vous plaît|grazie"
)


def _words(text: str) -> list[str]:
    """Without marks between them. A vowel sign is part of its word, though `\\w` does not match one."""
    text = text.casefold().replace("’", "'")
    return "".join(" " if unicodedata.category(char)[0] in "PS" and char != "'" else char for char in text).split()


def yes_or_no(text: str) -> bool | None:
    """A yes has nothing else in it, since "yes, to six hundred" is not a yes to five. None if it is neither."""
    words = "".join(f"{word} " for word in _words(text)[:30])
    if re.search(rf"(^| )({NO}) ", words):
        return False
    agrees = re.fullmatch(rf"(({YES}|{COURTESIES}) )*+", words) and re.search(rf"(^| )({YES}) ", words)
    return True if agrees and not is_question(text) else None


def digits_after(earlier: str, text: str) -> str:
    """The digits so far, now that `text` has been said too. "Sorry" or "no" begins them again."""
    if correction := STARTS_AGAIN.match(text := text.casefold()):
        earlier, text = "", text[correction.end() :]
    words = [word for word in _words(re.sub(r"(\d+)", r" \1 ", text)) if word not in HESITATIONS]
    runs = [(is_number, list(run)) for is_number, run in itertools.groupby(words, _may_be_number)]
    numbers = [run for is_number, run in runs if is_number]
    numbers = [run for run in numbers if not set(run) <= SOUND_ALIKE.keys()]  # "Oh." is no zero
    return earlier + "".join(map(_read, numbers if len(runs) == 1 else map(_within_sentence, numbers)))


def _may_be_number(word: str) -> bool:
    return word.isdecimal() or any(word in table for table in (NUMBERS, SOUND_ALIKE, REPEATS, ZEROS))


def _within_sentence(run: list[str]) -> list[str]:
    """Not the "one" of "one moment", nor the "for" of "it's for 1234"."""
    run = list(itertools.dropwhile(lambda word: word in ("to", "too", "for"), run))
    return [] if run == ["one"] else run


def _read(run: list[str]) -> str:
    digits, times, room = "", 1, 0  # `room` is the zeros at the end that the next number may fill: twenty, one
    for word, following in itertools.pairwise([*run, ""]):
        if word in REPEATS:
            times = REPEATS[word]
        elif word in ZEROS:
            digits, room = digits + "0" * ZEROS[word], ZEROS[word]
        elif word.isdecimal():
            numeral = "".join(str(int(char)) for char in word)
            digits, times, room = digits + numeral[0] * times + numeral[1:], 1, 0
        else:
            number = str((NUMBERS | SOUND_ALIKE)[word])
            fills = number != "0" and times == 1 and len(number) <= room - ZEROS.get(following, 0)
            digits = (digits[: -len(number)] if fills else digits) + number * times
            times, room = 1, int(int(number) >= 20)
    return digits
