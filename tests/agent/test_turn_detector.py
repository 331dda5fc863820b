"""The turn detector in a whole engine, with Silero. The transcriber and the turn model are mostly stand-ins."""

import asyncio
import importlib.util
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from duplex import DuplexError
from duplex.agent.endpointing import evidence, silence_needed_ms
from duplex.agent.turn_detector import TurnDetector
from duplex.agent.user_turn import Listener, UserTurn
from duplex.backends.pool import Backends
from duplex.backends.smart_turn import RATE, log_mel
from duplex.backends.stt.base import Transcription
from duplex.commands import EndingVerdict
from duplex.events import ClassifyPause, TranscriptEvent, UserFrame
from duplex.options import EngineOptions
from duplex.turns.words import Ending
from duplex_clients.harness.scenarios import Speech
from tests.support.audio import joined, silence, speech
from tests.support.conversation import converse, loaded, of_type, until
from tests.support.planted import STORY, engine_with, kinds, no_hub, user_said  # noqa: F401
from tests.support.scripted import ScriptedModel
from tests.support.server import serving

pytestmark = pytest.mark.usefixtures("no_hub")


async def turns_in_two_phrases(engine, **options):
    pcm = joined(silence(0.3), speech("I would like"), silence(0.9), speech("another day"), silence(2.4))
    async with engine:
        events = await converse(engine.session(realtime=False, auto_respond=False, **options), pcm)
    return kinds(events).count("user_ended")


FAILURE = DuplexError("helper_failed", "It died.")


@pytest.mark.parametrize(
    ("text", "probability", "turns"),
    [
        ("A table for, um.", None, 1),
        ("My number is 555.", None, 1),
        ("My number is 555.", 0.99, 1),
        ("That is all.", None, 2),
        ("That is all.", 0.9, 2),
        ("That is all.", 0.05, 1),
        (None, 0.05, 1),
        (None, 0.9, 2),
        (None, None, 2),
        (FAILURE, 0.05, 1),
        ("A table for, um.", FAILURE, 1),
        (FAILURE, FAILURE, 2),
    ],
)
async def test_a_long_pause_by_the_words_the_sound_both_or_neither(text, probability, turns):
    engine = engine_with([text], probability and [probability])
    assert await turns_in_two_phrases(engine, transcribe=text is not None) == turns


@pytest.mark.parametrize(("greeting", "turns"), [("Shall I?", 2), ("Hello there.", 1)])
async def test_okay_is_a_whole_turn_only_as_an_answer(greeting, turns):
    pcm = joined(silence(2), speech("Okay"), silence(1.04), speech("another day"), silence(2.4))
    async with engine_with(["Okay."]) as engine:
        session = engine.session(realtime=False, auto_respond=False, transcribe=True, greeting=greeting)
        assert kinds(await converse(session, pcm)).count("user_ended") == turns


def test_the_wait_grows_with_the_doubt_and_is_bounded():
    def wait(finished, words=Ending.PLAIN, asked="", speech_ms=(80,)):
        return silence_needed_ms(evidence(finished, words, asked, speech_ms))

    waits = [wait(finished) for finished in (1, 0.9, 0.5, 0.1, 0)]
    assert waits == sorted(set(waits)) and waits[0] < 480 and wait(0, Ending.UNFINISHED, "Your PIN?") == 1760
    assert wait(0.3, Ending.CLOSER) < wait(0.3, Ending.QUESTION) < wait(0.3) < wait(0.3, Ending.DOUBTFUL)
    assert wait(0.3) < wait(0.3, speech_ms=[80, *[0] * 12, 80])


@pytest.mark.parametrize(
    ("agent_said", "early"),
    [("How can I help?", [silence_needed_ms(evidence(0.9, Ending.PLAIN, "", []))]), ("What is your number?", [])],
)
async def test_the_sound_has_its_own_verdict_while_the_words_are_slow_unless_digits_are_expected(agent_said, early):
    async def hear(pcm, language, expected):
        await sounded.wait()
        return Transcription("It's 555", "en")

    async def finished(pcm):
        sounded.set()
        return 0.9

    sounded, sent, listener = asyncio.Event(), [], Listener(hear)
    turn = UserTurn(2, listener)
    turn.frames = [UserFrame(silence(0.08), 80)] * 4
    async with asyncio.TaskGroup() as tasks:
        judge = TurnDetector(SimpleNamespace(instruct=sent.append), finished, listener, tasks, has_tools=lambda: False)
        for event in (TranscriptEvent(text=agent_said, role="agent", turn_id=1, final=True), *turn.frames):
            judge.take(event, turn)
        judge.take(ClassifyPause(7), turn)
    assert sent == [*(EndingVerdict(7, ms, final=False) for ms in early), EndingVerdict(7, 1280)]


async def test_an_objection_is_transcribed_once_and_answered():
    async def answer(messages):
        yield f"You said {messages[-1]['content']}"

    async with engine_with(["No."], answerer=answer) as engine:
        session = engine.session(realtime=False, greeting=STORY)
        events = await converse(session, joined(silence(1), speech("No"), silence(2)))
    assert "interrupted" in kinds(events) and user_said(events) == ["No."]
    assert of_type(events, "transcript")[-1].text == "You said No."
    assert len(engine.heard) == 1


async def test_a_backchannel_has_its_words_and_is_no_turn():
    async with engine_with(["Yeah, okay."]) as engine:
        session = engine.session(realtime=False, greeting=STORY, transcribe=True)
        events = await converse(session, joined(silence(1), speech("Yeah okay"), silence(2)))
    assert [(event.kind, event.text) for event in of_type(events, "turn")] == [
        ("agent_started", None),
        ("backchannel", "Yeah, okay."),
        ("agent_ended", None),
    ]
    assert not user_said(events)


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [("Dad.", "Yeah.", "backchannel"), ("Friday.", "Friday.", "interrupted"), ("Now.", "Yeah.", "interrupted")],
)
async def test_a_stray_word_over_the_agent_is_heard_again_but_an_objection_is_not(first, second, kind):
    async def hear(pcm, hints):
        return Transcription(second if "Yeah" in hints.vocabulary else first, "en")

    async with engine_with([first]) as engine:
        engine.backends.transcriber.hear = hear
        pcm = joined(silence(0.3), speech("Tell me a story"), silence(2.5), speech("Yeah"), silence(2))
        events = await converse(engine.session(realtime=False, transcribe=True), pcm)
    assert {"backchannel", "interrupted"} & set(kinds(events)) == {kind}


async def test_a_call_with_only_a_turn_detector_takes_typed_turns_and_no_transcribers_place():
    async with engine_with(probabilities=[0.9]) as engine:
        async with engine.session(auto_respond=False) as session:
            await session.send_text("Hello")
            assert user_said(await until(session, "user_ended")) == ["Hello"]
        assert engine.backends.calls == 0


def test_health_says_what_ends_turns():
    async def answer(messages):
        yield ""

    engines = {
        "silence": engine_with(),
        "words": engine_with(answerer=answer),
        "model": engine_with(probabilities=[1]),
    }
    for expected, engine in engines.items():
        with serving(engine) as server:
            assert httpx.get(f"{server.http}/health").json()["endpointing"] == expected


@pytest.mark.parametrize(
    ("name", "detector", "code"),
    [
        ("gone.onnx", None, "unknown_model"),
        ("bad.onnx", None, "invalid_model"),
        ("bad.onnx", "energy", "invalid_option"),
    ],
)
def test_a_turn_model_that_was_named_must_work(tmp_path, name, detector, code):
    (tmp_path / "bad.onnx").write_bytes(b"not a model")
    with pytest.raises(DuplexError) as raised:
        Backends(EngineOptions(turn_model=str(tmp_path / name), detector=detector), hears_voices=not detector)
    assert raised.value.code == code


@pytest.mark.slow
def test_the_turn_models_features_are_whispers():
    from transformers import WhisperFeatureExtractor

    pcm = np.pad(speech("Is that all"), (8 * RATE, 0))[-8 * RATE :]
    expected = WhisperFeatureExtractor(chunk_length=8)(pcm, sampling_rate=RATE, do_normalize=True).input_features[0]
    np.testing.assert_allclose(log_mel(pcm), expected, atol=1e-3)


@pytest.mark.models
async def test_smart_turn_alone_waits_through_a_hesitation_and_not_after_a_question():
    package = importlib.util.find_spec("pipecat") or pytest.skip("needs the copy of Smart Turn in pipecat-ai")
    folder = Path(package.origin).parent / "audio/turn/smart_turn/data"
    spoken = Speech()
    (first, second), question = spoken.hesitation, spoken.questions[0]
    async with loaded(ScriptedModel(), detector="silero", turn_model=str(folder)) as engine:
        for pcm, turns in ((joined(first, silence(1), second), 1), (joined(question, silence(1), second), 2)):
            session = engine.session(mode="turn", realtime=False, auto_respond=False)
            assert kinds(await converse(session, joined(pcm, silence(2.4)))).count("user_ended") == turns
