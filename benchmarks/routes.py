"""The delay that each route adds over /v1/duplex, and the server's CPU for each call.

The model costs nothing and gives back what it hears. Each caller sends 20 ms packets with a beep now and then, and
plays what comes back with no buffer of its own. The delay is from a beep being spoken to its echo being played.
"""

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import math
import os
import statistics
import sys
import time
from fractions import Fraction
from unittest import mock

import av
import httpx
import numpy as np
import psutil
from aiortc import MediaStreamTrack
from websockets.asyncio.client import connect

from duplex.frames import SAMPLE_RATE, SILENT_FRAME
from duplex.models.base import Output
from duplex.streaming import g711, twilio, wire
from duplex.streaming.opus import PacketEncoder
from duplex.streaming.pcm import to_int16
from duplex_clients.cli.main import main
from duplex_server.transports.webrtc.audio import CallerAudio
from tests.support.audio import tone
from tests.support.cli import served
from tests.support.scripted import ScriptedModel
from tests.support.webrtc import Caller

PACKET_S, BEEP_PACKETS, PERIOD_PACKETS = 0.02, 5, 25  # so that beeps begin at each place in a frame
WARM_UP_S = 1.0
LOUD, QUIET_S = 0.1, 0.2


class Echo(ScriptedModel):
    def step(self, rows):
        super().step(rows)
        return [Output((SILENT_FRAME if row.pcm is None else row.pcm).copy()) for row in rows]


@contextlib.asynccontextmanager
async def reading(socket, take):
    async def read():
        async for data in socket:
            await take(data)

    reader = asyncio.create_task(read())
    try:
        yield
    finally:
        reader.cancel()


# A route opens a call to `server`, gives `hear` the audio that arrives, and yields a function that sends one packet.
# Both carry mono float32 at the rate that ROUTES gives.


@contextlib.asynccontextmanager
async def native(server, hear):
    async def take(data):
        if isinstance(data, bytes):
            hear(wire.decode_audio(data, "s16").pcm)

    async with connect(server.url + wire.PATH, compression=None) as socket:
        await socket.send(wire.message("start", encoding="s16"))
        await socket.recv()
        async with reading(socket, take):
            yield lambda pcm: socket.send(to_int16(pcm))


@contextlib.asynccontextmanager
async def phone(server, hear):
    chunks = itertools.count(1)

    async def take(data):
        if (message := json.loads(data))["event"] == "media":
            hear(g711.decode(base64.b64decode(message["media"]["payload"]), "pcmu"))
        else:
            await socket.send(data)  # a mark

    async def send(pcm):
        payload = base64.b64encode(g711.encode(pcm, "pcmu")).decode()
        await socket.send(twilio.message("media", "MZ1", media={"chunk": str(next(chunks)), "payload": payload}))

    async with connect(server.url + twilio.PATH, compression=None) as socket:
        await socket.send(twilio.message("start", "MZ1", start={"streamSid": "MZ1", "callSid": "CA1"}))
        await socket.recv()
        async with reading(socket, take):
            yield send


@contextlib.asynccontextmanager
async def live(server, hear):
    async def take(data):
        if (event := json.loads(data))["type"] == "session.output_audio.delta":
            hear(wire.decode_pcm(base64.b64decode(event["delta"]), "s16"))

    def send(pcm):
        return socket.send(wire.message("session.input_audio.append", audio=base64.b64encode(to_int16(pcm)).decode()))

    async with connect(f"{server.url}/v1/live/sessions", compression=None) as socket:
        await socket.send(wire.message("session.start", session={"model": "duplex"}))
        await socket.recv()
        async with reading(socket, take):
            yield send


class PushedTrack(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self.waiting, self._encoder, self._samples = asyncio.Queue(), PacketEncoder(), 0

    async def recv(self):
        packet = av.Packet(self._encoder.encode(pcm := await self.waiting.get()))
        packet.pts, packet.time_base, self._samples = self._samples, Fraction(1, SAMPLE_RATE), self._samples + len(pcm)
        return packet


@contextlib.asynccontextmanager
async def webrtc(server, hear):
    """Live, in Opus. The caller has no jitter buffer, where a browser's would add its own delay."""

    async def take(pcm):
        hear(pcm)

    async with Caller(microphone=(track := PushedTrack())) as caller, httpx.AsyncClient(trust_env=False) as http:
        arriving = CallerAudio(caller.audio.receiver, None)
        request = {"session": {"model": "duplex"}, "transport": {"type": "webrtc", "sdp": caller.offer}}
        await caller.accept(
            (await http.post(f"{server.http}/v1/live/sessions", json=request)).json()["transport"]["sdp"]
        )
        reader = asyncio.create_task(arriving.feed(take))
        try:
            yield track.waiting.put
        finally:
            reader.cancel()


ROUTES = {
    "duplex": (native, SAMPLE_RATE),
    "twilio": (phone, g711.RATE),
    "live": (live, SAMPLE_RATE),
    "webrtc": (webrtc, SAMPLE_RATE),
}


class Ear:
    def __init__(self, rate):
        self.onsets, self._rate = [], rate
        self._playhead = self._last_loud = -math.inf

    def hear(self, pcm):
        start = max(self._playhead, time.monotonic())
        self._playhead = start + len(pcm) / self._rate
        if len(loud := start + np.flatnonzero(np.abs(pcm) > LOUD) / self._rate):
            if loud[0] - self._last_loud > QUIET_S:
                self.onsets.append(loud[0])
            self._last_loud = loud[-1]


async def call(server, route, seconds, connected=lambda: None):
    """The delay of each beep, in ms."""
    opened, rate = ROUTES[route]
    ear, beep, spoken = Ear(rate), tone(PACKET_S, rate, hertz=1000), []
    async with opened(server, ear.hear) as send:
        connected()
        began = time.monotonic()
        for number in range(round((WARM_UP_S + seconds) / PERIOD_PACKETS / PACKET_S) * PERIOD_PACKETS):
            await asyncio.sleep(began + (number + 1) * PACKET_S - time.monotonic())  # it must be spoken to be sent
            await send(beep * (number % PERIOD_PACKETS < BEEP_PACKETS))
            if number % PERIOD_PACKETS == 0 and number * PACKET_S >= WARM_UP_S:
                spoken.append(began + number * PACKET_S)
    heard = [at for at in ear.onsets if at > spoken[0]]
    assert len(heard) == len(spoken), f"{route}: {len(heard)} of {len(spoken)} beeps came back"
    return [(end - start) * 1000 for start, end in zip(spoken, heard, strict=True)]


async def cpu_ms(server, route, callers, seconds):
    """The server's, for each second of each call."""
    process, connected = psutil.Process(server.process.pid), asyncio.Semaphore(0)
    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(call(server, route, seconds + 1, connected.release))
            await asyncio.sleep(0.013)  # callers' frames do not begin together
        for _ in range(callers):
            await connected.acquire()
        await asyncio.sleep(WARM_UP_S / 2)
        before = sum(process.cpu_times()[:2])
        await asyncio.sleep(seconds)
        return (sum(process.cpu_times()[:2]) - before) * 1000 / seconds / callers


def shown(values, digits=1):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


async def compare(server, routes, rounds, callers, seconds):
    delays, costs = ({route: [] for route in routes} for _ in range(2))
    for _, route in itertools.product(range(rounds), routes):
        delays[route].append(statistics.median(await call(server, route, seconds)))
        costs[route].append(await cpu_ms(server, route, callers, seconds))
    print(f"Medians of {rounds} rounds, with their range")
    print(f"{'':10}{'delay, ms':26}{'added, ms':24}{'CPU, ms a call-second':24}CPU ratio")
    for route in routes:
        added, ratio = np.subtract(delays[route], delays["duplex"]), np.divide(costs[route], costs["duplex"])
        print(f"{route:10}{shown(delays[route]):26}{shown(added):24}{shown(costs[route]):24}{shown(ratio, 2)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        with mock.patch("duplex.runtime.runtime.load_model", lambda name, options: Echo(sessions=64)):
            sys.exit(main())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=list(ROUTES), default=list(ROUTES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--callers", type=int, default=10, help="at once, for the CPU; the delay is of one alone")
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the callers need the other core
    with served("--detector=energy", "--log-level=warning", command=[sys.executable, "-m", __spec__.name]) as running:
        chosen = list(dict.fromkeys(["duplex", *arguments.routes]))
        asyncio.run(compare(running, chosen, arguments.rounds, arguments.callers, arguments.seconds))
