"""The protocol's items and responses, and the events that announce them."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from duplex.commands import AddMessage, AddToolCall, HistoryEdit, ToolResult
from duplex.errors import DuplexError
from duplex.events import ErrorEvent, ResponseDone
from duplex.streaming.codec import Codec
from duplex_server.protocols.realtime import messages
from duplex_server.protocols.realtime.session import Json

ERROR_CODES = {"nothing_to_commit": "input_audio_buffer_commit_empty"}
TEXT_TYPES = {"user": "input_text", "system": "input_text", "assistant": "output_text"}


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def message(kind: str, **fields: Any) -> str:
    return json.dumps({"type": kind, "event_id": new_id("event"), **fields})


def event_id_of(fields: object) -> str | None:
    return given[:512] if isinstance(fields, dict) and isinstance(given := fields.get("event_id"), str) else None


def error_fields(error: DuplexError | ErrorEvent) -> Json:
    ours = error.code.startswith(("server_", "engine_", "internal_", "answer_", "agent_", "cannot_listen"))
    kind, code = "server_error" if ours else "invalid_request_error", ERROR_CODES.get(error.code, error.code)
    return {"type": kind, "code": code, "message": error.message}


def error_message(error: DuplexError | ErrorEvent, event_id: str | None = None) -> str:
    return message("error", error={**error_fields(error), "event_id": event_id})


@dataclass
class Item:
    fields: Json  # those of its type
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    turn_id: int | None = None  # None for one that was not spoken
    audio_ms: int = 0
    text: str = ""  # its words, its arguments or its output

    @classmethod
    def message(cls, role: str, content: list[Json], **rest: Any) -> "Item":
        return cls({"type": "message", "role": role, "content": content}, **rest)

    @classmethod
    def given(cls, new: messages.NewItem) -> "Item":
        item_id = new.id or new_id("item")
        match new:
            case messages.Message(role, content):
                text = messages.shortened(" ".join(part.text for part in content))
                return cls.message(role, [{"type": TEXT_TYPES[role], "text": text}], id=item_id, text=text)
            case messages.FunctionCall(name, arguments, call_id):
                fields = {"type": "function_call", "name": name, "arguments": arguments, "call_id": call_id or item_id}
                return cls(fields, item_id, text=arguments)
            case messages.FunctionOutput(call_id, output):
                output = messages.shortened(output)
                return cls({"type": "function_call_output", "call_id": call_id, "output": output}, item_id, text=output)

    def json(self) -> Json:
        return {"object": "realtime.item", "id": self.id, "status": self.status, **self.fields}

    def remembered(self, deleted: bool = False) -> HistoryEdit:
        """What the chat model's history should hold of it."""
        if self.fields["type"] == "message":
            return AddMessage(self.turn_id or f"item {self.id}", self.fields["role"], "" if deleted else self.text)
        if self.fields["type"] == "function_call" and not deleted:
            return AddToolCall(self.fields["call_id"], self.fields["name"], self.text)
        return ToolResult(self.fields["call_id"], "" if deleted else self.text or "Done.")


@dataclass
class Response:
    codec: Codec
    modality: str = "audio"
    metadata: Json | None = None
    in_conversation: bool = True
    id: str = field(default_factory=lambda: new_id("resp"))
    output: list[Item] = field(default_factory=list)  # its message, once there are words; then its function calls

    @property
    def place(self) -> Json:
        return {"response_id": self.id, "item_id": self.output[0].id, "output_index": 0, "content_index": 0}

    def json(self, status: str, details: Json | None = None, answered: ResponseDone | None = None) -> Json:
        fields: Json = {"id": self.id, "status": status, "status_details": details, "metadata": self.metadata}
        fields |= {"output_modalities": [self.modality], "output": [item.json() for item in self.output]}
        return {"object": "realtime.response", **fields, "usage": None if status == "in_progress" else _usage(answered)}


def _usage(answered: ResponseDone | None) -> Json:
    """The chat model's tokens, where its server reports them. Audio is not counted in tokens."""
    read, written, cached = answered.tokens if answered else (0, 0, 0)
    cache = {"cached_tokens": cached, "cached_tokens_details": {"text_tokens": cached, "audio_tokens": 0}}
    return {
        "total_tokens": read + written,
        "input_tokens": read,
        "output_tokens": written,
        "input_token_details": {"text_tokens": read, "audio_tokens": 0, **cache},
        "output_token_details": {"text_tokens": written, "audio_tokens": 0},
    }
