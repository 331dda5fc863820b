"""/v1/twilio: phone calls, through Twilio's voice webhook and its Media Streams."""

from functools import partial

from starlette.routing import BaseRoute, Route, WebSocketRoute

from duplex.streaming.twilio import PATH
from duplex_server.gateway import Gateway
from duplex_server.protocols.twilio.signatures import check_signature
from duplex_server.protocols.twilio.stream import serve_stream
from duplex_server.protocols.twilio.webhook import NextSteps, serve_webhook
from duplex_server.transports.websocket import Protocol, serve_socket

__all__ = ["PATH", "routes"]


def routes(gateway: Gateway) -> list[BaseRoute]:
    """A call's stream, and the request that follows it, have its id in their path so that a proxy can pair them."""
    next_steps = NextSteps()
    protocol = Protocol(
        partial(serve_stream, next_steps),
        fatal=lambda error: None,  # Twilio takes no message but audio, marks and `clear`
        mode=lambda socket, default: default,
        check=check_signature,
    )
    return [
        route
        for path in (PATH, f"{PATH}/", f"{PATH}/{{call_sid}}")
        for route in (
            Route(path, partial(serve_webhook, gateway, next_steps), methods=["GET", "POST"]),
            WebSocketRoute(path, partial(serve_socket, gateway, protocol)),
        )
    ]
