"""`duplex check`: what a model does on this machine."""
