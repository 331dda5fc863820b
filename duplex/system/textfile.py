"""Text files as people's editors save them."""

import json
from pathlib import Path

from duplex.errors import DuplexError


def read_text(path: Path, most_mib: int = 1) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read((most_mib << 20) + 1)
    except OSError as error:
        raise DuplexError("invalid_file", f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most_mib << 20:
        raise DuplexError("invalid_file", f"{path} is over {most_mib} MiB, which is too large for a file of this kind.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise DuplexError("invalid_file", f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise DuplexError("invalid_file", f"{path} has a NUL character, so it is not plain text.")
    if not text.strip():
        raise DuplexError("invalid_file", f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
