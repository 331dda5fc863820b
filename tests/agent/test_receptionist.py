"""The example receptionist, by voice through a server: Whisper, Piper, and a chat server that follows rules."""

import asyncio
import contextlib
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from duplex import DuplexSession, Engine
from duplex.frames import SAMPLE_RATE
from examples import receptionist
from tests.support.audio import silence
from tests.support.carrier import SIGNED, Carrier, from_mulaw
from tests.support.chat_server import RuleChat, call, chat_server, results
from tests.support.cli import ROOT, duplex
from tests.support.conversation import audio_of, of_type, until
from tests.support.hearing import words_in
from tests.support.server import eventually, serving

BOOKED = "Booked for Anna on Friday at 9:00."


class Clerk(RuleChat):
    """Like a real model, it books whenever it has been asked to and its history shows no booking."""

    def parts(self, request):
        said = " ".join(message["content"] for message in request.messages if message["role"] == "user").lower()
        made = [each["function"]["name"] for message in request.messages for each in message.get("tool_calls", ())]
        if "book" in said and "book" not in made:
            return [call("book", day="Friday", hour=9, patient="Anna")]
        if "goodbye" in said:
            return ["Goodbye, and see you on Friday."] if "hang_up" in made else [call("hang_up")]
        if BOOKED in results(request):
            return ["Your visit is booked."]
        if "[11,14]" in results(request):  # an earlier call has booked nine
            return ["Eleven is free."]
        if "free" in said:
            return ["Nine is free."] if "[9,11,14]" in results(request) else [call("free_times", day="Friday")]
        return ["Pardon?"]


async def steady_receptionist(call):
    """With Piper's noise, Whisper mishears about one "booked" in 25 on a phone line."""
    await receptionist.receptionist(SimpleNamespace(answer=partial(call.answer, greedy=True)))


@pytest.fixture(scope="module")
def server():
    with chat_server(Clerk({})) as url:
        options = {"transcriber": "openai/whisper-base", "llm_url": url, "agent": steady_receptionist}
        with serving(Engine("cascade", **options), **SIGNED) as served:
            yield served


async def caller_saying(*sentences):
    """In another voice than the agent's, and the same every time."""
    spoken, options = [], {"voice": "john", "greedy": True, "auto_respond": False, "realtime": False}
    async with Engine("cascade") as engine:
        for text in sentences:
            async with engine.session(greeting=text, **options) as session:
                spoken.append((await session.reply()).pcm)
    return spoken


@contextlib.asynccontextmanager
async def microphone(session):
    """Yields a queue of things to say. Between them it sends silence, as a phone does."""
    waiting, size = asyncio.Queue(), SAMPLE_RATE // 10

    async def send():
        while True:
            pcm = silence(0.1) if waiting.empty() else waiting.get_nowait()
            for start in range(0, len(pcm), size):
                await asyncio.gather(session.send(pcm[start : start + size]), asyncio.sleep(0.1))

    sending = asyncio.create_task(send())
    try:
        yield waiting
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)  # it fails once the agent has hung up


def agents_words(events):
    return [event.text for event in of_type(events, "transcript") if event.role == "agent"]


def test_it_is_under_80_lines():
    assert len((ROOT / "examples" / "receptionist.py").read_text().splitlines()) < 80


@pytest.mark.models
async def test_a_caller_who_interrupts_the_booking_is_booked_once(server, monkeypatch):
    confirmed, may_confirm = [], threading.Event()

    async def send_confirmation(name):
        await eventually(may_confirm.is_set)
        confirmed.append(name)

    monkeypatch.setattr(receptionist, "send_confirmation", send_confirmation)
    monkeypatch.setattr(receptionist, "diary", {})
    ask, book, interruption, goodbye = await caller_saying(
        "What times are free on Friday?",
        "Please book the first one for Anna.",
        "Wait, sorry, did you get that? Please book it.",
        "Thank you, goodbye.",
    )
    async with DuplexSession.connect(server.url) as session, microphone(session) as mouth:
        events = (await session.reply()).events
        mouth.put_nowait(ask)
        events += (await session.reply()).events
        mouth.put_nowait(book)
        events += await until(session, "agent_started")
        mouth.put_nowait(interruption)
        during = await until(session, "user_ended")
        assert not confirmed and not of_type(during, "tool")
        may_confirm.set()
        events += during
        while "Your visit is booked." not in "".join(agents_words(events)):
            events += await until(session, "transcript")
        mouth.put_nowait(goodbye)
        events += (last := [event async for event in session])

    assert [(event.name, event.result) for event in of_type(events, "tool")] == [
        ("free_times", "[9,11,14]"),
        ("book", BOOKED),
        ("hang_up", "Say goodbye."),
    ]
    assert (confirmed, receptionist.diary) == (["Anna"], {("Friday", 9): "Anna"})
    assert "interrupted" in [event.kind for event in of_type(during, "turn")]
    assert agents_words(events)[:2] == [receptionist.GREETING, "Nine is free."]
    assert agents_words(last)[-1] == "Goodbye, and see you on Friday."
    assert "friday" in (await words_in(server.backends, audio_of(last))).lower()


@pytest.mark.models
async def test_it_takes_a_booking_over_the_phone(server, monkeypatch):
    monkeypatch.setattr(receptionist, "diary", {})
    monkeypatch.setattr(receptionist, "IDLE_MS", 60_000)  # the caller waits for our transcriber too
    lines = await caller_saying(
        "What times are free on Friday?", "Please book the first one for Anna.", "Thank you, goodbye."
    )

    async def hear(word):
        """The caller knows only what came down the line."""
        start, size = len(phone.heard), -1
        async with asyncio.timeout(60):
            while size != (size := len(phone.heard)) or size == start or word not in await words_since(start):
                await asyncio.sleep(0.5)

    async def words_since(start):
        return (await words_in(server.backends, from_mulaw(phone.heard[start:]))).lower()

    async with Carrier(server.http) as phone:
        for cue, line in zip(("help", "free", "booked"), lines, strict=True):
            await hear(cue)
            phone.say(line)
        before_goodbye = len(phone.heard)
        assert [verb.tag for verb in await phone.next_verbs()] == ["Hangup"]
    assert receptionist.diary == {("Friday", 9): "Anna"}
    assert "friday" in await words_since(before_goodbye) and not phone.queued_ms


@pytest.mark.models
async def test_a_silent_caller_is_prompted_and_then_told_goodbye(server, monkeypatch):
    monkeypatch.setattr(receptionist, "IDLE_MS", 1000)
    async with DuplexSession.connect(server.url) as session, microphone(session):
        greeting, prompt, goodbye = agents_words([event async for event in session])
    assert (greeting, prompt) == (receptionist.GREETING, "Are you still there?") and goodbye.endswith("Goodbye.")


@pytest.mark.models
def test_its_own_conversations_pass_in_process():
    with chat_server(Clerk({})) as url:
        flags = "--model=cascade", "--transcriber=openai/whisper-base", f"--llm-url={url}"
        result = duplex("test", ROOT / "examples" / "receptionist.yaml", *flags)
    assert result.returncode == 0 and "3 passed" in result.stdout, result.stdout + result.stderr
