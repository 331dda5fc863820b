"""Pins a release. Run it in that release's checkout, with a folder that holds a `duplex test` file, `tests.yaml`:

python -m tests.released.pin tests/data/released/COMMIT
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import msgspec

from duplex.runtime.dialogue import read_dialogue
from duplex_clients.conversations.script import read_script
from tests.agent.test_answering import ONE
from tests.agent.test_tools import add, with_chat
from tests.released import surface
from tests.released.exchanges import EXCHANGES, digest
from tests.support.chat_server import call
from tests.support.conversation import converse
from tests.support.server import serving


async def record_call(folder):
    with tempfile.TemporaryDirectory() as calls:
        async with with_chat({"one": [call("add", a=1)]}, record=calls) as engine:
            options = {"prompt": "Sé breve.", "voice": "NATF0", "metadata": {"branch": "elm"}}
            await converse(engine.session(tools=[add], realtime=False, **options), ONE)
        for file in Path(calls).iterdir():
            (folder / f"call{file.suffix}").write_bytes(file.read_bytes())


def stored_files(folder):
    """What the product reads in the files that a user would have kept."""
    read = read_dialogue(folder / "call.wav", None, None, 24_000, None)
    sides = [digest(side.tobytes()) for side in read.sides()]
    recording = {"sides": sides, "text": read.text, "prompt": read.prompt, "voice": read.voice}
    return msgspec.json.decode(msgspec.json.encode({"call": recording, "tests": read_script(folder / "tests.yaml")}))


def pin(folder):
    names = {"python": surface.python_names(), "options": surface.option_names(), "flags": surface.flags()}
    with serving(with_chat({})) as server:
        names |= {"variables": surface.variables(), "codes": surface.codes(), "routes": surface.routes(server)}
    (folder / "surface.json").write_text(json.dumps(names, indent=0))
    for name, exchange in EXCHANGES.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, asyncio.run(exchange()))))
    asyncio.run(record_call(folder))
    (folder / "read.json").write_text(json.dumps(stored_files(folder)))


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
