"""The command line, the latency harness and the browser demo."""
