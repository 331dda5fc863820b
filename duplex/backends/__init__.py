"""The models around the speech model: transcribers, chat models, voices and the turn model."""
