"""/v1/live/sessions, OpenAI's protocol for full-duplex speech."""
