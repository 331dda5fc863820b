"""A core in a process of its own, which any number of front ends share. None of them can make it wait."""

import asyncio
import logging
import math
import os
import pickle
import selectors
import socket
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from duplex.core.core import Core, stuck_after_s
from duplex.core.messages import Close, FromCore, Open, ToCore
from duplex.core.packing import pack_report, unpack_request
from duplex.core.stats import CoreSnapshot
from duplex.errors import DuplexError
from duplex.models.base import Model
from duplex.scheduler.admission import Load
from duplex.scheduler.host import CpuPerFrame
from duplex.system.channel import Channel, answer_questions
from duplex.system.failures import log_failure
from duplex.system.share import Share, Shares, in_thread

STATUS_S = 0.5  # front ends are told how it stands this often, and soon after a call has come or gone
SOON_S = 0.05
GATHER_S = 0.008

log = logging.getLogger("duplex")


class CoreStatus(NamedTuple):
    load: Load
    snapshot: CoreSnapshot | None
    opened: int  # how many of this front end's calls it has had by then


def calls_address(address: Path) -> Path:
    """A core answers questions at `address`, and takes its front ends' calls here."""
    return address.with_suffix(".calls")


class CoreService:
    def __init__(self, model: Model[Any], address: Path) -> None:
        self._model, self._address = model, address
        self.core = Core(model, time.monotonic, time.thread_time, self._send)
        self._own_time = CpuPerFrame(lambda: time.thread_time() - self.core.stats.model_cpu_seconds, model.costs.core)
        self._selector = selectors.DefaultSelector()
        self._front_end_of: dict[str, Channel] = {}
        self._opened: dict[Channel, int] = {}
        self._orphans: list[ToCore] = []  # closings, for the calls of front ends that have gone
        self._status_at = self._snapshot_at = 0.0
        self._busy_since = math.inf
        self._shares = Shares(lambda share: self.core.seated > 0)  # voice clips take turns on this interpreter too

    def run(self) -> None:
        """Until the device fails."""
        with socket.create_server(str(calls_address(self._address)), family=socket.AF_UNIX) as listener:
            self._selector.register(listener, selectors.EVENT_READ)
            threading.Thread(target=asyncio.run, args=[self._attend()], name="duplex-questions", daemon=True).start()
            more = False
            while True:
                self._busy_since = math.inf
                if self.core.wake_at < math.inf:  # the device is busy, so messages can gather
                    time.sleep(min(max(0, self.core.wake_at - time.monotonic()), GATHER_S))
                wait_s = 0 if more or self._orphans else min(self.core.wake_at, self._status_at) - time.monotonic()
                events = self._selector.select(wait_s)
                self._busy_since = now = time.monotonic()
                self.core.receive(self._read(events))
                more = self.core.run_pass()
                if now >= self._status_at + SOON_S * more:  # by choice, while the device is busy
                    self._tell_status(now)

    def _read(self, events: list[tuple[selectors.SelectorKey, int]]) -> list[ToCore]:
        messages: list[ToCore] = []
        for key, ready in events:
            if (channel := key.data) is None:
                assert isinstance(key.fileobj, socket.socket)
                channel = Channel(key.fileobj.accept()[0])
                self._selector.register(channel.socket, selectors.EVENT_READ, channel)
                self._opened[channel], self._status_at, self._snapshot_at = 0, 0, 0
                continue
            try:
                if ready & selectors.EVENT_WRITE:
                    channel.flush()
                    self._watch(channel)
                batches = channel.receive() if ready & selectors.EVENT_READ else []
            except Exception as error:  # one front end must not take the core from the others
                if not isinstance(error, ConnectionError):
                    log_failure("A front end sent what could not be read")
                self._forget(channel)
                continue
            for batch in batches:
                messages += map(unpack_request, batch)
                self._note_calls([each for each in batch if type(each) is not tuple], channel)
        orphans, self._orphans = self._orphans, []
        return messages + orphans

    def _note_calls(self, messages: list[Open | Close], channel: Channel) -> None:
        for message in messages:
            if isinstance(message, Open):
                self._front_end_of[message.call_id] = channel
                self._opened[channel] += 1
            else:
                self._front_end_of.pop(message.call_id, None)
            self._status_at = min(self._status_at, time.monotonic() + SOON_S)

    def _send(self, reports: list[FromCore]) -> None:
        batches = defaultdict(list)
        for report in reports:
            if channel := self._front_end_of.get(report.call_id):
                batches[channel].append(pack_report(report))
        for channel, batch in batches.items():
            self._write(channel, batch)

    def _tell_status(self, now: float) -> None:
        self._model.costs.core = self._own_time.update(now, self.core.stats.frames)
        load, snapshot = self.core.scheduler.load(), None
        if now >= self._snapshot_at:
            snapshot, self._snapshot_at = self.core.snapshot(), now + STATUS_S
        self._status_at = self._snapshot_at
        for channel, opened in list(self._opened.items()):
            if not channel.has_unsent:
                self._write(channel, CoreStatus(load, snapshot, opened))

    def _write(self, channel: Channel, value: object) -> None:
        try:
            channel.send(value)
        except ConnectionError:
            return self._forget(channel)
        if channel.has_unsent:
            self._watch(channel)

    def _watch(self, channel: Channel) -> None:
        self._selector.modify(
            channel.socket, selectors.EVENT_READ | selectors.EVENT_WRITE * channel.has_unsent, channel
        )

    def _forget(self, channel: Channel) -> None:
        self._selector.unregister(channel.socket)
        channel.socket.close()
        del self._opened[channel]
        orphans = [Close(call_id) for call_id, owner in self._front_end_of.items() if owner is channel]
        self._note_calls([*orphans], channel)
        self._orphans += orphans

    # On another thread

    async def _attend(self) -> None:
        self._questions = await answer_questions(self._address, self._answer)
        limit_s = stuck_after_s(self._model)
        while time.monotonic() - self._busy_since < limit_s:
            await asyncio.sleep(limit_s / 30)
        log.error("The core has been stuck for %.0f s", limit_s)
        os._exit(1)

    async def _answer(self, question: str, *arguments: Any) -> object:
        model = self._model
        if question == "describe":
            return model.info, Load(model.capacity, model.costs)
        try:
            if question == "prepare_speech":
                return await in_thread(lambda: model.prepare_speech(*arguments))
            return await Share(self._shares).run(in_thread(lambda: pickle.dumps(model.prepare(*arguments))))
        except DuplexError:
            raise
        except Exception:
            log_failure("Preparing a persona failed")
            raise DuplexError("internal_error", "The server's log says why.") from None
