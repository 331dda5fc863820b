"""On a paced route, the agent's turn ends when it has been heard."""

import pytest

from duplex.commands import Playing, Say
from duplex.turns.values import Setup
from tests.support.audio import joined, silence, tone
from tests.support.scripted import ScriptedModel
from tests.support.virtual import Rig


def call_with_unheard_speech(paced=True, **options):
    """The model has said all by 2.05 s, and the listener has heard none of it."""
    rig = Rig(ScriptedModel())
    caller = rig.connect(mode="turn", auto_respond=False, **options).command(Say("one two three"), at=0.05)
    caller.setup = Setup(paced=paced)
    return rig, caller


def test_the_turn_stays_open_until_its_last_sound_has_played():
    rig, caller = call_with_unheard_speech()
    caller.send(silence(6)).command(Playing(1, 10_000), at=4)
    rig.run(3.9)
    assert caller.kinds == ["agent_started"]
    rig.run(1)
    assert caller.kinds == ["agent_started", "agent_ended"] and caller.transcripts == ["one two three"]


def test_speech_before_then_is_an_interruption():
    rig, caller = call_with_unheard_speech()
    caller.send(joined(silence(2.08), tone(0.96), silence(2)))
    rig.run(6)
    assert caller.kinds == ["agent_started", "user_started", "interrupted", "agent_ended", "user_ended"]
    assert caller.transcripts == [""]


@pytest.mark.parametrize("paced", [False, True])
def test_the_model_hears_all_of_a_user_who_talks_over_the_rest(paced):
    rig, caller = call_with_unheard_speech(paced, barge_in=False)
    caller.send(joined(silence(2.08), tone(0.96), silence(3.2))).command(Playing(1, 10_000), at=3.3)
    rig.run(2.05)
    before = caller.seat.stream.heard
    rig.run(5)
    assert caller.seat.stream.heard - before >= 12 + 6  # the speech, and the silence that ended it
