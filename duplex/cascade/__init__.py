"""Transcripts of the user, and answers from a chat model, for any model that can `say` them."""
