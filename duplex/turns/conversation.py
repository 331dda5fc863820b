"""One call's conversation. Frames and commands go in; events, model operations and a demand come out."""

import dataclasses
import math
from typing import Any

from duplex import commands
from duplex.commands import Command
from duplex.events import (
    ClassifyOverlap,
    ClassifyPause,
    DtmfEvent,
    ErrorEvent,
    Finished,
    FrameTrace,
    NoAnswer,
    ReplyCancelled,
    ReplyPutOff,
    ReplyWanted,
    TranscriptEvent,
    TurnEvent,
    UserPaused,
    WarningEvent,
)
from duplex.frames import AUDIBLE, FRAME_MS, FRAME_S, SILENT_FRAME
from duplex.models.base import ModelInfo, Output
from duplex.options import MAX_TEXT_CHARS, SessionOptions
from duplex.scheduler.background import SPAN_FRAMES
from duplex.scheduler.job import Demand, Phase
from duplex.streaming.pacing import Frame, Pacer
from duplex.turns.cues import CurrentCue
from duplex.turns.failures import Failures
from duplex.turns.hearing import Hearing
from duplex.turns.inputs import Input, Item, Uncommitted
from duplex.turns.machine import TurnMachine
from duplex.turns.playback import Playback
from duplex.turns.privacy import PrivateTurns
from duplex.turns.script import Script, Sound
from duplex.turns.table import AGENT_SPEAKING, USER_HAS_TURN, Notice, State
from duplex.turns.user_audio import UserAudio
from duplex.turns.values import Outcome, Progress, ReplyRequested, SetPersona, SetSpeech, Setup, Status, Step
from duplex.turns.waits import AwaitedReply, Deferred, IdleTimer


class Conversation:
    """Call `start` once. Give it input with `receive`, then call `advance` until that returns False.

    When it has a `step`, have the model take that, and call `stepped`. After either, act on everything in `drain`.
    """

    def __init__(self, options: SessionOptions, setup: Setup, model: ModelInfo) -> None:
        self.over = False
        self._outcomes: list[Outcome] = []
        self._emit, self._setup, self._chunk = self._outcomes.append, setup, model.chunk_frames
        self._script = Script(self._emit)
        self._machine = TurnMachine(options, self._script, setup.capabilities, model.silence_ms)
        self._chat_replies = setup.has_chat_model and self._machine.takes_turns
        self._private, self._cue = PrivateTurns(self._emit), CurrentCue(self._emit)
        self._playback = Playback(self._machine.takes_turns, setup.paced, self._emit, self._private.covers)
        self._user = UserAudio(self._emit, not model.needs_answerer, setup.transcribed or setup.capabilities.intonation)
        self._pacer, self._deferred = Pacer(), Deferred()
        self._input = Input(self._machine, self._script, self._pacer)
        record = self._emit if setup.recorded else None
        self._hearing = Hearing(self._machine, self._pacer, self._playback.echo, self._user, record)
        self._awaited, self._idle = AwaitedReply(self._machine), IdleTimer(self._machine)
        self._failures = Failures(self._script, self._emit)
        self._is_cascade, self._tools_running = model.needs_answerer, False
        self._turn_id = 0  # the latest, of either speaker
        self._chat_reply = 0  # the latest that the chat model was asked for
        self._script_came_first = False  # what the app has to say is no answer to the user's latest turn
        self._typed: commands.SendText | None = None  # until its turn has ended
        self._settings: commands.ResponseSettings | None = None  # of the reply that was last asked for
        self._language: str | None = None  # that the user was last heard to speak
        self._new_persona: Any = None
        self._voice_changes = False  # with that persona
        self._pending: Frame | None = None  # the frame that waits for a step
        self._opening = False  # that step takes no input
        if options.greeting:
            self.receive(commands.Say(options.greeting) if isinstance(options.greeting, str) else commands.Respond())

    def start(self, now: float) -> None:
        """The model has the persona. A `duplex` call opens with a step, since its first output needs no input."""
        if not self._machine.takes_turns:
            self._pending, self._opening = Frame(SILENT_FRAME, now), True

    def receive(self, item: Item) -> None:
        """News that cannot move the floor takes effect at once. The rest waits for `advance`."""
        match item:
            case commands.Playing(turn_id, ms):
                self._playback.playing(turn_id, ms)
            case commands.HeardLanguage(language):
                self._language = language
                self._emit(SetSpeech(self._machine.options.in_language(language)))
            case commands.ToolsRunning(running):
                self._tools_running = running
            case commands.PrivateWords():
                self._private.script_grew(is_private=True)
            case commands.Anticipate():
                self._emit(item)
            case _:
                self._input.put(item)

    def progressed(self, progress: Progress) -> None:
        self._script.progress = progress

    def stand_still(self) -> None:
        """The caller is away, which is not silence."""
        self._idle.reset()

    def encoded(self, frames: int) -> None:
        self._user.to_encode -= frames

    def drain(self) -> list[Outcome]:
        outcomes = self._outcomes.copy()
        self._outcomes.clear()
        return outcomes

    # How it stands

    @property
    def demand(self) -> Demand:
        machine = self._machine
        if machine.stepping:
            return Demand(Phase.SPEAKING, reply=machine.replies, reply_frames=machine.reply_frames)
        if machine.state is State.USER:
            return Demand(Phase.EXPECTING if machine.voice.paused else Phase.LISTENING)
        return Demand(Phase.IDLE)

    @property
    def step(self) -> Step | None:
        if not (frame := self._pending):
            return None
        pcm = SILENT_FRAME if self._user.hidden else frame.pcm
        return Step(None if self._opening else pcm, self._machine.directive, frame.arrived + FRAME_S)

    @property
    def can_act_before_step(self) -> bool:
        return not self._opening and self._input.has_item_before_step

    @property
    def queued(self) -> int:
        return len(self._input)

    @property
    def state(self) -> State:
        return self._machine.state

    @property
    def reply_is_starting(self) -> bool:
        return self._machine.state is State.STARTING

    @property
    def now_ms(self) -> int:
        return self._machine.now_ms

    @property
    def wake_at(self) -> float:
        """When the clock will next have something for it."""
        return math.inf if self._pending or self.over else min(self._input.silence_due_at, self._idle.due_at)

    @property
    def has_work(self) -> bool:
        """Whether `advance` might do something before `wake_at`, with no new input."""
        return bool(
            self._input or self._input.ending or self._deferred or self._script.utterance or self._pacer.has_lag
        )

    @property
    def is_at_rest(self) -> bool:
        """Whether a live frame with no speech in it could change nothing but the time. A third of a call's are such."""
        machine = self._machine
        is_listening = machine.takes_turns and machine.options.realtime and machine.options.endpointing != "manual"
        is_busy = self.has_work or self._outcomes or self.over or self._hearing.faint
        return is_listening and machine.state is State.IDLE and not is_busy

    # Moving on

    def hear_quiet(self, frame: Frame) -> None:
        """While it `is_at_rest`, this does all that `receive` and `advance` would."""
        self._hearing.hear(frame)
        self._playback.silence()

    def advance(self, now: float, status: Status) -> bool:
        """Act on one frame or command. Returns False if there is none that can be taken now."""
        if self._opening or self.over:
            return False
        if self._setup.paced and self._follow_listener(now, status):
            return True
        # `clear` acts on what has been encoded, so a call that must repeat exactly does not run ahead of the encoder.
        paused = status.reader_behind or (
            1 < self._chunk <= self._user.to_encode and not self._machine.options.realtime
        )
        audio_full = status.model_behind or self._user.full
        free = not self._pending and not paused
        gives_way = free and self._outranks_frames
        item = None if gives_way else self._input.take(now, bool(self._pending), paused, audio_full)
        acted = item is not None
        match item:
            case Frame():
                if question := self._hearing.hear(item):
                    self._emit(question)
                if not item.skip:
                    self._route(item)
            case Uncommitted(frame):
                self._hearing.keep_for_commit(frame)
            case None:
                acted = free and self._act_unprompted(now)
            case _:
                self._obey(item, now)
        self._outcomes += self._pacer.warnings(math.inf if self.over else now)
        if acted:
            self._settle(status)
        if self._idle.expired(now, self._tools_running) and not self._input.ending:
            idle = TurnEvent(kind="user_idle", turn_id=self._turn_id, at_ms=self.now_ms, reason="idle_ms")
            self._emit(NoAnswer(self._idle.answer.id) if self._idle.answer else idle)
            self._idle.answer = None
        return acted

    def _follow_listener(self, now: float, status: Status) -> bool:
        """Returns whether that ended the agent's turn. After `End`, all of its audio counts as heard."""
        before = self.state, self._machine.replies
        self._machine.listener_progressed(0 if self._input.ending else self._playback.unheard_ms)
        if ended := before != (self.state, self._machine.replies):
            self._settle(status)
            if self._machine.owes_speech:
                self._input.drive_reply(now, committed=False)
        return ended

    @property
    def _outranks_frames(self) -> bool:
        """When a step takes longer than a frame, a live call always has one due, so these cannot wait for a gap."""
        return self._machine.options.realtime and (self._deferred_is_due or (self._is_finished and not self._input))

    @property
    def _is_finished(self) -> bool:
        return self._input.ending and not self._machine.owes_speech

    @property
    def _deferred_is_due(self) -> bool:
        at_rest = self._machine.state is State.IDLE and not self._machine.owes_speech
        return bool(self._deferred) and (at_rest or self._is_finished)

    def _act_unprompted(self, now: float) -> bool:
        """With no input to take, there may still be a pause to speak in, a reply to run on for, or an end."""
        machine = self._machine
        if self._deferred_is_due and self._deferred.has_cue and machine.agent_has_floor:
            machine.interrupt()  # the call is ending, and the model is still talking by itself
        elif self._deferred_is_due:
            if not isinstance(released := self._deferred.release(), list):
                self._begin_cue(released, now)
                return True
            for say in released:
                self._say(say)
            if self._deferred.apology:
                self._deferred.apology, begins = False, self._script.utterance is None
                if self._failures.answer_failed(machine.options):
                    machine.say(begins)
            if self._deferred.wants_reply and not machine.owes_speech:
                self._deferred.wants_reply, self._settings = False, None
                machine.respond()
            self._input.drive_reply(now, committed=False)
        elif self._is_finished:
            self.over = True
            machine.close()
        elif self._input or self._script.needs_text:
            return False
        elif self._awaited.in_vain and not self._tools_running:
            self._warn(WarningEvent(code="no_response", message="A reply was awaited, and none came."))
        elif self._awaited.needs_silence or (self._awaited.is_awaited and self._idle.answer):
            self.receive(Frame(SILENT_FRAME, now))
        else:
            return False
        return True

    def stepped(self, output: Output, status: Status, trace: FrameTrace) -> None:
        machine, self._pending, self._opening = self._machine, None, False
        script, busy = self._script, status.recovering or self._tools_running
        script.stepped(excused=busy)
        if self._cue.loops and script.sound and (self._deferred or self._input.ending):
            script.sound.stop()
        output = script.sound.next_frame() if script.sound else output
        if output.error:
            self._cue.spoil()
            self._emit(output.error)
            if self._is_cascade:
                self._failures.count()
        waits = machine.state is State.STARTING and script.awaits_answer
        if waits and not self._setup.answers_time_out and self._failures.check_wait(machine.options):
            machine.give_up("A backend failed.")
        excused = busy or waits or (machine.state is State.STARTING and script.progress.synthesising)
        voiced = output.has_word or output.level > AUDIBLE or script.sound is not None
        machine.spoke(voiced, output.text, output.finished, excused)
        self._settle(status)
        self._playback.frame(output, machine.gain, self._hearing.times.index, machine.now_ms, trace)
        machine.check_agent_done(output.finished, self._playback.unheard_ms)
        self._settle(status)

    # Frames

    def _route(self, frame: Frame) -> None:
        """While the agent has the floor, a frame gets a step. In the user's turn it is prefilled, which is cheaper."""
        frame.fed = self._machine.stepping
        if frame.fed:
            self._pending = frame
            return
        self._playback.silence()
        if self._machine.state in USER_HAS_TURN:
            self._user.feed(frame)

    # Commands

    def _obey(self, command: Command, now: float) -> None:
        machine = self._machine
        if isinstance(command, commands.Say | commands.Announce | commands.AnswerText):
            self._private.script_grew()
        match command:
            case commands.SendText():
                self._type(command)
            case commands.Commit():
                self._commit(answer=not isinstance(command, commands.CommitOnly))
            case commands.AwaitReply(seen) if seen >= self._awaited.replies_over:
                if self._user.uncommitted:
                    self._obey(commands.Commit(), now)
                self._awaited.begin()
            case commands.Clear():
                self._user.forget_turn()
                self._private.holds_audio = False
                machine.commit("cleared", answer=False)
            case commands.Respond() if machine.asking:
                self._warn(WarningEvent(code="no_response", message="The agent is waiting for an answer."))
            case commands.Respond() if self._cue.cue:
                self._deferred.wants_reply = True
            case commands.Respond():
                self._settings = command.settings if isinstance(command, commands.CreateResponse) else None
                machine.respond()
            case commands.Interrupt() if machine.protected:
                self._emit(WarningEvent(code="not_allowed", message="What the agent is saying cannot be interrupted."))
            case commands.Interrupt():
                machine.interrupt()
                self._deferred.drop_unfinished()
            case commands.BeginPrivate() | commands.EndPrivate():
                self._private.obey(command, machine.now_ms, bool(self._user.uncommitted))
            case commands.Say() if not self._deferred.must_wait(command, self._say_must_follow):
                self._say(command)
            case commands.Say():
                if not self._deferred.add(command):
                    message = f"At most {MAX_TEXT_CHARS} characters can wait for a pause."
                    self._emit(ErrorEvent(code="say_too_long", message=message))
            case commands.Announce() | commands.Play() | commands.AwaitPause() if not self._deferred.add_cue(command):
                self._emit(Finished(command.id, None, error=(message := "Too many sounds are waiting to be played.")))
                self._emit(ErrorEvent(code="invalid_argument", message=message))
            case commands.Withdraw(cue_id) if self._deferred.withdraw(cue_id):
                self._emit(Finished(cue_id, "", interrupted=True))
            case commands.Withdraw(cue_id) if self._cue.cue and self._cue.cue.id == cue_id and not machine.protected:
                machine.interrupt()
            case commands.BeginQuestion() | commands.EndQuestion():
                machine.asking, self._idle.answer = isinstance(command, commands.BeginQuestion), None
                self._idle.reset()
            case commands.AwaitAnswer():
                self._idle.answer = command
            case commands.SayAtPause(text):
                self._deferred.apology |= text is None
                self._deferred.add_results(text or "")
            case commands.RespondAtPause(after) if after in (None, self._chat_reply):
                self._deferred.wants_reply = True
            case commands.AnswerText():
                self._answer(command)
            case commands.EndingVerdict() | commands.OverlapVerdict():
                machine.judged(command)
            case commands.FaintVerdict(is_callers):
                self._hearing.judged_faint(is_callers)
            case commands.Played(turn_id, ms):
                self._playback.played(int(turn_id), int(ms))
            case commands.PressKey(digit):
                self._idle.reset()
                self._emit(DtmfEvent(digit=digit, at_ms=machine.now_ms))
            case commands.Configure(options, persona):
                self._voice_changes |= options.voice != machine.options.voice
                machine.options, self._new_persona = options, persona or self._new_persona
                self._input.choose_policy()
                self._emit(SetSpeech(options.in_language(self._language)))
            case commands.AddMessage() | commands.AddToolCall() | commands.ToolResult() | commands.Barrier():
                self._emit(command)
            case commands.End():
                self._end()
        machine.private = self._user.hidden = self._private.hides_user
        if machine.owes_speech and isinstance(
            command, commands.Commit | commands.End | commands.Respond | commands.Say
        ):
            self._input.drive_reply(now, committed=isinstance(command, commands.Commit))

    @property
    def _say_must_follow(self) -> bool:
        """It cannot join a cue's turn, nor one in a voice that has been replaced."""
        in_old_voice = self._voice_changes and self._machine.agent_has_floor
        return not self._script.is_streaming and bool(self._cue.cue or self._deferred.has_cue or in_old_voice)

    def _begin_cue(self, cue: commands.Cue | commands.AwaitPause, now: float) -> None:
        if isinstance(cue, commands.AwaitPause):
            return self._emit(Finished(cue.id, ""))
        machine = self._machine
        if not machine.takes_turns:  # the model may have a word of its own on the way
            self._script.stop()
            self._awaited.begin()
        self._cue.begin(cue)
        if isinstance(cue, commands.Play):  # an offline call has no time to fill
            self._script.play(Sound(cue.sound, cue.loop and machine.options.realtime))
        else:
            self._script.announce(cue.text)
        machine.protected = self._cue.is_protected
        machine.say(begins=True)
        self._input.drive_reply(now, committed=not machine.options.realtime)

    def _say(self, say: commands.Say) -> None:
        begins = self._script.utterance is None
        if self._script.say(say, audible=self._machine.state in AGENT_SPEAKING):
            self._machine.say(begins)

    def _type(self, typed: commands.SendText) -> None:
        machine = self._machine
        if machine.auto_responds and not self._chat_replies and not machine.options.tools:
            message = "A speech model cannot read text. Use a chat model, or turn auto_respond off and answer with say."
            return self._emit(ErrorEvent(code="text_unsupported", message=message))
        if machine.agent_has_floor and machine.options.barge_in and not machine.protected:
            machine.interrupt()
        machine.begin_user_turn(machine.now_ms)
        self._typed = typed
        machine.commit("text")

    def _commit(self, answer: bool) -> None:
        machine, user = self._machine, self._user
        if machine.state is State.IDLE and user.idle_frames:  # too faint or too short for the detector
            machine.begin_user_turn(machine.now_ms - user.idle_frames * FRAME_MS)
        elif user.uncommitted or machine.state is State.OVERLAP:
            machine.begin_user_turn(machine.now_ms)
        if machine.state in USER_HAS_TURN:
            machine.commit("commit", answer)
        elif machine.options.endpointing == "manual" or (machine.takes_turns and machine.state is State.IDLE):
            self._emit(ErrorEvent(code="nothing_to_commit", message="No audio has been sent since the last turn."))

    def _answer(self, answer: commands.AnswerText) -> None:
        was_open = self._script.awaits_answer
        if answer.failed and self._script.awaits(answer) and self._failures.answer_failed(self._machine.options):
            return
        self._script.answer(answer)
        is_empty = was_open and not (self._script.saying or answer.text.strip())
        if not is_empty or self._machine.state is not State.STARTING:
            return
        if answer.withdrawn:
            self._machine.interrupt()
        else:
            self._machine.give_up("A backend failed." if answer.failed else answer.why_empty)

    def _end(self) -> None:
        self._input.ending = True
        self._script.say(commands.Say(""), audible=False)  # closes a streamed `say`
        self._deferred.add(commands.Say("", when="pause"))  # and one that waits
        if self._machine.takes_turns:
            if self._user.uncommitted:
                self._machine.begin_user_turn(self._machine.now_ms)
            self._machine.commit("end")

    # What follows from the turn machine's decisions

    def _settle(self, status: Status) -> None:
        machine = self._machine
        for outcome in machine.drain():
            if isinstance(outcome, Notice):
                self._notice(outcome)
            elif isinstance(outcome, TurnEvent):
                self._boundary(outcome, status)
            else:
                self._warn(outcome)
        if self._pending and not machine.stepping:  # the agent lost the floor before this frame's step
            frame, self._pending = self._pending, None
            self._route(frame)
        machine.protected = self._cue.is_protected
        if not machine.agent_has_floor:
            self._between_replies()

    def _warn(self, warning: WarningEvent) -> None:
        self._emit(warning)
        if warning.code == "no_response":
            self._awaited.reply_is_over()

    def _boundary(self, event: TurnEvent, status: Status) -> None:
        event = dataclasses.replace(
            event, _input_ms=self._hearing.times.input_ms(event.at_ms, event.kind == "user_ended")
        )
        self._turn_id = max(self._turn_id, event.turn_id)
        self._idle.reset()
        if event.kind == "user_ended":
            self._user.end_turn()
        self._private.boundary(event)
        self._machine.private = self._user.hidden = self._private.hides_user
        if event.kind == "user_ended" and (typed := self._typed):
            private = self._private.covers(event.turn_id)
            said = TranscriptEvent(text=typed.text, role="user", turn_id=event.turn_id, final=True, private=private)
            self._emit(typed if self._setup.transcribed else said)
            self._typed = None
        if event.kind in ("interrupted", "agent_ended"):
            self._playback.fade_out()
        self._emit(event)
        self._playback.boundary(event, status.undelivered_frames)
        self._cue.boundary(event, self._playback.latest_words)
        if event.kind == "user_started":
            has_script = self._script.utterance is not None and not self._script.is_answer
            self._script_came_first = has_script or event.turn_id == 1
            self._user.begin_turn(self._hearing.frames_since(event.at_ms))
        elif event.kind == "agent_ended":
            self._awaited.reply_is_over()
            self._failures.reply_was_spoken()

    def _notice(self, notice: Notice) -> None:
        machine, options = self._machine, self._machine.options
        match notice:
            case Notice.AGENT_STOPPED:
                self._playback.fade_out()
                self._stop_script()
            case Notice.USER_SPEAKING if self._script.is_answer:  # it has not been heard, and is now out of date
                self._stop_script()
            case Notice.USER_SPEAKING if self._chat_replies:  # and so is one begun at their last pause
                self._emit(ReplyCancelled())
            case Notice.USER_PAUSED if self._chat_replies:
                self._emit(UserPaused(options, machine.auto_responds and not self._script.utterance))
            case Notice.CLASSIFY_PAUSE:
                self._emit(ClassifyPause(machine.verdicts.number))
            case Notice.CLASSIFY_OVERLAP:
                frames = self._user.overheard(self._hearing.frames_since(machine.voice.onset_ms))
                context = machine.is_greeting, machine.follows_question
                self._emit(ClassifyOverlap(machine.verdicts.number, frames, machine.voice.paused, *context))
            case Notice.REPLY_WANTED:
                self._failures.reply_began()
                self._awaited.app_leads = self._cue.cue is not None
                self._between_replies()
                self._deferred.wants_reply &= self._script.utterance is not None
                self._emit(ReplyRequested(machine.requested))
                settings, self._settings = self._settings if machine.requested else None, None
                if self._chat_replies and not self._script.utterance:
                    self._deferred.results = ""  # the chat model is about to give them afresh
                    self._chat_reply = machine.replies
                    self._script.expect_answer(machine.replies)
                    self._emit(ReplyWanted(machine.replies, options, machine.requested, settings, machine.doubt_ms))
                elif self._chat_replies and self._script_came_first and machine.auto_responds:
                    self._emit(ReplyPutOff())
                self._script_came_first = False

    def _stop_script(self) -> None:
        self._script.stop()
        self._cue.script_stopped()
        self._private.script_stopped(more_to_say=bool(self._deferred))

    def _between_replies(self) -> None:
        """Encoding and a new persona would hold up a running reply, so they wait for here."""
        machine = self._machine
        goes_on = machine.state is State.USER and not machine.voice.paused and machine.options.realtime
        self._user.release(SPAN_FRAMES if goes_on else 1)  # the core would wait for as many
        if self._new_persona is not None:
            self._emit(SetPersona(self._new_persona))
            self._new_persona, self._voice_changes = None, False
