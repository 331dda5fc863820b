"""All that stands behind an `Engine`: the model and its worker, the backends, and the room that they have for calls."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from duplex.agent.knowledge import Libraries
from duplex.agent.mcp import connect_all
from duplex.agent.toolbox import EngineTools
from duplex.backends.base import Backend
from duplex.backends.pool import Backends
from duplex.errors import DuplexError, needs_engine
from duplex.events import ClientEvent, ErrorEvent
from duplex.models.base import Model, ModelFront, ModelInfo, Scorer, Scores
from duplex.options import EngineOptions, SessionOptions
from duplex.runtime.cores import RemoteCores
from duplex.runtime.load import load_model
from duplex.runtime.recorder import CLIP, Recorder, Recording
from duplex.runtime.runners import LoopRunner, Runner, ThreadRunner
from duplex.runtime.stats import AgentStats
from duplex.runtime.tracing import Tracing
from duplex.runtime.vad import load_detector
from duplex.runtime.worker import Worker
from duplex.scheduler.admission import Room, tightest
from duplex.system.process import Health
from duplex.system.share import Share
from duplex.tools import Tool
from duplex.turns.values import Setup

if TYPE_CHECKING:
    from duplex.backends.server import OpenAIServer
    from duplex.runtime.handle import CallHandle

FAILED = {"transcription_failed": "stt", "answer_failed": "llm", "speech_failed": "tts"}

log = logging.getLogger("duplex")


class Parts(NamedTuple):
    model: ModelFront
    runner: Runner
    backends: Backends


class Runtime:
    """`model` is a name, or a model that is already loaded."""

    def __init__(self, model: str | Model[Any] | RemoteCores | None, options: EngineOptions) -> None:
        self.options, self._source = options, model
        self.recorder = None if options.record is None else Recorder(options.record, options.record_keys)
        self.tools, self.libraries = EngineTools(), Libraries()
        self.agent_stats, self._tracing = AgentStats(), Tracing()
        self.started = False
        self.connecting = 0  # calls whose personas are being prepared
        self.failures = dict.fromkeys(FAILED.values(), 0)  # that reached a call, by backend
        self.supervisor: Path | None = None  # its socket, if this is one of a server's front ends
        self.shared_health: list[Health] = []  # of that supervisor's children
        self._loaded: Parts | None = None
        self._stack = contextlib.AsyncExitStack()

    # Starting and stopping

    def load(self) -> ModelInfo:
        """`start` does this on another thread. A command does it first on its own, where Ctrl-C can stop a download."""
        if (self.options.frontends or 1) > 1 or len(self.options.devices) > 1:
            message = "Several front ends or devices take several processes, which only `duplex serve` starts."
            raise DuplexError("invalid_option", message)
        if not self._loaded:
            self._tracing.configure()
            try:
                model = load_model(source, self.options) if isinstance(source := self._source, str | None) else source
            except ModuleNotFoundError as error:
                raise needs_engine(error) from None
            try:
                detector = load_detector(self.options.detector)
                backends = Backends(self.options, detector.hears_voices, model.info.needs_answerer, self.supervisor)
            except BaseException:
                model.close()
                raise
            if isinstance(model, Model) and not self.supervisor:
                self._loaded = Parts(model, ThreadRunner(model, detector, bool(backends.chat)), backends)
            else:
                self._loaded = Parts(model, LoopRunner(model, detector, bool(backends.chat)), backends)
        return self.info

    async def start(self) -> None:
        """`stop` must follow, even if this fails. What is begun here is ended in the reverse order."""
        self.started, self._scoring = True, asyncio.Lock()  # so that only one recording is in memory at a time
        self._stack.push_async_callback(self._close_tracing)
        self.tools = EngineTools(await connect_all(self.options, self._stack))  # it fails sooner than a model loads
        loading = asyncio.ensure_future(asyncio.to_thread(self.load))
        try:
            await asyncio.shield(loading)
        finally:
            await asyncio.wait([loading])  # a thread cannot be cancelled, and what it loads has to be closed
        await self.runner.start()
        if self.recorder:
            self._stack.callback(self.recorder.close)
            self.recorder.start()
        self._stack.push_async_callback(self._finish_tools)
        self.backends.watch_servers()
        chat = self.backends.chat
        if chat and (self.tools.tools or self.options.llm_url):
            await chat.prepare()
        if self.tools.tools and not (chat and chat.supports_tools):
            raise DuplexError(
                "tools_unsupported", "mcp needs a chat model that supports tools, such as the default one."
            )

    async def _finish_tools(self) -> None:
        """A tool that has started finishes, or times out, even if its call has ended."""
        if self.tools.running:
            await asyncio.wait(self.tools.running)

    async def _close_tracing(self) -> None:
        tracing, self._tracing = self._tracing, Tracing()  # the engine may be entered again
        await asyncio.to_thread(tracing.close)

    async def stop(self) -> None:
        parts, self._loaded, self.started = self._loaded, None, False
        async with self._stack:
            if parts:
                parts.runner.fail(DuplexError("engine_stopped", "The engine has stopped."))
                await asyncio.to_thread(parts.runner.join)
                await asyncio.to_thread(parts.model.close)
                await parts.backends.aclose()

    # What it has

    @property
    def _parts(self) -> Parts:
        if self._loaded is None:
            raise DuplexError("engine_stopped", "The engine is not running. Enter it with `async with`.")
        return self._loaded

    @property
    def model(self) -> ModelFront:
        return self._parts.model

    @property
    def runner(self) -> Runner:
        return self._parts.runner

    @property
    def worker(self) -> Worker:
        return self.runner.worker

    @property
    def backends(self) -> Backends:
        return self._parts.backends

    @property
    def info(self) -> ModelInfo:
        """A chat model takes a prompt, and speaks only in `turn` mode, so with one that becomes the default."""
        info = self.model.info
        if not self.backends.chat:
            return info
        return dataclasses.replace(
            info, modes=tuple(sorted(info.modes, key=lambda mode: mode != "turn")), takes_prompt=True
        )

    @property
    def shares_cores(self) -> bool:
        return isinstance(self.model, RemoteCores)

    @property
    def own_health(self) -> list[Health]:
        parts = self._loaded
        return [*(process.health for process in parts.model.processes), *parts.backends.health] if parts else []

    def count_failure(self, event: ClientEvent) -> None:
        """For each of a call's events."""
        if isinstance(event, ErrorEvent) and event.code in FAILED:
            self.failures[FAILED[event.code]] += 1

    @contextlib.contextmanager
    def watching(self, call: "CallHandle", recording: Recording | None) -> Iterator[Recording | None]:
        """Counts a call's tools and tokens, and traces it. The worker is to be given what this yields."""

        def find_tool(name: str) -> Tool | None:
            named = (tool for tool in (*call.options.tools, *self.tools.tools) if tool.name == name)
            return min(named, key=lambda tool: not tool.invoke, default=None)  # the server's wins over a client's

        call.outbox.observers.append(self.agent_stats.observer(find_tool))
        if not (tracer := self._tracing.tracer()):
            yield recording
            return
        from duplex.runtime.spans import CallTrace, PrivacyTap  # the engine alone does not need OpenTelemetry

        about = {"duplex.model": self.info.name, "duplex.mode": call.options.mode}
        has_content = self._tracing.has_content and call.options.record
        trace = CallTrace(tracer, self._tracing.end, call.id, about, find_tool, has_content)
        call.outbox.observers.append(trace.take)
        try:
            yield cast(Recording, PrivacyTap(recording, trace.take)) if has_content else recording
        finally:
            trace.close(call.outbox.error)

    def is_recovering(self) -> bool:
        return any(each.essential and each.recovering for each in (*self.own_health, *self.shared_health))

    def has_other_live_calls(self, share: Share) -> bool:
        return any(call.is_live_beside(share) for call in list(self.worker.calls.values()))

    # What a call needs, and whether there is room for it

    def resolve(self, given: dict[str, Any]) -> SessionOptions:
        """Checked options as this model takes them, or an error."""
        info = self.info
        options = SessionOptions(**given).resolved(info.modes[0])
        if most := self.options.window_s:
            if (options.window_s or most) > most:
                raise DuplexError("invalid_option", f"window_s can be at most {most:g} on this engine.")
            options = dataclasses.replace(options, window_s=options.window_s or most)
        if options.mode not in info.modes:
            raise DuplexError("invalid_option", f"{info.name} runs only in {info.modes[0]} mode.")
        info.require_adapter(options.lora)
        if given.get("window_s") and not self.model.capacity.context:
            raise DuplexError("invalid_option", f"{info.name} has no window. To limit its memory, set history_tokens.")
        if options.codes and not info.has_codes:
            raise DuplexError("invalid_option", f"codes needs a model that speaks in tokens, and {info.name} does not.")
        return options

    def setup(self, options: SessionOptions) -> Setup:
        chats = bool(self.backends.chat and (options.mode == "turn" or options.tools or self.tools.tools))
        transcribed = chats or bool(options.transcribe)
        capabilities = self.backends.turn_model.capabilities(transcribed)
        recorded, on_servers = self.recorder is not None and options.record, bool(self.options.llm_url)
        return Setup(capabilities, transcribed, chats, recorded, answers_time_out=on_servers)

    def room(self, options: SessionOptions) -> Room:
        """Whether the engine would take a call with these options now."""
        if self.runner.failure:
            return Room(1, self.runner.failure)
        connecting = Room.counted(self.connecting, 2 * self.model.capacity.sessions, "too many calls are connecting")
        setup = self.setup(options)
        room = tightest(self.worker.room(options), self.backends.room() if setup.transcribed else Room(), connecting)
        needed = {"tts": True, "stt": setup.transcribed, "llm": setup.has_chat_model}
        for kind, servers in self.servers.items():
            if needed[kind] and all(server.is_down for server in servers):
                return Room(room.fullness, servers[0].outage())
        return room

    @property
    def servers(self) -> dict[str, Sequence["OpenAIServer"]]:
        """Those of each backend that has any, by the prefix of its options."""
        users = (self.model, self.backends.transcriber, self.backends.chat)
        return {each.servers[0].kind: each.servers for each in users if isinstance(each, Backend) and each.servers}

    @contextlib.contextmanager
    def admitted(self, options: SessionOptions) -> Iterator[None]:
        """Holds a call's place with the transcriber, or raises. The core asks its scheduler again when it seats it."""
        if error := self.room(options).refusal:
            raise error
        backends, transcribed = self.backends, self.setup(options).transcribed
        backends.calls += transcribed
        try:
            yield
        finally:
            backends.calls -= transcribed

    # Scoring

    async def score(
        self, recording: tuple[Any, ...], options: SessionOptions, progress: Callable[[float], object]
    ) -> Scores:
        """`recording` is `read_dialogue`'s arguments. `progress` is called on this event loop."""
        info, runner, loop = self.model.info, self.runner, asyncio.get_running_loop()
        assert isinstance(runner, ThreadRunner)
        if not info.has_codes:
            raise DuplexError("invalid_option", f"Scoring needs PersonaPlex or Moshi, and not {info.name}.")
        info.require_adapter(options.lora)
        async with self._scoring:
            scorer = await asyncio.to_thread(self._scorer, recording, options)
            result = runner.score(scorer, lambda done: loop.call_soon_threadsafe(progress, done))
            scores = await asyncio.wrap_future(result)
        if not all(np.isfinite(each).all() for each in (scores.audio, scores.text) if each is not None):
            raise DuplexError("internal_error", "The model's numbers overflowed on this recording.")
        return scores

    def _scorer(self, recording: tuple[Any, ...], options: SessionOptions) -> Scorer:
        from duplex.runtime.dialogue import read_dialogue  # the engine alone does not need msgspec

        model, dialogue = self.model, read_dialogue(*recording)
        assert isinstance(model, Model)
        if options.prompt and not model.info.takes_prompt:
            raise DuplexError("invalid_option", f"{model.info.name} takes no prompt.")
        voice = options.voice or dialogue.voice
        if voice and not options.voice and str(voice).removesuffix(".pt") not in model.info.voices:
            which = "an uploaded voice" if voice == CLIP else f"the voice {voice[:64]!a}"
            log.warning("%s used %s, which is not here. Scoring it with the default voice.", recording[0], which)
            voice = None
        persona = model.prepare(dialogue.prompt if options.prompt is None else options.prompt, voice)
        return model.scorer(persona, options.lora or None, dialogue.sides(), dialogue.text)
