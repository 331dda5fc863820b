"""A WebRTC caller on aiortc's own audio path. It has no STUN server, and no address but loopback."""

import asyncio
import contextlib
import json
import time
from fractions import Fraction

import av
import httpx
import numpy as np
from aiortc import MediaStreamTrack, RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCRtpSender
from aiortc import RTCSessionDescription as Description
from aiortc.mediastreams import MediaStreamError

from duplex.frames import SAMPLE_RATE, level
from duplex_server.transports.webrtc.ice import listen_on
from tests.support.server import eventually

PACKET = SAMPLE_RATE // 50


class Microphone(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self.waiting = np.zeros(0, np.float32)
        self._samples, self._began = 0, None

    async def recv(self):
        self._began = self._began or time.monotonic()
        await asyncio.sleep(self._began + self._samples / SAMPLE_RATE - time.monotonic())
        pcm, self.waiting = self.waiting[:PACKET], self.waiting[PACKET:]
        samples = (np.pad(pcm, (0, PACKET - len(pcm))) * 32767).astype(np.int16)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts, frame.time_base = SAMPLE_RATE, self._samples, Fraction(1, SAMPLE_RATE)
        self._samples += PACKET
        return frame


class Caller:
    def __init__(self, codec="opus", channel=True, microphone=None):
        self.pc = RTCPeerConnection(RTCConfiguration(iceServers=[], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.microphone, self.events, self.levels = microphone or Microphone(), [], []
        self.audio = self.pc.addTransceiver(self.microphone)
        codecs = RTCRtpSender.getCapabilities("audio").codecs
        self.audio.setCodecPreferences([each for each in codecs if each.mimeType == f"audio/{codec}"])
        self.ice = self.audio.receiver.transport.transport
        listen_on(self.ice, ["127.0.0.1"])
        self.channel = self.pc.createDataChannel("oai-events") if channel else None
        if channel:
            self.channel.on("message", lambda text: self.events.append(json.loads(text)))
        self._read, self._listening = 0, None

    async def __aenter__(self):
        await self.pc.setLocalDescription()
        self.offer = self.pc.localDescription.sdp
        return self

    async def __aexit__(self, *exception):
        await self.pc.close()
        if self._listening:
            self._listening.cancel()

    async def post(self, server, key="k", query=""):
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=30) as http:
            headers = {"Content-Type": "application/sdp"}
            return await http.post(f"{server.http}/v1/realtime/calls{query}", content=self.offer, headers=headers)

    async def dial(self, server, **request):
        response = await self.post(server, **request)
        assert response.status_code == 201, response.text
        self.id = response.headers["location"].rpartition("/")[2]
        await self.accept(response.text)

    async def accept(self, answer):
        await self.pc.setRemoteDescription(Description(answer, "answer"))
        self._listening = asyncio.create_task(self._listen())
        await eventually(lambda: self.channel.readyState != "connecting" if self.channel else self.levels)

    async def _listen(self):
        with contextlib.suppress(MediaStreamError):
            while frame := await self.audio.receiver.track.recv():
                self.levels.append(level(frame.to_ndarray()[0] / np.float32(32768)))

    @property
    def heard_s(self):
        """Of sound, and not silence."""
        return sum(each > 0.03 for each in self.levels) * 0.02

    def say(self, pcm):
        self.microphone.waiting = np.concatenate([self.microphone.waiting, pcm])

    def send(self, kind, **fields):
        self.channel.send(json.dumps({"type": kind, **fields}))

    def kinds(self, prefix=""):
        return [event["type"] for event in self.events if event["type"].startswith(prefix)]

    async def until(self, kind):
        """The next event of that kind."""
        await eventually(lambda: {kind, "error"} & set(self.kinds()[self._read :]))
        while True:
            event, self._read = self.events[self._read], self._read + 1
            if event["type"] == kind:
                return event
            assert event["type"] != "error", event

    async def until_hung_up(self):
        await eventually(lambda: self.pc.connectionState in ("closed", "failed"))


@contextlib.asynccontextmanager
async def calling(server, codec="opus", channel=True, **request):
    async with Caller(codec, channel) as caller:
        await caller.dial(server, **request)
        yield caller
