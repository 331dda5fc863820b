"""One module or package for each protocol. None of them does I/O."""
