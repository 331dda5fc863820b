"""The way in for every route: admits a call, has the server's agent answer it, and logs why it ended."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, NamedTuple

from duplex import DuplexError, Engine
from duplex.commands import ResponseSettings
from duplex.engine import runtime_of
from duplex.models.base import ModelInfo
from duplex.options import SessionOptions
from duplex.runtime.handle import CallHandle
from duplex.runtime.mailbox import new_call_id
from duplex.runtime.rights import Rights
from duplex.scheduler.admission import Room, tightest
from duplex.streaming.buffers import INBOX_ITEMS
from duplex.streaming.resample import import_av
from duplex.streaming.twilio import without_phone_fields
from duplex.system.share import Shares
from duplex_server.agents import AgentFunction, AgentRun, IncomingCall, Transfer, load_agent
from duplex_server.settings import Settings
from duplex_server.siblings import Siblings

MAX_EVENTS = 750  # that wait for a caller: 30 s or more of output

log = logging.getLogger("duplex")


class HungUp(Exception):
    """The caller has gone."""


class Caller(NamedTuple):
    """Who is calling, as far as their route could tell."""

    trusted: bool = False
    identity: Mapping[str, str] = {}  # what a secret's maker or a signed webhook says of them


class CallRequest(NamedTuple):
    """What a protocol asks for."""

    protocol: str  # as an agent knows it
    route: str
    options: dict[str, Any]  # the caller's, checked
    fixed: tuple[str, ...] = ()  # options that the protocol depends on, so an agent may not change them
    transfer: Transfer | None = None
    max_items: int = INBOX_ITEMS
    granted: Mapping[str, Any] = {}  # options from the route itself, a secret's maker or a signed webhook
    settings: ResponseSettings = ResponseSettings()  # likewise
    is_test: bool = False  # a trusted caller is playing a guest, so it is sent every event whole


class Gateway:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        agent: AgentFunction | str | None = None,
        siblings: Siblings | None = None,
    ) -> None:
        self.runtime, self.settings = runtime_of(engine), settings
        agent = agent or self.runtime.options.agent
        self.agent = load_agent(agent) if agent else None
        self.agents: set[asyncio.Task[None]] = set()  # their coroutines, which may run on after their calls
        self.siblings = siblings or Siblings(secrets.token_hex(8))
        self.name = self.siblings.name  # a load balancer learns it, to send a resumed call back here
        self.shares = Shares(self.runtime.has_other_live_calls)
        self.draining = False
        self.connections = 0
        self.refusals: Counter[str] = Counter(server_full=0)  # before a call began
        self.resumable: dict[str, Any] = {}  # calls' transports, by their tokens

    async def warm_up(self) -> None:
        """Import and load now what a first caller would need, since that holds up every call."""
        import_av()
        self.runtime.model.warm_up()
        if not self.agent:  # one may turn out not to need the chat model
            await self.load_chat_model()

    # What it serves

    @property
    def info(self) -> ModelInfo:
        return self.runtime.info

    @property
    def transcribes(self) -> bool:
        return self.runtime.backends.always_transcribes

    @property
    def transcriber(self) -> str | None:
        return transcriber.name if (transcriber := self.runtime.backends.transcriber) else None

    @property
    def takes_tools(self) -> bool:
        """It is only known for sure after `load_chat_model`."""
        return bool((chat := self.runtime.backends.chat) and chat.supports_tools)

    async def load_chat_model(self) -> None:
        if chat := self.runtime.backends.chat:
            await chat.prepare()

    # Admission

    def room(self, options: dict[str, Any] | None = None) -> Room:
        """For one more connection, with a call that has these options. Without them, one that needs all it could."""
        if self.draining:
            return Room(1, server_stopping())
        options = {"transcribe": self.transcribes} if options is None else options
        engine = self.runtime.room(SessionOptions(**options).resolved(self.info.modes[0]))
        return tightest(self._connection_room(), engine)

    def _connection_room(self, spare: int = 0) -> Room:
        limit = self.settings.max_connections
        return Room.counted(self.connections, limit + spare, f"it takes {limit} connections")

    def admit(self, options: dict[str, Any] | None) -> None:
        """Raise unless there is room. With None the connection resumes a call, whose old one counts until then."""
        room = self._connection_room(len(self.resumable)) if options is None else self.room(options)
        if room.refusal:
            raise room.refusal

    def count_refusal(self, error: DuplexError) -> None:
        self.refusals[error.code] += 1
        log.info("refused", extra={"fields": {"reason": error.code}})

    # A call

    @contextlib.asynccontextmanager
    async def call(
        self, caller: Caller, request: CallRequest, choose_playout: Callable[[SessionOptions], bool]
    ) -> AsyncIterator[CallHandle]:
        """An open call. It is `away` to begin with, so that a greeting waits until there is someone to hear it."""
        if self.draining:
            raise server_stopping()
        asked, granted, forged = dict(request.options), dict(request.granted), set[str]()
        if not caller.trusted and "metadata" in asked:
            asked["metadata"] = without_phone_fields(claimed := asked["metadata"])
            forged = {f"metadata.{name}" for name in claimed.keys() - asked["metadata"].keys()}
        if asked.get("transcribe") and self.transcribes:  # it asks only to be sent what is made anyway
            granted["transcribe"] = True
        incoming = IncomingCall(
            new_call_id(),
            request.protocol,
            asked | granted,
            caller.trusted,
            caller.identity,
            request.fixed,
            request.transfer,
        )
        async with AgentRun(self.agent, incoming, self.agents) as agent:
            chosen = granted | await agent.options()
            rights = Rights(caller.trusted or request.is_test, self.agent is not None, chosen, request.settings)
            allowed, overruled = rights.permit_options(asked, self.runtime.resolve(chosen))
            limits = {"max_events": MAX_EVENTS, "max_items": request.max_items}
            call = CallHandle(self.runtime, chosen | allowed, call_id=incoming.id, rights=rights, **limits)
            call.warn_of_overruled(overruled | forged)
            call.set_away(True)
            agent.attach(call)
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback(call.close)
                stack.enter_context(_logged(call, request.route))
                await call.open(paced=choose_playout(call.options))
                agent.connected()
                yield call


def server_stopping() -> DuplexError:
    return DuplexError("server_stopping", "This server is shutting down. Try again.", retry_after=1)


@contextlib.contextmanager
def _logged(call: CallHandle, route: str) -> Iterator[None]:
    """The log gets codes only: messages can quote a caller."""
    fields = {"session": call.id, "route": route, "mode": call.options.mode}
    log.info("call started", extra={"fields": fields})
    started, reason = time.monotonic(), "finished"
    try:
        yield
    except HungUp:
        reason = reason if call.closed else "hung_up"
        raise
    except BaseException as error:
        reason = error.code if isinstance(error, DuplexError) else "internal_error"
        raise
    finally:
        seconds = round(time.monotonic() - started, 1)
        log.info("call ended", extra={"fields": {**fields, "reason": reason, "seconds": seconds}})
