"""TwiML, the XML that tells Twilio what to do with a call. It is built as a tree, so that text stays text."""

import re
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from duplex.errors import DuplexError
from duplex.streaming.twilio import e164, sip_address

APOLOGY = "Sorry, we cannot take your call right now. Please try again later."
A_NUMBER = 'a number with its country code, such as "+1 202 555 0123"'
MAX_SAID_CHARS = 1000
NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")  # not even as escapes
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


def as_written(text: str) -> str:
    """As it will be after a trip through TwiML."""
    return NOT_XML.sub(REPLACEMENT, text)


def document(*verbs: Element) -> bytes:
    response = Element("Response")
    response.extend(verbs)
    return f'<?xml version="1.0" encoding="UTF-8"?>{as_written(tostring(response, "unicode"))}'.encode()


def connect(url: str, parameters: Mapping[str, str]) -> bytes:
    """Stream the call to `url`, and when the stream ends, ask the same URL what to do next."""
    verb = Element("Connect", action=url)
    stream = SubElement(verb, "Stream", url=url.replace("http", "ws", 1))
    for name, value in parameters.items():
        SubElement(stream, "Parameter", name=name, value=value)
    return document(verb)


def hang_up() -> bytes:
    return document(Element("Hangup"))


def apologise(error: DuplexError | None = None) -> bytes:
    """In Twilio's own voice. An agent's refusal is meant for the caller, and other errors are not."""
    say = Element("Say")
    say.text = error.message[:MAX_SAID_CHARS] if error and error.code == "refused" else APOLOGY
    return document(say, Element("Hangup"))


def say_and_ask(text: str, url: str) -> bytes:
    say, redirect = Element("Say"), Element("Redirect")
    say.text, redirect.text = text, url
    return document(say, redirect)


def dial(to: str, caller_id: str | None, calling: str, called: str) -> tuple[Element, Element]:
    """The verb, and the noun in it.

    Left alone, Twilio shows the caller's own number. If they have none, it drops the call with error 13214.
    """
    verb = Element("Dial")
    if address := sip_address(to):
        SubElement(verb, "Sip").text = address
    elif number := e164(to):
        SubElement(verb, "Number").text = number
        if caller_id is None and calling and not e164(calling):
            caller_id = called
    else:
        raise DuplexError("invalid_argument", f"transfer takes {A_NUMBER}, or a sip: address.")
    if caller_id is not None:
        if not (shown := e164(caller_id)):
            raise DuplexError("invalid_argument", f"This transfer needs a caller_id of your account's: {A_NUMBER}.")
        verb.set("callerId", shown)
    return verb, verb[0]
