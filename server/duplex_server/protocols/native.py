"""/v1/duplex, our own protocol: JSON for commands and events, and binary audio, in the format of `wire`."""

import json
from collections.abc import Mapping
from typing import Any

from duplex.commands import Request
from duplex.errors import DuplexError
from duplex.events import ClientEvent, ErrorEvent, Finished, TurnEvent, WireEvent, public_fields
from duplex.streaming import wire
from duplex.streaming.buffers import INBOX_ITEMS
from duplex_server.gateway import Caller, CallRequest, Gateway
from duplex_server.protocols.base import Actions, Message, Protocol
from duplex_server.reading import pieces

# Acks stop at INBOX_ITEMS. This leaves room for a client's whole window beyond that, so the socket is always read.
MAX_ITEMS = INBOX_ITEMS + wire.WINDOW_MESSAGES + 128


class NativeProtocol(Protocol):
    waits_for_start = "briefly"
    opening: wire.Start | wire.Resume

    def __init__(self, gateway: Gateway, caller: Caller, query: Mapping[str, str]) -> None:
        super().__init__(gateway, caller)
        self._query = query
        self._requests: set[str] = set()  # its own, as opposed to an agent's

    def expected_options(self) -> dict[str, Any] | None:
        """Options come after the handshake. With no hint in the URL, assume what is easiest to admit."""
        if "worker" in self._query:  # only a resume names one
            return None
        hint = self._query.get("mode")
        return {} if hint == "default" else {"mode": "duplex" if hint == "duplex" else "turn"}

    def is_json(self, data: str | bytes) -> bool:
        return isinstance(data, str)

    def start(self, message: Message | None) -> None:
        self.opening = wire.decode_opening(message if isinstance(message, dict) else {"type": "audio"})
        options = self.opening.options if isinstance(self.opening, wire.Start) else {}
        self.request = CallRequest("duplex", wire.PATH, options, max_items=MAX_ITEMS)

    def begin(self) -> None:
        assert isinstance(self.opening, wire.Start)
        self._encoding = self.opening.encoding
        self._bytes_per_s = wire.sample_bytes(self._encoding) * self.call.options.input_rate

    def receive(self, message: dict[str, Any] | bytes) -> Actions:
        if isinstance(message, dict):
            if isinstance(command := wire.decode_command(message), Request):
                self._requests.add(command.id)
            yield command
            return
        wire.check_whole_samples(message, self._encoding)
        for piece in pieces(message, self._bytes_per_s):
            yield wire.decode_pcm(piece, self._encoding)

    def refuse(self, error: DuplexError, message: Message | None) -> Actions:
        yield ErrorEvent(code=error.code, message=error.message)

    def take_event(self, event: ClientEvent) -> None:
        if isinstance(event, Finished):
            if event.id not in self._requests:
                return
            self._requests.remove(event.id)
        if isinstance(event, TurnEvent) and self.call.options.realtime:
            # A client cannot place `at_ms` on its own clock, since that also counts silence that the engine made up.
            ago_ms = self.call.input_ms - event._input_ms
            self.outgoing.append(json.dumps(public_fields(event) | {"ago_ms": ago_ms}))
        elif isinstance(event, WireEvent):
            self.outgoing.append(wire.encode_event(event, self._encoding))

    def finish(self) -> None:
        self.outgoing.append(wire.message("done"))

    def end(self, error: DuplexError | None) -> None:
        if error:
            self.outgoing.append(wire.fatal(error))
