"""One Live session, whatever carries it: what each of the client's events does, and what the client is told."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import msgspec
import numpy as np

from duplex.commands import Command, RespondAtPause
from duplex.errors import DuplexError
from duplex.events import ClientEvent, ErrorEvent, TextEvent, WarningEvent
from duplex.frames import FRAME_MS, SAMPLE_RATE, Pcm
from duplex.hosting import HostedSession
from duplex.options import check_session_options
from duplex.streaming import wire
from duplex.streaming.playout import Playout
from duplex.streaming.reading import pieces, read_json
from duplex_server.gateway import Gateway, HungUp
from duplex_server.protocols.live import config as configs
from duplex_server.protocols.live import messages
from duplex_server.protocols.live.config import unsupported
from duplex_server.protocols.live.context import ROLES, Context, is_direction, prompt_is_locked
from duplex_server.protocols.live.delegation import ClientDelegations, ResponsesDelegations, plan, updated
from duplex_server.protocols.live.outgoing import Outgoing, event_id_of
from duplex_server.protocols.live.transcripts import AgentTranscript, Timeline, UserTranscript
from duplex_server.protocols.realtime.session import invalid
from duplex_server.transports.websocket import FLUSH_S, Peer, first_to_finish

CLOSE_S = 3.0  # for the agent to finish its sentence. LiveKit waits 5 s for `session.closed`
USAGE_EVERY_S = 10.0
LIFETIME_S = 7 * 24 * 3600  # the protocol needs one, and JavaScript's timers overflow at 24 days
MAX_AHEAD_MS = 5000  # of output that waits to be played. Then input that was sent ahead of time waits too


@contextlib.asynccontextmanager
async def open_call(
    gateway: Gateway, config: messages.Config, metadata: Mapping[str, str]
) -> AsyncIterator["LiveCall"]:
    host, out, timeline = gateway.host, Outgoing(), Timeline()
    delegations: ClientDelegations | ResponsesDelegations
    if config.delegation and config.delegation.type == "responses":
        delegations = ResponsesDelegations(out, timeline, config.delegation.responses or messages.Backend())
    else:
        if host.chat and host.chat.supports_tools:
            await host.chat.prepare()  # a chat server is taken to support them until it has been asked
        delegations = ClientDelegations(out, timeline, by_tool=bool(host.chat and host.chat.supports_tools))
    options = configs.speech_options(config, host.info)
    context = Context(config, takes_turns=options["mode"] == "turn")
    options |= {"prompt": context.prompt, "tools": delegations.tools or None}
    options |= {"transcribe": host.transcribes, "metadata": metadata}
    async with gateway.call(configs.PATH, check_session_options(options)) as session:
        yield LiveCall(gateway, session, config, out, timeline, context, delegations)


class LiveCall:
    """Get one from `open_call`, and await `run`."""

    def __init__(
        self,
        gateway: Gateway,
        session: HostedSession,
        config: messages.Config,
        out: Outgoing,
        timeline: Timeline,
        context: Context,
        delegations: ClientDelegations | ResponsesDelegations,
    ) -> None:
        self.id, self.session = f"live_{gateway.name}_{session.id}", session  # a load balancer reads the worker's name
        self._config, self._expires_at = config, int(time.time() + LIFETIME_S)
        self._model = session.options.lora or gateway.host.info.name
        self._out, self._timeline, self._context, self._delegations = out, timeline, context, delegations
        self._user = UserTranscript(out, timeline)
        self._codec = configs.codec_for(configs.audio_format(config))
        self._permissions = messages.Permissions()
        self._muted = self._has_track = False
        self._closing = asyncio.Event()
        self._reason = "remote_hangup"  # that is, the server's agent hung up
        self._close_event_id: str | None = None

    async def run(self, peer: Peer, track: Playout | None = None, start_event_id: str | None = None) -> None:
        """Returns once `session.closed` has been sent. With a `track`, the audio travels on that, and not as events."""
        self._playout = track or Playout(lead_ms=FRAME_MS)
        self._agent = AgentTranscript(self._out, self._timeline, self._playout.unheard)
        self._has_track = track is not None
        await self._start(start_event_id)
        work = [self._follow(), self._read(peer), self._await_closing(), self._report_usage(), self._agent.follow()]
        try:
            await first_to_finish(
                *work, self._out.write(peer), peer.watch(self.session), *[] if track else [self._play()]
            )
        except DuplexError:
            self._out.send("session.usage.updated", usage=self._usage)
            await self._flush(peer)
            raise
        self._agent.release()
        closed = {"reason": self._reason, "session": self._resource, "usage": self._usage}
        self._out.send("session.closed", self._close_event_id, **closed)
        await self._flush(peer)

    async def hear(self, pcm: Pcm) -> None:
        """The caller's audio, at the model's rate."""
        self._timeline.heard(len(pcm) * 1000 / SAMPLE_RATE)
        await self.session.send(np.zeros_like(pcm) if self._muted else pcm)

    def close(self, reason: str = "close_requested", event_id: str | None = None) -> None:
        """Have `run` end the call, once the agent has had a moment to finish."""
        if not self._closing.is_set():
            self._reason, self._close_event_id = reason, event_id
            self._closing.set()

    # Starting and closing

    async def _start(self, event_id: str | None) -> None:
        config, options, out = self._config, self.session.options, self._out
        if self._has_track and config.client:
            self._permissions = config.client.data_channel
            if isinstance(allowed := self._permissions.allowed_server_events, list):
                out.allowed = allowed
        self._timeline.restart()
        self._steer()
        await self._context.begin(self.session)
        out.send("session.started", event_id, session=self._resource)
        unused = {
            "speech_eagerness": config.speech_eagerness in ("low", "high") and options.mode == "duplex",
            "audio.format": self._has_track and config.audio and config.audio.format,
            "client": config.client and not self._has_track,
            "safety_identifier": config.safety_identifier,
            "input's developer messages": "prompt" in self.session.locked
            and any(message.role not in ROLES for message in config.input or ()),
        }
        self._tell_of_unused(config, [name for name, given in unused.items() if given], event_id)
        if not options.transcribe:
            out.info("no_transcriber", "The caller's words will not be sent. Start the server with --transcriber.")

    def _tell_of_unused(self, changes: messages.Changes, names: list[str], event_id: str | None) -> None:
        names += configs.without_effect(changes)
        backend = changes.delegation and changes.delegation.responses
        if backend and backend.instructions and (not self.session.responder or "prompt" in self.session.locked):
            names.append("delegation.responses.instructions")
        if names:
            self._out.info("settings_ignored", f"These have no effect on this call: {', '.join(names)}.", event_id)

    def _steer(self) -> None:
        responder, locked = self.session.responder, self.session.locked
        if responder and isinstance(self._delegations, ResponsesDelegations):
            steering = self._delegations.steering
            responder.steering = dataclasses.replace(
                steering,
                briefing="" if "prompt" in locked else steering.briefing,
                tool_choice="auto" if "tools" in locked else steering.tool_choice,
            )

    @property
    def _resource(self) -> dict[str, Any]:
        """What is in force of what the client asked for. A server's agent keeps its prompt to itself."""
        options, delegations, locked = self.session.options, self._delegations, self.session.locked
        audio = {} if self._has_track else {"format": msgspec.to_builtins(configs.audio_format(self._config))}
        delegation: dict[str, Any] = {"type": "client"}
        if isinstance(delegations, ResponsesDelegations):
            tools = [] if "tools" in locked else [{"type": "function", **tool.spec} for tool in delegations.tools]
            delegation = {"type": "responses", "responses": {"model": self._model, "tools": tools}}
        return {
            "id": self.id,
            "model": self._model,
            "mode": options.mode,
            "status": "active",
            "expires_at": self._expires_at,
            "instructions": None if "prompt" in locked else self._config.instructions,
            "audio": audio | {"output": {"voice": options.voice if isinstance(options.voice, str) else None}},
            "delegation": delegation,
            "speech_eagerness": (options.mode == "turn" and self._config.speech_eagerness) or "medium",
        }

    @property
    def _usage(self) -> dict[str, int]:
        return {"seconds": int(self._timeline.seconds)}

    async def _report_usage(self) -> None:
        while True:
            await asyncio.sleep(USAGE_EVERY_S)
            await self._out.room()
            self._out.send("session.usage.updated", usage=self._usage)
            if time.time() >= self._expires_at:
                self.close("expired")

    async def _await_closing(self) -> None:
        """Usually `_follow` finishes first."""
        await self._closing.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_S):
                await self.session.hang_up(None)
                await self._submit(self._delegations.abandon("The call ended."))  # its end waits for its tools
                await asyncio.Future()

    async def _flush(self, peer: Peer) -> None:
        with contextlib.suppress(TimeoutError, HungUp):
            await asyncio.wait_for(self._out.flush(peer), FLUSH_S)

    # From the call

    async def _follow(self) -> None:
        while event := await self.session.receive():
            await self._submit(self._take(event))
            await self._out.room()
        await self._playout.unheard.drained()

    def _take(self, event: ClientEvent) -> list[Command]:
        options, unheard = self.session.options, self._playout.unheard
        if unheard.is_cut_off_by(event, options):
            self._agent.cut_off()
        waiting_ms = unheard.ms
        played = self._playout.take(event, options)
        self._agent.queued(max(0, unheard.ms - waiting_ms))
        self._user.take(event, bool(options.transcribe))
        match event:
            case TextEvent():
                self._agent.add(event)
            case WarningEvent():
                self._out.info(event.code, event.message)
            case ErrorEvent() if event.code != "unknown_turn":
                self._out.error(event)
        return [*played, *self._delegations.take(event, options, self._user.complete)]

    async def _submit(self, commands: list[Command]) -> None:
        with contextlib.suppress(DuplexError):  # the call has ended, and `_follow` will learn why
            for command in commands:
                await self.session.submit(command)

    async def _play(self) -> None:
        while True:
            self._out.audio(self._codec.encode((await self._playout.next_packet()).pcm))
            await self._out.room()

    # From the client

    async def _read(self, peer: Peer) -> None:
        while True:
            data, event_id = await peer.receive(), None
            peer.mark_active()
            try:
                fields = await read_json(data)
                event_id = event_id_of(fields)
                await self._obey(fields, event_id)
            except DuplexError as error:
                if not self.session.closed:  # otherwise `_follow` has the last word
                    self._out.error(error, event_id)
            await self._out.room()

    async def _obey(self, fields: dict[str, Any], event_id: str | None) -> None:
        kind, allowed = fields["type"], self._permissions.allowed_client_events
        if isinstance(allowed, list) and kind not in allowed:
            raise DuplexError("event_not_allowed", f"This data channel may not send {kind[:60]!a}.")
        if kind == "session.start":
            raise DuplexError("invalid_event", "The session has already started.")
        if kind not in messages.EVENTS:
            raise DuplexError("invalid_event", f"The event type {kind[:60]!a} is not supported.")
        match event := wire.typed(fields, messages.EVENTS[kind], "invalid_value"):
            case messages.AppendAudio(audio):
                await self._append_audio(audio)
            case messages.Close():
                self.close(event_id=event_id)
            case messages.Mute() | messages.Unmute():
                self._muted = isinstance(event, messages.Mute)
                self._out.send(f"{kind}d", event_id)
            case messages.Append():
                await self._append_text(event, event_id)
                self._out.send(f"{kind}ed", event_id, start_ms=(now_ms := self._timeline.now_ms), end_ms=now_ms)
            case messages.Update(changes):
                await self._update(changes)
                self._out.send("session.updated", event_id, session=self._resource)
                self._tell_of_unused(changes, [], event_id)
            case messages.CreateItem(item):
                await self._add_item(item)
            case messages.CreateResponse():
                if not (outputs := self._backend.resume()):
                    self._require_backend_in_turns()
                await self._submit(outputs or [RespondAtPause()])

    async def _append_audio(self, audio: bytes) -> None:
        if self._has_track:
            raise DuplexError("invalid_event", "Over WebRTC, audio travels on the media track.")
        unheard = self._playout.unheard
        async for piece in pieces(audio):
            await unheard.changed.wait_until(lambda: unheard.ms < MAX_AHEAD_MS)
            await self.hear(self._codec.decode(piece))

    async def _append_text(self, event: messages.Append, event_id: str | None) -> None:
        if not (text := event.content.strip()):
            raise invalid("content is empty.")
        self._delegations.check_id(event.delegation_id)
        if isinstance(event, messages.Commentary) and (result := self._delegations.answer(event.delegation_id, text)):
            return await self._submit(result)
        self._require_open()
        if isinstance(event, messages.Instructions):
            await self._context.instruct(self.session, text)
        elif isinstance(event, messages.Thinking):
            await self._context.think(self.session, text)
        else:
            await self._context.comment(self.session, text)
            if "prompt" in self.session.locked and is_direction(text):
                self._out.info("option_overruled", f"{prompt_is_locked()} The agent was only asked to speak.", event_id)

    @property
    def _backend(self) -> ResponsesDelegations:
        if not isinstance(self._delegations, ResponsesDelegations):
            raise DuplexError("invalid_event", 'That needs a session that started with "responses" delegation.')
        return self._delegations

    async def _update(self, changes: messages.Changes) -> None:
        configs.check_changes(changes)
        if not (delegation := changes.delegation):
            return
        if (delegation.type == "responses") != isinstance(self._delegations, ResponsesDelegations):
            raise invalid("The delegation's type cannot change during a session.")
        if delegation.responses:
            backend = updated(self._backend.backend, delegation.responses)
            tools, steering = plan(backend)
            if tools != self._backend.tools:
                await self.session.configure({"tools": tools})
            self._backend.backend, self._backend.tools, self._backend.steering = backend, tools, steering
            self._steer()

    async def _add_item(self, item: messages.Message) -> None:
        backend = self._backend
        if item.type == "function_call_output":
            return backend.add_output(item.call_id, messages.text_of(item.output))
        if item.role is None:
            raise invalid("An item is a message, with a role, or a function_call_output.")
        if item.role not in ROLES and "prompt" in self.session.locked:
            raise prompt_is_locked()
        self._require_backend_in_turns()
        await self._context.remember(self.session, item)

    def _require_open(self) -> None:
        if self.session.hanging_up or self._closing.is_set():
            raise DuplexError("session_closed", "The session is closing, so nothing more can be added to it.")

    def _require_backend_in_turns(self) -> None:
        self._require_open()
        if not (self.session.responder and self.session.options.mode == "turn"):
            raise unsupported("In duplex mode the backend takes only its functions' outputs. Use commentary.")
