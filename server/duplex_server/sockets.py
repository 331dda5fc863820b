"""What every WebSocket adapter needs."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

MAX_EVENTS = 750  # that wait for a caller's socket: 30 s or more of output
START_TIMEOUT_S = 10.0


async def receive(socket: WebSocket) -> str | bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(message.get("code", 1006))
    data: str | bytes = message["text"] if message.get("text") is not None else message["bytes"]
    return data


async def send(socket: WebSocket, data: str | bytes) -> None:
    try:
        await (socket.send_text(data) if isinstance(data, str) else socket.send_bytes(data))
    except RuntimeError:  # how Starlette and uvicorn say that the socket has already closed
        raise WebSocketDisconnect(1006) from None


async def say_goodbye(socket: WebSocket, last: str | bytes | None, code: int = 1000) -> None:
    """A last message and a close, without waiting long for a client that has stopped reading."""
    with contextlib.suppress(TimeoutError, WebSocketDisconnect, RuntimeError):
        async with asyncio.timeout(2):
            if last is not None:
                await send(socket, last)
            await socket.close(code)


async def first_to_finish(*work: Coroutine[Any, Any, None]) -> None:
    """Run coroutines until one returns or raises, and leave none of them behind."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
