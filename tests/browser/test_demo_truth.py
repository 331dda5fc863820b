"""What a new user meets in the demo: it shows what is so, stays put, and loses nothing."""

import asyncio
import contextlib
import re
import socket
import threading

import pytest
from playwright.async_api import expect

from duplex import DuplexError, tool
from duplex_clients.browser import DEMO
from tests.agent.test_tools import with_chat
from tests.support.chat_server import call
from tests.support.demo import downloaded, send, start_typed, wav
from tests.support.hearing import ONE
from tests.support.relay import Relay
from tests.support.server import eventually, serving

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="module")]
PHONE = {"width": 360, "height": 740}
RULES = {
    "look": ["Let me look.", call("search", words="bikes")],
    "long": ["word " * 200],
    "broken": [DuplexError("answer_failed", "The chat server hung. " * 20)],
}


class Desk:
    """An agent whose tool waits until it is let go. It hangs up at the key #."""

    def __init__(self):
        self.may_answer, self.may_finish, self.keys = threading.Event(), threading.Event(), ""

    @tool
    async def search(self, words: str) -> str:
        """Search."""
        await eventually(self.may_finish.is_set, seconds=60)
        return "three"

    async def __call__(self, incoming):
        await eventually(self.may_answer.is_set, seconds=60)
        async with incoming.answer(prompt="Be a desk.", tools=[self.search]) as session:
            async for event in session:
                self.keys += event.digit if event.type == "dtmf" else ""
                if self.keys.endswith("#"):
                    return await session.say("Goodbye for now.")


@pytest.fixture(scope="module")
def server():
    with serving(with_chat(RULES, agent=Desk()), page=DEMO, grace_s=0.1) as served:
        yield served


@pytest.fixture
def desk(server):
    desk = server.server.gateway.agent = Desk()
    desk.may_answer.set()
    yield desk
    desk.may_answer.set()
    desk.may_finish.set()


async def shows(page, name, text):
    await expect(page.locator(name)).to_have_text(text)


async def figure(page, name):
    return int((await page.text_content(f"#{name}-ms")).removesuffix(" ms"))


@pytest.mark.parametrize("source", ["microphone", "file"])
async def test_with_no_microphone_and_no_recording_the_call_is_typed(tab, server, desk, source):
    async with tab() as page:
        await page.goto(server.http)
        await page.select_option("#source", source)
        await page.click("#call")
        await expect(page.locator("#message")).to_be_focused()
        await page.keyboard.type("Hello\n")
        notes = [re.compile("refused, so this call is typed")] * (source == "microphone")  # and none about `prompt`
        await shows(page, "#transcript span", [*notes, "Hello", "Anything else?"])


async def test_the_figures_stay_true_after_typed_messages_and_a_stall(tab, server, desk, tmp_path):
    """While the page's audio stands still, the server makes up silence, and its clock runs ahead of the page's."""
    keep_the_context = "AudioContext = class extends AudioContext { constructor(o) { super(o); window.audio = this } }"
    async with tab() as page:
        await page.add_init_script(keep_the_context)
        await start_typed(page, server.http)
        await page.evaluate("audio.suspend()")
        await send(page, "long")
        await expect(page.locator("#transcript .agent")).to_contain_text("word " * 12)
        await page.evaluate("audio.resume()")
        answers = page.locator("#transcript .agent", has_text="Anything else?")
        for count in (1, 2):
            await send(page, "Hello")
            await expect(answers).to_have_count(count)
            await shows(page, "#state", "Listening")
        await page.set_input_files("#another", wav(tmp_path / "one.wav", ONE))
        await expect(answers).to_have_count(3)
        await shows(page, "#state", "Listening")
        stages = await page.locator("#transcript .agent small").last.text_content()
        waited_ms = int(re.match(r"end of turn (\d+) ms", stages)[1])
        assert 0 <= await figure(page, "frame") < 5000 and 400 < waited_ms < await figure(page, "reply") + 100


async def test_a_slow_tool_shows_as_running_in_its_place_and_stays_after_hanging_up(tab, server, desk):
    async with tab() as page:
        await start_typed(page, server.http)
        await send(page, "look")
        await shows(page, "#transcript .tool b", "Tool, running")
        await shows(page, "#transcript .agent span", "Let me look.")
        await shows(page, "#state", "Running a tool…")  # though the agent's turn is still open
        desk.may_finish.set()
        await expect(page.locator("#transcript .user ~ .tool ~ .agent")).to_contain_text("Result three")
        await shows(page, "#transcript .tool span", 'search({"words":"bikes"}) gave three')
        await shows(page, "#transcript .tool b", re.compile(r"Tool, [1-9]\d*\.\d s"))

        desk.may_finish.clear()
        await send(page, "look again")
        await shows(page, "#transcript .tool b >> nth=1", "Tool, running")
        await page.click("#call")
        await shows(page, "#transcript .tool b >> nth=1", "Tool, still running when the call ended")
        assert "(still running when the call ended)" in (await downloaded(page, "#save-text")).read_text()


async def test_words_that_follow_a_tool_in_the_same_turn_come_after_its_row(tab, server):
    script = """async () => {
        const { Record } = await import("./record.js");
        const call = { listeners: [], stats: { round_trip_ms: 0 }, on: (...pair) => call.listeners.push(pair) };
        const record = new Record().follow(call);
        const tell = (type, event) => call.listeners.forEach(([each, listener]) => each === type && listener(event));
        const say = (...pieces) => pieces.forEach((text) => tell("text", { turn_id: 1, text }));
        tell("turn", { kind: "agent_started", turn_id: 1, ago_ms: 0 });
        say(" Let", " me");
        tell("tool_started", { id: "a", name: "search", arguments: {} });
        say(" look.", " There", " are", " three.");
        tell("turn", { kind: "interrupted", turn_id: 1, ago_ms: 0 });
        tell("transcript", { turn_id: 1, text: "Let me look. There are" });
        return record.entries.map(({ text, remark }) => [text.trim(), remark]);
    }"""
    async with tab() as page:
        await page.goto(server.http)
        assert await page.evaluate(script) == [
            ["Let me look.", ""],
            ["search", "running"],
            ["There are", "interrupted"],
        ]


async def test_a_second_tab_erases_nothing(tab, server):
    async with tab() as page:
        second = await page.context.new_page()
        for each in (page, second):
            await each.goto(server.http)
            await shows(each, "#model", "scripted on cpu")
            await each.select_option("#preset", "My own")
        await page.fill("#prompt", "You are a pirate.")
        await expect(second.locator("#prompt")).to_have_value("You are a pirate.")
        await second.select_option("#language", "es")
        await page.wait_for_function("() => Object.values(localStorage).join().includes('\"es\"')")
        await page.reload()
        await expect(page.locator("#prompt")).to_have_value("You are a pirate.")
        await expect(page.locator("#language")).to_have_value("es")


async def test_on_a_phone_no_control_moves_whatever_is_shown(tab, server, desk):
    watch = """() => {
        window.places = new Set();
        const note = () => places.add(["call", "interrupt", "message"].map((id) => {
            const { offsetLeft, offsetTop } = document.getElementById(id);
            return [offsetLeft, offsetTop];
        }).join());
        new MutationObserver(note).observe(document.body, { subtree: true, childList: true, attributes: true });
    }"""
    async with tab(viewport=PHONE) as page:
        await start_typed(page, server.http)
        await page.evaluate(watch)
        await send(page, "long")
        await shows(page, "#state", "The agent is speaking")
        await send(page, "broken")
        await expect(page.locator("#problem")).to_be_visible()
        await shows(page, "#state", "Listening")
        await page.click("#keypad summary")
        await page.click("#call")
        await shows(page, "#state", "You hung up")
        assert await page.evaluate("[places.size, document.documentElement.scrollWidth]") == [1, 360]


@pytest.mark.parametrize("stuck", ["**/v1/models", "socket", "agent"])
async def test_a_server_that_hangs_at_the_start_is_given_up_on(tab, server, desk, stuck):
    async with tab() as page, contextlib.AsyncExitStack() as stack:
        await page.clock.install()
        await page.goto(server.http)
        await shows(page, "#model", "scripted on cpu")
        await page.select_option("#source", "typing")
        reached, advice = asyncio.Event(), "not answering. Check that it is running"
        if stuck == "socket":
            deaf = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            elsewhere = f"ws://127.0.0.1:{deaf.getsockname()[1]}"
            await page.evaluate(
                "url => { WebSocket = class extends WebSocket { constructor() { super(url) } } }", elsewhere
            )
            page.on("websocket", lambda _: reached.set())
        elif stuck == "agent":
            desk.may_answer.clear()
            page.on("websocket", lambda opened: opened.on("framesent", lambda _: reached.set()))
            advice = "may be loading a model: see its log"
        else:
            await page.route(stuck, lambda _: reached.set())
        await page.click("#call")
        await reached.wait()
        await shows(page, "#state", "Connecting…")
        await page.clock.fast_forward(9000)
        if stuck == "agent":
            await expect(page.locator("#problem")).to_contain_text("slow to get ready")
            await page.clock.fast_forward(173_000)
        await expect(page.locator("#problem")).to_contain_text(advice)
        await shows(page, "#call", "Start call")


async def test_words_sent_while_reconnecting_arrive_or_are_given_back(tab, server, desk):
    async with Relay(server.port) as relay, tab() as page:

        async def send_while_cut_off(**fields):
            relay.refusing = True
            relay.cut()
            await shows(page, "#state", "Reconnecting…")
            for name, text in fields.items():
                await send(page, text, f"#{name}")
            await shows(page, "#transcript .user b >> nth=-1", "You, sending")

        await page.clock.install()
        await start_typed(page, f"http://127.0.0.1:{relay.port}")
        await send_while_cut_off(message="First")
        relay.refusing = False
        await shows(page, "#transcript span", ["First", "Anything else?"])
        await send_while_cut_off(message="Second", say="Third")
        await page.clock.fast_forward(31_000)
        await expect(page.locator("#problem")).to_contain_text("The connection was lost")
        await shows(page, "#transcript .user b", ["You", "You, not delivered"])
        assert [await page.input_value(name) for name in ("#message", "#say")] == ["Second", "Third"]
        assert "You: Second (not delivered)" in (await downloaded(page, "#save-text")).read_text()


async def test_a_double_click_starts_one_call_and_the_keypad_reaches_an_agent_that_hangs_up(tab, server, desk):
    async with tab() as page:
        await page.goto(server.http)
        await page.select_option("#source", "typing")
        await page.dblclick("#call")
        await shows(page, "#state", "Listening")
        await page.click("#keypad summary")
        for key in "40#":
            await page.get_by_role("button", name=key, exact=True).click()
        await shows(page, "#state", "The agent hung up")
        await shows(page, "#transcript b", ["Keypad", "Agent"])  # its last words were played to their end
        await shows(page, "#transcript span", ["40#", "Goodbye for now."])
        await expect(page.locator("#call")).to_be_focused()
        await expect(page.locator("#problem")).to_be_hidden()
    assert desk.keys == "40#"


async def test_a_call_that_is_cut_off_leaves_a_typist_their_words_and_starts_no_other(tab, server, desk):
    async def failing(incoming):
        async with incoming.answer():
            await eventually(desk.may_finish.is_set)
            raise RuntimeError

    server.server.gateway.agent = failing
    async with tab() as page:
        await start_typed(page, server.http)
        await page.keyboard.type("Half a")
        desk.may_finish.set()
        await shows(page, "#state", "The call was cut off")
        await expect(page.locator("#transcript")).to_be_focused()
        await expect(page.locator("#message")).to_have_value("Half a")
        assert "No words were transcribed" in (await downloaded(page, "#save-text")).read_text()


async def test_messages_name_the_real_cause_in_the_pages_words(tab, server, desk):
    said = {
        ("answer_failed", "The prompt is too long for the built-in chat model, which reads 4096 tokens."): (
            "The prompt is too long for the built-in chat model, which reads 4096 tokens. "
            "Hang up, and shorten the persona."
        ),
        ("no_voice_for_language", "There is no voice for the language 'uk', so one for 'en' will read it."): (
            "There is no voice for Ukrainian, so one for English will read it."
        ),
        ("invalid_option", "The transcriber does not know the language 'sv'. It knows de, en."): (
            "The transcriber does not know Swedish. It knows English, German."
        ),
        ("not_allowed", "This caller may not send Say now, so it had no effect."): (
            "This agent does not let callers put words in its mouth."
        ),
    }
    explain = "async ([code, message]) => (await import('./problems.js')).explain({ code, message })"
    async with tab() as page:
        await page.goto(server.http)
        assert {problem: await page.evaluate(explain, list(problem)) for problem in said} == said
        await expect(page.locator("#preset")).to_have_value("The agent's own")
        await page.select_option("#preset", "Teacher")
        await page.select_option("#source", "typing")
        await page.click("#call")
        await shows(page, "#transcript span", "This server's agent chooses the persona, so your choice was not used.")
