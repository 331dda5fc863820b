"""A link to a call that has an agent beside it."""

import asyncio
from functools import partial
from typing import Any

from duplex.agent.pipeline import Pipeline
from duplex.agent.responder import Responder, Shared
from duplex.agent.turn_detector import LoneJudge
from duplex.backends.pool import Backends
from duplex.commands import AddMessage, Command, ToolResult
from duplex.errors import DuplexError
from duplex.options import SessionOptions
from duplex.runtime.handle import LocalLink
from duplex.runtime.thread import Runtime
from duplex.system.share import metered


class AgentLink(LocalLink):
    """A call that needs no transcripts, answers or tools gets no agent, and at most a judge."""

    def __init__(
        self, runtime: Runtime, services: Backends, shared: Shared, options: dict[str, Any], **settings: Any
    ) -> None:
        super().__init__(runtime, options, **settings)
        self.responder: Responder | None = None
        self._services, self._shared, self._temperature = services, shared, options.get("text_temperature")
        self._agent: asyncio.Task[None] | None = None
        self.channel.recovering = partial(_is_recovering, runtime, services)

    async def open(self) -> None:
        options, services = self.options, self._services
        chat = services.chat if options.mode == "turn" or options.tools or self._shared.tools else None
        self.channel.capabilities = services.turn_model.capabilities(transcribes=False)
        if chat or options.transcribe:
            await services.join()
            agent = Pipeline(self.channel, services, chat, self._shared)
            agent.on_language, self.responder = self.follow_language, agent.responder
            self._agent = asyncio.create_task(metered(agent.run()))
        elif self.channel.capabilities.intonation:
            self._agent = asyncio.create_task(LoneJudge(self.channel, services.turn_model).run())
        if self.responder:
            self.responder.temperature = self._temperature
        await super().open()

    async def _accept(self, options: SessionOptions) -> None:
        chat = self._services.chat if self.responder else None
        if chat and (options.auto_respond or options.greeting is True or options.tools):
            await chat.prepare()  # a call whose logic is all in the app never loads it
        if options.tools and not (chat and chat.supports_tools):
            why = "This call's chat model cannot use them" if chat else "This call began without one"
            raise DuplexError(
                "tools_unsupported", f"Tools need a chat model that supports them, as through llm_url. {why}."
            )
        if self.channel.follower_transcribes:
            self.warn_once(self._services.check_hearing(options))
        await super()._accept(options)

    async def command(self, command: Command) -> None:
        toolbox = self.responder.toolbox if self.responder else None
        match command:
            case ToolResult():  # not through the inbox, which an offline call stops taking while it awaits this
                if toolbox:
                    toolbox.take_result(command)
            case AddMessage(role="note") if toolbox and toolbox.running:  # nor this, or the result could overtake it
                toolbox.take_note(command)
            case _:
                await super().command(command)

    async def close(self) -> None:
        await super().close()
        agent, self._agent = self._agent, None
        if agent:
            self._services.calls -= self.channel.follower_transcribes
            agent.cancel()
            await asyncio.wait([agent])


def _is_recovering(runtime: Runtime, services: Backends) -> bool:
    return any(each.essential and each.recovering for each in (*runtime.model.processes, *services.processes))
