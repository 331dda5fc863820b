"""From frames to what the transformer reads: columns, personas, a call's tape, and the prefix cache."""
