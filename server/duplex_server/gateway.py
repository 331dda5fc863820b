"""The way in for every protocol: admits a call, opens its session, and logs why it ended. It needs no socket."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from duplex import DuplexError, Engine
from duplex.hosting import Host, HostedSession, new_call_id
from duplex.options import Mode
from duplex.scheduler.admission import RETRY_AFTER_S
from duplex.streaming.buffers import INBOX_ITEMS
from duplex.system.share import Shares
from duplex_server.agents import AgentFunction, Answering, IncomingCall, Transfer, load_agent
from duplex_server.settings import Settings

PROTOCOLS = {
    "/v1/duplex": "duplex",
    "/api/chat": "moshi",
    "/v1/realtime": "realtime",
    "/v1/realtime/calls": "realtime",
    "/v1/live/sessions": "live",
    "/v1/twilio": "twilio",
}
MAX_EVENTS = 750  # that wait for a caller: 30 s or more of output

log = logging.getLogger("duplex")


class HungUp(Exception):
    """The caller has gone. `code` is the WebSocket's close code."""

    def __init__(self, code: int = 1006) -> None:
        self.code = code
        self.early = True  # before the call had finished


def _draining() -> DuplexError:
    return DuplexError("server_stopping", "This server is shutting down. Try again.", retry_after=1)


class Gateway:
    def __init__(self, engine: Engine, settings: Settings, agent: AgentFunction | str | None = None) -> None:
        self.host, self.settings = Host(engine), settings
        agent = agent or self.host.agent
        self.agent = load_agent(agent) if agent else None
        self.agents: set[asyncio.Task[None]] = set()  # their coroutines, which may run on after their calls
        self.name = secrets.token_hex(8)  # a load balancer learns it, to send a resumed call back here
        self.shares = Shares(self.host.has_other_live_calls)
        self.draining = False
        self.connections = 0
        self.refusals: Counter[str] = Counter()  # before a call began
        self.resumable: dict[str, Any] = {}  # calls, by their tokens

    async def warm_up(self) -> None:
        """Load the chat model before the first caller, unless an agent may turn out not to need it."""
        self.host.warm_up()
        if self.host.chat and not self.agent:
            await self.host.chat.prepare()

    def refusal(self, mode: Mode) -> DuplexError | None:
        """Why a new call would be turned away now."""
        return _draining() if self.draining else self.host.refusal(mode)

    def raise_if_draining(self) -> None:
        if self.draining:
            raise _draining()

    def admit(self, mode: Mode | None) -> None:
        """Raise unless there is room for a connection, and for its call if `mode` says that it brings a new one."""
        resuming = len(self.resumable) if mode is None else 0  # a call's old connection counts until it resumes
        if self.connections >= self.settings.max_connections + resuming:
            message = f"The server is full: it takes {self.settings.max_connections} connections."
            raise DuplexError("server_full", message, RETRY_AFTER_S)
        if mode and (error := self.refusal(mode)):
            raise error

    def check_ready(self) -> None:
        """Raise unless a new call would be admitted and served promptly."""
        self.admit(self.host.info.modes[0])
        awaited = [each for each in self.host.processes if each.essential or not each.hopeless]
        if roles := [each.role for each in awaited if each.recovering]:
            message = f"Restarting the {' and the '.join(roles)}. Calls are taken, and their replies may be late."
            raise DuplexError("recovering", message, RETRY_AFTER_S)

    @property
    def fullness(self) -> float:
        """By whichever limit is nearest."""
        sockets = self.connections / self.settings.max_connections
        return min(1, max(sockets, self.host.fullness(self.host.info.modes[0])))

    def count_refusal(self, error: DuplexError) -> None:
        self.refusals[error.code] += 1
        log.info("refused", extra={"fields": {"reason": error.code}})

    @contextlib.asynccontextmanager
    async def call(
        self,
        route: str,
        options: dict[str, Any],
        max_items: int = INBOX_ITEMS,
        fixed: tuple[str, ...] = (),
        transfer: Transfer | None = None,
    ) -> AsyncIterator[HostedSession]:
        """An open session. `fixed` names options that the route depends on, so an agent may not change them."""
        self.raise_if_draining()
        call_id = new_call_id()
        incoming = IncomingCall(call_id, PROTOCOLS.get(route, route), options, fixed, transfer)
        async with self._answered(incoming) as (answering, chosen):
            session = self.host.session(
                options | chosen, chosen, max_events=MAX_EVENTS, max_items=max_items, call_id=call_id
            )
            if answering:
                session.warn_of_overruled(options)
                answering.attach(session)
            async with _logged(session, route), session:
                if answering:
                    answering.connected()
                try:
                    yield session
                except HungUp as hung_up:
                    hung_up.early = not session.closed
                    raise

    @contextlib.asynccontextmanager
    async def _answered(self, call: IncomingCall) -> AsyncIterator[tuple[Answering | None, dict[str, Any]]]:
        """The agent's coroutine for this call, if the server has one, and the options that it chose."""
        if not self.agent:
            yield None, {}
            return
        answering, failure = Answering(self.agent, call), None
        self.agents.add(answering.task)
        answering.task.add_done_callback(self.agents.discard)
        try:
            yield answering, await answering.options()
        except DuplexError as error:
            if (failure := error).code == "refused":
                self.count_refusal(error)
            raise
        finally:
            answering.ended(failure)


@contextlib.asynccontextmanager
async def _logged(session: HostedSession, route: str) -> AsyncIterator[None]:
    """The log gets codes only: messages can quote a caller."""
    fields = {"session": session.id, "route": route, "mode": session.options.mode}
    log.info("call started", extra={"fields": fields})
    started, reason = time.monotonic(), "finished"
    try:
        yield
    except HungUp as hung_up:
        reason = "hung_up" if hung_up.early else reason
        raise
    except BaseException as error:
        reason = error.code if isinstance(error, DuplexError) else "internal_error"
        raise
    finally:
        seconds = round(time.monotonic() - started, 1)
        log.info("call ended", extra={"fields": {**fields, "reason": reason, "seconds": seconds}})
