"""Finds a number with its sign and its currency, in any country's notation."""

import re
from collections.abc import Container
from typing import NamedTuple

from duplex.text.tokens import Tokens

MINUS = "-−–‑‒"
MAX_PARTS = 5  # tokens in one amount, as in "EUR 1 250 500 000"
_AMOUNT = re.compile(
    rf"(?P<sign>[{MINUS}+]?)(?P<currency>[^{MINUS}+0-9.]*)(?P<inner_sign>[{MINUS}+]?)"
    rf"(?P<number>\.?[0-9]+(?:[.,'’][0-9]+)*)(?:[.,][{MINUS}])?(?P<suffix>[^0-9]*)"  # "49,-" has no cents
)
_WHOLE = re.compile(r"[0-9]+|[1-9][0-9]{0,2}(?:([.,'’])[0-9]{2,3}(?=\1))*[.,'’][0-9]{3}")


class Amount(NamedTuple):
    length: int  # in tokens
    sign: str  # "-", "+" or nothing
    currency: str  # if it stands before the number
    whole: str
    decimals: str
    suffix: str  # whatever touches the number's end
    following: str  # the next word, unless punctuation comes first


def amount_at(tokens: Tokens, currencies: Container[str], decimal_mark: str) -> Amount | None:
    """The amount that begins here, such as "$-7.25", "EUR 49,90" or "1 250,50"."""
    text, length = tokens[0].body, 1
    leads = text.lstrip(MINUS) in currencies and not tokens.before[-1:].isdigit()
    if leads and re.match(f"[{MINUS}+]?[0-9]", tokens.after):
        text, length = text + tokens.after, 2
    if re.fullmatch("[^0-9]*[1-9][0-9]{0,2}", text) and not tokens.before.isdigit():
        while length < MAX_PARTS and re.fullmatch(r"[0-9]{3}([.,][0-9]+)?[^0-9]*", group := tokens.next_to(length - 1)):
            if not text.lstrip(MINUS)[0].isdigit() and not group[-1].isdigit():  # "€5 100%"
                break
            text, length = text + group, length + 1
            if not group.isdigit():
                break
    if not (found := _AMOUNT.fullmatch(text)) or not (parts := split_number(found["number"], decimal_mark)):
        return None
    currency, suffix, following = found["currency"], found["suffix"], tokens.next_to(length - 1)
    is_code = currency.isalpha() and found["inner_sign"] and length == 1 and not parts[1]  # "CAD-1234"
    if is_code or (currency and currency not in currencies):
        return None
    sign = found["sign"] or found["inner_sign"]
    if not suffix and following.endswith(tuple(MINUS)) and following[:-1] in currencies:
        suffix, following, length = following, tokens.next_to(length), length + 1
    trails = suffix.endswith(tuple(MINUS)) and (suffix[:-1] in currencies or (len(suffix), len(parts[1])) == (1, 2))
    if trails and not re.search("[0-9]", following):  # as on a bank statement: "$7.25-", "7.25 USD-"
        sign, suffix = "-", suffix[:-1]
    return Amount(length, "-" if sign in tuple(MINUS) else sign, currency, *parts, suffix, following)


def split_number(text: str, decimal_mark: str) -> tuple[str, str] | None:
    """The whole part's digits and the decimals. Only a form such as "1,250" needs the language's `decimal_mark`."""
    whole, decimals = text, ""
    if found := re.fullmatch(r"(.*)([.,])([0-9]+)", text):
        head, mark, tail = found.groups()
        is_ambiguous = len(tail) == 3 and re.fullmatch("[1-9][0-9]{0,2}", head)
        if mark == decimal_mark if is_ambiguous else mark not in head:
            whole, decimals = head or "0", tail
    return (re.sub("[^0-9]", "", whole), decimals) if _WHOLE.fullmatch(whole) else None
