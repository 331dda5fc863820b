"""The ASGI app: one thin adapter for each protocol, over the same sessions and events."""
