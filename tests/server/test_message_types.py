"""The types that clients' messages are checked against."""

import os
import subprocess
import sys

# Python frees types only as it exits, and not on every exit. A subclass of each can be freed at once.
FREE_EVERY_TYPE = """
import gc, msgspec
from duplex_server.protocols.live import messages as live
from duplex_server.protocols.realtime import messages as realtime

kinds = {kind for module in (live, realtime) for kind in vars(module).values() if isinstance(kind, msgspec.StructMeta)}
for kind in kinds:
    msgspec.json.Decoder(msgspec.defstruct("Copy", [], bases=(kind,)))
    gc.collect()
print(live.Message in kinds)
"""


def test_freeing_them_does_not_crash_the_process():
    """msgspec 0.22 corrupts memory when it frees a union of a list and a string that has a pattern."""
    checked = os.environ | {"PYTHONMALLOC": "debug"}
    result = subprocess.run([sys.executable, "-c", FREE_EVERY_TYPE], env=checked, capture_output=True, errors="replace")
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr
