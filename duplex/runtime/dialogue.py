"""Recorded conversations as people have them: each speaker's audio, and the agent's text where it is known."""

import json
import math
import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from duplex.errors import DuplexError
from duplex.frames import FRAME_MS, FRAME_S, FRAME_SAMPLES, SAMPLE_RATE, Pcm, Said, Tokens
from duplex.options import is_text
from duplex.runtime.recorder import SCHEMA_VERSION
from duplex.streaming.files import AudioFile
from duplex.streaming.pcm import as_mono
from duplex.streaming.resample import Resampler
from duplex.system.textfile import read_text

MAX_SECONDS, MAX_TEXT_MIB = 7200, 32
CHANNELS = {"left": 0, "right": 1}
MAIN_SPEAKER = "SPEAKER_MAIN"


@dataclass
class Dialogue:
    agent: Pcm | Tokens  # samples at the model's rate, or codes: [frames, 8]
    user: Pcm | Tokens
    text: list[Said] | None = None
    prompt: str | None = None  # these two are known for a call that was recorded here
    voice: str | None = None

    @property
    def frames(self) -> int:
        return max(len(side) if side.ndim == 2 else -(-len(side) // FRAME_SAMPLES) for side in (self.agent, self.user))

    def sides(self) -> list[Pcm | Tokens]:
        """The agent and the user, with silence after the one who stops first."""
        if any(side.ndim == 2 and len(side) != self.frames for side in (self.agent, self.user)):
            raise DuplexError("invalid_audio", f"The longer side has {self.frames} frames. Codes must have as many.")
        sides: list[Any] = [self.agent, self.user]
        samples = self.frames * FRAME_SAMPLES
        return [side if side.ndim == 2 else np.pad(side, (0, samples - len(side))) for side in sides]


def read_dialogue(user: Any, agent: Any, text: Any, rate: int, agent_channel: str | None) -> Dialogue:
    """The arguments are `Engine.score`'s."""
    if agent_channel is not None and (agent is not None or agent_channel not in CHANNELS):
        raise DuplexError("invalid_argument", 'agent_channel is "left" or "right", and is only for one stereo file.')
    if agent is not None:
        conversation = Dialogue(_side(agent, rate), _side(user, rate), _text_beside(agent, text))
    elif not isinstance(user, str | os.PathLike):
        raise DuplexError("invalid_argument", "Give the user's audio and the agent's, or the path of a stereo file.")
    elif (record := Path(user).with_suffix(".jsonl")) == Path(user) or (record.is_file() and _is_record(record)):
        conversation = _read_record(record, record.with_suffix(".wav") if record == Path(user) else Path(user))
        if agent_channel == "left":
            raise DuplexError("invalid_argument", f"{user} was recorded by Duplex, so its agent is on the right.")
    else:
        conversation = Dialogue(*_stereo(Path(user), agent_channel or "left"), _text_beside(user, text))
    if text is not None:
        conversation.text = _given_text(text)
    if not conversation.frames:
        raise DuplexError("invalid_audio", "There is no audio to score.")
    return conversation


def _stereo(path: Path, agent_channel: str) -> tuple[Pcm, Pcm]:
    channel = CHANNELS[agent_channel]
    return AudioFile(path, channel=channel).read(MAX_SECONDS), AudioFile(path, channel=1 - channel).read(MAX_SECONDS)


def _side(audio: Any, rate: int) -> Pcm | Tokens:
    if isinstance(audio, str | os.PathLike):
        return AudioFile(Path(audio)).read(MAX_SECONDS)
    if isinstance(audio, list | tuple):
        try:
            codes = np.array(msgspec.convert(audio, list[list[Annotated[int, msgspec.Meta(ge=0, lt=2048)]]]))
            return codes.reshape(len(audio), 8).astype(np.int64)
        except (msgspec.ValidationError, ValueError):
            message = "A list is taken for codes: for each frame, eight whole numbers from 0 to 2047."
            raise DuplexError("invalid_audio", message) from None
    pcm, resampler = as_mono(audio), Resampler(rate, SAMPLE_RATE)
    if len(pcm) > MAX_SECONDS * rate or not np.isfinite(pcm).all():
        raise DuplexError("invalid_audio", f"Audio to score has finite samples, and lasts at most {MAX_SECONDS} s.")
    return np.concatenate([resampler.push(pcm), resampler.flush()])


# The agent's text


def _given_text(entries: Any) -> list[Said]:
    if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
        entries = [None]
    said = []
    for frame, entry in enumerate(entries):
        match entry:
            case numbers.Integral():
                said.append(Said(frame, int(entry)))
            case str() if is_text(entry):
                said.append(Said(frame, entry))
            case [numbers.Real() as seconds, str(word)] if 0 <= float(seconds) < math.inf and is_text(word):
                said.append(Said(int(float(seconds) / FRAME_S + 1e-6), word.strip(), is_word=True))
            case _:
                message = "text is a list of (seconds, word) pairs, or of one token or piece for each frame."
                raise DuplexError("invalid_argument", message)
    return said


class Alignments(msgspec.Struct):
    """As moshi-finetune has them: each word, its start and end in seconds, and its speaker."""

    alignments: list[tuple[str, tuple[Annotated[float, msgspec.Meta(ge=0)], float], str]]


def _text_beside(audio: Any, given: Any) -> list[Said] | None:
    """From the .json of the same name: moshi-finetune's words, or the pieces that `duplex run` wrote."""
    if given is not None or not isinstance(audio, str | os.PathLike):
        return None
    if not (path := Path(audio).with_suffix(".json")).is_file():
        return None
    try:
        found = msgspec.json.decode(read_text(path, MAX_TEXT_MIB), type=Alignments | list[str])
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"{path} should hold the agent's text, as moshi-finetune's alignments or from --output-text: {error}."
        raise DuplexError("invalid_file", message) from None
    if isinstance(found, list):
        return _given_text(found)
    words = [(start, word) for word, (start, end), speaker in found.alignments if speaker == MAIN_SPEAKER]
    if found.alignments and not words:
        raise DuplexError("invalid_file", f"{path} has no word of {MAIN_SPEAKER}, which is how it names the agent.")
    return _given_text(words)


# What `record` wrote


class Line(msgspec.Struct):
    type: str = ""
    at_ms: int = 0
    text: str | None = None
    schema_version: int = 0
    prompt: str | None = None
    voice: str | None = None


def _is_record(path: Path) -> bool:
    """moshi-finetune lists its recordings in a .jsonl too."""
    try:
        return bool(json.loads(read_text(path, MAX_TEXT_MIB).strip().partition("\n")[0])["type"] == "call")
    except (ValueError, TypeError, KeyError, RecursionError):
        return False


def _read_record(path: Path, audio: Path) -> Dialogue:
    if not _is_record(path):
        raise DuplexError("invalid_file", f"{path} is not a call that --record wrote. Name the audio files instead.")
    texts, lines = read_text(path, MAX_TEXT_MIB).split("\n"), []
    for number, text in enumerate(texts, 1):
        try:
            lines += [msgspec.json.decode(text, type=Line)] if text.strip() else []
        except (msgspec.DecodeError, RecursionError) as error:
            if number < len(texts) or not lines:  # a server that was killed may have left half a last line
                raise DuplexError("invalid_file", f"Line {number} of {path} is damaged: {error}.") from None
    if lines[0].schema_version > SCHEMA_VERSION:
        raise DuplexError("invalid_file", f"{path} was written by a later version of Duplex. Upgrade to read it.")
    # The agent's frame is played just after the user's frame that the model pairs it with.
    agent, user = _stereo(audio, "right")
    conversation = Dialogue(agent[FRAME_SAMPLES:], user, None, lines[0].prompt, lines[0].voice)
    spoken = [line for line in lines if line.type in ("piece", "word")]
    said = [Said(line.at_ms // FRAME_MS - 1, line.text or "", line.type == "word") for line in spoken]
    conversation.text = [each for each in said if 0 <= each.frame < conversation.frames]  # audio is written later
    return conversation
