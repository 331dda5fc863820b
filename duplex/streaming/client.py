"""A session's link to a server, over /v1/duplex."""

import asyncio
import contextlib
import json
import time
from collections import deque
from typing import Any
from urllib.parse import urlencode, urlsplit, urlunsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from duplex.commands import Played, ToolResult, Update, WireCommand
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent, ToolCall, TurnEvent
from duplex.frames import FRAME_MS, Pcm
from duplex.options import SessionOptions
from duplex.streaming import wire
from duplex.streaming.buffers import PATIENT_EVENTS, SLOW_READER_S, Outbox, slow_reader
from duplex.streaming.link import Link
from duplex.tools import build_schemas

ENCODING = "f32"
RESUME_S = 30.0
REFUSED_S = 3.0  # nothing listens there: a proxy may be restarting, but a server that died has lost the call
PING_S = 5.0  # with as long again for the answer, a dead connection is found well within RESUME_S


def endpoint(url: str, path: str = wire.PATH, **query: str) -> str:
    """A server's address, with or without its path, as a WebSocket URL."""
    try:
        parts = urlsplit(url if "://" in url else f"ws://{url}")
        scheme = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}[parts.scheme]
        _ = parts.port  # reading it checks it
    except (KeyError, ValueError):
        raise DuplexError("invalid_url", f"{url!r} is not a URL such as ws://localhost:8998.") from None
    whole_query = "&".join(filter(None, (parts.query, urlencode(query))))
    return urlunsplit((scheme, parts.netloc, parts.path.rstrip("/").removesuffix(path) + path, whole_query, ""))


async def dial(url: str, api_key: str | None, headers: dict[str, str] | None = None) -> ClientConnection:
    headers = (headers or {}) | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    shown = urlsplit(url).netloc.rpartition("@")[2]
    try:
        return await connect(
            url, additional_headers=headers, compression=None, max_size=wire.MAX_MESSAGE_BYTES,
            ping_interval=PING_S, ping_timeout=2 * PING_S, close_timeout=2,
        )  # fmt: skip
    except InvalidStatus as error:
        raise refusal(shown, error.response.status_code, bytes(error.response.body)) from None
    except (OSError, WebSocketException) as error:
        message = f"Cannot connect to {shown} ({str(error) or 'timed out'}). Is `duplex serve` running there?"
        raise DuplexError("connection_failed", message) from error


def refusal(host: str, status: int, body: bytes) -> DuplexError:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        fields = json.loads(body)
        return DuplexError(str(fields["code"]), str(fields["message"]), fields.get("retry_after"))
    if status == 503:  # from a load balancer
        return DuplexError("server_full", f"{host} has no worker free. Retry in 5 s.", 5.0)
    return DuplexError("connection_failed", f"{host} answered HTTP {status}. Is it a Duplex server?")


def _lost() -> DuplexError:
    return DuplexError("connection_lost", "The connection to the server was lost, and the call could not be resumed.")


class RemoteLink(Link):
    def __init__(self, url: str, api_key: str | None, options: dict[str, Any]) -> None:
        settings = SessionOptions(**options)
        super().__init__(Outbox(PATIENT_EVENTS, settings.realtime), settings)
        self._url, self._api_key, self._given = endpoint(url), api_key, options
        self._socket: ClientConnection | None = None
        self._reader: asyncio.Task[None] | None = None
        self._ready: dict[str, Any] = {}
        self._received = self._acknowledged = 0
        self._in_flight: deque[tuple[str | bytes, float]] = deque()  # each unacknowledged message, and its seconds
        self._connected = True  # while it is not, messages only join those in flight
        self._tools = {tool.name: tool for tool in self.options.tools}
        self._running_tools: set[asyncio.Task[None]] = set()
        self._turn_frames = 0  # received, of the agent's latest turn
        self._app_reported: float | None = None  # the latest turn that the app has called `played` for
        self._cut_short: Played | None = None  # a report of our own, still to be sent

    async def open(self) -> None:
        await build_schemas(self.options.tools)
        mode = self.options.mode or ("turn" if self.options.endpointing == "manual" else "default")
        self._socket = await dial(endpoint(self._url, mode=mode), self._api_key)
        try:
            options = wire.pack_options(self._given)
            await self._socket.send(wire.message("start", options=options, encoding=ENCODING, resumable=True))
            while self._handle(await self._socket.recv()) != "ready":
                pass
        except ConnectionClosed:
            raise DuplexError("connection_failed", "The server hung up before the call was ready.") from None
        self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            while not await self._read_socket():
                await self._resume()
            self.outbox.close()
        except DuplexError as error:
            self.outbox.close(error)
        except TimeoutError:
            self.outbox.close(slow_reader())
        finally:
            self.outbox.close(_lost())

    async def _read_socket(self) -> bool:
        """Returns whether the call is over, as opposed to its socket."""
        socket, told = self._socket, self._received
        assert socket
        try:
            while self._handle(await socket.recv()) != "done":
                if report := self._cut_short:
                    self._cut_short = None
                    await self._transmit(wire.encode_command(report), 0)
                if self._received - told >= wire.ACK_MESSAGES:
                    told = self._received
                    with contextlib.suppress(ConnectionClosed):  # there may be more to read
                        await socket.send(wire.message("ack", messages=told))
                if self.outbox.full:
                    async with asyncio.timeout(SLOW_READER_S):
                        await self.outbox.changed.wait_until(lambda: not self.outbox.full)
        except ConnectionClosed:
            return False
        return True

    async def _resume(self) -> None:
        started = time.monotonic()
        self._connected = False
        while self._ready.get("token") and time.monotonic() - started < RESUME_S:
            try:
                async with asyncio.timeout(2 * PING_S):
                    return await self._reconnect()
            except (ConnectionClosed, TimeoutError):
                pass
            except DuplexError as error:
                if error.code == "resume_failed":
                    raise DuplexError("connection_lost", f"The connection was lost. {error.message}") from None
                if error.code not in ("connection_failed", "server_full"):
                    raise
                if isinstance(error.__cause__, ConnectionRefusedError) and time.monotonic() - started > REFUSED_S:
                    break
            await asyncio.sleep(0.25)
        raise _lost()

    async def _reconnect(self) -> None:
        socket = self._socket = await dial(endpoint(self._url, worker=self._ready["worker"]), self._api_key)
        await socket.send(wire.message("resume", token=self._ready["token"], received=self._received))
        while self._handle(await socket.recv()) != "resumed":
            pass
        sent = 0
        while sent < len(self._in_flight):  # which may grow meanwhile
            await socket.send(self._in_flight[sent][0])
            sent += 1
        self._connected = True

    def _handle(self, data: str | bytes) -> str:
        """Deal with a message from the server, and return its type."""
        if isinstance(data, bytes):
            self._deliver(wire.decode_audio(data, ENCODING))
            return "audio"
        message = wire.parse(data)
        match message["type"]:
            case "fatal":
                raise DuplexError(str(message.get("code")), str(message.get("message")), message.get("retry_after"))
            case "ack" | "resumed":
                while self._in_flight and self._acknowledged < message["messages"]:
                    self._in_flight.popleft()
                    self._acknowledged += 1
                self.outbox.changed.notify()
            case "ready":
                self._ready, self.id = message, str(message.get("session_id"))
            case kind if kind != "done":
                self._deliver(wire.decode_event(message))
        return str(message["type"])

    def _deliver(self, event: ClientEvent | None) -> None:
        self._received += 1
        match event:
            case ToolCall():
                self._running_tools.add(task := asyncio.create_task(self._run_tool(event)))
                return task.add_done_callback(self._running_tools.discard)
            case AudioEvent():
                self._turn_frames += 1
            case TurnEvent(kind="agent_started"):
                self._turn_frames = 0
            case TurnEvent(kind="interrupted") if self.outbox.droppable_frames and self._app_reported != event.turn_id:
                # The server takes these frames for delivered, and the outbox is about to drop them.
                self._cut_short = Played(
                    event.turn_id, max(0, self._turn_frames - self.outbox.droppable_frames) * FRAME_MS
                )
        if event:
            self.outbox.put(event)

    async def _run_tool(self, call: ToolCall) -> None:
        """Resuming repeats no event, so this runs once. The result ignores the window, which may be waiting for it."""
        tool = self._tools.get(call.name)
        result, error = await tool.run(json.loads(call.arguments), self) if tool else (None, "There is no such tool.")
        await self._transmit(wire.encode_command(ToolResult(call.id, result, error)), 0)

    async def send(self, pcm: Pcm) -> None:
        rate = self.options.input_rate
        for start in range(0, len(pcm), rate):
            piece = pcm[start : start + rate]
            await self._send(wire.encode_pcm(piece, ENCODING), len(piece) / rate)

    async def command(self, command: WireCommand) -> None:
        if isinstance(command, Update):
            self._tools |= {tool.name: tool for tool in command.options.get("tools", ())}
        elif isinstance(command, Played):
            self._app_reported = command.turn_id
        await self._send(wire.encode_command(command), 0)

    async def _send(self, data: str | bytes, seconds: float) -> None:
        def has_room() -> bool:
            audio_fits = not seconds or sum(each for _, each in self._in_flight) + seconds <= wire.WINDOW_SECONDS
            return audio_fits and len(self._in_flight) < wire.WINDOW_MESSAGES

        await self.outbox.changed.wait_until(lambda: self.outbox.closed or has_room())
        self.raise_if_closed()
        await self._transmit(data, seconds)

    async def _transmit(self, data: str | bytes, seconds: float) -> None:
        self._in_flight.append((data, seconds))
        if self._connected and self._socket:
            with contextlib.suppress(ConnectionClosed):  # the reader resumes and sends it again, or reports the loss
                await self._socket.send(data)

    async def close(self) -> None:
        self.outbox.close()
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])
        if self._socket:
            await hang_up(self._socket)
        if self._running_tools:
            await asyncio.wait(self._running_tools)


async def hang_up(socket: ClientConnection) -> None:
    """Unread messages would hold up the closing handshake, so they are read and thrown away."""
    closing = asyncio.create_task(socket.close())
    with contextlib.suppress(ConnectionClosed):
        async for _ in socket:
            pass
    await closing
