"""The `duplex` command over the scripted model: `python -m tests.support.scripted_cli serve --port 0`."""

import os
import sys
from unittest import mock

from duplex_clients.cli.main import main
from tests.support.scripted import ScriptedModel


def load_scripted(name, options):
    return ScriptedModel(chatty=name == "chatty", sessions=options.max_sessions or 16)


if __name__ in ("__main__", "__mp_main__"):  # the second is a child of the server's
    mock.patch("duplex.runtime.load._choose_model", load_scripted).start()
    if os.environ.get("ANY_HOST_LOAD"):  # for benchmarks of what a call costs, and not of which are taken
        mock.patch("duplex.runtime.host.LIMIT_S", 10).start()
if __name__ == "__main__":
    sys.exit(main())
