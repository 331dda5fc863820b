"""/v1/twilio, as the carrier speaks it: it rings the webhook, opens the stream, and returns marks as audio plays."""

import asyncio
import base64
import http.client
import json
import math
import secrets
from collections import deque
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit, urlunsplit
from urllib.request import Request, urlopen
from xml.etree import ElementTree

from websockets.asyncio.client import ClientConnection

from duplex.errors import DuplexError
from duplex.events import TurnKind
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming import twilio
from duplex.streaming.client import dial, endpoint, refusal
from duplex.streaming.codec import Codec
from duplex.streaming.wire import parse
from duplex_clients.harness.dialects import Access, Dialect, turn_event
from duplex_clients.harness.trace import Output, Trace, sound_in

PACKET_MS = 20
NEW_TURN_S = 0.5  # of no audio. The protocol says nothing of turns
WEBHOOK_S = 15.0  # as long as Twilio waits
NUMBERS = {"From": "+12025550100", "To": "+12025550199"}  # from the range that is set aside for fiction


class Twilio(Dialect):
    path = twilio.PATH

    def __init__(self, trace: Trace, options: dict[str, Any]) -> None:
        super().__init__(trace, options)
        self._call_sid, self._stream_sid = (kind + secrets.token_hex(16) for kind in ("CA", "MZ"))
        self.form = {"CallSid": self._call_sid, "Direction": "inbound", **NUMBERS}
        self._parameters: dict[str, str] = {}
        self._codec, self._packets = Codec("pcmu"), 0
        self._marks: deque[tuple[float, Any]] = deque()  # each with the time when playback reaches it
        self._ends = -math.inf  # when the audio so far will have been played
        self._turn_id, self._in_turn = 0, False

    async def connect(self, url: str, access: Access) -> ClientConnection:
        options = {twilio.OPTION_PREFIX + name: str(value) for name, value in self.options.items()}
        return await self.open_stream(await self.ring(url, access), options)

    async def ring(self, url: str, access: Access) -> ElementTree.Element:
        """Requests go to the address that was given. The public URL is only what they are signed for."""
        self._address, self._token = urlsplit(endpoint(url, self.path)), access.twilio_auth_token
        public = twilio.public_base(access.public_url or self._local(self.path).replace("ws", "http", 1)) + self.path
        return await self.post(public + (self._address.query and f"?{self._address.query}"))

    async def post(self, url: str, **fields: str) -> ElementTree.Element:
        """Ask for TwiML."""
        form, local = self.form | fields, self._local(url).replace("ws", "http", 1)
        return await asyncio.to_thread(_fetch, Request(local, urlencode(form).encode(), self._signed(url, form)))

    async def open_stream(
        self,
        document: ElementTree.Element,
        parameters: dict[str, str],
        api_key: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> ClientConnection:
        if (stream := document.find("Connect/Stream")) is None:
            raise DuplexError("connection_failed", "The server did not answer with TwiML that connects a stream.")
        self._parameters = {each.attrib["name"]: each.get("value", "") for each in stream.iter("Parameter")}
        self._parameters |= parameters
        if self._token:
            self._parameters = twilio.sign_twilio_stream(self._token, self._call_sid, self._parameters)
        url = stream.attrib["url"]
        return await dial(self._local(url), api_key, self._signed(url, {}) | (headers or {}))

    def _local(self, url: str) -> str:
        return urlunsplit(self._address._replace(query="")) + url.partition(self.path)[2]

    def _signed(self, url: str, form: dict[str, str]) -> dict[str, str]:
        return {twilio.SIGNATURE_HEADER: twilio.signature(self._token, url, form.items())} if self._token else {}

    def opening(self, **more: Any) -> list[str]:
        start: dict[str, Any] = {"streamSid": self._stream_sid, "callSid": self._call_sid, "tracks": ["inbound"]}
        start |= {"mediaFormat": twilio.MEDIA_FORMAT, "customParameters": self._parameters, **more}
        connected = json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"})
        return [connected, self.message("start", start)]

    def message(self, event: str, body: Any) -> str:
        return twilio.message(event, self._stream_sid, **{event: body})

    def encode(self, frame: Pcm) -> list[str]:
        """The frame's four packets, and the marks that playback has passed."""
        audio, size, messages = self._codec.encode(frame), PACKET_MS * twilio.BYTES_PER_MS, []
        for start in range(0, len(audio), size):
            place = {"track": "inbound", "chunk": str(self._packets + 1), "timestamp": str(self._packets * PACKET_MS)}
            payload = base64.b64encode(audio[start : start + size]).decode()
            messages.append(self.message("media", {**place, "payload": payload}))
            self._packets += 1
        now = (self.trace.ready or 0) + self._packets * PACKET_MS / 1000
        while self._marks and self._marks[0][0] <= now:
            messages.append(self.message("mark", self._marks.popleft()[1]))
        return messages

    def take(self, data: str | bytes, now: float) -> None:
        message, trace = parse(data, "event"), self.trace
        match message["event"]:
            case "mark":
                if trace.ready is None:
                    trace.ready, trace.continuous = now, message["mark"]["name"] == "duplex"
                self._marks.append((self._ends, message["mark"]))
            case "media":
                self._play(self._codec.decode(base64.b64decode(message["media"]["payload"])), now)
            case "clear":
                self._marks, self._ends = deque((now, mark) for _, mark in self._marks), now
                if self._in_turn:
                    self._note(now, "interrupted", "agent_ended")

    def _play(self, pcm: Pcm, now: float) -> None:
        trace, seconds = self.trace, len(pcm) / SAMPLE_RATE
        if self._in_turn and not trace.continuous and now > self._ends + NEW_TURN_S:
            self._note(now, "agent_ended")
        if not self._in_turn and (trace.sent or not trace.continuous):  # an opening frame belongs to no turn
            self._turn_id += 1
            self._note(now, "agent_started")
        self._ends = max(self._ends, now) + seconds
        trace.add_output(Output(now, seconds, sound_in(pcm), self._turn_id or None))

    def _note(self, now: float, *kinds: TurnKind) -> None:
        for kind in kinds:
            self.trace.add_boundary(now, turn_event(kind, self._turn_id, 0))
        self._in_turn = kinds[-1] == "agent_started"


def _fetch(request: Request) -> ElementTree.Element:
    shown = request.host.rpartition("@")[2]
    try:
        with urlopen(request, timeout=WEBHOOK_S) as response:
            return ElementTree.fromstring(response.read(2**18))
    except HTTPError as error:
        with error:
            raise refusal(shown, error.code, error.read(2**16)) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", None) or type(error).__name__
        raise DuplexError("connection_failed", f"Cannot connect to {shown} ({cause}).") from None
    except ElementTree.ParseError:
        raise DuplexError("connection_failed", f"{shown} did not answer with TwiML that connects a stream.") from None
