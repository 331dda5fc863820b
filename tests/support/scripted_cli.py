"""The `duplex` command over the scripted model: `python -m tests.support.scripted_cli serve --port 0`."""

import sys
from unittest import mock

from duplex_clients.cli.main import main
from tests.support.scripted import ScriptedModel


def load_scripted(name, options):
    return ScriptedModel(chatty=name == "chatty", sessions=options.max_sessions or 16)


if __name__ == "__main__":
    with mock.patch("duplex.runtime.runtime.load_model", load_scripted):
        sys.exit(main())
