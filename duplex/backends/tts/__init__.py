"""Text to speech behind the model interface: a model that can only `say`, and has no cache."""
