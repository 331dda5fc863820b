"""Answers from this machine: the app's own function, or an embedded model."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from duplex.backends.llm.base import DEFAULT_PROMPT, Chat, ChatRequest, Finish, ToolCall
from duplex.backends.llm.templates import REFERENCE, SYSTEM_ROLES
from duplex.errors import DuplexError
from duplex.options import is_text
from duplex.system.process import TRIES, ModelProcess

Answerer = Callable[[list[dict[str, str]]], AsyncIterator[str]]
T = TypeVar("T")

CHAT_MODEL = "ibm-granite/granite-4.0-350m"
TIMEOUT_S = 60.0  # between pieces, for an answerer or the embedded model
DRAFTS_AT_ONCE = 4


class AppChat(Chat):
    """The app's own `answerer`, which gets what was said and nothing of tools."""

    def __init__(self, answerer: Answerer, timeout_s: float = TIMEOUT_S) -> None:
        self._answerer, self._timeout_s = answerer, timeout_s

    async def stream(self, request: ChatRequest) -> AsyncGenerator[str, None]:
        roles = (*SYSTEM_ROLES, "user", "assistant", REFERENCE)
        said = [
            (each["role"], each["content"])
            for each in request.messages
            if each["role"] in roles and each.get("content")
        ]
        pieces = self._answerer(
            [{"role": "user" if role == REFERENCE else role, "content": text} for role, text in said]
        )
        try:
            with contextlib.suppress(StopAsyncIteration):
                while is_text(piece := await _within(self._timeout_s, anext(pieces), "The answerer")):
                    yield piece
                raise DuplexError("answer_failed", "The answerer gave something that is not text.")
        finally:
            if isinstance(pieces, AsyncGenerator):
                await pieces.aclose()


class EmbeddedChat(Chat):
    """A `transformers` model in a process of its own."""

    def __init__(
        self, name: str | None, template_options: dict[str, Any] | None = None, timeout_s: float = TIMEOUT_S
    ) -> None:
        target, self._named = "duplex.backends.llm.embedded.ChatModel", name is not None
        self._process = ModelProcess(target, name or CHAT_MODEL, template_options or {}, role="chat model")
        self.processes = (self._process,)
        self._timeout_s, self._keys = timeout_s, itertools.count(1)
        self._room = asyncio.Semaphore(DRAFTS_AT_ONCE)  # each holds a cache
        self._loading: asyncio.Future[tuple[float, bool]] | None = None

    def load(self) -> None:
        """A model that was named loads now, so a wrong name stops the start. The default one waits for `prepare`."""
        if self._named:
            self.seconds_per_turn, self.supports_tools = self._process.prepare("warm_up", DEFAULT_PROMPT).result()

    async def prepare(self) -> None:
        """Callers share one load, which goes on if they leave. One that failed is tried again."""
        if self.seconds_per_turn:
            return
        if self._loading is None or (self._loading.done() and (self._loading.cancelled() or self._loading.exception())):
            self._loading = asyncio.wrap_future(self._process.prepare("warm_up", DEFAULT_PROMPT))
        self.seconds_per_turn, self.supports_tools = await asyncio.shield(self._loading)

    async def stream(self, request: ChatRequest) -> AsyncGenerator[str | ToolCall | Finish, None]:
        await self.prepare()
        key, said = next(self._keys), ""
        async with self._room:
            try:
                for _ in range(TRIES):  # a replacement process carries on from what has been said
                    await self._call("begin", key, request, said)
                    while (pieces := await self._call("advance", key)) is not None:
                        for piece in pieces:
                            yield piece
                            if isinstance(piece, Finish):
                                return
                            said += piece if isinstance(piece, str) else ""
                raise DuplexError("answer_failed", "The chat model's process died twice during this answer.")
            finally:
                with contextlib.suppress(RuntimeError):  # the process has been closed
                    self._process.submit("end", key)

    async def _call(self, method: str, *arguments: Any) -> Any:
        return await _within(self._timeout_s, self._process.call(method, *arguments), "The chat model")


async def _within(seconds: float, step: Awaitable[T], who: str) -> T:
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await step
    except TimeoutError:
        if not timeout.expired():  # the answerer's own
            raise
        raise DuplexError("answer_failed", f"{who} gave nothing for {seconds:g} s.") from None
