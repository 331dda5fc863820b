"""The cascade's logic, with a scripted model and a transcriber that names the pitch of each tone."""

import asyncio
import copy
import itertools
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from duplex import DuplexError
from duplex.agent.history import History
from duplex.backends.llm.base import DEFAULT_PROMPT, LOCAL_HISTORY_TOKENS
from duplex.backends.tts.clauses import next_clause
from duplex.backends.tts.stream import SpeakerStream
from duplex.options import SessionOptions
from tests.support.audio import joined, silence
from tests.support.checkpoints import load
from tests.support.conversation import converse, loaded, of_type, until
from tests.support.hearing import NOISE, ONE, THREE, TWO, ToneTranscriber
from tests.support.scripted import ScriptedModel
from tests.support.server import eventually


class Echo:
    def __init__(self, endless=False):
        self.asked, self.cancelled, self._endless = [], 0, endless

    async def __call__(self, messages):
        self.asked.append(messages)
        try:
            yield "You said "
            yield f"{messages[-1]['content']} "
            while self._endless:
                await asyncio.sleep(0.05)
                yield "and more "
        except (asyncio.CancelledError, GeneratorExit):
            self.cancelled += 1
            raise


def answering(answerer, model=None, **options):
    return loaded(model or ScriptedModel(modes=("turn", "duplex")), ToneTranscriber, answerer=answerer, **options)


def transcripts(events):
    return [(event.role, event.text) for event in of_type(events, "transcript")]


def contents(messages):
    return [message["content"] for message in messages]


async def test_each_turn_is_transcribed_and_answered_with_the_history():
    async with answering(echo := Echo()) as engine:
        events = await converse(engine.session(prompt="Be brief.", realtime=False), joined(ONE, silence(4), TWO))
    assert transcripts(events) == [
        ("user", "one"),
        ("agent", "You said one"),
        ("user", "two"),
        ("agent", "You said two"),
    ]
    assert contents(echo.asked[-1]) == ["Be brief.", "one", "You said one", "two"]
    assert [message["role"] for message in echo.asked[-1]] == ["system", "user", "assistant", "user"]


async def test_without_realtime_a_slow_answer_takes_no_time():
    async def slow(messages):
        await asyncio.sleep(0.5)
        yield "Here."

    async with answering(slow) as engine:
        events = await converse(engine.session(realtime=False), joined(ONE, silence(20)))
    assert of_type(events, "audio")[0].at_ms <= 640 + 480 + 160


async def test_it_answers_through_personaplex(tiny):
    async with answering(Echo(), copy.copy(tiny)) as engine:  # an answerer changes the model's default mode
        events = await converse(engine.session(mode="turn", prompt="", realtime=False), ONE)
    assert transcripts(events) == [("user", "one"), ("agent", "You said one")]


async def test_a_duplex_call_is_transcribed_and_answers_for_itself():
    async with answering(echo := Echo()) as engine:
        events = await converse(
            engine.session(mode="duplex", transcribe=True, realtime=False), joined(ONE, silence(5), TWO)
        )
    assert [text for role, text in transcripts(events) if role == "user"] == ["one", "two"]
    assert not echo.asked


async def test_a_long_turn_is_transcribed_in_parts():
    async with answering(Echo()) as engine:
        speech = joined(np.tile(ONE, 40), silence(0.24), np.tile(TWO, 40), silence(0.24), np.tile(THREE, 20))
        events = await converse(engine.session(realtime=False), speech)
        assert max(engine.backends.transcriber.heard_seconds) <= 30
    parts = [(event.text, event.final) for event in of_type(events, "transcript") if event.role == "user"]
    assert parts == [("one", False), ("one two", False), ("one two three", True)]


async def test_noise_gets_no_answer():
    async with answering(echo := Echo()) as engine:
        events = await converse(engine.session(realtime=False), joined(NOISE, silence(2)))
    assert [event.type for event in events] == ["turn", "turn", "transcript", "warning"]
    assert not echo.asked


async def test_a_manual_turn_is_transcribed_without_what_was_cleared():
    async with answering(Echo()) as engine, engine.session(endpointing="manual", realtime=False) as session:
        await session.send(ONE)
        await session.clear()
        await session.send(joined(TWO, silence(0.8), THREE))
        await session.commit()
        assert transcripts(await until(session, "agent_started")) == [("user", "two three")]


async def test_an_interruption_cancels_the_request_and_the_history_holds_what_was_heard():
    async with answering(echo := Echo(endless=True)) as engine, engine.session() as session:
        await session.send(joined(ONE, silence(0.56)))
        turn = (await until(session, "agent_started"))[-1].turn_id
        for _ in range(4):
            await until(session, "text")
        await session.interrupt()
        await session.played(turn, 400)
        await eventually(lambda: echo.cancelled)
        await session.send(joined(TWO, silence(0.56)))
        await until(session, "agent_started")
    assert contents(echo.asked[-1]) == [DEFAULT_PROMPT, "one", "You said", "two"]


@pytest.mark.parametrize("speculate", [True, False])
async def test_work_begun_at_a_pause_is_used_or_thrown_away_unheard(speculate):
    async with answering(echo := Echo(), speculate=speculate) as engine, engine.session(silence_ms=30_000) as session:
        for count, word in enumerate((ONE, TWO), 1):
            await session.send(joined(word, silence(0.24)))
            await eventually(lambda: len(echo.asked) == count * speculate)  # noqa: B023
        await session.commit()
        events = await until(session, "agent_ended")
        assert len(engine.backends.transcriber.heard_seconds) == 1 + speculate
    assert [messages[-1]["content"] for messages in echo.asked] == ["one", "one two"][not speculate :]
    assert "".join(event.text for event in of_type(events, "text")) == " You said one two"


async def test_the_apps_own_words_take_the_answerers_place():
    async with answering(echo := Echo()) as engine:
        events = await converse(engine.session(greeting="Welcome.", realtime=False), joined(silence(3), ONE))
    assert [contents(messages)[1:] for messages in echo.asked] == [["Welcome.", "one"]]
    assert transcripts(events)[0] == ("agent", "Welcome.")


async def raises(messages):
    raise KeyError("secret")
    yield


async def yields_bytes(messages):
    yield b"no"


@pytest.mark.parametrize("broken", [raises, yields_bytes, lambda messages: "not a generator"])
async def test_a_failed_answer_is_an_error_event_and_the_call_goes_on(broken):
    answerers = iter([broken, Echo()])
    async with answering(lambda messages: next(answerers)(messages)) as engine:
        events = await converse(engine.session(realtime=False), joined(ONE, silence(1), TWO))
    ((code, message),) = [(event.code, event.message) for event in events if event.type == "error"]
    assert code == "answer_failed" and "secret" not in message
    assert [text for role, text in transcripts(events) if role == "agent"][-1] == "You said two"
    assert transcripts(events)[1][1].startswith("Sorry,")


async def test_admission_counts_calls_that_need_the_transcriber():
    async with answering(Echo()) as engine:
        engine.backends.transcriber.seconds_per_turn = 3.4
        async with engine.session(), engine.session(), engine.session(mode="duplex"):
            with pytest.raises(DuplexError, match="transcribes 2 calls") as refusal:
                await engine.session().__aenter__()
            assert refusal.value.retry_after
        async with engine.session():
            pass


def test_the_history_is_bounded_and_its_start_seldom_changes():
    history, requests = History(), []
    for turn in range(400):
        history.add(turn, ("user", "assistant")[turn % 2], f"{turn} " * 25)
        requests.append(history.messages("prompt"))
    assert max(sum(map(len, contents(request))) for request in requests) <= 4 * LOCAL_HISTORY_TOKENS + len("prompt")
    assert all(request[1]["role"] == "user" for request in requests)
    assert sum(after[: len(before)] != before for before, after in itertools.pairwise(requests)) < 20


@pytest.mark.parametrize(
    ("text", "final", "hurry", "clause"),
    [
        ("Yes, it is. And", False, False, "Yes,"),
        ("Dr. J. Smith paid 3.50 or 1,000. Then", False, False, "Dr. J. Smith paid 3.50 or 1,000."),
        ("It costs 3.", False, False, ""),
        ("The capital of Fra", False, True, "The capital of"),
        ("The capi", False, True, ""),
        ("The end", True, False, "The end"),
        ("x" * 500, False, False, "x" * 160),
    ],
)
def test_text_is_cut_into_clauses(text, final, hurry, clause):
    assert text[: next_clause(text, final, hurry)] == clause


async def test_what_is_said_over_a_reply_comes_after_it_in_the_history():
    async with answering(echo := Echo(), ScriptedModel(modes=("turn",), frames_per_word=12)) as engine:
        await converse(engine.session(barge_in=False, realtime=False), joined(ONE, silence(1), TWO, silence(9)))
    assert contents(echo.asked[-1])[1:] == ["one", "You said one", "two"]


async def test_respond_is_obeyed_after_noise():
    async with answering(echo := Echo()) as engine, engine.session(auto_respond=False, realtime=False) as session:
        await session.send(joined(NOISE, silence(1)))
        await session.respond()
        await eventually(lambda: echo.asked)


async def test_a_long_manual_turn_sent_during_a_reply_is_transcribed_whole():
    async with answering(Echo()) as engine, engine.session(endpointing="manual", greeting="word " * 300) as session:
        await until(session, "agent_started")
        await session.send(joined(ONE, silence(30), TWO))
        await session.commit()
        while not (event := (await until(session, "transcript"))[-1]).final:
            pass
    assert event.text == "one two"


def test_a_speaker_that_fails_is_not_waited_for():
    (failed := Future()).set_exception(DuplexError("helper_failed", "no"))
    stream = SpeakerStream(
        SimpleNamespace(submit=lambda *arguments: failed, apology=lambda *arguments: None),
        None,
        SessionOptions(realtime=False),
    )
    stream.say("Hello.", final=True)
    assert not stream.synthesising and stream.step() is failed.exception()


async def test_turning_auto_respond_off_stops_speculation_too():
    async with answering(echo := Echo()) as engine, engine.session() as session:
        await session.update(auto_respond=False)
        await session.send(joined(ONE, silence(0.64)))
        await until(session, "transcript")
    assert not echo.asked


async def test_a_long_answer_is_spoken_whole():
    async def lengthy(messages):
        yield "word " * 300

    async with answering(lengthy) as engine:
        events = await converse(engine.session(realtime=False), ONE)
    assert len(transcripts(events)[-1][1].split()) == 300


async def test_interrupt_does_not_wait_for_a_transcriber_that_is_backed_up(monkeypatch):
    monkeypatch.setattr("duplex.agent.pipeline.MAX_EVENTS", 20)
    async with answering(Echo()) as engine:
        engine.backends.transcriber.words = lambda pcm: asyncio.Future()
        async with engine.session(endpointing="manual", greeting="word " * 500, auto_respond=False) as session:
            await until(session, "agent_started")
            for _ in range(50):
                await session.send(ONE[:3840])
                await session.commit()
            await eventually(lambda: session._link._mailbox.agent_events.full)
            await session.interrupt()
            await asyncio.wait_for(until(session, "interrupted"), 10)


async def test_a_prompt_that_the_speech_model_cannot_hold_is_refused_only_if_that_model_must_answer_from_it():
    prompt, asked = "word " * 3000, []

    async def answer(messages):
        asked.append(messages[0]["content"])
        yield "Hello."

    async with loaded(load("seeded:tiny"), ToneTranscriber, answerer=answer) as engine:
        await converse(engine.session(prompt=prompt, greeting=True, max_turn_ms=400, realtime=False), silence(0.2))
        with pytest.raises(DuplexError, match="Shorten the prompt"):
            await converse(engine.session(prompt=prompt, mode="duplex", realtime=False), silence(0.2))
    assert asked == [prompt]
