"""A call with two ends in a test's hands: the app that directs the agent, and the caller."""

import asyncio
import contextlib
from types import SimpleNamespace

import uvicorn

from duplex import DuplexSession
from duplex.commands import AwaitReply, PressKey
from tests.agent.test_tools import with_chat
from tests.support.conversation import of_type
from tests.support.server import eventually, serving


class Caller:
    def __init__(self, session, call):
        self.session, self.events, self._call = session, [], call

    async def read(self):
        async for event in self.session:
            self.events.append(event)

    def turns(self, kind):
        return [event for event in of_type(self.events, "turn") if event.kind == kind]

    @property
    def heard(self):
        return [event.text for event in of_type(self.events, "transcript") if event.role == "agent"]

    async def hears(self, text):
        """Until that is the end of the agent's latest turn. An offline call runs on meanwhile, as for `reply`."""
        while not ((heard := self.heard) and heard[-1].endswith(text)):
            await self.session._link.command(AwaitReply(len(heard)))
            await eventually(lambda heard=heard: self.heard != heard)

    async def answers(self, *texts):
        """Each is typed when one more of the agent's turns has ended."""
        turns = len(self.heard)
        for count, text in enumerate(texts, turns + 1):
            await eventually(lambda count=count: len(self.heard) >= count)
            await self.session.send_text(text)

    def press(self, keys):
        for key in keys:
            self._call().mailbox.inbox.put(PressKey(key))


@contextlib.asynccontextmanager
async def directed(app_is, rules=None, realtime=True, **options):
    """The app is "local", "remote", or a server's "agent". In the first two it shares its session with the caller."""
    engine, answered = with_chat(rules or {}), asyncio.Queue()

    async def agent(call):
        async with call.answer(**options) as session:
            answered.put_nowait(session)
            async for _ in session:
                pass

    async with contextlib.AsyncExitStack() as stack:
        if app_is == "local":
            session = (await stack.enter_async_context(engine)).session(realtime=realtime, **options)
        elif app_is == "remote":
            session = DuplexSession.connect(stack.enter_context(serving(engine)).url, realtime=realtime, **options)
        else:  # on this event loop, since the test uses the agent's session
            url = await stack.enter_async_context(on_this_loop(engine.asgi(agent=agent)))
            session = DuplexSession.connect(url, realtime=realtime)
        await stack.enter_async_context(session)
        caller = Caller(session, lambda: next(iter(engine.runtime.worker.calls.values())))
        reading = asyncio.create_task(caller.read())
        stack.callback(reading.cancel)
        app = await answered.get() if app_is == "agent" else session
        yield SimpleNamespace(app=app, caller=caller, chat=engine.chat, engine=engine)


@contextlib.asynccontextmanager
async def on_this_loop(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
    running = asyncio.create_task(server.serve())
    await eventually(lambda: server.started)
    try:
        yield f"ws://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        await running
