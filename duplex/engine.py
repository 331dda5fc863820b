"""A model, loaded in this process and serving sessions."""

import importlib
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Self

from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE
from duplex.models.base import Model, Scores
from duplex.options import SessionOptions, check_session_options, engine_options
from duplex.runtime.cores import RemoteCores
from duplex.runtime.handle import CallHandle
from duplex.runtime.runtime import Runtime
from duplex.session import DuplexSession


class Engine:
    """`model` is a hub name, a folder, or a `seeded:` model. Entering the context loads it."""

    def __init__(self, model: str | os.PathLike[str] | Model[Any] | RemoteCores | None = None, **options: Any) -> None:
        self._runtime = Runtime(os.fspath(model) if isinstance(model, os.PathLike) else model, engine_options(options))

    async def __aenter__(self) -> Self:
        if self._runtime.started:
            raise DuplexError("engine_running", "The engine is already running.")
        try:
            await self._runtime.start()
        except BaseException:
            await self._runtime.stop()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._runtime.stop()

    def session(self, **options: Any) -> DuplexSession:
        return DuplexSession(CallHandle(self._runtime, check_session_options(options)))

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
    ) -> Scores:
        """How likely the model finds the agent's side of a recorded conversation. It takes only time that calls leave.

        Each side is a file, samples at `rate`, or a list of codes. With no `agent`, `user` is a file of both.
        `progress` is told how much is done, from 0 to 1.
        """
        options = check_session_options({"input_rate": rate, "prompt": prompt, "voice": voice, "lora": lora})
        recording = user, agent, text, rate, agent_channel
        return await self._runtime.score(recording, SessionOptions(**options), progress or (lambda done: None))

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
        twilio_account_sid: str | None = None,
    ) -> Any:
        """The server as an ASGI app. Run alone, it enters the engine itself. Mounted, it needs the engine entered."""
        server = importlib.import_module("duplex_server.app")  # the server stands on the engine, so only this looks up
        settings = server.Settings(
            api_keys, allowed_origins, public_url, twilio_auth_tokens, ice_servers, ice_addresses, twilio_account_sid
        )
        return server.standalone_app(self, settings, agent)


def runtime_of(engine: Engine) -> Runtime:
    """For the server and the commands, which need more of an engine than an app does."""
    return engine._runtime
