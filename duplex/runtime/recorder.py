"""Writes each call to disk as it goes: a stereo WAV, and a JSON Lines record of its events."""

import contextlib
import datetime
import functools
import json
import logging
import os
import threading
import wave
from collections import deque
from pathlib import Path
from typing import IO, Any

import numpy as np

from duplex.errors import DuplexError
from duplex.events import (
    AudioEvent,
    CallerFrame,
    ClientEvent,
    DtmfEvent,
    Event,
    Privacy,
    TextEvent,
    ToolEvent,
    ToolStarted,
    WarningEvent,
    public_fields,
)
from duplex.frames import FRAME_MS, SAMPLE_RATE, SILENT_FRAME, Pcm
from duplex.models.base import ModelInfo
from duplex.options import SessionOptions
from duplex.streaming.buffers import Outbox
from duplex.streaming.pcm import to_int16

SCHEMA_VERSION = 1
CLIP = "<clip>"  # stands for a voice that the caller uploaded
PRIVATE, MASKED_KEY = "<private>", "?"
KEY_FRAMES = 4  # on each side of a key's event, in which its tone may be
WRITE_EVERY_S = 0.5
MAX_ITEMS = 2000  # waiting for the disk: about a minute. An offline call pauses there, and a live one cannot

log = logging.getLogger("duplex")


class Recording:
    """Any thread may `put`, which only queues. The recorder's thread does the rest."""

    def __init__(
        self, recorder: "Recorder", call_id: str, options: SessionOptions, model: ModelInfo, outbox: Outbox
    ) -> None:
        started = datetime.datetime.now(datetime.UTC)
        self._call_id, self._realtime, self._outbox = call_id, options.realtime, outbox
        outbox.observers.append(self.put)
        self._path = recorder.folder / f"{started:%Y%m%dT%H%M%SZ}-{call_id}"
        header = {"type": "call", "schema_version": SCHEMA_VERSION, "id": call_id, "started": started.isoformat()}
        self._items: deque[CallerFrame | dict[str, Any] | tuple[int, Pcm]] = deque()
        self._items.append(
            header
            | {
                "model": model.name,
                "lora": options.lora or None,
                "mode": options.mode,
                "prompt": options.prompt,
                "voice": CLIP if isinstance(options.voice, bytes) else options.voice,
                "metadata": options.metadata,
            }
        )
        self._frames: tuple[dict[int, Pcm], dict[int, Pcm]] = {}, {}  # the caller's and the agent's, by their place
        self._written = self._reached = self._next_heard = 0  # in frames
        self._files = contextlib.ExitStack()
        self._opened: tuple[IO[bytes], IO[bytes], wave.Wave_write] | None = None
        self._text_unit = "piece" if model.has_codes else "word"
        self._stopped, self._keeps_keys = False, recorder.keeps_keys
        self._privacy = Privacy(False, frozenset())
        self._turn_id = self._tools_running = 0
        self._muted_until = 0  # in frames: the caller's side is left out around a key, whose tone would give it away

    @property
    def full(self) -> bool:
        return len(self._items) >= MAX_ITEMS

    def put(self, event: ClientEvent | CallerFrame | Privacy) -> None:
        if self._stopped:
            return
        if self.full and self._realtime:
            self._stopped = True  # the warning waits for `write`: this may be inside the outbox's lock
        elif isinstance(event, Privacy):
            self._privacy = event
        elif isinstance(event, AudioEvent) and self._is_private(event.turn_id):
            self._items.append((event.at_ms // FRAME_MS, SILENT_FRAME))
        elif isinstance(event, AudioEvent):
            self._items.append((event.at_ms // FRAME_MS, event.pcm.copy()))  # the app may change the event's samples
            if event._trace.piece != "PAD":
                self._items.append({"at_ms": event.at_ms, "type": self._text_unit, "text": event._trace.piece})
        elif isinstance(event, CallerFrame):
            self._items.append(event)
        elif isinstance(event, Event) and not isinstance(event, TextEvent):
            self._items.append(self._line(event))
        elif isinstance(event, ToolStarted):
            self._items.append(public_fields(event))
        self._tools_running += isinstance(event, ToolStarted) - isinstance(event, ToolEvent)

    def _is_private(self, turn_id: int | None) -> bool:
        return turn_id in self._privacy.turn_ids if turn_id else self._privacy.on

    def _line(self, event: Event) -> dict[str, Any]:
        line = public_fields(event)
        self._turn_id = max(self._turn_id, line.get("turn_id", 0))
        if isinstance(event, DtmfEvent) and (self._privacy.on or not self._keeps_keys):
            return line | {"digit": MASKED_KEY}
        if "message" in line and (self._privacy.on or self._is_private(self._turn_id)):  # it may quote the turn
            return line | {"message": PRIVATE}
        return line | {"text": PRIVATE} if line.get("text") and self._is_private(line["turn_id"]) else line

    def write(self) -> bool:
        """Returns whether there may be more."""
        ended, behind = self._outbox.closed and not self._tools_running, self._stopped
        try:
            self._write(last=ended or behind)
            cause = "the disk is too slow" if behind else None
        except Exception as error:  # a full disk, or the 4 GB that a WAV can hold
            cause = getattr(error, "strerror", None) or type(error).__name__
        if cause:
            self._stopped = True
            self._items.clear()
            log.warning("Session %s is no longer being recorded: %s", self._call_id, cause)
            self._outbox.put(WarningEvent(code="recording_failed", message=f"Recording has stopped: {cause}."))
        if ended or cause:
            with contextlib.suppress(Exception):
                self._files.close()
        return not (ended or cause)

    def _write(self, last: bool) -> None:
        record, audio, wav = self._opened = self._opened or self._open()
        lines = []
        for item in (self._items.popleft() for _ in range(len(self._items))):
            if isinstance(item, dict):
                lines.append({"at_ms": self._reached * FRAME_MS, **item})
                if item.get("digit") == MASKED_KEY:
                    self._frames[0].update(dict.fromkeys(list(self._frames[0])[-KEY_FRAMES:], SILENT_FRAME))
                    self._muted_until = self._next_heard + KEY_FRAMES
            elif isinstance(item, CallerFrame):  # push-to-talk audio sent during a reply has no place of its own
                self._reached = max(self._reached, item.at_ms // FRAME_MS)
                place = max(item.at_ms // FRAME_MS, self._next_heard)
                self._frames[0][place], self._next_heard = (
                    item.pcm if place >= self._muted_until else SILENT_FRAME,
                    place + 1,
                )
            else:
                self._frames[1][item[0]], self._reached = item[1], max(self._reached, item[0])
        if last:
            error = self._outbox.error
            lines.append({"at_ms": self._reached * FRAME_MS, "type": "end", "error": error and error.code})
        until = max([-1, *self._frames[0], *self._frames[1]]) + 1 if last else self._reached - KEY_FRAMES
        for place in range(self._written, until):
            wav.writeframesraw(to_int16(np.stack([side.pop(place, SILENT_FRAME) for side in self._frames], 1)))
        self._written = max(self._written, until)
        wav.writeframes(b"")  # brings the header up to date, so the file is whole if the process is killed
        audio.flush()
        record.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        record.flush()

    def _open(self) -> tuple[IO[bytes], IO[bytes], wave.Wave_write]:
        names = (f"{self._path}.{suffix}" for suffix in ("jsonl", "wav"))
        private = functools.partial(os.open, mode=0o600)
        record, audio = (self._files.enter_context(open(name, "xb", opener=private)) for name in names)  # noqa: SIM115
        wav = self._files.enter_context(wave.open(audio, "wb"))  # noqa: SIM115
        wav.setparams((2, 2, SAMPLE_RATE, 0, "NONE", ""))
        return record, audio, wav


class Recorder:
    def __init__(self, folder: Path, keeps_keys: bool) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise DuplexError("invalid_option", f"Cannot record to {folder}: {error.strerror}.") from None
        self.folder, self.keeps_keys = folder, keeps_keys
        self._recordings: list[Recording] = []
        self._closing = threading.Event()

    def start(self) -> None:
        self._closing.clear()
        self._thread = threading.Thread(target=self._run, name="duplex-recorder", daemon=True)
        self._thread.start()

    def add(self, recording: Recording) -> None:
        """Once its call has connected: one that was refused leaves no files."""
        self._recordings.append(recording)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(WRITE_EVERY_S)
            for recording in self._recordings.copy():
                if not recording.write():
                    self._recordings.remove(recording)

    def close(self) -> None:
        """Once every call has ended."""
        self._closing.set()
        self._thread.join(10)
