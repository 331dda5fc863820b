"""Cuts a text or Markdown file into short passages, each under its headings."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from duplex.errors import needs_engine

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_TOKENS, MAX_HEADING_TOKENS = 130, 40
TEXT, QUESTION = 0, 7  # levels, beside Markdown's six of headings

TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|\S")  # roughly as a chat model counts
FRONT_MATTER = re.compile(r"\A\s*(---|\+\+\+) *\n(?=[\w-]+ *[:=])(.*?)\n\1 *$", re.DOTALL | re.MULTILINE)
TITLE = re.compile(r"""^title *[:=] *["']?(.*?)["']?$""", re.MULTILINE)
UNSEEN = re.compile(r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1>|\Z)", re.DOTALL)
MARKED_QUESTION = re.compile(r"(?:Q|Question) ?\d* ?[:.)] +(.+?)(?: +(?:A|Answer): +(.*))?", re.IGNORECASE)
MARKED_ANSWER = re.compile(r"^(?:A|Answer) ?\d*: +")
SENTENCE_END = re.compile(r"(?<=[.!?]\s)(?=\S)|(?<=[。！？\n])")


def split(text: str, name: str) -> Iterator[tuple[str, str]]:
    """Each passage's heading and body. `name` heads whatever has no heading."""
    for headings, lines in _sections(text):
        while len(headings) > 1 and count_tokens(" > ".join(headings)) > MAX_HEADING_TOKENS:
            headings = headings[1:]
        heading, *rest = _pack(" > ".join(headings) or name, MAX_HEADING_TOKENS)
        for body in _pack("\n".join([*rest, *lines]), MAX_TOKENS - count_tokens(heading)):
            yield heading, body


def count_tokens(text: str) -> int:
    return len(TOKEN.findall(text))


def _pack(text: str, most: int) -> Iterator[str]:
    """Pieces of at most `most` tokens, cut between sentences, or else between words."""
    piece, size = "", 0
    for sentence in SENTENCE_END.split(text):
        fits = count_tokens(sentence) <= most
        for part in [sentence] if fits else re.findall(rf"\S{{1,{most}}}\s*", sentence):
            if size + (tokens := count_tokens(part)) > most:
                yield piece.strip()
                piece, size = "", 0
            piece, size = piece + part, size + tokens
    if size:
        yield piece.strip()


def _sections(text: str) -> Iterator[tuple[list[str], list[str]]]:
    """The headings in force, outermost first, and the lines under them."""
    headings: dict[int, str] = {}
    lines: list[str] = []
    for level, line in _outline(text):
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


def _outline(text: str) -> Iterator[tuple[int, str]]:
    """Plain lines, each with its level."""
    if front := FRONT_MATTER.match(text):
        text = text[front.end() :]
        if (title := TITLE.search(front[2])) and title[1].strip():
            yield -1, title[1]
    parser, links = _parser(), dict[str, Any]()
    # Markup within a block is left until that block is wanted, so that the GIL is never held for long.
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
            plain = _plain(parser, block.content, links)
            if cells:
                cells[-1] = " ".join(plain.split())
            elif level == TEXT:
                yield from _paragraph(plain, marker)
            elif plain:
                yield level, " ".join(plain.split())
            level, marker = TEXT, ""


def _paragraph(text: str, marker: str) -> Iterator[tuple[int, str]]:
    """A line that is a question heads what follows it."""
    starts_sentence = True
    for line in filter(None, (" ".join(each.split()) for each in text.splitlines())):
        if marked := MARKED_QUESTION.fullmatch(line):
            yield QUESTION, marked[1]
            if marked[2]:
                yield TEXT, marked[2]
        elif starts_sentence and re.fullmatch(r"(?!A:)[^.!?]+\?", line):
            yield QUESTION, line
        else:
            yield TEXT, marker + MARKED_ANSWER.sub("", line)
        starts_sentence, marker = line[-1] in ".!?", ""


def _plain(parser: "MarkdownIt", markup: str, links: dict[str, Any]) -> str:
    words = []
    for token in parser.parseInline(markup, links)[0].children or []:
        if token.type in ("softbreak", "hardbreak"):
            words.append("\n")
        elif token.type == "html_inline":
            words.append(" ")
        else:
            words.append(token.content)
    return "".join(words).strip()


def _parser() -> "MarkdownIt":
    try:
        from markdown_it import MarkdownIt
    except ModuleNotFoundError as error:
        raise needs_engine(error) from None
    return MarkdownIt().enable("table").disable(["code", "html_block"])  # people indent prose, and wrap it in tags
