"""Real Piper voices behind the speaker."""

import contextlib
import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from duplex import DuplexError
from duplex.backends.tts import piper
from duplex.backends.tts.job import Clause, Need, SynthesisJob
from duplex.backends.tts.local import JobQueue, PiperSpeaker, download_voice
from duplex.backends.tts.stream import SpeakerStream
from duplex.options import EngineOptions, SessionOptions
from tests.model.test_stream_contract import Driven
from tests.support.server import eventually
from tests.support.virtual import Rig

SENTENCE = "The train to London leaves from platform nine in the morning."


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """An English voice, the same network taking Spanish phonemes, and a German voice that is damaged."""
    folder, english = tmp_path_factory.mktemp("voices"), download_voice("ljspeech")
    settings = json.loads(english.with_suffix(".onnx.json").read_text())
    for name, code in (("amy", "en"), ("berta", "de"), ("carmen", "es")):
        own = {"language": {"code": f"{code}_XX"}, "espeak": {"voice": code}}
        (folder / f"{name}.onnx.json").write_text(json.dumps(settings | own))
        (folder / f"{name}.onnx").symlink_to(folder / "berta.onnx.json" if code == "de" else english)
    with contextlib.closing(PiperSpeaker(EngineOptions(voices=folder))) as model:
        yield model


def whole(speaker, text, **settings):
    take = speaker.submit(Clause(text, speaker.prepare(None, None), greedy=True, **settings), Need())
    take.result()
    return take


@pytest.mark.models
def test_a_clause_decoded_in_parts_is_the_clause_decoded_whole(speaker, monkeypatch):
    parts = whole(speaker, SENTENCE).chunks
    monkeypatch.setattr(piper, "FIRST_PART", 10_000)
    at_once = whole(speaker, SENTENCE).chunks
    assert len(parts) > len(at_once) and len(parts[0]) < 12_000
    np.testing.assert_allclose(np.concatenate(parts), np.concatenate(at_once), atol=1e-5)


@pytest.mark.models
@pytest.mark.parametrize("speed", [0.5, 1.25, 2])
def test_speed_scales_the_length_and_the_word_times(speaker, speed):
    natural, scaled = whole(speaker, SENTENCE), whole(speaker, SENTENCE, speed=speed)
    assert natural.length / scaled.length == pytest.approx(speed, rel=0.05)
    assert natural.start_of(7) / scaled.start_of(7) == pytest.approx(speed, rel=0.05)


@pytest.mark.models
def test_the_voice_follows_the_language_or_there_is_a_warning(speaker, monkeypatch):
    clauses, submit, driven = [], speaker.submit, Driven(speaker)
    monkeypatch.setattr(speaker, "submit", lambda clause, due: clauses.append(clause) or submit(clause, due))
    warnings = {}
    for language in ("es", "en", "de", "fi"):
        options = SessionOptions(language=language, realtime=False)
        warnings[language] = [warning.code for warning in speaker.prepare_speech(options)]
        driven.stream.configure(options)
        driven.stream.say("5 km", final=True)
        assert driven.speak() == " 5 km"
    expected = [("carmen", "5 km"), ("amy", "five kilometers"), ("amy", "5 km"), ("amy", "5 km")]
    assert [(clause.voice.stem, clause.text) for clause in clauses] == expected
    assert warnings == {"es": [], "en": [], "de": ["no_voice_for_language"], "fi": ["no_voice_for_language"]}


@pytest.mark.models
def test_a_failure_in_piper_ends_the_reply_with_an_error_and_the_next_is_spoken(speaker):
    driven, voice = Driven(speaker), speaker.prepare(None, None)
    driven.stream.restart(voice.with_name("berta.onnx"), 0)
    driven.stream.say("One. Two.", final=True)
    output = driven.step()
    assert (output.finished, output.error.code, driven.stream.to_say) == (True, "speech_failed", 0)
    driven.stream.restart(voice, 0)
    driven.stream.say("Three.", final=True)
    assert driven.speak() == " Three."


def test_piper_works_first_for_a_reply_that_would_break_off_then_for_starts_then_for_what_can_wait():
    order, all_added = [], threading.Event()

    def submit(method, clause, *rest):
        all_added.wait()
        order.append(clause.text)
        raise DuplexError("helper_failed", "Enough.")

    needs = {
        "first": Need(-9, continues=True),
        "anticipated": None,
        "held": Need(held_s=1000),
        "offline": Need(-5, live=False),
        "cancelled": Need(),
        "well ahead": Need(300, continues=True),
        "starting": Need(-2),
        "breaking off": Need(0.5, continues=True),
    }
    takes = {text: SynthesisJob(Clause(text, "")) for text in needs}
    with contextlib.closing(JobQueue(SimpleNamespace(submit=submit, apology=lambda *arguments: None))) as queue:
        for text, take in takes.items():
            if needs[text]:
                take.ask(needs[text])
            queue.add(take)
        takes["cancelled"].cancel()
        all_added.set()
        takes["anticipated"].exception(timeout=20)
    assert order == ["first", "breaking off", "starting", "well ahead", "offline", "anticipated"]


def test_a_call_that_keeps_throwing_speech_away_is_held_back_and_one_that_interrupts_now_and_then_is_not():
    def submit(clause, need):
        needs.append(need)
        (take := SynthesisJob(clause)).begun = True
        return take

    needs = []
    stream = SpeakerStream(SimpleNamespace(submit=submit, apology=lambda *arguments: None), "", SessionOptions())
    for _ in range(300):
        stream.say(SENTENCE, final=True)
        stream.stop()
    assert not any(need.held_s for need in needs[:10]) and needs[-1].held_s > 100


@pytest.mark.models
@pytest.mark.parametrize(
    ("text", "speed"), [("987654321987654321 " * 8, 1), ("987654321/" * 16, 1), (SENTENCE * 2, 0.25)]
)
def test_piper_is_given_a_few_seconds_of_speech_at_a_time_however_few_characters_that_is(speaker, text, speed):
    voice, seconds = piper.Piper(), []

    def call(method, *arguments):
        result = getattr(voice, method)(*arguments)
        if method == "encode":
            seconds.append(result.latents.shape[2] * 256 / result.rate)
        return result

    take = SynthesisJob(Clause(text.strip(), speaker.prepare(None, None), speed, greedy=True))
    for _ in piper.synthesise(take, call):
        if len(seconds) == 3:
            break
    assert len(seconds) == 3 and max(seconds) < 20
    assert take.length / 24_000 == pytest.approx(sum(seconds[:2]), abs=1)
    assert take.starts == sorted(set(take.starts)) and len(take.starts) <= len(text.split())


@pytest.mark.models
async def test_hanging_up_cancels_the_calls_synthesis(monkeypatch):
    model, takes, may_work = PiperSpeaker(EngineOptions()), [], threading.Event()
    start, call = model._start, model._queue._call
    monkeypatch.setattr(model, "_start", lambda take: takes.append(take) or start(take))
    monkeypatch.setattr(model._queue, "_call", lambda *arguments: may_work.wait() and call(*arguments))
    rig = Rig(model)
    caller = rig.connect(greeting="987654321987654321 " * 8)
    rig.run(0.2)
    assert takes and not any(take.done() for take in takes)
    caller.mailbox.close()
    rig.run(0.2)
    assert all(take.cancelled() for take in takes)
    may_work.set()
    with contextlib.closing(model):
        await eventually(lambda: not model._queue._work)
    assert not any(take.length for take in takes)
