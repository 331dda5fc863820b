"""How English reads a token that has figures in it. Each rule returns None if the token is not its kind."""

import re
from collections.abc import Callable

from duplex.text import english_tables as tables
from duplex.text.amounts import MINUS, amount_at
from duplex.text.any_language import dialled_groups, dialling_goes_on, in_groups
from duplex.text.english_codes import follows_label, is_code
from duplex.text.english_tables import Noun
from duplex.text.numbers import MAX_DIGITS, cardinal, digits, ordinal, pair, year
from duplex.text.tokens import Tokens

NUMBER = r"(?:[0-9]{1,3}(?:,[0-9]{2,3})*,[0-9]{3}(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
_CURRENCY = "|".join(map(re.escape, sorted(tables.CURRENCIES, key=len, reverse=True)))
AMOUNT = re.compile(
    rf"(?P<sign>[{''.join(tables.SIGNS)}]?)(?P<currency>{_CURRENCY})?(?P<number>{NUMBER})(?P<suffix>[^0-9]*)"
)
MERIDIEM = re.compile(r"([ap])\.?m", re.IGNORECASE)
_TIME = re.compile(r"([01]?[0-9]|2[0-4])(?:[:.]([0-5][0-9])(?::([0-5][0-9]))?)?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_DATE = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})")
_TIMESTAMP = re.compile(r"([-0-9]{10})T([:0-9]{5,8})Z?")
_DAY = re.compile(r"(0?[1-9]|[12][0-9]|3[01])(?:st|nd|rd|th)?")
_PLURAL = re.compile("[a-z]{2,}[^aiu]s")
_DATE_CUES = ("on", "by", "until", "till", "due", "from", "since", "before", "after")
_RANGE_WITH_COMMAS = re.compile(r"\W?[0-9]+,[0-9]{2}[-–]\W?[0-9]+,[0-9]{2}\W?")
_EXPIRY = re.compile(r"\b(?:exp\b|expir|(?:valid|good) (?:thr|until|till|to|from))")
_CARD = re.compile(r"\b(?:cards?|visa|mastercard|amex|debit|cvv|cvc)\b")

Rule = Callable[[str, Tokens], str | None]


def read_figures(body: str, tokens: Tokens) -> str | None:
    names: tuple[Rule, ...] = (_date, _expiry, _day, _time, _dialled, _named)
    quantities: tuple[Rule, ...] = (_range, _fraction, _ordinal, _shapes, _integer, _amount)
    return next((spoken for rule in (*names, *quantities) if (spoken := rule(body, tokens))), None)


# Dates and times


def _date(body: str, tokens: Tokens) -> str | None:
    if stamp := _TIMESTAMP.fullmatch(body):
        date, time = _date(stamp[1], tokens), _time(stamp[2], tokens)
        return date and time and f"{date} at {time}{' UTC' * body.endswith('Z')}"
    if not (found := _DATE.fullmatch(body)):
        return None
    first, separator, second, third = found.groups()
    if len(first) == 4:
        the_year, month, day = first, second, third
    elif len(third) == 4 or (len(third) == 2 and separator == "/"):
        day_first = int(first) > 12 or (separator == "." and int(second) <= 12)
        the_year, month, day = (third, second, first) if day_first else (third, first, second)
    else:
        return None
    date = _month_and_day(month, day)
    return date and f"{date} {year(the_year)}"


def _month_and_day(month: str, day: str) -> str | None:
    return f"{tables.MONTHS[int(month) - 1]} {ordinal(day)}" if 1 <= int(month) <= 12 and 1 <= int(day) <= 31 else None


def _expiry(body: str, tokens: Tokens) -> str | None:
    """On a card, "09/28" is a month and a year. Anything else may expire on a day, so it is read as it is written."""
    found = re.fullmatch(r"(0?[1-9]|1[0-2])[-/]([0-9]{2})", body)
    if not found or not _EXPIRY.search(so_far := tokens.so_far.lower()) or _is_measured(tokens):
        return None
    if _CARD.search(so_far) and int(found[2]) >= 20:
        return f"{tables.MONTHS[int(found[1]) - 1]} {year('20' + found[2])}"
    return _as_written(*found.groups()) if "/" in body else None


def _as_written(top: str, bottom: str) -> str:
    return " slash ".join(pair(part) if len(part) == 2 else cardinal(part) for part in (top, bottom))


def follows_month(tokens: Tokens) -> bool:
    return tokens[-1].body in tables.MONTH_NAMES and tokens[-1].closing in ("", "." * (len(tokens[-1].body) <= 4))


def _day(body: str, tokens: Tokens) -> str | None:
    if not (day := _DAY.fullmatch(body)) or _is_measured(tokens):
        return None
    if follows_month(tokens):
        return ordinal(day[1])
    if tokens.after in tables.MONTH_NAMES:
        return f"{'the ' * (tokens.before.lower() != 'the')}{ordinal(day[1])} of"
    return None


def _time(body: str, tokens: Tokens) -> str | None:
    if not (found := _TIME.fullmatch(body)):
        return None
    hours, minutes, seconds, meridiem = found.groups()
    has_meridiem = meridiem or (minutes and MERIDIEM.fullmatch(tokens.after))
    if not has_meridiem and ":" not in body:
        return None
    words = [cardinal(hours)]
    if minutes and minutes != "00":
        words.append(pair(minutes))
    elif not has_meridiem:
        words.append("o'clock" if 1 <= int(hours) <= 12 else "hundred")
    if seconds and seconds != "00":
        words.append(f"and {cardinal(seconds)} second{'s' * (seconds != '01')}")
    return " ".join([*words, f"{meridiem.upper()}M"] if meridiem else words)


# Digits that name something


def _dialled(body: str, tokens: Tokens) -> str | None:
    if re.fullmatch(r"v?[0-9]{1,3}(\.[0-9]{1,3}){2,}", body):  # an IP address or a version
        separator, parts = " dot " if body.count(".") == 3 else " point ", body.removeprefix("v").split(".")
        return "version " * body.startswith("v") + separator.join(map(figures, parts))
    if body != tokens[0].body or not (groups := dialled_groups(tokens)) or (body.isdigit() and _is_measured(tokens)):
        return None
    return "plus " * body.startswith("+") + ", ".join(map(digits, groups)) + "," * dialling_goes_on(tokens)


def spelled_out(text: str) -> str:
    return ", ".join(map(digits, in_groups(text)))


def figures(text: str) -> str:
    """Digits with nothing to say what they are, such as those in "B12" or "XK4471"."""
    return cardinal(text) if len(text) <= 3 and text[0] != "0" else spelled_out(text)


def _named(body: str, tokens: Tokens) -> str | None:
    """Digits that the words before them call a code, whether whole or in groups such as "20-45-67" or "482 913"."""
    if not re.fullmatch("[0-9]+(?:-[0-9]+)*", body) or not is_code(tokens) or _is_measured(tokens):
        return None
    if re.match("[0-9]-", body) or (len(body) < 3 and _PLURAL.fullmatch(tokens.after)):
        return None  # "digits 1-9", "the code is 12 digits long"
    return ", ".join(map(spelled_out, body.split("-"))) + "," * dialling_goes_on(tokens)


def _is_measured(tokens: Tokens) -> bool:
    """Whether a unit or a currency stands beside the number."""
    after = tokens.after
    if tokens.before in tables.CURRENCIES or after in tables.CURRENCIES:
        return True
    return unit_after_space(after) is not None or after in _PLURALS


_MONEY_WORDS = {noun.many.split()[-1] for noun in tables.CURRENCIES.values()} | {"kr", "zł"}
_PLURALS = {noun.many for noun in tables.UNITS.values()} | _MONEY_WORDS | {"people", "days", "times", "cents"}


def _integer(body: str, tokens: Tokens) -> str | None:
    if not (body.isascii() and body.isdigit()) or _is_measured(tokens):
        return None
    counts_things = body.endswith("00") or _PLURAL.fullmatch(tokens.after)  # "order 250 boxes"
    is_named = body == "911" or (len(body) >= 3 and not counts_things and follows_label(tokens))
    is_zip_code = len(body) == 5 and re.fullmatch("[A-Z]{2}", tokens.before)
    if is_named or is_zip_code or (body[0] == "0" and len(body) > 1):
        return spelled_out(body)
    is_house_number = len(body) == 4 and tokens.after.istitle()
    return year(body) if is_house_number or (len(body) == 4 and 1000 < int(body) < 2100) else None


# Quantities


def _range(body: str, tokens: Tokens) -> str | None:
    low, *others = re.split(r"(?<=.)[-–—]", body, maxsplit=int(body[0] in MINUS))
    if len(others) != 1 or not (high := others[0]):
        return None
    if follows_month(tokens) and all(days := [_day(low, tokens), _day(high, tokens)]):
        return f"{days[0]} to {days[1]}"
    if re.fullmatch(r"[12][0-9]{3}[-–][0-9]{2}(?:[0-9]{2})?", body) and not _is_measured(tokens):
        return f"{year(low)} to {year(high)}"
    first, second = AMOUNT.fullmatch(low), AMOUNT.fullmatch(high)
    if (
        first and second and first["currency"] and "." not in body and not first["sign"]
    ):  # say the currency once, at the end
        scale = tables.SCALES.get(first["suffix"], "")
        last = _amount(f"{first['currency']}{second['number']}{second['suffix']}", tokens)
        return last and f"{cardinal(first['number'])} {scale} to {last}"
    ends = [_time(end, tokens) or _ordinal(end, tokens) or _amount(end, tokens) for end in (low, high)]
    return f"{ends[0]} to {ends[1]}" if all(ends) and not re.match("0[0-9]+$", high) else None


def _fraction(body: str, tokens: Tokens) -> str | None:
    if body[0] in MINUS:
        return (spoken := _fraction(body.lstrip(MINUS), tokens)) and f"minus {spoken}"
    whole, body = (body[:-1], tables.FRACTIONS[body[-1]]) if body[-1] in tables.FRACTIONS else ("", body)
    if not (found := re.fullmatch(r"([0-9]{1,3}(?:\.[0-9])?)/([0-9]{1,4})", body)) or whole.strip("0123456789"):
        return None
    top, bottom = found.groups()
    is_cued = tokens.before.lower() in _DATE_CUES or tokens[-1].body in tables.DAY_NAMES
    is_padded = "0" in (top[0], bottom[0])
    if "." in top or (bottom in ("10", "100") and not (is_cued or is_padded)):
        return f"{cardinal(top)} out of {cardinal(bottom)}"
    if len(bottom) == 4 and 1 <= int(top) <= 12 and bottom[:2] in ("19", "20"):
        return f"{tables.MONTHS[int(top) - 1]} {year(bottom)}"
    is_proper = 0 < int(top) < int(bottom) and (int(bottom) <= 8 or (bottom in ("16", "32") and int(top) % 2 == 1))
    may_be_date = "/" in tokens[0].body and (is_cued or is_padded or (not is_proper and int(bottom) > 12))
    if may_be_date and (date := _month_and_day(top, bottom)):
        return date if is_cued else _as_written(top, bottom)
    if not is_proper:
        return f"{cardinal(top)} {'out of' if top == bottom == '5' else 'over'} {cardinal(bottom)}"
    part = {"2": "half", "4": "quarter"}.get(bottom) or ordinal(bottom)
    words = f"{cardinal(top)} {part}{'s' * (top != '1')}"
    if whole or tokens.before.isdigit():
        return f"{whole and cardinal(whole)} and {'a half' if part == 'half' else words}"
    return words


def _ordinal(body: str, tokens: Tokens) -> str | None:
    found = re.fullmatch(r"([0-9][0-9,]*)(?:st|nd|rd|th)", body, re.IGNORECASE)
    return ordinal(found[1]) if found and len(found[1]) <= MAX_DIGITS else None


def _shapes(body: str, tokens: Tokens) -> str | None:
    if found := re.fullmatch(r"((?:[12][0-9])?[0-9]0)['’]?s", body):  # a decade
        return re.sub("y$", "ie", year(found[1])) + "s"
    if found := re.fullmatch(r"([0-9])['’′]([0-9]{1,2})″?", body):
        return f"{cardinal(found[1])} foot {cardinal(found[2])}"
    if found := re.fullmatch(r"([0-9]{1,3}):([0-9]{1,3})", body):
        return f"{cardinal(found[1])} to {cardinal(found[2])}"
    if re.fullmatch(rf"(?:{NUMBER})(?:[x×](?:{NUMBER}))+", body) and not body.startswith("0x"):
        return " by ".join(map(cardinal, re.split("[x×]", body)))
    if found := re.fullmatch(r"#([0-9]+)", body):
        return f"{'number ' * (tokens.before.lower() not in ('number', 'no'))}{figures(found[1])}"
    return None


def unit(text: str) -> Noun | None:
    """Such as "kg", "m²" or "km/h"."""
    top, slash, bottom = text.partition("/")
    noun = tables.UNITS.get(top.rstrip("²³"))
    if noun and top[-1] in tables.POWERS:
        noun = Noun(*(f"{tables.POWERS[top[-1]]} {form}" for form in noun))
    if noun and slash:
        return Noun(*(f"{form} {_per(bottom)}" for form in noun)) if bottom.rstrip("²³").isalpha() else None
    return noun


def unit_after_space(text: str) -> Noun | None:
    return None if text in tables.WORDS_TOO else unit(text)


def _per(text: str) -> str:
    noun = tables.UNITS.get(text.rstrip("²³"))
    return f"per {noun.one if noun else text.rstrip('²³')}{' squared' * text.endswith('²')}"


def counted(noun: Noun, number: str, before: str) -> str:
    """The singular is for "1 kg", and for "a 5 kg bag"."""
    return noun.one if number == "1" or before.lower() in ("a", "an") else noun.many


def currency_at(tokens: Tokens, index: int) -> Noun | None:
    """The currency that is written before this token's number: "$5" or "USD 5"."""
    if not (amount := AMOUNT.match(tokens[index].body)):
        return None
    code = amount["currency"] or (tokens[index - 1].body if tokens[index - 1].closing in ("", ".") else "")
    is_spent = not amount["currency"] and tokens[index - 2].body[-1:].isdigit() and not tokens[index - 2].closing
    return None if is_spent else tables.CURRENCIES.get(code)


def is_scale(text: str) -> bool:
    return text.lower() in tables.SCALES.values() or text in ("bn", "mn")


def standardise(tokens: Tokens) -> None:
    """Rewrite an amount such as "$-7.25", "49,90 EUR" or "€1 250" in the one form that the rules know."""
    if tokens[0].rewritten:
        return
    if _RANGE_WITH_COMMAS.fullmatch(tokens[0].body):
        return tokens.merge(1, tokens[0].body.replace(",", "."))
    if not (amount := amount_at(tokens, tables.CURRENCIES, ".")):
        return
    if amount.length > 1 and amount.currency and amount.following in _PLURALS:  # "$5 365 days a year"
        return
    if amount.length == 1 and (found := AMOUNT.fullmatch(tokens[0].body)) and found["suffix"] == amount.suffix:
        return
    nouns = (amount.currency, amount.suffix.partition("/")[0], amount.following)
    is_money = any(noun in tables.CURRENCIES or noun in _MONEY_WORDS for noun in nouns)
    is_quantity = amount.sign == "-" or any(unit_after_space(noun) or is_scale(noun) for noun in nouns)
    if is_money or (is_quantity and amount.length == 1):  # "2 500 mg tablets" has two numbers
        number = f"{amount.whole}.{amount.decimals}".rstrip(".")
        tokens.merge(amount.length, amount.sign + amount.currency + number + amount.suffix)


def _amount(body: str, tokens: Tokens) -> str | None:
    if not (found := AMOUNT.fullmatch(body)):
        return None
    sign, code, number, suffix = found.groups()
    suffix, _, per = suffix.partition("/") if not unit(suffix.removesuffix("+")) else (suffix, "", "")
    suffix, plus = suffix.removesuffix("+"), "plus" * suffix.endswith("+")
    is_whole = body == tokens[0].body  # the end of a range leaves a currency beside it to be read as a word
    currency = tables.CURRENCIES.get(code) or (currency_at(tokens, 0) if is_whole else None)
    if per and not per.isalpha():
        return None
    if currency and suffix in tables.SCALES:
        words = f"{cardinal(number)} {tables.SCALES[suffix]} {currency.many}"
    elif currency and not suffix and is_scale(tokens.after):  # the currency comes after that word
        words = cardinal(number)
    elif currency := currency if currency and not suffix else tables.CURRENCIES.get(suffix or tokens.after * is_whole):
        words = _money(number, currency, tokens.before)
    elif code:
        return None
    elif noun := unit(suffix):
        words = f"{cardinal(number)} {counted(noun, number, tokens.before)}"
    elif suffix in ("K", "M", "B") and "." not in number:  # "2M" may be a flat, a size or two million
        words = f"{cardinal(number)} {suffix}"
    elif suffix in ("", "x", "bn") or (suffix in ("k", "K", "M", "B") and "." in number):
        words = f"{cardinal(number)} {'times' if suffix == 'x' else tables.SCALES.get(suffix, '')}"
    else:
        return None
    return " ".join(filter(None, (tables.SIGNS.get(sign), words.strip(), plus, per and _per(per))))


def _money(number: str, currency: Noun, before: str) -> str:
    whole, _, decimals = number.replace(",", "").partition(".")
    hundredth = tables.HUNDREDTHS.get(currency.one.split()[-1])
    if decimals.strip("0") and (len(decimals) > 2 or not hundredth):
        return f"{cardinal(number)} {currency.many}"
    whole, cents = whole.lstrip("0"), decimals.ljust(2, "0").lstrip("0")
    parts = [f"{cardinal(whole or '0')} {counted(currency, whole, before)}"] if whole or not cents else []
    if cents and hundredth:
        parts.append(f"{cardinal(cents)} {counted(hundredth, cents, before)}")
    return " and ".join(parts)
