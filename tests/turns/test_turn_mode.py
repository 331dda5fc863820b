"""Who speaks when, in `turn` mode."""

import pytest

from duplex.commands import Clear, Commit, Respond, Say
from duplex.frames import level
from tests.support.audio import joined, silence, tone
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.virtual import Rig

QUESTION = joined(silence(0.8), tone(1.2))
EXCHANGE = ["user_started", "user_ended", "agent_started", "agent_ended"]
both_clocks = pytest.mark.parametrize("realtime", [True, False])


def call(model=None, **options):
    rig = Rig(model or ScriptedModel())
    return rig, rig.connect(mode="turn", **options)


@both_clocks
def test_the_agent_answers_after_silence_and_sends_audio_only_in_its_turn(realtime):
    rig, caller = call(realtime=realtime)
    rig.finish(caller.send(joined(QUESTION, silence(6))).end())

    started, ended, agent_started, agent_ended = caller.of_type("turn")
    assert caller.kinds == EXCHANGE
    assert (started.at_ms, ended.at_ms, ended.reason) == (800, 2000, "silence")
    assert agent_started.at_ms - ended.at_ms in range(480, 641)
    assert (started.turn_id, ended.turn_id, agent_started.turn_id, agent_ended.turn_id) == (1, 1, 2, 2)
    inside = caller.events[caller.events.index(agent_started) : caller.events.index(agent_ended)]
    assert all(event in inside and event.turn_id == 2 for event in caller.audio)
    assert [event.index for event in caller.audio] == list(range(len(caller.audio)))
    assert caller.transcripts == [REPLY]
    assert "".join(event.text for event in caller.of_type("text")).strip() == REPLY


def test_a_pause_shorter_than_silence_ms_does_not_end_the_turn():
    rig, caller = call(silence_ms=800)
    rig.finish(caller.send(joined(QUESTION, silence(0.64), tone(0.5), silence(5))).end())
    assert caller.kinds == EXCHANGE


def test_a_click_opens_no_turn():
    rig, caller = call()
    rig.finish(caller.send(joined(silence(1), tone(0.04), silence(2))).end())
    assert caller.events == []


def test_the_model_hears_the_turn_with_its_preroll_and_nothing_of_idle_time():
    rig, caller = call(auto_respond=False)
    caller.send(joined(silence(8), tone(0.8), silence(8)))
    rig.run(17)
    assert caller.seat.stream.heard == 4 + 10 + 5  # 320 ms before, the speech, and the silence until it was judged over
    assert rig.worker.core.stats.frames == 0


@both_clocks
def test_without_auto_respond_the_agent_waits_for_respond(realtime):
    rig, caller = call(auto_respond=False, realtime=realtime)
    caller.send(joined(QUESTION, silence(3))).command(Respond()).send(silence(4)).end()
    rig.finish(caller)
    assert caller.kinds == EXCHANGE
    assert caller.first("agent_started").at_ms >= 5000


@pytest.mark.parametrize(("greeting", "said"), [(True, REPLY), ("Hello there.", "Hello there.")])
def test_a_greeting_needs_no_input(greeting, said):
    rig, caller = call(greeting=greeting)
    rig.run(5)
    assert caller.transcripts == [said]


def test_an_agent_that_never_speaks_gets_a_warning_and_the_call_goes_on():
    rig, caller = call(ScriptedModel(ignored_starts=1))
    rig.finish(caller.send(joined(QUESTION, silence(5), QUESTION, silence(5))).end())
    assert caller.codes == ["no_response"]
    assert caller.kinds == ["user_started", "user_ended", *EXCHANGE]


def test_an_agent_that_never_stops_is_stopped_at_max_turn_ms():
    rig, caller = call(ScriptedModel(chatty=True), greeting=True, max_turn_ms=2000)
    rig.run(10)
    assert caller.first("agent_ended").reason == "max_turn"
    assert len(caller.audio) == 25


def test_pad_inside_a_long_word_does_not_end_the_turn():
    rig, caller = call(ScriptedModel("Well then", frames_per_word=30), greeting=True)
    rig.run(10)
    assert caller.transcripts == ["Well then"]


@both_clocks
def test_end_lets_the_last_answer_finish(realtime):
    rig, caller = call(realtime=realtime)
    rig.finish(caller.send(QUESTION).end())
    assert caller.kinds == EXCHANGE
    assert caller.transcripts == [REPLY]


@both_clocks
def test_commit_ends_a_turn_at_once(realtime):
    rig, caller = call(realtime=realtime, silence_ms=5000)
    caller.send(QUESTION).command(Commit())
    rig.run(6)
    assert caller.first("user_ended").reason == "commit"
    assert caller.time_of(caller.first("agent_started")) < 2.2
    assert caller.transcripts == [REPLY]


def test_a_manual_turn_has_nothing_invented_or_dropped_and_its_reply_is_paced_by_the_clock():
    rig, caller = call(endpointing="manual")
    caller.send(joined(tone(2), silence(4)), at=1, burst=True).send(tone(2), at=9, burst=True).command(Commit())
    rig.run(9.01)
    assert caller.seat.stream.heard == 100 + rig.worker.core.stats.frames
    rig.run(5)
    assert caller.kinds == EXCHANGE
    assert caller.codes == []
    times = [caller.time_of(event) for event in caller.audio]
    assert (times[-1] - times[0]) / (len(times) - 1) == pytest.approx(0.08, abs=0.002)


def test_commit_with_no_audio_is_a_recoverable_error():
    rig, caller = call(endpointing="manual")
    rig.finish(caller.command(Commit()).send(QUESTION).command(Commit()).end())
    assert caller.codes == ["nothing_to_commit"]
    assert caller.kinds == EXCHANGE


@pytest.mark.parametrize("endpointing", ["manual", "vad"])
def test_clear_makes_the_model_forget_the_open_turn(endpointing):
    rig, caller = call(endpointing=endpointing)
    caller.send(tone(3)).command(Clear())
    rig.run(6)
    assert caller.first("user_ended").reason == "cleared"
    assert caller.seat.stream.heard == 0
    assert caller.audio == []


def test_clear_during_a_reply_leaves_the_reply_alone():
    rig, caller = call(endpointing="manual", greeting=True)
    caller.send(tone(0.8), at=0.4).command(Clear())
    rig.run(6)
    assert caller.transcripts == [REPLY]


@pytest.mark.parametrize("mode", ["turn", "duplex"])
def test_say_speaks_the_text_and_nothing_else(mode):
    rig = Rig(ScriptedModel())
    caller = rig.connect(mode=mode).send(silence(4)).command(Say("Your parcel left today."), at=0.5)
    rig.run(4)
    assert caller.transcripts == ["Your parcel left today."]
    assert caller.first("agent_started").reason == "say"


def test_a_streamed_say_keeps_the_turn_open_while_it_waits_for_text():
    rig, caller = call()
    caller.command(Say("One mo", final=False), at=0.1).command(Say("ment, ", final=False), at=0.5)
    caller.command(Say("please."), at=4)
    rig.run(8)
    assert caller.transcripts == ["One moment, please."]


def test_say_waits_for_the_user_to_finish():
    rig, caller = call(auto_respond=False)
    rig.finish(caller.send(joined(tone(3), silence(4))).command(Say("Noted."), at=1).end())
    assert caller.kinds == EXCHANGE
    assert caller.first("user_ended").at_ms >= 2960
    assert caller.transcripts == ["Noted."]


@pytest.mark.parametrize("mode", ["turn", "duplex"])
def test_a_new_prompt_waits_for_the_reply_to_end_and_keeps_the_conversation(mode):
    rig = Rig(ScriptedModel())
    caller = rig.connect(mode=mode, prompt="old").send(joined(QUESTION, silence(8))).update(prompt="new one", at=3)
    rig.run(4)
    stream = caller.seat.stream
    assert stream.persona.prompt == "old"
    rig.run(6.1)
    assert stream.persona.prompt == "new one"
    assert caller.seat.job.table.length >= len(stream.persona.frames) + stream.heard > 52 + 40
    assert caller.transcripts == [REPLY]


def test_turn_settings_change_during_a_call():
    rig, caller = call()
    rig.finish(caller.update(auto_respond=False).send(joined(QUESTION, silence(4))).end())
    assert caller.kinds == ["user_started", "user_ended"]


def test_duplex_mode_reports_both_speakers_and_leaves_the_output_untouched():
    rig = Rig(ScriptedModel(frames_per_word=6))
    caller = rig.connect(mode="duplex").send(joined(QUESTION, silence(1.2), tone(1.2), silence(9.6))).end()
    rig.finish(caller)
    assert caller.kinds.count("user_started") == caller.kinds.count("user_ended") == 2
    assert "interrupted" not in caller.kinds
    assert [event.input_index for event in caller.audio] == list(range(-1, 175))
    assert {round(level(event.pcm), 3) for event in caller.audio} == {0, 0.141}
