"""`duplex serve` as several processes: a supervisor, cores and front ends."""

import asyncio
import contextlib
import os
import re
import signal
from types import SimpleNamespace

import httpx
import psutil
import pytest

from duplex import DuplexError, DuplexSession, Engine
from duplex.options import engine_options
from duplex.runtime.cores import Link
from duplex.scheduler.admission import Load, Wanted
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Capacity
from duplex_server.cluster import layout
from tests.support.audio import joined, silence, tone
from tests.support.carrier import PUBLIC_URL, TOKEN, Carrier
from tests.support.cli import duplex, metric, served
from tests.support.conversation import until
from tests.support.relay import Relay
from tests.support.scripted import REPLY
from tests.support.server import eventually
from tests.support.webrtc import calling

AGENT = '''
import enum, os, sys, time, tqdm

tqdm.tqdm(disable=True)  # as loading a model does

class Prompts(enum.StrEnum):  # a class that the core's process does not have
    USUAL = "Be brief."

async def agent(call):
    """It says which process it is in, and does as its caller says."""
    answers = call.metadata.get("name") != "blocks0"
    async with call.answer(prompt=Prompts.USUAL, auto_respond=answers) as session:
        print("call", call.metadata.get("name"), "is in", os.getpid(), file=sys.stderr, flush=True)
        async for event in session:
            if event.type == "transcript" and event.text == "block":
                time.sleep(600)
            elif event.type == "dtmf" and event.digit == "3":
                await call.transfer("+12025550142", brief="A lost card.", come_back=True)
            elif event.type == "dtmf":
                await call.transfer("+12025550142")
'''
QUESTION = joined(tone(0.6), silence(1))


@contextlib.contextmanager
def cluster(folder, *flags):
    (folder / "agent.py").write_text(AGENT)
    flags = "--frontends=2", "--detector=energy", f"--agent={folder}/agent.py:agent", *flags
    with served(*flags) as server:
        server.children = psutil.Process(server.process.pid).children
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--device=cpu,cpu", f"--twilio-auth-token={TOKEN}", f"--public-url={PUBLIC_URL}", "--max-sessions=8"
    with cluster(tmp_path_factory.mktemp("agent"), *flags) as server:
        yield server


def status(server, path):
    return httpx.get(server.http + path).status_code


async def at_rest(server):
    await eventually(lambda: status(server, "/ready") == 200 and not metric(server, "connections"), 60)


async def call(stack, server, name, url=None, **options):
    """A session, and the process that has it."""
    session = DuplexSession.connect(url or server.url, metadata={"name": name}, **{"mode": "turn"} | options)
    await stack.enter_async_context(session)
    await eventually(lambda: f"call {name} is in" in "".join(server.log))
    return session, int(re.search(rf"call {name} is in (\d+)", "".join(server.log))[1])


async def answers(session):
    await session.send(QUESTION)
    return (await until(session, "transcript"))[-1].text == REPLY


async def test_calls_are_spread_and_every_front_end_describes_them_all(server):
    await at_rest(server)
    async with contextlib.AsyncExitStack() as stack:
        calls = [await call(stack, server, f"spread{index}") for index in range(8)]
        assert len({pid for _, pid in calls}) == 2 and all(await asyncio.gather(*(answers(each) for each, _ in calls)))
        await eventually(lambda: metric(server, "calls") == 8 and metric(server, "fullness") == 1)
        await eventually(lambda: all(status(server, "/ready") == 503 for _ in range(4)))
        assert httpx.get(f"{server.http}/health").json()["calls"] == 8
        with pytest.raises(DuplexError, match="full"):
            await call(stack, server, "ninth")
    await at_rest(server)
    assert metric(server, "reply_seconds_count", stage="total") >= 8 and metric(server, "frames_total") > 8 * 20


async def test_a_resume_reaches_its_call_through_either_front_end(server):
    await at_rest(server)
    async with Relay(server.port) as relay, contextlib.AsyncExitStack() as stack:
        session, _ = await call(stack, server, "resumed", relay.url)
        for connections in range(2, 5):  # its own front end still counts it, so the other is handed the new connection
            relay.cut()
            await eventually(lambda: relay.connections == connections)  # noqa: B023
            assert await answers(session)


async def test_a_carriers_request_and_a_hang_up_reach_the_call(server):
    await at_rest(server)
    for _ in range(2):
        async with Carrier(server.http) as carrier:
            await eventually(lambda: metric(server, "calls"))
            await carrier.press("2")
            (dial, *_) = await carrier.next_verbs()
            assert dial.tag == "Dial"
    async with calling(server) as caller, httpx.AsyncClient() as http:
        await eventually(lambda: metric(server, "connections") == 1)
        assert (await http.post(f"{server.http}/v1/realtime/calls/{caller.id}/hangup")).status_code == 200
        await eventually(lambda: not metric(server, "connections"))


async def test_a_caller_comes_back_from_a_transfer_through_either_front_end(server):
    await at_rest(server)
    async with Carrier(server.http, "?name=back") as carrier:
        for _ in range(2):  # its own front end still counts it, so the other is handed the new connections
            await carrier.press("3")
            [dial] = await carrier.next_verbs()
            assert await carrier.pick_up(dial, stays=False) == ["A lost card."]
            await carrier.follow(await carrier.end_dial(dial, "completed"))
        await carrier.press("2")
        assert (await carrier.next_verbs())[0].tag == "Dial"
    assert "".join(server.log).count("call back is in") == 1


async def test_a_signed_stream_opens_one_call_on_the_whole_server(server):
    await at_rest(server)
    first, second = Carrier(server.http), Carrier(server.http)
    [[stream]], second.call_sid = await first.twiml(), first.call_sid
    parameters, refused = {each.get("name"): each.get("value") for each in stream}, metric(server, "refusals_total")
    await first.start(stream.get("url"), parameters)
    await eventually(lambda: metric(server, "calls") == 1)
    await second.start(stream.get("url"), parameters)
    await second.socket.wait_closed()
    await eventually(lambda: metric(server, "refusals_total") == refused + 1 and metric(server, "calls") == 1)
    await first.socket.close()


@pytest.mark.parametrize("fault", ["dies", pytest.param("blocks", marks=pytest.mark.slow)])
async def test_a_front_end_that_fails_loses_only_its_own_calls_and_is_replaced(server, fault):
    await at_rest(server)
    restarts, frames = metric(server, "process_restarts_total", role="front end"), metric(server, "reply_seconds_count")
    async with contextlib.AsyncExitStack() as stack:
        calls = [await call(stack, server, f"{fault}{index}") for index in range(4)]
        lost, pid = calls[0]
        kept = next(session for session, other in calls if other != pid)
        await lost.say("Hello.")
        await until(lost, "transcript")
        await eventually(lambda: metric(server, "reply_seconds_count") > frames)
        replies, pages = metric(server, "reply_seconds_count"), metric(server, "pages_used", place="device")
        os.kill(pid, signal.SIGKILL) if fault == "dies" else await lost.send_text("block")
        assert await answers(kept)
        await eventually(lambda: not psutil.pid_exists(pid), 30)
        with pytest.raises(DuplexError):
            await until(lost, "nothing")
    await at_rest(server)
    await eventually(lambda: metric(server, "pages_used", place="device") < pages)
    assert metric(server, "process_restarts_total", role="front end") == restarts + 1
    assert metric(server, "reply_seconds_count") > replies  # what the dead one had counted is kept


async def test_a_core_that_dies_ends_only_its_own_calls_and_is_replaced(server):
    await at_rest(server)
    async with contextlib.AsyncExitStack() as stack:
        sessions = []
        for index in range(2):
            sessions.append((await call(stack, server, f"core{index}"))[0])
            await eventually(lambda: metric(server, "fullness") >= len(sessions) / 8)
        listening = (
            each for each in server.children() if any("core-0" in c.laddr for c in each.net_connections("unix"))
        )
        next(listening).kill()
        outcomes = await asyncio.gather(*map(answers, sessions), return_exceptions=True)
        assert sorted(str(getattr(each, "code", each)) for each in outcomes) == ["True", "engine_failed"]
    await eventually(lambda: metric(server, "process_restarts_total", role="core"))
    await at_rest(server)
    assert status(server, "/health") == 200


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "SIGKILL"])
async def test_stopping_leaves_no_process_behind(tmp_path, how):
    with cluster(tmp_path) as server:
        children = server.children(recursive=True)
        async with contextlib.AsyncExitStack() as stack:
            session, _ = await call(stack, server, "last")
            for each in (server.process, *(children if how != "SIGKILL" else [])):  # as a terminal or systemd does
                each.send_signal(getattr(signal, how))
            if how == "SIGTERM":
                await eventually(lambda: status(server, "/ready") == 503)
                assert await answers(session)
            elif how == "SIGINT":
                with pytest.raises(DuplexError, match="shutting down"):
                    await until(session, "nothing")
        code = await asyncio.to_thread(server.process.wait, 30)
        await eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in children))
    assert code == (-9 if how == "SIGKILL" else 0) and len(children) >= 3
    assert not re.search("Traceback|leaked", "".join(server.log))


def test_a_model_that_cannot_load_is_one_line():
    result = duplex("serve", "--port=0", "--model=seeded:tiny", "--frontends=2", "--cache-gb=9999")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "cache_gb must be" in result.stderr


@pytest.mark.parametrize("options", [{"frontends": 2}, {"device": "cpu,cpu"}, {"device": ["cuda:0", "cuda:1"]}])
async def test_an_engine_in_a_script_is_one_process(options):
    with pytest.raises(DuplexError, match="duplex serve"):
        async with Engine("seeded:tiny", **options):
            pass


@pytest.mark.parametrize(
    "options", [{"device": "cuda,cuda:0"}, {"device": "cpu,"}, {"frontends": 3, "max_sessions": 2}]
)
def test_a_layout_that_makes_no_sense_is_refused(options):
    with pytest.raises(DuplexError, match=r"device|front ends"):
        engine_options(options)


@pytest.mark.parametrize(("processors", "calls", "front_ends"), [(16, 256, 6), (16, 4, 1), (4, 256, 3), (1, 256, 1)])
def test_the_default_front_ends_follow_the_processors_and_the_calls(monkeypatch, processors, calls, front_ends):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(processors))
    assert layout.front_ends_for(calls, engine_options({}), cores=1) == front_ends


def test_without_linux_it_is_one_process(monkeypatch):
    monkeypatch.setattr(layout, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.delattr(os, "sched_getaffinity")
    assert not layout.wants_several("cascade", engine_options({}))
    with pytest.raises(DuplexError, match="need Linux"):
        layout.wants_several("cascade", engine_options({"frontends": 2}))


@pytest.mark.parametrize("realtime", [True, False])
def test_a_call_that_a_slow_core_has_not_counted_yet_takes_its_time_only_if_it_is_live(tmp_path, realtime):
    link = Link(tmp_path)
    link.load = Load(Capacity(8, 3000, 10_000, 0), Costs(Cost(0.06)))
    link.unseen = [Wanted(always_speaking=True, realtime=realtime)]
    assert bool(link.room(Wanted(always_speaking=True)).refusal) == realtime
