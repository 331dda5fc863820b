"""A stream's custom parameters: all that passes from the webhook to the call, which may be on another worker."""

import hmac
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from duplex.errors import DuplexError
from duplex.options import check_session_options
from duplex.streaming.twilio import CALL_FIELDS, OPTION_PREFIX, SEAL, packed, seal
from duplex_server.protocols.twilio.twiml import as_written
from duplex_server.siblings import Siblings

OPTIONS = ("prompt", "voice", "greeting", "language", "mode", "barge_in", "lora")
FLAGS = {"true": True, "false": False}
MAX_PARAMETERS = 256


def from_webhook(query: Mapping[str, str], form: Mapping[str, str]) -> dict[str, str]:
    parameters = {name.removeprefix("metadata."): value for name, value in query.items()}
    parameters |= {name: form[field] for field, name in CALL_FIELDS.items() if form.get(field)}
    parameters = {as_written(name): as_written(value) for name, value in parameters.items()}
    session_options(parameters)  # a mistake in the URL is better refused here, where Twilio's console shows why
    if len(parameters := packed(parameters)) >= MAX_PARAMETERS:
        raise DuplexError("invalid_option", "The webhook's URL holds too much. Set a long prompt in an agent.")
    return parameters


def session_options(parameters: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {"metadata": {}}
    for name, value in parameters.items():
        if not name.startswith(OPTION_PREFIX):
            options["metadata"][name] = value
        elif (option := name.removeprefix(OPTION_PREFIX)) in OPTIONS:
            options[option] = FLAGS.get(value.lower(), value) if option in ("greeting", "barge_in") else value
        else:
            message = f"{name[:40]!a} cannot be set here. These can: {', '.join(OPTIONS)}. An agent sets the others."
            raise DuplexError("invalid_option", message)
    return check_session_options(options)


class Seals:
    """Checks that a stream's parameters are those of its TwiML. On this worker, each seal opens one call."""

    def __init__(self, auth_tokens: Sequence[str], siblings: Siblings) -> None:
        self._auth_tokens, self._siblings = auth_tokens, siblings
        self._used: dict[str, int] = {}  # until they expire

    def check(self, call_sid: str, parameters: Mapping[str, str]) -> None:
        given, now = parameters.get(SEAL, ""), time.time()
        rest = {name: value for name, value in parameters.items() if name != SEAL}
        expires_at = int(parts[1]) if (parts := re.fullmatch(r"1\.([0-9]{1,12})\.[0-9a-f]{64}", given)) else 0
        for expired in [each for each, until in self._used.items() if until <= now]:
            del self._used[expired]
            self._siblings.release(expired)
        if not (
            parts and any(hmac.compare_digest(given, seal(t, call_sid, rest, expires_at)) for t in self._auth_tokens)
        ):
            problem = "are not signed for this call. In TwiML of your own, use duplex.sign_twilio_stream"
        elif expires_at <= now or given in self._used or not self._siblings.claim(given):
            problem = "have expired, or have opened a call already"
        else:
            self._used[given] = expires_at
            return
        raise DuplexError("invalid_signature", f"The stream's parameters {problem}.")
