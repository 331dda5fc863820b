"""/v1/realtime, OpenAI's Realtime protocol."""

from duplex_server.realtime.route import PATH, PROTOCOL

__all__ = ["PATH", "PROTOCOL"]
