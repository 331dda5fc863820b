"""What the Unicode CLDR knows of a language: its decimal mark, its months and its words for money."""

import functools
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from duplex.text.numbers import spell

if TYPE_CHECKING:
    from babel import Locale

ABBREVIATIONS = {"de": {"mio": "Millionen", "mrd": "Milliarden"}}


@dataclass(frozen=True)
class Language:
    """The defaults are for a language that is not known."""

    code: str = ""
    locale: "Locale | None" = None
    decimal_mark: str = "."
    minus: str = "-"
    months: frozenset[str] = frozenset()  # in lower case, as are the abbreviations
    abbreviations: dict[str, str] = field(default_factory=dict)  # of what follows a number
    currencies: dict[str, str] = field(default_factory=dict)  # a symbol, code or name, and its ISO code
    money_words: frozenset[str] = frozenset()  # the first and last words of currencies' names, in lower case


@functools.lru_cache(maxsize=64)
def load_language(code: str) -> Language:
    """It can take a tenth of a second, so call it before the worker needs it."""
    try:
        from babel import Locale, localedata
        from babel.numbers import get_currency_name, get_decimal_symbol
    except ImportError:
        return Language()
    if not localedata.exists(code):
        return Language()
    locale = Locale.parse(code)
    codes = list(map(str, locale.currencies))
    names = {get_currency_name(iso, count, locale): iso for iso in codes for count in (1, 2, 5)}
    symbols = {
        str(symbol): str(iso) for each in (Locale("en"), locale) for iso, symbol in each.currency_symbols.items()
    }
    currencies = {iso: iso for iso in codes} | symbols | {"$": ""}  # it may be a peso, so it has no name
    currencies |= {name: "EUR" for name, iso in names.items() if iso == "EUR"}
    wide, short = (locale.months["format"][width] for width in ("wide", "abbreviated"))
    months = {short[number].lower().rstrip("."): name for number, name in wide.items()}
    minus = spell(-1, code, "numbering").removesuffix(spell(1, code, "numbering"))
    return Language(
        code,
        locale,
        get_decimal_symbol(locale),
        minus if minus.strip().isalpha() else "-",
        frozenset([*months, *map(str.lower, wide.values())]),
        {key: name for key, name in months.items() if key != name.lower()} | ABBREVIATIONS.get(code, {}),
        currencies,
        frozenset(re.findall(r"^\w{4,}|\w{4,}$", "\n".join(names).lower(), re.MULTILINE)),
    )
