"""Piper, for one clause at a time. `Piper` runs in a `ModelProcess`, and `synthesise` drives it."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from duplex.backends.tts.graph import draw_noise, split
from duplex.backends.tts.job import Clause, SynthesisJob, Voice
from duplex.errors import DuplexError
from duplex.frames import SAMPLE_RATE, Pcm
from duplex.streaming.resample import Resampler
from duplex.system.hub import damaged_file

GAIN = 0.7
# In latent frames, of about 12 ms. Parts grow, since each is decoded with context that is then thrown away.
FIRST_PART, LONGEST_PART = 40, 240
MAX_PHONEMES = 200  # at once, at the voice's own pace: some 12 s of speech, and more than an ordinary clause
CONTEXT = 14  # on each side: the reach of the decoder's convolutions, in the largest voices


class Encoded(NamedTuple):
    latents: Pcm  # [1, channels, frames]
    starts: list[float]  # of the words, in seconds
    rate: int
    rest: str  # of the clause's text, if it was too long to encode at once


def synthesise(job: SynthesisJob, call: Callable[..., Any]) -> Iterator[None]:
    """Fills `job`, and yields after each `call` of one of `Piper`'s methods."""
    text, size, origin, starts, mid_word = job.clause.text, FIRST_PART, 0.0, [], False
    while text:
        latents, phrase_starts, rate, rest = call("encode", dataclasses.replace(job.clause, text=text))
        starts += [origin + start * SAMPLE_RATE for start in phrase_starts[mid_word:]]
        job.starts, resampler, at = starts, Resampler(rate, SAMPLE_RATE), 0
        while at < latents.shape[2]:
            yield
            before, left = min(at, CONTEXT), latents.shape[2] - at
            size = left if left <= size + 2 * CONTEXT else size  # a last scrap would cost more by itself
            context = latents[:, :, at - before : at + size + CONTEXT]
            frames = call("decode", job.clause.voice, context).reshape(context.shape[2], -1)
            job.add(resampler.push(frames[before : before + size].ravel()))
            origin += size * frames.shape[1] / rate * SAMPLE_RATE
            at, size = at + size, min(3 * size, LONGEST_PART)
        job.add(resampler.flush())
        text, mid_word = rest.lstrip(), not rest[:1].isspace()
        if text:
            yield
    job.finish()


def first_phrase(text: str, phonemize: Callable[[str], list[list[str]]], most: float) -> tuple[str, list[list[str]]]:
    """As much of `text` as has at most `most` phonemes, and each of its sentences' phonemes.

    Characters say little of that: a number that the voice reads for itself has some ten phonemes to a digit.
    """
    while True:
        # `[[` would switch Piper to raw phonemes.
        sentences = list(filter(None, phonemize(re.sub(r"[\[\]\x00-\x1f]", " ", text))))
        count = sum(map(len, sentences))
        if count <= most or len(text) == 1:
            return text, sentences
        fits = max(1, int(len(text) * most / count))
        text = text[: fits + 1].rpartition(" ")[0] or text[:fits]


def _damaged(path: Path) -> DuplexError:
    return damaged_file(path, f"and {path.name}.json are not a Piper voice", "invalid_voice")


def language_of(path: Path) -> str:
    try:
        settings = json.loads(Path(f"{path}.json").read_bytes())
        code = settings.get("language", {}).get("code") or settings["espeak"]["voice"]
        return str(re.split("[-_]", code)[0].lower())
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        raise _damaged(path) from None


class Piper:
    def __init__(self) -> None:
        self._voices: dict[Voice, tuple[Any, Any]] = {}  # Piper's own object, which has the encoder, and the decoder

    def load(self, path: Voice) -> None:
        import onnx
        from piper import PiperConfig, PiperVoice

        if path in self._voices:
            return
        try:
            parts = split(onnx.load(path))
            config = PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
        except Exception:  # protobuf has an error of its own
            raise _damaged(Path(path)) from None
        # An arena is quicker, and keeps the memory of the longest input. Only the decoder's inputs are all short.
        encoder, decoder = _session(parts[0], arena=False), _session(parts[1], arena=True)
        self._voices[path] = PiperVoice(session=encoder, config=config), decoder
        self.speak(path, "Ready.")

    def encode(self, clause: Clause) -> Encoded:
        self.load(clause.voice)  # this may be a new process
        voice, _ = self._voices[clause.voice]
        config = voice.config
        settings = _speaker(config) | {
            "scales": np.array([config.noise_scale, config.length_scale, config.noise_w_scale], np.float32),
            "speed": np.array([clause.speed], np.float32),
            "noise": draw_noise(clause.seed, clause.greedy),
        }
        boundaries = [config.phoneme_id_map[mark][0] for mark in "^ " if mark in config.phoneme_id_map]
        sentences, starts, frames = [], [], 0
        text, phrase = first_phrase(clause.text, voice.phonemize, MAX_PHONEMES * min(1, clause.speed))
        for phonemes in phrase:
            ids = np.array(voice.phonemes_to_ids(phonemes))
            inputs = {"input": ids[None], "input_lengths": np.array([len(ids)])}
            latents, durations = voice.session.run(None, inputs | settings)
            # Each phoneme is followed by a pad, and a sentence ends with a mark.
            starts += list(frames + durations.ravel().cumsum()[np.flatnonzero(np.isin(ids[:-3], boundaries)) + 1])
            sentences.append(latents)
            frames += latents.shape[2]
        seconds = config.hop_length / config.sample_rate
        latents = np.concatenate(sentences or [np.zeros((1, 0, 0), np.float32)], 2)
        times = [at * seconds for at in _word_starts(text, starts, frames)]
        return Encoded(latents, times, config.sample_rate, clause.text[len(text) :])

    def decode(self, path: Voice, latents: Pcm) -> Pcm:
        self.load(path)
        voice, decoder = self._voices[path]
        (pcm,) = decoder.run(None, {decoder.get_inputs()[0].name: latents} | _speaker(voice.config))
        return np.asarray(pcm.ravel() * GAIN, np.float32)

    def speak(self, path: Voice, text: str, seed: int | None = None, greedy: bool = False) -> tuple[Pcm, list[float]]:
        """A whole clause at once: its audio, and the sample at which each word starts."""
        job = SynthesisJob(Clause(text, path, seed=seed, greedy=greedy))
        for _ in synthesise(job, lambda method, *arguments: getattr(self, method)(*arguments)):
            pass
        return np.concatenate([np.zeros(0, np.float32), *job.chunks]), list(map(job.start_of, range(len(text.split()))))


def _session(model: Any, arena: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = arena
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _speaker(config: Any) -> dict[str, Any]:
    return {"sid": np.array([config.default_speaker_id or 0])} if config.num_speakers > 1 else {}


def _word_starts(text: str, spoken_starts: list[float], end: int) -> list[float]:
    """The phonemizer joins some words and splits others. Then each word's share of the letters decides."""
    words = text.split()
    if len(words) == len(spoken_starts):
        return list(map(float, spoken_starts))
    letters = np.cumsum([0, *(len(word) + 1 for word in words)])
    return list(map(float, np.interp(letters[:-1], [0, letters[-1]], [spoken_starts[0] if spoken_starts else 0, end])))
