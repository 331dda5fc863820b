"""A call's events, told as the protocol's. They go on the queues that it is given."""

import base64
from collections import deque
from typing import Any

from duplex.commands import CallerCommand, Played
from duplex.events import (
    AudioEvent,
    ClientEvent,
    ErrorEvent,
    ResponseDone,
    ResponseText,
    TextEvent,
    ToolCall,
    TranscriptEvent,
    TurnEvent,
    WarningEvent,
)
from duplex.frames import FRAME_MS
from duplex_server.protocols.realtime.items import Item, Response, error_message, message
from duplex_server.protocols.realtime.session import PCM_TYPE, Json, codec_for

KEPT_ITEMS = 256
TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Translator:
    def __init__(self, session: Json, outgoing: deque[str | bytes], commands: deque[CallerCommand]) -> None:
        self.session, self.outgoing, self._commands = session, outgoing, commands
        self.codec = codec_for(PCM_TYPE)
        self.items: dict[str, Item] = {}
        self.response: Response | None = None
        self.user: Item | None = None  # while the user speaks
        self.wants_transcripts = False
        self.plays_audio = False  # the server does, on a media track, and only reports it here
        self.playing: str | None = None  # the response whose audio that is
        self._last_played = ""
        self._new_calls: list[ToolCall] = []  # of the reply that the chat model is writing
        self._calls: list[ToolCall] = []  # of the one that it has finished
        self._announced = False  # the user's `speech_started`
        self._user_started_ms = 0
        self._answered: ResponseDone | None = None  # it comes long before the reply has been spoken
        self._failure: ErrorEvent | WarningEvent | None = None  # of the reply
        self._transcription_failure: str | None = None

    def send(self, kind: str, **fields: Any) -> None:
        self.outgoing.append(message(kind, **fields))

    def add(self, item: Item, after: str | None = None) -> str | None:
        """At the end, or else after that item or at the "root". Returns the id of the item before it."""
        ids = list(self.items)
        place = len(ids) if after is None else 0 if after == "root" else ids.index(after) + 1
        self.items[item.id] = item
        self.items = {each: self.items[each] for each in [*ids[:place], item.id, *ids[place:]][-KEPT_ITEMS:]}
        return ids[place - 1] if place else None

    def announce(self, item: Item, previous: str | None) -> None:
        for stage in ("added", "done"):
            self.send(f"conversation.item.{stage}", previous_item_id=previous, item=item.json())

    def take(self, event: ClientEvent) -> None:
        response = self.response
        is_current = response and response.output and response.output[0].turn_id == getattr(event, "turn_id", -1)
        match event:
            case AudioEvent() if response and is_current:
                response.output[0].audio_ms += FRAME_MS
                self._add_audio(response, event)
            case TextEvent() if response and is_current:
                self._add_text(response, "response.output_audio_transcript.delta", event.text)
            case ResponseText(text) if text and not self.user:
                response = response if response and response.output else self._begin_message("text", None)
                self._add_text(response, "response.output_text.delta", text)
            case ToolCall():
                self._new_calls.append(event)
            case ResponseDone():
                self._finish_answer(event)
            case TurnEvent(kind="user_started"):
                self._user_started(event)
            case TurnEvent(kind="user_ended"):
                self._user_ended(event)
            case TurnEvent(kind="agent_started"):
                self._begin_message("audio", event.turn_id)
            case TurnEvent(kind="interrupted") if is_current:
                self.end_response("cancelled", "turn_detected" if event.reason == "barge_in" else "client_cancelled")
            case TurnEvent(kind="agent_ended"):
                if is_current:
                    self._complete(cut_short=event.reason == "max_turn")
                self._stop_playing()
            case TranscriptEvent(role="user", final=True):
                self._transcribed(event)
            case ErrorEvent(code="answer_failed" | "speech_failed"):
                self._failure = event  # told as a failed response, since an `error` event ends some clients' calls
            case WarningEvent(code="no_response") if response or self._failure:
                self._failure = self._failure or event
                self._complete()
            case ErrorEvent(code="transcription_failed"):
                self._transcription_failure = event.message
            case ErrorEvent() if event.code != "unknown_turn":
                self.outgoing.append(error_message(event))

    # The user's side

    def _user_started(self, event: TurnEvent) -> None:
        self.user = Item.message("user", [{"type": "input_audio", "transcript": None}], turn_id=event.turn_id)
        self._announced, self._user_started_ms = event.reason != "manual", event.at_ms
        if self._announced:
            self.send("input_audio_buffer.speech_started", audio_start_ms=event._input_ms, item_id=self.user.id)
        if not self.response:
            self._answered = self._failure = None
        elif self.response.modality == "text" or (self._announced and not self.response.output):
            self.end_response("cancelled", "turn_detected")

    def _user_ended(self, event: TurnEvent) -> None:
        item, self.user = self.user, None
        if item and self._announced:
            self.send("input_audio_buffer.speech_stopped", audio_end_ms=event._input_ms, item_id=item.id)
        if item and event.reason != "cleared":
            item.audio_ms, previous = event.at_ms - self._user_started_ms, self.add(item)
            self.send("input_audio_buffer.committed", previous_item_id=previous, item_id=item.id)
            self.announce(item, previous)
            if self.wants_transcripts and not self.session["audio"]["input"]["transcription"]:
                self._fail_transcription(item, "This server has no transcriber.")

    def timed_out(self, start_ms: int, end_ms: int) -> None:
        """The protocol commits the silence as a turn of the user's."""
        item = Item.message("user", [{"type": "input_audio", "transcript": ""}], audio_ms=end_ms - start_ms)
        self.send("input_audio_buffer.timeout_triggered", audio_start_ms=start_ms, audio_end_ms=end_ms, item_id=item.id)
        self.send("input_audio_buffer.committed", previous_item_id=(previous := self.add(item)), item_id=item.id)
        self.announce(item, previous)

    def _transcribed(self, event: TranscriptEvent) -> None:
        failure, self._transcription_failure = self._transcription_failure, None
        item = next((item for item in self.items.values() if item.turn_id == event.turn_id), None)
        if not item:
            return
        item.text = event.text
        if self.wants_transcripts and failure:
            self._fail_transcription(item, failure)
        elif self.wants_transcripts:
            item.fields["content"][0]["transcript"] = event.text
            usage = {"type": "duration", "seconds": item.audio_ms / 1000}
            self.send(
                f"{TRANSCRIPTION}.completed", item_id=item.id, content_index=0, transcript=event.text, usage=usage
            )

    def _fail_transcription(self, item: Item, why: str) -> None:
        error = {"type": "transcription_error", "code": "transcription_failed", "message": why}
        self.send(f"{TRANSCRIPTION}.failed", item_id=item.id, content_index=0, error=error)

    # Responses

    def begin_response(self, response: Response | None = None) -> Response:
        self.response = response or Response(self.codec, self.session["output_modalities"][0])
        self.send("response.created", response=self.response.json("in_progress"))
        return self.response

    def _begin_message(self, modality: str, turn_id: int | None) -> Response:
        if self.response and self.response.output:  # the server's own agent has begun to speak over a written reply
            self.end_response("cancelled", "turn_detected")
        response = self.response or self.begin_response(Response(self.codec, modality))
        response.modality = modality
        self._open_item(response, Item.message("assistant", [], status="in_progress", turn_id=turn_id))
        self.send("response.content_part.added", **response.place, part=_part(modality, ""))
        return response

    def _add_audio(self, response: Response, event: AudioEvent) -> None:
        if not self.plays_audio:
            audio = base64.b64encode(response.codec.encode(event.pcm)).decode()
            self.send("response.output_audio.delta", **response.place, delta=audio)
        elif self.playing != response.id:
            self.playing = self._last_played = response.id
            self.send("output_audio_buffer.started", response_id=response.id)

    def _stop_playing(self) -> None:
        if self.playing:
            self.send("output_audio_buffer.stopped", response_id=self.playing)
            self.playing = None

    def cleared(self, cuts: list[Played]) -> None:
        """The audio that waited has been dropped."""
        self.send("output_audio_buffer.cleared", response_id=self._last_played)
        self.playing = None
        for cut in cuts:
            for item in self.items.values():
                if item.turn_id == cut.turn_id:
                    item.audio_ms = int(cut.ms)
                    self.send(
                        "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=item.audio_ms
                    )

    def _add_text(self, response: Response, kind: str, text: str) -> None:
        item = response.output[0]
        delta = text if item.text else text.lstrip()
        item.text += delta
        self.send(kind, **response.place, delta=delta)

    def _open_item(self, response: Response, item: Item) -> None:
        self.send(
            "response.output_item.added", response_id=response.id, output_index=len(response.output), item=item.json()
        )
        response.output.append(item)
        if response.in_conversation:
            self.send("conversation.item.added", previous_item_id=self.add(item), item=item.json())

    def _close_item(self, response: Response, item: Item, status: str) -> None:
        item.status = status
        if response.in_conversation:
            self.send("conversation.item.done", item=item.json())
            if item.turn_id is None:  # a spoken turn enters the history by itself, as far as it was heard
                self._commands.append(item.remembered())
        self.send(
            "response.output_item.done",
            response_id=response.id,
            output_index=len(response.output) - 1,
            item=item.json(),
        )

    def _finish_answer(self, answered: ResponseDone) -> None:
        calls, self._new_calls = self._new_calls, []
        if self.user:
            return
        self._answered, self._calls = answered, calls
        modality = self.response.modality if self.response else self.session["output_modalities"][0]
        if not answered.spoken and (calls or modality == "text"):
            self._complete()

    def _complete(self, cut_short: bool = False) -> None:
        if not self.response:
            self.begin_response()
        if failure := self._failure:
            self.end_response(
                "failed", error={"type": "server_error", "code": failure.code, "message": failure.message}
            )
        elif cut_short or (self._answered and self._answered.truncated):
            self.end_response("incomplete", "max_output_tokens")
        else:
            self.end_response("completed")

    def end_response(self, status: str, reason: str | None = None, error: Json | None = None) -> None:
        response, answered = self.response, self._answered
        self.response = self._answered = self._failure = None
        assert response
        if response.output:
            self._close_message(response, "completed" if status == "completed" else "incomplete")
        # Calls are told only now, so the client never runs one for a reply that was then cut off.
        for call in self._calls if answered and status == "completed" else ():
            self._call_function(response, call)
        details = None if status == "completed" else {"type": status, "reason": reason, "error": error}
        self.send("response.done", response=response.json(status, details, answered))

    def _close_message(self, response: Response, status: str) -> None:
        item, part = response.output[0], _part(response.modality, response.output[0].text)
        item.fields["content"] = [{**part, "type": f"output_{response.modality}"}]
        if response.modality == "audio":
            self.send("response.output_audio.done", **response.place)
            self.send("response.output_audio_transcript.done", **response.place, transcript=item.text)
        else:
            self.send("response.output_text.done", **response.place, text=item.text)
        self.send("response.content_part.done", **response.place, part=part)
        self._close_item(response, item, status)

    def _call_function(self, response: Response, call: ToolCall) -> None:
        arguments, call_id = call.arguments or "{}", call.id
        item = Item(
            {"type": "function_call", "name": call.name, "call_id": call_id, "arguments": ""},
            status="in_progress",
            text=arguments,
        )
        place = {
            "response_id": response.id,
            "item_id": item.id,
            "output_index": len(response.output),
            "call_id": call_id,
        }
        self._open_item(response, item)
        self.send("response.function_call_arguments.delta", **place, delta=arguments)
        self.send("response.function_call_arguments.done", **place, name=call.name, arguments=arguments)
        item.fields["arguments"] = arguments
        self._close_item(response, item, "completed")


def _part(modality: str, text: str) -> Json:
    return {"type": modality, "transcript" if modality == "audio" else "text": text}
