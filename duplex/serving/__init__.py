"""The engine's insides: the worker and its pass, each call's state, and the bridge to the event loop."""
