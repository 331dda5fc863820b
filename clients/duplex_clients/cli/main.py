"""Parses the command line, and turns every expected failure into one line."""

import argparse
import logging
import sys
from collections.abc import Sequence

from duplex import DuplexError, __version__
from duplex_clients.cli import bench, run, serve

COMMANDS = {"serve": serve, "run": run, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("duplex", description="A full-duplex speech serving engine.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"duplex {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)

    logging.basicConfig(format="duplex: %(message)s")
    try:
        return int(COMMANDS[arguments.command].run(arguments))
    except DuplexError as error:
        print(f"duplex: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
