"""The parrot behind `duplex serve`."""

import asyncio
import contextlib

import numpy as np
import pytest
import torch
from websockets.asyncio.client import connect

from duplex import DuplexError, DuplexSession
from duplex.models.personaplex.budget import GB, Footprint, Formats
from tests.server.test_chat import Listener, pages
from tests.support.checkpoints import load
from tests.support.cli import REAL, metric, served
from tests.support.conversation import converse, until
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
FATAL_AGENT = """
import os

async def agent(call):
    async with call.answer() as session:
        async for event in session:
            if event.type == "transcript" and event.text == "die":
                os.kill(os.getpid(), 9)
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


async def test_through_two_front_ends_and_two_cores_with_calls_parked_prefilled_again_and_killed(tmp_path, replies):
    """Each core has room for one window, and the host for less than half of one."""
    sizes = Footprint(load("parrot").network.geometry, Formats(torch.float32, 16, 16), on_gpu=False)
    (tmp_path / "fatal.py").write_text(FATAL_AGENT)
    flags = (
        f"--cache-gb={(3 * sizes.codec_slot + sizes.window + sizes.page) / GB}",
        f"--host-cache-gb={10 * sizes.page / GB}",
    )
    layout = "--device=cpu,cpu", "--frontends=2", "--max-sessions=6", f"--agent={tmp_path}/fatal.py:agent"
    prompts, wanted = ("", "backwards", "forwards") * 2, [[words(each)] for each in ("3856", "6583", "3856") * 2]

    async def exchange(session):
        await session.send(asked("3856"))
        return replies(await until(session, "transcript"))

    with served("--model=parrot", *flags, *layout, command=REAL) as server:
        async with contextlib.AsyncExitStack() as stack:
            calls = [DuplexSession.connect(server.url, mode="turn", prompt=each, **OFFLINE) for each in prompts]
            for session in calls:
                await stack.enter_async_context(session)
            parked = 0
            for session, answer in zip(calls * 2, wanted * 2, strict=True):
                assert await exchange(session) == answer
                parked += metric(server, "parked_calls")
            assert parked and metric(server, "cache_drops_total")
            front_ends = [session._link._ready["worker"] for session in calls]
            await calls[0].update(auto_respond=False)
            await calls[0].send_text("die")
            after = await asyncio.gather(*map(exchange, calls), return_exceptions=True)
    assert len(set(front_ends)) == 2
    for front_end, said, answer in zip(front_ends, after, wanted, strict=True):
        assert isinstance(said, DuplexError) if front_end == front_ends[0] else said == answer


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
