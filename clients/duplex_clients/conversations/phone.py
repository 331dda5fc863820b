"""The caller's end of a test that has `phone`. It plays the carrier, and is used as a `DuplexSession` is."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, Self
from xml.etree.ElementTree import Element

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from duplex import DuplexError, Event
from duplex.frames import Pcm
from duplex.streaming import twilio, wire
from duplex.streaming.client import hang_up
from duplex_clients.conversations.checks import Transferred
from duplex_clients.conversations.script import Phone
from duplex_clients.harness.dialects import Access
from duplex_clients.harness.trace import Trace
from duplex_clients.harness.twilio import Twilio


class PhoneCall:
    _socket: ClientConnection

    def __init__(self, url: str, access: Access, phone: Phone, options: dict[str, Any]) -> None:
        self._url, self._access, self._phone = url, access, phone
        self._options = {name: value for name, value in options.items() if value is not None}
        self._metadata = self._options.pop("metadata", {})
        self._failure: DuplexError | None = None

    async def __aenter__(self) -> Self:
        carrier = self._carrier = Twilio(Trace(time.monotonic(), ready=time.monotonic()), {})
        carrier.form |= {"From": self._phone.from_}
        if self._phone.answered_by:  # only a call that the server placed has it
            carrier.form |= {"Direction": "outbound-api", "AnsweredBy": self._phone.answered_by}
        await self._open(await carrier.ring(self._url, self._access), self._metadata)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await hang_up(self._socket)

    async def _open(self, document: Element, metadata: dict[str, str]) -> None:
        headers = {twilio.TEST_HEADER: "1"}
        socket = await self._carrier.open_stream(document, metadata, self._access.api_key, headers)
        for message in self._carrier.opening(options=self._options):
            await socket.send(message)
        self._socket, self._action = socket, next(document.iter("Connect")).attrib["action"]

    async def send(self, pcm: Pcm) -> None:
        await self._send(*self._carrier.encode(pcm))

    async def send_text(self, text: str) -> None:
        await self._send(self._carrier.message("text", {"text": text}))

    async def press(self, key: str) -> None:
        await self._send(self._carrier.message("dtmf", {"track": "inbound_track", "digit": key}))

    async def _send(self, *messages: str) -> None:
        with contextlib.suppress(ConnectionClosed):  # the reader finds out why
            for message in messages:
                await self._socket.send(message)

    async def __aiter__(self) -> AsyncIterator[Event | Transferred]:
        while True:
            with contextlib.suppress(ConnectionClosed):
                async for data in self._socket:
                    if event := self._decode(data):
                        yield event
            following = await self._carrier.post(self._action)
            if self._failure:  # only now, since the server waits to be asked what follows
                raise self._failure
            if (dial := following.find("Dial")) is not None:
                following = await self._dial(dial)
                yield Transferred(dial[0].text or "")
            if apology := following.findtext("Say"):
                raise DuplexError("connection_lost", f"The stream ended, and the caller was told: {apology}")
            if following.find("Connect") is None:
                return
            await self._open(following, {})

    async def _dial(self, dial: Element) -> Element:
        """Be the person who is rung, or nobody. Returns the TwiML for what follows."""
        answers = self._phone.transfer_answered
        url = dial[0].get("url") if answers else None
        while url:
            url = (await self._carrier.post(url)).findtext("Redirect")
        status = {"DialCallStatus": "completed" if answers else "no-answer", "DialBridged": str(answers).lower()}
        return await self._carrier.post(action, **status) if (action := dial.get("action")) else Element("Response")

    def _decode(self, data: str | bytes) -> Event | None:
        if isinstance(data, bytes):
            return wire.decode_audio(data, "s16")
        if "event" in (message := wire.parse(data, None)):
            self._carrier.take(data, time.monotonic())
            return None
        if message["type"] == "fatal":
            self._failure = DuplexError(message["code"], message["message"])
        return event if isinstance(event := wire.decode_event(message), Event) else None
