"""Interruptions, backchannels and echo."""

import numpy as np
import pytest

from duplex.commands import Interrupt, Played, Say
from duplex.frames import FRAME_S, FRAME_SAMPLES, level
from duplex.runtime.silero import SileroDetector
from tests.support.audio import joined, silence, speech, tone
from tests.support.scripted import HUM, ScriptedModel
from tests.support.virtual import Rig

STORY = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"


def answering(detector=None, sound=HUM, **options):
    """A call whose agent speaks from the start, for about six seconds."""
    rig = Rig(ScriptedModel(STORY, frames_per_word=5, sound=sound), detector)
    return rig, rig.connect(**{"mode": "turn", "greeting": True, **options})


@pytest.mark.parametrize("mode", ["turn", "duplex"])
def test_speech_ducks_the_agent_within_160_ms_and_stops_it_at_barge_in_ms(mode):
    rig, caller = answering(mode=mode, barge_in=True)
    caller.send(joined(silence(2), tone(2)))
    rig.run(4)
    full = level(HUM)
    ducked = next(event for event in caller.audio if event.at_ms > 1000 and level(event.pcm) < full / 2)
    assert 0 < caller.time_of(ducked) - 2 <= 0.16
    stopped_ms = caller.first("interrupted").at_ms
    assert stopped_ms - caller.first("user_started").at_ms == 480
    assert caller.time_of(caller.first("interrupted")) == pytest.approx(2.48, abs=0.001)
    assert caller.kinds == ["agent_started", "user_started", "interrupted", "agent_ended"]
    assert all(not event.pcm[240:].any() for event in caller.audio if event.at_ms >= stopped_ms)
    assert np.abs(np.diff(np.concatenate([event.pcm for event in caller.audio[:29]]))).max() < 0.02  # no click


def test_real_speech_is_ducked_for_as_quickly():
    rig, caller = answering(SileroDetector())
    caller.send(joined(silence(2), speech("No I meant another day"), silence(1)))
    rig.run(4)
    ducked = next(event for event in caller.audio if event.at_ms > 1000 and level(event.pcm) < level(HUM) / 2)
    assert caller.time_of(ducked) - 2 <= 0.161
    assert 2.48 <= caller.time_of(caller.first("interrupted")) <= 2.641


def test_the_context_survives_an_interruption_and_the_agent_answers_again():
    rig, caller = answering()
    caller.send(joined(silence(2), tone(1.2), silence(2)))
    rig.run(5.3)
    assert caller.kinds[-2:] == ["user_ended", "agent_started"]
    assert caller.seat.stream.heard == caller.call.conversation.now_ms // 80  # every frame of the call so far


def test_a_300_ms_mhmm_is_a_backchannel_and_the_answer_goes_on():
    rig, caller = answering(SileroDetector())
    caller.send(joined(silence(2), speech("mhmm, yeah")[-7200:], silence(6)))
    rig.run(9)
    assert caller.kinds == ["agent_started", "backchannel", "agent_ended"]
    assert caller.transcripts == [STORY]
    assert level(caller.audio[45].pcm) == pytest.approx(level(HUM))


def test_a_short_answer_right_after_the_agents_last_word_is_a_turn():
    rig = Rig(ScriptedModel("Shall I book it?"))
    caller = rig.connect(mode="turn", greeting=True).send(joined(silence(1.36), tone(0.24), silence(2)))
    rig.run(3)
    assert caller.kinds == ["agent_started", "agent_ended", "user_started", "user_ended", "agent_started"]


def test_with_barge_in_off_the_agent_talks_on_and_then_answers():
    rig, caller = answering(barge_in=False)
    caller.send(joined(silence(2), tone(1.2), silence(6)))
    rig.run(9)
    assert caller.kinds == ["agent_started", "user_started", "user_ended", "agent_ended", "agent_started"]
    assert caller.transcripts == [STORY]


def echo_into(rig, caller, seconds, user=None, delay=4800, gain=10 ** (-15 / 20)):
    """A microphone that hears the loudspeaker, which plays each frame as it comes."""

    def capture(index):
        played = np.zeros((index + 3) * FRAME_SAMPLES + delay, np.float32)
        for event in caller.audio:
            played[delay + event.at_ms * 24 :][:FRAME_SAMPLES] = event.pcm
        frame = slice(index * FRAME_SAMPLES, (index + 1) * FRAME_SAMPLES)
        caller.deliver(played[frame] * np.float32(gain) + (0 if user is None else user[frame]))

    for index in range(int(seconds / FRAME_S)):
        rig.at((index + 1) * FRAME_S, lambda index=index: capture(index))
    rig.run(seconds)


AGENT_VOICE = "We open at nine on weekdays, and on Saturdays we open at ten, but we close early in the winter."


@pytest.mark.parametrize("detector", [None, SileroDetector])
def test_the_agents_echo_at_minus_15_db_and_200_ms_is_no_interruption(detector):
    rig, caller = answering(detector and detector(), speech(AGENT_VOICE))
    echo_into(rig, caller, 10)
    assert caller.kinds == ["agent_started", "agent_ended"]


def test_a_user_can_interrupt_through_the_echo():
    rig, caller = answering(SileroDetector(), speech(AGENT_VOICE))
    user = joined(silence(2), speech("No, stop, that is the wrong branch", "en-gb+f3") * 0.7, silence(5))
    echo_into(rig, caller, 4, user)
    assert caller.first("interrupted").at_ms in range(2480, 2801)


@pytest.mark.parametrize("mode", ["turn", "duplex"])
def test_interrupt_silences_the_next_frame(mode):
    rig, caller = answering(mode=mode)
    caller.send(silence(4)).command(Interrupt(), at=2.01)
    rig.run(4)
    after = [event for event in caller.audio if caller.time_of(event) > 2.01]
    assert caller.kinds == ["agent_started", "interrupted", "agent_ended"]
    assert bool(after) == (mode == "duplex")
    assert not any(event.pcm.any() for event in after)


def test_in_duplex_mode_the_agent_is_held_until_the_users_turn_ends_but_no_longer_than_12_s():
    for noise_s, resumes_ms in ((4, 6480), (30, 14_480)):
        rig = Rig(ScriptedModel(chatty=True))
        caller = rig.connect(mode="duplex", barge_in=True).send(joined(silence(2), tone(noise_s), silence(2)))
        rig.run(16)
        again = [event for event in caller.of_type("turn") if event.kind == "agent_started"][1]
        assert again.at_ms - resumes_ms in range(161)


def test_an_interruption_drops_audio_that_the_client_has_not_taken():
    rig, caller = answering()
    caller.reading = False
    caller.send(silence(3)).command(Interrupt(), at=2.2)
    rig.run(2.1)
    assert len(caller) > 25  # two seconds are queued
    rig.run(1)
    assert "audio" not in {event.type for event in iter(caller.take, None)}


@pytest.mark.parametrize(("played_ms", "heard"), [(0, ""), (850, "one two three"), (10**6, None)])
def test_played_trims_the_transcript_to_what_was_heard(played_ms, heard):
    rig, caller = answering()
    caller.send(silence(4)).command(Interrupt(), at=3).command(Played(1, played_ms), at=3.1)
    rig.run(4)
    sent = "one two three four five six seven eight"
    assert caller.transcripts == ([sent] if heard is None else [sent, heard])


def test_played_for_an_unknown_turn_is_a_recoverable_error():
    rig, caller = answering()
    caller.command(Played(7, 0), at=1)
    rig.run(9)
    assert caller.codes == ["unknown_turn"]
    assert caller.transcripts == [STORY]


def test_the_rest_of_an_interrupted_streamed_say_is_not_spoken():
    rig, caller = answering(greeting=False)
    caller.command(Say("First part ", final=False), at=0.1).command(Interrupt(), at=1.5)
    caller.command(Say("late part"), at=2).command(Say("Next thing."), at=3)
    rig.run(6)
    assert caller.transcripts == ["First part", "Next thing."]
