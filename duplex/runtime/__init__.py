"""The front end: each call's handle and conversation, speech detection, admission and recording."""
