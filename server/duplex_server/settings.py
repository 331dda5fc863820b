"""What an operator can set about a server, apart from its engine."""

from dataclasses import dataclass
from pathlib import Path

from duplex.errors import DuplexError
from duplex.options.rules import PATH, TEXT, WORDS, checked, declared, integer, number, option
from duplex.streaming.twilio import public_base

SECONDS = number(0.001, 1e9)
STRINGS = WORDS._replace(
    wanted="a list of strings in which no token, address or key is empty",
    accepts=lambda values: WORDS.accepts(values) and all(map(str.strip, values)),
    convert=lambda values: tuple(map(str.strip, values)),
)
PUBLIC_URL = TEXT._replace(convert=public_base)


@dataclass(frozen=True)
class Settings:
    api_keys: tuple[str, ...] = option((), STRINGS, "--api-key KEY", "require this key", "secret")
    allowed_origins: tuple[str, ...] = option((), STRINGS, "--allow-origin URL", "let this site's pages connect")
    public_url: str | None = option(None, PUBLIC_URL, "--public-url URL", "the address at which Twilio reaches it")
    twilio_auth_tokens: tuple[str, ...] = option(
        (), STRINGS, "--twilio-auth-token TOKEN", "check phone calls' signatures", "secret"
    )
    ice_servers: tuple[str, ...] = option(
        (), STRINGS, "--ice-server URL", "for WebRTC: stun:HOST:PORT or turn:USER:PASSWORD@HOST:PORT", "secret"
    )
    ice_addresses: tuple[str, ...] = option((), STRINGS, "--ice-address IP", "carry WebRTC media on this address")
    page: Path | None = option(None, PATH, "--static DIR", "serve this page in place of the demo")
    max_connections: int = option(1024, integer(1, 2**31), "--max-connections N", "default: 1024")
    idle_s: float = option(300.0, SECONDS, "--idle-s S", "end silent sockets (default: 300)")
    grace_s: float = option(60.0, SECONDS, "--grace-s S", "for calls, after SIGTERM (default: 60)")
    handshake_s: float = 10.0
    resume_s: float = 30.0
    loopback_only: bool = True  # where it listens
    certificate: tuple[Path, Path] | None = None  # and its key

    def __post_init__(self) -> None:
        vars(self).update(checked(Settings, {name: getattr(self, name) for name in declared(Settings)}))
        if self.twilio_auth_tokens and not self.public_url:
            message = "Twilio signs the URL that it calls, so its auth token needs --public-url (public_url) too."
            raise DuplexError("invalid_option", message)
