"""One call's conversation. Frames and commands go in; events, model operations and a demand come out."""

import dataclasses
import math
from typing import Any

from duplex.commands import (
    AddMessage,
    AnswerText,
    AwaitReply,
    Barrier,
    Clear,
    Command,
    Commit,
    CommitOnly,
    Configure,
    End,
    EndingVerdict,
    Interrupt,
    OverlapVerdict,
    Played,
    PressKey,
    Respond,
    RespondAtPause,
    Say,
    SayAtPause,
    SendText,
)
from duplex.events import (
    CallerFrame,
    ClassifyOverlap,
    ClassifyPause,
    DtmfEvent,
    ErrorEvent,
    FrameTrace,
    ReplyCancelled,
    ReplyWanted,
    TranscriptEvent,
    TurnEvent,
    UserPaused,
    WarningEvent,
)
from duplex.frames import AUDIBLE, FRAME_MS, FRAME_S, SILENT_FRAME, Pcm, frames_in, level
from duplex.models.base import Output
from duplex.options import MAX_TEXT_CHARS, SessionOptions
from duplex.scheduler.job import Demand, Phase
from duplex.streaming.pacing import Frame, Pacer
from duplex.turns.inputs import Input, Item, Uncommitted
from duplex.turns.machine import Notice, TurnMachine
from duplex.turns.playback import Playback
from duplex.turns.script import Script
from duplex.turns.table import AGENT_SPEAKING, USER_HAS_TURN, State
from duplex.turns.timeline import InputTimes
from duplex.turns.user_audio import UserAudio
from duplex.turns.values import Outcome, Restart, Status
from duplex.turns.verdicts import NO_CAPABILITIES, Capabilities
from duplex.turns.voice import CallerLevel
from duplex.turns.waits import AwaitedReply, Deferred, IdleTimer


class Conversation:
    """Call `start` once. Give it input with `receive`, then call `advance` until that returns False.

    When `demand` has a step due, step the model with `pcm` and `machine.directive`, and call `stepped`.
    After `advance` or `stepped`, act on everything in `drain`.
    """

    def __init__(
        self,
        options: SessionOptions,
        *,
        model_takes_audio: bool,
        has_transcriber: bool,
        has_answerer: bool,
        is_recorded: bool = False,
        capabilities: Capabilities = NO_CAPABILITIES,
        silence_ms: int,  # the model's default
    ) -> None:
        self.over = False
        self._outcomes: list[Outcome] = []
        self._emit, self._answered = self._outcomes.append, has_answerer
        self.script = Script(self._emit)
        self.machine = TurnMachine(options, self.script, capabilities, silence_ms)
        self.playback = Playback(self.machine.takes_turns, self._emit)
        self.user = UserAudio(model_takes_audio, self._emit if has_transcriber or capabilities.intonation else None)
        self._pacer, self._caller = Pacer(), CallerLevel()
        self.input = Input(self.machine, self.script, self._pacer)
        self._times, self._deferred = InputTimes(), Deferred()
        self._transcribed, self._recorded = has_transcriber, is_recorded
        self._turn_id = 0  # the latest, of either speaker
        self._awaited, self._idle = AwaitedReply(self.machine), IdleTimer(self.machine)
        self._typed: SendText | None = None  # until its turn has ended
        self._new_persona: Any = None
        self._pending: Frame | None = None  # the frame that waits for a step
        self._opening = False  # that step takes no input
        if options.greeting:
            self.receive(Say(options.greeting) if isinstance(options.greeting, str) else Respond())

    def start(self, now: float) -> None:
        """The model has the persona. A `duplex` call opens with a step, since its first output needs no input."""
        if not self.machine.takes_turns:
            self._pending, self._opening = Frame(SILENT_FRAME, now), True

    def receive(self, item: Item) -> None:
        self.input.put(item)

    def drain(self) -> list[Outcome]:
        outcomes = self._outcomes.copy()
        self._outcomes.clear()
        return outcomes

    def demand(self) -> Demand:
        machine, due = self.machine, self._pending.arrived + FRAME_S if self._pending else None
        if machine.stepping:
            return Demand(Phase.SPEAKING, due, self.user.to_encode, machine.replies, machine.reply_frames)
        if machine.state is State.USER:
            return Demand(Phase.EXPECTING if machine.voice.paused else Phase.LISTENING, None, self.user.to_encode)
        return Demand(Phase.IDLE, None, self.user.to_encode)

    @property
    def pcm(self) -> Pcm | None:
        return self._pending.pcm if self._pending and not self._opening else None

    @property
    def wake_at(self) -> float:
        """When the clock will next have something for it."""
        return math.inf if self._pending or self.over else min(self.input.silence_due_at, self._idle.due_at)

    @property
    def has_work(self) -> bool:
        """Whether `advance` might do something before `wake_at`, with no new input."""
        return bool(self.input or self.input.ending or self._deferred or self.script.utterance or self._pacer.has_lag)

    def advance(self, now: float, status: Status) -> bool:
        """Act on one frame or command. Returns False if there is none that can be taken now."""
        self.script.progress = status.progress
        if self._opening or self.over:
            return False
        audio_full = status.model_behind or self.user.full
        free = not self._pending and not status.reader_behind
        gives_way = free and self._outranks_frames
        item = None if gives_way else self.input.take(now, bool(self._pending), status.reader_behind, audio_full)
        acted = item is not None
        match item:
            case Frame():
                self._hear(item)
            case Uncommitted(frame):
                self._keep_for_commit(frame)
            case None:
                acted = free and self._act_unprompted(now)
            case _:
                self._obey(item, now)
        self._outcomes += self._pacer.warnings(math.inf if self.over else now)
        if acted:
            self._settle(status)
        if self._idle.expired(now) and not self.input.ending:
            self._emit(TurnEvent(kind="user_idle", turn_id=self._turn_id, at_ms=self.machine.now_ms, reason="idle_ms"))
        return acted

    @property
    def _outranks_frames(self) -> bool:
        """When a step takes longer than a frame, a live call always has one due, so these cannot wait for a gap."""
        return self.machine.options.realtime and (self._deferred_is_due or (self._is_finished and not self.input))

    @property
    def _is_finished(self) -> bool:
        return self.input.ending and not self.machine.owes_speech

    @property
    def _deferred_is_due(self) -> bool:
        at_rest = self.machine.state is State.IDLE and not self.machine.owes_speech
        return bool(self._deferred) and (at_rest or self._is_finished)

    def _act_unprompted(self, now: float) -> bool:
        """With no input to take, there may still be a pause to speak in, a reply to run on for, or an end."""
        machine = self.machine
        if self._deferred_is_due:
            for say in self._deferred.release(machine.now_ms):
                self._say(say)
            if self._deferred.cued and not machine.owes_speech:
                self._deferred.cued = False
                machine.respond()
            self.input.drive_reply(now, committed=False)
        elif self._is_finished:
            self.over = True
            machine.close()
        elif self.input or self.script.needs_text:
            return False
        elif self._awaited.in_vain:
            self._warn(WarningEvent(code="no_response", message="A reply was awaited, and none came."))
        elif self._awaited.needs_silence:
            self.receive(Frame(SILENT_FRAME, now, speech_ms=0))
        else:
            return False
        return True

    def stepped(self, output: Output, status: Status, trace: FrameTrace) -> None:
        machine, self._pending, self._opening = self.machine, None, False
        self.script.progress = status.progress
        self.script.stepped()
        if output.error:
            self._emit(output.error)
        machine.spoke(output.has_word or output.level > AUDIBLE, output.text, output.finished)
        self._settle(status)
        self.playback.frame(output, machine.gain, self._times.index, machine.now_ms, trace)
        machine.check_agent_done(output.finished)
        self._settle(status)

    # Frames

    def _hear(self, frame: Frame) -> None:
        loudness = level(frame.pcm)
        if frame.index is not None:
            frame.speech_ms = self.playback.echo.hear(frame.pcm, loudness, frame.speech_ms or 0)
        if self.machine.capabilities.voices and not self._caller.hear(loudness, frame.speech_ms, self.machine.state):
            frame.speech_ms = 0
        self._pass_time(frame)
        voice = self.machine.voice
        self.user.hear(frame, self._frames_since(voice.onset_ms) if voice.length_ms else 0)
        if not frame.skip:
            self._route(frame)

    def _keep_for_commit(self, frame: Frame) -> None:
        self.user.keep_uncommitted(frame)
        if not self.machine.agent_has_floor:
            self.machine.begin_user_turn(self.machine.now_ms)
            self._pass_time(frame)
        else:
            self._note(frame)

    def _pass_time(self, frame: Frame) -> None:
        self._pacer.take(frame)
        self.machine.hear(frame.speech_ms or 0, self._pacer.position * FRAME_MS)
        self._note(frame)

    def _note(self, frame: Frame) -> None:
        if frame.index is not None:
            self._times.add(frame.index, self.machine.now_ms)
            if self._recorded and (frame.speech_ms or not frame.skip):
                self._emit(CallerFrame(frame.pcm, self.machine.now_ms - FRAME_MS))

    def _frames_since(self, at_ms: int) -> int:
        return frames_in(self.machine.now_ms - at_ms)

    def _route(self, frame: Frame) -> None:
        """While the agent has the floor, a frame gets a step. In the user's turn it is prefilled, which is cheaper."""
        frame.fed = self.machine.stepping
        if frame.fed:
            self._pending = frame
            return
        self.playback.silence()
        if self.machine.state is State.USER:
            self.user.feed(frame)

    # Commands

    def _obey(self, command: Command, now: float) -> None:
        machine = self.machine
        match command:
            case SendText():
                self._type(command)
            case Commit():
                self._commit(answer=not isinstance(command, CommitOnly))
            case AwaitReply(seen) if seen >= self._awaited.replies_over:
                if self.user.uncommitted:
                    self._obey(Commit(), now)
                self._awaited.begin()
            case Clear():
                if encoded := self.user.forget_turn():
                    self._restart(forget=encoded)
                machine.commit("cleared", answer=False)
            case Respond():
                machine.respond()
            case Interrupt():
                machine.interrupt()
                self._deferred.drop_unfinished()
            case Say() if not self._deferred.must_wait(command):
                self._say(command)
            case Say():
                if not self._deferred.add(command):
                    message = f"At most {MAX_TEXT_CHARS} characters can wait for a pause."
                    self._emit(ErrorEvent(code="say_too_long", message=message))
            case SayAtPause(text):
                self._deferred.set_aside(text if machine.state not in USER_HAS_TURN else "", machine.now_ms)
            case RespondAtPause():
                self._deferred.cued = True
            case AnswerText():
                self._answer(command)
            case EndingVerdict() | OverlapVerdict():
                machine.judged(command)
            case Played(turn_id, ms):
                self.playback.played(int(turn_id), int(ms))
            case PressKey(digit):
                self._idle.reset()
                self._emit(DtmfEvent(digit=digit, at_ms=machine.now_ms))
            case Configure(options, persona):
                machine.options, self._new_persona = options, persona or self._new_persona
                self.input.choose_policy()
            case AddMessage() | Barrier():
                self._emit(command)
            case End():
                self._end()
        if machine.owes_speech and isinstance(command, Commit | End | Respond | Say):
            self.input.drive_reply(now, committed=isinstance(command, Commit))

    def _say(self, say: Say) -> None:
        begins = self.script.utterance is None
        if self.script.say(say, audible=self.machine.state in AGENT_SPEAKING):
            self.machine.say(begins)

    def _type(self, typed: SendText) -> None:
        machine = self.machine
        if machine.options.auto_respond and not self._answered and not machine.options.tools:
            message = "A speech model cannot read text. Use a chat model, or turn auto_respond off and answer with say."
            return self._emit(ErrorEvent(code="text_unsupported", message=message))
        if machine.agent_has_floor and machine.options.barge_in:
            machine.interrupt()
        machine.begin_user_turn(machine.now_ms)
        self._typed = typed
        machine.commit("text")

    def _commit(self, answer: bool) -> None:
        machine, user = self.machine, self.user
        if machine.state is State.IDLE and user.idle_frames:  # too faint or too short for the detector
            machine.begin_user_turn(machine.now_ms - user.idle_frames * FRAME_MS)
        elif user.uncommitted or machine.state is State.OVERLAP:
            machine.begin_user_turn(machine.now_ms)
        if machine.state in USER_HAS_TURN:
            machine.commit("commit", answer)
        elif machine.options.endpointing == "manual" or (machine.takes_turns and machine.state is State.IDLE):
            self._emit(ErrorEvent(code="nothing_to_commit", message="No audio has been sent since the last turn."))

    def _answer(self, answer: AnswerText) -> None:
        was_open = self.script.awaits_answer
        self.script.answer(answer)
        is_empty = was_open and not (self.script.saying or answer.text.strip())
        if not is_empty or self.machine.state is not State.STARTING:
            return
        if answer.withdrawn:
            self.machine.interrupt()
        else:
            self.machine.give_up("The answerer had nothing to say.")

    def _end(self) -> None:
        self.input.ending = True
        self.script.say(Say(""), audible=False)  # closes a streamed `say`
        self._deferred.add(Say("", when="pause"))  # and one that waits
        if self.machine.takes_turns:
            if self.user.uncommitted:
                self.machine.begin_user_turn(self.machine.now_ms)
            self.machine.commit("end")

    # What follows from the turn machine's decisions

    def _settle(self, status: Status) -> None:
        machine = self.machine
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
        if not machine.agent_has_floor:
            self._between_replies()

    def _warn(self, warning: WarningEvent) -> None:
        self._emit(warning)
        if warning.code == "no_response":
            self._awaited.reply_is_over()

    def _boundary(self, event: TurnEvent, status: Status) -> None:
        event = dataclasses.replace(event, _input_ms=self._times.input_ms(event.at_ms, event.kind == "user_ended"))
        self._turn_id = max(self._turn_id, event.turn_id)
        self._idle.reset()
        if event.kind == "user_ended" and (typed := self._typed):
            said = TranscriptEvent(text=typed.text, role="user", turn_id=event.turn_id, final=True)
            self._emit(typed if self._transcribed else said)
            self._typed = None
        if event.kind in ("interrupted", "agent_ended"):
            self.playback.fade_out()
        self._emit(event)
        self.playback.boundary(event, status.undelivered_frames)
        if event.kind == "user_started":
            self.user.begin_turn(self._frames_since(event.at_ms))
            self._deferred.set_aside("", 0)
        elif event.kind == "agent_ended":
            self._awaited.reply_is_over()
        elif event.kind == "user_ended":
            self.user.end_turn()

    def _notice(self, notice: Notice) -> None:
        machine, options = self.machine, self.machine.options
        match notice:
            case Notice.AGENT_STOPPED:
                self.script.stop()
            case Notice.USER_SPEAKING if self.script.is_answer:  # it has not been heard, and is now out of date
                self.script.stop()
            case Notice.USER_SPEAKING if self._answered:  # and so is one begun at their last pause
                self._emit(ReplyCancelled())
            case Notice.USER_PAUSED if self._answered:
                self._emit(UserPaused(options.prompt, options.auto_respond and not self.script.utterance))
            case Notice.CLASSIFY_PAUSE:
                self._emit(ClassifyPause(machine.verdicts.number))
            case Notice.CLASSIFY_OVERLAP:
                frames = self.user.overheard(self._frames_since(machine.voice.onset_ms))
                self._emit(ClassifyOverlap(machine.verdicts.number, frames, machine.voice.paused))
            case Notice.REPLY_WANTED:
                self._between_replies()
                self._deferred.cued &= self.script.utterance is not None
                if self._answered and not self.script.utterance:
                    self.script.expect_answer(machine.replies)
                    self._emit(ReplyWanted(machine.replies, options.prompt, machine.requested))

    def _between_replies(self) -> None:
        """Encoding and a new persona would hold up a running reply, so they wait for here."""
        self.user.release()
        if self._new_persona is not None:
            self._restart(forget=0)

    def _restart(self, forget: int) -> None:
        persona, self._new_persona = self._new_persona, None
        self._emit(Restart(persona, forget))
