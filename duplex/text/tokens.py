"""A text that is still arriving, as a row of written words with their Markdown and emoji set aside."""

import html
import re
import unicodedata
from collections import deque
from dataclasses import dataclass

MAX_CHARACTERS = 160  # of a token: this bounds what any rule can cost
LOOK_BACK = 12

_STOPS = "。！？，、；："  # scripts without spaces are cut at these, except within a number
_CHARACTER = rf"(?:[^\s{_STOPS}]|(?<=\d)[，：](?=\d))"
_TOKEN = re.compile(rf"(\s*)({_CHARACTER}{{1,{MAX_CHARACTERS}}}[{_STOPS}]?|[{_STOPS}])(?=(\s?))")
# A wide comma between narrow digits may part a list, as in "101，202".
_WIDE_NUMBER = re.compile(r"(?:(?<!\d)\d{1,2}|[０-９]+)(?:，\d{3})+(?!\d)|[０-９]|－(?=[￥¥$]?\d)|(?<=\d)[．：](?=\d)")
_EMOJI = re.compile(
    "[\U0001f000-\U0001faff\U000e0020-\U000e007f\u2300-\u23ff\u2500-\u27bf\u2b00-\u2bff\u2194-\u21ff•©®™]"
    "[\u200d\ufe0f]*|[\x00-\x1f\x7f]"
)
_INVISIBLE = re.compile(r"[\ufe0e\ufe0f\u20e3\u200b\u00ad\ufeff]|~~|`|\[\^\w+\]|\\(?=[^\w\s])|!(?=\[)")
_TAG = re.compile(r"</?(?:a|b|i|u|p|br|em|strong|code|ul|ol|li|sub|sup)/?>|<(?=https?:)|<(?=\S+@)")
_ENTITY = re.compile(r"&#?\w+;")
_LINK_TARGET = re.compile(r"\]\((?:[^()]|\([^()]*\))*(\)?)")
_DECORATION = re.compile(r"```.*|~~~.*|[-*_=|:]{3,}|\|")
_LINE_MARKER = re.compile(r"#{1,6}|[-*+–]|>+")
_OPENING, _CLOSING = "\"'“‘„«¿¡([{*_", "\"'”’»)]}*_.,;:!?…" + _STOPS
_UNSPOKEN = str.maketrans("", "", "*_[]{}")


class MoreTextNeeded(Exception):
    """The token that was asked for has not arrived, and still may."""


@dataclass(frozen=True)
class Token:
    """`(**$5**),` has the body `$5`, between the punctuation `(` and `),`."""

    written: str = ""
    opening: str = ""
    body: str = ""
    closing: str = ""
    spaced: bool = True  # otherwise it is a further part of a very long word
    opens_line: bool = False
    ends_line: bool = False
    rewritten: bool = False  # by `Tokens.merge`

    @property
    def size(self) -> int:
        return len(self.written) - self.written.count(" ")

    @property
    def is_line_marker(self) -> bool:
        """Whether Markdown would take it for a heading, a bullet or a quotation."""
        return self.opens_line and bool(_LINE_MARKER.fullmatch(self.written))


NOTHING = Token()


class Tokens:
    """One text. `tokens[0]` is the next to be read, `tokens[1]` follows it, and `tokens[-1]` was read last.

    Asking for one that has yet to arrive raises `MoreTextNeeded`. So a rule holds text back only if it really looks
    ahead, and its result cannot depend on how the text was split into pieces.
    """

    def __init__(self) -> None:
        self.final = False
        self.characters = 0  # not read yet, without the spaces
        self.in_table = False
        self._rest = "\n"  # a token that may not be whole yet, and the space before it
        self._whole: deque[tuple[str, str, str]] = deque()  # each with the space before and after it
        self._ahead: deque[Token] = deque()
        self._behind: deque[Token] = deque(maxlen=LOOK_BACK)
        self._in_link_target = self._in_address = False

    def add(self, text: str, final: bool) -> None:
        self.characters += len("".join(text.split()))
        text, self.final = self._rest + text, final
        stripped = text.rstrip()
        found = _TOKEN.findall(text, 0, len(stripped) + 1)
        space, word = text[len(stripped) :], ""
        if found and not space and not final:
            space, word, _ = found.pop()
        self._rest = ("\n" if "\n" in space else space[:1]) + word
        self._whole += found

    def __getitem__(self, index: int) -> Token:
        if index < 0:
            return self._behind[index] if -index <= len(self._behind) else NOTHING
        while index >= len(self._ahead):
            if not self._whole:
                if self.final:
                    return NOTHING
                raise MoreTextNeeded
            self._ahead.append(self._parse(*self._whole.popleft()))
        return self._ahead[index]

    def advance(self) -> None:
        token = self._ahead.popleft()
        self._behind.append(token)
        self.characters -= token.size
        self.in_table = token.written == "|" if token.opens_line else self.in_table

    def merge(self, count: int, body: str) -> None:
        """Make the next `count` tokens one, which is read as `body`."""
        parts = [self._ahead.popleft() for _ in range(count)]
        written = parts[0].written + "".join(" " * part.spaced + part.written for part in parts[1:])
        first, last = parts[0], parts[-1]
        self._ahead.appendleft(
            Token(written, first.opening, body, last.closing, first.spaced, first.opens_line, last.ends_line, True)
        )

    @property
    def before(self) -> str:
        """The previous body, unless punctuation or a new line parts it from this one."""
        return "" if self[-1].closing or self[0].opens_line else self[-1].body

    @property
    def after(self) -> str:
        """The next body, likewise."""
        return self.next_to(0)

    def next_to(self, index: int) -> str:
        return "" if self[index].closing or self[index].ends_line else self[index + 1].body

    @property
    def so_far(self) -> str:
        """The last words of this sentence, with their punctuation. A stop after a short word may abbreviate it."""
        text = ""
        for token in self._behind:
            is_end = token.closing[-1:] in ("!", "?", "。", "." if len(token.body) > 3 else "!")
            if is_end or (token.ends_line and token.closing != ":"):
                text = ""
            elif token.body:
                text += f" {token.body}{token.closing}"
        return text[1:][-MAX_CHARACTERS:]

    def _parse(self, before: str, written: str, after: str) -> Token:
        opens_line = "\n" in before
        text = self._without_targets(written, bool(before), opens_line)
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _TAG.sub(" ", text))
        text = _WIDE_NUMBER.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
        text = "" if _DECORATION.fullmatch(text) else _EMOJI.sub(" ", _INVISIBLE.sub("", text)).strip()
        if text.count("*") == 1 and not text.strip(_OPENING + _CLOSING):  # a star by itself is no emphasis
            opening, body, closing = text.partition("*")
        else:
            kept = text.rstrip(_CLOSING + " ")
            body = kept.lstrip(_OPENING + " ")
            opening, closing = kept[: len(kept) - len(body)], text[len(kept) :]
        opening, closing = ("".join(marks.translate(_UNSPOKEN).split()) for marks in (opening, closing))
        return Token(written, opening, body, closing, bool(before), opens_line, after in ("\n", "\r"))

    def _without_targets(self, text: str, spaced: bool, opens_line: bool) -> str:
        """Drops a link's target, and the further parts of a very long address. Either can span tokens."""
        if self._in_address and not spaced:
            return ""
        if self._in_link_target and not opens_line:
            text = f"]({text}"
        targets = _LINK_TARGET.findall(text)
        self._in_link_target = bool(targets) and not targets[-1]
        self._in_address = not targets and len(text) >= MAX_CHARACTERS and "://" in text
        return _LINK_TARGET.sub("]", text)
