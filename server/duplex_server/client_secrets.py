"""Client secrets: short-lived stand-ins for an API key, which a page may hold.

A secret carries its own expiry and settings, sealed with the key that asked for it. So no server stores anything,
every worker with that key accepts it, and withdrawing the key withdraws its secrets.
"""

import base64
import functools
import hashlib
import json
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cryptography.fernet import Fernet, InvalidToken, MultiFernet

from duplex.errors import DuplexError

PREFIX = "ek_1"  # OpenAI's browser SDK takes nothing but "ek_". The digit is the format's version
MAX_CHARACTERS = 7000  # it travels in a header, and proxies commonly stop at 8 KiB


class Secret(NamedTuple):
    session: dict[str, Any]
    identity: Mapping[str, str] = {}


@functools.cache
def cipher(key: str) -> Fernet:
    """Slow on purpose, since whoever holds a secret can test guesses at the key."""
    derived = hashlib.scrypt(key.encode(), salt=b"duplex client secret", n=2**14, r=8, p=1, dklen=32)
    return Fernet(base64.urlsafe_b64encode(derived))


def seal(key: str, expires_at: int, secret: Secret) -> str:
    token = cipher(key).encrypt(zlib.compress(json.dumps([expires_at, *secret]).encode()))
    if len(token) > MAX_CHARACTERS:
        raise DuplexError(
            "too_large",
            "This session is too long to travel in a secret. Send its instructions and tools with the offer or in "
            "session.update, or set them in the server's agent.",
        )
    return PREFIX + token.decode().rstrip("=")  # a WebSocket's subprotocol cannot hold "="


def unseal(secret: bytes, keys: Sequence[str]) -> Secret | None:
    """None if none of these keys made it. Raises if it has expired."""
    if not secret.startswith(PREFIX.encode()) or len(token := secret[len(PREFIX) :]) > MAX_CHARACTERS:
        return None
    try:
        packed = MultiFernet(map(cipher, keys)).decrypt(token + b"=" * (-len(token) % 4))
        # A server with no key opens what anyone has sealed, so even this is a caller's input.
        expires_at, *parts = json.loads(zlib.decompressobj().decompress(packed, 2**18))
        expired, opened = time.time() >= expires_at, Secret(*map(dict, parts))
    except (InvalidToken, zlib.error, ValueError, TypeError, RecursionError):
        return None
    if expired:
        raise DuplexError("secret_expired", "This client secret has expired. Ask your server for a new one.")
    return opened
