"""What an operator can set about a server, apart from its engine."""

import re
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
ACCOUNT_SID = TEXT._replace(
    wanted="AC and 32 hexadecimal digits",
    accepts=lambda value: isinstance(value, str) and bool(re.fullmatch(r"AC[0-9a-fA-F]{32}", value.strip())),
    convert=str.strip,
)
API_URL = TEXT._replace(  # the auth token goes there
    wanted="an https:// address",
    accepts=lambda value: (
        isinstance(value, str) and bool(re.fullmatch(r"(https://[\w.-]+|http://127\.0\.0\.1)(:\d+)?/?", value))
    ),
    convert=lambda value: value.rstrip("/"),
)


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
    twilio_account_sid: str | None = option(None, ACCOUNT_SID, "--twilio-account-sid SID", "place calls, at /v1/calls")
    twilio_api_url: str = option("https://api.twilio.com", API_URL, "--twilio-api-url URL", "for another Twilio region")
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
        if self.twilio_account_sid and not (self.twilio_auth_tokens and self.api_keys):
            message = "Placing calls costs money, so --twilio-account-sid needs --api-key, and --twilio-auth-token too."
            raise DuplexError("invalid_option", message)
