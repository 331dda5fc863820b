"""A server's other front ends. They share a folder, where each has a socket under its own name."""

import contextlib
import hashlib
import os
from pathlib import Path

SUPERVISOR = "supervisor"  # its socket


class Siblings:
    """With no `folder`, this is the server's only process."""

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.name, self.folder = name, folder
        self.roomiest: str | None = None  # one that would take a call, as last heard

    def claim(self, key: str) -> bool:
        """Returns False if any front end, this one too, holds it already."""
        try:
            if self.folder:
                os.symlink(self.name, self._link(key))
        except FileExistsError:
            return False
        return True

    def release(self, key: str) -> None:
        if self.holder(key) == self.name:
            self._link(key).unlink(missing_ok=True)

    def holder(self, key: str) -> str | None:
        with contextlib.suppress(OSError):
            return os.readlink(self._link(key)) if self.folder else None
        return None

    def address(self, name: str | None) -> Path | None:
        """Of another front end. A caller may have given the name."""
        is_other = name and name != self.name and len(name) == len(self.name) and name.isascii() and name.isalnum()
        return self.folder / f"front-{name}" if self.folder and is_other else None

    def _link(self, key: str) -> Path:
        assert self.folder
        return self.folder / hashlib.sha256(key.encode(errors="replace")).hexdigest()
