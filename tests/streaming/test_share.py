"""Callers' shares of the server's time, and how their messages are read. The clocks here are made up."""

import asyncio
import base64
import gc
import json
import random
import threading
from types import SimpleNamespace

import pytest

from duplex import DuplexError
from duplex.commands import Interrupt, Say
from duplex.streaming import wire
from duplex.system import share
from duplex.system.share import BURST_S, OWN, SPARE, Share, Shares, in_thread, metered, pause, pause_thread
from duplex_server import reading
from duplex_server.reading import MAX_JSON_CHARS, MAX_JSON_VALUES, read_json
from tests.support.audio import silence
from tests.support.scripted import ScriptedModel, ScriptedStream
from tests.support.virtual import Rig


@pytest.fixture
def cpu(monkeypatch):
    """Time passes only where a test adds to `seconds`, which each thread has for itself."""
    clock = type("Clock", (threading.local,), {"seconds": 0.0})()
    monkeypatch.setattr(share, "cpu_time", lambda: clock.seconds)
    monkeypatch.setattr("duplex.core.seat.cpu_time", lambda: clock.seconds)
    return clock


def shares_of_time(demands, contended=True):
    """Each caller wants its fraction of 100 s, in pieces of 5 ms. Returns what each got, and how long it waited."""
    now, piece = 0.0, 0.005
    pool = Shares(lambda _: contended, lambda: now)
    callers = [SimpleNamespace(share=Share(pool), demand=each, at=0.0, waited=0.0) for each in demands]
    while (caller := min(callers, key=lambda caller: caller.at)).at < 100:
        now = caller.at
        caller.share.charge(piece)
        caller.waited += (delay := caller.share.delay())
        caller.at = now + max(delay, piece / caller.demand)
    return [caller.share.spent_s / 100 for caller in callers], [caller.waited for caller in callers]


@pytest.mark.parametrize("greedy", [1, 2, 5])
def test_greedy_callers_split_the_spare_time_and_a_modest_one_never_waits(greedy):
    (modest, *others), waits = shares_of_time([0.05, *[1] * greedy])
    assert modest == pytest.approx(0.05, rel=0.01) and waits[0] == 0
    assert min(others) > OWN * 0.99 and max(others) < 1.5 * min(others)
    assert sum(others) == pytest.approx(greedy * OWN + SPARE, rel=0.02)


def test_with_no_other_live_call_a_caller_has_all_the_time():
    assert shares_of_time([1], contended=False) == ([pytest.approx(1, rel=0.01)], [0])


def test_a_caller_who_keeps_reconnecting_gets_no_fresh_burst_each_time():
    now, spent = 0.0, 0.0
    pool = Shares(lambda _: True, lambda: now)
    while now < 100:
        fresh = Share(pool)
        fresh.charge(0.008)
        now, spent = now + max(0.008, fresh.delay()), spent + 0.008
    assert spent / 100 < OWN + SPARE + share.WELCOME


def test_a_quiet_caller_saves_up_only_one_burst():
    now = 0
    quiet = Share(Shares(lambda _: True, lambda: now))
    now = 1000
    assert quiet.delay() == 0
    quiet.charge(BURST_S + 0.015)
    assert quiet.delay() == pytest.approx(0.015 / (OWN + SPARE))


async def test_a_share_is_charged_for_its_tasks_and_threads_and_not_for_what_runs_while_they_wait(cpu):
    async def work(seconds):
        for _ in range(2):
            cpu.seconds += seconds
            await pause()

    async def call():
        await asyncio.gather(work(0), asyncio.create_task(metered(work(1))), asyncio.create_task(work(100)))
        await in_thread(lambda: setattr(cpu, "seconds", cpu.seconds + 10))

    own = Share(Shares(lambda _: False))
    await own.run(call())
    assert own.spent_s == 12


def test_a_full_collection_is_charged_to_nobody(monkeypatch):
    own, seconds = Share(Shares(lambda _: True)), [0]
    monkeypatch.setattr(share.time, "thread_time", lambda: seconds[0])
    gc.callbacks.append(lambda phase, info: phase == "start" and seconds.insert(0, seconds[0] + 1))
    try:
        with own:
            gc.collect()
    finally:
        gc.callbacks.pop()
    assert seconds[0] and own.spent_s == pytest.approx(0, abs=1e-9)


async def test_slow_work_on_threads_keeps_nobody_waiting_and_stops_when_it_is_cancelled():
    stopped = threading.Semaphore(0)

    def endless():
        try:
            while not threading.Event().wait(0.01):
                pause_thread()
        finally:
            stopped.release()

    slow = [asyncio.create_task(in_thread(endless)) for _ in range(40)]  # more than any default pool has threads
    await asyncio.sleep(0)
    assert await in_thread(lambda: "quick") == "quick"
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    await asyncio.sleep(0)
    assert all(stopped.acquire(timeout=20) for _ in slow)


def test_a_flood_of_long_says_takes_only_its_share_of_the_worker(cpu, monkeypatch):
    rig, says, say = Rig(ScriptedModel()), [], ScriptedStream.say

    def costly_say(stream, text, final):
        cpu.seconds, rig.now = cpu.seconds + 0.01, rig.now + 0.01
        says.append(say(stream, text, final))

    monkeypatch.setattr(ScriptedStream, "say", costly_say)
    live, flood = rig.connect(mode="duplex").send(silence(4)), rig.connect(mode="turn")
    flood.share = Share(Shares(lambda _: True, lambda: rig.now))
    for _ in range(250):
        flood.command(Say("word " * 3980), at=1).command(Interrupt(), at=1)
    rig.run(4.2)
    assert len(live.latencies()) == 50 and max(live.latencies()) < 0.025 and not live.codes
    assert SPARE < len(says) * 0.01 / 3.2 <= OWN + SPARE
    rig.run(10)
    assert len(says) == 250  # slowed, and not lost


@pytest.mark.parametrize(
    "text",
    [
        lambda: '{"type": "clear", "x": [' + "[]," * 5_000_000 + "[]]}",
        lambda: '{"type": "clear", "x": [' + "0," * MAX_JSON_VALUES + "0]}",
        lambda: '{"type": "say", "text": "' + "A" * 2 * MAX_JSON_CHARS + '"}',
        lambda: '{"audio": "' + "A" * 3 * MAX_JSON_CHARS + '", "x": "' + "A" * MAX_JSON_CHARS + '"}',
        lambda: '{"type": "x", "audio": "' + "A" * 2 * MAX_JSON_CHARS + '!"}',
        lambda: '{"type": "x", "audio": "' + "A" * 2 * MAX_JSON_CHARS,
    ],
)
async def test_json_that_would_take_long_is_refused_before_it_is_parsed(text, monkeypatch):
    monkeypatch.setattr(reading, "parse", None)
    with pytest.raises(DuplexError, match="at most 50000 values and 2 MiB"):
        await read_json(text())


@pytest.mark.parametrize("escapes", [{}, {"/": "\\/"}, {"+": "\\u002B", "/": "\\/"}])
@pytest.mark.parametrize("size", [2_000_000, 2_000_001, 2_000_002])
async def test_long_base64_is_decoded_in_pieces_however_its_encoder_escaped_it(size, escapes, monkeypatch):
    data, pauses = random.Random(size).randbytes(size), []
    monkeypatch.setattr(reading, "pause", lambda: pauses.append(1) or asyncio.sleep(0))
    text = json.dumps({"type": "start", "options": {"prompt": 'A "b", c', "voice": {"base64": "%s"}}}, indent=1)
    opening = wire.decode_opening(
        await read_json(text % base64.b64encode(data).decode().translate(str.maketrans(escapes)))
    )
    assert opening.options == {"prompt": 'A "b", c', "voice": data}
    assert len(pauses) > size / 100_000
