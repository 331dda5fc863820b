"""What the agent's pipeline can do with its call."""

from typing import Protocol

from duplex.commands import Command
from duplex.events import ClientEvent
from duplex.options import SessionOptions
from duplex.tools import Caller


class AgentsCall(Caller, Protocol):
    id: str
    options: SessionOptions  # the latest that were accepted

    def tell(self, event: ClientEvent) -> None:
        """To the client."""

    def note(self, event: ClientEvent) -> None:
        """To the server's agent and the recording, for what the client knows already."""

    def instruct(self, command: Command) -> None:
        """To the conversation."""

    async def follow_language(self, language: str) -> None:
        """The user was heard to speak it, so have the voice do so too."""
