"""What an operator can set about a server, apart from its engine."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    loopback_only: bool = True  # where it listens
    max_connections: int = 1024
    handshake_s: float = 10.0
    idle_s: float = 300.0
    resume_s: float = 30.0
    grace_s: float = 60.0
    certificate: tuple[Path, Path] | None = None  # and its key
    page: Path | None = None  # a folder with an index.html
