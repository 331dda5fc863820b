"""The parrot behind `duplex serve`."""

import asyncio

import numpy as np
import pytest
from websockets.asyncio.client import connect

from duplex import DuplexSession
from tests.server.test_chat import Listener, pages
from tests.support.cli import REAL, served
from tests.support.conversation import converse
from tests.support.live import calling
from tests.support.parrot import asked, spoken, words

pytestmark = pytest.mark.models
OFFLINE = {"realtime": False, "seed": 0}
AGENT = """
async def agent(call):
    async with call.answer(greedy=True) as session:
        async for _ in session:
            pass
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Live has no seed, so an agent makes the parrot's speech the same each time."""
    agent = tmp_path_factory.mktemp("agent") / "steady.py"
    agent.write_text(AGENT)
    with served("--model=parrot", f"--agent={agent}:agent", command=REAL) as server:
        yield server


async def test_on_v1_duplex(server, replies):
    calls = [DuplexSession.connect(server.url, mode=mode, **OFFLINE) for mode in ("duplex", "turn")]
    together = await asyncio.gather(*map(converse, calls, [asked("3856"), asked("925")]))
    assert [replies(events) for events in together] == [[words("3856")], [words("925")]]


def is_over(text, pcm, digits):
    """As many words as `digits` have come, and a second of quiet after them."""
    return len(text.split()) >= len(digits) and np.abs(pcm).max() > 0.05 > np.abs(pcm[-24_000:]).max()


async def test_on_api_chat(server, hear):
    async with connect(
        f"{server.url}/api/chat?text_prompt=backwards&voice_prompt=ljspeech.pt", max_queue=None
    ) as socket:
        assert await socket.recv() == b"\x00"
        listener = Listener(socket)
        for page in pages(asked("925")):  # a frame at a time, and no sooner than the server takes them
            sent = len(listener.pcm)
            await socket.send(b"\x01" + page)
            await listener.until(lambda sent=sent: len(listener.pcm) > sent)
    assert listener.text.strip() == hear(listener.pcm.astype(np.float32)) == words("529")


async def test_on_live(server, hear):
    def pcm():
        """Without the empty packets that stand in for late frames, which depend on the machine's speed."""
        packets = np.frombuffer(client.audio, "<i2").reshape(-1, 480)
        return packets[packets.any(1)].ravel() / np.float32(32768)

    async with calling(server) as client:
        await client.say(spoken("925", then=0.5))
        while not is_over(client.transcript("output"), pcm(), "925"):
            await client.until("output_audio.delta")
    assert client.transcript("output").strip() == hear(pcm()) == words("925")
