"""`run_call`: every route's call runs here, between a transport and a protocol."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from duplex.commands import Barrier
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ErrorEvent
from duplex.frames import Pcm
from duplex.options import SessionOptions
from duplex.runtime.handle import CallHandle
from duplex.streaming.playout import Playout, PlayoutQueue
from duplex.system.failures import log_failure
from duplex.system.share import metered, pause
from duplex_server.gateway import HungUp, server_stopping
from duplex_server.protocols.base import Actions, LoadChatModel, Message, Protocol
from duplex_server.reading import read_json
from duplex_server.transports.base import FLUSH_S, Transport, first_to_finish

MAX_OUTGOING = 64  # messages. Beyond this, whatever adds more waits for the caller to read
MAX_AHEAD_MS = 5000  # of paced audio that waits to be played. Then input that was sent ahead of time waits too
LONG_MESSAGE_BYTES = 8192
POLL_S = 0.25


async def run_call(transport: Transport, protocol: Protocol) -> None:
    """Returns when the call is over, and its caller has been told why."""
    async with farewell(transport, protocol):
        await Driver(transport, protocol).run()


@contextlib.asynccontextmanager
async def farewell(transport: Transport, protocol: Protocol) -> AsyncIterator[None]:
    """However the block ends, the protocol has its last words and the transport is closed."""
    error = None
    try:
        yield
    except HungUp:
        await transport.close((), None)
        return
    except asyncio.CancelledError:
        await transport.close((), server_stopping())
        raise
    except DuplexError as failure:
        error = None if failure.code == "transferred" else failure
    except Exception:
        log_failure("A connection failed")
        error = DuplexError("internal_error", "The server's log says why.")
    protocol.end(error)
    last = list(protocol.outgoing)
    protocol.outgoing.clear()
    await transport.close(last, error)


class Driver:
    _call: CallHandle

    def __init__(self, transport: Transport, protocol: Protocol) -> None:
        self._transport, self._protocol, self._gateway = transport, protocol, transport.gateway
        self._began, self._timer_fired = asyncio.Event(), asyncio.Event()
        self._flushing = asyncio.Lock()
        self._barrier: tuple[Barrier, asyncio.Event] | None = None  # that a handler waits for
        self._active_at = 0.0

    async def run(self) -> None:
        transport, protocol = self._transport, self._protocol
        try:
            await transport.open()
            await self.start()
            assert protocol.request
            answering = self._gateway.call(protocol.caller, protocol.request, self._choose_playout)
            async with self._reading() as reading, answering as call:
                protocol.call = self._call = call
                await self._perform(protocol.configure())
                await transport.connect(call)
                await self._perform(protocol.begin())
                self._began.set()
                call.set_away(False)
                work: list[Any] = [self._follow(), reading, transport.watch(self._hear_track), *self._playout_work()]
                await first_to_finish(*work, self._run_timers(), self._flush_for_timers(), self._watch_call())
        except DuplexError as error:
            if not self._began.is_set() and error.code != "transferred":
                self._gateway.count_refusal(error)
            raise

    # Starting

    async def start(self) -> None:
        """Returns when the protocol has its request. One that waits "long" may do so until its user joins."""
        protocol, settings = self._protocol, self._gateway.settings
        if protocol.request:
            return
        if protocol.waits_for_start == "no":
            return await self._perform(protocol.start(None))
        patient = protocol.waits_for_start == "long"
        seconds, code = (settings.idle_s, "idle_timeout") if patient else (settings.handshake_s, "timeout")

        async def read() -> None:
            while not protocol.request:
                await self._perform(protocol.start(await self._parse(await self._transport.receive())))

        async def give_up() -> None:
            deadline = time.monotonic() + seconds
            while (left := deadline - time.monotonic()) > 0:
                if patient and self._gateway.draining:
                    raise server_stopping()
                await asyncio.sleep(min(left, POLL_S))
            raise DuplexError(code, f"No start message came within {seconds:g} s.")

        await first_to_finish(read(), give_up())

    def _choose_playout(self, options: SessionOptions) -> bool:
        """Once the call's options are known. Returns whether it has one."""
        protocol, track = self._protocol, self._transport.track
        protocol.has_track, protocol.playout = track is not None, track or protocol.make_playout(options)
        if isinstance(protocol.playout, Playout):
            protocol.playout.continuous = options.mode == "duplex"
        return protocol.playout is not None

    # From the caller

    @contextlib.asynccontextmanager
    async def _reading(self) -> AsyncIterator[asyncio.Task[None]]:
        task = asyncio.create_task(metered(self._read()))
        try:
            yield task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _read(self) -> None:
        protocol = self._protocol
        if not protocol.reads_while_ringing:
            await self._began.wait()
        while True:
            data, message = await self._transport.receive(), None
            try:
                message = await self._parse(data)
                await self._perform(protocol.receive(message), is_long=len(data) > LONG_MESSAGE_BYTES)
            except DuplexError as error:
                if not (self._began.is_set() and self._call.closed):  # otherwise its events have the last word
                    await self._perform(protocol.refuse(error, message))
            if protocol.is_activity(message):
                self._active_at = time.monotonic()
            await self._flush()

    async def _parse(self, data: str | bytes) -> Message:
        return await read_json(data, self._protocol.tag) if self._protocol.is_json(data) else data

    async def _perform(self, actions: Actions | None, is_long: bool = False) -> None:
        """Run one of the protocol's handlers to its end. Other calls get turns between a long message's pieces."""
        if actions is None:
            return
        try:
            action = next(actions)
            while True:
                try:
                    outcome = await self._do(action)
                    if is_long:
                        await pause()
                except DuplexError as error:
                    action = actions.throw(error)
                else:
                    action = actions.send(outcome)
        except StopIteration:
            return

    async def _do(self, action: Any) -> object:
        if isinstance(action, np.ndarray):
            if len(action):
                await self._hear(action)
        elif isinstance(action, LoadChatModel):
            await self._gateway.load_chat_model()
        elif isinstance(action, ErrorEvent):
            with contextlib.suppress(DuplexError):  # the call has ended
                await self._call.report(action)
        elif isinstance(action, Barrier):
            self._barrier = action, (returned := asyncio.Event())
            await self._call.from_caller(action)
            await returned.wait()
        else:
            return await self._call.from_caller(action)
        return None

    async def _hear(self, pcm: Pcm) -> None:
        if (playout := self._protocol.playout) and playout.ms >= MAX_AHEAD_MS and isinstance(playout, Playout):
            await playout.changed.wait_until(lambda: playout.ms < MAX_AHEAD_MS)
        await self._call.send(self._protocol.hear(pcm))

    async def _hear_track(self, pcm: Pcm) -> None:
        self._active_at = time.monotonic()
        with contextlib.suppress(DuplexError):  # the call has ended, and its events have the last word
            await self._hear(pcm)

    # To the caller

    async def _follow(self) -> None:
        protocol, playout = self._protocol, self._protocol.playout
        await self._flush()
        while event := await self._call.receive():
            if playout and isinstance(event, AudioEvent) and playout.is_surplus(event):
                continue
            if playout and (reached := playout.take(event)) is not None:
                for played in reached:  # our own count, so the caller's rights do not come into it
                    self._call.instruct(played)
                protocol.cut_off(reached)
            protocol.take_event(event)
            if self._barrier and event is self._barrier[0]:
                self._barrier[1].set()
            if not self._call.options.realtime:  # it may have sent all, and be waiting for the answer
                self._active_at = time.monotonic()
            await self._flush()
        if playout:
            await playout.drained()
        protocol.finish()
        await self._flush(wait=True)
        await self._transport.linger()

    async def _flush(self, wait: bool = False) -> None:
        """Returns at once if another task is flushing, unless `MAX_OUTGOING` messages wait."""
        commands, outgoing = self._protocol.commands, self._protocol.outgoing
        if not wait and (not (commands or outgoing) or (self._flushing.locked() and len(outgoing) < MAX_OUTGOING)):
            return
        async with self._flushing:
            while commands or outgoing:
                if not commands:
                    await self._transport.send(outgoing.popleft())
                    continue
                with contextlib.suppress(DuplexError):  # the call has ended, and its events will say why
                    await self._call.from_caller(commands.popleft())

    def _playout_work(self) -> list[Any]:
        playout = self._protocol.playout
        pacing = [self._pace(playout)] if isinstance(playout, Playout) and not self._transport.track else []
        return [self._report_playing(playout), *pacing] if playout else []

    async def _pace(self, playout: Playout) -> None:
        while True:
            packets = [await playout.next_packet()]
            while not playout.wait_s and len(packets) < MAX_OUTGOING:  # those that are due together leave together
                packets.append(await playout.next_packet())
            self._protocol.play(np.concatenate(packets))
            await self._flush()

    async def _report_playing(self, playout: PlayoutQueue) -> None:
        """So that the agent's turn ends when it has been heard."""
        seen, position = playout.last_heard, playout.position
        while True:
            await playout.changed.wait_until(lambda: playout.last_heard is not seen)  # noqa: B023
            seen = playout.last_heard
            if playout.position and playout.position is not position:
                self._call.playing(position := playout.position)
            self._protocol.played()
            await self._flush()

    # The clock

    async def _run_timers(self) -> None:
        timers = self._protocol.timers
        while not self._protocol.over:
            timers.brought_forward.clear()
            callback = min(timers.due, key=timers.due.__getitem__, default=None)
            if (left := timers.due[callback] - time.monotonic() if callback else math.inf) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left if callback else None):
                        await timers.brought_forward.wait()
            elif callback:
                timers.cancel(callback)
                callback()
                self._timer_fired.set()

    async def _flush_for_timers(self) -> None:
        """Apart from them, so that a caller who does not read cannot hold up the one that ends its call."""
        while await self._timer_fired.wait():
            self._timer_fired.clear()
            await self._flush()

    async def _watch_call(self) -> None:
        """Raise when the caller has been idle too long, or its call has failed and it is not reading."""
        self._active_at, idle_s = time.monotonic(), self._gateway.settings.idle_s
        while (left := self._active_at + idle_s - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                error = await asyncio.wait_for(self._call.failure(), left)
                await asyncio.sleep(FLUSH_S)
                raise error
            if self._call.away:  # its transport has a limit of its own for that
                self._active_at = time.monotonic()
        raise DuplexError("idle_timeout", f"Nothing was sent for {idle_s:g} s.")
