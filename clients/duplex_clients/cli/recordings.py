"""One recording through one session, into files that line up with it."""

import asyncio
import contextlib
import errno
import json
import os
import secrets
import sys
import wave
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from duplex import AudioEvent, DuplexError, DuplexSession, ErrorEvent, TranscriptEvent, WarningEvent
from duplex.frames import FRAME_MS, FRAME_SAMPLES, SAMPLE_RATE, SILENT_FRAME, Pcm
from duplex.streaming.files import AUDIO_SUFFIXES, AudioFile
from duplex.streaming.pcm import faded, to_int16
from duplex.system.progress import progress_bar
from duplex_clients.terminal import printable

SUFFIXES = (*AUDIO_SUFFIXES, ".aac", ".aif", ".aiff", ".caf", ".mp4", ".oga", ".w64")


@dataclass(frozen=True)
class AudioJob:
    source: Path
    audio_out: Path
    text_out: Path | None
    seconds: float = 0  # by its header, for the progress bar


def plan_recordings(inputs: list[Path], audio_out: str | None, text_out: str | None) -> list[AudioJob]:
    """Checks everything that can be checked before a model is loaded."""
    if len(inputs) == 1 and inputs[0].is_dir() and not (audio_out or text_out):
        return _measured(_benchmark_cases(inputs[0]))
    if not inputs or not audio_out:
        raise DuplexError("invalid_option", "Name a recording and an output: duplex run IN -o OUT.wav")
    several = len(inputs) > 1 or inputs[0].is_dir()

    def target(out: str, name: Path, suffix: str) -> Path:
        if several and Path(out).suffix.lower() == suffix and not Path(out).is_dir():
            raise DuplexError("invalid_option", f"With several inputs, {out} must be a folder.")
        is_folder = several or Path(out).is_dir() or out.endswith(("/", os.sep))
        return Path(out) / name.with_suffix(suffix) if is_folder else Path(out)

    recordings = []
    for given in inputs:
        # An answer keeps its recording's path within the folder, and among several inputs the folder's name too.
        prefix = Path(os.path.abspath(given)).name if len(inputs) > 1 or not given.is_dir() else ""
        for source in _audio_in(given, Path(audio_out)) if given.is_dir() else [given]:
            name = prefix / source.relative_to(given)
            text = target(text_out, name, ".json") if text_out else None
            recordings.append(AudioJob(source, target(audio_out, name, ".wav"), text))
    _check_outputs(recordings)
    return _measured(recordings)


def _audio_in(folder: Path, answers: Path) -> list[Path]:
    """At any depth. Hidden files, such as the `._call.wav` that macOS leaves, and earlier answers are passed over."""

    def unreadable(error: OSError) -> None:
        raise DuplexError("invalid_audio", f"Cannot read {error.filename}: {error.strerror}.")

    files, seen = [], {_identity(folder), _identity(answers)}
    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        unseen = {_identity(Path(parent, name)): name for name in sorted(folders, reverse=True) if name[0] != "."}
        folders[:] = [name for identity, name in unseen.items() if identity not in seen]  # links may form a loop
        seen.update(unseen)
        files += [Path(parent, name) for name in names if name[0] != "."]
    audio = sorted(path for path in files if path.suffix.lower() in SUFFIXES)
    if not audio:
        raise DuplexError("invalid_option", f"{folder} holds no recording. Their names end in {', '.join(SUFFIXES)}.")
    if others := sorted(set(files) - set(audio)):
        print(f"duplex: Passing over files with no audio suffix: {len(others)}, such as {others[0]}.", file=sys.stderr)
    return audio


def _identity(path: Path) -> Hashable:
    """The same for every name of a file, hard links included."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _check_outputs(recordings: list[AudioJob]) -> None:
    sources, taken = {_identity(each.source) for each in recordings}, set()
    for path in filter(None, (out for each in recordings for out in (each.audio_out, each.text_out))):
        if _identity(path) in sources:
            raise DuplexError("invalid_option", f"{path} is an input and would be overwritten. Choose another output.")
        if (real := os.path.realpath(path)) in taken:
            raise DuplexError("invalid_option", f"Two outputs would both be {path}. Rename an input, or run it apart.")
        taken.add(real)


def _benchmark_cases(folder: Path) -> list[AudioJob]:
    """Full-Duplex-Bench keeps each case in a folder. Some also have a clean_input.wav, without the overlap."""
    sources = sorted(path for name in ("input.wav", "clean_input.wav") for path in folder.rglob(name))
    if not sources:
        message = f"{folder} holds no Full-Duplex-Bench case (ID/input.wav), so name a folder for the answers with -o."
        raise DuplexError("invalid_option", message)
    return [AudioJob(path, path.with_name(path.name.replace("input", "output")), None) for path in sources]


def _measured(recordings: list[AudioJob]) -> list[AudioJob]:
    measured = []
    with progress_bar("Checking", len(recordings), " files") as advance:
        for each in recordings:
            measured.append(replace(each, seconds=_seconds(each.source)))
            advance(1)
    return measured


def _seconds(source: Path) -> float:
    audio = AudioFile(source)
    next(audio.chunks())
    return audio.seconds or 0


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole."""
    partial = path.with_name(f".{secrets.token_hex(4)}.part")
    try:
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "It is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise DuplexError("cannot_write", f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Timeline:
    """Writes each frame at its own time, with silence between turns. The newest is held back, to be faded or cut."""

    def __init__(self, file: wave.Wave_write) -> None:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        self.pieces: list[str] = []
        self._file = file
        self._newest: Pcm = SILENT_FRAME[:0]

    def add(self, event: AudioEvent) -> None:
        self._pad_to(event.at_ms // FRAME_MS)
        self._append(event.pcm, event._trace.piece)

    def _pad_to(self, frames: int) -> None:
        if len(self.pieces) < frames and self._newest.any():
            self._newest = faded(self._newest[::-1], 0, 1)[::-1]
        while len(self.pieces) < frames:
            self._append(SILENT_FRAME, "PAD")

    def _append(self, pcm: Pcm, piece: str) -> None:
        self._file.writeframesraw(to_int16(self._newest))
        self._newest = pcm
        self.pieces.append(piece)

    def finish(self, input_samples: int) -> None:
        """Make it as long as the input, unless the last answer runs past that."""
        frames = -(-input_samples // FRAME_SAMPLES)
        self._pad_to(frames)
        if len(self.pieces) == frames:
            self._newest = self._newest[: input_samples - (len(self.pieces) - 1) * FRAME_SAMPLES]
        self._file.writeframesraw(to_int16(self._newest))


async def converse(session: DuplexSession, recording: AudioJob, advance: Callable[[float], None]) -> None:
    samples = 0

    async def send() -> None:
        nonlocal samples
        for chunk in AudioFile(recording.source).chunks():
            samples += len(chunk)
            await session.send(chunk)
        await session.end()

    async def receive(timeline: Timeline) -> None:
        reached_ms, ahead = 0, None
        async for event in session:
            if isinstance(event, AudioEvent):
                # N frames in give N + 1 out. The last is kept only if more follows: an answer that outlasts the input.
                if ahead:
                    timeline.add(ahead)
                ahead = event
                advance((event.at_ms - reached_ms) / 1000)
                reached_ms = event.at_ms
            elif isinstance(event, TranscriptEvent) and event.final and event.text:
                print(f"{recording.source}: {event.role}: {printable(event.text)}")
            elif isinstance(event, WarningEvent | ErrorEvent):
                print(f"duplex: {recording.source}: {event.message}", file=sys.stderr)
        frames = -(-samples // FRAME_SAMPLES)
        if ahead and ahead.at_ms != frames * FRAME_MS:
            timeline.add(ahead)
        timeline.finish(samples)

    async with session:
        with replacing(recording.audio_out) as file, wave.open(file, "wb") as wav:
            timeline = Timeline(wav)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(send())
                    tasks.create_task(receive(timeline))
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
            if recording.text_out:
                with replacing(recording.text_out) as text:
                    text.write(json.dumps(timeline.pieces, ensure_ascii=False).encode())
