"""What every backend has in common: a transcriber, a chat model, a voice or the turn model."""

import asyncio
from typing import TYPE_CHECKING

from duplex.errors import DuplexError
from duplex.system.process import ModelProcess

if TYPE_CHECKING:
    from duplex.backends.server import OpenAIServer


class Backend:
    """It works in child processes or on a server. Those own its retries, failures and health."""

    seconds_per_turn = 0.0  # of this machine's time, for admission
    processes: tuple[ModelProcess, ...] = ()
    server: "OpenAIServer | None" = None

    def load(self) -> None:
        """Block until it can be used, or raise. It must be closed either way."""

    def connect(self, kind: str, url: str, api_key: str | None) -> "OpenAIServer":
        """`kind` is the prefix of its options: "stt", "llm" or "tts"."""
        try:
            from duplex.backends.server import OpenAIServer
        except ImportError:
            raise DuplexError("missing_dependency", f"{kind}_url needs openai, from the cascade extra.") from None
        self.server = OpenAIServer(kind, url, api_key)
        return self.server

    def close(self) -> None:
        """Stop its processes. That is enough before it has been used on an event loop."""
        for process in self.processes:
            process.close()

    async def aclose(self) -> None:
        if self.server:
            await self.server.client.close()
        await asyncio.to_thread(self.close)
