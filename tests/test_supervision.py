"""Child processes that die, stop or hang, with real processes and real signals."""

import asyncio
import os
import signal
import threading

import httpx
import psutil
import pytest

from duplex import DuplexError, DuplexSession
from duplex.backends.stt.base import Transcriber, Transcription
from duplex.system import process
from duplex.system.process import ModelProcess
from duplex.turns.machine import SCRIPT_WAIT_MS
from tests.support.audio import joined, silence, tone
from tests.support.conversation import loaded, of_type, until
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving


@pytest.fixture
def child(tmp_path, monkeypatch):
    for name, seconds in {"WATCH_S": 0.02, "STOPPED_S": 0.1, "BACKOFF_S": 0.01}.items():
        monkeypatch.setattr(process, name, seconds)
    child = ModelProcess("tests.support.child.Child", tmp_path, role="transcriber")
    child.prepare("load", "alto").result()
    yield child
    child.close()
    assert not [each for each in psutil.Process().children() if each.status() == psutil.STATUS_ZOMBIE]


def send(child, number):
    os.kill(child._child.pid, number)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_an_idle_child_is_replaced_and_prepared_before_it_is_needed(child, number):
    (first, _), before = await child.call("describe"), (threading.active_count(), psutil.Process().num_fds())
    send(child, number)
    await eventually(lambda: child.restarts)
    second, voices = await child.call("describe")
    assert second != first and voices == ["alto"] and not psutil.pid_exists(first) and not child.recovering
    assert threading.active_count() <= before[0] and psutil.Process().num_fds() <= before[1]


async def test_a_request_that_is_too_big_for_the_pipe_of_a_stopped_child_is_answered(child):
    send(child, signal.SIGSTOP)
    assert (await child.call("describe", bytes(2**22)))[1] == ["alto"]


@pytest.mark.parametrize("how", ["dies", "sleeps"])
async def test_the_work_in_hand_is_retried_and_the_queue_behind_it_kept(child, monkeypatch, how):
    monkeypatch.setattr(process, "ASLEEP_S", 0.3)
    tries, (_, voices) = await asyncio.gather(child.call("fail", how, 1), child.call("describe"))
    assert (tries, voices, child.restarts) == (2, ["alto"], 1)


@pytest.mark.parametrize(("how", "tries"), [("dies", "xx"), ("spins", "x")])
async def test_a_request_that_always_fails_is_given_up_alone(child, tmp_path, monkeypatch, how, tries):
    with monkeypatch.context() as patch, pytest.raises(DuplexError, match="transcriber's process died or stuck"):
        patch.setattr(process, "STUCK_S", 1 if how == "spins" else 60)
        await child.call("fail", how, 9)
    assert await child.call("describe") and (tmp_path / "tries").read_text() == tries


async def test_a_child_that_is_busy_or_idle_is_left_alone(child, monkeypatch):
    monkeypatch.setattr(process, "ASLEEP_S", 0.2)
    first, _ = await child.call("describe")
    await child.call("work", 0.5)
    await asyncio.sleep(0.5)
    assert (await child.call("describe"))[0] == first


async def test_closing_does_not_wait_for_a_replacement_to_load(child, tmp_path):
    (tmp_path / "slow").touch()
    send(child, signal.SIGKILL)
    waiting = child.submit("describe")
    await eventually(lambda: child.recovering and child._child not in (None, child._loaded))
    await asyncio.to_thread(child.close)
    assert waiting.cancelled() or waiting.exception().code == "engine_stopped"


@pytest.fixture
def server(child):
    """Its transcriber is in `child`."""

    class InChild(Transcriber):
        name, processes = "child", (child,)

        async def hear(self, pcm, hints):
            return Transcription(*await child.call("hear", pcm, hints))

        def check(self, language, vocabulary):
            return []

        def close(self):
            pass

    async def answerer(messages):
        yield f"You said {messages[-1]['content']}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("duplex.backends.pool.make_transcriber", lambda *given: InChild())
        engine = loaded(ScriptedModel(frames_per_word=1), answerer=answerer)
    with serving(engine) as served:
        yield served


async def test_a_live_turn_outwaits_a_slow_replacement_and_ready_shows_it(server, child, tmp_path, monkeypatch):
    monkeypatch.setattr("duplex.turns.machine.SCRIPT_WAIT_MS", patience_ms := SCRIPT_WAIT_MS // 10)
    (tmp_path / "slow").touch()
    send(child, signal.SIGKILL)
    await eventually(lambda: child.recovering)
    ready, health, metrics = (httpx.get(f"{server.http}/{path}") for path in ("ready", "health", "metrics"))
    assert (ready.status_code, ready.json()["code"]) == (503, "recovering") and "transcriber" in ready.text
    assert (health.status_code, health.json()["recovering"]) == (200, ["transcriber"])
    assert 'duplex_process_up{role="transcriber"} 0.0' in metrics.text

    async with DuplexSession.connect(server.url) as session:
        await session.send(joined(tone(0.4), silence(0.8)))
        await until(session, "user_ended")
        await eventually(lambda: server.runtime.worker.core.stats.frames * 80 > 1.5 * patience_ms)
        monkeypatch.setattr("duplex.turns.machine.SCRIPT_WAIT_MS", SCRIPT_WAIT_MS)
        (tmp_path / "slow").unlink()
        events = await asyncio.wait_for(until(session, "agent_ended"), 30)
    assert "".join(event.text for event in of_type(events, "text")).strip() == "You said Hello there."
    assert httpx.get(f"{server.http}/ready").status_code == 200
    assert 'duplex_process_restarts_total{role="transcriber"} 1.0' in httpx.get(f"{server.http}/metrics").text


async def test_a_child_that_cannot_come_back_fails_health_until_it_can(server, child, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(process, "HOPELESS_AFTER", 2)
    (tmp_path / "broken").touch()
    send(child, signal.SIGKILL)
    await eventually(lambda: child.hopeless, 60)
    assert httpx.get(f"{server.http}/health").status_code == 503 and "Its weights are gone" in caplog.text
    with pytest.raises(DuplexError):
        await child.call("describe")
    child.essential = False  # as the turn model is
    assert [httpx.get(f"{server.http}/{path}").status_code for path in ("health", "ready")] == [200, 200]
    child.essential = True
    (tmp_path / "broken").unlink()
    await eventually(lambda: child.restarts, 60)
    assert [httpx.get(f"{server.http}/{path}").status_code for path in ("health", "ready")] == [200, 200]
