"""What both ends of /v1/twilio need: how Twilio signs a request, and how it frames a message."""

import base64
import hmac
import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from duplex.errors import DuplexError

PATH = "/v1/twilio"
SIGNATURE_HEADER = "X-Twilio-Signature"
TEST_HEADER = "X-Duplex-Test"  # on a stream from `duplex test`
MEDIA_FORMAT = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
BYTES_PER_MS = 8
OPTION_PREFIX = "option."  # a custom parameter that is a session option, and not metadata
SEAL = "duplex.signature"  # the custom parameter that vouches for the others
BACK = "duplex.back"  # on a stream that returns a caller to their call
PACKED = "duplex.packed."  # and a number: a piece of the parameters that are too long for Twilio
MAX_PARAMETER_BYTES, PIECE_CHARS = 499, 480  # Twilio's limit is on a name and its value together
CALL_FIELDS = {  # of Twilio's form, and their names in `metadata`
    "From": "from",
    "To": "to",
    "Direction": "direction",
    "ForwardedFrom": "forwarded_from",
    "CallerName": "caller_name",
    "StirVerstat": "stir_verstat",
    "AnsweredBy": "answered_by",
}
PHONE_FIELDS = ("call_sid", "account_sid", *CALL_FIELDS.values())


def e164(text: object) -> str | None:
    """A phone number, from the ways in which people write it."""
    number = re.sub(r"\(0\)|[\s().\-\u2010-\u2015\u202a-\u202e]", "", text) if isinstance(text, str) else ""
    return number if re.fullmatch(r"\+[1-9][0-9]{6,14}", number) else None


def sip_address(text: object) -> str | None:
    return text.strip() if isinstance(text, str) and re.fullmatch(r"sips?:[!-~]{1,250}", text.strip()) else None


def without_phone_fields(metadata: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in metadata.items() if name not in PHONE_FIELDS}


def sign_twilio_stream(
    auth_token: str, call_sid: str, parameters: Mapping[str, str], expires_s: float = 300
) -> dict[str, str]:
    """The `<Parameter>`s for a `<Stream>` in TwiML of your own: these, and one that proves that they came from you."""
    parameters = packed({name: value for name, value in unpacked(parameters).items() if name != SEAL})
    return parameters | {SEAL: seal(auth_token, call_sid, parameters, math.ceil(time.time() + expires_s))}


def packed(parameters: Mapping[str, str]) -> dict[str, str]:
    """The long ones go in pieces of base64, so that no cut falls in a character or leaves a space at an end."""
    long = {name: value for name, value in parameters.items() if _is_too_long(name + value)}
    text = base64.b64encode(json.dumps(long, ensure_ascii=False).encode(errors="replace")).decode() if long else ""
    pieces = {f"{PACKED}{at // PIECE_CHARS}": text[at : at + PIECE_CHARS] for at in range(0, len(text), PIECE_CHARS)}
    return {name: value for name, value in parameters.items() if name not in long} | pieces


def _is_too_long(text: str) -> bool:
    return len(text.encode(errors="replace")) > MAX_PARAMETER_BYTES


def unpacked(parameters: Mapping[str, str]) -> dict[str, str]:
    short = {name: value for name, value in parameters.items() if not name.startswith(PACKED)}
    try:
        text = "".join(parameters[f"{PACKED}{number}"] for number in range(len(parameters) - len(short)))
        long = json.loads(base64.b64decode(text, validate=True)) if text else {}
    except (KeyError, ValueError, RecursionError):
        long = None
    if not (isinstance(long, dict) and all(isinstance(value, str) for value in long.values())):
        raise DuplexError("invalid_message", f"The parameters named {PACKED}N are incomplete, or are not Duplex's own.")
    return long | short


def seal(auth_token: str, call_sid: str, parameters: Mapping[str, str], expires_at: int) -> str:
    """Twilio signs a stream's URL and nothing more, so whoever saw that signature could bring any parameters."""
    sealed = json.dumps([SEAL, call_sid, expires_at, sorted(parameters.items())])
    return f"1.{expires_at}.{hmac.digest(auth_token.encode(), sealed.encode(), 'sha256').hex()}"


def signature(token: str, url: str, form: Iterable[tuple[str, str]] = (), digest: str = "sha1") -> str:
    signed = url + "".join(name + value for name, value in sorted(set(form)))
    return base64.b64encode(hmac.digest(token.encode(), signed.encode(), digest)).decode()


def message(event: str, stream_sid: str, **fields: Any) -> str:
    return json.dumps({"event": event, "streamSid": stream_sid, **fields})


def public_base(url: str) -> str:
    """A server's public address, as people paste it: with or without a last slash, or the route's own path."""
    parts = re.fullmatch(r"(https?)://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^\s?#]*)?", url.strip(), re.I | re.A)
    if not parts:
        raise DuplexError(
            "invalid_option", "The public URL must be like https://voice.example.com, with no password or query."
        )
    scheme, host, port, path = parts.groups("")
    return f"{scheme}://{host}{port}".lower() + path.rstrip("/").removesuffix(PATH)
