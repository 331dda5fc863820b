"""deploy/haproxy.cfg, in real HAProxy, over two worker processes."""

import asyncio
import contextlib
import os
import subprocess

import httpx
import pytest

from duplex import DuplexError, DuplexSession
from tests.support.audio import require_program, silence
from tests.support.cli import ROOT, served
from tests.support.conversation import of_type, until
from tests.support.relay import Relay
from tests.support.server import eventually, free_port

CONFIG = ROOT / "deploy" / "haproxy.cfg"


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/ready").is_success


def calls(worker):
    return httpx.get(f"{worker.http}/health").json()["calls"]


@contextlib.asynccontextmanager
async def cluster(*sessions):
    """Yields the workers, and a function that opens a call through the proxy and a relay of its own."""
    program, port = require_program("haproxy"), free_port()
    async with contextlib.AsyncExitStack() as stack:
        workers = [stack.enter_context(served("--detector=energy", f"--max-sessions={n}")) for n in sessions]
        addresses = {f"DUPLEX_PROXY_WORKER_{i}": f"127.0.0.1:{each.port}" for i, each in enumerate(workers, 1)}
        environment = {**os.environ, **addresses, "DUPLEX_PROXY_BIND": f"127.0.0.1:{port}"}
        stack.callback(stack.enter_context(subprocess.Popen([program, "-f", CONFIG], env=environment)).kill)
        await eventually(lambda: answers(f"http://127.0.0.1:{port}") and all(answers(each.http) for each in workers))

        async def call():
            relay = await stack.enter_async_context(Relay(port))
            before = [each.process.poll() is None and calls(each) for each in workers]
            session = await stack.enter_async_context(DuplexSession.connect(relay.url, realtime=False))
            after = [each.process.poll() is None and calls(each) for each in workers]
            session.relay, session.worker = (
                relay,
                next(w for w, a, b in zip(workers, before, after, strict=True) if b > a),
            )
            return session

        yield workers, call


async def assert_every_frame_comes(session):
    await session.send(silence(4))
    await session.end()
    assert [event.index for event in of_type([event async for event in session], "audio")] == list(range(51))


async def test_calls_spread_and_a_draining_worker_loses_no_frame_even_across_a_resume():
    async with cluster(8, 8) as ((first, second), call):
        sessions = [await call() for _ in range(4)]
        assert (calls(first), calls(second)) == (2, 2)
        first.process.terminate()
        await eventually(lambda: not answers(first.http))
        sessions += [await call(), await call()]  # perhaps before the proxy's next check, so by retrying
        assert calls(second) == 4

        await asyncio.sleep(1.5)  # now the proxy has marked it down
        for session in sessions:
            session.relay.cut()
        await asyncio.gather(*map(assert_every_frame_comes, sessions))
        await eventually(lambda: first.process.poll() is not None)
        assert first.process.returncode == 0


async def test_killing_a_worker_ends_only_its_own_calls():
    async with cluster(8, 8) as ((first, second), call):
        sessions = [await call() for _ in range(4)]
        first.process.kill()
        first.process.wait()
        for session in sessions:
            if session.worker is first:
                with pytest.raises(DuplexError, match="connection") as caught:
                    await until(session, "nothing")
                assert caught.value.code == "connection_lost"
        for session in [*(each for each in sessions if each.worker is second), await call()]:
            await assert_every_frame_comes(session)


async def test_a_full_worker_is_passed_over_until_all_are_full():
    async with cluster(1, 3) as (workers, call):
        for _ in range(4):
            await call()
        assert list(map(calls, workers)) == [1, 3]
        with pytest.raises(DuplexError) as caught:
            await call()
        assert (caught.value.code, caught.value.retry_after) == ("server_full", 5)


def test_the_kubernetes_form_of_the_configuration_is_valid():
    environment = {**os.environ, "DUPLEX_PROXY_BIND": "127.0.0.1:8998", "DUPLEX_PROXY_WORKERS": "localhost:8998"}
    assert subprocess.run([require_program("haproxy"), "-c", "-f", CONFIG], env=environment).returncode == 0
