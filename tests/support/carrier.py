"""A stand-in for Twilio, from its documentation. Twilio's SDK signs its requests, and libsndfile is its codec."""

import asyncio
import base64
import contextlib
import io
import itertools
import json
import re
import secrets
from collections import deque
from xml.etree import ElementTree

import httpx
import numpy as np
import soundfile
from twilio.request_validator import RequestValidator
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from duplex.frames import SAMPLE_RATE
from duplex.streaming.resample import Resampler

TOKEN, PUBLIC_URL = "0123456789abcdef0123456789abcdef", "https://voice.example.com"
SIGNED = {"twilio_auth_tokens": (TOKEN,), "public_url": PUBLIC_URL}
CALLER, CALLED, ACCOUNT = "+12025550100", "+12025550199", "AC" + "0" * 32
RATE, PACKET = 8000, 160
MULAW = {"format": "RAW", "subtype": "ULAW", "samplerate": RATE}


def to_mulaw(pcm, rate=SAMPLE_RATE):
    soundfile.write(file := io.BytesIO(), Resampler(rate, RATE).push(pcm), **MULAW)
    return file.getvalue()


def from_mulaw(data):
    return Resampler(RATE, SAMPLE_RATE).push(soundfile.read(io.BytesIO(data), dtype="float32", channels=1, **MULAW)[0])


class Carrier:
    """One call. It signs for `public_url`, and connects to `address`, as if a proxy stood between."""

    def __init__(self, address, query="", token=TOKEN, public_url=PUBLIC_URL, **form):
        self.call_sid, self.stream_sid = "CA" + secrets.token_hex(16), "MZ" + secrets.token_hex(16)
        self.form = {"CallSid": self.call_sid, "AccountSid": ACCOUNT, "From": CALLER, "To": CALLED, "FromCity": ""}
        self.form |= {"Direction": "inbound", "CallStatus": "in-progress", **form}
        self.queue = deque()  # packets of audio, and marks
        self.playing = True  # False holds the queue, as a slow line would
        self.heard, self.clears, self.answered = b"", 0, False
        self._address, self._query, self._token, self._public_url = address, query, token, public_url
        self._mouth, self._sequence, self._chunks = b"", itertools.count(1), itertools.count(1)
        self._action = None

    def headers(self, url, form=None):
        return {"X-Twilio-Signature": RequestValidator(self._token).compute_signature(url, form)} if self._token else {}

    def _local(self, url):
        url = url.replace("ws", "http", 1) if url.startswith("ws") else url
        assert url.startswith(self._public_url), url
        return self._address + url.removeprefix(self._public_url)

    async def post(self, url=None, **fields):
        url, form = url or f"{self._public_url}/v1/twilio{self._query}", self.form | fields
        async with httpx.AsyncClient(verify=False) as client:  # loading certificates is slow, and this is plain HTTP
            return await client.post(self._local(url), data=form, headers=self.headers(url, form))

    async def twiml(self, url=None, **fields):
        response = (await self.post(url, **fields)).raise_for_status()
        assert response.headers["content-type"].startswith("text/xml")
        document = ElementTree.fromstring(response.content)
        assert document.tag == "Response"
        for each in document.iter("Parameter"):
            assert len(each.get("name") + each.get("value")) < 500
        for each in document.iter("Stream"):  # with no token it is only a local tool, which may do without TLS
            assert each.get("url").startswith("wss://") or not self._token, "error 31922"
        for each in document.iterfind("Dial[Number]"):
            assert re.fullmatch(r"\+\d+", each.get("callerId", self.form["From"])), "error 13214"
        return list(document)

    def dial(self, url):
        return connect(self._local(url).replace("http", "ws", 1), additional_headers=self.headers(url), max_queue=None)

    async def start(self, url, parameters, **changes):
        self.socket = await self.dial(url)
        await self.socket.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
        media_format = {"encoding": "audio/x-mulaw", "sampleRate": RATE, "channels": 1}
        start = {"streamSid": self.stream_sid, "callSid": self.call_sid, "accountSid": ACCOUNT, "tracks": ["inbound"]}
        await self.send("start", **start | {"customParameters": parameters, "mediaFormat": media_format} | changes)

    async def __aenter__(self):
        return await self.follow(await self.twiml())

    async def follow(self, verbs):
        """Open the stream that this TwiML asks for. Each has its own name, and counts its packets from 1."""
        [verb] = verbs
        self.stream_sid, self._chunks = "MZ" + secrets.token_hex(16), itertools.count(1)
        self.queue.clear()
        [stream], self._action = verb, verb.get("action")
        assert (verb.tag, stream.tag) == ("Connect", "Stream") and "?" not in stream.get("url")
        await self.start(stream.get("url"), {each.get("name"): each.get("value") for each in stream})
        self._listening, self._ticking = asyncio.create_task(self._listen()), asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, *exception):
        self._ticking.cancel()
        with contextlib.suppress(ConnectionClosed):
            await self.send("stop", callSid=self.call_sid, accountSid=ACCOUNT)
        await self.socket.close()
        await self._listening

    async def send(self, event, **fields):
        envelope = {"event": event, "sequenceNumber": str(next(self._sequence)), "streamSid": self.stream_sid}
        await self.socket.send(json.dumps({**envelope, event: fields}))

    async def send_packet(self, audio, chunk):
        payload = base64.b64encode(audio).decode()
        await self.send("media", track="inbound", chunk=str(chunk), timestamp=str(20 * (chunk - 1)), payload=payload)

    def say(self, pcm, rate=SAMPLE_RATE):
        self._mouth += to_mulaw(pcm, rate)

    async def press(self, digits):
        for digit in digits:
            await self.send("dtmf", track="inbound_track", digit=digit)

    @property
    def queued_ms(self):
        return sum(len(each) for each in self.queue if isinstance(each, bytes)) // 8

    @property
    def connected(self):
        return not self._listening.done()

    async def next_verbs(self):
        """Wait for the server to close the stream, and ask it what follows."""
        await asyncio.wait_for(asyncio.shield(self._listening), 60)
        return await self.twiml(self._action)

    async def pick_up(self, dial, stays=True):
        """As the person who is dialled, on a call of their own. Returns what is said to them alone."""
        said, url = [], dial[0].get("url")
        leg = {"CallSid": "CA" + secrets.token_hex(16), "ParentCallSid": self.call_sid, "To": dial[0].text}
        while url:
            verbs, url = await self.twiml(url, **leg), None
            assert {verb.tag for verb in verbs} <= {"Say", "Redirect"}
            said += [verb.text for verb in verbs if verb.tag == "Say"]
            url = next((verb.text for verb in verbs if verb.tag == "Redirect" and stays), None)
        return said

    async def end_dial(self, dial, status, bridged=False, **fields):
        return await self.twiml(dial.get("action"), DialCallStatus=status, DialBridged=str(bridged).lower(), **fields)

    async def _listen(self):
        with contextlib.suppress(ConnectionClosed):
            async for data in self.socket:
                assert isinstance(data, str), "error 31950"
                message, self.answered = json.loads(data), True
                assert message["streamSid"] == self.stream_sid and message["event"] in ("media", "mark", "clear")
                if message["event"] == "media":
                    audio = base64.b64decode(message["media"]["payload"], validate=True)
                    self.queue += [audio[start : start + PACKET] for start in range(0, len(audio), PACKET)]
                elif message["event"] == "mark":
                    assert isinstance(message["mark"]["name"], str)
                    self.queue.append(message["mark"])
                else:
                    self.queue = deque(each for each in self.queue if isinstance(each, dict))
                    self.clears += 1
                await self._return_marks()
        self._ticking.cancel()  # what is still queued is never heard

    async def _return_marks(self):
        while self.queue and isinstance(self.queue[0], dict):
            await self.send("mark", **self.queue.popleft())

    async def play_packet(self):
        await self._return_marks()
        if self.queue:
            self.heard += self.queue.popleft()
        await self._return_marks()

    async def _tick(self):
        loop, quiet = asyncio.get_running_loop(), to_mulaw(np.zeros(PACKET, np.float32), RATE)
        began = loop.time()
        with contextlib.suppress(ConnectionClosed):
            for chunk in self._chunks:
                await asyncio.sleep(began + chunk * PACKET / RATE - loop.time())
                packet, self._mouth = (self._mouth[:PACKET] + quiet)[:PACKET], self._mouth[PACKET:]
                await self.send_packet(packet, chunk)
                if self.playing:
                    await self.play_packet()
