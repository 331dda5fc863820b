"""Input that stalls, bursts or outruns the model."""

import numpy as np
import pytest

from duplex.commands import End, Say
from duplex.frames import FRAME_S
from duplex.runtime.silero import SileroDetector
from duplex.scheduler.costs import Cost, Costs
from duplex.streaming.resample import Resampler
from tests.support.audio import joined, silence, speech, tone
from tests.support.scripted import ScriptedModel
from tests.support.virtual import Rig

both_modes = pytest.mark.parametrize("mode", ["turn", "duplex"])


def stepping_in(seconds):
    return Costs(Cost(seconds, 1e-5), *(Cost(1e-4, 1e-6) for _ in range(3)))


@pytest.mark.parametrize("talk", [joined(tone(2), silence(2)), tone(4)], ids=["with pauses", "without"])
def test_steps_of_100_ms_for_two_minutes_keep_lag_bounded_warn_and_close_the_door(talk):
    model = ScriptedModel(costs=stepping_in(0.02))
    rig = Rig(model)
    caller = rig.connect(mode="duplex").send(np.tile(talk, 30))
    model.true_costs.step.fixed = 0.1
    rig.run(100)
    newcomer = rig.connect(mode="duplex")
    rig.run(21)
    assert max(caller.latencies()) < 2
    assert ("speech_dropped" in caller.codes) == bool(talk[-100:].any())
    assert caller.codes
    assert (newcomer.error.code, newcomer.error.retry_after) == ("server_full", 5)
    assert not caller.closed


def overloaded_call(mode):
    rig = Rig(ScriptedModel(costs=stepping_in(0.02)))
    caller = rig.connect(mode=mode)
    rig.model.true_costs.step.fixed = 0.15
    return rig, caller


@both_modes
def test_a_call_ends_though_steps_are_so_slow_that_silence_is_always_due(mode):
    rig, caller = overloaded_call(mode)
    caller.send(tone(2)).command(End(), at=5)
    rig.run(15)
    assert caller.closed


@both_modes
@pytest.mark.parametrize("input_s", [1, 30], ids=["input has stopped", "input flows"])
def test_speech_that_waits_for_a_pause_is_said_though_steps_are_slow(mode, input_s):
    rig, caller = overloaded_call(mode)
    caller.send(silence(input_s)).command(Say("Still there?", when="pause"), at=5)
    rig.run(15)
    assert "Still there?" in caller.transcripts


@both_modes
def test_input_that_stops_inside_a_word_still_ends_the_turn(mode):
    rig = Rig(ScriptedModel())
    caller = rig.connect(mode=mode).send(tone(1.04))
    rig.run(6)
    assert caller.time_of(caller.first("user_ended")) < 1.04 + 0.32 + 0.48 + 0.01
    assert "agent_ended" in caller.kinds


@both_modes
def test_a_250_ms_pause_in_the_packets_loses_and_invents_nothing(mode):
    rig = Rig(ScriptedModel())
    heard = []
    step, encode = rig.model.step, rig.model.encode
    rig.model.step = lambda rows: (heard.extend(row.pcm for row in rows if row.pcm is not None), step(rows))[1]
    rig.model.encode = lambda pairs: (heard.extend(pcm for _, pcm in pairs), encode(pairs))[1]
    word = tone(2.4, hertz=333)
    caller = rig.connect(mode=mode).send(word[:24960]).send(word[24960:30720], at=1.04 + 0.25, burst=True)
    caller.send(joined(word[30720:], silence(1)))
    rig.run(4)
    assert np.array_equal(np.concatenate(heard)[: len(word)], word)
    assert caller.kinds.count("user_started") == 1
    assert caller.codes == []


def test_after_a_background_tab_sends_5_s_at_once_latency_returns_to_normal_without_a_pop():
    rig = Rig(ScriptedModel(chatty=True, costs=stepping_in(0.03)))
    caller = rig.connect(mode="duplex").send(silence(2)).send(silence(5.04), at=7.04, burst=True).send(silence(4))
    rig.run(11.1)
    assert max(caller.latencies()[-40:]) < FRAME_S
    assert caller.codes == ["silence_skipped"]
    assert abs(len(caller.audio) - 11.04 / FRAME_S) <= 4  # the client's playback has not fallen behind
    assert np.abs(np.diff(np.concatenate([event.pcm for event in caller.audio]))).max() < 0.02


def test_speech_inside_such_a_burst_is_kept():
    rig = Rig(ScriptedModel(costs=stepping_in(0.03)))
    burst = joined(silence(2), tone(1.04), silence(2))
    caller = rig.connect(mode="duplex").send(silence(2)).send(burst, at=7.04, burst=True).send(silence(4))
    rig.run(11.1)
    assert "speech_dropped" not in caller.codes
    assert caller.first("user_ended").at_ms - caller.first("user_started").at_ms >= 1040


def test_without_realtime_input_alone_drives_the_call():
    rig = Rig(ScriptedModel(costs=stepping_in(0.2)))
    caller = rig.connect(mode="duplex", realtime=False).send(silence(4), burst=True)
    rig.run(60)
    assert len(caller.audio) == 51
    assert caller.codes == []


def test_one_clip_at_four_rates_gives_the_same_boundaries_within_a_frame():
    clip = joined(silence(0.7), speech("Could you move my appointment"), silence(5), speech("Thank you"), silence(2))
    detector, found = SileroDetector(), []
    for rate in (8000, 16_000, 44_100, 48_000):
        rig = Rig(ScriptedModel(), detector)
        caller = rig.connect(mode="turn", realtime=False, input_rate=rate)
        rig.finish(caller.send(Resampler(24_000, rate).push(clip)).end())
        assert caller.kinds == ["user_started", "user_ended", "agent_started", "agent_ended"] * 2
        found.append([event.at_ms for event in caller.of_type("turn")])
    assert np.ptp(found, axis=0).max() <= 80


def test_a_caller_that_stops_reading_is_bounded_and_alone_closed():
    rig = Rig(ScriptedModel(chatty=True))
    deaf, other = (rig.connect(mode="duplex").send(silence(60)) for _ in range(2))
    deaf.reading = False
    rig.run(60)
    assert deaf.error.code == "slow_reader"
    assert len(deaf) < 110
    assert len(other.audio) >= 750
