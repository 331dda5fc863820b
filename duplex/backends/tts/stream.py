"""One call's speech. Its step only hands out frames that a synthesiser has made elsewhere."""

from collections import deque
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np

from duplex.backends.tts.clauses import Clauses
from duplex.backends.tts.job import Clause, Need, SynthesisJob, Voice
from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE, SILENT_FRAME, Pcm
from duplex.models.base import Output, Stream
from duplex.options import SessionOptions
from duplex.system.share import TokenBucket
from duplex.text.apologies import apology_for
from duplex.text.reader import Reader, Word

LOW_S = 0.8  # with less audio than this in hand, text is not left waiting for the end of its clause
AHEAD_S = 4.0  # and with more, none is made: an interruption would waste it
MAX_JOBS = 2  # at once; the second hides a server's delay behind a short first clause
PATIENCE_FRAMES = 2  # a fast chat model finishes a clause in this long
WASTE_PER_S, WASTE_BURST_S = 4, 60  # seconds of speech that a call may have made and then not listen to
PAUSES_S = dict.fromkeys(".!?。！？।؟", 0.3) | dict.fromkeys(";:；：", 0.2) | dict.fromkeys(",，", 0.15)

Languages = Mapping[Voice, str]  # of the voices that are ready to speak


class Synthesiser(Protocol):
    def submit(self, clause: Clause, need: Need) -> SynthesisJob: ...

    def apology(self, voice: Voice, options: SessionOptions) -> SynthesisJob | None: ...


def voice_for(voice: Voice, language: str | None, languages: Languages) -> Voice:
    """The call's own voice, unless that is known to speak another language and some other voice speaks this one."""
    if languages.get(voice, language) == language:
        return voice
    ready = list(languages.items())  # another thread may be adding one
    return next((other for other, spoken in ready if spoken == language), voice)


def clause_of(words: list[Word], voice: Voice, options: SessionOptions, languages: Languages) -> Clause:
    text = "".join(" " * word.is_audible + word.spoken for word in words).partition(" ")[2]
    return Clause(text, voice_for(voice, options.language, languages), options.speed, options.seed, options.greedy)


def apology_in(voice: Voice, options: SessionOptions, languages: Languages) -> str:
    """In the language of the voice that will say it."""
    return apology_for(options, languages.get(voice_for(voice, options.language, languages), options.language))


class Caption(NamedTuple):
    """Written text that goes out with the frame in which that word of the job begins."""

    text: str
    job: SynthesisJob
    word: int
    origin: int  # where the job begins in the utterance


class SpeakerStream(Stream):
    def __init__(
        self,
        synthesiser: Synthesiser,
        voice: Voice,
        options: SessionOptions,
        languages: Languages = MappingProxyType({}),
    ) -> None:
        self._synthesiser, self._voice, self._options, self._languages = synthesiser, voice, options, languages
        self._jobs: deque[tuple[SynthesisJob, list[Word]]] = deque()  # whose audio has not all reached `_pcm`
        self._waste = TokenBucket(WASTE_PER_S, WASTE_BURST_S)
        self._pcm: Pcm = SILENT_FRAME[:0]
        self._apology = synthesiser.apology(voice, options)
        self.stop()

    def stop(self) -> None:
        if self._options.realtime:  # an offline call has only the time that live ones leave
            unplayed = len(self._pcm) + sum(job.expected_length for job, _ in self._jobs if job.begun)
            self._waste.spend(unplayed / SAMPLE_RATE)
        while self._jobs:
            self._jobs.pop()[0].cancel()
        self._clauses = Clauses(Reader(self._options, self._languages.get(self._voice)))
        self._pcm = SILENT_FRAME[:0]
        self._captions: deque[Caption] = deque()
        self._gave_up = False  # the rest of the text is dropped
        self._in_job = False  # some of the first job's audio has reached `_pcm`
        self._played = self._waited = self._pause = 0

    def configure(self, options: SessionOptions) -> None:
        self._options = options
        self._clauses.reader.configure(options, self._languages.get(self._voice))
        self._apology = self._synthesiser.apology(self._voice, options)

    def restart(self, persona: Voice, forget: int) -> None:
        self._voice = persona
        self.configure(self._options)

    @property
    def to_say(self) -> int:
        return len(self._clauses) + self._has_speech

    @property
    def needs_text(self) -> bool:
        self._refill()
        return not self._has_speech

    @property
    def synthesising(self) -> bool:
        self._refill()
        return bool(self._jobs) and not self._failure and len(self._pcm) < FRAME_SAMPLES

    @property
    def _has_speech(self) -> bool:
        return bool(self._jobs or len(self._pcm) or self._captions)

    @property
    def _failure(self) -> BaseException | None:
        return self._jobs[0][0].exception() if self._jobs and self._jobs[0][0].done() else None

    def say(self, text: str, final: bool) -> None:
        if not self._gave_up:
            self._clauses.add(text, final)
            self._refill()

    def apologise(self, options: SessionOptions) -> None:
        """The one that was made ahead, unless words are still to be said before it."""
        if self.to_say or not self._play_apology():
            self.say(f"\n{self._apology_text}", final=True)

    def give_up(self) -> bool:
        """Drop the script, for the voice has failed. Returns whether the apology is there to take its place."""
        self.stop()
        return self._play_apology()

    def _play_apology(self) -> bool:
        if not (job := self._apology) or not job.is_whole:
            self._apology = self._synthesiser.apology(self._voice, self._options)  # one that failed is made again
            return False
        self._clauses.add("", final=True)
        self._pcm, self._gave_up = np.concatenate([SILENT_FRAME[:0], *job.chunks]), True
        words = self._apology_text.split()
        last = len(job.clause.text.split())
        self._captions += [Caption(f" {word}", job, min(at, last), self._played) for at, word in enumerate(words)]
        return True

    @property
    def _apology_text(self) -> str:
        return apology_in(self._voice, self._options, self._languages)

    def _refill(self) -> None:
        self._collect()
        if not self._clauses or len(self._jobs) >= MAX_JOBS or self._failure:
            return
        in_hand_s = (len(self._pcm) + sum(job.expected_length for job, _ in self._jobs)) / SAMPLE_RATE
        hurry = self._options.realtime and self._waited >= PATIENCE_FRAMES and in_hand_s < LOW_S and not self._jobs
        if in_hand_s <= AHEAD_S and (words := self._clauses.take(hurry)):
            clause = clause_of(words, self._voice, self._options, self._languages)
            need = Need(in_hand_s, self._options.realtime, self._played > 0, self._waste.spend(0))
            self._jobs.append((self._synthesiser.submit(clause, need), words))
            self._waited = 0

    def _collect(self) -> None:
        """Move finished audio to `_pcm`. Offline, only whole jobs move, so that word times are repeatable."""
        while self._jobs and not self._failure:
            job, words = self._jobs[0]
            is_whole = job.done()  # asked before the chunks are, so that none is left behind
            if not is_whole and not (job.chunks and self._options.realtime):
                return
            if not self._in_job:
                self._begin(job, words)
            self._pcm = np.concatenate([self._pcm, *(job.chunks.popleft() for _ in range(len(job.chunks)))])
            if not is_whole or job.exception():
                return
            self._jobs.popleft()
            self._in_job = False
            if job.length:
                self._pause = int(PAUSES_S.get(job.clause.text[-1], 0.02) / job.clause.speed * SAMPLE_RATE)

    def _begin(self, job: SynthesisJob, words: list[Word]) -> None:
        if job.length:
            self._pcm, self._pause = np.pad(self._pcm, (0, self._pause)), 0
        self._in_job, index = True, 0
        for word in words:
            if word.written:
                self._captions.append(Caption(word.written, job, index, self._played + len(self._pcm)))
            index += word.is_audible

    def step(self) -> Output | BaseException:
        """The next frame. Once the audio before a failed clause has been played, it is that clause's failure."""
        self._waited += bool(self._clauses)
        self._refill()
        failure = self._failure
        if failure and not len(self._pcm):
            return failure
        is_starved = self._in_job and not failure and len(self._pcm) < FRAME_SAMPLES
        if is_starved or not (len(self._pcm) or self._captions):
            is_due = self.to_say or not self._clauses.final
            self._pause = max(0, self._pause - FRAME_SAMPLES)
            return Output(SILENT_FRAME.copy(), finished=not is_due)

        pcm, self._pcm = self._pcm[:FRAME_SAMPLES], self._pcm[FRAME_SAMPLES:]
        self._played += FRAME_SAMPLES
        text, is_last = "", not len(self._pcm) and not self._in_job
        while self._captions:
            caption = self._captions[0]
            if not is_last and caption.origin + caption.job.start_of(caption.word) >= self._played:
                break
            text += self._captions.popleft().text
        frame = np.pad(pcm, (0, FRAME_SAMPLES - len(pcm)))
        return Output(frame, text, text or "PAD", finished=self._clauses.final and not self.to_say)
