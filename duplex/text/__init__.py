"""Turns written text into the words that a person would say for it. Every voice reads its script through this."""
