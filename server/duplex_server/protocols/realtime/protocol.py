"""What each of the client's events does. `Translator` has the other direction."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from msgspec import UNSET

from duplex import DuplexError
from duplex.commands import Barrier, CancelResponse, Clear, CommitOnly, CreateResponse, Played, Respond, Update
from duplex.events import ClientEvent, TurnEvent
from duplex.frames import Pcm
from duplex.options import check_session_options
from duplex.runtime.mailbox import new_call_id
from duplex.streaming import wire
from duplex_server.gateway import Caller, CallRequest, Gateway
from duplex_server.protocols.base import Actions, LoadChatModel, Message, Protocol
from duplex_server.protocols.models import lora_for
from duplex_server.protocols.realtime import messages
from duplex_server.protocols.realtime import session as sessions
from duplex_server.protocols.realtime.items import Item, Response, error_fields, error_message, event_id_of
from duplex_server.protocols.realtime.session import Json, codec_for, invalid
from duplex_server.protocols.realtime.translator import Translator
from duplex_server.reading import pieces

PATH = "/v1/realtime"
OVERSHOOT_MS = 500  # clients estimate what was played from their own clocks
CREATE_WAIT_S = 0.25  # after a commit, for the client's own `response.create`
BETA_FIELDS = {"modalities", "input_audio_format", "output_audio_format", "input_audio_transcription"}
BETA = DuplexError(
    "beta_api_unsupported",
    "This server speaks the current Realtime protocol, and a beta client will not recognise its audio events. "
    "Upgrade the client: in the openai package, use client.realtime and not client.beta.realtime.",
)
AFTER_SILENCE = "The user has said nothing for a while. In a few words, prompt them to go on."
NOT_ALLOWED = DuplexError("not_allowed", "The server's agent decides when to speak.")

log = logging.getLogger("duplex")


def preview(gateway: Gateway, settings: Json) -> Json:
    """The session that these settings stand for. Raises if no call could have them."""
    info, changes = gateway.info, wire.typed(settings, messages.SessionChanges, "invalid_value")
    blank = sessions.new_session(new_call_id(), info.name)
    session = sessions.updated(blank, changes, gateway.transcriber if gateway.transcribes else None)
    sessions.response_settings(session)
    sessions.session_options(session, info)
    return session | {"model": lora_for(info, changes.model) or info.name}


class RealtimeProtocol(Protocol):
    """`granted` is the session in a client secret, and `offered` one that came with a WebRTC offer."""

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        query: Mapping[str, str],
        metadata: Mapping[str, str],
        granted: Json,
        offered: Json,
        is_beta: bool = False,
        route: str = PATH,
    ) -> None:
        super().__init__(gateway, caller)
        self._settings, self._metadata = [{"model": query.get("model")}, granted, offered], metadata
        self._is_beta, self._route, self._joins_call = is_beta, route, route == PATH and "call_id" in query
        self._input = codec_for(sessions.PCM_TYPE)
        self._input_ms = 0.0
        self._warned_of_tools = False
        self._unasked = False  # the response in progress is one that we began, after a commit or a silence

    @property
    def id(self) -> str:
        return f"rtc_{self.gateway.name}_{self.call.id}"  # a load balancer finds the worker by it

    def expected_options(self) -> dict[str, Any]:
        return {"mode": "turn", "transcribe": self.gateway.transcribes}

    def start(self, message: Message | None) -> None:
        if self._joins_call:
            raise invalid(
                "A WebSocket cannot join a WebRTC call here. Give the server an agent to run logic for its calls."
            )
        self._changes = [wire.typed(each, messages.SessionChanges, "invalid_value") for each in self._settings]
        info, secret = self.gateway.info, self._changes[1]
        model = next((each.model for each in self._changes[::-1] if each.model), None)
        options = check_session_options({"metadata": self._metadata, "lora": lora_for(info, model)})
        granted, settings = sessions.granted_by(secret, info)
        granted |= self.expected_options()
        self.request = CallRequest("realtime", self._route, options, ("mode",), granted=granted, settings=settings)

    def configure(self) -> Actions:
        session = sessions.new_session(self.call.id, self.call.options.lora or self.gateway.info.name)
        self._out = Translator(session, self.outgoing, self.commands)
        self._out.plays_audio = self.has_track
        for changes in self._changes:
            yield from self._update(changes)

    def begin(self) -> None:
        self._out.send("session.created", session=self._out.session)
        if self._is_beta:
            self.outgoing.append(error_message(BETA))

    def receive(self, message: Json) -> Actions:
        if message["type"] not in messages.EVENTS:
            raise DuplexError("invalid_event", f"The event type {message['type'][:60]!a} is not supported.")
        match wire.typed(message, messages.EVENTS[message["type"]], "invalid_value"):
            case messages.UpdateSession(changes):
                yield from self._check_model(changes.model if changes else None)
                yield from self._update(changes or messages.SessionChanges())
                self._out.send("session.updated", session=self._out.session)
                if changes and BETA_FIELDS & message["session"].keys():
                    raise BETA
            case messages.Append() if self.has_track:
                raise DuplexError("invalid_event", "Over WebRTC, audio travels on the media track.")
            case messages.Append(audio):
                for piece in pieces(audio):
                    yield self._input.decode(piece)
            case messages.CommitInput():
                yield from self._commit()
            case messages.ClearInput():
                yield Clear()
                self._out.send("input_audio_buffer.cleared")
            case messages.ClearOutput():
                yield from self._clear_output()
            case messages.CreateResponse(settings):
                yield from self._respond(settings or messages.ResponseRequest())
            case messages.CancelResponse(response_id):
                yield from self._cancel(response_id)
            case messages.CreateItem(item, previous):
                yield from self._create(Item.given(item), previous)
            case messages.RetrieveItem(item_id):
                self._out.send("conversation.item.retrieved", item=self._item(item_id, "retrieve").json())
            case messages.TruncateItem(item_id, end_ms):
                yield from self._truncate(self._item(item_id, "truncate"), end_ms)
            case messages.DeleteItem(item_id):
                yield from self._delete(self._item(item_id, "delete"))

    def refuse(self, error: DuplexError, message: Message | None) -> None:
        self.outgoing.append(error_message(error, event_id_of(message)))

    def take_event(self, event: ClientEvent) -> None:
        was_responding = self._out.response
        self._out.take(event)
        if was_responding and not self._out.response:
            self._unasked = False
        if isinstance(event, TurnEvent) and event.kind == "user_idle":
            self._break_silence()

    def hear(self, pcm: Pcm) -> Pcm:
        self._input_ms += len(pcm) * 1000 / self.call.options.input_rate
        return pcm

    def _break_silence(self) -> None:
        """Not for the `idle_ms` of a server's agent, nor while the client is running a function."""
        out, timeout_ms = self._out, sessions.idle_timeout_ms(self._out.session)
        last = next(reversed(out.items.values()), None)
        if not timeout_ms or out.response or (last and last.fields["type"] == "function_call"):
            return
        out.timed_out(max(0, round(self._input_ms) - timeout_ms), round(self._input_ms))
        self._unasked = True
        settings = dataclasses.replace(sessions.response_settings(out.session), instructions=AFTER_SILENCE)
        self.commands.append(CreateResponse(settings) if self.call.setup.has_chat_model else Respond())

    def cut_off(self, reached: list[Played]) -> None:
        if self._out.playing:
            self._out.cleared(reached)

    def end(self, error: DuplexError | None) -> None:
        if error:
            self.outgoing.append(error_message(error))

    # The session

    def _update(self, changes: messages.SessionChanges) -> Actions:
        """The session that the client is shown has only what is in force."""
        out, before = self._out, self._out.session["audio"]
        yield from self._drop_unsupported(changes)
        session = sessions.updated(
            out.session, changes, self.gateway.transcriber if self.call.options.transcribe else None
        )
        if secret := self._changes[1].audio:
            sessions.keep_formats(session, secret)
        settings, options = sessions.response_settings(session), sessions.session_options(session, self.gateway.info)
        if sessions.idle_timeout_ms(out.session):
            options.setdefault("idle_ms", None)
        yield Update(options)
        refused = {name for name, value in options.items() if not sessions.is_in_force(name, value, self.call.options)}
        allowed = yield settings
        refused |= {
            name for name in ("tools", "tool_choice", "max_tokens") if vars(allowed)[name] != vars(settings)[name]
        }
        sessions.take_back(session, refused, out.session, self.call.options)
        out.session, audio = session, session["audio"]
        if changes.audio and changes.audio.input and changes.audio.input.transcription is not UNSET:
            out.wants_transcripts = changes.audio.input.transcription is not None
        if audio["input"]["format"] != before["input"]["format"]:
            self._input = codec_for(audio["input"]["format"]["type"])
        if audio["output"]["format"] != before["output"]["format"]:
            out.codec = codec_for(audio["output"]["format"]["type"])

    def _check_model(self, model: str | None) -> Actions:
        if (lora := lora_for(self.gateway.info, model)) not in (None, self.call.options.lora):
            try:
                yield Update({"lora": lora})  # which is no error if the server's agent has chosen
            except DuplexError:
                raise invalid(
                    "The model cannot change during a call. Name it when connecting, with ?model= in the URL."
                ) from None

    def _drop_unsupported(self, settings: messages.ReplySettings) -> Actions:
        """An `error` event for them would end some clients' calls."""
        has_chat_model = self.call.setup.has_chat_model
        if not has_chat_model:
            if settings.output_modalities == ["text"]:
                raise invalid('output_modalities ["text"] needs a chat model, and this server has none.')
            settings.max_output_tokens = None
        elif settings.tools:
            yield LoadChatModel()
        if not (has_chat_model and self.gateway.takes_tools):
            if settings.tools and not self._warned_of_tools:
                self._warned_of_tools = True
                log.warning(
                    "Session %s declared tools, but the server has no chat model that supports them", self.call.id
                )
            settings.tools = settings.tool_choice = None

    # Responses

    def _commit(self) -> Actions:
        """A commit asks for no response. But with detection on, a client may wait for one, so one follows in time."""
        last = next(reversed(self._out.items), None)
        yield CommitOnly()
        yield Barrier()
        if self.call.options.auto_respond and last != next(reversed(self._out.items), None):
            self.timers.set(self._answer_commit, CREATE_WAIT_S)

    def _answer_commit(self) -> None:
        if not self._out.response and not self._out.user:
            self._unasked = True
            self.commands.append(Respond())

    def _respond(self, asked: messages.ResponseRequest) -> Actions:
        out = self._out
        if out.response and not self._unasked:
            raise DuplexError("conversation_already_has_active_response", "A response is already in progress.")
        yield from self._drop_unsupported(asked)
        own = sessions.updated(out.session, asked, None)
        if (voice := sessions.session_options(own, self.gateway.info)["voice"]) not in (None, self.call.options.voice):
            yield Update({"voice": voice})  # refused once the agent has spoken
        settings = dataclasses.replace(sessions.response_settings(own), instructions=asked.instructions or "")
        if asked.conversation == "none" and settings.spoken:
            raise invalid('A response outside the conversation must have output_modalities ["text"].')
        if asked.input is not None:
            if not self.call.setup.has_chat_model:
                raise invalid("A response's input needs a chat model, and this server has none.")
            items = [
                self._item(e.id, "reference") if isinstance(e, messages.Reference) else Item.given(e)
                for e in asked.input
            ]
            settings = dataclasses.replace(settings, history=tuple(item.remembered() for item in items))
        self.timers.cancel(self._answer_commit)
        if self._unasked:
            yield from self._stop_response()
        audio_format = own["audio"]["output"]["format"]
        codec = (
            out.codec if audio_format == out.session["audio"]["output"]["format"] else codec_for(audio_format["type"])
        )
        out.begin_response(
            Response(codec, own["output_modalities"][0], asked.metadata or None, asked.conversation != "none")
        )
        if not (allowed := (yield CreateResponse(settings))):
            out.end_response("failed", error=error_fields(NOT_ALLOWED))
        elif out.response and (overruled := sessions.overruled_in(settings, allowed.settings)):
            out.response.metadata = (out.response.metadata or {}) | {"overruled": overruled}

    def _cancel(self, response_id: str | None) -> Actions:
        response = self._out.response
        if response_id in (None, response and response.id):
            self.timers.cancel(self._answer_commit)
            yield from self._stop_response()  # also stops a reply that has not been announced yet
        if not response or response_id not in (None, response.id):
            raise DuplexError("response_cancel_not_active", "Cancellation failed: no active response found.")

    def _stop_response(self) -> Actions:
        if not (yield CancelResponse()):  # a code that clients expect now and then, and so survive
            raise DuplexError("response_cancel_not_active", "The server's agent cannot be interrupted now.")
        yield Barrier()
        if self._out.response:
            self._out.end_response("cancelled", "client_cancelled")
        self._unasked = False

    def _clear_output(self) -> Actions:
        if not self.has_track:
            raise DuplexError("invalid_event", "Only WebRTC has an output buffer. Send conversation.item.truncate.")
        if self._out.playing:
            yield from self._stop_response()  # which clears it
        else:
            self._out.cleared([])

    # Items

    def _item(self, item_id: str, verb: str) -> Item:
        if item_id not in self._out.items:
            raise DuplexError(f"item_{verb}_invalid_item_id", "There is no item with that id.")
        return self._out.items[item_id]

    def _create(self, item: Item, previous: str | None) -> Actions:
        items = self._out.items
        if item.id in items:
            raise DuplexError("item_create_duplicate_item_id", "An item's id must be one that no other item has.")
        if previous not in (None, "root", *items):
            raise DuplexError("item_create_invalid_previous_item_id", "There is no item with that previous_item_id.")
        calls = [each.fields["call_id"] for each in items.values() if each.fields["type"] == "function_call"]
        if item.fields["type"] == "function_call_output" and item.fields["call_id"] not in calls:
            raise DuplexError("invalid_tool_call_id", "There is no function call with that call_id.")
        self._out.announce(item, self._out.add(item, previous))
        if not (yield item.remembered()):  # an `error` event would end some clients' calls
            del items[item.id]
            self._out.send("conversation.item.deleted", item_id=item.id)

    def _truncate(self, item: Item, end_ms: int) -> Actions:
        if item.fields.get("role") != "assistant" or item.turn_id is None:
            raise DuplexError("unsupported_content_type", "Only the assistant's audio can be truncated.")
        if not 0 <= end_ms <= item.audio_ms + OVERSHOOT_MS:
            raise invalid(f"audio_end_ms must be from 0 to {item.audio_ms}, the length of the item's audio.")
        item.fields["content"] = [{"type": "output_audio", "transcript": ""}]
        played = yield Played(item.turn_id, end_ms)
        end_ms = int(played.ms) if played else item.audio_ms
        self._out.send("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=end_ms)

    def _delete(self, item: Item) -> Actions:
        if not (yield item.remembered(deleted=True)):
            raise DuplexError("item_delete_invalid_item_id", "That item is not this caller's to delete.")
        del self._out.items[item.id]
        self._out.send("conversation.item.deleted", item_id=item.id)
        if item.fields.get("role") == "assistant" and item.turn_id is not None:
            yield Played(item.turn_id, 0)
