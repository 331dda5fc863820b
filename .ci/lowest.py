"""Runs tests with the lowest version of each library that pyproject.toml allows. Arguments replace `TESTS`.

The libraries go in an environment of their own. It borrows torch and the test tools from the one that runs this.
"""

import os
import re
import site
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = ("cascade", "mcp", "webrtc")
BORROWED = ("torch",)  # its lowest version comes only as a CUDA build of several GB
TESTS = [  # a few for each library, since the whole suite would take too long
    *(f"tests/server/test_{name}.py" for name in ("access", "chat", "message_types", "neighbours")),
    *(f"tests/webrtc/test_{name}.py" for name in ("calls", "secrets")),
    *(f"tests/model/test_{name}.py" for name in ("hub_commits", "onnx_linear", "reading", "loading")),
    *(f"tests/agent/test_{name}.py" for name in ("chat_servers", "embedded_model", "tool_functions")),
    *("tests/streaming/test_files.py", "tests/turns/test_silero.py", "tests/harness/test_conversations.py"),
]
# pytest would look for the plugins that the newer, borrowed libraries announce.
PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_asyncio.plugin,pytest_timeout,xdist.plugin"}
SETTINGS = PLUGINS | {"OMP_NUM_THREADS": "1"}


def lowest_versions() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in EXTRAS for each in project["optional-dependencies"][extra]]
    pins = []
    for requirement in (*project["dependencies"], *extras):
        if not (floor := re.match(r"([\w.-]+)(?:\[.*\])?[>=]=([\w.]+)", requirement)):
            sys.exit(f"In pyproject.toml, {requirement} has no lowest version.")
        if floor[1] not in BORROWED:
            pins.append(f"{floor[1]}=={floor[2]}")
    return pins


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(site.getsitepackages()[0])  # which comes after its own
        python = Path(folder, "bin", "python")
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*install, "--editable", f"{ROOT}[{','.join(EXTRAS)}]", *lowest_versions()], check=True)
        return subprocess.call([python, "-m", "pytest", *(sys.argv[1:] or TESTS)], cwd=ROOT, env=os.environ | SETTINGS)


if __name__ == "__main__":
    sys.exit(main())
