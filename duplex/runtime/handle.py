"""A session's link to a call in this process. It runs on the event loop."""

import asyncio
import dataclasses
import time
from typing import Any

import numpy as np

from duplex.commands import AwaitReply, Barrier, Clear, Command, Commit, Configure, End, Interrupt, Played, Update
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent, ErrorEvent, WarningEvent
from duplex.frames import FRAME_MS, SAMPLE_RATE, Pcm
from duplex.options import SessionOptions
from duplex.runtime.mailbox import Channel
from duplex.runtime.recorder import Recorder
from duplex.runtime.thread import Runtime
from duplex.streaming.buffers import INBOX_ITEMS, PATIENT_EVENTS, Outbox
from duplex.streaming.link import Link
from duplex.streaming.pacing import Frame
from duplex.streaming.pcm import Framer
from duplex.streaming.resample import Resampler
from duplex.system.share import in_thread
from duplex.turns.inputs import Item

SPARE_ITEMS = 32  # room for commands in an inbox that audio has filled


class LocalLink(Link):
    """`options` have been checked. A server passes its own limits, as its clients have buffers of their own."""

    def __init__(
        self,
        runtime: Runtime,
        options: dict[str, Any],
        max_events: int = PATIENT_EVENTS,
        max_items: int = INBOX_ITEMS,
        call_id: str = "",
        recorder: Recorder | None = None,
    ) -> None:
        info = runtime.model.info
        self.options = SessionOptions(**options).resolved(info.modes[0])
        if self.options.mode not in info.modes:
            raise DuplexError("invalid_option", f"{info.name} runs only in {info.modes[0]} mode.")
        info.require_adapter(self.options.lora)
        if self.options.codes and not info.has_codes:
            raise DuplexError("invalid_option", f"codes needs a model that speaks in tokens, and {info.name} does not.")
        super().__init__(Outbox(max_events, self.options.realtime))
        self.channel = Channel(self.options, self.outbox, runtime.wake, call_id)
        self.id = self.channel.id
        self._runtime, self._max_items, self._recorder = runtime, max_items, recorder
        self._framer = Framer(self.options.input_rate)
        self._resampler = Resampler(SAMPLE_RATE, self.options.output_rate)
        self._frames = 0
        self._warned: set[str] = set()
        self._updating = asyncio.Lock()
        self._ended = self._warned_of_samples = self._resampling = False

    async def open(self) -> None:
        runtime = self._runtime
        if error := runtime.refusal(self.options.mode):  # before any work on the persona; the worker has the last word
            runtime.worker.stats.refusals += error.code == "server_full"
            raise error
        runtime.connecting += 1
        try:
            await self._accept(self.options)
            self.channel.persona = await self._prepare(self.options)
        finally:
            runtime.connecting -= 1
        if self._recorder:
            self._recorder.record(self.channel, runtime.model.info)
        runtime.submit(self.channel)
        await self.outbox.changed.wait_until(lambda: self.channel.ready or self.outbox.closed)
        if not self.channel.ready:
            self.raise_if_closed()

    async def _accept(self, options: SessionOptions) -> None:
        """Get ready for these options, or raise."""
        await self._prepare_speech(self.channel.for_speech(options))

    async def follow_language(self, language: str) -> None:
        """The user was heard to speak it."""
        if self.options.language in (None, "auto"):
            await self._prepare_speech(dataclasses.replace(self.options, language=language))
        self.channel.heard_language = language

    async def _prepare_speech(self, options: SessionOptions) -> None:
        if options.language not in (None, "auto") or options.speed != 1 or options.pronounce:
            self.warn_once(await in_thread(lambda: self._runtime.model.prepare_speech(options)))

    def warn_once(self, warnings: list[WarningEvent]) -> None:
        for warning in warnings:
            if warning.message not in self._warned:
                self._warned = {warning.message, *list(self._warned)[:16]}
                self.outbox.put(warning)

    async def _prepare(self, options: SessionOptions) -> Any:
        model = self._runtime.model
        if options.prompt and not model.info.takes_prompt:
            self.outbox.put(WarningEvent(code="prompt_ignored", message=f"{model.info.name} takes no prompt."))
        return await in_thread(lambda: model.prepare(options.prompt, options.voice), self._abandoned)

    def _abandoned(self) -> bool:
        """Nothing reads a caller's socket while its call is opening."""
        share = self.channel.share
        return self.outbox.closed or bool(share and share.hung_up.is_set() and not self.channel.ready)

    async def send(self, pcm: Pcm, in_range: bool = False) -> None:
        """Samples that were integers are known to be `in_range`."""
        self._require_input()
        if not in_range and not np.abs(pcm).max(initial=0) <= 1:  # true of NaN too
            pcm = self._repaired(pcm)
        second = self.options.input_rate
        for piece in np.split(pcm, range(second, len(pcm), second)) if len(pcm) > second else [pcm]:
            await self._put_frames(self._framer.push(piece))

    def _repaired(self, pcm: Pcm) -> Pcm:
        if not self._warned_of_samples and not np.isfinite(pcm).all():
            message = "Samples that are not finite were replaced with silence."
            self.outbox.put(WarningEvent(code="invalid_samples", message=message))
            self._warned_of_samples = True
        return np.nan_to_num(pcm, posinf=0, neginf=0).clip(-1, 1)

    async def command(self, command: Command) -> None:
        if not isinstance(command, Interrupt | Played | Barrier | AwaitReply):
            self._require_input()
        if isinstance(command, Commit | Clear | End) or (isinstance(command, AwaitReply) and not self.options.realtime):
            rest = self._framer.flush()
            await self._put_frames([] if isinstance(command, Clear) else rest)
        self._ended |= isinstance(command, End)
        if not isinstance(command, Update):
            return await self._put(command, self._max_items + SPARE_ITEMS)
        try:
            await self.update(command.options)
        except DuplexError as error:
            await self.report(error)

    async def update(self, changes: dict[str, Any]) -> None:
        """All of `changes`, or none and an exception."""
        async with self._updating:  # a caller and a server's agent may both be at it
            await self._update(changes)

    async def _update(self, changes: dict[str, Any]) -> None:
        options = dataclasses.replace(self.options, **changes).resolved(self._runtime.model.info.modes[0])
        if options.voice != self.options.voice and self.channel.agent_has_spoken:
            raise DuplexError("voice_locked", "The voice cannot change once the agent has spoken.")
        await self._accept(options)
        same_persona = (options.prompt, options.voice) == (self.options.prompt, self.options.voice)
        persona = None if same_persona else await self._prepare(options)
        self.options = self.channel.options = options
        await self._put(Configure(options, persona), self._max_items + SPARE_ITEMS)

    async def report(self, error: DuplexError) -> None:
        """Tell the client that a request failed and the call goes on."""
        await self.outbox.changed.wait_until(lambda: not self.outbox.full or self.outbox.closed)
        self.raise_if_closed()
        self.outbox.put(ErrorEvent(code=error.code, message=error.message))

    def _require_input(self) -> None:
        self.raise_if_closed()
        if self._ended:
            raise DuplexError("input_ended", "The input has ended, so the session takes no more.")

    async def _put_frames(self, frames: list[Pcm]) -> None:
        for pcm in frames:
            if len(self.channel.inbox) >= self._max_items:
                await self.wait_for_room(self._max_items)
            self.channel.inbox.put(Frame(pcm, time.monotonic(), self._frames))
            self._frames += 1

    async def _put(self, item: Item, limit: int) -> None:
        await self.wait_for_room(limit)
        self.channel.inbox.put(item)

    async def wait_for_room(self, limit: int) -> None:
        await self.channel.inbox.changed.wait_until(lambda: len(self.channel.inbox) < limit or self.outbox.closed)
        self.raise_if_closed()

    async def receive(self) -> ClientEvent | None:
        event = await super().receive()
        if not isinstance(event, AudioEvent) or self.options.output_rate == SAMPLE_RATE:
            return event
        pcm = self._resampler.push(event.pcm)
        if not self._resampling:  # make up what the resampler holds back, so that every frame is 80 ms
            pcm = np.pad(pcm, (max(0, self.options.output_rate * FRAME_MS // 1000 - len(pcm)), 0))
            self._resampling = True
        return dataclasses.replace(event, pcm=pcm)

    async def close(self) -> None:
        self.channel.close()
        self._runtime.wake()
