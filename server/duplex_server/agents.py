"""An app's own logic for the calls that a server takes: one coroutine for each."""

import asyncio
import contextlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from duplex.commands import AwaitPause, End, HangUp, WireCommand
from duplex.errors import DuplexError
from duplex.events import AudioEvent, ClientEvent, ToolEvent, ToolStarted
from duplex.frames import Pcm
from duplex.options import check_session_options, is_text
from duplex.runtime.handle import CallHandle
from duplex.session import DuplexSession
from duplex.streaming.buffers import PATIENT_EVENTS, Outbox
from duplex.streaming.link import Link, new_request_id
from duplex.system.failures import log_failure
from duplex.tools import being_cancelled, build_schemas

ANSWER_WITHIN_S = 30.0
GOODBYE_S = 120.0  # for the agent to finish speaking, once its logic has left the block
CLEAN_UP_S = 30.0  # for its logic to return, once the call is over
CALLERS_OWN = ("input_rate", "output_rate", "realtime")
# An agent that meets one of these has done nothing wrong.
CALL_WAS_OVER = ("session_closed", "server_full", "transfer_failed")

log = logging.getLogger("duplex")


class TransferRequest(NamedTuple):
    to: str
    caller_id: str | None
    brief: str | None
    come_back: bool
    last_words: Callable[[], Awaitable[None]]  # returns once the agent has said them


AgentFunction = Callable[["IncomingCall"], Awaitable[None]]
Transfer = Callable[[TransferRequest], asyncio.Future[bool | DuplexError]]  # a route's. It checks, and then begins


def load_agent(agent: AgentFunction | str) -> AgentFunction:
    """A function as it is, or the one that "FILE:NAME" names."""
    if not isinstance(agent, str):
        return agent
    file, _, name = agent.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(f"duplex_agent_{path.stem}", path) if path.is_file() else None
    if not (spec and spec.loader):
        raise DuplexError(
            "invalid_option",
            f"agent must be FILE:NAME, such as clinic.py:clinic, and {file or agent} is no Python file.",
        )
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours, as a script can
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # its own faults keep their tracebacks
    function: AgentFunction | None = getattr(module, name, None)
    if function is None or not (
        inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    ):
        raise DuplexError("invalid_option", f"{file} has no `async def {name}(call)`.")
    return function


class AgentLink(Link):
    """The agent's side of a call. It gets every event but the audio, which is the caller's, in a queue of its own."""

    def __init__(self, call: CallHandle) -> None:
        super().__init__(Outbox(PATIENT_EVENTS, live=False), call.options)
        self.id, self.call, self.calls_outbox = call.id, call, call.outbox
        self._tools_running, self._call_is_over = 0, False
        call.outbox.observers.append(self._take)

    def call_ended(self) -> None:
        """Its events end once each tool that has started has had its own."""
        self._call_is_over = True
        if not self._tools_running:
            self.outbox.close()

    def _take(self, event: ClientEvent) -> None:
        if not isinstance(event, AudioEvent):
            if self.outbox.full:  # logic that does not read must not stop the call
                self.outbox.take()
            self.outbox.put(event)
        if isinstance(event, ToolStarted | ToolEvent):
            self._tools_running += 1 if isinstance(event, ToolStarted) else -1
            if self._call_is_over:
                self.call_ended()

    async def open(self) -> None:
        """The server has opened the call."""

    async def send(self, pcm: Pcm) -> None:
        raise DuplexError("invalid_audio", "This call's audio comes from its caller. Use say or send_text.")

    async def command(self, command: WireCommand) -> None:
        self.raise_if_closed()
        self.call.raise_if_closed()
        try:
            await self.call.from_server_agent(HangUp() if isinstance(command, End) else command)
        except DuplexError as error:
            raise DuplexError("session_closed", error.message) if error.code == "input_ended" else error from None

    async def close(self) -> None:
        """`IncomingCall.answer` hangs up."""

    async def say_goodbye(self) -> None:
        await self.call.from_server_agent(HangUp())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.call.wait_closed(), GOODBYE_S)
        self.call.end(None)


class IncomingCall:
    """What an agent's coroutine is given. It must `answer`, or else the call is refused."""

    def __init__(
        self,
        call_id: str,
        protocol: str,
        options: Mapping[str, Any],
        trusted: bool,
        identity: Mapping[str, str],
        fixed: tuple[str, ...] = (),
        transfer: Transfer | None = None,
    ) -> None:
        self.id, self.protocol = call_id, protocol
        self.trusted, self.identity = trusted, dict(identity)
        self.options = dict(options)  # what the caller asked for
        self.metadata: dict[str, str] = dict(options.get("metadata", {}))
        self._fixed = (*CALLERS_OWN, *fixed)
        self._asked, self._transfer = dict(options), transfer
        loop = asyncio.get_running_loop()
        self._chosen: asyncio.Future[dict[str, Any] | DuplexError] = loop.create_future()
        self._opened: asyncio.Future[DuplexError | None] = loop.create_future()
        self._link: AgentLink | None = None
        self._over = False

    def refuse(self, message: str = "The call was refused.") -> None:
        """The caller is given `message`."""
        self._choose(DuplexError("refused", message))

    async def transfer(
        self, to: str, *, brief: str | None = None, come_back: bool = False, caller_id: str | None = None
    ) -> bool:
        """Put a phone caller through to a number or a sip: address, once the agent has finished speaking.

        Whoever answers hears `brief` first. With `come_back` it waits, and returns whether they were connected: if
        not, the call goes on, unless the caller has hung up. Without it, it returns True at once.
        """
        if not self._transfer:
            raise DuplexError("transfer_unsupported", "Only a phone call can be transferred. See call.protocol.")
        if self._chosen.done() and (not self._link or self._over):
            raise DuplexError("session_closed", "The call is over, so it cannot be transferred.")
        if brief is not None and not is_text(brief):
            raise DuplexError("invalid_argument", "A brief is text.")
        if come_back and not self._link:
            raise DuplexError("invalid_argument", "A caller can come back only to a call that has been answered.")
        result = self._transfer(TransferRequest(to, caller_id, brief, bool(come_back), self._last_words))
        if come_back:
            outcome = await asyncio.shield(result)  # a tool that times out does not stop the ringing
            if isinstance(outcome, DuplexError):
                raise outcome
            return outcome
        if self._link:
            # This does not wait for the end, since the call waits for a tool that transfers.
            await self._link.call.from_server_agent(HangUp())
        else:
            self._choose(DuplexError("transferred", "The call was transferred."))
        return True

    async def _last_words(self) -> None:
        assert self._link
        with contextlib.suppress(TimeoutError, DuplexError):
            await asyncio.wait_for(self._link.request(AwaitPause(new_request_id())), GOODBYE_S)

    @contextlib.asynccontextmanager
    async def answer(self, **options: Any) -> AsyncIterator[DuplexSession]:
        """These options win over the caller's. Leaving the block hangs up, once the agent has finished speaking."""
        options = check_session_options(options)
        for name in self._fixed:
            if name in options and options[name] != self._asked.get(name):
                raise DuplexError("invalid_option", f"On this route {name} is not the agent's to set.")
        await build_schemas(options.get("tools", ()))
        self._choose(options)
        if error := await asyncio.shield(self._opened):
            raise error
        link = self._link
        assert link
        async with DuplexSession(link) as session:
            yield session
        await link.say_goodbye()
        await link.outbox.changed.wait_until(lambda: link.outbox.closed)

    def _choose(self, choice: dict[str, Any] | DuplexError) -> None:
        if self._chosen.done():
            raise DuplexError(
                "session_closed", "The call has already been answered or refused, or its caller has left."
            )
        self._chosen.set_result(choice)


class AgentRun:
    """Runs the server's agent, if it has one, for the call that the block serves. `tasks` keeps it until it returns."""

    def __init__(self, agent: AgentFunction | None, call: IncomingCall, tasks: set[asyncio.Task[None]]) -> None:
        self._call = call
        self._task = asyncio.create_task(self._run(agent)) if agent else None
        if self._task:
            tasks.add(self._task)
            self._task.add_done_callback(tasks.discard)

    async def _run(self, agent: AgentFunction) -> None:
        call, outcome = self._call, DuplexError("refused", "The call was refused.")
        try:
            try:
                await agent(call)
            except DuplexError as error:
                if error.code not in CALL_WAS_OVER:
                    raise
            if call._link:  # an exception may have taken it out of the block, past the hang-up
                await call._link.say_goodbye()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            log_failure("The agent failed in session %s", call.id)
            outcome = DuplexError("agent_failed", f"The agent for session {call.id} failed. The server's log says why.")
            if call._link:
                call._link.call.end(outcome)
        finally:
            if not call._chosen.done():
                call._chosen.set_result(outcome)

    async def options(self) -> dict[str, Any]:
        """What the agent answers with. Raises if it refuses, fails or takes too long."""
        if not self._task:
            return {}
        try:
            choice = await asyncio.wait_for(self._call._chosen, ANSWER_WITHIN_S)
        except TimeoutError:
            log.error("The agent did not answer session %s within %g s", self._call.id, ANSWER_WITHIN_S)
            raise DuplexError("agent_failed", "The agent did not answer in time.") from None
        if isinstance(choice, DuplexError):
            raise choice
        return choice

    def attach(self, call: CallHandle) -> None:
        """Before the call opens, so that the agent misses no event."""
        self._call._link = AgentLink(call) if self._task else None

    def connected(self) -> None:
        self._call._opened.set_result(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """However a call that had connected ends, the agent's iteration just stops."""
        call, task = self._call, self._task
        call._over = True
        call._chosen.cancel()
        if not call._opened.done():
            call._opened.set_result(
                error if isinstance(error, DuplexError) else DuplexError("session_closed", "The caller hung up.")
            )
        if call._link:
            call._link.call_ended()
        if task and not task.done():
            limit = asyncio.create_task(self._cancel_when_overdue(task))
            task.add_done_callback(lambda task: limit.cancel())

    async def _cancel_when_overdue(self, task: asyncio.Task[None]) -> None:
        if link := self._call._link:
            await link.outbox.changed.wait_until(lambda: link.outbox.closed)
        await asyncio.sleep(CLEAN_UP_S)
        task.cancel()
