"""The cascade's own speaker: Piper's voices, in another process."""

import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from duplex.backends.tts.base import TextToSpeech
from duplex.backends.tts.job import SynthesisJob
from duplex.backends.tts.piper import language_of, synthesise
from duplex.errors import DuplexError
from duplex.frames import Pcm
from duplex.options import EngineOptions, SessionOptions
from duplex.system.hub import hub_file
from duplex.system.process import ModelProcess
from duplex.text.locales import load_language

REPOSITORY = "rhasspy/piper-voices"
VOICES = {"ljspeech": "en_US", "john": "en_US"}
OTHER_LANGUAGES = {
    "thorsten": "de_DE",
    "davefx": "es_ES",
    "siwis": "fr_FR",
    "darkman": "pl_PL",
    "cadu": "pt_BR",
    "nst": "sv_SE",
}
MAX_SESSIONS = 64
RETRY_S = 600.0  # after a language's voice could not be had, so that calls do not each wait for the hub

log = logging.getLogger("duplex")


class PiperSpeaker(TextToSpeech):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options.max_sessions or MAX_SESSIONS)
        self._own = {path.stem: path for path in sorted(options.voices.glob("*.onnx"))} if options.voices else {}
        if options.voices and not self._own:
            raise DuplexError("invalid_voice", f"{options.voices} holds no Piper voice (NAME.onnx and NAME.onnx.json).")
        self._offer(list(self._own or VOICES))
        self._loaded: dict[str, Path] = {}
        self._retry_at: dict[str, float] = {}
        self._process = ModelProcess("duplex.backends.tts.piper.Piper", role="synthesiser")
        self.processes = (self._process,)
        self._queue = JobQueue(self._process)
        try:
            self.apology(self.prepare(None, None), SessionOptions())
        except BaseException:
            self.close()
            raise

    def prepare(self, prompt: str | None, voice: str | bytes | None) -> Path:
        """The prompt is the answerer's."""
        name = voice or self.info.voices[0]
        if not isinstance(name, str) or name not in self.info.voices:
            raise self._unknown_voice(name)
        return self._load(name)

    def speak_plainly(self, text: str, voice: str) -> Pcm:
        """For a test's caller: the whole text at once, and the same every time."""
        pcm: Pcm = self._process.submit("speak", self.prepare(None, voice), text, None, True).result()[0]
        return pcm

    def _load(self, name: str) -> Path:
        if name not in self._loaded:
            path = self._own.get(name) or download_voice(name)
            self._process.prepare("load", path).result()
            self._languages[path], self._loaded[name] = language_of(path), path
            load_language(self._languages[path])
        return self._loaded[name]

    def _find_voice(self, language: str) -> None:
        for name in self._own or OTHER_LANGUAGES:
            if time.monotonic() < self._retry_at.get(name, 0):
                continue
            try:
                if language == (language_of(self._own[name]) if self._own else OTHER_LANGUAGES[name][:2]):
                    self._load(name)
                    return
            except DuplexError as error:
                self._retry_at[name] = time.monotonic() + RETRY_S
                log.warning("The voice %s cannot be used. %s", name, error.message)

    def _start(self, job: SynthesisJob) -> None:
        self._queue.add(job)

    def close(self) -> None:
        self._queue.close()
        super().close()


def download_voice(name: str) -> Path:
    locale = (VOICES | OTHER_LANGUAGES)[name]
    file = f"{locale[:2]}/{locale}/{name}/medium/{locale}-{name}-medium.onnx"
    if path := hub_file(REPOSITORY, f"{file}.json") and hub_file(REPOSITORY, file):
        return path
    raise DuplexError("download_failed", f"{REPOSITORY} no longer has {file}.")


class JobQueue:
    """Shares Piper's process among the jobs, a part at a time, in the order of their `rank`."""

    def __init__(self, process: ModelProcess) -> None:
        self._process = process
        self._work: dict[SynthesisJob, Iterator[None]] = {}
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run, name="duplex-piper", daemon=True).start()

    def add(self, job: SynthesisJob) -> None:
        with self._changed:
            self._work[job] = synthesise(job, self._call)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(method, *arguments).result()

    def _run(self) -> None:
        while job := self._next():
            job.begun = True
            try:
                next(self._work[job], None)
            except Exception as error:
                job.finish(error)

    def _next(self) -> SynthesisJob | None:
        """None once the queue is closed."""
        with self._changed:
            while not self._closed:
                self._work = {job: parts for job, parts in self._work.items() if not job.done()}
                now = time.monotonic()
                if ready := [job for job in self._work if job.held_until <= now]:
                    return min(ready, key=lambda job: job.rank(now))
                self._changed.wait(min((job.held_until - now for job in self._work), default=None))
        return None
