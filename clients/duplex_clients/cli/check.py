"""`duplex check`."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from duplex import DuplexError
from duplex.backends.tts.base import NAME as CASCADE
from duplex.options import engine_options
from duplex.runtime.load import PERSONAPLEX
from duplex_clients.cli.flags import add_model_arguments, engine_settings
from duplex_clients.cli.recordings import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.model == CASCADE:
        raise DuplexError("invalid_option", "The cascade has no fast path to check. Measure it with `duplex bench`.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler announces itself
    from duplex.check.report import check

    def save(findings: dict[str, Any]) -> None:
        if arguments.json:
            with replacing(arguments.json) as file:
                file.write(json.dumps({"schema_version": 1, **findings}, indent=2).encode())

    options = engine_options(engine_settings(arguments))
    save({"complete": False})  # so that a file that cannot be written is reported at once
    findings = check(arguments.model or PERSONAPLEX, options, lambda line: print(line, flush=True), save)
    return 0 if findings["passed"] else 1
