"""The GPU bodies of the operators. Each has the signature and the meaning of its twin."""
