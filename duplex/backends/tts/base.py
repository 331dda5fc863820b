"""What Piper and a speech server have in common: a model that can only `say`."""

import dataclasses
import logging
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence

from duplex.backends.base import Backend
from duplex.backends.tts.clauses import Clauses
from duplex.backends.tts.job import Clause, Need, SynthesisJob, Voice
from duplex.backends.tts.stream import SpeakerStream, apology_in, clause_of, voice_for
from duplex.errors import DuplexError, ServerFailure
from duplex.events import ErrorEvent, WarningEvent
from duplex.frames import SILENT_FRAME
from duplex.models.base import Directive, Model, ModelInfo, Output, Row, pronounce_warnings
from duplex.options import SessionOptions
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Capacity
from duplex.system.failures import log_failure
from duplex.text.locales import load_language
from duplex.text.reader import Reader

NAME = "cascade"
KEPT_APOLOGIES = 64
OPENING_CHARACTERS = 1000  # of an anticipated text, in which to look for its first clause

log = logging.getLogger("duplex")


class TextToSpeech(Backend, Model[SpeakerStream]):
    def __init__(self, sessions: int) -> None:
        self.info = ModelInfo(NAME, modes=("turn",), takes_clips=False, needs_answerer=True)
        self.capacity = Capacity(sessions, context=0, pages=0)
        self.costs = Costs(step=Cost(1e-4, 2e-5))
        self._languages: dict[Voice, str] = {}
        self._anticipated: list[SynthesisJob] = []
        self._apologies: dict[Clause, SynthesisJob] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def _start(self, job: SynthesisJob) -> None:
        """Have another thread fill it, and return at once."""

    def _find_voice(self, language: str) -> None:
        """Make a voice for this language ready, if there is one to be had."""

    def _offer(self, voices: Sequence[str]) -> None:
        self.info = dataclasses.replace(self.info, voices=tuple(voices))

    def _unknown_voice(self, voice: str | bytes) -> DuplexError:
        asked = f"Unknown voice {voice[:60]!r}" if isinstance(voice, str) else "The cascade cannot copy a voice clip"
        return DuplexError("unknown_voice", f"{asked}. Use one of this model's ({', '.join(self.info.voices)}).")

    def prepare_speech(self, options: SessionOptions) -> list[WarningEvent]:
        language, warnings = options.language, pronounce_warnings(options)
        if language is None or language == "auto":
            return warnings
        load_language(language)
        own = self.prepare(None, options.voice)
        if language not in list(self._languages.values()):
            self._find_voice(language)
        spoken = self._languages.get(voice_for(own, language, self._languages))
        if spoken is None and language != "en":
            message = f"It is not known whether this voice speaks the language {language!r}. It will try."
        elif spoken not in (None, language):
            message = f"There is no voice for the language {language!r}, so one for {spoken!r} will read it."
        else:
            return warnings
        return [*warnings, WarningEvent(code="no_voice_for_language", message=message)]

    def anticipate(self, persona: Voice, options: SessionOptions, text: str, final: bool) -> Callable[[], None] | None:
        clauses = Clauses(Reader(options, self._languages.get(persona)))
        clauses.add(text[:OPENING_CHARACTERS], final and len(text) <= OPENING_CHARACTERS)
        if not (words := clauses.take(hurry=False)):
            return None
        job = SynthesisJob(clause_of(words, persona, options, self._languages))
        with self._lock:
            self._anticipated.append(job)
            oldest = self._anticipated[: -self.capacity.sessions]
        for each in oldest:
            self._discard(each)
        self._begin(job)
        return lambda: self._discard(job)

    def apology(self, voice: Voice, options: SessionOptions) -> SynthesisJob | None:
        """It is begun the first time that it is asked for, so that it is there if the voice fails."""
        if not (text := apology_in(voice, options, self._languages).strip()):
            return None
        voice = voice_for(voice, options.language, self._languages)
        reader = Reader(options, self._languages.get(voice))
        reader.add(text, final=True)
        spoken = clause_of(list(iter(reader.next_word, None)), voice, options, self._languages).text
        clause = Clause(spoken, voice, greedy=True)
        with self._lock:
            job = self._apologies.pop(clause, None)
            if is_new := job is None or (job.done() and not job.is_whole):
                job = SynthesisJob(clause)
            self._apologies[clause] = job
            if len(self._apologies) > KEPT_APOLOGIES:
                self._apologies.pop(next(iter(self._apologies))).cancel()
        if is_new:
            self._begin(job)
        return job

    def _discard(self, job: SynthesisJob) -> None:
        with self._lock:
            if job in self._anticipated:
                self._anticipated.remove(job)
                job.cancel()

    def submit(self, clause: Clause, need: Need) -> SynthesisJob:
        """An anticipated job of the same clause will do, unless it has failed."""
        with self._lock:
            usable = (each for each in self._anticipated if not (each.done() and each.exception()))
            if early := next((each for each in usable if each.clause == clause), None):
                self._anticipated.remove(early)
        job = early or SynthesisJob(clause)
        job.ask(need)
        if not early:
            self._begin(job)
        return job

    def _begin(self, job: SynthesisJob) -> None:
        self._start(job) if job.clause.text else job.finish()

    def open(self, persona: Voice, options: SessionOptions, slot: int) -> SpeakerStream:
        return SpeakerStream(self, persona, options, self._languages)

    def step(self, rows: Sequence[Row[SpeakerStream]]) -> list[Output | Exception]:
        return [_step(row.stream) if row.directive is Directive.SAY else Output(SILENT_FRAME.copy()) for row in rows]


def _step(stream: SpeakerStream) -> Output:
    """A failed clause ends its reply with the apology, and the call goes on."""
    if isinstance(output := stream.step(), Output):
        return output
    try:
        raise output
    except ServerFailure as failure:
        log.warning("The voice failed. %s", message := failure.message)
    except BaseException as error:  # its message may quote the clause
        log_failure("The voice failed")
        message = (
            str(error) if isinstance(error, DuplexError) else f"The synthesiser failed with {type(error).__name__}."
        )
    apologises = stream.give_up()
    return Output(SILENT_FRAME.copy(), finished=not apologises, error=ErrorEvent(code="speech_failed", message=message))
