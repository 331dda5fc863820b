"""A model, loaded in this process and serving sessions."""

import asyncio
import contextlib
import dataclasses
import importlib
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from duplex.agent.link import AgentLink
from duplex.agent.mcp import connect_all
from duplex.agent.responder import Shared
from duplex.backends.pool import Backends
from duplex.errors import DuplexError, needs_engine
from duplex.frames import SAMPLE_RATE
from duplex.models.base import Model
from duplex.options import SessionOptions, check_session_options, engine_options
from duplex.runtime.load import load_model
from duplex.runtime.recorder import Recorder
from duplex.runtime.thread import Runtime
from duplex.runtime.vad import load_detector
from duplex.session import DuplexSession

if TYPE_CHECKING:
    from duplex.scores import Scores, Scoring


class Engine:
    """`model` is a hub name, a folder, or a `seeded:` model. Entering the context loads it."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._name = None if model is None else os.fspath(model)
        self._options = engine_options(options)
        self._model: Model[Any] | None = None
        self._parts: tuple[Runtime, Backends] | None = None
        self._entered = False
        self._shared = Shared()
        self._recorder = None if self._options.record is None else Recorder(self._options.record)
        self._scoring: Scoring | None = None
        self._stack = contextlib.AsyncExitStack()

    @classmethod
    def _from_model(cls, model: Model[Any], **options: Any) -> Self:
        """An engine for a model that is already loaded."""
        engine = cls(**options)
        engine._model = model
        return engine

    def _load(self) -> None:
        if self._parts:
            return
        try:
            model = self._model or load_model(self._name, self._options)
        except ModuleNotFoundError as error:
            raise needs_engine(error) from None
        try:
            detector = load_detector(self._options.detector)
            services = Backends(self._options, model.info.needs_answerer)
        except BaseException:
            model.close()
            raise
        if services.chat:  # it speaks only in `turn` mode, so that becomes the default
            modes = sorted(model.info.modes, key=lambda mode: mode != "turn")
            model.info = dataclasses.replace(model.info, modes=tuple(modes), takes_prompt=True)
        self._parts = Runtime(model, detector), services

    @property
    def _running(self) -> tuple[Runtime, Backends]:
        if self._parts is None:
            raise DuplexError("engine_stopped", "The engine is not running. Enter it with `async with`.")
        return self._parts

    @property
    def _runtime(self) -> Runtime:
        return self._running[0]

    async def __aenter__(self) -> Self:
        if self._entered:
            raise DuplexError("engine_running", "The engine is already running.")
        self._entered = True
        try:
            await self._start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def _start(self) -> None:
        """What is begun here is ended in the reverse order."""
        tools = await connect_all(self._options.mcp, self._stack)  # first: it fails sooner than a model loads
        loading = asyncio.ensure_future(asyncio.to_thread(self._load))
        try:
            await asyncio.shield(loading)
        finally:
            await asyncio.wait([loading])  # a thread cannot be cancelled, and what it loads has to be closed
        runtime, services = self._running
        self._shared = Shared(tools, anticipate=runtime.model.anticipate)
        self._stack.push_async_callback(self._finish_tools)
        if self._recorder:
            self._stack.callback(self._recorder.close)
            self._recorder.start()
        chat = services.chat
        if chat and (tools or self._options.llm_url):
            await chat.prepare()
        if tools and not (chat and chat.supports_tools):
            raise DuplexError("tools_unsupported", "mcp needs a chat model that supports tools, as through llm_url.")

    async def _finish_tools(self) -> None:
        """A tool that has started finishes, or times out, even if its call has ended."""
        if self._shared.running_tools:
            await asyncio.wait(self._shared.running_tools)

    async def __aexit__(self, *exception: object) -> None:
        parts, self._parts, self._scoring, self._entered = self._parts, None, None, False
        async with self._stack:
            if parts:
                await parts[0].stop()
                await parts[1].close()

    def session(self, **options: Any) -> DuplexSession:
        return DuplexSession(self._link(check_session_options(options)))

    def _link(self, options: dict[str, Any], **settings: Any) -> AgentLink:
        return AgentLink(*self._running, self._shared, options, recorder=self._recorder, **settings)

    async def score(
        self,
        user: Any,
        agent: Any = None,
        *,
        text: Iterable[Any] | None = None,
        rate: int = SAMPLE_RATE,
        agent_channel: Literal["left", "right"] | None = None,
        prompt: str | None = None,
        voice: str | bytes | os.PathLike[str] | None = None,
        lora: str | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> "Scores":
        """How likely the model finds the agent's side of a recorded conversation. It takes only time that calls leave.

        Each side is a file, samples at `rate`, or a list of codes. With no `agent`, `user` is a file of both.
        `progress` is told how much is done, from 0 to 1.
        """
        options = check_session_options({"input_rate": rate, "prompt": prompt, "voice": voice, "lora": lora})
        runtime = self._runtime
        if self._scoring is None:
            from duplex.scores import Scoring  # which imports torch

            self._scoring = Scoring(runtime)
        report = progress or (lambda done: None)
        return await self._scoring.score((user, agent, text), agent_channel, SessionOptions(**options), report)

    def asgi(
        self,
        *,
        agent: Callable[[Any], Awaitable[None]] | str | None = None,
        api_keys: Sequence[str] = (),
        allowed_origins: Sequence[str] = (),
        public_url: str | None = None,
        twilio_auth_tokens: Sequence[str] = (),
        ice_servers: Sequence[str] = (),
        ice_addresses: Sequence[str] = (),
    ) -> Any:
        """The server as an ASGI app. Run alone, it enters the engine itself. Mounted, it needs the engine entered."""
        server = importlib.import_module("duplex_server.app")  # the server stands on the engine, so only this looks up
        lists = {"api_keys": api_keys, "allowed_origins": allowed_origins, "twilio_auth_tokens": twilio_auth_tokens}
        lists |= {"ice_servers": ice_servers, "ice_addresses": ice_addresses}
        return server.standalone_app(self, agent, public_url, lists)
