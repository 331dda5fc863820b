"""Text files as people's editors save them."""

import codecs
from pathlib import Path

from duplex.errors import DuplexError

MAX_BYTES = 2**20


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DuplexError("invalid_file", f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise DuplexError("invalid_file", f"{path} is over 1 MiB, which is too large for a prompt or a configuration.")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        raise DuplexError("invalid_file", f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise DuplexError("invalid_file", f"{path} has a NUL character, so it is not plain text.")
    if not text.strip():
        raise DuplexError("invalid_file", f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data:  # no mark, but the high bytes of Latin text give UTF-16 away
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    return "utf-8-sig"
