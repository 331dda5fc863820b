"""The `duplex` command, in a process of its own."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
REAL = [str(Path(sys.executable).with_name("duplex"))]
SCRIPTED = [sys.executable, "-m", "tests.support.scripted_cli"]


def _options(environment):
    return {
        "env": {**os.environ, **{name: str(value) for name, value in environment.items()}},
        "cwd": ROOT,
        "text": True,
    }


def duplex(*arguments, **environment):
    return subprocess.run([*REAL, *map(str, arguments)], capture_output=True, **_options(environment))


def metric(server, name, **labels):
    """The sum of its samples that have these labels."""
    families = text_string_to_metric_families(httpx.get(f"{server.http}/metrics").text)
    samples = [each for family in families for each in family.samples if each.name == f"duplex_{name}"]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


@contextlib.contextmanager
def served(*arguments, command=SCRIPTED, **environment):
    """`duplex serve` on a free port, by default with the scripted model. `log` fills with its lines."""
    line = [*command, "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, **_options(environment)) as process:
        log, address = [], None
        try:
            while not address:
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
                address = re.search(r"Serving .* at (https?://[\w.]+:(\d+))", log[-1])
            reader = threading.Thread(target=lambda: [log.append(line) for line in process.stderr], daemon=True)
            reader.start()
            http, port = address[1], int(address[2])
            yield SimpleNamespace(process=process, log=log, http=http, url=http.replace("http", "ws"), port=port)
        finally:
            process.kill()
            if address:
                reader.join()
