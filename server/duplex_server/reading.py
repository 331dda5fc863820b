"""How a server reads what a caller sent: in pieces that each take about a millisecond, with a pause between them."""

import binascii
import json
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from duplex.errors import DuplexError
from duplex.streaming.wire import parse
from duplex.system.share import pause

MAX_JSON_CHARS = 2 * 2**20  # apart from one field of base64
MAX_JSON_VALUES = 50_000  # each takes the parser far longer than a character does
PIECE_BYTES = 48_000  # whole samples in every encoding
BASE64_PIECE_CHARS = 2**17
LONGEST_ESCAPE = len(r"\u002b")

_BASE64_FIELD = re.compile(r'"(audio|base64|payload)"\s*:\s*"\Z')


class Undecoded(str):
    """A long text message, with one character for each byte of its UTF-8.

    One emoji makes Python hold all of a text in four bytes a character, and decoding 21 MiB so takes 0.2 s.
    """


def _too_large() -> DuplexError:
    return DuplexError(
        "invalid_message",
        f"A message holds at most {MAX_JSON_VALUES} values and {MAX_JSON_CHARS >> 20} MiB of JSON, "
        "besides its audio or its voice, which must be valid base64.",
    )


def pieces(data: bytes, size: int = PIECE_BYTES) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))


async def read_json(data: str | bytes, tag: str | None = "type") -> dict[str, Any]:
    """A JSON object, whose kind is the string at `tag`. Base64 that is too long for one piece comes back decoded."""
    if len(data) <= MAX_JSON_VALUES:
        return parse(data, tag)
    rest, hook = data, None
    if len(data) > MAX_JSON_CHARS:
        rest, hook = await _without_base64(data if isinstance(data, str) else data.decode("latin-1"))
        if isinstance(data, bytes | Undecoded):
            rest = rest.encode("latin-1")
    text = rest if isinstance(rest, str) else _text_of(rest)
    if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
        raise _too_large()
    await pause()
    fields = parse(text, tag, hook)
    await pause()
    return fields


def _text_of(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DuplexError("invalid_message", "A message must be JSON, in UTF-8.") from None


async def _without_base64(text: str) -> tuple[str, Callable[[dict[str, Any]], Any]]:
    """The JSON with a stand-in for the string that is most of it, and a hook that puts that string's bytes back."""
    middle = len(text) // 2
    start, end = text.rfind('"', 0, middle) + 1, text.find('"', middle)
    field = _BASE64_FIELD.search(text, max(0, start - 100), start)
    if not field or end < 0 or len(text) - (end - start) > MAX_JSON_CHARS:
        raise _too_large()
    name, stand_in = field[1], secrets.token_hex(16)
    try:
        content = await _decode_base64(text, start, end)
    except ValueError:
        raise _too_large() from None
    return text[:start] + stand_in + text[end:], lambda o: o | {name: content} if o.get(name) == stand_in else o


async def _decode_base64(text: str, start: int, end: int) -> memoryview:
    """A view, since an error message may show a value, and it would take long to show megabytes."""
    content, rest = bytearray(), ""
    while start < end:
        await pause()
        stop = min(start + BASE64_PIECE_CHARS, end)
        if stop < end and (escape := text.find("\\", stop - LONGEST_ESCAPE + 1, stop)) >= 0:
            stop = escape  # some encoders escape "/" or "+"
        piece = text[start:stop]
        piece = rest + (json.loads(f'"{piece}"') if "\\" in piece else piece)
        whole = len(piece) if stop == end else len(piece) - len(piece) % 4
        content += binascii.a2b_base64(piece[:whole], strict_mode=True)
        start, rest = stop, piece[whole:]
    return memoryview(content)
