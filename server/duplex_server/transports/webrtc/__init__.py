"""A WebRTC connection, on aiortc."""
