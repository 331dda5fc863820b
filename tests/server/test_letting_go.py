"""Sockets end promptly and with the right word, however their peers behave."""

import asyncio
import json
import socket
import time

import httpx
import pytest
from websockets.asyncio.client import connect

from duplex import DuplexError
from duplex.runtime import call
from duplex.scheduler.costs import Cost, Costs
from duplex.streaming.client import hang_up
from duplex_server import bounds
from tests.server.test_native import next_json, started
from tests.support.audio import silence
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving


async def resumed(server, ready):
    """Only for a `turn` call that has had no event."""
    connection = await connect(f"{server.url}/v1/duplex?worker={ready['worker']}")
    await connection.send(json.dumps({"type": "resume", "token": ready["token"], "received": 0}))
    await next_json(connection, "resumed")
    return connection


async def test_a_hang_up_that_a_failed_send_finds_first_frees_the_call():
    with serving(ScriptedModel(), resume_s=600) as server:
        connection, _ = await started(server, options={"realtime": False}, encoding="s16", resumable=True)
        await connection.send(bytes(340 * 48_000))  # the server's reader is busy with this from now on
        await connection.recv()
        await eventually(lambda: server.runtime.worker.core.stats.frames > 10)
        await hang_up(connection)
        await eventually(lambda: not server.runtime.worker.calls)


async def test_a_caller_who_vanishes_behind_its_unread_input_is_not_worked_for():
    slow_encoder = Costs(Cost(1e-4), Cost(0, 0.05), Cost(1e-4), Cost(1e-4))  # it would take minutes, and send nothing
    with serving(ScriptedModel(costs=slow_encoder, spend=time.sleep)) as server:
        options = {"realtime": False, "endpointing": "manual", "input_rate": 8000}
        connection, _ = await started(server, options=options, encoding="s16")
        for seconds in (600, 1, 1):
            await connection.send(b"\x10" * seconds * 16_000)
        await eventually(lambda: server.runtime.worker.stats.input_frames)
        connection.transport.abort()
        await eventually(lambda: not server.runtime.worker.calls, seconds=10)


async def test_the_socket_of_a_caller_who_never_reads_again_is_closed(monkeypatch):
    monkeypatch.setattr(call, "SLOW_READER_S", 0.1)
    monkeypatch.setattr("duplex_server.transports.websocket.FLUSH_S", 0.1)
    monkeypatch.setattr("duplex_server.driver.FLUSH_S", 0.1)
    monkeypatch.setattr(bounds, "LINGER_S", 0.1)
    with serving(ScriptedModel()) as server:
        deaf, _ = await started(server, options={"realtime": False, "input_rate": 8000, "output_rate": 192_000})
        await deaf.send(silence(100, 8000).tobytes())
        await eventually(lambda: not server.server.server_state.connections)
        deaf.transport.abort()


async def test_so_is_that_of_a_download_that_nobody_reads(tmp_path):
    (tmp_path / "large").write_bytes(bytes(2**25))
    with serving(ScriptedModel(), page=tmp_path, handshake_s=0.3) as server:
        state = server.server.server_state
        with socket.create_connection(("127.0.0.1", server.port)) as deaf:
            deaf.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert deaf.recv(12) == b"HTTP/1.1 200"
            await eventually(lambda: not state.connections and not state.tasks)


async def test_a_socket_that_is_taken_over_is_told_and_closed_and_the_call_goes_on():
    with serving(ScriptedModel()) as server:
        old, ready = await started(server, options={"mode": "turn"}, resumable=True)
        for _ in range(2):
            new = await resumed(server, ready)
            assert (await next_json(old, "fatal"))["code"] == "resumed_elsewhere"
            await asyncio.wait_for(old.wait_closed(), 20)
            await eventually(lambda: server.server.gateway.connections == 1)
            old = new
        await new.send(json.dumps({"type": "say", "text": "Still here."}))
        assert (await next_json(new, "transcript"))["text"] == "Still here."
        await new.close()
        await eventually(lambda: not server.server.gateway.connections and not server.runtime.worker.calls)


@pytest.mark.parametrize(
    ("error", "close_code"),
    [(DuplexError("server_stopping", "Going.", 1), 1013), (DuplexError("engine_failed", "Gone."), 1008)],
)
async def test_a_resumed_call_ends_as_any_other_does(error, close_code):
    with serving(ScriptedModel()) as server:
        dropped, ready = await started(server, options={"mode": "turn"}, resumable=True)
        dropped.transport.abort()
        connections = [await resumed(server, ready), (await started(server, options={"mode": "turn"}))[0]]
        server.server.gateway.runtime.runner.fail(error)
        for connection in connections:
            assert (await next_json(connection, "fatal"))["code"] == error.code
            await connection.wait_closed()
            assert connection.close_code == close_code


async def test_ready_and_fullness_count_connections():
    def seen():
        metrics = httpx.get(f"{server.http}/metrics").text
        return httpx.get(f"{server.http}/ready").status_code, metrics.split("\nduplex_fullness ")[1].split()[0]

    with serving(ScriptedModel(), max_connections=2) as server:
        assert seen() == (200, "0.0")
        async with connect(f"{server.url}/v1/duplex"):
            assert seen() == (200, "0.5")
            async with connect(f"{server.url}/v1/duplex"):
                assert seen() == (503, "1.0")
        await eventually(lambda: seen() == (200, "0.0"))


async def test_the_server_pings_a_silent_socket():
    """A proxy closes a tunnel that carries nothing."""
    with serving(ScriptedModel()) as server:
        assert server.server.config.ws_ping_interval < 60
        server.server.config.ws_ping_interval = 0.05
        connection, _ = await started(server, options={"mode": "turn"})
        frames, process_event = [], connection.process_event
        connection.process_event = lambda frame: (frames.append(frame.opcode.name), process_event(frame))
        await eventually(lambda: "PING" in frames)
        await connection.close()
