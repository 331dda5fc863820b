"""A TCP relay on loopback that can cut its connections, or lose what crosses them."""

import asyncio
import contextlib


class Relay:
    def __init__(self, port):
        self._target, self._writers, self._tasks = port, [], set()
        self.losing = self.refusing = False
        self.connections = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()
        self.losing = False

    async def _accept(self, reader, writer):
        if self.refusing:
            return writer.transport.abort()
        self._tasks.add(asyncio.current_task())
        self.connections += 1
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        self._tasks.discard(asyncio.current_task())

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(4096):
                if not self.losing:
                    writer.write(data)
                    await writer.drain()
        writer.close()
