"""A stream's custom parameters: all that passes from the webhook to the call, which may be on another worker."""

from collections.abc import Mapping
from typing import Any

from duplex.errors import DuplexError
from duplex.options import check_session_options
from duplex.streaming.twilio import OPTION_PREFIX

CALL_FIELDS = {  # of Twilio's form, and their names in `metadata`
    "From": "from",
    "To": "to",
    "Direction": "direction",
    "ForwardedFrom": "forwarded_from",
    "CallerName": "caller_name",
    "StirVerstat": "stir_verstat",
}
OPTIONS = ("prompt", "voice", "greeting", "language", "mode", "barge_in", "lora")
FLAGS = {"true": True, "false": False}


def from_webhook(query: Mapping[str, str], form: Mapping[str, str]) -> dict[str, str]:
    parameters = {name.removeprefix("metadata."): value for name, value in query.items()}
    parameters |= {name: form[field] for field, name in CALL_FIELDS.items() if form.get(field)}
    session_options(parameters)  # a mistake in the URL is better refused here, where Twilio's console shows why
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
