"""/v1/realtime, OpenAI's Realtime protocol."""

from duplex_server.realtime.route import PATH, fatal, serve_realtime

__all__ = ["PATH", "fatal", "serve_realtime"]
