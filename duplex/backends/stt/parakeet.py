"""NVIDIA's Parakeet: a Conformer encoder, and a transducer that gives each token with the frames to skip after it."""

import functools
import math
import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import AutoTokenizer, ParakeetFeatureExtractor, ParakeetForTDT

from duplex.backends.pretrained import pretrained
from duplex.backends.stt.base import RATE, SHORT_S, Hints, Transcription, downsample, speech_seconds
from duplex.backends.stt.int8 import place
from duplex.backends.stt.text_language import TextLanguage
from duplex.backends.stt.vocabulary import WORD_START, Reading, State, Vocabulary
from duplex.frames import Pcm

if TYPE_CHECKING:
    from duplex.backends.stt.whisper import Whisper

LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
CYRILLIC, GREEK = r"\u0400-\u04ff", r"\u0370-\u03ff"
FOREIGN_LETTERS = {"bg": GREEK, "ru": GREEK, "uk": GREEK, "el": CYRILLIC}  # all of them write names in Latin letters
MIN_SAMPLES = RATE // 10
# Means of the tokens' log probabilities. Clear speech scores above -0.2, and a language that it lacks about -1.2.
DOUBTFUL, NONSENSE = -0.55, -1.0
# Parakeet spells a lone word in whichever language it sounds most like. These are the English ones that it mistakes.
SOUNDS_LIKE = {"cero": "zero", "tu": "two", "seks": "six", "sechs": "six", "nein": "nine", "nain": "nine"}


class Parakeet:
    """With `whisper`, it leaves to that the languages that it lacks, and whatever it doubts that it understood."""

    takes_prompt, batches = False, True

    @torch.inference_mode()
    def __init__(self, name: str, device: str = "cpu", whisper: "Whisper | None" = None) -> None:
        self._whisper = whisper
        self._model = model = place(pretrained(ParakeetForTDT, name, dtype=torch.float32).eval(), device)
        self._tokenizer = pretrained(AutoTokenizer, name)
        self._features = ParakeetFeatureExtractor(feature_size=model.config.encoder_config.num_mel_bins)
        self._like, self._blank = model.decoder.embedding.weight, model.config.blank_token_id
        self._pieces = self._tokenizer.convert_ids_to_tokens(list(range(self._blank)))
        self._ids = {piece: n for n, piece in enumerate(self._pieces) if not re.fullmatch("<.*>", piece)}
        self._foreign = {letters: self._tokens_with(letters) for letters in (GREEK, CYRILLIC, GREEK + CYRILLIC)}
        self._own_languages = LANGUAGES.split() if len(self._foreign[CYRILLIC]) else ["en"]
        self.languages = self._own_languages + (whisper.languages if whisper else [])
        self.unforced_languages = self._own_languages if self._own_languages != ["en"] else []
        self._text_language = TextLanguage(LANGUAGES)

    def hear(self, pcm: Pcm, hints: Hints) -> Transcription:
        return self.hear_all([(pcm, hints)])[0]

    def hear_all(self, turns: list[tuple[Pcm, Hints]]) -> list[Transcription]:
        """The encoder, which is nearly all of the work, takes them in one batch."""
        sounds = {i: downsample(pcm) for i, (pcm, hints) in enumerate(turns) if not self._leaves_to_whisper(hints)}
        sounds = {i: pcm for i, pcm in sounds.items() if len(pcm) >= MIN_SAMPLES and pcm.any()}
        encoded = dict(zip(sounds, self._encode([*sounds.values()]) if sounds else [], strict=True))
        return [self._transcribe(pcm, hints, encoded.get(i)) for i, (pcm, hints) in enumerate(turns)]

    def _leaves_to_whisper(self, hints: Hints) -> bool:
        return bool(self._whisper) and (hints.language or hints.likely_language) not in self._own_languages

    def _transcribe(self, pcm: Pcm, hints: Hints, frames: Tensor | None) -> Transcription:
        if self._whisper and self._leaves_to_whisper(hints):
            return self._whisper.hear(pcm, hints)
        text, log_probability = ("", -math.inf) if frames is None else self._read(pcm, hints, frames)
        if self._whisper and log_probability < DOUBTFUL:
            second = self._whisper.hear(pcm, hints)
            if log_probability < NONSENSE or second.language not in self._own_languages:  # or it heard only noise
                return second
        if log_probability < NONSENSE:
            return Transcription("", None)
        if hints.language or not self.unforced_languages:
            return Transcription(text, hints.language or "en")
        return Transcription(text, self._text_language.of(text, hints.likely_language))

    def _read(self, pcm: Pcm, hints: Hints, frames: Tensor) -> tuple[str, float]:
        language, short = hints.language_for(pcm), speech_seconds(pcm) < SHORT_S
        reading = self._decode(frames, language, Vocabulary(hints.vocabulary, self._pieces, self._ids))
        pieces = [self._pieces[token] for token in reading.tokens if self._pieces[token] in self._ids]
        text = " ".join("".join(pieces).replace(WORD_START, " ").split())
        if language == "en" and short:
            text = re.sub(r"\w+", lambda word: SOUNDS_LIKE.get(word[0].lower(), word[0]), text)
        return (text, reading.log_probability / len(reading.tokens)) if any(map(str.isalnum, text)) else ("", -math.inf)

    @torch.inference_mode()
    def benchmark(self, turns: list[Pcm], tokens: int) -> None:
        """The work of these turns with so many tokens each, whatever is in them."""
        for frames in self._encode([downsample(pcm) for pcm in turns]):
            for _ in range(tokens):
                self._model.joint(self._predict(self._blank, None)[0], frames[:1]).cpu()

    def _tokens_with(self, letters: str) -> Tensor:
        return torch.tensor([n for piece, n in self._ids.items() if re.search(f"[{letters}]", piece)], dtype=torch.long)

    @torch.inference_mode()
    def _encode(self, sounds: list[Pcm]) -> list[Tensor]:
        """[frames of 80 ms, width] for each."""
        features = self._features(sounds, sampling_rate=RATE, return_tensors="pt")
        longest = int(features.attention_mask.sum(1).max())
        mel, mask = features.input_features[:, :longest].to(self._like), features.attention_mask[:, :longest]
        encoded = self._model.encoder(mel, attention_mask=mask.to(mel.device) if len(sounds) > 1 else None)
        frames = self._model.encoder_projector(encoded.last_hidden_state)
        lengths = encoded.attention_mask.sum(1).tolist() if len(sounds) > 1 else [None]
        return [each[:length] for each, length in zip(frames, lengths, strict=True)]

    @torch.inference_mode()
    def _decode(self, frames: Tensor, language: str | None, vocabulary: Vocabulary) -> Reading:
        extend = functools.partial(self._extend, frames, language)
        reading = extend(Reading(), self._blank)
        while reading.scores is not None:
            reading = vocabulary.spell(reading, extend) or extend(reading, int(reading.scores.argmax()))
        return reading

    def _extend(self, frames: Tensor, language: str | None, reading: Reading, token: int) -> Reading:
        """Adds a token, and listens on to where the next is due.

        The model alone decides that something was said, so a vocabulary cannot make words out of silence.
        """
        config, blank, at = self._model.config, self._blank, reading.at
        tokens = reading.tokens if token == blank else (*reading.tokens, token)
        prediction, state = self._predict(token, reading.state)
        while at < len(frames) and len(tokens) < config.max_symbols_per_step * len(frames):
            scores = self._model.joint(prediction, frames[at : at + 1])[0].float().cpu()
            skip = config.durations[int(scores[blank + 1 :].argmax())]
            if int(scores[: blank + 1].argmax()) == blank:
                at += max(skip, 1)
                continue
            scores = scores[: blank + 1].log_softmax(-1)
            total = reading.log_probability + float(scores.max())
            if language:
                scores[self._foreign[FOREIGN_LETTERS.get(language, GREEK + CYRILLIC)]] = -torch.inf
            return Reading(tokens, scores[:blank].numpy(), total, at + skip, state)
        return Reading(tokens, None, reading.log_probability)

    def _predict(self, token: int, state: State | None) -> tuple[Tensor, State]:
        """A cell at a time: on a CPU, the LSTM module lays its weights out again for every call."""
        decoder = self._model.decoder
        x, after = decoder.embedding.weight[token][None], []
        for layer, weights in enumerate(decoder.lstm.all_weights):
            before = state[layer] if state else (torch.zeros_like(x),) * 2
            after.append(torch.lstm_cell(x, before, *weights))
            x = after[-1][0]
        return decoder.decoder_projector(x), after
