"""What every backend has in common: a transcriber, a chat model, a voice or the turn model."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from duplex.errors import DuplexError, ServerFailure
from duplex.system.process import ModelProcess

if TYPE_CHECKING:
    from duplex.backends.server import OpenAIServer

T = TypeVar("T")


class Backend:
    """It works in child processes or on servers. Those own its retries, failures and health."""

    seconds_per_turn = 0.0  # of this machine's time, for admission
    processes: tuple[ModelProcess, ...] = ()
    servers: Sequence["OpenAIServer"] = ()  # in the order in which they are tried

    def load(self) -> None:
        """Block until it can be used, or raise. It must be closed either way."""

    def connect(self, kind: str, urls: Sequence[str], api_key: str | None) -> None:
        """`kind` is the prefix of its options: "stt", "llm" or "tts"."""
        try:
            from duplex.backends.server import OpenAIServer
        except ImportError:
            raise DuplexError("missing_dependency", f"{kind}_url needs openai, from the cascade extra.") from None
        self.servers = [OpenAIServer(kind, url, api_key) for url in urls]

    async def ask_any(
        self, ask: Callable[["OpenAIServer"], Awaitable[T]], has_begun: Callable[[], bool] = lambda: False
    ) -> T:
        """Each server gets two tries, those that are down last. Nothing is tried again once the answer `has_begun`."""
        for server in sorted(self.servers, key=lambda server: server.is_down):
            for is_last_try in (False, True):
                try:
                    answer = await ask(server)
                except ServerFailure as error:
                    failure = error
                    if is_last_try or error.retried or has_begun():
                        break
                else:
                    server.note(None)
                    return answer
            server.note(failure)
            if has_begun():
                break
        raise failure

    async def try_out(self, server: "OpenAIServer") -> None:
        """A small request of its usual kind, which raises if the server does not work."""

    async def watch_servers(self) -> None:
        """Until it is cancelled."""
        await asyncio.gather(*(server.watch(partial(self.try_out, server)) for server in self.servers))

    def close(self) -> None:
        """Stop its processes. That is enough before it has been used on an event loop."""
        for process in self.processes:
            process.close()

    async def aclose(self) -> None:
        for server in self.servers:
            await server.client.close()
        await asyncio.to_thread(self.close)
