"""The turn machine: decides who has the floor, from what the user and the agent are heard to do."""

from duplex.commands import EndingVerdict, OverlapVerdict
from duplex.events import TurnEvent, TurnKind, WarningEvent
from duplex.frames import FRAME_MS, frames_in
from duplex.models.base import Directive
from duplex.options import SessionOptions
from duplex.options.session import BARGE_IN_MS
from duplex.turns.script import Script
from duplex.turns.table import AGENT_HAS_FLOOR, AGENT_SPEAKING, TRANSITIONS, USER_HAS_TURN, Notice, State, Trigger
from duplex.turns.values import Capabilities
from duplex.turns.verdicts import LONGEST_SILENCE_MS, Verdicts
from duplex.turns.voice import FADE_MS, ONSET_MS, Voice
from duplex.turns.words import is_question

YIELD_MS = 1280  # of speech over the agent that has no words yet. The agent then waits, and keeps its place
ANSWER_MS = 800  # speech that ends this long before the agent's question does is still its answer
LATE_ANSWER_MS = 5000  # and so is a yes that begins this long after it, while the agent has more to say
KEPT_MS = 24_000  # the longest that a turn waits for the agent to finish, since a transcriber takes 30 s
AGENT_QUIET_MS = 800  # PAD and quiet audio that end the agent's turn; PAD alone also falls inside words
START_WAIT_MS = 4000  # the longest wait for an agent that has been asked to speak
SCRIPT_WAIT_MS = 10_000  # the longest wait for the first sound of a script
SCRIPT_TAIL_MS = 2000  # the longest that audio runs on after a script's last word
MAX_TURN_MS = 60_000  # unless the app sets one: for a model that will not stop, or a script whose text stops coming
HOLD_CEILING_MS = 12_000  # after an interruption in `duplex` mode, so that room noise cannot mute the agent for good
DUCKED_GAIN = 0.25
ENDLESS = 2**31


class TurnMachine:
    """Call `hear` for each input frame. If the frame is stepped, step it with `directive`, then call `spoke`.

    After any call, take what happened from `drain`. It reads the script, and never changes it.
    """

    def __init__(self, options: SessionOptions, script: Script, capabilities: Capabilities, silence_ms: int) -> None:
        self.options, self.capabilities = options, capabilities
        self.takes_turns = options.mode == "turn"
        self.state = State.IDLE
        self.now_ms = 0  # the end of the latest input frame
        self.voice = Voice()
        self.verdicts = Verdicts(self.voice)
        self.replies = 0  # times that the agent has been asked to speak
        self.requested = False  # the app asked for the reply that is wanted
        self.private = False  # the user's turn is, so no reply follows from it
        self.asking = False  # the app has asked the user something, so their turns are its to deal with
        self.protected = False  # nothing may stop what the agent is saying, and the user is not heard
        self._script, self._silence_ms = script, silence_ms
        self._outcomes: list[TurnEvent | WarningEvent | Notice] = []
        self._user_turn = self._agent_turn = 0  # the latest of each; ids count from 1 and are never shared

        self._wants_reply = False  # start the agent as soon as the floor is free
        self._ended_by_silence = False  # the user's latest turn
        self._kick = False  # begin a word in the next step
        self._hold_ms = 0  # `duplex` mode: how much longer the agent is held
        self._limit_ms = options.max_turn_ms
        self._agent_ms = 0  # since the agent was asked to speak, then since it began to
        self._quiet_ms = 0  # since it last made a sound
        self._voiced_until_ms = 0
        self._asked = False  # its latest words ended a question
        self._asked_at_ms: int | None = None  # when the latest question of its turn was heard to end
        self._yielding = False
        self._unheard_ms = 0  # of its turn, still on the way to the listener
        self._ends_for: str | None = None  # it has said all, and its turn ends for this reason once that is heard

    def drain(self) -> list[TurnEvent | WarningEvent | Notice]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    @property
    def auto_responds(self) -> bool:
        return self.options.auto_respond and not (self.private or self.asking or self.protected)

    @property
    def agent_has_floor(self) -> bool:
        return self.state in AGENT_HAS_FLOOR

    @property
    def stepping(self) -> bool:
        """Whether each frame gets a step of the model."""
        return (self.state in AGENT_HAS_FLOOR and not self._ends_for) or not self.takes_turns

    @property
    def _classifies_pauses(self) -> bool:
        return self.options.ends_by_meaning and (self.capabilities.intonation or self.capabilities.words)

    @property
    def _classifies_overlaps(self) -> bool:
        return self.options.interrupts_by_meaning and self.capabilities.words and self.options.endpointing != "manual"

    @property
    def _scripted(self) -> bool:
        return self._script.utterance is not None

    @property
    def _heard_quiet_ms(self) -> int:
        """How long the agent has been quiet in the listener's ear."""
        return max(0, self._quiet_ms - self._unheard_ms)

    @property
    def is_greeting(self) -> bool:
        """The agent has not finished the call's first turn."""
        return not self._user_turn and self._agent_turn == 1

    @property
    def follows_question(self) -> bool:
        """Whether the user's speech began soon after a question in the agent's present turn."""
        asked_ms = self._asked_at_ms
        return asked_ms is not None and -ANSWER_MS <= self.voice.onset_ms - asked_ms <= LATE_ANSWER_MS

    @property
    def doubt_ms(self) -> int:
        """For how much longer this silence could be a pause, in a turn that was judged to be over."""
        is_guess = self.options.realtime and self._classifies_pauses and self._ended_by_silence and not self.requested
        return max(0, LONGEST_SILENCE_MS - self.voice.gap_ms) if is_guess else 0

    @property
    def is_mid_word(self) -> bool:
        """The user has the floor, and the latest frames had their voice."""
        return self.state is State.USER and self.capabilities.voices and not self.voice.paused

    @property
    def owes_speech(self) -> bool:
        """The agent has been asked for something that it has not finished."""
        return self._scripted or self.state is State.STARTING or (self.takes_turns and self.agent_has_floor)

    @property
    def reply_frames(self) -> int:
        """The most steps that the reply now wanted can take."""
        limit_ms = self._limit_ms or (ENDLESS if self._scripted else MAX_TURN_MS)
        return frames_in(SCRIPT_WAIT_MS + (ENDLESS if self._script.is_answer else limit_ms)) + 1

    @property
    def held(self) -> bool:
        if self.takes_turns or (self.asking and not self.agent_has_floor):
            return self._yielding or not self.agent_has_floor
        return self._yielding or self._hold_ms > 0

    @property
    def gain(self) -> float:
        contested = self.state in (State.OVERLAP, State.BOTH) and self.voice.gap_ms < FADE_MS
        contested |= self.state is State.OVERLAP and self.verdicts.open
        return 0.0 if self.held else DUCKED_GAIN if contested and self.options.barge_in else 1.0

    @property
    def directive(self) -> Directive:
        if self.held or self._script.sound:
            return Directive.HOLD
        return Directive.SAY if self._scripted else Directive.START if self._kick else Directive.FREE

    # The user's side

    def hear(self, speech_ms: int, end_ms: int) -> None:
        """An input frame that ends at `end_ms`, with `speech_ms` of the user's voice in it."""
        self.now_ms = end_ms
        self._hold_ms = max(0, self._hold_ms - FRAME_MS)
        self._yielding &= self._classifies_overlaps  # the app may have changed the rule
        was_paused = self.voice.paused
        self.voice.hear(speech_ms, end_ms)
        if self.state is State.USER and was_paused != self.voice.paused:
            self._outcomes.append(Notice.USER_SPEAKING if was_paused else Notice.USER_PAUSED)
        elif self.voice.paused and self.state in (State.IDLE, State.STARTING, State.AGENT):
            self.voice.length_ms = 0  # it came to nothing
        if self.options.endpointing != "manual":
            self._react(speaking=speech_ms > 0)

    def judged(self, verdict: EndingVerdict | OverlapVerdict) -> None:
        if self.verdicts.take(verdict) and self.options.endpointing != "manual":
            self._react(speaking=False)

    def _react(self, speaking: bool) -> None:
        options, voice = self.options, self.voice
        may_begin = self.state is State.IDLE or (self.state is State.STARTING and options.barge_in)
        if speaking and (self.state is State.AGENT or (may_begin and voice.length_ms >= ONSET_MS)):
            self._fire(Trigger.SPEECH, "speech")

        lasted = voice.length_ms >= (BARGE_IN_MS if options.barge_in_ms is None else options.barge_in_ms)
        if self.state is State.OVERLAP and self._classifies_overlaps:
            self._weigh_words(lasted)
        elif speaking and lasted and (self.state is State.OVERLAP or (self.state is State.BOTH and options.barge_in)):
            self._give_way()
        elif self.state is State.OVERLAP:
            self._let_fade()

        if self.state in USER_HAS_TURN:
            if self._classifies_pauses and self.verdicts.ask_ending(self.now_ms):
                self._outcomes.append(Notice.CLASSIFY_PAUSE)
            silence_ms = options.silence_ms or self._silence_ms
            if voice.gap_ms >= (max(silence_ms, self.verdicts.silence_ms) if self._classifies_pauses else silence_ms):
                self._end_user_turn("silence", answer=True)

    def _weigh_words(self, lasted: bool) -> None:
        """If the words are late or cannot be had, the length decides after all."""
        voice, verdicts, verdict = self.voice, self.verdicts, self.verdicts.overlap
        unknown = verdicts.is_late(self.now_ms) or (verdict is not None and verdict.text is None)
        is_endless = self.now_ms - voice.onset_ms >= (KEPT_MS if verdicts.waits else HOLD_CEILING_MS)
        if (verdict and verdict.wants_floor) or (unknown and lasted) or is_endless:
            return self._give_way()
        if verdicts.ask_overlap(self.now_ms):
            self._outcomes.append(Notice.CLASSIFY_OVERLAP)
        settled = unknown or voice.length_ms < ONSET_MS or (verdicts.covers_voice and not verdicts.open)
        wordless = not (settled or (verdict and verdict.text))
        yielding = bool(self.options.barge_in) and wordless and voice.length_ms >= YIELD_MS
        self._kick |= self._yielding and not yielding
        self._yielding = yielding
        if settled and not verdicts.waits:
            self._let_fade()

    def _give_way(self) -> None:
        was_quiet = self._heard_quiet_ms >= max(self.voice.length_ms, FADE_MS)
        had_finished = self.takes_turns and was_quiet and not self._scripted
        if not self.options.barge_in:
            self._fire(Trigger.TALK_OVER, "speech")
        else:
            self._fire(*((Trigger.AGENT_DONE, "quiet") if had_finished else (Trigger.BARGE_IN, "barge_in")))

    def _let_fade(self) -> None:
        """While the agent is quiet, or may be about to finish, this waits: a short "yes" may be an answer."""
        if self.voice.gap_ms >= FADE_MS:
            self._dismiss_noise()
        waits = self.options.interrupts_by_meaning and self.capabilities.voices
        is_over = self.voice.gap_ms >= (ANSWER_MS if waits else FADE_MS) and self._heard_quiet_ms < FADE_MS
        if self.state is State.OVERLAP and is_over:
            self._fire(Trigger.FADE, "short")

    def _dismiss_noise(self) -> None:
        """Any sound ducks the agent at once, but only a voice may go on to be a backchannel or a turn."""
        if self.state is State.OVERLAP and self.voice.length_ms < ONSET_MS:
            self._fire(Trigger.NOISE, "short")

    def begin_user_turn(self, at_ms: int) -> None:
        """Open a turn that the app vouches for, whatever the detector heard."""
        if self.state in USER_HAS_TURN:
            return
        if self.state is not State.OVERLAP:
            self.voice.onset_ms = at_ms
            self._fire(Trigger.SPEECH, "manual")
        if self.state is State.OVERLAP:
            self._fire(Trigger.TALK_OVER, "manual")

    def take_whole_turn(self, onset_ms: int) -> None:
        """Speech that is over has proved to be the user's."""
        if (before := self.state) in (State.IDLE, State.AGENT):
            self.voice.onset_ms, self.voice.end_ms, self.voice.length_ms = onset_ms, self.now_ms, ONSET_MS
            self._fire(Trigger.SPEECH, "speech")
            if before is State.AGENT:
                self._give_way()
            self._end_user_turn("silence", answer=True)

    def commit(self, reason: str, answer: bool = True) -> None:
        """End the user's turn now, if they have one."""
        if self.state in USER_HAS_TURN:
            self.voice.end_ms = self.now_ms
            self._end_user_turn(reason, answer)

    def _end_user_turn(self, reason: str, answer: bool) -> None:
        self._hold_ms, self._ended_by_silence = 0, reason == "silence"
        self._wants_reply |= answer and self.takes_turns and self.auto_responds
        self._fire(Trigger.START if self.state is State.USER and self._wants_reply else Trigger.USER_DONE, reason)

    # The agent's side

    def respond(self) -> None:
        """Speak now."""
        self._hold_ms = 0
        if self._ends_for:  # as soon as this turn has been heard
            self._wants_reply = self.requested = True
        elif self.state is State.IDLE or (self.state is State.USER and self.takes_turns):
            self.voice.end_ms, self.requested = self.now_ms, True
            self._fire(Trigger.START, "respond")
        elif self.state is State.USER or self._quiet_ms:
            self._kick, self._quiet_ms = True, 0

    def say(self, begins: bool) -> None:
        """The script has new words. They wait for a user's turn that silence will end."""
        if begins and not self.takes_turns:  # the model may have had the floor for minutes
            self._agent_ms, self._limit_ms = 0, self.options.max_turn_ms
        if self.state is State.USER and self.takes_turns and self.options.endpointing != "manual":
            self._wants_reply = True
        else:
            self.respond()

    def interrupt(self) -> None:
        self._dismiss_noise()
        if self.agent_has_floor:
            self._fire(Trigger.INTERRUPT, "interrupt")
        else:
            self._stop_agent(cut_off=True)

    def spoke(self, voiced: bool, text: str, finished: bool, excused: bool) -> None:
        """A step's output: whether it had a word or a sound, and whether the model says that it is done.

        Time for which it is `excused`, as when a tool is running, does not count against the agent.
        """
        self._kick = False
        self._asked = is_question(text) if text.strip() else self._asked
        if is_question(text):
            self._asked_at_ms = self.now_ms + self._unheard_ms
        if (self._yielding or not self.held) and not excused:
            self._agent_ms += FRAME_MS
        if self.held:
            return
        self._quiet_ms = 0 if voiced else self._quiet_ms + FRAME_MS
        if voiced:
            self._voiced_until_ms = self.now_ms + FRAME_MS
            if self.state not in AGENT_SPEAKING:
                self._fire(Trigger.AGENT_SPOKE, "say" if self._scripted else "speech")
        elif self.state is State.STARTING:
            if finished or self._agent_ms >= (SCRIPT_WAIT_MS if self._script.saying else START_WAIT_MS):
                self.give_up("The agent was asked to speak and stayed silent.")
        elif self.state not in AGENT_SPEAKING and self._script_ran_out:
            self._stop_agent(cut_off=False)  # it had nothing in it to say

    def give_up(self, why: str) -> None:
        """The reply that was wanted is not coming."""
        self._outcomes.append(WarningEvent(code="no_response", message=why))
        self._fire(Trigger.AGENT_DONE, "no_response")

    @property
    def _script_ran_out(self) -> bool:
        return self._script.utterance is not None and self._script.utterance.tail_ms >= SCRIPT_TAIL_MS

    def check_agent_done(self, finished: bool, unheard_ms: int) -> None:
        """Call once the step's audio has been sent, so that a turn's end follows its last frame."""
        self._unheard_ms = unheard_ms
        if self.state not in AGENT_SPEAKING:
            return
        utterance, limit_ms = self._script.utterance, self._limit_ms or MAX_TURN_MS
        counted_ms = utterance.waited_ms if utterance and not self._limit_ms else self._agent_ms
        if finished or self._script_ran_out:
            reason = "finished"
        elif self._quiet_ms >= AGENT_QUIET_MS and not self._script.saying:
            reason = "quiet"
        elif counted_ms >= limit_ms and (self.takes_turns or utterance):
            reason = "max_turn"
            if self._script.saying:
                message = f"The agent's turn reached its limit of {limit_ms} ms. The rest of its text was not spoken."
                self._outcomes.append(WarningEvent(code="max_turn", message=message))
        else:
            return
        still_audible = unheard_ms > self._quiet_ms
        if still_audible and self.takes_turns:
            self._stop_agent(cut_off=False)
            self._ends_for = reason
        elif not (still_audible and reason == "quiet"):  # in `duplex` mode, wait until the quiet has been heard too
            self._end_agent_turn(reason)

    def listener_progressed(self, unheard_ms: int) -> None:
        """The agent's turn ends when its last sound has been heard."""
        self._unheard_ms = unheard_ms
        if self._ends_for and unheard_ms <= self._quiet_ms:
            self._voiced_until_ms = max(self._voiced_until_ms, self.now_ms)
            self._end_agent_turn(self._ends_for)

    def _end_agent_turn(self, reason: str) -> None:
        self._dismiss_noise()
        if self.state is State.OVERLAP and self._was_backchannel:
            self._fire(Trigger.FADE, "short")
        self._fire(Trigger.AGENT_DONE, reason)

    @property
    def _was_backchannel(self) -> bool:
        """The agent has finished. Speech that it talked past is a turn only if it may be the answer to a question."""
        verdict = self.verdicts.overlap
        talked_past = self._voiced_until_ms - self.voice.end_ms > FADE_MS + FRAME_MS and not self.verdicts.open
        return (
            talked_past
            and not self.verdicts.waits
            and self.capabilities.voices
            and (not self._asked or (verdict is not None and verdict.text == ""))
        )

    def close(self) -> None:
        """The call is over: end every open turn."""
        self._wants_reply = False
        self._dismiss_noise()
        if self.state is State.OVERLAP:
            self._fire(Trigger.FADE, "end")
        if self.state in USER_HAS_TURN:
            self._fire(Trigger.USER_DONE, "end")
        if self.agent_has_floor:
            self._fire(Trigger.AGENT_DONE, "end")

    # Transitions

    def _fire(self, trigger: Trigger, reason: str) -> None:
        before = self.state
        self.state, kinds = TRANSITIONS[before, trigger]
        self._outcomes += [self._boundary(kind, trigger, reason) for kind in kinds]
        if before is State.OVERLAP or self.state not in USER_HAS_TURN:
            self.verdicts.forget()
            self._yielding = False

        if trigger in (Trigger.AGENT_DONE, Trigger.INTERRUPT, Trigger.BARGE_IN):
            self._stop_agent(cut_off=trigger is not Trigger.AGENT_DONE)
            self._asked_at_ms = None
        elif trigger is Trigger.START:
            self._wants_reply, self._kick, self._limit_ms = False, True, self.options.max_turn_ms
            self._agent_ms = self._quiet_ms = 0
            self.replies += 1
            self._outcomes.append(Notice.REPLY_WANTED)
        elif trigger is Trigger.AGENT_SPOKE:
            self._agent_ms = FRAME_MS
        elif trigger is Trigger.SPEECH and before is State.STARTING:
            self._wants_reply = self.takes_turns  # the reply is put off, not dropped
        if self.state is State.BOTH and trigger is Trigger.AGENT_SPOKE:
            self.voice.length_ms = 1  # only speech from here on is over the agent
        elif trigger in (Trigger.USER_DONE, Trigger.FADE, Trigger.START) or (
            trigger is Trigger.NOISE and self.voice.paused
        ):
            self.voice.length_ms = 0

        if self.state is State.USER:
            self._outcomes.append(Notice.USER_SPEAKING)
            if before is State.OVERLAP and reason != "manual" and self.voice.paused:
                self._outcomes.append(Notice.USER_PAUSED)
        elif self.state is State.IDLE and self._wants_reply:
            self._fire(Trigger.START, "respond")

    def _stop_agent(self, cut_off: bool) -> None:
        """A turn that waits to be heard comes here twice: when the model has said all, and when the turn ends."""
        has_stopped, self._ends_for = self._ends_for, None
        if has_stopped and not cut_off:  # what it has been asked for since then is for its next turn
            return
        if cut_off or self.takes_turns or self._scripted:  # otherwise the model's output stays untouched
            self._outcomes.append(Notice.AGENT_STOPPED)
        self._kick = self.requested = False
        if cut_off:
            self._wants_reply, self._hold_ms = False, HOLD_CEILING_MS

    def _boundary(self, kind: TurnKind, trigger: Trigger, reason: str) -> TurnEvent:
        next_id = max(self._user_turn, self._agent_turn) + 1
        match kind:
            case "user_started":
                self._user_turn = next_id
                reason = reason if reason == "manual" else "speech"
                return TurnEvent(kind=kind, turn_id=next_id, at_ms=self.voice.onset_ms, reason=reason)
            case "user_ended":
                at_ms = max(self.voice.end_ms, self.voice.onset_ms)
                return TurnEvent(kind=kind, turn_id=self._user_turn, at_ms=at_ms, reason=reason)
            case "agent_started":
                self._agent_turn = next_id
                at_ms = self.now_ms
            case "backchannel":
                text = self.verdicts.overlap.text if self.verdicts.overlap else None
                at_ms = self.voice.onset_ms
                return TurnEvent(kind=kind, turn_id=self._agent_turn, at_ms=at_ms, reason=reason, text=text)
            case _:
                at_ms = self._voiced_until_ms if trigger is Trigger.AGENT_DONE else self.now_ms
        return TurnEvent(kind=kind, turn_id=self._agent_turn, at_ms=at_ms, reason=reason)
