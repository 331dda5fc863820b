"""What the turn machine does with a judge's verdicts, whether they are quick, late or missing."""

import numpy as np
import pytest

from duplex.commands import Say
from duplex.frames import level
from duplex.turns.values import Capabilities
from tests.support.audio import joined, silence, tone
from tests.support.judged import PlantedDetector
from tests.support.scripted import HUM, ScriptedModel
from tests.support.virtual import Rig
from tests.turns.test_barge_in import STORY, answering

NEVER = 1000
STOPPED = ["agent_started", "user_started", "interrupted", "agent_ended", "user_ended"]
WENT_ON = ["agent_started", "backchannel", "agent_ended"]


def listening(judge, **options):
    rig = Rig(ScriptedModel())
    caller = rig.connect(**{"mode": "turn", "auto_respond": False, **options})
    return rig, caller, PlantedDetector(caller, **judge)


@pytest.mark.parametrize(
    ("judge", "options", "silence_s"),
    [
        ({"silences_ms": [100]}, {}, 0.48),
        ({"silences_ms": [1200]}, {}, 1.2),
        ({"delay_s": 0.73}, {}, 0.89),  # at once, and not at the next frame
        ({"delay_s": NEVER}, {}, 1.76),
        ({"silences_ms": [100]}, {"endpointing": "semantic", "silence_ms": 320}, 0.32),
        ({"silences_ms": [1200]}, {"endpointing": "semantic", "mode": "duplex", "barge_in": False}, 1.2),
        ({"silences_ms": [1200]}, {"endpointing": "vad"}, 0.48),
        ({"silences_ms": [1200]}, {"silence_ms": 640}, 0.64),
        ({"silences_ms": [1200]}, {"mode": "duplex"}, 0.48),
        ({"silences_ms": [1200], "capabilities": Capabilities(voices=True)}, {"endpointing": "semantic"}, 0.48),
    ],
)
def test_the_silence_that_ends_a_turn(judge, options, silence_s):
    rig, caller, _ = listening(judge, **options)
    caller.send(joined(tone(0.8), silence(3)))
    rig.run(4)
    assert caller.time_of(caller.first("user_ended")) - 0.8 == pytest.approx(silence_s, abs=0.005)
    assert (caller.first("user_ended").at_ms, caller.first("user_ended").reason) == (800, "silence")


def test_a_verdict_on_an_earlier_pause_does_not_end_a_later_one():
    rig, caller, judge = listening({"silences_ms": [100, 1600], "delay_s": 1})
    caller.send(joined(tone(0.8), silence(0.24), tone(0.24), silence(3)))
    rig.run(4)
    assert len(judge.asked) == 2
    assert caller.time_of(caller.first("user_ended")) == pytest.approx(1.28 + 1.6, abs=0.005)


def test_setting_silence_ms_during_a_call_ends_turns_by_silence():
    rig, caller, judge = listening({"silences_ms": [1600]})
    caller.update(at=0.1, silence_ms=560).send(joined(tone(0.8), silence(3)))
    rig.run(4)
    assert not judge.asked and caller.time_of(caller.first("user_ended")) == pytest.approx(1.36, abs=0.005)


def test_an_offline_call_does_not_depend_on_the_judges_speed():
    def run(delay_s):
        rig, caller = answering(realtime=False)
        PlantedDetector(caller, "No, not that.", [960], delay_s)
        caller.send(joined(silence(1), tone(1), silence(0.8), tone(0.4), silence(2)), burst=True).end()
        rig.finish(caller)
        return caller.of_type("turn"), np.concatenate([event.pcm for event in caller.audio]).tobytes()

    assert run(0) == run(7)
    assert [event.kind for event in run(0)[0]] == [*STOPPED, "agent_started", "agent_ended"]


def overlapping(seconds, words, delay_s=0.2, **options):
    rig, caller = answering(**{"auto_respond": False, **options})
    PlantedDetector(caller, words, delay_s=delay_s)
    caller.send(joined(silence(2), tone(seconds), silence(10)))
    rig.run(12)
    return caller


def levels(caller, start_ms, end_ms):
    return {round(level(event.pcm) / level(HUM), 2) for event in caller.audio if start_ms <= event.at_ms < end_ms}


def test_a_short_objection_stops_the_agent_which_stays_ducked_until_the_words_come():
    caller = overlapping(0.24, "No.", delay_s=0.7)
    assert caller.kinds == STOPPED
    assert caller.first("user_started")._input_ms == 2000
    assert levels(caller, 2240, 3040) == {0.25}


def test_a_long_interruption_stops_the_agent_before_it_is_over():
    caller = overlapping(4, "Can you tell")
    assert caller.kinds == STOPPED
    assert caller.time_of(caller.first("interrupted")) == pytest.approx(2.68, abs=0.005)


@pytest.mark.parametrize("seconds", [0.56, 1.2, 2.4])
def test_agreement_leaves_the_agent_talking_and_the_app_gets_its_words(seconds):
    caller = overlapping(seconds, "Yeah, yeah, okay.")
    assert (caller.kinds, caller.transcripts) == (WENT_ON, [STORY])
    assert (caller.first("backchannel").text, caller.first("backchannel")._input_ms) == ("Yeah, yeah, okay.", 2000)
    assert min(levels(caller, 2000, 6000)) == 0.25


def test_agreement_that_turns_into_an_objection_stops_the_agent():
    assert overlapping(1.2, lambda asked: "Yeah, but why?" if asked.whole else "Yeah, b").kinds == STOPPED


@pytest.mark.parametrize("scripted", [False, True])
def test_an_agent_that_stopped_for_a_noise_picks_up_where_it_was(scripted):
    caller = overlapping(3.2, "", greeting=STORY if scripted else True)
    assert (caller.kinds, caller.transcripts) == (WENT_ON, [STORY])
    assert levels(caller, 3440, 5500) == {0}
    assert not [event for event in caller.of_type("text") if 3520 <= event.at_ms < 5500]
    assert levels(caller, 5800, 6400) == {1}


def test_switching_to_push_to_talk_releases_an_agent_that_was_waiting():
    rig, caller = answering(greeting=STORY)
    PlantedDetector(caller, "")
    caller.send(joined(silence(2), tone(2))).update(endpointing="manual")
    rig.run(12)
    assert caller.transcripts == [STORY]


@pytest.mark.parametrize(("words", "delay_s"), [(None, 0.1), ("Okay.", NEVER)])
@pytest.mark.parametrize(("seconds", "kinds"), [(0.32, WENT_ON), (0.8, STOPPED)])
def test_without_the_words_the_length_decides(words, delay_s, seconds, kinds):
    assert overlapping(seconds, words, delay_s).kinds == kinds


@pytest.mark.parametrize(("seconds", "words", "kinds"), [(0.24, "No.", WENT_ON), (0.56, "Okay.", STOPPED)])
def test_an_app_that_sets_barge_in_ms_keeps_the_rule_of_length(seconds, words, kinds):
    assert overlapping(seconds, words, barge_in_ms=480).kinds == kinds


def test_with_barge_in_off_a_short_objection_is_still_a_turn():
    caller = overlapping(0.24, "No.", barge_in=False)
    assert (caller.kinds, caller.transcripts) == (
        ["agent_started", "user_started", "user_ended", "agent_ended"],
        [STORY],
    )


@pytest.mark.parametrize("capabilities", [Capabilities(True, True, True), Capabilities(voices=True)])
@pytest.mark.parametrize(
    ("ending", "before_s", "is_answer"), [("now?", 0.72, True), ("now.", 0.72, False), ("now?", 1.6, False)]
)
def test_a_yes_just_before_a_question_ends_is_its_answer(capabilities, ending, before_s, is_answer):
    rig, caller = answering(greeting=False, auto_respond=False)
    PlantedDetector(caller, "Yes.", capabilities=capabilities)
    caller.command(Say(f"Shall I book it for you {ending}"), at=0)  # 2.8 s
    caller.send(joined(silence(2.88 - before_s), tone(0.24), silence(4)))
    rig.run(7)
    assert caller.kinds == (["agent_started", "agent_ended", "user_started", "user_ended"] if is_answer else WENT_ON)


@pytest.mark.parametrize(("decibels", "is_heard"), [(-20, False), (-10, True)])
def test_a_voice_far_below_the_callers_is_not_the_caller(decibels, is_heard):
    rig, caller = answering(greeting=False)
    PlantedDetector(caller, "In other news", capabilities=Capabilities(voices=True))
    caller.send(joined(tone(1.6), silence(2), tone(8, amplitude=0.3 * 10 ** (decibels / 20)), silence(1)))
    rig.run(13)
    assert (caller.kinds[:4] != ["user_started", "user_ended", "agent_started", "agent_ended"]) == is_heard
    assert caller.kinds.count("user_started") == 1 + is_heard


def test_a_distant_voice_does_not_keep_the_callers_turn_open():
    rig, caller, _ = listening({})
    caller.send(joined(tone(1.6), tone(6, amplitude=0.03)))
    rig.run(8)
    assert caller.kinds == ["user_started", "user_ended"] and caller.time_of(caller.first("user_ended")) < 3


def test_a_caller_who_has_moved_away_is_heard_again_in_time():
    rig, caller, _ = listening({})
    caller.send(joined(tone(1.6), silence(30), tone(1, amplitude=0.03), silence(1)))
    rig.run(34)
    assert caller.kinds == ["user_started", "user_ended"] * 2


@pytest.mark.parametrize(("stall_s", "turns"), [(1.5, 1), (4, 2)])
def test_input_that_is_held_up_in_mid_word_does_not_end_the_turn(stall_s, turns):
    rig, caller, _ = listening({})
    caller.send(tone(0.8)).send(joined(tone(0.8), silence(2)), at=0.8 + stall_s)
    rig.run(9)
    assert caller.kinds == ["user_started", "user_ended"] * turns
