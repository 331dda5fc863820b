"""One transfer: the TwiML for each of Twilio's requests about it, and what those say of how it went."""

import asyncio
from collections.abc import Mapping
from typing import Literal

from duplex.errors import DuplexError
from duplex_server.agents import TransferRequest
from duplex_server.protocols.twilio import twiml

RING_S = 20  # for a caller who can come back. Much longer, and a mobile's voicemail would answer
REPORT_WITHIN_S = 60.0  # and the time that the brief takes
BRIEF_CHARS_PER_S = 4  # as in Chinese. English is read out faster
UNANSWERED = ("busy", "no-answer", "failed")

Ending = Literal["connected", "unanswered", "hung_up"]


class Transfer:
    """`url` is the call's own. Twilio reports on `Dial` only when the two have finished talking, which is too late.

    So whoever answers is given TwiML first, and its last request says that they are being connected.
    """

    def __init__(self, request: TransferRequest, url: str, calling: str, called: str) -> None:
        self.request, self.url = request, url
        self.is_followed = bool(request.brief or request.come_back)
        self.report_within_s = REPORT_WITHIN_S + len(request.brief or "") / BRIEF_CHARS_PER_S
        loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[Ending] = loop.create_future()
        self.result: asyncio.Future[bool | DuplexError] = loop.create_future()  # for the agent
        self.way_back: bytes | None = None  # TwiML, if the agent is waiting
        if request.brief and len(request.brief) > twiml.MAX_SAID_CHARS:
            raise DuplexError("invalid_argument", f"A brief has at most {twiml.MAX_SAID_CHARS} characters.")
        dial, party = twiml.dial(request.to, request.caller_id, calling, called)
        if self.is_followed:
            dial.set("action", f"{url}?step=dialled")
            party.set("url", f"{url}?step={'brief' if request.brief else 'connected'}")
        if request.come_back:
            dial.set("timeout", str(RING_S))
        self.document = twiml.document(dial)

    def answer(self, step: str, form: Mapping[str, str]) -> bytes:
        if step == "brief":
            return twiml.say_and_ask(self.request.brief or "", f"{self.url}?step=connected")
        if step == "connected":
            self.end("connected")
            return twiml.document()
        if form.get("DialBridged") == "true":
            self.end("connected")
        elif form.get("CallStatus") == "completed":
            self.end("hung_up")
        else:  # `DialCallStatus` is "completed" also when they hang up during the brief
            self.end("unanswered")
        return self.way_back if self.way_back and self.ending.result() == "unanswered" else twiml.hang_up()

    def end(self, ending: Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)

    def tell_agent(self, result: bool | DuplexError) -> None:
        if not self.result.done():
            self.result.set_result(result)


def answer_afterwards(step: str, form: Mapping[str, str]) -> bytes:
    """For a transfer that this worker does not know: the two have been talking, or the call was lost."""
    if step != "dialled":
        return twiml.document()
    return twiml.apologise() if form.get("DialCallStatus") in UNANSWERED else twiml.hang_up()
