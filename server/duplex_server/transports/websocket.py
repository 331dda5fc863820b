"""A WebSocket that has been accepted."""

import asyncio
import contextlib
from collections.abc import Sequence

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.errors import DuplexError
from duplex.system.share import current_share, pause
from duplex_server.gateway import Gateway, HungUp
from duplex_server.transports.base import FLUSH_S, RateLimit, Transport

LAST_MESSAGES_S = 0.25
NORMAL, DROPPED, POLICY, TRY_LATER = 1000, 1006, 1008, 1013  # close codes


class Socket(Transport):
    def __init__(self, gateway: Gateway, socket: WebSocket) -> None:
        super().__init__(gateway)
        self.limit = RateLimit()
        self._socket, self._share, self._close_code = socket, current_share(), DROPPED

    async def receive(self) -> str | bytes:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            self._close_code = message.get("code", DROPPED)
            raise HungUp
        data: str | bytes = message["text"] if message.get("text") is not None else message["bytes"]
        await self.limit.admit(data)
        return data

    async def send(self, data: str | bytes) -> None:
        try:
            await (self._socket.send_text(data) if isinstance(data, str) else self._socket.send_bytes(data))
        except (WebSocketDisconnect, RuntimeError):  # how Starlette and uvicorn say that the socket has closed
            raise HungUp from None

    async def watch(self, hear: object = None) -> None:
        """The reader usually knows first. But it may have minutes of work left in one long message."""
        await (self._share.hung_up.wait() if self._share else asyncio.Future())
        await asyncio.sleep(LAST_MESSAGES_S)
        raise HungUp

    async def close_code(self) -> int:
        """After `HungUp`. A failed send cannot tell a drop from a hang-up: that comes behind the unread messages."""
        with contextlib.suppress(TimeoutError, RuntimeError):  # Starlette refuses to read past the end
            async with asyncio.timeout(FLUSH_S):
                while (message := await self._socket.receive())["type"] != "websocket.disconnect":
                    await pause()
                self._close_code = message.get("code", DROPPED)
        return self._close_code

    async def close(self, last: Sequence[str | bytes], error: DuplexError | None) -> None:
        code = NORMAL if not error else TRY_LATER if error.retry_after else POLICY
        with contextlib.suppress(TimeoutError, HungUp, WebSocketDisconnect, RuntimeError):
            async with asyncio.timeout(FLUSH_S):
                for data in last:
                    await self.send(data)
                await self._socket.close(code, error.code if error else "")
