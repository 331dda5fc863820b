"""Rules that add no word of their own, so they suit every language. The voice reads numbers and symbols itself."""

import re

from duplex.text.tokens import Token, Tokens

ADDRESS = re.compile(
    r"(?:(?:https?|ftp)://(?:[^/@]*@)?(?:www\.)?|www\.|(?=[\w.-]+\.(?:com|org|net|edu|gov|io|ai|co|dev|app|info|uk)\b))"
    r"(?P<host>[\w-]+(?:\.[\w-]+)*)(?::[0-9]+)?(?P<path>[/?#].*?)?>?"
)
_GROUPS = re.compile(r"\+?[0-9]+(?:(?:\)?[-.‑–]|\)|-?\()[0-9]+)*")
_NOT_DIALLED = re.compile(
    r"[0-9]{4}([-.])[0-9]{1,2}\1[0-9]{1,2}|[0-9]{1,2}([-.])[0-9]{1,2}\2[0-9]{2,4}"  # a date
    r"|[1-9][0-9]{0,2}(?:\.[0-9]{3})+|[1-9][0-9]{0,5}000|[1-9][0-9]{0,2}0{6,}"  # thousands
    r"|[0-9]+\.[0-9]+|[1-9][0-9]*0[-–][1-9][0-9]*0|[12][0-9]{3}[-–][12][0-9]{3}"  # a decimal, a range
)
_EMPHASIS = re.compile(r"\*{2,}|__+|(?<![0-9])\*|[\[\]]")
_IBAN = re.compile(r"\b[A-Z]{2}[0-9]{2}(?: [A-Z0-9]{4})+(?: [A-Z0-9]{1,3})?$")
SPELT = re.compile(r"[^\W_](?:-[^\W_]){2,}|[A-Z]-[A-Z]")
MIN_DIGITS = 7  # of a phone number
MAX_GROUPS = 5


def read(tokens: Tokens) -> str:
    body = tokens[0].body
    if address := ADDRESS.fullmatch(body):
        return address["host"]
    if groups := dialled_groups(tokens):
        return "+" * body.startswith("+") + ", ".join(map(" ".join, groups)) + "," * dialling_goes_on(tokens)
    return without_emphasis(tokens[0])


def without_emphasis(token: Token) -> str:
    """Its body without markers inside, as in `**well**-known`. They come in pairs, so one star is a symbol."""
    return token.body if token.written.count("*") == 1 and "*" in token.body else _EMPHASIS.sub("", token.body)


def dialled_groups(tokens: Tokens) -> list[str]:
    """The token's digits in groups, if it is a phone number, a card number or the like, or is a part of one."""
    body = tokens[0].body
    if not _GROUPS.fullmatch(body):
        return []
    groups = re.findall("[0-9]+", body)
    by_itself = sum(map(len, groups)) >= MIN_DIGITS and not _NOT_DIALLED.fullmatch(body)
    if by_itself or _is_dialled(_run_around(tokens)):
        return [part for group in groups for part in in_groups(group)]
    return []


def dialling_goes_on(tokens: Tokens) -> bool:
    return not tokens[0].closing and _are_joined(tokens, 0)


def is_in_iban(tokens: Tokens) -> bool:
    """Whether it is one of the groups of an account number such as "DE44 5001 0517 5407 3249 31"."""
    if re.fullmatch("[A-Z]{2}[0-9]{2}", tokens[0].body) and re.fullmatch("[A-Z0-9]{4}", tokens.after):
        return True
    return bool(re.fullmatch("[A-Z0-9]{1,4}", tokens[0].body) and _IBAN.search(f"{tokens.so_far} {tokens[0].body}"))


def iban_goes_on(tokens: Tokens) -> bool:
    return len(tokens[0].body) == 4 and bool(re.fullmatch("[A-Z0-9]{1,4}", tokens.after))


def spaced_out(code: str) -> str:
    """A character at a time, with a pause at each hyphen and between groups of digits."""
    grouped = re.sub("[0-9]+", lambda run: "-".join(in_groups(run[0])), code.upper())
    return ", ".join(map(" ".join, grouped.split("-")))


def in_groups(digits: str) -> list[str]:
    """Threes and fours, as people read them out."""
    if len(digits) <= 5:
        return [digits]
    if len(digits) == 11 and digits[0] == "1":
        return ["1", *in_groups(digits[1:])]
    size = 4 if len(digits) % 4 == 0 else 3
    return [digits[:size], *in_groups(digits[size:])]


def _is_group(token: Token) -> bool:
    return bool(_GROUPS.fullmatch(token.body)) and "." not in token.body


def _are_joined(tokens: Tokens, index: int) -> bool:
    """Whether this token and the next are groups of digits with only a space between them."""
    token = tokens[index]
    if not _is_group(token) or token.closing not in ("", ")") or token.ends_line:
        return False
    return _is_group(tokens[index + 1])


def _run_around(tokens: Tokens) -> list[str]:
    first = last = 0
    while first > -MAX_GROUPS and _are_joined(tokens, first - 1):
        first -= 1
    while last < MAX_GROUPS and _are_joined(tokens, last):
        last += 1
    return [tokens[index].body for index in range(first, last + 1)]


def _is_dialled(run: list[str]) -> bool:
    sizes = [len(group) for group in re.findall("[0-9]+", " ".join(run))]
    if len(run) < 2 or sum(sizes) < MIN_DIGITS:
        return False
    return run[0][0] in "+0" or sizes[-2:] == [3, 4] or sizes.count(4) > 2 or sizes[:2] == [4, 6]
