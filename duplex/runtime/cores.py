"""What a worker needs of its cores, and the cores that are in other processes."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from duplex.core.messages import Close, Failed, FromCore, Open, ToCore
from duplex.core.packing import pack_request, unpack_report
from duplex.core.service import STATUS_S, CoreStatus, calls_address
from duplex.core.stats import CoreSnapshot
from duplex.errors import DuplexError
from duplex.events import WarningEvent
from duplex.models.base import ModelFront
from duplex.options import SessionOptions
from duplex.scheduler.admission import RETRY_AFTER_S, Load, Room, Wanted
from duplex.system.channel import Channel, ask, connect
from duplex.system.share import pause_thread

RECONNECT_S = 0.5
POLL_S = 0.1

Send = Callable[[list[FromCore]], object]


class Cores(Protocol):
    """`Core` has the meaning of each."""

    def receive(self, messages: Sequence[ToCore]) -> None: ...

    def run_pass(self) -> bool: ...

    @property
    def wake_at(self) -> float: ...

    @property
    def can_wait_until(self) -> float: ...

    @property
    def seated(self) -> int: ...

    @property
    def model_cpu_seconds(self) -> float: ...

    def share_interpreter(self, frame_s: float) -> None: ...

    def room(self, wanted: Wanted) -> Room: ...

    def snapshots(self) -> list[CoreSnapshot]: ...


class Link:
    """To one core."""

    def __init__(self, address: Path) -> None:
        self.address = address
        self.channel: Channel | None = None
        self.load: Load | None = None  # None while it is not running
        self.snapshot: CoreSnapshot | None = None
        self.opened = 0
        self.unseen: list[Wanted] = []  # the latest calls that it was sent, which `load` does not count yet

    def room(self, wanted: Wanted) -> Room:
        if not (load := self.load):
            return Room(1, DuplexError("recovering", "The model's process is being restarted.", RETRY_AFTER_S))
        for each in self.unseen:
            load = load._replace(census=load.census.plus(1, each, load.capacity))
        return load.room(wanted)


class RemoteCores(ModelFront):
    """Each call goes to the emptiest core, and stays there. Once started, it works on that event loop."""

    wake_at = can_wait_until = math.inf
    model_cpu_seconds = 0.0

    def __init__(self, addresses: Sequence[Path], devices: str | None = None) -> None:
        self._links = [Link(address) for address in addresses]
        self._link_of: dict[str, Link] = {}
        self._opening: dict[str, tuple[Open, list[Link]]] = {}  # with the cores to try next, if this one refuses
        self._closed_at = -math.inf
        self.info, load = self._ask("describe")
        self.info = dataclasses.replace(self.info, device=devices or self.info.device)
        self.capacity = dataclasses.replace(load.capacity, sessions=load.capacity.sessions * len(addresses))

    # As the model, on any other thread

    def prepare(self, prompt: str | None, voice: str | bytes | None) -> Any:
        return self._ask("prepare", prompt, voice)

    def prepare_speech(self, options: SessionOptions) -> list[WarningEvent]:
        warnings: list[WarningEvent] = self._ask("prepare_speech", dataclasses.replace(options, tools=(), voice=None))
        return warnings

    def _ask(self, *question: object) -> Any:
        """Any core that is running. The question is withdrawn if its caller hangs up."""

        async def patiently(address: Path) -> Any:
            answer = asyncio.ensure_future(ask(address, *question))
            while not (await asyncio.wait([answer], timeout=POLL_S))[0]:
                pause_thread()
            return answer.result()

        *others, last = self._links
        for link in others:
            try:
                return asyncio.run(patiently(link.address))
            except DuplexError as error:
                if error.code != "engine_failed":
                    raise
        return asyncio.run(patiently(last.address))

    # As the cores

    async def start(self, send: Send) -> None:
        """Returns when a core has said how it stands."""
        self._loop, self._send = asyncio.get_running_loop(), send
        self._up = asyncio.Event()
        for link in self._links:
            self._connect(link)
        await self._up.wait()

    def receive(self, messages: Sequence[ToCore]) -> None:
        batches = defaultdict(list)
        for message in messages:
            if isinstance(message, Open):
                self._open(message, sorted(self._links, key=lambda link: _preference(link.room(_wanted(message)))))
            elif link := self._link_of.get(message.call_id):
                batches[link].append(pack_request(message))
            if isinstance(message, Close):
                self._link_of.pop(message.call_id, None)
                self._opening.pop(message.call_id, None)
                self._closed_at = time.monotonic()
                if link := next((link for link, batch in batches.items() if batch[-1:] == [message]), None):
                    self._write(link, batches.pop(link))  # before any call that counts on its place
        for link, batch in batches.items():
            self._write(link, batch)

    def run_pass(self) -> bool:
        return False

    @property
    def seated(self) -> int:
        """A call that has just closed is still in the loads."""
        return len(self._link_of) + (time.monotonic() < self._closed_at + STATUS_S / 2)

    def share_interpreter(self, frame_s: float) -> None:
        """They have their own."""

    def room(self, wanted: Wanted) -> Room:
        rooms = [link.room(wanted) for link in self._links]
        return Room(sum(room.fullness for room in rooms) / len(rooms), min(rooms, key=_preference).refusal)

    def snapshots(self) -> list[CoreSnapshot]:
        return [link.snapshot for link in self._links if link.snapshot]

    def _open(self, opening: Open, links: list[Link]) -> None:
        link, *rest = links
        self._link_of[opening.call_id], self._opening[opening.call_id] = link, (opening, rest)
        link.opened += 1
        link.unseen.append(_wanted(opening)._replace(realtime=opening.options.realtime))
        self._write(link, [pack_request(opening)])

    def _connect(self, link: Link) -> None:
        try:
            link.channel = Channel(connect(calls_address(link.address)))
        except OSError:
            self._loop.call_later(RECONNECT_S, self._connect, link)
        else:
            link.opened, link.unseen = 0, []
            self._loop.add_reader(link.channel.socket, self._read, link)

    def _write(self, link: Link, batch: list[Any] | None = None) -> None:
        """With no batch, it goes on with what would not fit before."""
        if not (channel := link.channel):
            return self._fail_calls(link)
        try:
            channel.flush() if batch is None else channel.send(batch)
        except ConnectionError:
            return self._lose(link)
        if channel.has_unsent:
            self._loop.add_writer(channel.socket, self._write, link)
        elif batch is None:
            self._loop.remove_writer(channel.socket)

    def _read(self, link: Link) -> None:
        assert link.channel
        try:
            values = link.channel.receive()
        except ConnectionError:
            return self._lose(link)
        for value in values:
            if isinstance(value, CoreStatus):
                link.load, link.snapshot = value.load, value.snapshot or link.snapshot
                del link.unseen[: len(link.unseen) - (link.opened - value.opened)]
                self._up.set()
            else:
                reports = [*map(unpack_report, value)]
                self._send([each for each in reports if self._is_final(each, link)] if self._opening else reports)

    def _is_final(self, report: FromCore, link: Link) -> bool:
        """A core that has filled up since it last said so does not have the last word."""
        opening, rest = self._opening.pop(report.call_id, None) or (None, [])
        is_full = isinstance(report, Failed) and report.error.code == "server_full"
        if not (is_full and opening and rest and rest[0].load):
            return True
        self._write(link, [Close(report.call_id)])
        self._open(opening, rest)
        return False

    def _lose(self, link: Link) -> None:
        if link.channel:
            self._disconnect(link.channel)
            self._loop.call_later(RECONNECT_S, self._connect, link)
        link.channel = link.load = link.snapshot = None
        self._fail_calls(link)

    def _fail_calls(self, link: Link) -> None:
        error = DuplexError("engine_failed", "The model's process failed. The server's log says why.", RETRY_AFTER_S)
        failures: list[FromCore] = [Failed(call_id, error) for call_id, own in self._link_of.items() if own is link]
        self._loop.call_soon(self._send, failures)

    def _disconnect(self, channel: Channel) -> None:
        with contextlib.closing(channel.socket):
            self._loop.remove_reader(channel.socket)
            self._loop.remove_writer(channel.socket)


def _wanted(opening: Open) -> Wanted:
    return Wanted(opening.options.mode == "duplex", opening.options.window_s)


def _preference(room: Room) -> tuple[bool, float]:
    return room.refusal is not None, room.fullness
