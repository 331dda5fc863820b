"""A server whose delays and faults are known, on real sockets and a clock that skips over waiting."""

import asyncio
import base64
import json
import selectors
from dataclasses import dataclass

import numpy as np
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from duplex.events import AudioEvent, FrameTrace
from duplex.frames import SILENT_FRAME
from duplex.streaming import wire
from duplex.streaming.opus import OpusDecoder, OpusEncoder
from duplex.streaming.pcm import Framer, to_int16
from tests.support.scripted import HUM


class VirtualLoop(asyncio.SelectorEventLoop):
    """Loopback delivers at once, so when no socket is ready, nothing can happen before the next timer."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Skipping(selectors.DefaultSelector):
            def select(self, timeout=None):
                ready = super().select(0)
                if not ready and timeout != 0:
                    loop.now += timeout
                return ready

        super().__init__(Skipping())

    def time(self):
        return self.now


@dataclass
class Planted:
    ready_s: float = 0.25
    delay_s: float = 0.03
    drift_s: float = 0  # more, for each frame
    stall_s: float = 0  # at frame 50
    quiet_frames: int = 8  # of the user's, before a reply
    stop_frames: int = 6  # of the user's, before the agent stops
    reply_frames: int = 50
    fault: str = ""
    most_calls: int = 99
    answered_calls: int = 99  # those that come later wait for ever, as behind a slow chat model
    calls: int = 0

    async def __aenter__(self):
        self._server = await serve(self._call, "127.0.0.1", 0, ping_interval=None)
        self.url = f"ws://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        await self._server.wait_closed()

    async def _call(self, socket):
        self.calls += 1
        try:
            await PlantedCall(self, socket).run()
        except ConnectionClosed:
            pass
        finally:
            self.calls -= 1


class PlantedCall:
    def __init__(self, plan, socket):
        self.plan, self.socket, self.route = plan, socket, socket.request.path.split("?")[0].split("/")[-1]
        self.outgoing, self.clock = asyncio.Queue(), asyncio.get_running_loop().time
        self.encoder, self.decoder, self.framer = OpusEncoder(), OpusDecoder(), Framer(24_000)
        self.number = plan.calls
        self.inputs = self.outputs = self.turn_id = self.user = self.agent = self.left = self.spoken = self.quiet = 0

    async def run(self):
        plan = self.plan
        start = {} if self.route == "chat" else json.loads(await self.socket.recv())
        self.duplex = self.route != "realtime" and start.get("options", {}).get("mode") != "turn"
        if plan.calls > plan.most_calls:
            return await self.socket.send(wire.message("fatal", code="server_full", message="<b>full</b>"))
        await asyncio.sleep(plan.ready_s)
        ready = wire.message("ready", model="planted", precision="float32", mode="duplex" if self.duplex else "turn")
        await self.socket.send(
            {"chat": b"\0", "duplex": ready}.get(self.route, wire.message("session.updated", session={}))
        )
        self.due = self.clock()
        self.output()
        sending = asyncio.create_task(self.send())
        try:
            async for data in self.socket:
                if data == wire.message("end"):
                    self.post(wire.message("done"))
                    continue
                for frame in self.framer.push(self.decode(data)):
                    self.hear(frame)
                if self.inputs == 50 and plan.fault == "hangs up":
                    return
        finally:
            sending.cancel()

    async def send(self):
        while True:
            due, data = await self.outgoing.get()
            await asyncio.sleep(due - self.clock())
            await self.socket.send(data)

    def post(self, data):
        self.outgoing.put_nowait((self.due, data))

    def decode(self, data):
        if self.route == "chat":
            return np.concatenate(list(self.decoder.push(data[1:])))
        return wire.decode_pcm(data if self.route == "duplex" else base64.b64decode(json.loads(data)["audio"]), "s16")

    def hear(self, frame):
        plan, loud = self.plan, np.abs(frame).max() > 0.01
        self.due = self.clock() + plan.delay_s + plan.drift_s * self.inputs + plan.stall_s * (self.inputs == 50)
        self.inputs += 1
        self.quiet = 0 if loud else self.quiet + 1
        self.spoken = self.spoken + 1 if loud or (self.spoken and self.quiet < 3) else 0
        stops = self.agent and loud and self.spoken >= plan.stop_frames
        if loud and not self.user and (stops or not self.agent):
            self.user = self.turn_id = self.turn_id + 1
            self.tell("user_started", self.user, (self.inputs - self.spoken) * 80 - 2000 * (plan.fault == "misdates"))
        if stops:
            self.tell("interrupted", self.agent)
        if self.agent and (stops or not self.left):
            self.tell("agent_ended", self.agent + (plan.fault == "ends the wrong turn"))
            self.agent = 0
        if self.user and self.quiet == plan.quiet_frames:
            self.tell("user_ended", self.user)
            self.user = 0
            if plan.fault != "never answers" and self.number <= plan.answered_calls:
                if self.route == "duplex":
                    self.post(wire.message("timing", turn_id=self.turn_id + 1, stages={"chat": 300, "voice": 40}))
                self.agent, self.turn_id, self.left = self.turn_id + 1, self.turn_id + 1, plan.reply_frames
                self.tell("agent_started", self.agent)
        if not (plan.fault == "skips input" and self.inputs % 10 == 0):
            self.output()

    def tell(self, kind, turn_id, at_ms=0):
        if self.route == "duplex":
            self.post(wire.message("turn", kind=kind, turn_id=turn_id, at_ms=at_ms, reason=""))
        elif self.route == "realtime":
            names = {"user_started": "speech_started", "user_ended": "speech_stopped"}
            name = "response.done" if kind == "agent_ended" else f"input_audio_buffer.{names.get(kind)}"
            self.post(
                wire.message(name, item_id=turn_id, response={"id": turn_id}, audio_start_ms=at_ms, audio_end_ms=0)
            )

    def output(self):
        if not (self.agent or self.duplex):
            return
        pcm, index, self.left = HUM if self.agent else SILENT_FRAME, self.outputs, self.left - 1
        self.outputs += 1
        if self.route == "chat":
            return self.post(b"\1" + self.encoder.push(pcm))
        if self.route == "realtime":
            audio = base64.b64encode(to_int16(pcm)).decode()
            return self.post(wire.message("response.output_audio.delta", response_id=self.agent, delta=audio))
        index = {20: 21, 21: 20}.get(index, index) if self.plan.fault == "reorders" else index
        numbers = {"index": index, "input_index": self.inputs - 1, "turn_id": self.agent or None, "at_ms": 0}
        data = wire.encode_event(AudioEvent(pcm=pcm, **numbers, _trace=FrameTrace("PAD", 5, 20)), "s16")
        for _ in range({"drops": 0, "repeats": 2}.get(self.plan.fault, 1) if index == 20 else 1):
            self.post(data)
