"""PersonaPlex and Moshi, which share an architecture."""
