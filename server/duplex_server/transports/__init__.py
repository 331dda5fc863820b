"""What carries a call: a WebSocket, or a WebRTC connection."""
