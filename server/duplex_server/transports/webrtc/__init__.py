"""WebRTC for the Realtime and Live protocols, and the client secrets that pages call with."""

from duplex_server.transports.webrtc.routes import Routes

__all__ = ["Routes"]
