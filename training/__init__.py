"""Trains the parrot. None of this is in the package."""
