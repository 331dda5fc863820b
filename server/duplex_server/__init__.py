"""The ASGI app. A route pairs a transport with a protocol, and `run_call` drives the two."""
