"""English numbers in words, by the Unicode CLDR's rules."""

import functools
from typing import Any

MAX_DIGITS = 15  # beyond the trillions, digits are easier to follow
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@functools.cache
def load_rules() -> Any:
    """It takes a tenth of a second, so call it before the worker starts."""
    try:
        from unicode_rbnf import RbnfEngine
    except ImportError:  # `duplex check` runs without it; the voice then gets the figures
        return None
    return RbnfEngine.for_language("en")


@functools.lru_cache(maxsize=4096)
def _spell(number: int, rules: str) -> str:
    engine = load_rules()
    return str(engine.format_number(number, ruleset_names=[rules]).text if engine else number)


def digits(text: str) -> str:
    return " ".join(_DIGITS[int(digit)] for digit in text)


def cardinal(text: str) -> str:
    """`text` may have commas between its thousands, and decimals."""
    whole, point, decimals = text.replace(",", "").partition(".")
    words = digits(whole) if len(whole) > MAX_DIGITS else _spell(int(whole), "spellout-cardinal") if whole else ""
    return f"{words} point {digits(decimals)}".strip() if point else words


def ordinal(text: str) -> str:
    return _spell(int(text.replace(",", "")), "spellout-ordinal")


def year(text: str) -> str:
    return _spell(int(text), "spellout-numbering-year") if len(text) > 2 else pair(text)


def pair(text: str) -> str:
    """Two digits, as in minutes: "oh five", "forty-five"."""
    return f"oh {digits(text[1])}" if text[0] == "0" else cardinal(text)
