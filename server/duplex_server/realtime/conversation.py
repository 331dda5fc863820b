"""A call's turns, told as the protocol's items and responses. No I/O: what to send gathers in `outgoing`."""

import base64
import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from duplex.errors import DuplexError
from duplex.events import AudioEvent, ErrorEvent, Event, TextEvent, TranscriptEvent, TurnEvent, WarningEvent
from duplex.frames import FRAME_MS
from duplex_server.realtime.session import PCM, Codec, Json

KEPT_ITEMS = 256
ERROR_CODES = {"nothing_to_commit": "input_audio_buffer_commit_empty"}


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def message(kind: str, **fields: Any) -> str:
    return json.dumps({"type": kind, "event_id": new_id("event"), **fields})


def error_message(error: DuplexError | ErrorEvent, event_id: str | None = None) -> str:
    ours = error.code.startswith(("server_", "engine_", "internal_", "answer_"))
    kind, code = "server_error" if ours else "invalid_request_error", ERROR_CODES.get(error.code, error.code)
    return message("error", error={"type": kind, "code": code, "message": error.message, "event_id": event_id})


@dataclass
class Item:
    role: str
    content: list[Json]
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    turn_id: int | None = None  # None for one that the client typed
    audio_ms: int = 0

    def json(self) -> Json:
        fields = {"id": self.id, "role": self.role, "status": self.status, "content": self.content}
        return {"type": "message", "object": "realtime.item", **fields}


@dataclass
class Response:
    metadata: Json | None
    id: str = field(default_factory=lambda: new_id("resp"))
    item: Item | None = None  # once the agent is heard
    transcript: str = ""

    @property
    def place(self) -> Json:
        assert self.item
        return {"response_id": self.id, "item_id": self.item.id, "output_index": 0, "content_index": 0}

    def json(self, status: str, details: Json | None = None) -> Json:
        fields = {"id": self.id, "status": status, "status_details": details, "metadata": self.metadata}
        output = [self.item.json()] if self.item else []
        return {"object": "realtime.response", **fields, "output_modalities": ["audio"], "output": output}


class Conversation:
    def __init__(self, session: Json) -> None:
        self.session = session
        self.codec = Codec(PCM)
        self.items: dict[str, Item] = {}
        self.response: Response | None = None
        self.outgoing: list[str] = []
        self._user: Item | None = None  # while the user speaks
        self._announced = False  # that item's `speech_started`
        self._user_started_ms = 0

    def send(self, kind: str, **fields: Any) -> None:
        self.outgoing.append(message(kind, **fields))

    def add(self, item: Item) -> str | None:
        """Returns the id of the item before it."""
        previous = next(reversed(self.items), None)
        self.items[item.id] = item
        if len(self.items) > KEPT_ITEMS:
            del self.items[next(iter(self.items))]
        return previous

    def announce(self, item: Item, previous: str | None) -> None:
        for stage in ("added", "done"):
            self.send(f"conversation.item.{stage}", previous_item_id=previous, item=item.json())

    def take(self, event: Event) -> None:
        response = self.response
        is_current = response and response.item and response.item.turn_id == getattr(event, "turn_id", -1)
        match event:
            case AudioEvent() if response and response.item and is_current:
                response.item.audio_ms += FRAME_MS
                audio = base64.b64encode(self.codec.encode(event.pcm)).decode()
                self.send("response.output_audio.delta", **response.place, delta=audio)
            case TextEvent() if response and is_current:
                delta = event.text if response.transcript else event.text.lstrip()
                response.transcript += delta
                self.send("response.output_audio_transcript.delta", **response.place, delta=delta)
            case TurnEvent(kind="user_started"):
                self._user_started(event)
            case TurnEvent(kind="user_ended"):
                self._user_ended(event)
            case TurnEvent(kind="agent_started"):
                self._agent_started(event.turn_id)
            case TurnEvent(kind="interrupted") if is_current:
                self.end_response("cancelled", "turn_detected" if event.reason == "barge_in" else "client_cancelled")
            case TurnEvent(kind="agent_ended") if is_current:
                self.end_response(
                    *(("incomplete", "max_output_tokens") if event.reason == "max_turn" else ("completed",))
                )
            case TranscriptEvent(role="user", final=True):
                self._transcribed(event)
            case ErrorEvent(code="answer_failed") | WarningEvent(code="no_response") if (
                response or event.type == "error"
            ):
                # As a failed response, since an `error` event ends some clients' calls.
                self.response = response or self.begin_response(None)
                if not self.response.item:
                    self.end_response("failed", error={"type": "server_error", "code": event.code})
            case ErrorEvent() if event.code not in ("unknown_turn", "transcription_failed"):
                self.outgoing.append(error_message(event))

    def _user_started(self, event: TurnEvent) -> None:
        self._user = Item("user", [{"type": "input_audio", "transcript": None}], turn_id=event.turn_id)
        self._announced, self._user_started_ms = event.reason != "manual", event.at_ms
        if self._announced:
            self.send("input_audio_buffer.speech_started", audio_start_ms=event.at_ms, item_id=self._user.id)
            if self.response and not self.response.item:
                self.end_response("cancelled", "turn_detected")

    def _user_ended(self, event: TurnEvent) -> None:
        item, self._user = self._user, None
        if item and self._announced:
            self.send("input_audio_buffer.speech_stopped", audio_end_ms=event.at_ms, item_id=item.id)
        if item and event.reason != "cleared":
            item.audio_ms, previous = event.at_ms - self._user_started_ms, self.add(item)
            self.send("input_audio_buffer.committed", previous_item_id=previous, item_id=item.id)
            self.announce(item, previous)

    def _transcribed(self, event: TranscriptEvent) -> None:
        item = next((item for item in self.items.values() if item.turn_id == event.turn_id), None)
        if item and self.session["audio"]["input"]["transcription"]:
            item.content[0]["transcript"] = event.text
            usage = {"type": "duration", "seconds": item.audio_ms / 1000}
            kind = "conversation.item.input_audio_transcription.completed"
            self.send(kind, item_id=item.id, content_index=0, transcript=event.text, usage=usage)

    def begin_response(self, metadata: Json | None) -> Response:
        self.response = Response(metadata)
        self.send("response.created", response=self.response.json("in_progress"))
        return self.response

    def _agent_started(self, turn_id: int) -> None:
        response = self.response or self.begin_response(None)
        item = response.item = Item("assistant", [], status="in_progress", turn_id=turn_id)
        self.send("response.output_item.added", response_id=response.id, output_index=0, item=item.json())
        self.send("conversation.item.added", previous_item_id=self.add(item), item=item.json())
        self.send("response.content_part.added", **response.place, part={"type": "audio", "transcript": ""})

    def end_response(self, status: str, reason: str | None = None, error: Json | None = None) -> None:
        response, self.response = self.response, None
        assert response
        if item := response.item:
            text = response.transcript
            item.status = "completed" if status == "completed" else "incomplete"
            item.content = [{"type": "output_audio", "transcript": text}]
            self.send("response.output_audio.done", **response.place)
            self.send("response.output_audio_transcript.done", **response.place, transcript=text)
            self.send("response.content_part.done", **response.place, part={"type": "audio", "transcript": text})
            self.send("conversation.item.done", item=item.json())
            self.send("response.output_item.done", response_id=response.id, output_index=0, item=item.json())
        details = None if status == "completed" else {"type": status, "reason": reason, "error": error}
        self.send("response.done", response=response.json(status, details))
