"""The interface that the engine drives (`base`), and the models behind it."""
