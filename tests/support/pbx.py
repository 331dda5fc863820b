"""A stand-in for Asterisk's chan_websocket. Its messages are those of release 23.4.1, and libsndfile is its codec."""

import asyncio
import base64
import contextlib
import io
import json
from collections import deque

import numpy as np
import soundfile
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from duplex.frames import SAMPLE_RATE
from duplex.streaming.resample import Resampler

CHANNEL_ID = "1798677000.2"
FORMATS = {"ulaw": ("ULAW", 8000, 160), "alaw": ("ALAW", 8000, 160), "slin": ("PCM_16", 8000, 320)}
FORMATS |= {"slin16": ("PCM_16", 16000, 640), "slin24": ("PCM_16", 24000, 960), "gsm": ("GSM610", 8000, 33)}


class Pbx:
    """One call, dialled with f(json) and n. Like a phone that suppresses silence, it sends only what is said."""

    def __init__(self, server, variables=None, password="key", audio="ulaw", query="", headers=None):
        self.queue = deque()  # frames of 20 ms, and marks
        self.playing = True  # False holds the queue
        self.heard, self.commands = b"", []
        self._variables, self._audio, self._url = variables or {}, audio, f"{server.url}/v1/asterisk{query}"
        self._headers = {"Authorization": "Basic " + base64.b64encode(f"asterisk:{password}".encode()).decode()}
        self._headers |= headers or {}
        subtype, self._rate, self._frame_bytes = FORMATS[audio]
        self._file = {"format": "RAW", "subtype": subtype, "samplerate": self._rate}

    def dial(self):
        return connect(self._url, additional_headers=self._headers, subprotocols=["media"], max_queue=None)

    async def __aenter__(self):
        self.socket = await self.dial()
        own = {"MEDIA_WEBSOCKET_CONNECTION_ID": "duplex", "MEDIA_WEBSOCKET_OPTIMAL_FRAME_SIZE": str(self._frame_bytes)}
        own["DIALEDPEERNUMBER"] = f"duplex/c({self._audio})f(json)n"
        await self.send(
            "MEDIA_START",
            connection_id="duplex",
            channel="WebSocket/duplex/0x7f5c30003a18",
            format=self._audio,
            optimal_frame_size=self._frame_bytes,
            ptime=20,
            channel_variables=self._variables | own,
        )
        self._listening, self._ticking = asyncio.create_task(self._listen()), asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, *exception):
        await self.socket.close()
        await self._listening

    async def send(self, event, **fields):
        await self.socket.send(json.dumps({"event": event, "channel_id": CHANNEL_ID, **fields}, separators=",:"))

    async def say(self, pcm):
        soundfile.write(file := io.BytesIO(), Resampler(SAMPLE_RATE, self._rate).push(pcm), **self._file)
        for frame in self._frames(file.getvalue()):
            await self.socket.send(frame)

    async def press(self, digits):
        for digit in digits:
            await self.send("DTMF_END", digit=digit)

    def pitch_and_peak(self):
        pcm = soundfile.read(io.BytesIO(self.heard), channels=1, **self._file)[0]
        return np.abs(np.fft.rfft(pcm)).argmax() * self._rate / len(pcm), np.abs(pcm).max()

    @property
    def queued_ms(self):
        return 20 * sum(isinstance(each, bytes) for each in self.queue)

    async def dial_status(self):
        """Wait for the server to end the call. The dialplan learns only whether it was answered."""
        await asyncio.wait_for(asyncio.shield(self._listening), 20)
        return "ANSWER" if "ANSWER" in self.commands else "NOANSWER"

    def _frames(self, data):
        return [data[start : start + self._frame_bytes] for start in range(0, len(data), self._frame_bytes)]

    async def _listen(self):
        with contextlib.suppress(ConnectionClosed):
            async for data in self.socket:
                if isinstance(data, bytes):
                    assert len(data) % self._frame_bytes == 0, "Asterisk drops the remainder"
                    self.queue += self._frames(data)
                    continue
                assert len(data) <= 128, "Asterisk ignores a longer command"
                self.commands.append((message := json.loads(data))["command"])
                if message["command"] == "MARK_MEDIA":
                    assert isinstance(message["correlation_id"], str)
                    self.queue.append(message["correlation_id"])
                elif message["command"] == "FLUSH_MEDIA":
                    self.queue.clear()  # unlike Twilio's, its marks never come back
                else:
                    assert message["command"] == "ANSWER"
        self._ticking.cancel()  # what is still queued is never heard

    async def play_frame(self):
        """A mark comes back on the tick after its frame."""
        while self.queue and isinstance(self.queue[0], str):
            await self.send("MEDIA_MARK_PROCESSED", correlation_id=self.queue.popleft())
        if self.queue:
            self.heard += self.queue.popleft()

    async def _tick(self):
        with contextlib.suppress(ConnectionClosed):
            while True:
                await asyncio.sleep(0.02)
                if self.playing:
                    await self.play_frame()
