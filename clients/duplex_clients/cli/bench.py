"""Measure a server's latency as its callers feel it."""

import argparse
import asyncio
import time

from duplex import DuplexSession


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server, such as ws://localhost:8998")


def run(arguments: argparse.Namespace) -> int:
    async def call() -> None:
        dialled = time.monotonic()
        async with DuplexSession.connect(arguments.url):
            print(f"Ready in {(time.monotonic() - dialled) * 1000:.0f} ms")

    asyncio.run(call())
    return 0
