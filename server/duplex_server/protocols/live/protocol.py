"""What each of the client's events does, and what the client is told."""

import base64
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from duplex.commands import HangUp, Played, RespondAtPause, Say, Update
from duplex.errors import DuplexError
from duplex.events import ClientEvent, ErrorEvent, TextEvent, WarningEvent
from duplex.frames import FRAME_MS, SAMPLE_RATE, Pcm
from duplex.options import SessionOptions, check_session_options
from duplex.streaming import wire
from duplex.streaming.playout import Playout
from duplex_server.gateway import Caller, CallRequest, Gateway
from duplex_server.protocols.base import Actions, LoadChatModel, Message, Protocol
from duplex_server.protocols.live import config as configs
from duplex_server.protocols.live import messages
from duplex_server.protocols.live.config import PATH as PATH
from duplex_server.protocols.live.config import unsupported
from duplex_server.protocols.live.context import Context, is_direction
from duplex_server.protocols.live.delegation import ClientDelegations, ResponsesDelegations, plan, updated
from duplex_server.protocols.live.outgoing import Outgoing
from duplex_server.protocols.live.transcripts import AgentTranscript, Timeline, UserTranscript
from duplex_server.protocols.realtime.items import event_id_of
from duplex_server.protocols.realtime.session import codec_for, invalid
from duplex_server.reading import pieces

CLOSE_S = 3.0  # for the agent to finish its sentence. LiveKit waits 5 s for `session.closed`
USAGE_EVERY_S = 10.0
LIFETIME_S = 7 * 24 * 3600  # the protocol needs one, and JavaScript's timers overflow at 24 days


class LiveProtocol(Protocol):
    """Over WebRTC the `config` comes with the offer. Otherwise it comes in `session.start`.

    Pipecat connects when its pipeline starts, and sends that only when its user joins, so it may take long.
    """

    _config: messages.Config
    _delegations: ClientDelegations | ResponsesDelegations

    def __init__(
        self, gateway: Gateway, caller: Caller, metadata: Mapping[str, str], config: messages.Config | None = None
    ) -> None:
        super().__init__(gateway, caller)
        self.waits_for_start = "no" if config else "long"
        self._given, self._metadata = config, metadata
        self._out, self._timeline = Outgoing(self.outgoing), Timeline()
        self._user = UserTranscript(self._out, self._timeline)
        self._permissions = messages.Permissions()
        self._begun = self._muted = False
        self._reason: str | None = None  # for which it is closing
        self._event_id: str | None = None  # of the client's event that starts or closes it

    @property
    def id(self) -> str:
        return f"live_{self.gateway.name}_{self.call.id}"  # a load balancer finds the worker by it

    # Starting

    def expected_options(self) -> dict[str, Any]:
        return {"mode": configs.mode_for(self.gateway.info), "transcribe": self.gateway.transcribes}

    def start(self, message: Any) -> Actions:
        self._event_id = event_id_of(message)
        if not self._given and message["type"] != "session.start":
            raise DuplexError("invalid_event", "The first event must be session.start.")
        config = self._config = self._given or configs.read_config(message.get("session"))
        if config.delegation and config.delegation.type == "responses":
            backend = config.delegation.responses or messages.Backend()
            self._delegations = ResponsesDelegations(self._out, self._timeline, backend)
        else:
            if self.gateway.takes_tools:
                yield LoadChatModel()  # a chat server is taken to support them until it has been asked
            self._delegations = ClientDelegations(self._out, self._timeline, by_tool=self.gateway.takes_tools)
        options, needed = configs.speech_options(config, self.gateway.info), self.expected_options()
        self._context = Context(config, takes_turns=needed["mode"] == "turn")
        options |= {
            "prompt": self._context.prompt,
            "tools": self._delegations.tools or None,
            "metadata": self._metadata,
        }
        self.request = CallRequest("live", PATH, check_session_options(options), granted=needed)

    def make_playout(self, options: SessionOptions) -> Playout:
        return Playout(lead_ms=FRAME_MS)

    def begin(self) -> Actions:
        assert self.playout
        config, options, out, audio_format = (
            self._config,
            self.call.options,
            self._out,
            configs.audio_format(self._config),
        )
        self._codec, self._agent = (
            codec_for(audio_format.type, audio_format.rate),
            AgentTranscript(out, self._timeline, self.playout),
        )
        if self.has_track and config.client:
            self._permissions = config.client.data_channel
            if isinstance(allowed := self._permissions.allowed_server_events, list):
                out.allowed = allowed
        self._timeline.restart()
        self._expires_at = int(time.time() + LIFETIME_S)
        unused = {
            "speech_eagerness": config.speech_eagerness in ("low", "high") and options.mode == "duplex",
            "audio.format": self.has_track and config.audio and config.audio.format,
            "client": config.client and not self.has_track,
            "safety_identifier": config.safety_identifier,
            "wake_policy": config.wake_policy,
            "idle_timeout_s": config.idle_timeout_s,
            "input's developer messages" if self.caller.trusted else "input, except the user's": not (
                yield from self._context.begin()
            ),
        }
        event_id, self._event_id, self._begun = self._event_id, None, True
        out.send("session.started", event_id, session=self._resource)
        yield from self._apply(config, [name for name, given in unused.items() if given], event_id)
        if not options.transcribe:
            out.info("no_transcriber", "The caller's words will not be sent. Start the server with --transcriber.")
        self.timers.set(self._report_usage, USAGE_EVERY_S)

    def _apply(self, changes: messages.Changes, unused: list[str], event_id: str | None) -> Actions:
        """Give the chat model the delegation's settings, and name whatever has no effect."""
        unused += configs.without_effect(changes)
        if isinstance(self._delegations, ResponsesDelegations):
            briefed = (yield self._delegations.settings).briefing and self.call.setup.has_chat_model
            if (
                (backend := changes.delegation and changes.delegation.responses)
                and backend.instructions
                and not briefed
            ):
                unused.append("delegation.responses.instructions")
        if unused:
            self._out.info("settings_ignored", f"These have no effect on this call: {', '.join(unused)}.", event_id)

    @property
    def _resource(self) -> dict[str, Any]:
        """What is in force of what the client asked for. A server's agent keeps its prompt and tools to itself."""
        options, model = self.call.options, self.call.options.lora or self.gateway.info.name
        audio = {} if self.has_track else {"format": msgspec.to_builtins(configs.audio_format(self._config))}
        delegation: dict[str, Any] = {"type": "client"}
        if isinstance(self._delegations, ResponsesDelegations):
            tools = [{"type": "function", **tool.spec} for tool in self._delegations.tools if tool in options.tools]
            delegation = {"type": "responses", "responses": {"model": model, "tools": tools}}
        return {
            "id": self.id,
            "model": model,
            "mode": options.mode,
            "status": "active",
            "expires_at": self._expires_at,
            "instructions": self._config.instructions if options.prompt == self._context.prompt else None,
            "audio": audio | {"output": {"voice": options.voice if isinstance(options.voice, str) else None}},
            "delegation": delegation,
            "speech_eagerness": (options.mode == "turn" and self._config.speech_eagerness) or "medium",
        }

    # From the call

    def take_event(self, event: ClientEvent) -> None:
        self._user.take(event, bool(self.call.options.transcribe))
        match event:
            case TextEvent():
                self._agent.add(event)
            case WarningEvent():
                self._out.info(event.code, event.message)
            case ErrorEvent() if event.code != "unknown_turn":
                self._out.error(event)
        self.commands += self._delegations.take(event, self.call.options, self._user.complete)

    def play(self, pcm: Pcm) -> None:
        delta = base64.b64encode(self._codec.encode(pcm)).decode()
        self.outgoing.append(wire.message("session.output_audio.delta", delta=delta))

    def played(self) -> None:
        self._agent.release()

    def cut_off(self, reached: list[Played]) -> None:
        self._agent.cut_off()

    # From the client

    def hear(self, pcm: Pcm) -> Pcm:
        self._timeline.heard(len(pcm) * 1000 / SAMPLE_RATE)
        return np.zeros_like(pcm) if self._muted else pcm

    def receive(self, message: dict[str, Any]) -> Actions:
        kind, event_id, allowed = message["type"], event_id_of(message), self._permissions.allowed_client_events
        if isinstance(allowed, list) and kind not in allowed:
            raise DuplexError("event_not_allowed", f"This data channel may not send {kind[:60]!a}.")
        if kind == "session.start":
            raise DuplexError("invalid_event", "The session has already started.")
        if kind not in messages.EVENTS:
            raise DuplexError("invalid_event", f"The event type {kind[:60]!a} is not supported.")
        match event := wire.typed(message, messages.EVENTS[kind], "invalid_value"):
            case messages.AppendAudio() if self.has_track:
                raise DuplexError("invalid_event", "Over WebRTC, audio travels on the media track.")
            case messages.AppendAudio(audio):
                for piece in pieces(audio):
                    yield self._codec.decode(piece)
            case messages.Close():
                self.hang_up(event_id=event_id)
            case messages.Mute() | messages.Unmute():
                self._muted = isinstance(event, messages.Mute)
                self._out.send(f"{kind}d", event_id)
            case messages.Append():
                yield from self._append_text(event, event_id)
                self._out.send(f"{kind}ed", event_id, start_ms=(now_ms := self._timeline.now_ms), end_ms=now_ms)
            case messages.Update(changes):
                yield from self._update(changes)
                self._out.send("session.updated", event_id, session=self._resource)
                yield from self._apply(changes, [], event_id)
            case messages.CreateItem(item):
                yield from self._add_item(item)
            case messages.CreateResponse():
                if not (outputs := self._backend.resume()):
                    self._require_chat_model_answers()
                self.commands += outputs or [RespondAtPause()]

    def refuse(self, error: DuplexError, message: Message | None) -> None:
        self._out.error(error, event_id_of(message))

    def _append_text(self, event: messages.Append, event_id: str | None) -> Actions:
        if not (text := event.content.strip()):
            raise invalid("content is empty.")
        self._delegations.check_id(event.delegation_id)
        if isinstance(event, messages.Commentary) and (result := self._delegations.answer(event.delegation_id, text)):
            self.commands += result
            return
        self._require_open()
        if isinstance(event, messages.Instructions):
            yield from self._context.instruct(text)
        elif isinstance(event, messages.Thinking):
            yield from self._context.think(text, self._chat_model_answers)
        elif is_direction(text):
            yield from self._direct(text, event_id)
        else:  # saying it as it is is quicker than having it reworded, and loses no fact
            yield Say(text, when="pause")

    def _direct(self, direction: str, event_id: str | None) -> Actions:
        try:
            yield from self._context.think(direction, self._chat_model_answers)
        except DuplexError as error:
            if error.code != "option_overruled":
                raise
            self._out.info(error.code, f"{error} The agent was only asked to speak.", event_id)
        yield RespondAtPause()

    def _update(self, changes: messages.Changes) -> Actions:
        configs.check_changes(changes)
        if not (delegation := changes.delegation):
            return
        if (delegation.type == "responses") != isinstance(self._delegations, ResponsesDelegations):
            raise invalid("The delegation's type cannot change during a session.")
        if delegation.responses:
            backend = updated(self._backend.backend, delegation.responses)
            tools, settings = plan(backend)
            if tools != self._backend.tools:
                yield Update({"tools": tools})
            self._backend.backend, self._backend.tools, self._backend.settings = backend, tools, settings

    def _add_item(self, item: messages.Message) -> Actions:
        backend = self._backend
        if item.type == "function_call_output":
            return backend.add_output(item.call_id, messages.text_of(item.output))
        if item.role is None:
            raise invalid("An item is a message, with a role, or a function_call_output.")
        self._require_chat_model_answers()
        yield from self._context.remember(item)

    @property
    def _backend(self) -> ResponsesDelegations:
        if not isinstance(self._delegations, ResponsesDelegations):
            raise DuplexError("invalid_event", 'That needs a session that started with "responses" delegation.')
        return self._delegations

    @property
    def _chat_model_answers(self) -> bool:
        return self.call.setup.has_chat_model and self.call.options.mode == "turn"

    def _require_open(self) -> None:
        if self.call.hanging_up or self._reason:
            raise DuplexError("session_closed", "The session is closing, so nothing more can be added to it.")

    def _require_chat_model_answers(self) -> None:
        self._require_open()
        if not self._chat_model_answers:
            raise unsupported("In duplex mode the backend takes only its functions' outputs. Use commentary.")

    # Closing

    @property
    def _usage(self) -> dict[str, int]:
        return {"seconds": int(self._timeline.seconds)}

    def _report_usage(self) -> None:
        self._out.send("session.usage.updated", usage=self._usage)
        self.timers.set(self._report_usage, USAGE_EVERY_S)
        if time.time() >= self._expires_at:
            self.hang_up("expired")

    def hang_up(self, reason: str = "close_requested", event_id: str | None = None) -> None:
        if not self._reason:
            self._reason, self._event_id = reason, event_id
            self.timers.set(self._let_agent_finish, 0)

    def _let_agent_finish(self) -> None:
        self.commands += [HangUp(), *self._delegations.abandon("The call ended.")]  # its end waits for its tools
        self.timers.set(self._give_up, CLOSE_S)

    def end(self, error: DuplexError | None) -> None:
        if error:
            if self._begun:
                self._out.send("session.usage.updated", usage=self._usage)
            self._out.allowed = None
            self._out.error(error, None if self._begun else self._event_id)
        elif self._begun:  # with no reason, it was the server's agent that hung up
            self._agent.release()
            closed = {"reason": self._reason or "remote_hangup", "session": self._resource, "usage": self._usage}
            self._out.send("session.closed", self._event_id, **closed)
