"""People speak to the parrot through the real codec. Its words must be right in its text, and to Whisper."""

import asyncio
from unittest import mock

import numpy as np
import pytest
import torch

from duplex import Engine
from duplex.cache.store import PageStore
from duplex.check.steering import try_steering
from duplex.frames import AUDIBLE, FRAME_SAMPLES, level
from duplex.models.personaplex.budget import GB, Footprint, Formats
from duplex.models.personaplex.stepper import Stepper
from duplex.models.personaplex.stream import fill_rows
from duplex.prefill.columns import CODES, PAD, SILENCE, TEXT
from duplex.runtime.vad import load_detector
from duplex.scheduler.costs import Cost, Costs, Piggyback
from tests.support.audio import joined, silence
from tests.support.checkpoints import load
from tests.support.conversation import converse, loaded, of_type, until
from tests.support.parrot import STRINGS, asked, encoded, spoken, stored, words
from tests.support.real_codec import real_codec_model
from tests.support.virtual import Rig

pytestmark = pytest.mark.models
both_modes = pytest.mark.parametrize("mode", ["duplex", "turn"])
OFFLINE = {"realtime": False, "seed": 0}


@pytest.fixture(scope="module")
def parrot():
    return load("parrot")


@pytest.fixture
async def engine(parrot):
    async with loaded(parrot, detector="silero") as engine:
        yield engine


def test_the_stored_codes_are_the_codecs(parrot):
    for digits in STRINGS:
        assert (encoded(parrot, digits) == stored(digits)).mean() > 0.98  # another processor may round a tie otherwise


@both_modes
async def test_alone_and_in_a_batch(engine, replies, mode):
    def call(digits):
        return converse(engine.session(mode=mode, **OFFLINE), asked(digits))

    assert replies(await call("925")) == [words("925")]
    together = await asyncio.gather(*map(call, STRINGS))
    assert [replies(events) for events in together] == [[words(digits)] for digits in STRINGS]
    assert max(rows for rows, _ in engine.runtime.worker.core.stats.recent_steps) > 1


async def test_its_voices_differ_in_pitch(engine, replies):
    async def pitch(voice):
        events = await converse(engine.session(voice=voice, **OFFLINE), asked("925"))
        assert replies(events) == [words("925")]
        loud = [event.pcm for event in of_type(events, "audio") if level(event.pcm) > 10 * AUDIBLE]
        periods = [60 + np.correlate(pcm, pcm, "full")[FRAME_SAMPLES + 59 :][:300].argmax() for pcm in loud]
        return 24_000 / np.median(periods)

    assert await pitch("john") < 150 < await pitch("ljspeech")


@pytest.mark.parametrize(("mode", "barge_in"), [("duplex", False), ("duplex", True), ("turn", True)])
async def test_talked_over_it_stops_and_answers_the_new_digits(engine, replies, mode, barge_in):
    """With `barge_in` off the engine does nothing, so it is the model that stops."""
    pcm = joined(spoken("3856", then=1.2), asked("925"))
    events = await converse(engine.session(mode=mode, barge_in=barge_in, barge_in_ms=160, **OFFLINE), pcm)
    cut, answer = of_type(events, "transcript")
    assert cut.text in (words("3"), words("38"), words("385"))
    assert ("interrupted" in [event.kind for event in of_type(events, "turn")]) == barge_in
    assert replies(events[events.index(cut) + 1 :]) == [answer.text] == [words("925")]


@pytest.mark.parametrize(("options", "turns"), [({}, 1), ({"silence_ms": 480}, 2)])
async def test_the_models_own_silence_ends_a_turn_unless_the_call_sets_one(engine, options, turns):
    session = engine.session(mode="turn", endpointing="vad", auto_respond=False, **OFFLINE, **options)
    events = await converse(session, joined(spoken("9", then=0.36), spoken("4", then=1.2)))
    assert [event.kind for event in of_type(events, "turn")].count("user_ended") == turns


@both_modes
async def test_a_new_prompt_turns_it_round(engine, replies, mode):
    async with engine.session(mode=mode, **OFFLINE) as session:
        await session.send(asked("925"))
        events = await until(session, "transcript")
        await session.update(prompt="Say them backwards.")
        await session.send(asked("925"))
        await session.end()
        events += [event async for event in session]
    assert replies(events) == [words("925"), words("529")]


@both_modes
async def test_past_the_window_it_keeps_its_prompt(engine, parrot, replies, mode):
    strings = ["3856", "925", "6538", "41", "8807"] * (1 if mode == "duplex" else 2)
    session = engine.session(mode=mode, prompt="Backwards.", **OFFLINE)
    events = await converse(session, joined(*map(asked, strings)))
    assert replies(events) == [words(digits[::-1]) for digits in strings]
    assert len(of_type(events, "audio")) > parrot.capacity.context


async def test_after_parking(parrot, replies):
    """The device has room for one window, so these calls push one another out."""
    sizes = Footprint(parrot.network.geometry, Formats(torch.float32, 16, 16), on_gpu=False)
    one_window = (3 * sizes.codec_slot + sizes.window + sizes.page) / GB
    async with Engine("parrot", device="cpu", max_sessions=3, cache_gb=one_window, host_cache_gb=0.1) as engine:
        a, b, c = (engine.session(mode="turn", prompt=each, **OFFLINE) for each in ("", "backwards", "forwards"))
        with mock.patch.object(PageStore, "restore", autospec=True, side_effect=PageStore.restore) as restore:
            async with a, b, c:
                said = []
                for session in (a, b, c) * 2:
                    await session.send(asked("3856"))
                    said.append(await until(session, "transcript"))
    assert restore.called
    assert [replies(events) for events in said] == [[words(each)] for each in ("3856", "6583", "3856") * 2]


@torch.inference_mode()
def test_with_its_callers_words_in_another_calls_steps(replies):
    """As on a GPU. The clock is virtual, so that live calls do not depend on this machine's speed."""
    model, piggybacked = load("parrot"), []
    model.runner.add_piggybacks(rooms := [Piggyback(16)])
    no_time_between_steps = Cost(1.0)
    model.costs = Costs(Cost(1e-4, 1e-6), prefill=no_time_between_steps, piggybacks=tuple(rooms))
    start = model.start_piggybacked_step
    model.start_piggybacked_step = lambda *work: piggybacked.extend(span.count for span in work[3]) or start(*work)
    rig = Rig(model, load_detector("silero"))
    duplex = rig.connect(mode="duplex", seed=0).send(asked("925"), at=0.1)
    rig.run(0.15)
    turn = rig.connect(mode="turn", prompt="backwards", voice="ljspeech", seed=0).send(asked("41"), at=0.26)
    rig.finish(duplex.end(), turn.end())
    assert [replies(each.events) for each in (duplex, turn)] == [[words("925")], [words("14")]]
    assert sum(piggybacked) > 30


@pytest.mark.parametrize("option", ["cache_bits", "weight_bits"])
@pytest.mark.parametrize("bits", [8, 4])
async def test_in_a_narrow_format(replies, option, bits):
    async with Engine("parrot", device="cpu", max_sessions=2, **{option: bits}) as engine:
        calls = [converse(engine.session(mode=mode, **OFFLINE), asked("3856")) for mode in ("duplex", "turn")]
        assert [replies(events) for events in await asyncio.gather(*calls)] == [[words("3856")]] * 2


@both_modes
@pytest.mark.parametrize("text", ["four one five", "your order will arrive on friday"])
async def test_it_says_a_given_text(engine, replies, mode, text):
    assert replies(await converse(engine.session(mode=mode, greeting=text, **OFFLINE), silence(1))) == [text]


async def test_a_last_word_that_comes_after_a_pause_is_said(engine, replies, monkeypatch):
    """The model never takes a word by itself, so each is forced as late as can be."""

    def slowly(inputs, rows):
        fill_rows(inputs, rows)
        inputs.forced[inputs.forced[:, TEXT] < 0, TEXT] = PAD

    monkeypatch.setattr("duplex.models.personaplex.model.fill_rows", slowly)
    for voice in ("john", "ljspeech"):
        session = engine.session(mode="turn", voice=voice, greeting="four one five", **OFFLINE)
        assert replies(await converse(session, silence(1))) == ["four one five"]


@both_modes
@pytest.mark.parametrize(
    ("text", "said", "lost"), [("Four pelicans, please.", "Four please.", "pelicans,"), ("Hi!", "", "Hi!")]
)
async def test_a_word_outside_its_vocabulary_is_a_failure(engine, mode, text, said, lost):
    events = await converse(engine.session(mode=mode, greeting=text, **OFFLINE), silence(1))
    [error] = of_type(events, "error")
    assert error.code == "speech_failed" and f"no tokens for {lost!r}" in error.message
    assert "".join(event.text for event in of_type(events, "transcript")) == said


@pytest.mark.parametrize(("greeting", "lost"), [("Goodbye.", "Goodbye."), (True, "hello")])
async def test_words_that_make_no_sound_are_a_failure(engine, monkeypatch, greeting, lost):
    def muted(inputs, rows):
        fill_rows(inputs, rows)
        inputs.forced[:, 1 : 1 + CODES] = SILENCE

    monkeypatch.setattr("duplex.models.personaplex.model.fill_rows", muted)
    events = await converse(engine.session(mode="turn", greeting=greeting, **OFFLINE), silence(1))
    [error] = of_type(events, "error")
    assert error.code == "speech_failed" and f"no sound for {lost!r}" in error.message
    assert [event.text for event in of_type(events, "transcript")] == [""]


def test_every_steering_trial_passes_on_it_and_fails_on_noise_through_the_same_codec(parrot):
    trials, _ = try_steering(Stepper(parrot))
    assert len(trials) == 5 and all(trial.obeyed for trial in trials.values()), trials
    trials, _ = try_steering(Stepper(real_codec_model()))
    assert not any(trial.obeyed for trial in trials.values()), trials
