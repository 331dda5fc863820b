"""The protocols, as a caller speaks them. Each turns what it receives into entries in a trace."""

import base64
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from websockets.asyncio.client import ClientConnection

from duplex.errors import DuplexError
from duplex.events import TurnEvent, TurnKind
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming import wire
from duplex.streaming.client import dial, endpoint
from duplex.streaming.opus import OpusDecoder, OpusEncoder
from duplex.streaming.pcm import to_int16
from duplex_clients.harness.trace import Output, Trace, sound_in


class Access(NamedTuple):
    """What lets a caller in."""

    api_key: str | None = None
    twilio_auth_token: str | None = None
    public_url: str | None = None


class Dialect(ABC):
    path: str
    has_turn_events = True
    asks_for_endpointing = False  # its callers get `semantic` only by asking, whatever the server's default
    farewell: str | None = None  # asks the server to finish, if it can be asked

    def __init__(self, trace: Trace, options: dict[str, Any]) -> None:
        self.trace, self.options = trace, options
        self.done = False

    def query(self) -> dict[str, str]:
        return {}

    async def connect(self, url: str, access: Access) -> ClientConnection:
        return await dial(endpoint(url, self.path, **self.query()), access.api_key)

    def opening(self) -> list[str]:
        return []

    @abstractmethod
    def encode(self, frame: Pcm) -> str | bytes | list[str]: ...

    @abstractmethod
    def take(self, data: str | bytes, now: float) -> None:
        """Raises DuplexError for an error of the server's."""


class Native(Dialect):
    path, farewell = wire.PATH, wire.message("end")

    def query(self) -> dict[str, str]:
        return {"mode": self.options.get("mode", "default")}

    def opening(self) -> list[str]:
        return [wire.message("start", options=self.options, encoding="s16")]

    def encode(self, frame: Pcm) -> bytes:
        return to_int16(frame)

    def take(self, data: str | bytes, now: float) -> None:
        trace = self.trace
        if isinstance(data, bytes):
            audio = wire.decode_audio(data, "s16")
            numbers = audio.turn_id, int(audio.index), int(audio.input_index)
            times = float(audio._trace.queue_ms), float(audio._trace.compute_ms)
            return trace.add_output(Output(now, len(audio.pcm) / SAMPLE_RATE, sound_in(audio.pcm), *numbers, *times))
        message = wire.parse(data)
        match message["type"]:
            case "ready":
                trace.ready, trace.continuous = now, message["mode"] == "duplex"
                trace.server = {key: str(message.get(key)) for key in ("model", "mode", "precision")}
                trace.server |= {key: str(message[key]) for key in ("device", "batch_invariant") if message.get(key)}
            case "turn":
                trace.add_boundary(now, turn_event(message["kind"], int(message["turn_id"]), int(message["at_ms"])))
            case "timing":
                stages = {str(stage): float(ms) for stage, ms in message["stages"].items()}
                trace.stages.setdefault(int(message["turn_id"]), stages)
            case "warning":
                trace.warnings.add(str(message["code"]))
            case "error" | "fatal":
                raise DuplexError(str(message["code"]), str(message["message"]))
            case "done":
                self.done = True


class Chat(Dialect):
    path, has_turn_events = "/api/chat", False

    def __init__(self, trace: Trace, options: dict[str, Any]) -> None:
        super().__init__(trace, options)
        self._encoder, self._decoder = OpusEncoder(), OpusDecoder()
        trace.continuous = options.get("mode") != "turn"

    def query(self) -> dict[str, str]:
        """PersonaPlex's server insists on both."""
        return {"text_prompt": self.options.get("prompt", ""), "voice_prompt": self.options.get("voice", "NATF0.pt")}

    def encode(self, frame: Pcm) -> bytes:
        return b"\x01" + self._encoder.push(frame)

    def take(self, data: str | bytes, now: float) -> None:
        if data[:1] == b"\x00":
            self.trace.ready = now
        elif isinstance(data, bytes) and data[0] == 5:
            raise DuplexError("error", data[1:].decode(errors="replace"))
        elif isinstance(data, bytes) and data[0] == 1:
            for pcm in self._decoder.push(data[1:]):
                if isinstance(pcm, DuplexError):
                    raise pcm
                self.trace.add_output(Output(now, len(pcm) / SAMPLE_RATE, sound_in(pcm)))


class Realtime(Dialect):
    path = "/v1/realtime"
    asks_for_endpointing = True

    def __init__(self, trace: Trace, options: dict[str, Any]) -> None:
        super().__init__(trace, options)
        self._turn_ids: dict[str, int] = {}
        self._playing: int | None = None  # the latest response with audio
        self._ends = 0.0  # when that audio will have been played

    def opening(self) -> list[str]:
        detection = "semantic_vad" if self.options.get("endpointing") == "semantic" else "server_vad"
        session: dict[str, Any] = {"type": "realtime", "audio": {"input": {"turn_detection": {"type": detection}}}}
        if "prompt" in self.options:
            session["instructions"] = self.options["prompt"]
        if "voice" in self.options:
            session["audio"]["output"] = {"voice": self.options["voice"]}
        return [wire.message("session.update", session=session)]

    def encode(self, frame: Pcm) -> str:
        return wire.message("input_audio_buffer.append", audio=base64.b64encode(to_int16(frame)).decode())

    def take(self, data: str | bytes, now: float) -> None:
        event, trace = wire.parse(data), self.trace
        match event["type"]:
            case "session.updated" if trace.ready is None:
                trace.ready, trace.server = now, {"model": str(event["session"].get("model")), "mode": "turn"}
            case "input_audio_buffer.speech_started":
                self._note(now, "user_started", event["item_id"], event["audio_start_ms"])
                if self._playing and now < self._ends + 0.5:  # this protocol's clients cut their playback here
                    trace.add_boundary(now, turn_event("interrupted", self._playing, 0))
            case "input_audio_buffer.speech_stopped":
                self._note(now, "user_ended", event["item_id"], event["audio_end_ms"])
            case "response.output_audio.delta":
                if event["response_id"] not in self._turn_ids:
                    self._note(now, "agent_started", event["response_id"])
                self._playing = self._turn_ids[event["response_id"]]
                pcm = wire.decode_pcm(base64.b64decode(event["delta"]), "s16")
                self._ends = max(self._ends, now) + len(pcm) / SAMPLE_RATE
                trace.add_output(Output(now, len(pcm) / SAMPLE_RATE, sound_in(pcm), self._playing))
            case "response.done" if event["response"]["id"] in self._turn_ids:
                self._note(now, "agent_ended", event["response"]["id"])
            case "error":
                raise DuplexError(str(event["error"].get("code")), str(event["error"].get("message")))

    def _note(self, now: float, kind: TurnKind, name: str, at_ms: int = 0) -> None:
        turn_id = self._turn_ids.setdefault(name, len(self._turn_ids) + 1)
        self.trace.add_boundary(now, turn_event(kind, turn_id, int(at_ms)))


def turn_event(kind: TurnKind, turn_id: int, at_ms: int) -> TurnEvent:
    return TurnEvent(kind=kind, turn_id=turn_id, at_ms=at_ms, reason="")
