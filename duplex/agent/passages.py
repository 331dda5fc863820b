"""Cuts a text or Markdown file into short passages, each under its headings."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from duplex.errors import needs_engine
from duplex.turns.words import is_question

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MARKDOWN, PLAIN = (".md", ".markdown"), (".txt", ".text")
MAX_TOKENS, MAX_HEADING_TOKENS = 130, 40
MAX_QUESTION = 150  # characters. A longer line is a paragraph that happens to end with one
NESTING = " > "  # between a heading and one within it
TITLE, TEXT, QUESTION = -1, 0, 7  # levels, beside Markdown's six of headings

TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|\S")  # roughly as a chat model counts
FRONT_MATTER = re.compile(r"\A\s*(---|\+\+\+) *\n(?=[\w-]+ *[:=])(.*?)\n\1 *$", re.DOTALL | re.MULTILINE)
TITLE_FIELD = re.compile(r"""^title *[:=] *["']?(.*?)["']? *$""", re.MULTILINE)
UNSEEN = re.compile(r"<!--(?:(?!<!--).)*?-->|^<(script|style)\b(?:(?!<\1).)*?</\1>", re.DOTALL | re.MULTILINE)
BLOCK_TAG = re.compile(r"</?(br|p|div|details|summary|h\d|hr|[ou]l|li|d[ltd]|table|thead|tbody|t[rhd])[\s/>]", re.I)
INLINE_TAG = re.compile(r"</?(a|b|i|u|em|strong|span|code|kbd|small|su[bp]|img|font|center)[\s/>]", re.I)
WRAP = re.compile(r"(?<![.!?:])\n(?=[a-z])(?![qa]:)")
MARKED_QUESTION = re.compile(r"(?:Q|Question) ?\d* ?[:.)] +(.+?)(?: +(?:A|Answer): +(.*))?", re.IGNORECASE)
MARKED_ANSWER = re.compile(r"^(?:A|Answer) ?\d*: +", re.IGNORECASE)
SENTENCE_END = re.compile(r"(?<=[.!?]\s)(?=\S)|(?<=[。！？\n])")


class Passage(NamedTuple):
    source: str  # the file's path within the folder
    text: str  # its first line is the heading

    @property
    def heading(self) -> str:
        return self.text.partition("\n")[0]

    @property
    def sentences(self) -> list[str]:
        return [sentence.strip() for sentence in SENTENCE_END.split(self.text.partition("\n")[2])]


def split(source: str, text: str) -> Iterator[Passage]:
    """The file's name heads whatever has no heading."""
    name = " ".join(PurePath(source).stem.split()) or source
    for headings, lines in _sections(_outline(text, source.lower().endswith(MARKDOWN))):
        headings = list(dict.fromkeys(headings))  # the front matter's title is often the first heading too
        while len(headings) > 1 and _count_tokens(NESTING.join(headings)) > MAX_HEADING_TOKENS:
            headings = headings[1:]
        heading, *rest = _pack(NESTING.join(headings) or name, MAX_HEADING_TOKENS)
        for body in _pack("\n".join([*rest, *lines]), MAX_TOKENS - _count_tokens(heading)):
            yield Passage(source, f"{heading}\n{body}")


def _count_tokens(text: str) -> int:
    return len(TOKEN.findall(text))


def _pack(text: str, most: int) -> Iterator[str]:
    """Pieces of at most `most` tokens, cut between sentences, or else between words."""
    piece, size = "", 0
    for sentence in SENTENCE_END.split(text):
        fits = _count_tokens(sentence) <= most
        for part in [sentence] if fits else re.findall(rf"\S{{1,{most}}}\s*", sentence):
            if size + (tokens := _count_tokens(part)) > most:
                yield piece.strip()
                piece, size = "", 0
            piece, size = piece + part, size + tokens
    if size:
        yield piece.strip()


def _sections(outline: Iterator[tuple[int, str]]) -> Iterator[tuple[list[str], list[str]]]:
    """The headings in force, outermost first, and the lines under them."""
    headings: dict[int, str] = {}
    lines: list[str] = []
    for level, line in outline:
        if level == TEXT:
            lines.append(line)
            continue
        if not lines and headings and level <= max(headings):  # a heading over nothing may be a fact itself
            lines = [headings.pop(max(headings))]
        yield list(headings.values()), lines
        headings, lines = {outer: each for outer, each in headings.items() if outer < level} | {level: line}, []
    if not lines and headings:
        lines = [headings.pop(max(headings))]
    yield list(headings.values()), lines


def _outline(text: str, is_markdown: bool) -> Iterator[tuple[int, str]]:
    """Plain lines, each with its level. A text file has headings and lists too, but its *123*1# is no emphasis."""
    if front := FRONT_MATTER.match(text):
        text = text[front.end() :]
        if (title := TITLE_FIELD.search(front[2])) and title[1].strip():
            yield TITLE, " ".join(title[1].split())
    parser, links = _parser(), dict[str, Any]()
    blocks = _parser().disable("inline").parse(UNSEEN.sub("", text), links)
    columns: list[str] = []
    cells: list[str] = []
    level, marker = TEXT, ""
    for block in blocks:
        if block.type == "heading_open":
            level = int(block.tag[1])
        elif block.type == "list_item_open":
            marker = f"{block.info}{block.markup} "
        elif block.type == "fence":
            yield from ((TEXT, line.strip()) for line in block.content.splitlines() if line.strip())
        elif block.type == "table_open":
            columns = []
        elif block.type in ("th_open", "td_open"):
            cells.append("")
        elif block.type == "tr_close":
            if columns:  # a row names its columns, so that it can be read in any passage
                pairs = [f"{name}: {cell}" if name else cell for name, cell in zip(columns, cells, strict=True) if cell]
                yield TEXT, "; ".join(pairs)
            columns, cells = columns or cells, []
        elif block.type == "inline":
            plain = _plain(parser, block.content, links) if is_markdown else block.content.strip()
            if cells:
                cells[-1] = " ".join(plain.split())
            elif level == TEXT:
                yield from _paragraph(plain, marker)
            elif plain:
                yield level, " ".join(plain.split())
            level, marker = TEXT, ""


def _paragraph(text: str, marker: str) -> Iterator[tuple[int, str]]:
    """A line that is a question heads what follows it. `marker` is a list item's bullet or number."""
    spaced = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
    lines = WRAP.sub(" ", spaced).splitlines()
    in_checklist = len(lines) == 1 and marker.strip() in ("-", "*", "+")
    for line in lines:
        if marked := MARKED_QUESTION.fullmatch(line):
            yield QUESTION, marked[1]
            if marked[2]:
                yield TEXT, marked[2]
        elif is_question(line) and len(line) <= MAX_QUESTION and not (in_checklist or MARKED_ANSWER.match(line)):
            yield QUESTION, line
        else:
            yield TEXT, marker + MARKED_ANSWER.sub("", line)
        marker = ""


def _plain(parser: "MarkdownIt", markup: str, links: dict[str, Any]) -> str:
    words = []
    for token in parser.parseInline(markup, links)[0].children or []:
        if token.type in ("softbreak", "hardbreak") or (token.type == "html_inline" and BLOCK_TAG.match(token.content)):
            words.append("\n")
        elif not (token.type == "html_inline" and INLINE_TAG.match(token.content)):  # "<your name>" is no tag
            words.append(token.content)
    return "".join(words).strip()


def _parser() -> "MarkdownIt":
    try:
        from markdown_it import MarkdownIt
    except ModuleNotFoundError as error:
        raise needs_engine(error) from None
    parser = MarkdownIt(options_update={"maxNesting": 100}).enable("table")  # it drops whatever is deeper
    return parser.disable(["code", "html_block"])  # people indent prose, and wrap it in tags
