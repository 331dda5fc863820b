"""What tests and benchmarks share: a scripted model, synthetic speech, a virtual clock and a real server."""
