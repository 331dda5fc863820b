"""/v1/realtime, OpenAI's Realtime protocol."""

from duplex_server.protocols.realtime.route import PATH, PROTOCOL, open_call, preview

__all__ = ["PATH", "PROTOCOL", "open_call", "preview"]
