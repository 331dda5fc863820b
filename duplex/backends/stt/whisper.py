"""Whisper, for one stretch of speech of at most 30 s."""

import re
import zlib
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer, WhisperFeatureExtractor, WhisperForConditionalGeneration

from duplex.backends.pretrained import pretrained
from duplex.backends.stt.base import RATE, Hints, Transcription, downsample, prompt_for, speech_seconds
from duplex.backends.stt.int8 import place
from duplex.backends.stt.whisper_network import WINDOW, Audio, Keys, Network
from duplex.frames import Pcm

FRAME_SAMPLES = 320
MARGIN_FRAMES = 25  # of the padding, computed in full
ENGLISH_ONLY_TOKENS = 51_864
TOKENS_PER_S = {"en": 8}  # twice what people say
OTHER_TOKENS_PER_S = 24  # other scripts take several tokens a letter
# Brackets and musical notes (the bytes E2 99) begin descriptions of sounds, such as [music].
DESCRIBES_SOUND = re.compile(r"[\[(*]|âĻ")
# The call's language starts this far ahead of the others, in log probability. Its lead shrinks as the speech goes on.
HEAD_START, HEAD_START_S = 5.0, 1.2
BEAMS, RIVAL = 3, 2.5  # a beam is dropped once its log probability is this far behind the best
NOISE = 0.7  # of `no_speech`. A kitchen scores from 0.73, and one real word up to 0.66


class Beam(NamedTuple):
    total: float  # of its tokens' log probabilities
    tokens: list[int]
    past: list[Keys]

    @property
    def mean(self) -> float:
        return self.total / len(self.tokens)


class Reading(NamedTuple):
    text: str
    language: str
    language_probability: float
    log_probability: float  # the mean, of its tokens
    no_speech: float
    ended: bool  # by itself, and not because it had more words than the audio can hold

    @property
    def loops(self) -> bool:
        encoded = self.text.encode()
        return not self.ended or len(encoded) > 2.4 * len(zlib.compress(encoded))

    @property
    def is_speech(self) -> bool:
        """Noise must read very well to pass. So must speech in a doubtful language: its words may be invented."""
        least = -0.5 if self.no_speech > NOISE else -1.0 if self.language_probability < 0.3 else -1.8
        return self.ended and self.log_probability >= least and any(map(str.isalnum, self.text))


class Whisper:
    takes_prompt, unforced_languages, batches = True, (), False

    @torch.inference_mode()
    def __init__(self, name: str, device: str = "cpu") -> None:
        model = pretrained(WhisperForConditionalGeneration, name, dtype=torch.float32).eval()
        self._network = Network(model)
        place(model, device)
        self._tokenizer = pretrained(AutoTokenizer, name)
        self._features = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
        self._like, self._most_tokens = model.model.decoder.embed_tokens.weight, model.config.max_target_positions

        self._ids = ids = self._tokenizer.get_vocab()
        self._end, self._no_speech = ids["<|endoftext|>"], ids.get("<|nospeech|>") or ids["<|nocaptions|>"]
        self._banned = torch.tensor([n for token, n in ids.items() if n < self._end and DESCRIBES_SOUND.search(token)])
        self._multilingual = model.config.vocab_size > ENGLISH_ONLY_TOKENS
        codes = [match[1] for token in ids if (match := re.fullmatch(r"<\|([a-z]{2,3})\|>", token))]
        self.languages = sorted(codes) if self._multilingual else ["en"]

    def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        speech_s, pcm = speech_seconds(pcm), downsample(pcm)
        if not speech_s:
            return Transcription("", None)
        frames = min(WINDOW, len(pcm) // FRAME_SAMPLES + MARGIN_FRAMES)
        reading = self._read(pcm, frames, hints, speech_s)
        if reading.loops and frames < WINDOW and reading.no_speech < 0.5:
            reading = self._read(pcm, WINDOW, hints, speech_s)
        return Transcription(reading.text, reading.language) if reading.is_speech else Transcription("", None)

    def hear_all(self, turns: list[tuple[Pcm, Hints]]) -> list[Transcription]:
        return [self.hear(*turn) for turn in turns]

    @torch.inference_mode()
    def benchmark(self, turns: list[Pcm], tokens: int) -> None:
        """The work of one turn with so many tokens, whatever is in it."""
        (pcm,) = turns
        frames = len(pcm := downsample(pcm)) // FRAME_SAMPLES + MARGIN_FRAMES
        audio = self._network.encode(self._spectrogram(pcm, frames), frames)
        past: list[Keys] = []
        for _ in range(tokens):
            self._network.decode([self._end], audio, past)

    def _spectrogram(self, pcm: Pcm, frames: int) -> Tensor:
        samples = min(WINDOW, frames + 2) * FRAME_SAMPLES  # the convolutions look a little past the last frame
        mel: Tensor = self._features(pcm, sampling_rate=RATE, max_length=samples, return_tensors="pt").input_features[0]
        return mel.to(self._like)

    @torch.inference_mode()
    def _read(self, pcm: Pcm, frames: int, hints: Hints, speech_s: float) -> Reading:
        audio = self._network.encode(self._spectrogram(pcm, frames), frames)
        # Without the vocabulary, which would pass for speech, and for its own language.
        opening = self._network.decode([self._ids["<|startoftranscript|>"]], audio, []).log_softmax(-1)
        language = hints.language or self._language(opening, hints.likely_language, speech_s)
        start = self._start(language, hints.vocabulary)
        most = 10 + TOKENS_PER_S.get(language, OTHER_TOKENS_PER_S) * len(pcm) // RATE
        no_speech = float(opening[self._no_speech].exp())
        best = self._search(audio, start, min(most, self._most_tokens - len(start)), 1 if no_speech > NOISE else BEAMS)
        text = self._tokenizer.decode(best.tokens, skip_special_tokens=True).strip()
        # The language is named in place of "no speech", so only the rest of the probability is shared out.
        named = float(opening[self._ids[f"<|{language}|>"]].exp()) / max(1 - no_speech, 1e-6)
        sure = named if self._multilingual and not hints.language else 1.0
        return Reading(text, language, sure, best.mean, no_speech, self._end in best.tokens)

    def _language(self, opening: Tensor, likely: str, speech_s: float) -> str:
        scores = opening[[self._ids[f"<|{code}|>"] for code in self.languages]].tolist()
        head_start = HEAD_START * max(0, 1 - speech_s / HEAD_START_S)
        return max(zip(self.languages, scores, strict=True), key=lambda s: s[1] + head_start * (s[0] == likely))[0]

    def _start(self, language: str, vocabulary: tuple[str, ...]) -> list[int]:
        task = [f"<|{language}|>", "<|transcribe|>"] if self._multilingual else []
        start = [self._ids[token] for token in ("<|startoftranscript|>", *task, "<|notimestamps|>")]
        if not (prompt := prompt_for(vocabulary)):
            return start
        terms = self._tokenizer.encode(f" {prompt}", add_special_tokens=False, split_special_tokens=True)
        return [self._ids["<|startofprev|>"], *terms[: self._most_tokens // 2 - 1], *start]

    def _search(self, audio: Audio, start: list[int], most: int, width: int) -> Beam:
        """A beam search that keeps only close rivals, so clear speech costs little more than one beam."""
        live, ended = [Beam(0.0, [], [])], list[Beam]()
        while live and len(live[0].tokens) < most:
            grown = [longer for beam in live for longer in self._grow(beam, audio, start, width)]
            grown.sort(key=lambda beam: -beam.total)
            least = max([grown[0].total - RIVAL, *(beam.total - 2 * RIVAL for beam in ended)])
            kept = [beam for beam in grown[:width] if beam.total > least]
            ended += [beam for beam in kept if beam.tokens[-1] == self._end]
            live = [beam for beam in kept if beam.tokens[-1] != self._end]
        return max(ended or live, key=lambda beam: beam.mean)

    def _grow(self, beam: Beam, audio: Audio, start: list[int], width: int) -> list[Beam]:
        past = beam.past.copy()
        scores = self._network.decode(beam.tokens[-1:] or start, audio, past).log_softmax(-1)[: self._end + 1]
        scores[self._banned] = -torch.inf
        best = zip(*(each.tolist() for each in scores.topk(width)), strict=True)
        return [Beam(beam.total + score, [*beam.tokens, token], past) for score, token in best]
