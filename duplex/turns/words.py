"""What a transcript says about whose turn it is. Punctuation and digits count in any language, and words in English."""

import enum
import re

MAX_CHARS = 200  # that are looked at

_FILLER = r"u+[hm]+|e+r+m*|e+h+m*|h+m+|a+h+|äh+m*|euh"
_TRAILS_OFF = re.compile(
    rf"\b({_FILLER}|the|an?|my|your|our|their|and|but|or|because|if|unless|although|than|i|i'm|i'd|i'll|let's)$"
)
_LEANS_ON = re.compile(r"\b(of|to|for|with|from|at|into|about|is|are|was|were|like|so|well|just|mean|know)$")
_OPENER = re.compile(r"((ok|okay|right|alright|all right|oh|so|well) ?)+")
_NUMBER = re.compile(r"\b(\d+|zero|oh|one|two|three|four|five|six|seven|eight|nine|double|triple)$")
_QUANTITY = re.compile(r"\b(at|for|of|by|to|till|until|about|around|the|this|that|which) (\d\d?|[a-z]+)$")
_TIME_OR_PRICE = re.compile(r"(\d:\d\d|[$£€][\d,.]+|%)\W*$")
_ASKS_FOR_DIGITS = re.compile(r"\b(number|code|digits?|pin)\b", re.IGNORECASE)

# Transcribers spell hums in many ways, and write "uh-uh" for "uh-huh" too often for it to count as a no.
_AGREEMENT = (
    rf"u[hm]+ ?h[ua][hm]*|{_FILLER}|m|[mh][mh]+|o k|a ?ha+|o+h*|ooh|wow|(ha)+|huh huh|y[ae]+h*|yes"
    r"|y[eu]p|ok|okay|kay|right|alright|all right|sure|fine|good|great|nice|cool|perfect|excellent|awesome|lovely"
    r"|true|correct|exactly|indeed"
    r"|absolutely|definitely|totally|certainly|of course|interesting|understood|agreed|gotcha|got (it|you)|fair enough"
    r"|i (see|know|agree|understand)|(that )?makes sense|go (on|ahead)|carry on|thanks|thank you|no (problem|worries)"
    r"|(that's|that is|it's|you're|(that )?sounds|very) (right|true|good|great|fine|nice|cool|perfect|interesting)"
    r"|ja|genau|gut|klar|sí|si|vale|claro|bueno|ajá|oui|ouais|d'accord|sim|certo|va bene"
    r"|tak|да|ага|угу|はい|うん|嗯|对|好的?"
)
_AGREES = re.compile(rf"(?:{_AGREEMENT}) ")
# How an agreement of several words begins, for speech that is not over yet.
_MAY_AGREE = re.compile(r"(all|of|got|fair|i|that|that is|that's|it's|you're|(that )?(makes|sounds)|very|go|thank) ")


class Ending(enum.Enum):
    UNFINISHED = enum.auto()  # "a table for, um"
    DIGITS = enum.auto()  # another group may follow
    OPENER = enum.auto()  # "Okay." may be all, or be how they begin
    DOUBTFUL = enum.auto()
    PLAIN = enum.auto()
    QUESTION = enum.auto()


def _plain(text: str) -> str:
    return " ".join(re.findall(r"\w+(?:'\w+)?", text.lower().replace("’", "'")))


def is_question(text: str) -> bool:
    return text.rstrip(" \"'”’»)").endswith(("?", "？", "؟"))


def asks_for_digits(text: str) -> bool:
    return bool(_ASKS_FOR_DIGITS.search(text))


def ending(text: str, language: str | None = None) -> Ending:
    text = text.strip()[-MAX_CHARS:]
    words, english = _plain(text), language in (None, "en")
    if is_question(text):
        return Ending.QUESTION
    if english and _OPENER.fullmatch(words):
        return Ending.OPENER
    if _NUMBER.search(words) and not (_QUANTITY.search(words) or _TIME_OR_PRICE.search(text)):
        return Ending.DIGITS
    if text.endswith(("...", "…", ",", "-", "—", "，", "、")) or (english and _TRAILS_OFF.search(words)):
        return Ending.UNFINISHED
    unpunctuated = text[-1:].isalnum() and text != text.lower()  # with no capitals either, it is the transcriber's way
    return Ending.DOUBTFUL if unpunctuated or (english and _LEANS_ON.search(words)) else Ending.PLAIN


def wants_the_floor(text: str, whole: bool = True) -> bool:
    """Whether words said over the agent are more than agreement. Unless they are `whole`, the last may be cut short."""
    rest = f"{_plain(text[:MAX_CHARS])} ".lstrip()
    while match := _AGREES.match(rest):
        rest = rest[match.end() :]
    if whole:
        return bool(rest)
    begun = _MAY_AGREE.match(rest)
    return len(rest[begun.end() if begun else 0 :].split()) > 1 or rest.startswith(("no ", "wait ", "stop "))
