"""The two packages, built and then installed as a user would, away from the checkout."""

import os
import subprocess
import sys
import urllib.request
from importlib.metadata import version

import pytest

from tests.support.cli import ROOT, served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
CALL = """
import asyncio, numpy, duplex

async def main():
    async with duplex.DuplexSession.connect(URL, realtime=False, input_rate=16000) as session:
        await session.send(numpy.zeros(16000, numpy.float32))
        await session.end()
        print(sum([event.type == "audio" async for event in session]), "frames from", duplex.__file__)

asyncio.run(main())
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


def installed(project, folder, *build_flags, also=()):
    """A new environment's `bin`."""
    steps = (
        [sys.executable, "-m", "build", *build_flags, "--outdir", folder / "dist", project],
        [sys.executable, "-m", "venv", folder / "env"],
    )
    for step in steps:
        assert not (result := run(*step, cwd=folder.parent)).returncode, result.stdout + result.stderr
    (wheel,) = folder.glob("dist/*.whl")
    result = run(folder / "env/bin/pip", "install", wheel, *also, cwd=folder)
    assert not result.returncode, result.stdout + result.stderr
    return folder / "env/bin"


def test_the_client_is_small_and_calls_a_server_from_the_engines_package(tmp_path):
    client = installed(ROOT / "clients", tmp_path / "client", "--wheel")
    engine = installed(ROOT, tmp_path / "engine", also=[f"torch=={version('torch').partition('+')[0]}"])
    files = [path for path in client.parent.rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 200e6

    with served("--model=parrot", command=[str(engine / "duplex")], PYTHONPATH="") as server:
        for each in (client, engine):
            result = run(each / "python", "-c", CALL.replace("URL", repr(server.url)), cwd=tmp_path)
            assert result.stdout.startswith(f"14 frames from {each.parent}"), result.stderr
        bench = run(client / "duplex", "bench", server.url, "--duration=2", "--no-determinism", cwd=tmp_path)
        assert "Frame latency" in bench.stdout, bench.stderr
        (tmp_path / "t.yaml").write_text("tests: [{name: a, timeout_s: 1, steps: [expect: {hangs_up: true}]}]")
        tested = run(client / "duplex", "test", "t.yaml", "--url", server.url, cwd=tmp_path)
        assert "Expected the agent to hang up" in tested.stdout, tested.stderr
        for path in ("settings.js", "v1/js/duplex.js", "v1/js/worklet.js"):
            with urllib.request.urlopen(f"{server.http}/{path}") as page:
                assert page.status == 200

    for command in (["serve"], ["check"]):
        refusal = run(client / "duplex", *command, cwd=tmp_path)
        assert refusal.returncode == 1 and "comes with the engine" in refusal.stderr, refusal.stderr
        assert "Traceback" not in refusal.stderr
    for route in ("/api/chat", "/v1/twilio"):
        assert "pip install av" in run(client / "duplex", "bench", server.url + route, cwd=tmp_path).stderr
