"""Values between one server's processes, pickled, over Unix sockets in a folder that only its user can open."""

import asyncio
import contextlib
import io
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from duplex.errors import DuplexError

HEADER = struct.Struct("!I")  # the length of what follows
MAX_UNSENT_BYTES = 2**28  # beyond which the other end is taken for dead
BUFFER_BYTES = 2**21  # so that a large step's audio goes in one write, if the system allows it, and in one read


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """An agent's text may be of a class of its own, such as an enum, which no other process has."""
        return (str, (str.__str__(value),)) if isinstance(value, str) else NotImplemented


def framed(value: object) -> bytes:
    _Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return HEADER.pack(data.tell()) + data.getvalue()


class Channel:
    """A connection on which nothing ever waits. Its methods raise ConnectionError once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        self.socket, self._unsent, self._unread = connection, bytearray(), bytearray(BUFFER_BYTES)
        self._filled = 0

    @property
    def has_unsent(self) -> bool:
        """Then call `flush` when the socket can be written."""
        return bool(self._unsent)

    def send(self, value: object) -> None:
        data, sent = framed(value), 0
        with contextlib.suppress(BlockingIOError):
            sent = 0 if self._unsent else self.socket.send(data)
        self._unsent += data[sent:]
        if len(self._unsent) > MAX_UNSENT_BYTES:
            raise ConnectionError("the other end has stopped reading")

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: self.socket.send(self._unsent)]

    def receive(self) -> list[Any]:
        """The values that have arrived whole. Call it whenever the socket can be read."""
        try:
            count = self.socket.recv_into(memoryview(self._unread)[self._filled :])
        except BlockingIOError:
            return []
        if not count:
            raise ConnectionError("the other end has closed")
        unread, filled, start, values = self._unread, self._filled + count, 0, []
        while (
            start + HEADER.size <= filled
            and (end := start + HEADER.size + HEADER.unpack_from(unread, start)[0]) <= filled
        ):
            values.append(pickle.loads(memoryview(unread)[start + HEADER.size : end]))
            start = end
        self._filled = filled - start
        unread[: self._filled] = unread[start:filled]
        if self._filled == len(unread):  # a value that is larger than any so far
            unread += bytes(len(unread))
        return values


def connect(address: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(address))
    except OSError:
        connection.close()
        raise
    return connection


async def read_value(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError if the other end has closed."""
    (length,) = HEADER.unpack(await reader.readexactly(HEADER.size))
    return pickle.loads(await reader.readexactly(length))


# A question has a connection of its own, so closing that withdraws it. An answer that is a DuplexError is raised.


async def ask(address: Path, *question: object) -> Any:
    try:
        reader, writer = await asyncio.open_unix_connection(address)
        with contextlib.closing(writer):
            writer.write(framed(question))
            answer = await read_value(reader)
    except (OSError, EOFError):
        answer = DuplexError("engine_failed", f"The server's {address.name} process is not running.", retry_after=5)
    if isinstance(answer, DuplexError):
        raise answer
    return answer


async def answer_questions(address: Path, answer: Callable[..., Awaitable[object]]) -> asyncio.Server:
    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            work = asyncio.ensure_future(answer(*await read_value(reader)))
            withdrawn = asyncio.ensure_future(reader.read())
            withdrawn.add_done_callback(lambda read: (read.cancelled() or read.exception(), work.cancel()))
            try:
                writer.write(framed(await work))
            except DuplexError as error:
                writer.write(framed(error))
            await withdrawn

    return await asyncio.start_unix_server(attend, address, backlog=1024)
