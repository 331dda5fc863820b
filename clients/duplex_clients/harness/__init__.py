"""The latency harness: calls a server as people would, and reports what they would feel. It does not import torch."""
