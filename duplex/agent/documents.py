"""Lists and reads a folder of knowledge."""

import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from duplex.agent.passages import MARKDOWN, PLAIN, Passage, split
from duplex.errors import DuplexError
from duplex.system.textfile import read_text

MAX_MIB, MAX_ENTRIES, MAX_PASSAGES = 2, 5000, 10_000

Listing = dict[str, tuple[int, ...]]  # for each file, its size, and whatever else an edit changes


def list_folder(root: Path) -> Listing:
    try:
        return {
            path.relative_to(root).as_posix(): (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            for path, status in _walk(root)
        }
    except OSError as error:
        raise DuplexError("invalid_file", f"Cannot read {error.filename} for knowledge: {error.strerror}.") from None


def left_out(listing: Listing) -> list[str]:
    return [name for name, (size, *_) in listing.items() if not size or not name.lower().endswith(MARKDOWN + PLAIN)]


def read_folder(root: Path, listing: Listing) -> list[Passage]:
    others = left_out(listing)
    names = sorted(listing.keys() - others)
    if sum(listing[name][0] for name in names) > MAX_MIB << 20:
        raise DuplexError("invalid_file", f"{root} has over {MAX_MIB} MiB of text, which is too much for knowledge.")
    passages: dict[str, Passage] = {}  # by text, so that copies do not crowd out the rest
    for name in names:
        for passage in split(name, read_text(root / name, MAX_MIB)):
            passages.setdefault(passage.text, passage)
            if len(passages) > MAX_PASSAGES:
                raise DuplexError("invalid_file", f"{root} makes over {MAX_PASSAGES} passages, which is too many.")
            time.sleep(0.0001)  # hands the GIL to the event loop, which would wait 5 ms for it after every read
    if not passages:
        advice = f" Save files such as {others[0]} as text." if others else ""
        raise DuplexError("invalid_file", f"{root} has no .md or .txt file with any text for knowledge.{advice}")
    return list(passages.values())


def _walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Links are followed, as a Kubernetes volume is made of them, but no folder is entered twice."""
    folders, entered, entries = [root], {root}, 0
    for folder in folders:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        if (entries := entries + len(paths)) > MAX_ENTRIES:
            raise DuplexError("invalid_file", f"{root} has over {MAX_ENTRIES} files, which is too many for knowledge.")
        for path in paths:
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                yield path, status
            elif stat.S_ISDIR(status.st_mode) and path.resolve() not in entered:
                entered.add(path.resolve())
                folders.append(path)
