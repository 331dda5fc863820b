"""The parrot's training audio, as Mimi's codes: callers' digits, and the agent's words.

The codec here is transformers', so that the parrot is a check on ours.
"""

from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch
from numpy.random import Generator
from scipy.signal import lfilter, resample_poly
from tqdm import tqdm
from transformers import MimiModel, WhisperForConditionalGeneration, WhisperProcessor

from duplex.backends.tts.job import Clause, SynthesisJob
from duplex.backends.tts.local import download_voice
from duplex.backends.tts.piper import Piper, synthesise
from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE, Pcm, Tokens
from duplex.prefill.columns import CODES, SILENCE

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
VOICES = ("john", "ljspeech")
STREAM_FRAMES = 240  # encoded in one piece: longer than the codec's own window
ENDING_FRAMES, IDLE_FRAMES = 12, 60  # of silence after a take that can end a string, and after a few of those
LONGEST_WORD = 10  # frames. The agent's must be over before the engine forces a script's next one
LINE_TAKES = 300
CANDIDATES = 8  # takes of each of the agent's words, from which the clearest is kept


class Recording(NamedTuple):
    digit: int
    pcm: Pcm
    rate: int


class Take(NamedTuple):
    """One digit and the pause after it, cut from a stream. The codec has memory, so that pause cannot be spliced on."""

    digit: int
    codes: Tokens  # [frames, 8]
    start: int  # the first frame with speech in it
    end: int  # the first frame after the speech


class Line(NamedTuple):
    """Sounds that have the same noise behind them, and so can follow one another."""

    takes: list[Take]
    endings: list[Take]  # those with a pause that is long enough to end a string
    quiet: list[Tokens]


def quick_arithmetic() -> torch.autocast:
    """bfloat16, on a processor that has instructions for it. Elsewhere it is far slower than float32."""
    return torch.autocast("cpu", enabled=torch.cpu.get_capabilities().get("avx512_bf16", False))


def read_fsdd(folder: Path, takes: Container[int]) -> list[Recording]:
    files = [file for file in sorted(folder.glob("recordings/*.wav")) if int(file.stem.split("_")[2]) in takes]
    if not files:
        raise SystemExit(f"{folder} is not a checkout of the Free Spoken Digit Dataset.")
    return [Recording(int(file.name[0]), *soundfile.read(file, dtype="float32")) for file in files]


def speech_span(pcm: Pcm) -> tuple[int, int]:
    """The first and last sample within 28 dB of the loudest 10 ms."""
    size = SAMPLE_RATE // 100
    levels = pcm[: len(pcm) // size * size].reshape(-1, size).std(1)
    loud = np.flatnonzero(levels > levels.max() / 25)
    return int(loud[0]) * size, int(loud[-1] + 1) * size


def _varied(recording: Recording, noise_level: float, rng: Generator) -> Pcm:
    """At 24 kHz, with another speed, tone and level."""
    length = int(len(recording.pcm) * SAMPLE_RATE / recording.rate * np.exp(rng.normal(0, 0.07)))
    if rng.random() < 0.1:  # as a crude resampler would
        pcm = np.interp(np.linspace(0, len(recording.pcm) - 1, length), np.arange(len(recording.pcm)), recording.pcm)
    else:
        pcm = resample_poly(recording.pcm, round(100 * length / len(recording.pcm)), 100)
    if rng.random() < 0.6:
        pcm = lfilter([1, rng.uniform(-0.8, 0.8)], [1], pcm)
        pcm *= 10 ** rng.uniform(-1.6, -0.1) / np.abs(pcm).max()
    start, end = speech_span(pcm)
    pcm = pcm * max(1, 4 * noise_level / pcm[start:end].std())  # at least 12 dB above the noise
    return pcm.clip(-1, 1)  # untrimmed, since some takes have breaths and clicks around them


class Studio:
    def __init__(self, rng: Generator) -> None:
        self._rng, self._piper = rng, Piper()
        self._mimi = MimiModel.from_pretrained("kyutai/mimi").eval()

    @property
    def codebooks(self) -> torch.Tensor:
        """[8, 2048, 256]: the vector that each code stands for."""
        quantizer = self._mimi.quantizer
        layers = [*quantizer.semantic_residual_vector_quantizer.layers]
        layers += quantizer.acoustic_residual_vector_quantizer.layers
        return torch.stack([layer.codebook.embed for layer in layers[:CODES]])

    @torch.inference_mode()
    def encode(self, pcm: Pcm) -> Tokens:
        with quick_arithmetic():
            codes = self._mimi.encode(torch.from_numpy(pcm).float()[None, None], num_quantizers=CODES).audio_codes
        return codes[0].T.numpy()

    @torch.inference_mode()
    def decode(self, codes: Tokens) -> Pcm:
        return self._mimi.decode(torch.from_numpy(codes).T[None]).audio_values[0, 0].numpy()

    def synthesise(self, voice: str, text: str, speed: float) -> SynthesisJob:
        take = SynthesisJob(Clause(text, download_voice(voice), speed=speed, seed=int(self._rng.integers(2**31))))
        for _ in synthesise(take, lambda method, *arguments: getattr(self._piper, method)(*arguments)):
            pass
        return take

    def _speak(self, voice: str, word: str, speed: float) -> Pcm:
        """Piper slurs a word that stands alone, so most takes are the end of a sentence."""
        text = f"{self._rng.choice(['', 'It is ', 'Now I say, '])}{word}."
        take = self.synthesise(voice, text, speed)
        pcm = np.concatenate(take.chunks)[int(take.start_of(len(text.split()) - 1)) :]
        start, end = speech_span(pcm)
        return pcm[max(0, start - 480) : end + 480]

    def synthetic_callers(self, takes: int) -> list[Recording]:
        """The dataset has only men, on a telephone's band."""
        digits = [*enumerate(DIGITS)] * takes
        return [
            Recording(digit, self._speak(voice, word, 1), SAMPLE_RATE) for voice in VOICES for digit, word in digits
        ]

    def lines(self, recordings: Sequence[Recording], count: int) -> list[Line]:
        """The codec waits on memory, so it is quicker with a line on each core than with all cores on one line."""
        with ThreadPoolExecutor(
            cores := torch.get_num_threads(), initializer=torch.set_num_threads, initargs=[1]
        ) as pool:
            lines = list(tqdm(pool.map(partial(self._line, recordings), self._rng.spawn(count)), "Encoding", count))
        torch.set_num_threads(cores)
        return lines

    def _line(self, recordings: Sequence[Recording], rng: Generator) -> Line:
        """Takes over one kind and level of noise, or over none."""
        level = 0 if rng.random() < 0.35 else 10 ** rng.uniform(-4.3, -2.2)
        colour, is_narrow = rng.choice([0, 0, 0.8, 0.97]), rng.random() < 0.3

        def noise() -> Pcm:
            pcm = lfilter([1], [1, -colour], rng.normal(size=STREAM_FRAMES * FRAME_SAMPLES))
            pcm = resample_poly(pcm[::3], 3, 1) if is_narrow else pcm
            return pcm * level / pcm.std()

        takes: list[Take] = []
        while len(takes) < LINE_TAKES:
            takes += self._stream(recordings, noise(), level, rng)
        endings = [take for take in takes if len(take.codes) >= take.end + ENDING_FRAMES]
        idle = [take.codes[take.end + ENDING_FRAMES :] for take in takes if len(take.codes) >= take.end + IDLE_FRAMES]
        return Line(takes, endings, [self.encode(noise()), *idle])

    def _stream(self, recordings: Sequence[Recording], pcm: Pcm, noise_level: float, rng: Generator) -> list[Take]:
        """Speak over `pcm`, encode it whole, and cut it where each take begins."""
        frame, cuts = int(rng.choice([0, 3, 8])), []
        while True:
            recording = recordings[rng.integers(len(recordings))]
            take, offset = _varied(recording, noise_level, rng), int(rng.integers(FRAME_SAMPLES))
            start, end = (offset + at for at in speech_span(take))
            start, end = start // FRAME_SAMPLES, -(-end // FRAME_SAMPLES)
            pause = rng.choice([rng.integers(9), ENDING_FRAMES, IDLE_FRAMES], p=[0.6, 0.37, 0.03])
            if frame + max(end + pause, len(take) // FRAME_SAMPLES + 2) > STREAM_FRAMES:
                break
            pcm[frame * FRAME_SAMPLES + offset :][: len(take)] += take
            cuts.append((recording.digit, slice(frame, frame + end + pause), start, end))
            frame += end + pause
        codes = self.encode(pcm[: frame * FRAME_SAMPLES])
        return [Take(digit, codes[frames], start, end) for digit, frames, start, end in cuts]

    def agent_words(self, words: Sequence[str]) -> dict[str, dict[str, Tokens]]:
        """For each voice, the take of each word that the smallest Whisper understands best."""
        name = "openai/whisper-tiny"
        listener = WhisperForConditionalGeneration.from_pretrained(name).eval()
        processor = WhisperProcessor.from_pretrained(name, language="en", task="transcribe")
        quiet = np.tile(SILENCE, (3, 1))

        def take(voice: str, word: str) -> Tokens:
            pcm = self._speak(voice, word, self._rng.uniform(0.65, 0.9))
            pcm = np.pad(0.07 * pcm / pcm.std(), (2 * FRAME_SAMPLES, -len(pcm) % FRAME_SAMPLES))
            return self.encode(pcm)[2:]

        @torch.inference_mode()
        def doubt(codes: Tokens, word: str) -> float:
            heard = resample_poly(self.decode(np.concatenate([quiet, codes, quiet])), 2, 3)
            inputs = processor(audio=heard, text=f" {word.title()}.", sampling_rate=16_000, return_tensors="pt")
            with quick_arithmetic():  # the model supplies the first label itself
                return float(listener(inputs.input_features, labels=inputs.labels[:, 1:]).loss)

        def clearest(voice: str, word: str) -> Tokens:
            takes = [take(voice, word) for _ in range(CANDIDATES)]
            return min(takes, key=lambda codes: (len(codes) > LONGEST_WORD, doubt(codes, word)))

        return {voice: {word: clearest(voice, word) for word in words} for voice in VOICES}
