"""The demo keeps people's work, and tells them the truth."""

import asyncio
import dataclasses
import re
import threading

import numpy as np
import pytest
import soundfile
from playwright.async_api import expect

from duplex import DuplexError
from duplex_clients.browser import DEMO
from tests.agent.test_answering import ONE, TWO
from tests.agent.test_tools import add, with_chat
from tests.support.audio import silence
from tests.support.chat_server import call
from tests.support.demo import downloaded, send, start_without_a_microphone, wav
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually, serving

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="module")]
COUNTING = " ".join(f"w{number}" for number in range(300))


async def test_settings_outlast_a_reload_and_a_preset_erases_nothing(tab, quiet):
    model = ScriptedModel()
    model.info = dataclasses.replace(model.info, adapters=("clinic",))
    chosen = {"voice": "/upload", "mode": "push", "language": "es", "lora": "clinic", "source": "file"}
    with serving(model, page=DEMO) as server:
        async with tab() as page:
            await page.goto(server.http)
            for preset, words in (("My own", "You are a pirate."), ("Teacher", "You teach maths.")):
                await page.select_option("#preset", preset)
                await page.fill("#prompt", words)
            for name, value in chosen.items():
                await page.select_option(f"#{name}", value)
            for field in ("#clip", "#file"):
                await page.set_input_files(field, quiet)
            await page.wait_for_timeout(300)
            await page.reload()
            for name, value in {**chosen, "prompt": "You teach maths."}.items():
                await expect(page.locator(f"#{name}")).to_have_value(value)
            await page.click("#reset")
            await expect(page.locator("#prompt")).to_have_value(re.compile("wise and friendly"))
            await page.select_option("#preset", "My own")
            await page.click("#call")
            await expect(page.locator("#transcript .note")).to_contain_text("no voice for Spanish.")
    (stream,) = model.streams
    assert (stream.persona.prompt, stream.persona.voice) == ("You are a pirate.", quiet.read_bytes())
    assert (stream.options.lora, stream.options.language) == ("clinic", "es")


async def test_the_last_call_survives_a_double_click_and_failed_starts(tab, quiet, tmp_path):
    (empty := tmp_path / "empty.wav").touch()
    (text := tmp_path / "notes.wav").write_text("not audio")
    with serving(ScriptedModel(), page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, quiet)
            await send(page, "Keep this", "#say")
            await expect(page.locator("#transcript span")).to_have_text("Keep this")
            await expect(page.locator("#state")).to_have_text("Listening")
            await page.wait_for_timeout(600)
            await page.dblclick("#call")
            await expect(page.locator("#state")).to_have_text("You hung up")

            async def fails_with(words):
                await page.click("#call")
                await expect(page.locator("#problem")).to_contain_text(words)

            await page.set_input_files("#file", text)
            await fails_with("notes.wav is not audio that this browser can play. Choose a WAV")
            await page.set_input_files("#file", quiet)
            await page.select_option("#voice", "/upload")
            await page.set_input_files("#clip", empty)
            await fails_with("empty.wav is empty. Choose another clip")
            await page.select_option("#voice", "")
            server.server.gateway.draining = server.server.gateway.connections = 1  # as if another call were ending
            await fails_with("shutting down. Wait until")
            assert "Agent: Keep this\n" in (await downloaded(page, "#save-text")).read_text()
            assert np.abs(soundfile.read(await downloaded(page, "#save-audio"))[0]).max() > 0.1
        assert len(server.runtime.model.streams) == 1


async def test_keys_are_told_apart_and_enter_does_not_hang_up(tab, quiet):
    with serving(ScriptedModel(), page=DEMO, api_keys=("sésame",)) as server:
        async with tab() as page:
            await page.goto(server.http)
            await page.select_option("#source", "file")
            await page.set_input_files("#file", quiet)
            for key, words in (("wrong", "did not accept that key. Check"), ("“sésame”", "has the character “")):
                await send(page, key, "#key")
                await expect(page.locator("#problem")).to_contain_text(words)
            await send(page, "sésame", "#key")
            await expect(page.locator("#state")).to_have_text("Listening")
            await page.press("#key", "Enter")
            await send(page, "Still here", "#say")
            await expect(page.locator("#transcript span")).to_have_text("Still here")
            await page.reload()
            await expect(page.locator("#model")).to_have_text("scripted on cpu")


async def test_typed_messages_tools_and_stages_are_shown_and_a_failure_is_until_the_next_answer(tab, quiet):
    async def agent(incoming):
        async with incoming.answer(tools=[add]) as session:
            async for _ in session:
                pass

    rules = {"mute": [""], "broken": [DuplexError("answer_failed", "The chat server hung.")], "sum": [call("add", a=1)]}
    with serving(with_chat(rules, agent=agent), page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, quiet)
            for text, words in (("mute", "was empty. Ask again"), ("broken", "check the chat server")):
                await send(page, text)
                await expect(page.locator("#problem")).to_contain_text(words)
                await expect(page.locator("#transcript .agent").last).to_contain_text("say that again?")
                await expect(page.locator("#state")).to_have_text("Listening")
                await expect(page.locator("#problem")).to_contain_text(words)
            await send(page, "<b>sum")
            await expect(page.locator("#transcript .tool")).to_contain_text('add({"a":1}) gave')
            await expect(page.locator("#transcript .user span")).to_have_text(["mute", "broken", "<b>sum"])
            await expect(page.locator("#transcript .agent small").first).to_have_text(re.compile(r"voice \d+ ms"))
            await expect(page.locator("#problem")).to_be_hidden()


async def test_hanging_up_mid_answer_saves_only_the_words_that_were_played(tab, quiet):
    with serving(ScriptedModel(frames_per_word=1), page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, quiet, "push")
            await send(page, COUNTING, "#say")
            await expect(page.locator("#transcript")).to_contain_text("w12")
            await page.click("#call")
            pcm, rate = soundfile.read(await downloaded(page, "#save-audio"))
            text = (await downloaded(page, "#save-text")).read_text()
    blocks = np.abs(pcm[: len(pcm) // (rate // 100) * (rate // 100), 1]).reshape(-1, rate // 100).max(1)
    played_words = (blocks > 0.05).sum() / 8
    assert played_words - 1.5 < len(re.findall(r"w\d+", text)) < played_words + 1.1 and "(interrupted)" in text


async def test_hanging_up_while_it_thinks_keeps_the_question_even_for_a_save_straight_after(tab, tmp_path):
    engine, may_answer = with_chat({}), threading.Event()
    hear = engine.backends.hear

    async def slowly(*speech):
        await eventually(may_answer.is_set)
        return await hear(*speech)

    engine.backends.hear = slowly
    with serving(engine, page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, wav(tmp_path / "one.wav", ONE))
            await expect(page.locator("#state")).to_have_text("Thinking…")
            await page.click("#call")
            await expect(page.locator("#state")).to_have_text("You hung up")
            async with page.expect_download() as early:
                await page.click("#save-text")
                may_answer.set()
            assert (await (await early.value).path()).read_text().endswith("You: one\n")
            await expect(page.locator("#transcript span")).to_have_text(["one"])
            await eventually(lambda: not server.runtime.worker.calls, seconds=8)
            assert (await downloaded(page, "#save-text")).read_text().endswith("You: one\n")


async def test_an_answer_that_is_cut_at_its_first_sound_leaves_no_bubble_and_say_this_is_said_at_once(tab, quiet):
    interrupt_at_the_first_word = """() => new MutationObserver((_, observer) => {
        observer.disconnect();
        document.getElementById("interrupt").click();
    }).observe(document.getElementById("transcript"), { childList: true })"""
    with serving(ScriptedModel(), page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, quiet)
            await expect(page.locator("#state")).to_have_text("Listening")
            await page.evaluate(interrupt_at_the_first_word)
            await send(page, "Unheard words", "#say")
            await asyncio.sleep(1)
            await send(page, COUNTING, "#say")  # which takes over a minute
            await expect(page.locator("#transcript")).to_contain_text("w1")
            await send(page, "Now this", "#say")
            await expect(page.locator("#transcript span")).to_have_text([re.compile("^w0"), "Now this"])


async def test_push_to_talk_takes_recordings_and_leaves_other_buttons_their_keys(tab, tmp_path):
    with serving(with_chat({"one": ["First."], "two": ["Second."]}), page=DEMO) as server:
        async with tab() as page:
            await start_without_a_microphone(page, server.http, wav(tmp_path / "one.wav", silence(0.3), ONE), "push")
            await expect(page.locator("#transcript span")).to_have_text(["one", "First."])
            await expect(page.locator("#state")).to_have_text("Listening")
            await page.wait_for_timeout(500)
            await page.set_input_files("#another", wav(tmp_path / "two.wav", TWO))
            await expect(page.locator("#transcript span")).to_have_text(["one", "First.", "two", "Second."])
            await page.press("#mute", "Space")
            await expect(page.locator("#mute")).to_have_attribute("aria-pressed", "true")
            await page.focus("#talk")
            await page.keyboard.down("Enter")
            await expect(page.locator("#state")).to_have_text("You are speaking")
            await page.keyboard.up("Enter")
            await expect(page.locator("#talk")).to_have_attribute("aria-pressed", "false")
