"""What a server or a command needs of an engine and its sessions, beyond what an app gets."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from duplex.agent.link import AgentLink
from duplex.agent.responder import Responder
from duplex.backends.llm.base import Chat
from duplex.commands import Barrier, Clear, Command, End, Played, ToolResult, Update, WireCommand
from duplex.core.stats import Snapshot
from duplex.engine import Engine
from duplex.errors import DuplexError
from duplex.events import ClientEvent, WarningEvent
from duplex.frames import Pcm
from duplex.models.base import ModelInfo
from duplex.options import Mode, SessionOptions
from duplex.runtime.mailbox import new_call_id as new_call_id
from duplex.session import DuplexSession
from duplex.streaming.resample import import_av
from duplex.system.process import ModelProcess
from duplex.system.share import Share


class HostedSession(DuplexSession):
    """A session on behalf of a remote caller, whose commands arrive as values and whose socket may drop."""

    _link: AgentLink

    def __init__(self, link: AgentLink, locked: Iterable[str] = ()) -> None:
        super().__init__(link)
        self.locked = set(locked)  # options that the server's agent has set, and that its caller cannot change
        self._hanging_up = False

    @property
    def options(self) -> SessionOptions:
        return self._link.options

    @property
    def backlog(self) -> int:
        """Frames and commands that the call has not dealt with."""
        return len(self._link.channel.inbox)

    @property
    def closed(self) -> bool:
        return self._link.outbox.closed

    @property
    def hanging_up(self) -> bool:
        return self._hanging_up

    async def receive(self) -> ClientEvent | None:
        return await self._link.receive()

    async def send(self, pcm: Pcm, in_range: bool = False) -> None:
        """Mono samples. The caller's own protocol keeps them in order."""
        if not self._hanging_up:
            await self._link.send(pcm, in_range)

    async def submit(self, command: Command) -> None:
        """A command of the caller's."""
        if isinstance(command, Update):
            command = Update(self._unlocked(command.options))
        if not self._hanging_up or isinstance(command, Played | ToolResult | Barrier):
            await self._link.command(command)

    async def configure(self, options: dict[str, Any]) -> None:
        """Like `update`, but a refusal is raised, and not sent as an event."""
        await self._link.update(self._unlocked(options))

    def _unlocked(self, options: dict[str, Any]) -> dict[str, Any]:
        if overruled := [name for name in self.locked & options.keys() if options[name] != getattr(self.options, name)]:
            message = f"The server's agent has set these, so they stay as they are: {', '.join(sorted(overruled))}."
            self._link.warn_once([WarningEvent(code="option_overruled", message=message)])
        return {name: value for name, value in options.items() if name not in self.locked}

    def warn_of_overruled(self, asked: dict[str, Any]) -> None:
        """Tell the caller which of the options that it opened with are not in force."""
        self._unlocked(asked)

    @property
    def responder(self) -> Responder | None:
        return self._link.responder

    # For a server's agent

    def observe(self, observer: Callable[[ClientEvent], None]) -> None:
        self._link.outbox.observers.append(observer)

    async def direct(self, command: WireCommand) -> None:
        """A command of the agent's."""
        self.raise_if_closed()
        if isinstance(command, Update):
            await self._link.update(command.options)
            self.locked |= command.options.keys()
        elif isinstance(command, End):
            await self.hang_up(None)
        else:
            try:
                await self._link.command(command)
            except DuplexError as error:
                raise DuplexError("session_closed", error.message) if error.code == "input_ended" else error from None

    async def hang_up(self, within_s: float | None) -> None:
        """Take no more from the caller, let the agent finish speaking, and end the call."""
        was_hanging_up, self._hanging_up = self._hanging_up, True
        with contextlib.suppress(DuplexError):  # it has ended already, or its caller has sent `end`
            if not was_hanging_up:
                await self._link.command(Clear())
                await self._link.command(End())
        if within_s is not None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._link.channel.closing.wait_until(lambda: self.closed), within_s)
            self._link.channel.close()

    def fail(self, error: DuplexError) -> None:
        self._link.channel.close(error)

    # For the caller's socket

    async def report(self, error: DuplexError) -> None:
        """Send an `error` event. If the call is over, raise what ended it."""
        await self._link.report(error)

    def raise_if_closed(self) -> None:
        self._link.raise_if_closed()

    def suspend(self, away: bool) -> None:
        self._link.channel.suspended = away

    async def backlog_below(self, count: int) -> None:
        await self._link.channel.inbox.changed.wait_until(lambda: self.backlog < count)

    async def failure(self) -> DuplexError:
        """Returns only if the call fails."""
        await self._link.channel.closing.wait_until(lambda: self._link.outbox.error)
        assert self._link.outbox.error
        return self._link.outbox.error


class Host:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def load(self) -> ModelInfo:
        """Before the event loop starts, on this thread, where Ctrl-C can stop a long download."""
        self.engine._load()
        return self.info

    @property
    def info(self) -> ModelInfo:
        return self.engine._runtime.model.info

    @property
    def transcribes(self) -> bool:
        return self.engine._running[1].always_transcribes

    @property
    def ends_turns_by(self) -> str:
        return self.engine._running[1].turn_model.ends_turns_by(self.transcribes)

    @property
    def failure(self) -> DuplexError | None:
        return self.engine._runtime.failure

    @property
    def processes(self) -> list[ModelProcess]:
        runtime, services = self.engine._running
        return [*runtime.model.processes, *services.processes]

    def fullness(self, mode: Mode) -> float:
        """From 0 with no calls to 1 when a call in this mode would be refused."""
        runtime, services = self.engine._running
        most = services.most_calls if self.transcribes and mode == "turn" else None
        return max(runtime.worker.scheduler.fullness(mode == "duplex"), services.calls / most if most else 0)

    def snapshot(self) -> Snapshot:
        return self.engine._runtime.worker.snapshot()

    def has_other_live_calls(self, share: Share) -> bool:
        calls = list(self.engine._runtime.worker.calls.values())
        return any(call.job.realtime and call.channel.share is not share for call in calls)

    def warm_up(self) -> None:
        """Import now what a caller's audio or voice would need, since an import holds up every call."""
        import_av()
        self.engine._runtime.model.warm_up()

    def refusal(self, mode: Mode) -> DuplexError | None:
        """Why a new call would be refused now."""
        runtime, services = self.engine._running
        return runtime.refusal(mode) or (services.refusal() if self.transcribes and mode == "turn" else None)

    @property
    def agent(self) -> Any:
        return self.engine._options.agent

    @property
    def transcriber(self) -> str | None:
        return self.engine._running[1].transcriber_name

    @property
    def chat(self) -> Chat | None:
        return self.engine._running[1].chat

    @property
    def entered(self) -> bool:
        return self.engine._entered

    def session(self, options: dict[str, Any], locked: Iterable[str] = (), **settings: Any) -> HostedSession:
        """`options` have been checked. `settings` are `LocalLink`'s: a server has its own limits."""
        return HostedSession(self.engine._link(options, **settings), locked)

    def report_cpu_time(self) -> None:
        """Call this often, on the server's event loop. Admission counts that thread's time as the calls'."""
        self.engine._runtime.loop_cpu_seconds = time.thread_time()

    def end_calls(self, error: DuplexError) -> None:
        """And take no more."""
        self.engine._runtime.fail(error)
