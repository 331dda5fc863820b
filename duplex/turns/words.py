"""What a transcript says about whose turn it is. Punctuation and digits count in any language, and words in English."""

import enum
import re

MAX_CHARS = 200  # that are looked at

_FILLER = r"u+[hm]+|e+r+m*|e+h+m*|h+m+|a+h+|äh+m*|euh"
_TRAILS_OFF = re.compile(
    rf"\b({_FILLER}|the|an?|my|your|our|their|and|but|or|because|if|unless|although|than|i|i'm|i'd|i'll|let's)$"
)
_LEANS_ON = re.compile(r"\b(of|to|for|with|from|at|into|about|is|are|was|were|like|so|well|just|mean|know)$")
_HAIL = r"h[aeu]llo|hi|hey|there|good (morning|afternoon|evening)|hola|all[oô]|pronto|bonjour|алло|もしもし|喂"
_OPENER = re.compile(rf"((ok|okay|right|alright|all right|oh|so|well|{_HAIL}) ?)+")
_INTRODUCES = re.compile(r"\b(name is|name's|this is)( [\w']+){0,2}$")
_CLOSER = re.compile(r"\b(thanks|thank you|please|(good)?bye)( [\w']+){0,2}$")
_NUMBER = re.compile(
    r"\b(\d+|zero|oh|one|two|three|four|five|six|seven|eight|nine|double|triple"
    r"|ten|eleven|twelve|\w+teen|(twen|thir|for|fif|six|seven|eigh|nine)ty)$"
)
_QUANTITY = re.compile(r"\b(at|for|of|by|to|till|until|about|around|the|this|that|which) (\d\d?|[a-z]+)$")
_PRONOUN = re.compile(r"\b(the|this|that|which|an?|another|any|my|your)( [a-z']+){0,2} one$")  # "the blue one"
_SPELT = re.compile(r"\b([b-hj-z]|[a-z] [ai]|(as|like) in \w+|[a-z] for \w+|dot|dash|hyphen|underscore)$")
_TIME_OR_PRICE = re.compile(r"(\d:\d\d|[$£€][\d,.]+|%)\W*$")
_ASKS_FOR_DICTATION = re.compile(r"\b(number|(post|zip)?code|digits?|pin|address|e-?mail|spell\w*)\b", re.IGNORECASE)
_ONLY_CHECKS = re.compile(r"(is|was|are|does|did|shall|should)\b", re.IGNORECASE)  # "Is your number 555?"
_DICTATES = re.compile(r"\b((number|code|address|e ?mail) is|spel(t|led))\b")
_WHOLE_EMAIL = re.compile(r"\b(com|org|net|edu|gov|uk)$")
_SENTENCES = re.compile(r"(?<=[.!?])\s+")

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

# A transcriber often writes a lone "no" as "now".
_OBJECTS = re.compile(
    r"\b(no|nope|nah|now|know|not|wait|stop|hold|hang|what|why|who|huh|eh|sorry|pardon|excuse|help|operator|agent)\b"
    r"|\b(nein|non|não|nie|halt|stopp|moment|espera|attendez|нет|стоп)\b"
)
_AROUND_A_NAME = re.compile(
    rf"\b({_HAIL}|{_AGREEMENT}|this is|it's|my name( is|'s)?|i'm|speaking|here)(?![\w'])", re.IGNORECASE
)
_OF_ONESELF = re.compile(r"^(yes|yeah|no)\b|\b(i|i'd|i'm|i'll|i've|my|please)\b")


class Ending(enum.Enum):
    UNFINISHED = enum.auto()  # "a table for, um"
    DICTATED = enum.auto()  # digits or letters, of which more may follow
    PART_DICTATED = enum.auto()  # a street with no postcode yet, or a name that is still to be spelt
    OPENER = enum.auto()  # "Okay." or a name may be all, or be how they begin
    DOUBTFUL = enum.auto()
    PLAIN = enum.auto()
    CLOSER = enum.auto()  # "That's all, thanks."
    QUESTION = enum.auto()


def _plain(text: str) -> str:
    return " ".join(re.findall(r"\w+(?:'\w+)?", text.lower().replace("’", "'")))


def is_question(text: str) -> bool:
    return text.rstrip(" \"'”’»)").endswith(("?", "？", "؟"))


def asks_for_dictation(text: str) -> bool:
    """By its last question, or its last sentence if it has none."""
    sentences = _SENTENCES.split(text.strip()[-MAX_CHARS:])
    request = ([*filter(is_question, sentences)] or sentences)[-1]
    return bool(_ASKS_FOR_DICTATION.search(request)) and not _ONLY_CHECKS.match(request)


def ending(text: str, language: str | None = None, asked: str = "") -> Ending:
    """`asked` is what the agent said before it."""
    text = text.strip()[-MAX_CHARS:]
    words, english = _plain(text), language in (None, "en")
    if is_question(text):
        return Ending.QUESTION
    if english and _OPENER.fullmatch(words):
        return Ending.PLAIN if is_question(asked) and not wants_the_floor(text) else Ending.OPENER
    is_amount = _QUANTITY.search(words) or _PRONOUN.search(words) or _TIME_OR_PRICE.search(text)
    if (_NUMBER.search(words) and not is_amount) or (english and _SPELT.search(re.sub(r"'\w+|\b[ap] m$", "", words))):
        return Ending.DICTATED
    if text.endswith(("...", "…", ",", "-", "—", "，", "、")) or (english and _TRAILS_OFF.search(words)):
        return Ending.UNFINISHED
    if english and _INTRODUCES.search(words) and "name" not in asked:
        return Ending.OPENER
    if english and _CLOSER.search(words):
        return Ending.CLOSER
    if (asks_for_dictation(asked) or _DICTATES.search(words)) and not (_WHOLE_EMAIL.search(words) or is_amount):
        return Ending.PART_DICTATED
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


def is_stray_word(text: str) -> bool:
    """One word that neither agrees nor objects. With nothing around it to go by, it may have been misheard."""
    words = _plain(text[:MAX_CHARS])
    return len(words.split()) == 1 and wants_the_floor(words) and not _OBJECTS.search(words)


def only_hails(text: str) -> bool:
    """Whether it is no more than "Hello?" or agreement, which a greeting answers."""
    return not wants_the_floor(re.sub(rf"\b({_HAIL})\b", "", _plain(text[:MAX_CHARS])))


def picks_up(text: str, whole: bool = True) -> bool:
    """Whether it is how people answer a phone: "Hello?", a name, or both. A transcriber gives names capitals."""
    rest = _AROUND_A_NAME.sub(" ", " ".join(re.findall(r"[\w']+", text[:MAX_CHARS].replace("’", "'")))).split()
    rest = rest if whole else rest[:-1]
    return len(rest) <= 3 and all(word[0].isupper() for word in rest) and not _OBJECTS.search(_plain(text[:MAX_CHARS]))


def addresses_someone(text: str) -> bool:
    """A question, or the speaker's own business. A newsreader has neither."""
    return is_question(text) or bool(_OF_ONESELF.search(_plain(text[:MAX_CHARS])))
