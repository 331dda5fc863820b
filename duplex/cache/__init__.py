"""The paged key-value cache: who holds which page (`pages`), and the tensors behind them (`store`)."""
