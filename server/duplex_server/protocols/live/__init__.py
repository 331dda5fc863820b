"""/v1/live/sessions, OpenAI's protocol for full-duplex speech."""

from duplex_server.protocols.live.call import LiveCall, open_call
from duplex_server.protocols.live.config import PATH, read_config
from duplex_server.protocols.live.route import PROTOCOL

__all__ = ["PATH", "PROTOCOL", "LiveCall", "open_call", "read_config"]
