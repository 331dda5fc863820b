"""Numbers outside English. Voices read a plain number well, so only the forms that they get wrong are rewritten."""

import datetime
import re

from duplex.text import any_language
from duplex.text.amounts import MINUS, Amount, amount_at, split_number
from duplex.text.any_language import MIN_DIGITS, dialled_groups, is_in_iban, spaced_out
from duplex.text.locales import Language
from duplex.text.numbers import MAX_DIGITS, spell
from duplex.text.tokens import Tokens

# The languages whose amounts are spelt, and what each says between a currency and its hundredths.
BEFORE_CENTS = {"de": "", "es": "con", "fr": "", "it": "e", "nl": "", "pl": "", "pt": "e", "sv": "och"}
ORDINAL_ENDINGS = {
    **dict.fromkeys(("es", "it", "pt"), (("º", "masculine"), ("ª", "feminine"), ("er", "masculine-adjective"))),
    "fr": (("er|e|ème", "masculine"), ("re|ère", "feminine")),
}
# Stems, in the languages above. After the first kind digits are a code, and after the second long ones may be.
_CODE_LABEL = re.compile(
    r"(?:c[oó]d(?:e|igo|ice)|kod(?:en)?|\bpin|ziffern|d[ií]gitos|chiffres|cifre|cyfry|siffror\w*|postleitzahl)\b"
    r"|\b(?:[ck]art\w+|tarjeta|kort\w*) (?:\w+ )?(?:ende|termin|kończ|slutar|eindig)"
)
_NUMBER_LABEL = re.compile(r"n[uú]mm?[eé]r|\bnr\b|\bt[eé]l[eé.:]|llam|appel|\bruf|\bligu|\bring|dzwo|chiam|\bbel\b")
_SCALE = re.compile(r"mil|mila|mille|(?:[mb]il[lhji]\w*[oóõöa]\w+|mio|mrd|ml[nd]|tys\w*|tausend|tusen)", re.IGNORECASE)
# After a letter, a digit or a counter such as 日, a hyphen joins a code or a range.
_SIGN_IN_WORD = re.compile(rf"(?<![{MINUS}0-9A-Za-zÀ-ԯ%.)€$年月日時时点分円元])[{MINUS}](?=[$€£¥￥]?[0-9])")
_GERMAN_ARTICLE = re.compile(r"\b(?:am|im|vom|zum|zur|beim|de[mnrs]|die|das|(?:ihr|unser|[dms]?ein)(?:e[mnr]?)?)$")
_GERMAN_PREPOSITION = re.compile(r"\b(?:a[bmn]|auf|aus|bei|bis|in|mit|nach|seit|vo[mn]|zum?|und|oder)(?: der| \w+,)?$")


def read(tokens: Tokens, language: Language) -> tuple[int, str]:
    """How many tokens it has read, and what to say for them, with their closing punctuation."""
    if spoken := _ordinal_with_stop(tokens, language) or _abbreviation(tokens, language):
        return 1, spoken
    body = tokens[0].body
    spoken = _date(tokens, language) or _ordinal(body, language) or _code(tokens) or _sign(tokens, language)
    found = (1, spoken) if spoken else _time(tokens, language) or _amount(tokens, language)
    length, spoken = found or (1, _within_words(any_language.read(tokens), language))
    return length, spoken + tokens[length - 1].closing


def _ordinal_with_stop(tokens: Tokens, language: Language) -> str | None:
    """The stop in "am 3. Oktober", "im 2. Stock" or "am 3.10." ends no sentence."""
    token = tokens[0]
    if not re.fullmatch(r"[0-9]{1,3}(?:\.[01]?[0-9]|\.?[-–][0-9]{1,2})?", token.body) or token.closing[:1] != ".":
        return None
    following = "" if token.ends_line or token.closing != "." else tokens[1].body
    is_ordinal = following.lower() in language.months and (following.islower() or language.code == "de")
    if language.code == "de":
        so_far = tokens.so_far.lower()
        names_a_digit = tokens.before == "die" and (not following or re.search("drück|wähl", so_far))
        is_ordinal |= following.islower() and not token.opens_line
        is_ordinal |= bool(_GERMAN_ARTICLE.search(so_far)) and not names_a_digit  # "Drücken Sie die 1."
    if not is_ordinal:
        return None
    parts = [_day(int(part), tokens, language) for part in re.findall("[0-9]+", token.body)]
    joint = " bis " if language.code == "de" and re.search("[-–]", token.body) else " "
    return joint.join(parts) + ("" if following else token.closing[1:] or ".")


def _abbreviation(tokens: Tokens, language: Language) -> str | None:
    """As in "3. Okt. 2027" or "2,5 Mio. Euro"."""
    word = language.abbreviations.get(tokens[0].body.lower())
    if not word or tokens[0].closing != "." or not tokens[-1].body[-1:].isdigit():
        return None
    following = "" if tokens[0].ends_line else tokens[1].body
    goes_on = following.islower() or following[:1].isdigit() or following in language.currencies
    return word + "." * (not goes_on)


def _day(number: int, tokens: Tokens, language: Language) -> str:
    """An ordinal. In German, the words before it decide its ending."""
    if language.code != "de":
        return spell(number, language.code, "ordinal-common", "ordinal-neuter", "ordinal-masculine", "ordinal")
    so_far = tokens.so_far.lower()
    if _GERMAN_PREPOSITION.search(so_far):
        return spell(number, "de", "ordinal-n")
    article = found[0] if (found := _GERMAN_ARTICLE.search(so_far)) else ""
    if article in ("der", "das") or article.endswith("e"):
        return spell(number, "de", "ordinal")
    return spell(number, "de", "ordinal-r" if re.fullmatch("|ihr|unser|.?ein", article) else "ordinal-n")


def _ordinal(body: str, language: Language) -> str | None:
    for ending, form in ORDINAL_ENDINGS.get(language.code, ()):
        if found := re.fullmatch(rf"([0-9]{{1,3}})\.?(?:{ending})", body):
            return spell(int(found[1]), language.code, f"ordinal-{form}")
    return None


def _date(tokens: Tokens, language: Language) -> str | None:
    """These languages all write the day before the month, unless the year comes first."""
    found = re.fullmatch(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})", tokens[0].body)
    if not found or language.code not in BEFORE_CENTS or 4 not in (len(found[1]), len(found[4])):
        return None
    from babel.dates import format_date

    year, month, day = map(int, found.group(1, 3, 4) if len(found[1]) == 4 else found.group(4, 3, 1))
    try:
        text = format_date(datetime.date(year, month, day), "long", language.locale)
    except ValueError:
        return None
    if language.code in ("de", "sv") or (language.code in ("fr", "it", "pt") and day == 1):
        return f"{_day(day, tokens, language)} {text.partition(' ')[2]}"
    return text


def _time(tokens: Tokens, language: Language) -> tuple[int, str] | None:
    if not (found := re.fullmatch(r"([01]?[0-9]|2[0-4])([:.h])([0-5][0-9])?", tokens[0].body)):
        return None
    hours, minutes = int(found[1]), (found[3] or "").lstrip("0")
    if language.code == "de" and tokens.after == "Uhr":
        return 2, f"{spell(hours, 'de', 'cardinal-masculine')} Uhr {minutes}".strip()
    if language.code == "fr" and found[2] == "h":
        return 1, f"{spell(hours, 'fr', 'cardinal-feminine')} heure{'s' * (hours > 1)} {minutes}".strip()
    return None


def _code(tokens: Tokens) -> str | None:
    body = tokens[0].body
    if is_in_iban(tokens):
        return spaced_out(body) + "," * any_language.iban_goes_on(tokens)
    if re.fullmatch("[A-Z]{2}[0-9]{2}[A-Z0-9]*", body):
        return spaced_out(body)
    return ", ".join(body.upper().split("-")) if any_language.SPELT.fullmatch(body) else None


def _sign(tokens: Tokens, language: Language) -> str | None:
    """One that stands apart from its number. A hyphen there is usually a dash."""
    is_minus = tokens[0].body == "−" or (
        tokens[0].body in MINUS and tokens[-1].closing == ":" and not tokens.after.isdigit()
    )
    return language.minus if is_minus and re.search("[0-9]", tokens.after) else None


def _amount(tokens: Tokens, language: Language) -> tuple[int, str] | None:
    amount = amount_at(tokens, language.currencies, language.decimal_mark)
    if not amount or len(amount.whole) > MAX_DIGITS or re.match("0[0-9]", amount.whole):
        return None
    sign = {"-": language.minus, "+": "+"}.get(amount.sign, "")
    if not amount.suffix and amount.currency and _SCALE.fullmatch(amount.following):
        name = _currency_name(amount.currency, 5, language)
        return amount.length + 1, f"{sign}{_number(amount, language)} {amount.following} {name}"
    if bool(amount.currency) != bool(amount.suffix) and (amount.currency or amount.suffix) in language.currencies:
        return amount.length, sign + _money(amount, amount.currency or amount.suffix, language)
    if not amount.suffix and amount.following in language.currencies:
        return amount.length + 1, sign + _money(amount, amount.following, language)
    if amount.currency:
        return None
    is_measured = amount.sign == "-" or amount.suffix or amount.following.lower() in language.money_words
    if not (is_measured or amount.decimals):
        if _is_named(amount, tokens):
            return amount.length, ", ".join(spaced_out(tokens[index].body) for index in range(amount.length))
        if _may_be_dialled(amount, tokens):
            return None
    if amount.length == 1 and len(amount.whole) < (4 if amount.decimals else MIN_DIGITS):
        return None if amount.sign != "-" else (1, sign + tokens[0].body.strip(MINUS))
    return amount.length, sign + _number(amount, language) + amount.suffix


def _is_named(amount: Amount, tokens: Tokens) -> bool:
    """Whether its digits are a code or a phone number, by the words before it or by a shape such as "601 234 567"."""
    if not tokens[0].body.isdigit() or (dialled_groups(tokens) and amount.length == 1 and amount.following.isdigit()):
        return False
    size, label = len(amount.whole), " ".join(tokens.so_far.lower().split()[-4:])
    is_long = size >= 5 and not amount.whole.endswith("00")
    is_labelled = (size >= 3 and _CODE_LABEL.search(label)) or (
        (is_long or size >= MIN_DIGITS) and _NUMBER_LABEL.search(label)
    )
    return bool(is_labelled) or (is_long and amount.length == 3 and size == 9)


def _may_be_dialled(amount: Amount, tokens: Tokens) -> bool:
    """A long number counts something if it is round or a word follows it, unless it is shaped like a phone number."""
    if amount.sign or amount.following.isdigit() or tokens.before[-1:].isdigit():
        return True
    is_counted = amount.whole.endswith("00") or amount.following.isalpha()
    return bool(dialled_groups(tokens)) and not (is_counted and len(amount.whole) < 9)


def _number(amount: Amount, language: Language, *forms: str) -> str:
    if amount.decimals:
        return amount.whole + language.decimal_mark + amount.decimals
    if language.code not in BEFORE_CENTS:
        return amount.whole
    return spell(int(amount.whole), language.code, *forms, "numbering")


def _currency_name(written: str, count: float, language: Language) -> str:
    if not (iso := language.currencies[written]):
        return written
    from babel.numbers import get_currency_name

    return get_currency_name(iso, count, language.locale)


def _money(amount: Amount, currency: str, language: Language) -> str:
    if len(amount.decimals) not in (0, 2) or language.code not in BEFORE_CENTS:
        count = float(f"{amount.whole}.{amount.decimals}")
        return f"{_number(amount, language)} {_currency_name(currency, count, language)}"
    whole = _number(amount._replace(decimals=""), language, "cardinal-masculine")
    words = [whole, _currency_name(currency, int(amount.whole), language)]
    if cents := int(amount.decimals or 0):
        words += [BEFORE_CENTS[language.code], spell(cents, language.code, "numbering")]
    return " ".join(filter(None, words))


def _within_words(text: str, language: Language) -> str:
    """Chinese and Japanese put no space around a number. Voices drop its sign, and stop at its commas."""

    def ungrouped(found: re.Match[str]) -> str:
        parts = split_number(found[0], language.decimal_mark)
        return parts[0] if parts and not parts[1] else found[0]

    text = re.sub(r"(?<![0-9.,])[0-9]+(?:,[0-9]{3})+(?![0-9]|,[0-9])", ungrouped, text)
    return _SIGN_IN_WORD.sub(language.minus, text)
