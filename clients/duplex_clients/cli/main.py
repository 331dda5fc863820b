"""Parses the command line, and turns every expected failure into one line."""

import argparse
import logging
import sys
from collections.abc import Sequence

from duplex import DuplexError, __version__
from duplex_clients.cli import bench, run, serve
from duplex_clients.cli.values import flags_from_environment

COMMANDS = {"serve": serve, "run": run, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("duplex", description="A full-duplex speech serving engine.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"duplex {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    given = list(sys.argv[1:] if argv is None else argv)
    if given[:1] == ["serve"]:
        given += flags_from_environment(commands.choices["serve"], given)
    arguments = parser.parse_args(given)

    logging.basicConfig(format="duplex: %(message)s")
    try:
        return int(COMMANDS[arguments.command].run(arguments))
    except DuplexError as error:
        print(f"duplex: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
