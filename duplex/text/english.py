"""How English reads a token: abbreviations, addresses, symbols, and whatever is a mixture of these and figures."""

import re

from duplex.text import english_tables as tables
from duplex.text.amounts import MINUS
from duplex.text.any_language import ADDRESS, without_emphasis
from duplex.text.english_codes import certain_code, is_letter_a, possible_code
from duplex.text.english_figures import (
    AMOUNT,
    MERIDIEM,
    NUMBER,
    counted,
    currency_at,
    figures,
    is_scale,
    read_figures,
    standardise,
    unit,
    unit_after_space,
)
from duplex.text.lexicon import MAX_SPOKEN, Lexicon
from duplex.text.numbers import cardinal, digits
from duplex.text.tokens import Tokens

MAX_PATH = 30  # characters of an address's path; a longer one is no use to a listener

_FIGURE = re.compile(f"[0-9{''.join(tables.FRACTIONS)}]")
_EMAIL = re.compile(r"(?:mailto:)?([\w.+-]+@[\w-]+(?:\.[\w-]+)+)>?")
_INITIALS = re.compile(r"(?:[A-Z]\.)+[A-Z]")
_LETTERS = r"[^\W\d_²³π½⅓⅔¼¾⅕⅛⅜⅝⅞]+"
_PIECE = re.compile(rf"(?!\.){NUMBER.rpartition('|')[0]}|{_LETTERS}(?:['’-]{_LETTERS})*|[<>!=]=|[-=]>|\*\*|\S")


def read(tokens: Tokens, lexicon: Lexicon) -> str:
    """The token's body and its closing punctuation."""
    standardise(tokens)
    body, closing = tokens[0].body, tokens[0].closing
    if spoken := certain_code(body, tokens):
        return spoken + closing
    if spoken := _leading_abbreviation(body, tokens):
        return spoken + closing.removeprefix(".")
    if spoken := _abbreviation(body, tokens):
        return spoken + _closing_after_abbreviation(tokens)
    if (spoken := _beside_a_number(body, tokens)) is not None:
        return spoken + _closing_after_abbreviation(tokens)
    if (body.isalpha() and body not in tables.SYMBOLS and body != "x") or _INITIALS.fullmatch(body):
        return body + (closing or "," * is_letter_a(tokens))
    spoken = _symbol(body, tokens) or _address(body, lexicon) or _star_code(body, tokens)
    if not spoken and _FIGURE.search(body):
        spoken = read_figures(body, tokens) or possible_code(body, tokens)
        if spoken and body.lower().endswith(("a.m", "p.m")):
            closing = _closing_after_abbreviation(tokens)
    return (spoken or _mixture(body, tokens, lexicon)) + closing


# Abbreviations


def _leading_abbreviation(body: str, tokens: Tokens) -> str | None:
    """One that leads into the next word."""
    has_stop = tokens[0].closing == "."
    if body in tables.LEADING:
        return tables.LEADING[body]
    if body in tables.TITLES and has_stop and tokens[1].body.istitle():
        return tables.TITLES[body]
    if body in tables.BEFORE_A_NAME and not _ends_a_street(body, tokens) and tokens[1].body[:1].isupper():
        return tables.BEFORE_A_NAME[body]
    # "No. 5 is ready" differs from "No. 5 people came" only in its sense, so a bare "No." stays an answer.
    is_answer = body == "No" and not tokens.before
    if body in tables.BEFORE_A_NUMBER and has_stop and not is_answer and tokens[1].body[:1].isdigit():
        return tables.BEFORE_A_NUMBER[body]
    if body in tables.MONTH_NAMES and len(body) <= 4 and tables.MONTH_NAMES[body] != body:
        return tables.MONTH_NAMES[body] if tokens[0].closing in ("", ".") and tokens[1].body[:1].isdigit() else None
    return None


def _ends_a_street(body: str, tokens: Tokens) -> bool:
    """As in "Elm St", "5th St" or "12 Oak Dr". A word that opens a sentence has a capital without being a name."""
    if body == "Dr" and not any(tokens[i].body.isdigit() and not tokens[i].closing for i in (-2, -3)):
        return False
    opens_sentence = tokens[-1].opens_line or tokens[-2].closing[-1:] in (".", "!", "?", ":")
    is_name = tokens.before.istitle() and not opens_sentence and tokens.before not in tables.DAY_NAMES
    return is_name or bool(re.fullmatch("[0-9]+(st|nd|rd|th)", tokens.before))


def _abbreviation(body: str, tokens: Tokens) -> str | None:
    if body in tables.TRAILING:
        return tables.TRAILING[body]
    if body in tables.AFTER_A_NAME and (tokens.before.istitle() or tokens.before[:1].isdigit()):
        return tables.AFTER_A_NAME[body]
    if tables.MONTH_NAMES.get(body, body) != body and tokens.before[:1].isdigit():
        return tables.MONTH_NAMES[body]
    if tables.DAY_NAMES.get(body, body) != body:  # "Sun" and "Sat" are words too
        is_dated = body not in ("Sun", "Sat", "Wed", "Mon") or _is_date(tokens[1].body)
        return tables.DAY_NAMES[body] if is_dated or tokens[-1].body in ("-", "–", "to", "through", "on") else None
    first, *others = re.split("[-–]", body)
    for names in (tables.DAY_NAMES, tables.MONTH_NAMES):
        if len(others) == 1 and first in names and others[0] in names:
            return f"{names[first]} to {names[others[0]]}"
    return None


def _is_date(text: str) -> bool:
    return text[:1].isdigit() or text in tables.MONTH_NAMES or text in tables.DAY_NAMES or text in ("-", "–", "to")


def _closing_after_abbreviation(tokens: Tokens) -> str:
    """Its full stop is dropped, unless that ends the sentence too."""
    closing = tokens[0].closing
    if closing == ".":
        following = tokens[1].body
        goes_on = following[:1].islower() or (following[:1].isdigit() and tokens[0].body.istitle())
        return "" if goes_on and not tokens[0].ends_line else closing
    return closing[1:] if closing[:2] in (".,", ".;", ".:", ".?", ".!") else closing


def _beside_a_number(body: str, tokens: Tokens) -> str | None:
    """A unit, a currency, a scale or "pm", with a space between it and its number."""
    before = tokens.before
    if before[-1:].isdigit() or before[-1:] in tables.FRACTIONS or is_scale(before):
        if meridiem := MERIDIEM.fullmatch(body):
            return f"{meridiem[1].upper()}M"
        if is_scale(body) and (currency := currency_at(tokens, -1)):
            return f"{tables.SCALES[body.lower()]} {currency.many}"
        if body in tables.CURRENCIES:  # a plain amount has said its currency already, between the whole and the cents
            return "" if AMOUNT.fullmatch(before) else tables.CURRENCIES[body].many
        if noun := unit_after_space(body):
            return counted(noun, before, tokens[-2].body)
    if before in ("sq", "fl") or tokens[-1].written in ("sq.", "fl."):
        return noun.many if (noun := unit(body)) else None
    if body in tables.CURRENCIES and tokens[0].closing in ("", "." * (body == "Rs")):
        amount = AMOUNT.fullmatch(tokens[1].body)
        return "" if amount and not amount["currency"] and amount["suffix"] in ("", *tables.SCALES) else None
    return None


# Symbols and addresses


def _symbol(body: str, tokens: Tokens) -> str | None:
    if body in tables.BETWEEN_NUMBERS and _ends_a_number(tokens.before) and AMOUNT.match(tokens.after):
        return "minus" if body == "-" and _is_subtraction(tokens) else tables.BETWEEN_NUMBERS[body]
    if body in ("-", "–") and AMOUNT.match(tokens.after):
        is_entry = tokens[-1].closing == ":" and not tokens.after.isdigit()  # "Bring: - 2 towels" is a list
        if is_entry or tokens.before in ("is", "was", "of"):
            return "minus"
    if body in ("-", "–", "--"):
        return "to" if tokens.before in tables.DAY_NAMES and tokens.after in tables.DAY_NAMES else "—"
    if body == "#":  # "order # 12", and not "press # 2 times"
        is_label = tokens.before.lower() in tables.LABELS and tokens.before.lower() != "dial"
        return "number" if is_label else "pound"
    return tables.SYMBOLS.get(body)


def _is_subtraction(tokens: Tokens) -> bool:
    """A range goes up, and has no result."""
    goes_down = tokens.before.isdecimal() and tokens.after.isdecimal() and int(tokens.before) > int(tokens.after)
    return goes_down or (not tokens[1].closing and tokens[2].body in ("=", "equals"))


def _ends_a_number(text: str) -> bool:
    return bool(_FIGURE.search(text) or MERIDIEM.fullmatch(text))


def _star_code(body: str, tokens: Tokens) -> str | None:
    """`*67` is dialled, while `*67 years*` is emphasis."""
    if not re.match(r"[\"(]?\*[0-9]+#?[\").,;:!?]*$", tokens[0].written):
        return None
    if not tokens[0].closing and any(tokens[i].written.rstrip(".,;:!?)").endswith("*") for i in range(1, 5)):
        return None
    return f"star {digits(body.rstrip('#'))}{' pound' * body.endswith('#')}"


def _address(body: str, lexicon: Lexicon) -> str | None:
    if email := _EMAIL.fullmatch(body):
        text = email[1]
    elif address := ADDRESS.fullmatch(body):
        path = re.split("[?#]", address["path"] or "")[0].rstrip("/")
        is_sayable = len(path) <= MAX_PATH and re.fullmatch("[a-z/_-]*", path.lower())
        text = address["host"] + (path if is_sayable else "")
    else:
        return None
    parts = re.findall(r"[0-9]+|[^\W0-9_]+|.", text)
    return " ".join(
        figures(part) if part[0] in "0123456789" else tables.IN_ADDRESSES.get(part) or lexicon.get(part) or part
        for part in parts
    )[:MAX_SPOKEN]


def _mixture(body: str, tokens: Tokens, lexicon: Lexicon) -> str:
    """A token that no rule takes whole, such as "5*3", "COVID-19", "AT&T" or "costs—$5"."""
    if len(parts := re.split(r"—|--|\s+|\.{3}|…", without_emphasis(tokens[0]))) > 1:
        spoken = (_part(part, tokens, lexicon) for part in parts)
        return (" " if len(body.split()) > 1 else " — ").join(spoken)
    return _pieces(body, lexicon) if parts[0] == body else _part(parts[0], tokens, lexicon)


def _part(text: str, tokens: Tokens, lexicon: Lexicon) -> str:
    return (read_figures(text, tokens) if _FIGURE.search(text) else None) or _pieces(text, lexicon)


def _pieces(text: str, lexicon: Lexicon) -> str:
    pieces, words = ["", *_PIECE.findall(text), ""], []
    is_sum = not re.search(r"[^\W\d]{2}|[A-Z]", text)  # otherwise its digits are a code's
    currency = None
    for before, piece, after in zip(pieces, pieces[1:], pieces[2:], strict=False):
        if piece[0] in "0123456789":
            is_code = piece.isdigit() and not (is_sum and piece[0] != "0") and not (after == "-" and not before)
            words.append(figures(piece) if is_code and not currency else cardinal(piece))
            words += [counted(currency, piece, "")] if currency else []
            currency = None
        elif piece in tables.CURRENCIES and not piece.isalpha() and after[:1].isdigit():
            currency = tables.CURRENCIES[piece]
        elif piece in tables.BETWEEN_NUMBERS and before[-1:].isdigit() and after[:1].isdigit():
            dash = "minus" if re.search("[=+*/]", text) else ","
            words.append(dash if piece in "-–" else tables.BETWEEN_NUMBERS[piece] if is_sum else piece.strip("*/^"))
        elif piece in MINUS and not before.isalnum() and (after[:1].isdigit() or after in tables.CURRENCIES):
            words.append("minus")
        elif piece == "#":
            hash_sign = "hashtag" if after.isalpha() else "pound"
            words.append("sharp" if re.fullmatch("[A-G]", before) else "number" if after.isdigit() else hash_sign)
        elif piece == "/" and before.isalpha() and after.isalpha() and text.count("/") == 1:
            words.append("or")
        elif piece == "." and before.isalnum() and after.isalnum():
            words.append("point" if after.isdigit() and before[-1].isdigit() else "." if after.istitle() else "dot")
        elif piece.replace("-", "").isalpha() and piece not in tables.SYMBOLS:
            words.append(counted(tables.UNITS[piece], before, "") if _is_unit(piece, before) else lexicon.within(piece))
        else:
            words.append(tables.SYMBOLS.get(piece, "" if piece in "-_|" else piece))
    return re.sub(r" (?=[,.:;!?'’)])|(?<=['’(]) ", "", " ".join(filter(None, words)))[:MAX_SPOKEN]


def _is_unit(piece: str, before: str) -> bool:
    """As in "1h30min"."""
    return before[-1:].isdigit() and piece in tables.UNITS and piece.islower() and (len(piece) > 1 or piece == "h")
