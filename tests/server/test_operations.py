"""Faults, shutting down, metrics and logs."""

import asyncio
import json
import signal
import subprocess
import threading

import httpx
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from duplex import DuplexError, DuplexSession
from duplex.options import SessionOptions
from duplex_clients.cli.main import main
from tests.support.audio import joined, require_program, silence, tone
from tests.support.cli import REAL, duplex, served
from tests.support.conversation import converse, loaded, of_type, until
from tests.support.hearing import ToneTranscriber
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import eventually, serving


def code(server, path):
    return httpx.get(server.http + path).status_code


@pytest.mark.parametrize("fault", ["dies", "sticks"])
async def test_a_failed_worker_fails_health_and_tells_every_caller(monkeypatch, fault):
    monkeypatch.setattr("duplex.core.core.STUCK_S", 1.0)
    unstick = threading.Event()
    with serving(ScriptedModel()) as server:
        async with DuplexSession.connect(server.url) as one, DuplexSession.connect(server.url, mode="turn") as two:
            assert code(server, "/health") == 200
            server.runtime.worker.run_pass = unstick.wait if fault == "sticks" else lambda: 1 / 0
            for session in (one, two):
                with pytest.raises(DuplexError) as caught:
                    await until(session, "nothing")
                assert caught.value.code == "engine_failed"
        assert (code(server, "/health"), code(server, "/ready")) == (503, 503)
        unstick.set()


async def test_sigterm_fails_ready_lets_a_call_finish_and_exits_0():
    with served("--detector=energy") as server:
        async with DuplexSession.connect(server.url, mode="turn", realtime=False) as session:
            server.process.terminate()
            await eventually(lambda: code(server, "/ready") == 503)
            assert code(server, "/health") == 200
            with pytest.raises(DuplexError, match="shutting down"):
                await DuplexSession.connect(server.url).__aenter__()
            await session.send(tone(1))
            await session.end()
            assert [event.text async for event in session if event.type == "transcript"] == [REPLY]
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(("number", "grace_s"), [(signal.SIGTERM, 0.2), (signal.SIGINT, 600)])
async def test_a_call_that_outlasts_the_grace_is_told(number, grace_s):
    with served("--detector=energy", DUPLEX_GRACE_S=grace_s) as server:
        async with DuplexSession.connect(server.url) as session:
            server.process.send_signal(number)
            with pytest.raises(DuplexError) as caught:
                await until(session, "nothing")
        assert caught.value.code == "server_stopping"
        assert server.process.wait(30) == 0


async def test_metrics_show_the_engine():
    with serving(ScriptedModel()) as server:
        await converse(DuplexSession.connect(server.url, realtime=False), silence(0.8))
        async with DuplexSession.connect(server.url, mode="turn", realtime=False) as session:
            await session.send(tone(0.4))
            await until(session, "user_started")
            families = text_string_to_metric_families(httpx.get(f"{server.http}/metrics").text)
    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert (values["duplex_calls", "user"], values["duplex_calls", "agent"]) == (1, 0)
    assert (
        values["duplex_step_seconds_count",]
        == values["duplex_batch_size_bucket", "1"]
        == values["duplex_frames_total",]
        == 11
    )
    assert (values["duplex_prefix_hits_total",], values["duplex_pages_used", "device"]) == (3, 4)
    assert values["duplex_late_frames_total",] == values["duplex_parked_calls",] == 0


async def test_logs_have_session_ids_and_none_of_the_callers_words_or_keys():
    variables = {
        "DUPLEX_API_KEY": "hush1,hush2",
        "DUPLEX_LOG_FORMAT": "json",
        "DUPLEX_PORT": "not used: there is a flag",
    }
    with served("--detector=energy", **variables) as server:
        session = DuplexSession.connect(server.url, api_key="hush2", prompt="hush3", mode="turn", realtime=False)
        assert of_type(await converse(session, joined(tone(1), silence(1))), "transcript")
        for options in ({"api_key": "hush4"}, {"api_key": "hush1", "voice": "hush5"}):
            with pytest.raises(DuplexError):
                await DuplexSession.connect(f"{server.url}?text_prompt=hush6", **options).__aenter__()
        await eventually(lambda: sum("call ended" in line for line in server.log) == 2)
    records = [json.loads(line) for line in server.log]
    ended = {record["session"]: record["reason"] for record in records if record["message"] == "call ended"}
    assert ended.pop(session._link._ready["session_id"]) == "finished"
    assert list(ended.values()) == ["unknown_voice"]
    assert not [record for record in records if record["level"] == "error"]
    assert "hush" not in "".join(server.log) and "appointment" not in "".join(server.log)


@pytest.mark.slow
def test_a_public_address_with_no_key_gets_a_warning():
    # The model is missing, so the server stops before it accepts anyone.
    assert "Anyone who can reach" in duplex("serve", "--host=0.0.0.0", "--port=0", "--model=none").stderr
    assert "Anyone" not in duplex("serve", "--port=0", "--model=none").stderr


def test_an_empty_key_is_an_error_and_not_an_open_server():
    result = duplex("serve", "--port=0", "--model=none", DUPLEX_API_KEY="")
    assert result.returncode == 1 and "key is empty" in result.stderr


async def test_pings_are_answered_while_a_long_voice_clip_is_prepared():
    model, release = ScriptedModel(), threading.Event()
    prepare = model.prepare
    model.prepare = lambda prompt, voice: (voice and release.wait(), prepare(prompt, voice))[1]
    with serving(model) as server:
        slow = DuplexSession.connect(server.url, voice=b"a clip")
        opening = asyncio.create_task(slow.__aenter__())
        await eventually(lambda: server.runtime.connecting)
        await (await slow._link._socket.ping())
        assert len(await converse(DuplexSession.connect(server.url, realtime=False), silence(0.4))) == 6
        release.set()
        await opening
        await slow.__aexit__()


async def test_a_dead_cuda_context_fails_the_engine_and_not_one_call_after_another(tiny, monkeypatch):
    def dead(*arguments):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with serving(tiny) as server:
        monkeypatch.setattr(tiny.runner, "launch", dead)
        with pytest.raises(DuplexError) as caught:
            async with DuplexSession.connect(server.url) as session:
                await until(session, "nothing")
        assert (caught.value.code, code(server, "/health"), code(server, "/ready")) == ("engine_failed", 503, 503)


async def test_a_high_figure_for_the_hosts_time_fades_when_too_few_calls_are_left_to_measure_it(monkeypatch):
    monkeypatch.setattr("duplex.scheduler.host.SAMPLE_S", 0.05)
    with serving(ScriptedModel()) as server:
        async with DuplexSession.connect(server.url, mode="turn"):
            server.runtime.worker.host.seconds = 10.0
            assert server.server.gateway.room({"mode": "turn"}).refusal
            await eventually(lambda: code(server, "/ready") == 200)


async def test_as_process_1_it_obeys_sigterm_while_it_loads(tmp_path):
    unshare = [require_program("unshare"), "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine allows no PID namespace")
    loading = tmp_path / "loading"
    (tmp_path / "slow.py").write_text(f"import time\nopen({str(loading)!r}, 'w')\ntime.sleep(600)")
    with subprocess.Popen([*unshare, *REAL, "serve", "--port=0", f"--agent={tmp_path}/slow.py:agent"]) as parent:
        try:
            await eventually(loading.exists, 120)
            (server,) = psutil.Process(parent.pid).children()
            server.terminate()
            assert parent.wait(30) == 128 + signal.SIGTERM
        finally:
            parent.kill()


def test_a_pages_hidden_files_are_not_served(tmp_path):
    public = ["index.html", "js/app.min.js", ".well-known/security.txt"]
    hidden = [".env", ".git/config", "js/.env.local", ".well-known/.env"]
    for name in public + hidden:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("contents")
    with serving(ScriptedModel(), page=tmp_path) as server, httpx.Client(base_url=server.http) as client:
        assert {client.get(f"/{name}").status_code for name in ["", *public]} == {200}
        assert {client.get(f"/{name}").status_code for name in [*hidden, "%2eenv", "js/%2e%2e/.env", ".git/"]} == {404}


@pytest.mark.parametrize("flag", ["--ssl={}/tls", "--record={}/calls", "--agent={}/clinic.py:clinic"])
def test_a_page_whose_folder_holds_private_files_is_refused(tmp_path, capsys, monkeypatch, flag):
    monkeypatch.setattr("duplex_clients.cli.serve.configure_logs", lambda *arguments: None)
    (tmp_path / "index.html").touch()
    assert main(["serve", "--port=0", "--model=none", f"--static={tmp_path}", flag.format(tmp_path)]) == 1
    assert "anyone could download it" in capsys.readouterr().err


async def test_a_full_transcriber_gives_one_answer_everywhere():
    engine = loaded(ScriptedModel(), ToneTranscriber, transcriber="tones", max_sessions=1)
    with serving(engine) as server:
        assert server.runtime.info.modes[0] == "duplex" and code(server, "/ready") == 200
        async with DuplexSession.connect(server.url, transcribe=True):
            assert server.runtime.worker.room(SessionOptions(mode="duplex")).fullness < 1
            assert code(server, "/ready") == 503
            assert "\nduplex_fullness 1.0\n" in httpx.get(f"{server.http}/metrics").text
            with pytest.raises(InvalidStatus, match="503"):  # before the upgrade, so a proxy can try another
                await connect(f"{server.url}/v1/live/sessions")
        await eventually(lambda: code(server, "/ready") == 200)
