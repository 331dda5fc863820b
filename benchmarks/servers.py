"""The `moshi` package's server and ours, each measured by `duplex bench` on /api/chat with the same weights."""

import argparse
import os
import socket
import subprocess
import sys
import time

from duplex_clients.cli.main import main
from tests.support.cli import REAL, served
from tests.support.server import free_port

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `duplex bench`.")
    parser.add_argument("--model", default="seeded:tiny")
    arguments, flags = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the harness needs the other core

    port = free_port()
    command = [sys.executable, "-m", "benchmarks.moshi_peer", arguments.model, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as peer:
        try:
            while peer.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            print("moshi")
            main(["bench", f"ws://127.0.0.1:{port}/api/chat", *flags])
        finally:
            peer.kill()
    with served("--model", arguments.model, "--device=cpu", command=REAL) as server:
        print("\nDuplex")
        main(["bench", f"{server.url}/api/chat", *flags])
