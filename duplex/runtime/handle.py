"""The one way in to a call, for an app's session and for every protocol. It runs on the event loop."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from duplex import commands
from duplex.agent.pipeline import Pipeline
from duplex.commands import CallerCommand, Command
from duplex.errors import DuplexError, call_failed
from duplex.events import AudioEvent, ClientEvent, ErrorEvent, Finished, WarningEvent
from duplex.frames import FRAME_MS, SAMPLE_RATE, Pcm
from duplex.options import SessionOptions, check_update
from duplex.runtime.call import Arrival
from duplex.runtime.mailbox import InputFrame, Mailbox, new_call_id
from duplex.runtime.recorder import Recording
from duplex.runtime.rights import Rights, beside
from duplex.streaming.buffers import INBOX_ITEMS, PATIENT_EVENTS, Outbox
from duplex.streaming.link import MAX_REQUESTS, Link
from duplex.streaming.pcm import Framer
from duplex.streaming.resample import SteadyResampler
from duplex.system.share import current_share, in_thread, metered
from duplex.tools import build_schemas

if TYPE_CHECKING:
    from duplex.agent.knowledge import Knowledge
    from duplex.runtime.runtime import Runtime

SPARE_ITEMS = 32  # room for commands in an inbox that audio has filled
MAX_ID_CHARS = 64
KEPT_WARNINGS = 16  # so that none of them is repeated
ABOUT_OUTPUT = (commands.Played, commands.ToolResult, commands.Barrier)  # so still wanted once the input has ended


class CallHandle(Link):
    """It owns the call's options. Commands come by a method for each sender, since their rights differ.

    `options` have been checked, and permitted. A server passes its own limits, since its clients have buffers too.
    """

    def __init__(
        self,
        runtime: "Runtime",
        options: dict[str, Any],
        *,
        call_id: str = "",
        rights: Rights | None = None,
        max_events: int = PATIENT_EVENTS,
        max_items: int = INBOX_ITEMS,
    ) -> None:
        resolved = runtime.resolve(options)
        super().__init__(Outbox(max_events, resolved.realtime), resolved)
        self.id = call_id or new_call_id()
        self.setup = runtime.setup(self.options)
        self.hanging_up = False
        self._runtime, self._max_items, self._rights = runtime, max_items, rights or Rights()
        self._runner = runtime.runner
        self.outbox.observers.append(runtime.count_failure)
        self._mailbox = Mailbox(self.id, self.outbox, self._runner.wake)
        self._share, self._temperature = current_share(), options.get("text_temperature")
        self._pipeline: Pipeline | None = None
        self._pipeline_task: asyncio.Task[None] | None = None
        self._place = contextlib.ExitStack()  # what admission has counted
        self._framer = Framer(self.options.input_rate)
        self._resampler = SteadyResampler(SAMPLE_RATE, self.options.output_rate)
        self._frames = 0
        self._warned: list[str] = []
        self._updating = asyncio.Lock()
        self._input_ended = False

    # Opening and closing

    async def open(self, paced: bool = False) -> None:
        """`paced` says that its transport will report what it has played, with `Playing`."""
        runtime, mailbox = self._runtime, self._mailbox
        if self.setup.transcribed and not runtime.backends.transcriber:
            await asyncio.to_thread(runtime.backends.load_transcriber)
        self._place.enter_context(runtime.admitted(self.options))
        runtime.connecting += 1
        try:
            await self._get_ready_for(self.options)
            knowledge = await self._open_knowledge(self.options)
            persona = await self._prepare_persona(self.options)
        finally:
            runtime.connecting -= 1

        setup = self.setup = self.setup._replace(paced=paced)
        if setup.transcribed or setup.capabilities.intonation:
            self._pipeline = Pipeline(self, setup, runtime.backends, runtime.tools, self._temperature)
            self._pipeline.lookup.use(self.options.knowledge, knowledge)
            mailbox.agent_events = self._pipeline.events
            self._pipeline_task = asyncio.create_task(metered(self._run_pipeline(self._pipeline)))
        recorder = runtime.recorder if setup.recorded else None
        recording = Recording(recorder, self.id, self.options, runtime.info, self.outbox) if recorder else None
        listener = self._place.enter_context(runtime.watching(self, recording))
        self._runner.submit(
            Arrival(mailbox, self.options, persona, setup, listener, self._share, runtime.is_recovering)
        )
        await self.outbox.changed.wait_until(lambda: mailbox.ready or self.closed)
        if not mailbox.ready:
            self.raise_if_closed()
        elif recorder and recording:
            recorder.add(recording)

    async def _run_pipeline(self, pipeline: Pipeline) -> None:
        self._mailbox.close(None if await pipeline.run() else call_failed(self.id))

    async def close(self) -> None:
        self.end(None)
        self._place.close()
        if task := self._pipeline_task:
            task.cancel()
            await asyncio.wait([task])

    def end(self, error: DuplexError | None) -> None:
        """At once, whatever is being said."""
        self._mailbox.close(error)
        self._runner.wake()

    @property
    def closed(self) -> bool:
        return self.outbox.closed

    async def wait_closed(self) -> None:
        await self._mailbox.closing.wait_until(lambda: self.closed)

    async def failure(self) -> DuplexError:
        """Returns only if the call fails."""
        await self._mailbox.closing.wait_until(lambda: self.outbox.error)
        assert self.outbox.error
        return self.outbox.error

    @property
    def away(self) -> bool:
        """Its caller has not connected yet, or has dropped and may come back."""
        return self._mailbox.away

    def set_away(self, away: bool) -> None:
        """The call stands still meanwhile, so that its caller misses nothing and does not come back to stale audio."""
        self._mailbox.away = away
        self._runner.wake()

    # Commands

    async def from_caller(self, command: CallerCommand) -> CallerCommand | None:
        """Returns as much of it as the caller may ask. An `Update` that fails raises."""
        allowed, overruled = self._rights.permit(command, self.options, self._runtime.tools.tools)
        self.warn_of_overruled(overruled)
        message = f"This caller may not send {type(command).__name__} now, so it had no effect."
        if isinstance(command, commands.Request) and (not allowed or self._input_ended or self.hanging_up):
            await self._tell_when_read(Finished(command.id, None, error=message, code="not_allowed"))
        elif not (allowed or overruled):
            await self._tell_when_read(WarningEvent(code="not_allowed", message=message))
        elif allowed and (not self.hanging_up or isinstance(allowed, ABOUT_OUTPUT)):
            await self._obey(allowed)
        return allowed

    def warn_of_overruled(self, names: set[str]) -> None:
        if names:
            message = f"These are not this caller's to set, so they stay as they are: {', '.join(sorted(names))}."
            self._warn_once(WarningEvent(code="option_overruled", message=message))

    async def from_server_agent(self, command: CallerCommand) -> None:
        """What it sets, the caller can no longer change."""
        if self.away and not isinstance(command, commands.HangUp):
            await self.wait_for_room(self._max_items)
        if isinstance(command, commands.Update) and "tools" in command.options and self.options.client_tools:
            tools = beside(command.options["tools"], [tool for tool in self.options.tools if not tool.invoke])
            command = commands.Update(command.options | {"tools": tools})
        if isinstance(command, commands.BeginPrivate | commands.EndPrivate):
            self._rights.agents_blocks += 1 if isinstance(command, commands.BeginPrivate) else -1
        await self._obey(command)
        if isinstance(command, commands.Update):
            self._rights.locked |= command.options.keys()

    async def command(self, command: CallerCommand) -> None:
        """An app's, in this process. As across a socket, an `Update` that fails gives an `error` event."""
        try:
            await self._obey(command)
        except DuplexError as error:
            if not isinstance(command, commands.Update):
                raise
            await self.report(error)

    async def _obey(self, command: CallerCommand) -> None:
        if isinstance(command, commands.HangUp):
            return await self._hang_up()
        if not isinstance(command, (*ABOUT_OUTPUT, commands.Interrupt, commands.AwaitReply, commands.EndPrivate)):
            self._require_input()
        if isinstance(command, commands.Update):
            async with self._updating:  # a caller and a server's agent may both be at it
                return await self._update(command.options)
        if isinstance(command, commands.Request):
            if problem := self._problem_with(command):
                return await self._refuse(command, problem)
            if not (isinstance(command, commands.Play) and command.loop):  # which only fills the time
                self.outbox.requests.setdefault(command.id, [])
        if self._pipeline and self._pipeline.intercept(command):
            return
        awaits_offline = isinstance(command, commands.AwaitReply) and not self.options.realtime
        if awaits_offline or isinstance(command, commands.Commit | commands.Clear | commands.End):
            rest = self._framer.flush()
            await self._put_frames([] if isinstance(command, commands.Clear) else rest)
        self._input_ended |= isinstance(command, commands.End)
        await self._put(command)

    def _problem_with(self, request: commands.Request) -> str | None:
        if len(self.outbox.requests) > MAX_REQUESTS or len(request.id) > MAX_ID_CHARS:
            return f"At most {MAX_REQUESTS} cues and questions can wait, each with a short id."
        if isinstance(request, commands.Ask) and not self.setup.transcribed:
            return "A question needs the caller's words. Open the call with transcribe=True."
        return None

    async def _refuse(self, request: commands.Request, problem: str) -> None:
        await self._tell_when_read(Finished(request.id, None, error=problem))
        await self.report(DuplexError("invalid_argument", problem))  # for an app that is not waiting

    async def _hang_up(self) -> None:
        was_hanging_up, self.hanging_up = self.hanging_up, True
        if not was_hanging_up:
            with contextlib.suppress(DuplexError):  # it has ended already, or its caller has sent `end`
                await self._obey(commands.Clear())
                await self._obey(commands.End())

    def _require_input(self) -> None:
        self.raise_if_closed()
        if self._input_ended:
            raise DuplexError("input_ended", "The input has ended, so the session takes no more.")

    async def _put(self, command: Command) -> None:
        if not self.away:  # then no room would come, and a caller can only be sending the few that open its call
            await self.wait_for_room(self._max_items + SPARE_ITEMS)
        self._mailbox.inbox.put(command)

    async def wait_for_room(self, items: int) -> None:
        """Until the call has fewer frames and commands than this to deal with."""
        inbox = self._mailbox.inbox
        await inbox.changed.wait_until(lambda: len(inbox) < items or self.closed)
        self.raise_if_closed()

    # Options

    async def _update(self, changes: dict[str, Any]) -> None:
        """All of `changes`, or none and an exception."""
        options = dataclasses.replace(self.options, **check_update(changes)).resolved(self._runtime.info.modes[0])
        await self._get_ready_for(options)
        knowledge = await self._open_knowledge(options) if "knowledge" in changes else None
        same_persona = (options.prompt, options.voice) == (self.options.prompt, self.options.voice)
        persona = None if same_persona else await self._prepare_persona(options)
        if self._pipeline:
            self._pipeline.lookup.use(options.knowledge, knowledge)
            if options.voice != self.options.voice:  # so that the answer to a tool that did this has the new one
                self._pipeline.make_way()
        self.options = options
        await self._put(commands.Configure(options, persona))

    async def _open_knowledge(self, options: SessionOptions) -> "Knowledge | None":
        return await asyncio.to_thread(self._runtime.libraries.open, options.knowledge) if options.knowledge else None

    async def _get_ready_for(self, options: SessionOptions) -> None:
        """Load what these options need, or raise."""
        backends = self._runtime.backends
        chat = backends.chat if self.setup.has_chat_model else None
        if chat and (options.auto_respond or options.greeting is True or options.tools):
            await chat.prepare()  # a call whose logic is all in the app never loads it
        if options.tools and not (chat and chat.supports_tools):
            why = "This call's chat model cannot use them" if chat else "This call began without one"
            message = f"Tools need a chat model that supports them, such as the default one. {why}."
            raise DuplexError("tools_unsupported", message)
        if (options.history or options.knowledge) and not (chat and options.mode == "turn"):
            raise DuplexError("invalid_option", "history and knowledge need a chat model, and turn mode.")
        await build_schemas(options.tools)
        if self.setup.transcribed and backends.transcriber:
            self._warn_once(*backends.transcriber.check(options.language, options.vocabulary))
        await self._prepare_speech(options.in_language(self._pipeline.language if self._pipeline else None))

    async def _prepare_speech(self, options: SessionOptions) -> None:
        if options.language not in (None, "auto") or options.speed != 1 or options.pronounce:
            self._warn_once(*await in_thread(lambda: self._runtime.model.prepare_speech(options)))

    async def _prepare_persona(self, options: SessionOptions) -> Any:
        def abandoned() -> bool:
            """Nothing reads a caller's socket while its call is opening."""
            return self.closed or bool(self._share and self._share.hung_up.is_set() and not self._mailbox.ready)

        if options.prompt and not (info := self._runtime.info).takes_prompt:
            self.tell(WarningEvent(code="prompt_ignored", message=f"{info.name} takes no prompt."))
        prompt = options.prompt
        while True:
            try:
                return await in_thread(functools.partial(self._runtime.model.prepare, prompt, options.voice), abandoned)
            except DuplexError as error:
                # A chat model that writes the answers has the whole prompt. The voice takes only its manner from it.
                only_speaks = self.setup.has_chat_model and options.mode == "turn"
                if not (error.code == "prompt_too_long" and only_speaks and prompt):
                    raise
                prompt = prompt[: len(prompt) // 2]

    # Audio

    async def send(self, pcm: Pcm) -> None:
        if self.hanging_up:
            return
        self._require_input()
        if not np.abs(pcm).max(initial=0) <= 1:  # true of NaN too
            if not np.isfinite(pcm).all():
                message = "Samples that are not finite were replaced with silence."
                self._warn_once(WarningEvent(code="invalid_samples", message=message))
            pcm = np.nan_to_num(pcm, posinf=0, neginf=0).clip(-1, 1)
        rate = self.options.input_rate
        for second in np.split(pcm, range(rate, len(pcm), rate)) if len(pcm) > rate else [pcm]:
            await self._put_frames(self._framer.push(second))  # a long recording is never resampled in one go

    @property
    def input_ms(self) -> int:
        """How much of the caller's audio it has been sent."""
        return self._frames * FRAME_MS

    async def _put_frames(self, frames: list[Pcm]) -> None:
        inbox = self._mailbox.inbox
        for pcm in frames:
            if len(inbox) >= self._max_items:
                await self.wait_for_room(self._max_items)
            inbox.put(InputFrame(pcm, time.monotonic(), self._frames))
            self._frames += 1

    async def receive(self) -> ClientEvent | None:
        event = await self.outbox.get()
        if event and not self._rights.trusted:
            event = self._rights.shown(event)
        if isinstance(event, AudioEvent) and self.options.output_rate != SAMPLE_RATE:
            return dataclasses.replace(event, pcm=self._resampler.push(event.pcm))
        return event

    def playing(self, position: commands.Playing) -> None:
        self._mailbox.inbox.put(position, urgent=False)

    # Events

    async def report(self, error: DuplexError | ErrorEvent) -> None:
        """Tell the client that a request failed and the call goes on. If the call is over, raise what ended it."""
        await self._tell_when_read(ErrorEvent(code=error.code, message=error.message))

    async def _tell_when_read(self, event: ClientEvent) -> None:
        await self.outbox.changed.wait_until(lambda: not self.outbox.full or self.closed or self.away)
        self.raise_if_closed()
        self.tell(event)

    def _warn_once(self, *warnings: WarningEvent) -> None:
        for warning in warnings:
            if warning.message not in self._warned:
                self._warned = [warning.message, *self._warned[:KEPT_WARNINGS]]
                self.tell(warning)

    # For the agent's pipeline, as an `AgentsCall`

    def tell(self, event: ClientEvent) -> None:
        self.outbox.put(event)

    def note(self, event: ClientEvent) -> None:
        self.outbox.show_observers(event)

    def instruct(self, command: Command) -> None:
        self._mailbox.inbox.put(command)

    async def follow_language(self, language: str) -> None:
        await self._prepare_speech(self.options.in_language(language))
        self.instruct(commands.HeardLanguage(language))
