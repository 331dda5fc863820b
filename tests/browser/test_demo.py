import re

import numpy as np
import pytest
import soundfile
from playwright.async_api import expect

from duplex import DuplexSession
from duplex.turns.playback import Playback
from duplex_clients.browser import DEMO
from tests.support.audio import silence, speech, tone
from tests.support.chromium import browsing
from tests.support.demo import downloaded, start_without_a_microphone, wav
from tests.support.relay import Relay
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="module")]
MARKUP = "<img/src=x/onerror=alert(1)>"


async def test_a_turn_and_an_interruption_through_the_microphone(tmp_path, monkeypatch):
    reports, played = [], Playback.played
    monkeypatch.setattr(Playback, "played", lambda *arguments: (reports.append(arguments[2]), played(*arguments)))
    talk = (
        silence(2),
        speech("When is my appointment?"),
        silence(3),
        speech("Sorry, could you say that again, please?"),
        silence(1),
    )
    model = ScriptedModel(f"{MARKUP} " + "word " * 200, modes=("turn",))
    with serving(model, "silero", page=DEMO) as server:
        async with browsing(wav(tmp_path / "microphone.wav", *talk)) as page:
            await page.goto(server.http)
            await page.select_option("#preset", "Bike shop")
            await page.select_option("#voice", "NATF2")
            await page.press("#call", "Enter")
            await expect(page.locator("#state")).to_have_text("You are speaking")
            await expect(page.locator("#transcript b")).to_have_text(["Agent, interrupted", "Agent"])
            await expect(page.locator("#reply-ms")).to_have_text(re.compile(r"\d+ ms"))
            await expect(page.locator("#transcript span").first).to_contain_text(MARKUP)
            assert not await page.locator("#transcript img").count()
            await page.click("#call")
            await eventually(lambda: not server.runtime.worker.calls, seconds=10)
            pcm, rate = soundfile.read(await downloaded(page, "#save-audio"))
            text = (await downloaded(page, "#save-text")).read_text()
    assert (model.streams[0].persona.voice, "bicycle" in model.streams[0].persona.prompt) == ("NATF2", True)
    user_at, agent_at = (np.flatnonzero(np.abs(side) > 0.05)[0] / rate for side in pcm.T)
    assert user_at + 1 < agent_at
    assert len(reports) == 1 and 500 < reports[0] < 4000
    assert re.fullmatch(rf"\[0:0\d\] Agent: {re.escape(MARKUP)}( word)+ \(interrupted\)", text.splitlines()[0])


@pytest.mark.parametrize("rate", [16_000, 44_100])
async def test_a_recording_and_an_uploaded_voice_at_any_device_rate(tab, tmp_path, rate):
    recording, model = wav(tmp_path / "in.wav", tone(1), silence(0.1)), ScriptedModel()
    with serving(model, page=DEMO) as server:
        async with tab() as page:
            await page.add_init_script(
                f"AudioContext = class extends AudioContext {{ constructor() {{ super({{sampleRate: {rate}}}) }} }}"
            )
            await page.goto(server.http)
            await page.select_option("#voice", label="Upload a clip…")
            await page.set_input_files("#clip", recording)
            await page.select_option("#source", "file")
            await page.set_input_files("#file", recording)
            await page.click("#call")
            await expect(page.locator("#transcript")).to_contain_text("Tuesday")
            await expect(page.locator("#frame-ms")).to_have_text(re.compile(r"\d+ ms"))
            pcm, saved_rate = soundfile.read(await downloaded(page, "#save-audio"))
    assert model.streams[0].persona.voice == recording.read_bytes() and saved_rate == rate
    assert np.abs(np.fft.rfft(pcm, axis=0)).argmax(0) * rate / len(pcm) == pytest.approx([330, 225], abs=5)


async def test_push_to_talk_say_and_interrupt_by_keyboard_on_a_phone(tab, quiet):
    with serving(ScriptedModel("word " * 200), page=DEMO) as server:
        async with tab(viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
            await start_without_a_microphone(page, server.http, quiet, "push")
            await expect(page.locator("#state")).to_have_text("Listening")
            await page.keyboard.down("Space")
            await expect(page.locator("#state")).to_have_text("You are speaking")
            await page.keyboard.up("Space")
            await expect(page.locator("#state")).to_have_text("The agent is speaking")
            await page.press("#interrupt", "Enter")
            await expect(page.locator("#state")).to_have_text("Listening")
            await page.locator("#say").press_sequentially("Good day\n")
            await expect(page.locator("#transcript span").last).to_have_text("Good day")
            assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_mute_ends_the_users_turn(tab, tmp_path):
    with serving(ScriptedModel(), page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, wav(tmp_path / "long.wav", tone(90)))
            await expect(page.locator("#state")).to_have_text("You are speaking")
            await page.click("#mute")
            await expect(page.locator("#state")).to_have_text("The agent is speaking")


async def test_it_resumes_after_a_drop_and_says_when_it_cannot(tab, quiet):
    words = " ".join(map(str, range(12)))
    with serving(ScriptedModel(), page=DEMO, resume_s=3) as server:
        async with Relay(server.port) as relay, tab() as page:
            await start_without_a_microphone(page, f"http://127.0.0.1:{relay.port}", quiet)
            await page.fill("#say", words)
            await page.press("#say", "Enter")
            await expect(page.locator("#transcript")).to_contain_text("1")
            relay.cut()
            await expect(page.locator("#transcript span")).to_have_text(words)
            assert len(server.runtime.model.streams) == 1

            relay.refusing = True
            relay.cut()
            await expect(page.locator("#state")).to_have_text("Reconnecting…")
            await eventually(lambda: not server.runtime.worker.calls)
            relay.refusing = False
            await expect(page.locator("#problem")).to_contain_text("The connection was lost")


async def test_each_obstacle_gets_a_plain_message(tab, quiet):
    with serving(ScriptedModel(sessions=1), page=DEMO, api_keys=("a key/+",)) as server:
        async with tab() as page:
            problem = page.locator("#problem")
            await page.goto(server.http)
            await expect(problem).to_contain_text("needs an API key")
            await page.fill("#key", "a key/+")
            await page.press("#key", "Enter")
            await expect(page.locator("#transcript .note")).to_contain_text("microphone was refused")
            await page.click("#call")
            await eventually(lambda: not server.runtime.worker.calls)
            await page.select_option("#source", "file")
            await page.set_input_files("#file", quiet)
            async with DuplexSession.connect(server.url, api_key="a key/+"):
                await page.click("#call")
                await expect(problem).to_contain_text("server is full")
            await page.click("#call")
            await expect(page.locator("#state")).to_have_text("Listening")


async def test_an_insecure_origin_and_one_that_is_not_allowed_are_explained(tab):
    with serving(ScriptedModel(), page=DEMO) as server:
        async with tab(servers=2) as page:
            await page.goto(f"http://duplex.test:{server.port}")
            await expect(page.locator("#problem")).to_contain_text("https or localhost")
            await page.goto(url := f"http://other.localhost:{server.port}")
            await page.click("#call")
            await expect(page.locator("#problem")).to_contain_text(f"--allow-origin {url}")


async def test_the_jitter_buffer_grows_until_it_covers_the_jitter_and_flushes(tab):
    script = """async () => {
        Object.assign(globalThis, { AudioWorkletProcessor: Object, registerProcessor() {} });
        const { JitterBuffer } = await import("./v1/js/worklet.js");
        const buffer = new JitterBuffer(8000, true), block = new Float32Array(80), underruns = [];
        const frame = new Int16Array(640).fill(9000);
        for (let ms = 0, sent = 0; ms < 20000; ms += 10) {  // every tenth frame is held up for 200 ms
            for (; sent * 80 + (sent % 10 === 9 ? 200 : 0) <= ms; sent++) buffer.push(frame, 7);
            buffer.fill(block);
            underruns.push(buffer.underruns);
        }
        const played = buffer.flush(7);
        buffer.fill(block);
        return [underruns[500], underruns.at(-1), buffer.targetMs, played, block.at(-1)];
    }"""
    with serving(ScriptedModel(), page=DEMO) as server:
        async with tab() as page:
            await page.goto(server.http)
            early, in_all, target_ms, played_ms, last_sample = await page.evaluate(script)
    assert 0 < early == in_all and target_ms > 80
    assert 19_500 < played_ms < 19_900 and last_sample == 0
