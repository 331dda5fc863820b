"""Who has the floor: the state machine, speech detection, and what the listener has heard."""
