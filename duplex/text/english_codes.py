"""How English spells a code, and which words say that one follows."""

import re

from duplex.text import english_tables as tables
from duplex.text.any_language import SPELT, iban_goes_on, is_in_iban, spaced_out
from duplex.text.numbers import cardinal, digits
from duplex.text.tokens import Tokens

_IS = r"(?: (?:is|are|was|were|reads|will be|should be)(?: now)?| (?:has been |was |is )?(?:re)?set to)"
# What follows these is never a quantity: "the code for the door is", "your card ends in", "ending in 4821 or".
_CODE = re.compile(
    r"\b(?:(?:(?:pass|post|zip)?code|pin|otp|cvv|cvc|digits|iban|last (?:four|4)(?: numbers)?|number(?= (?:on|for) )"
    r"|(?:account|card|confirmation|customer|member|membership|order|policy|reference|routing|tracking) number)"
    rf"(?: number)?(?:(?: (?:of|on|for|from|to|that|we|you|i)(?: [\w'’]+){{1,5}})?(?:{_IS}|:))?"
    r"|ending(?: in| with)?|(?:card|account|number|phone|visa|mastercard|amex)\b.* ends(?: in| with)?|cards .*end in)"
    r":?(?: [0-9]+(?:,|,? and|,? or)?)*$"
)
# In "the balance on your account is", the label is not the subject.
_LABEL = re.compile(
    rf"(?P<object>\b(?:on|in|of|for|to) (?:\w+ ){{1,2}})?(?<!\S)(?P<label>[\w#]+)[.:]?(?P<verb>{_IS})?:?$"
)
_PLACE = re.compile(r"\b(?:flat|apartment|apt|unit|suite|room|seat|gate|row|platform|terminal|block)(?: is|[.:])?$")
_REFERENCE = re.compile(rf"\b(?:code|reference|ref|locator|postcode|plate)(?: number)?{_IS}?[.:]?(?: \w*[0-9]\w*)?$")
_POSTCODE = re.compile("[A-Z]{1,2}[0-9][A-Z0-9]? [0-9][A-Z]{2}")
_MASKED = re.compile(r"(?:(?:\*{3}|••|xx)[ -]?|(?<!\S)x(?=[0-9]{4}))([0-9]{2,6})[.,;:!?)]*$")
_MIXED = re.compile("(?=.*[0-9])(?=.*[A-Z])[A-Z0-9]+(?:-[A-Z0-9]+)*")


def is_code(tokens: Tokens) -> bool:
    return bool(_CODE.search(tokens.so_far.lower()))


def follows_label(tokens: Tokens) -> bool:
    """Such as "room" or "order", which a quantity may follow too."""
    found = _LABEL.search(tokens.so_far.lower())
    return bool(found and found["label"] in tables.LABELS and not (found["object"] and found["verb"]))


def certain_code(body: str, tokens: Tokens) -> str | None:
    """One that is spelt even if it looks like a word or a quantity, as the end of "N1 4GB" does."""
    if body.isalpha() and not body.isupper():
        return None
    if is_in_iban(tokens):
        return _spelt(body, tokens).rstrip(",") + "," * iban_goes_on(tokens)
    if masked := body[-1].isdigit() and _MASKED.search(f"{tokens[-1].written} {tokens[0].written}"):
        return digits(masked[1])
    if SPELT.fullmatch(body):
        return _spelt(body, tokens).rstrip(",") + "," * bool(tokens.after)
    if _POSTCODE.fullmatch(f"{tokens.before} {body}"):
        return _spelt(body, tokens)
    so_far = tokens.so_far.lower()
    if re.fullmatch("[0-9]{1,3}[A-Za-f]", body) and (_PLACE.search(so_far) or _opens_address(tokens)):
        return possible_code(body.upper(), tokens)
    is_reference = re.fullmatch("[A-Z]{2,8}|[0-9]+[A-Z]+|(?=.*[0-9])(?=.*[a-z])[a-z0-9]{5,}", body)
    return _spelt(body, tokens) if is_reference and _REFERENCE.search(so_far) else None


def _opens_address(tokens: Tokens) -> bool:
    """As in "2L Mill Lane"."""
    return tokens[0].body.isupper() and tokens.after.istitle()


def possible_code(body: str, tokens: Tokens) -> str | None:
    """Capitals and digits that no other rule reads. "COVID-19" and "5-STAR" have a word in them."""
    if not _MIXED.fullmatch(body):
        return None
    runs = re.findall("[0-9]+|[A-Z]+", body)
    if len(runs) == 2 and any(len(run) > 3 and re.search("[AEIOU]", run) for run in runs):
        return None
    if re.fullmatch("[1-9][0-9]{0,2}-?[A-Z]|[A-Z]-?[1-9][0-9]", body):  # as people say "B12" and "14C"
        return _with_letter_a(" ".join(cardinal(run) if run.isdigit() else run for run in runs), tokens)
    return _spelt("".join(runs) if len(runs) == 2 else body, tokens)


def is_letter_a(tokens: Tokens) -> bool:
    """As in "plan A is" or "A as in apple", and not "A table" or "Have A Nice Day"."""
    if tokens[0].body != "A":
        return False
    following = tokens.after
    if following in ("as", "for", "is", "and", "or") or (len(following) == 1 and following.isupper()):
        return True
    return tokens.before.isalnum() and not tokens[0].opening and (following.islower() or following.isdigit())


def _spelt(code: str, tokens: Tokens) -> str:
    spaced = re.sub("(?<!,) A", ", A", spaced_out(code))  # run together, "three A S" is heard as "three eight S"
    return _with_letter_a(re.sub("[0-9]", lambda digit: digits(digit[0]), spaced), tokens)


def _with_letter_a(spoken: str, tokens: Tokens) -> str:
    """A voice takes "A" for the article unless a pause follows it. Respelling fails: eSpeak says "ay" as "eye"."""
    return spoken.replace("A ", "A, ") + "," * (spoken.endswith("A") and bool(tokens.after))
