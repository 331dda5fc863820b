"""`--record`."""

import asyncio
import json
import threading

import httpx
import numpy as np
import pytest
import soundfile

from duplex import DuplexSession
from duplex.runtime import recorder
from tests.agent.test_answering import ONE
from tests.agent.test_tools import add, with_chat
from tests.support.audio import joined, silence, tone
from tests.support.chat_server import call
from tests.support.cli import served
from tests.support.conversation import converse, of_type, until
from tests.support.server import eventually


def read(folder):
    (record,), (audio,) = folder.glob("*.jsonl"), folder.glob("*.wav")
    return [json.loads(line) for line in record.read_text().splitlines()], soundfile.read(audio, dtype="float32")[0]


async def test_both_sides_are_on_one_timeline_beside_the_turns_tools_and_timings(tmp_path):
    question = joined(silence(0.8), ONE, silence(3.2))
    async with with_chat({"one": [call("add", a=1)]}, record=tmp_path) as engine:
        session = engine.session(tools=[add], metadata={"caller": "<b>é"}, realtime=False)
        events = await converse(session, question)
    lines, audio = read(tmp_path)
    assert (lines[0]["schema_version"], lines[0]["id"], lines[0]["metadata"]) == (1, session.id, {"caller": "<b>é"})
    types = [line["type"] for line in lines[1:] if line["type"] not in ("word", "tool_started")]
    assert types == [event.type for event in events if event.type not in ("audio", "text")] + ["end"]
    words = [(line["at_ms"], line["text"]) for line in lines if line["type"] == "word"]
    assert words == [(event.at_ms, event.text) for event in of_type(events, "text")]
    assert {"tool", "timing", "turn", "transcript"} <= {line["type"] for line in lines}
    np.testing.assert_allclose(audio[: len(question), 0], question, atol=1e-4)
    for event in of_type(events, "audio"):
        np.testing.assert_allclose(audio[event.at_ms * 24 :][:1920, 1], event.pcm, atol=1e-4)
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.iterdir())


async def test_the_files_are_whole_after_a_kill(tmp_path):
    with served("--detector=energy", "--record", tmp_path) as server:
        async with DuplexSession.connect(server.url, mode="turn", realtime=False) as session:
            await session.send(joined(tone(1), silence(6)))
            await session.reply()
            assert 'duplex_reply_seconds_count{stage="voice"} 1' in httpx.get(f"{server.http}/metrics").text
            await asyncio.sleep(2)
            server.process.kill()
            lines, audio = read(tmp_path)
    assert lines[-1]["type"] == "transcript" and len(audio) >= 6.5 * 24_000 and np.abs(audio).max(0).min() > 0.1


@pytest.mark.parametrize("disk", ["full", "stuck"])
async def test_a_bad_disk_gives_a_warning_and_the_call_goes_on(tmp_path, monkeypatch, disk):
    unstick, really_open = threading.Event(), recorder.Recording._open

    def open_on_a_bad_disk(self):
        if disk == "full":
            self._path.with_suffix(".wav").symlink_to("/dev/full")
            monkeypatch.setattr(recorder, "open", lambda name, mode, opener: open(name, "wb"), raising=False)  # noqa: SIM115
        else:
            unstick.wait(20)
        return really_open(self)

    monkeypatch.setattr(recorder.Recording, "_open", open_on_a_bad_disk)
    monkeypatch.setattr(recorder, "MAX_ITEMS", 30 if disk == "stuck" else 2000)
    async with with_chat({}, record=tmp_path) as engine, engine.session(greeting="word " * 40) as session:
        events = (await session.reply()).events
        unstick.set()
        warnings = of_type(events, "warning") or (await until(session, "warning"))[-1:]
        await session.send_text("Hello")
        assert (await session.reply()).text == "Anything else?"
        await eventually(lambda: not engine.runtime.recorder._recordings)
    assert [event.code for event in warnings] == ["recording_failed"]
    assert ("No space" if disk == "full" else "too slow") in warnings[0].message
