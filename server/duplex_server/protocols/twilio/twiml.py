"""TwiML, the XML that tells Twilio what to do with a call. It is built as a tree, so that text stays text."""

import re
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from duplex.errors import DuplexError

APOLOGY = "Sorry, we cannot take your call right now. Please try again later."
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


def apologise(error: DuplexError) -> bytes:
    """In Twilio's own voice. An agent's refusal is meant for the caller, and other errors are not."""
    say = Element("Say")
    say.text = error.message[:MAX_SAID_CHARS] if error.code == "refused" else APOLOGY
    return document(say, Element("Hangup"))


def dial(to: str) -> bytes:
    verb, text = Element("Dial"), to.strip() if isinstance(to, str) else ""
    if re.fullmatch(r"sips?:[!-~]{1,250}", text):
        SubElement(verb, "Sip").text = text
    elif re.fullmatch(r"\+[1-9][0-9]{6,14}", number := re.sub(r"\(0\)|[\s().\-\u2010-\u2015\u202a-\u202e]", "", text)):
        SubElement(verb, "Number").text = number
    else:
        message = 'transfer takes a number with its country code, such as "+1 202 555 0123", or a sip: address.'
        raise DuplexError("invalid_argument", message)
    return document(verb)
