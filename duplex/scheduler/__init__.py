"""Boundaries, deadlines and free memory in; a plan out. No sockets, clocks or tensors."""
