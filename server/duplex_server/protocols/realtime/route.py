"""The socket's side of a call, and what each of the client's events does."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Sequence

from msgspec import UNSET

from duplex import DuplexError
from duplex.agent.history import History
from duplex.commands import Barrier, Clear, CommitOnly, Interrupt, Played, Respond
from duplex.events import ClientEvent
from duplex.frames import Pcm
from duplex.hosting import Host, HostedSession, new_call_id
from duplex.options import check_session_options
from duplex.streaming import wire
from duplex.streaming.playout import Playout
from duplex.streaming.reading import pieces, read_json
from duplex_server.access import check_caller
from duplex_server.gateway import Gateway
from duplex_server.protocols.models import lora_for
from duplex_server.protocols.realtime import messages
from duplex_server.protocols.realtime import session as sessions
from duplex_server.protocols.realtime.items import Item, Response, error_message
from duplex_server.protocols.realtime.session import Codec, Json, invalid
from duplex_server.protocols.realtime.translator import Translator
from duplex_server.transports.websocket import Peer, Protocol, first_to_finish

PATH = "/v1/realtime"
OVERSHOOT_MS = 500  # clients estimate what was played from their own clocks
CREATE_WAIT_S = 0.25  # after a commit, for the client's own `response.create`
BETA_FIELDS = {"modalities", "input_audio_format", "output_audio_format", "input_audio_transcription"}
BETA = DuplexError(
    "beta_api_unsupported",
    "This server speaks the current Realtime protocol, and a beta client will not recognise its audio events. "
    "Upgrade the client: in the openai package, use client.realtime and not client.beta.realtime.",
)

log = logging.getLogger("duplex")


async def serve_realtime(peer: Peer, gateway: Gateway) -> None:
    if "call_id" in peer.socket.query_params:
        raise invalid(
            "A WebSocket cannot join a WebRTC call here. Give the server an agent to run logic for its calls."
        )
    settings = [{"model": peer.socket.query_params.get("model")}, check_caller(peer.socket, gateway.settings)]
    async with open_call(gateway, PATH, settings, peer.metadata) as call:
        offers = [peer.socket.headers.get("openai-beta", ""), *peer.socket.scope["subprotocols"]]
        await call.run(peer, beta=bool({"realtime=v1", "openai-beta.realtime-v1"} & set(offers)))


@contextlib.asynccontextmanager
async def open_call(
    gateway: Gateway, route: str, settings: Sequence[Json], metadata: dict[str, str]
) -> AsyncIterator["RealtimeCall"]:
    """`settings` are sessions that came with the request, such as a client secret's. A later one wins."""
    changes = [wire.typed(each, messages.SessionChanges, "invalid_value") for each in settings]
    options = check_session_options({"mode": "turn", "transcribe": gateway.host.transcribes, "metadata": metadata})
    options["lora"] = lora_for(gateway.host.info, next((each.model for each in changes[::-1] if each.model), None))
    async with gateway.call(route, options, fixed=("mode",)) as session:
        call = RealtimeCall(session, gateway)
        for each in changes:
            await call.update(each)
        yield call


def preview(host: Host, settings: Json) -> Json:
    """The session that these settings stand for. Raises if no call could have them."""
    blank = sessions.new_session(new_call_id(), host.info.name)
    changes = wire.typed(settings, messages.SessionChanges, "invalid_value")
    session = sessions.updated(blank, changes, host.transcriber if host.transcribes else None)
    sessions.steering(session)
    sessions.session_options(session, host.info)
    return session | {"model": lora_for(host.info, changes.model) or host.info.name}


PROTOCOL = Protocol(serve_realtime, error_message, mode=lambda socket, default: "turn")


class RealtimeCall:
    _peer: Peer

    def __init__(self, call: HostedSession, gateway: Gateway) -> None:
        self.id = f"rtc_{gateway.name}_{call.id}"  # a load balancer finds the worker by it
        self.session = self._call = call
        self._host = host = gateway.host
        self._out = Translator(sessions.new_session(call.id, call.options.lora or host.info.name))
        self._playout: Playout | None = None
        self._closing, self._response_over = asyncio.Event(), asyncio.Event()
        self._input = Codec(sessions.PCM)
        self._sending = asyncio.Lock()
        self._marked = asyncio.Event()
        self._warned_of_tools = False
        self._committed = asyncio.Event()  # and no `response.create` has followed
        self._unasked = False  # the response in progress is one that we began after a commit

    async def run(self, peer: Peer, playout: Playout | None = None, beta: bool = False) -> None:
        """With a `playout`, as in WebRTC, audio leaves through it and arrives through `hear`, and not in events."""
        self._peer, self._playout, self._out.plays_audio = peer, playout, playout is not None
        self._out.send("session.created", session=self._out.session)
        if beta:
            self._out.outgoing.append(error_message(BETA))
        await self._flush()
        work = [self._write(), self._read(), self._answer_commits(), peer.watch(self._call)]
        await first_to_finish(*work, *([self._report_playout(), self._closing.wait()] if playout else []))

    async def hear(self, pcm: Pcm) -> None:
        await self._call.send(pcm)

    def close(self) -> None:
        self._closing.set()

    async def _flush(self) -> None:
        async with self._sending:
            while self._out.to_remember:
                await self._call.submit(self._out.to_remember.pop(0))
            while self._out.outgoing:
                await self._peer.send(self._out.outgoing.pop(0))

    async def _write(self) -> None:
        while event := await self._call.receive():
            responding = self._out.response
            await self._play(event)
            self._marked.set() if isinstance(event, Barrier) else self._out.take(event)
            if responding and not self._out.response:
                self._response_ended()
            await self._flush()
        await self._drain()  # a goodbye

    async def _read(self) -> None:
        while True:
            data, event_id = await self._peer.receive(), None
            self._peer.mark_active()
            try:
                event = await read_json(data)
                event_id = given[:512] if isinstance(given := event.get("event_id"), str) else None
                await self._obey(event)
            except DuplexError as error:
                self._call.raise_if_closed()
                self._out.outgoing.append(error_message(error, event_id))
            if self._out.outgoing:
                await self._flush()

    async def _obey(self, fields: Json) -> None:
        if fields["type"] not in messages.EVENTS:
            raise DuplexError("invalid_event", f"The event type {fields['type'][:60]!a} is not supported.")
        match wire.typed(fields, messages.EVENTS[fields["type"]], "invalid_value"):
            case messages.UpdateSession(changes):
                self._check_model(changes.model if changes else None)
                await self.update(changes or messages.SessionChanges())
                self._out.send("session.updated", session=self._out.session)
                if changes and BETA_FIELDS & fields["session"].keys():
                    raise BETA
            case messages.Append() if self._playout:
                raise DuplexError("invalid_event", "Over WebRTC, audio travels on the media track.")
            case messages.Append(audio):
                async for piece in pieces(audio):
                    await self._call.send(self._input.decode(piece))
            case messages.CommitInput():
                await self._commit()
            case messages.ClearInput():
                await self._call.submit(Clear())
                self._out.send("input_audio_buffer.cleared")
            case messages.ClearOutput():
                await self._clear_output()
            case messages.CreateResponse(settings):
                await self._respond(settings or messages.ResponseRequest())
            case messages.CancelResponse(response_id):
                await self._cancel(response_id)
            case messages.CreateItem(item, previous):
                await self._create(Item.given(item), previous)
            case messages.RetrieveItem(item_id):
                self._out.send("conversation.item.retrieved", item=self._item(item_id, "retrieve").json())
            case messages.TruncateItem(item_id, end_ms):
                await self._truncate(self._item(item_id, "truncate"), end_ms)
            case messages.DeleteItem(item_id):
                await self._delete(self._item(item_id, "delete"))

    async def _catch_up(self) -> None:
        """Return once all that the client has sent so far has had its effects, and they have been announced."""
        self._marked.clear()
        await self._call.submit(Barrier())
        await self._marked.wait()

    # Audio that the server plays

    async def _play(self, event: ClientEvent) -> None:
        if playout := self._playout:
            cut_off = playout.unheard.is_cut_off_by(event, self._call.options)
            cuts = playout.take(event, self._call.options)
            if cut_off and self._out.playing:
                await self._cleared(cuts)

    async def _clear_output(self) -> None:
        out = self._out
        if not self._playout:
            raise DuplexError("invalid_event", "Only WebRTC has an output buffer. Send conversation.item.truncate.")
        if out.response and out.response.id == out.playing:
            await self._stop_response()  # which clears it
        else:
            await self._cleared(self._playout.clear())

    async def _cleared(self, cuts: list[Played]) -> None:
        self._out.cleared(cuts)
        for cut in cuts:
            await self._call.submit(cut)

    async def _report_playout(self) -> None:
        while await self._response_over.wait():
            self._response_over.clear()
            await self._drain()

    async def _drain(self) -> None:
        if self._playout:
            await self._playout.unheard.drained()
            self._out.drained()
            await self._flush()

    # The session

    async def update(self, changes: messages.SessionChanges) -> None:
        out, responder = self._out, self._call.responder
        await self._prune(changes)
        session = sessions.updated(
            out.session, changes, self._host.transcriber if self._call.options.transcribe else None
        )
        steering = sessions.steering(session)
        await self._call.configure(sessions.session_options(session, self._host.info))
        if responder:
            responder.steering = steering
        out.session, audio = session, session["audio"]
        if changes.audio and changes.audio.input and changes.audio.input.transcription is not UNSET:
            out.wants_transcripts = changes.audio.input.transcription is not None
        if audio["input"]["format"] != self._input.format:
            self._input = Codec(audio["input"]["format"])
        if audio["output"]["format"] != out.codec.format:
            out.codec = Codec(audio["output"]["format"])

    def _check_model(self, model: str | None) -> None:
        if "lora" not in self._call.locked and lora_for(self._host.info, model) not in (None, self._call.options.lora):
            raise invalid("The model cannot change during a call. Name it when connecting, with ?model= in the URL.")

    async def _prune(self, settings: messages.ReplySettings) -> None:
        """Leave out what will not be in force. An `error` event for it would end some clients' calls."""
        chat = self._host.chat if self._call.responder else None
        if settings.output_modalities == ["text"] and not chat:
            raise invalid('output_modalities ["text"] needs a chat model, and this server has none.')
        if settings.tools and chat:
            await chat.prepare()
        if settings.tools and not (chat and chat.supports_tools) and not self._warned_of_tools:
            self._warned_of_tools = True
            log.warning("Session %s declared tools, but the server has no chat model that supports them", self._call.id)
        if "tools" in self._call.locked or not (chat and chat.supports_tools):
            settings.tools = settings.tool_choice = None
        if "prompt" in self._call.locked:
            settings.instructions = None
        if not chat:
            settings.max_output_tokens = None

    # Responses

    async def _commit(self) -> None:
        last = next(reversed(self._out.items), None)
        await self._call.submit(CommitOnly())
        await self._catch_up()
        if self._call.options.auto_respond and last != next(reversed(self._out.items), None):
            self._committed.set()

    async def _answer_commits(self) -> None:
        """A commit asks for no response. But with detection on, a client may wait for one, so one follows in time."""
        while await self._committed.wait():
            await asyncio.sleep(CREATE_WAIT_S)
            if self._committed.is_set() and not self._out.response and not self._out.user:
                self._unasked = True
                await self._call.submit(Respond())
            self._committed.clear()

    async def _respond(self, settings: messages.ResponseRequest) -> None:
        out, responder = self._out, self._call.responder
        if out.response and not self._unasked:
            raise DuplexError("conversation_already_has_active_response", "A response is already in progress.")
        await self._prune(settings)
        own = sessions.updated(out.session, settings, None)
        if sessions.session_options(own, self._host.info)["voice"] not in (None, self._call.options.voice):
            await self._call.configure({"voice": own["audio"]["output"]["voice"]})  # refused once the agent has spoken
        steering = dataclasses.replace(sessions.steering(own), instructions=settings.instructions or "")
        if settings.conversation == "none" and steering.spoken:
            raise invalid('A response outside the conversation must have output_modalities ["text"].')
        if settings.input is not None:
            steering = dataclasses.replace(steering, history=self._history_of(settings.input))
        self._committed.clear()
        if self._unasked:
            await self._stop_response()
        if responder:
            responder.next_steering = steering
        audio_format = own["audio"]["output"]["format"]
        codec = out.codec if audio_format == out.codec.format else Codec(audio_format)
        out.begin_response(
            Response(codec, own["output_modalities"][0], settings.metadata or None, settings.conversation != "none")
        )
        await self._call.submit(Respond())

    def _history_of(self, given: list[messages.NewItem | messages.Reference]) -> History:
        if not self._call.responder:
            raise invalid("A response's input needs a chat model, and this server has none.")
        history = History()
        for each in given:
            item = self._item(each.id, "reference") if isinstance(each, messages.Reference) else Item.given(each)
            if self._may_remember(item):
                history.remember(item.remembered())
        return history

    async def _cancel(self, response_id: str | None) -> None:
        response = self._out.response
        if response_id in (None, response and response.id):
            self._committed.clear()
            await self._stop_response()  # also stops a reply that has not been announced yet
        if not response or response_id not in (None, response.id):
            raise DuplexError("response_cancel_not_active", "Cancellation failed: no active response found.")

    async def _stop_response(self) -> None:
        if self._call.responder:
            self._call.responder.cancel()
        await self._call.submit(Interrupt())
        await self._catch_up()
        if self._out.response:
            self._out.end_response("cancelled", "client_cancelled")
        self._response_ended()

    def _response_ended(self) -> None:
        self._unasked = False
        self._response_over.set()
        if self._call.responder:
            self._call.responder.next_steering = None

    # Items

    def _item(self, item_id: str, verb: str) -> Item:
        if item_id not in self._out.items:
            raise DuplexError(f"item_{verb}_invalid_item_id", "There is no item with that id.")
        return self._out.items[item_id]

    def _may_remember(self, item: Item) -> bool:
        """A system message would undo the prompt that a server's agent has set."""
        return item.fields.get("role") != "system" or "prompt" not in self._call.locked

    async def _create(self, item: Item, previous: str | None) -> None:
        items = self._out.items
        if item.id in items:
            raise invalid("An item's id must be one that no other item has.")
        if previous not in (None, "root", *items):
            raise DuplexError("item_create_invalid_previous_item_id", "There is no item with that previous_item_id.")
        calls = [each.fields["call_id"] for each in items.values() if each.fields["type"] == "function_call"]
        if item.fields["type"] == "function_call_output" and item.fields["call_id"] not in calls:
            raise DuplexError("invalid_tool_call_id", "There is no function call with that call_id.")
        self._out.announce(item, self._out.add(item, previous))
        if self._may_remember(item):
            await self._call.submit(item.remembered())

    async def _truncate(self, item: Item, end_ms: int) -> None:
        if item.fields.get("role") != "assistant" or item.turn_id is None:
            raise DuplexError("unsupported_content_type", "Only the assistant's audio can be truncated.")
        if not 0 <= end_ms <= item.audio_ms + OVERSHOOT_MS:
            raise invalid(f"audio_end_ms must be from 0 to {item.audio_ms}, the length of the item's audio.")
        item.fields["content"] = [{"type": "output_audio", "transcript": ""}]
        self._out.send("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=end_ms)
        await self._call.submit(Played(item.turn_id, end_ms))

    async def _delete(self, item: Item) -> None:
        del self._out.items[item.id]
        self._out.send("conversation.item.deleted", item_id=item.id)
        if item.fields.get("role") == "assistant" and item.turn_id is not None:
            await self._call.submit(Played(item.turn_id, 0))
        await self._call.submit(item.remembered(deleted=True))
