"""Numbers in words, by the Unicode CLDR's rules. Only `spell` knows other languages than English."""

import contextlib
import functools
from typing import Any

MAX_DIGITS = 15  # beyond the trillions, digits are easier to follow
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@functools.lru_cache(maxsize=64)
def _rules(language: str) -> Any:
    try:
        from unicode_rbnf import RbnfEngine

        return RbnfEngine.for_language(language)
    except (ImportError, ValueError):  # `duplex check` runs without it, and it lacks some languages
        return None


def load_rules() -> None:
    """It takes a tenth of a second, so call it before the worker starts."""
    _rules("en")


@functools.lru_cache(maxsize=4096)
def spell(number: int, language: str, *forms: str) -> str:
    """In the first of `forms` that the language has. If it has none, the voice gets the figures."""
    engine = _rules(language)
    names = [name for form in forms if engine and (name := f"spellout-{form}") in engine.rulesets]
    if names:
        from unicode_rbnf.engine import NoRuleForNumberError

        with contextlib.suppress(NoRuleForNumberError):
            return str(engine.format_number(number, ruleset_names=names[:1]).text)
    return str(number)


def digits(text: str) -> str:
    return " ".join(_DIGITS[int(digit)] for digit in text)


def cardinal(text: str) -> str:
    """`text` may have commas between its thousands, and decimals."""
    whole, point, decimals = text.replace(",", "").partition(".")
    words = digits(whole) if len(whole) > MAX_DIGITS else spell(int(whole), "en", "cardinal") if whole else ""
    return f"{words} point {digits(decimals)}".strip() if point else words


def ordinal(text: str) -> str:
    return spell(int(text.replace(",", "")), "en", "ordinal")


def year(text: str) -> str:
    return spell(int(text), "en", "numbering-year") if len(text) > 2 else pair(text)


def pair(text: str) -> str:
    """Two digits, as in minutes: "oh five", "forty-five"."""
    return f"oh {digits(text[1])}" if text[0] == "0" else cardinal(text)
