"""What hears and answers beside the speech model: it follows a call's events, and replies with commands."""
