"""A phone call from `duplex test`, which needs what a carrier is never sent: the words, turns and tool calls."""

from typing import Any

from duplex.commands import SendText
from duplex.errors import DuplexError
from duplex.events import ClientEvent, WireEvent
from duplex.options import check_session_options
from duplex.streaming import wire
from duplex_server.protocols.base import Actions
from duplex_server.protocols.twilio.protocol import TwilioProtocol


class TestedProtocol(TwilioProtocol):
    """The events of /v1/duplex go along with Twilio's messages. To the agent, it is a phone call like any other."""

    def start(self, message: Any) -> None:
        super().start(message)
        if self.request:
            options = check_session_options(wire.typed(message["start"].get("options", {}), dict[str, Any]))
            self.request = self.request._replace(options=options | self.request.options, is_test=True)

    def receive(self, message: dict[str, Any]) -> Actions:
        if message["event"] == "text":
            self._typed.append(wire.typed(message.get("text"), SendText))
        yield from super().receive(message)

    def take_event(self, event: ClientEvent) -> None:
        super().take_event(event)
        if isinstance(event, WireEvent):
            self.outgoing.append(wire.encode_event(event, "s16"))

    def end(self, error: DuplexError | None) -> None:
        super().end(error)
        if error:
            self.outgoing.append(wire.fatal(error))
