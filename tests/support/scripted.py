"""A model that follows a script. Seeded weights never stop talking, so tests of turn-taking need this one."""

import copy
import hashlib
import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from duplex import DuplexError
from duplex.cache.pages import PAGE, context_within, window_pages
from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE, SILENT_FRAME, level
from duplex.models.base import Directive, ModelInfo, Output, PagedModel, Stream
from duplex.scheduler.costs import Cost, Costs
from duplex.scheduler.job import Capacity

REPLY = "Certainly, your appointment is on Tuesday at nine."
HUM = (0.2 * np.sin(2 * np.pi * 225 * np.arange(FRAME_SAMPLES) / SAMPLE_RATE)).astype(np.float32)
VOICE_FRAMES = 50
CUE_FRAMES = 4  # of the user's silence, after which a `duplex` call answers


@dataclass(frozen=True)
class Persona:
    prompt: str | None
    voice: str | bytes | None

    @property
    def frames(self):
        return [self.voice] * VOICE_FRAMES + (self.prompt or "").split()


class ScriptedStream(Stream):
    def __init__(self, model, persona, options):
        self.model, self.options = model, options
        self.heard = 0  # frames of the user's, stepped or listened to
        self.starts = 0
        self._speech = deque()  # one entry a frame: a word, or "" while it is drawn out
        self._script = ""
        self._script_is_whole = True
        self._scripted = False
        self._chosen = None  # as in PersonaPlex, a step outputs what the step before it chose
        self._spoken = 0
        self._user_quiet = None
        self.restart(persona, 0)

    @property
    def to_prefill(self):
        return self.backlog

    @property
    def to_say(self):
        return len(self._script.strip()) + (len(self._speech) + bool(self._chosen) if self._scripted else 0)

    @property
    def needs_text(self):
        whole_words = self._script if self._script_is_whole else self._script.rpartition(" ")[0]
        return not (whole_words.strip() or self._speech)

    def skip(self, count):
        self.backlog -= count

    def configure(self, options):
        self.options = options

    def say(self, text, final):
        if not self._scripted:
            self._speech.clear()
        gap = " " if self._script_is_whole else ""
        self._script, self._script_is_whole, self._scripted = self._script + gap + text, final, True

    def stop(self):
        self._speech.clear()
        self._script, self._chosen, self._scripted = "", None, False

    def restart(self, persona, forget):
        self.persona, frames = persona, persona.frames
        self.context = context = context_within(self.model.capacity.context, len(frames), self.options.window_s)
        self.heard -= forget
        self.pinned = len(frames)
        self.backlog = len(frames) + min(self.heard, context - len(frames))
        ends = range(PAGE, len(frames), PAGE)
        self.prefix_keys = [hashlib.sha256(repr(frames[:end]).encode()).digest() for end in ends]

    def rewind(self):
        self.restart(self.persona, 0)

    def _queue(self, words):
        for word in words:
            self._speech += [f" {word}", *[""] * (self.model.frames_per_word - 1)]

    def _user_has_finished(self, pcm):
        if pcm is not None and level(pcm) > 0.01:
            self._user_quiet = 0
        elif self._user_quiet is not None:
            self._user_quiet += 1
        return self._user_quiet == CUE_FRAMES

    def step(self, pcm, directive):
        model, text = self.model, self._chosen
        self.heard += pcm is not None
        self.starts += directive is Directive.START
        cued = self._user_has_finished(pcm) and self.options.mode == "duplex"
        if directive is Directive.SAY:
            words = self._script.split()
            self._script = "" if self._script_is_whole or not self._script[-1:].strip() else words.pop()
            self._queue(words)
        elif not self._speech:
            started = directive is Directive.START and self.starts > model.ignored_starts
            if started or (directive is Directive.FREE and (cued or model.chatty)):
                self._queue(model.next_reply(self).split())
        self._chosen = self._speech.popleft() if self._speech and directive is not Directive.HOLD else None
        if text is None:
            return Output(SILENT_FRAME.copy())
        self._spoken += 1
        return Output(model.sound[self._spoken % len(model.sound)].copy(), text, text or "PAD")


class ScriptedModel(PagedModel):
    """Says `reply` when started, or in `duplex` mode when the user falls silent. A `chatty` one never stops.

    It costs nothing, unless it is given `costs` and a way to `spend` seconds.
    """

    def __init__(
        self,
        reply=REPLY,
        *,
        frames_per_word=3,
        sound=HUM,
        chatty=False,
        ignored_starts=0,
        capacity=None,
        sessions=16,
        modes=("duplex", "turn"),
        voices=("NATF0", "NATF2"),
        costs=None,
        spend=lambda seconds: None,
    ):
        self.reply, self.frames_per_word = reply, frames_per_word
        self.chatty, self.ignored_starts = chatty, ignored_starts
        self.sound = sound[: len(sound) - len(sound) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
        self.info = ModelInfo("scripted", voices=voices, modes=modes)
        self.capacity = capacity or Capacity(sessions, 3000, sessions * window_pages(3000))
        self.true_costs = costs or Costs(*(Cost(1e-4, 1e-6) for _ in range(4)))
        self.costs, self._copying = copy.deepcopy(self.true_costs), 0.0
        self.spend, self.clock = spend, time.monotonic
        self.streams = deque(maxlen=64)  # the latest that were opened

    def next_reply(self, stream):
        return self.reply

    def prepare(self, prompt, voice):
        if isinstance(voice, str) and voice and voice.removesuffix(".pt") not in self.info.voices:
            raise DuplexError("unknown_voice", f"Unknown voice {voice[:60]!r}. Use {', '.join(self.info.voices)}.")
        return Persona(prompt, voice)

    def persona_frames(self, persona):
        return len(persona.frames)

    def open(self, persona, options, slot):
        self.streams.append(ScriptedStream(self, persona, options))
        return self.streams[-1]

    def start_step(self, rows):
        """An `asynchronous` one is a device that only waits: the time runs out by itself, while the host goes on."""
        if not self.true_costs.asynchronous:
            return super().start_step(rows)
        spend, owed = self.spend, []
        self.spend = owed.append
        outputs, self.spend = self.step(rows), spend
        ends = self.clock() + sum(owed)
        return lambda: (self.spend(max(0, ends - self.clock())), outputs)[1]

    def start_piggybacked_step(self, rows, room, heard, spans):
        assert len(spans) <= room.spans and sum(span.count for span in spans) <= room.frames
        assert sum(len(pcm) for _, pcm in heard) <= room.heard * FRAME_SAMPLES
        wait = self.start_step(rows)
        return lambda: (self.hear(heard), self.read(spans), wait())[-1]

    def step(self, rows):
        pages = sum(len(row.table.pages) for row in rows)
        seconds = self.true_costs.step.seconds(self.true_costs.step_units(len(rows), pages))
        self.spend(seconds)
        self._copying -= seconds * self.true_costs.asynchronous
        return self.outputs(rows)

    def outputs(self, rows):
        for row in rows:
            row.table.length += 1
        return [row.stream.step(row.pcm, row.directive) for row in rows]

    def encode(self, heard):
        self.spend(self.true_costs.encode.seconds(sum(len(pcm) for _, pcm in heard) // FRAME_SAMPLES))
        self.hear(heard)

    def hear(self, heard):
        for stream, pcm in heard:
            stream.backlog += len(pcm) // FRAME_SAMPLES
            stream.heard += len(pcm) // FRAME_SAMPLES

    def prefill(self, spans):
        self.spend(self.true_costs.prefill.seconds(sum(span.count for span in spans)))
        self.read(spans)

    def read(self, spans):
        for span in spans:
            span.stream.backlog -= span.count
            span.table.length += span.count

    def start_moves(self, moves):
        self._copying = self.true_costs.move.seconds(len(moves))

    def finish_moves(self):
        self.spend(max(0, self._copying))
