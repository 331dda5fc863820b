"""The server alone: real-time callers of a model that costs nothing, with speech detection on."""

import argparse
import sys

import numpy as np

from duplex_clients.cli.main import main
from duplex_clients.harness import scenarios
from tests.support.cli import served

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `duplex bench`.")
    parser.add_argument("--hiss", action="store_true", help="noise between sentences, so the detector never rests")
    arguments, flags = parser.parse_known_args()
    if arguments.hiss:
        scenarios.SILENT_FRAME = np.random.default_rng(0).normal(0, 0.003, 1920).astype(np.float32)
    with served("--max-sessions=512", "--detector=silero", "--log-level=warning") as server:
        sys.exit(main(["bench", server.url, "--sessions=100", "--max-frame-p99-ms=40", "--no-determinism", *flags]))
