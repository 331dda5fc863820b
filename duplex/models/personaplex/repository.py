"""A place that holds a model's files: a folder, or a repository on the hub."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from duplex.errors import DuplexError
from duplex.system.hub import hub_file, is_cached, optional_hub_file

OTHER_REPOSITORY = re.compile(r"hf://([^/]+/[^/]+)/(.+)")  # how Kyutai's configs name a file that lives elsewhere


class Repository(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def _find(self, file: str) -> Path | None: ...

    def optional(self, file: str) -> Path | None:
        return self._find(file)

    def required(self, file: str, flag: str | None = None) -> Path:
        """`flag` is the one that can supply the file from elsewhere."""
        elsewhere = OTHER_REPOSITORY.fullmatch(file)
        path = hub_file(*elsewhere.groups()) if elsewhere else self._find(file)
        if path is None or not path.is_file():
            advice = f"Add it, or name one with {flag}." if flag else "The model needs that file."
            raise DuplexError("invalid_model", f"{file} is missing from {self.name}. {advice}")
        return path

    def voices(self) -> Path | None:
        return self.optional("voices.tgz")


class Folder(Repository):
    def __init__(self, path: Path, name: str | None = None) -> None:
        super().__init__(name or str(path))
        self._path = path

    def _find(self, file: str) -> Path | None:
        return self._path / file if (self._path / file).exists() else None

    def voices(self) -> Path | None:
        return self._find("voices") or super().voices()


class HubRepository(Repository):
    def __init__(self, name: str, main_files: Sequence[str]) -> None:
        super().__init__(name)
        self._main_files = main_files

    @functools.cached_property
    def _was_downloaded(self) -> bool:
        """Decided before our own first download, during which every failure must be reported."""
        return any(is_cached(self.name, file) for file in self._main_files)

    def _find(self, file: str) -> Path | None:
        return hub_file(self.name, file)

    def optional(self, file: str) -> Path | None:
        return optional_hub_file(self.name, file) if self._was_downloaded else self._find(file)


class NoFiles(Repository):
    """Stands in for a hub repository when options name every file that the model needs."""

    def _find(self, file: str) -> Path | None:
        return None
