"""Word errors and time of Duplex's transcriber, beside the same model through `transformers` with its defaults.

Each folder holds recordings of at most 30 s, and beside each a .txt file of the same name with what it says.
"""

import argparse
import itertools
import re
import statistics
import time
from pathlib import Path

import torch
import transformers
from transformers.models.whisper.english_normalizer import EnglishNumberNormalizer

from duplex.backends.stt.base import RATE, Hints, downsample
from duplex.backends.stt.recognizer import WHISPER, load
from duplex.streaming.files import AUDIO_SUFFIXES, AudioFile

in_digits = EnglishNumberNormalizer()


def words(text):
    """Without case or punctuation, and with "nine" the same as "9"."""
    return ["okay" if word == "ok" else in_digits(word) for word in re.findall(r"[\w']+", text.lower())]


def errors(said, heard):
    """The fewest words to insert, delete or replace."""
    row = list(range(len(heard) + 1))
    for index, word in enumerate(said, 1):
        above, row = row, [index]
        for column, other in enumerate(heard):
            row.append(min(above[column + 1] + 1, row[column] + 1, above[column] + (word != other)))
    return row[-1]


def doubles(said, heard):
    """Whether a word comes twice running that was not said twice running."""
    return any(first == second for first, second in set(itertools.pairwise(heard)) - set(itertools.pairwise(said)))


def peer(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    is_whisper = transformers.AutoConfig.from_pretrained(name).model_type == "whisper"
    kind = transformers.WhisperForConditionalGeneration if is_whisper else transformers.ParakeetForTDT
    model = kind.from_pretrained(name, dtype=torch.float32)

    def transcribe(pcm):
        output = model.generate(**processor(downsample(pcm), sampling_rate=RATE, return_tensors="pt"))
        return processor.batch_decode(getattr(output, "sequences", output), skip_special_tokens=True)[0]

    return transcribe


def faster_whisper(folder):
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=torch.get_num_threads())

    def transcribe(pcm):
        segments, _ = model.transcribe(downsample(pcm), language="en", beam_size=1, without_timestamps=True)
        return "".join(segment.text for segment in segments)

    return transcribe


def compare(folder, sides):
    recordings = sorted(path for path in folder.iterdir() if path.suffix in AUDIO_SUFFIXES)
    said = [words(path.with_suffix(".txt").read_text("utf-8")) for path in recordings]
    heard, seconds = {side: [] for side in sides}, {side: [] for side in sides}
    for path, right in zip(recordings, said, strict=True):
        pcm = AudioFile(path).read()
        for side, transcribe in sides.items():
            started = time.perf_counter()
            text = transcribe(pcm)
            seconds[side].append(time.perf_counter() - started)
            heard[side].append(words(text))
            if words(text) != right:
                print(f"  {path.name}, {side}: {text.strip()}", flush=True)

    print(f"{folder}: {len(recordings)} recordings, {sum(map(len, said))} words")
    for side in sides:
        wrong, doubled = (sum(map(count, said, heard[side])) for count in (errors, doubles))
        print(f"{side}: {wrong} errors, {doubled} with a doubled word, median {statistics.median(seconds[side]):.2f} s")
    ratios = [ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"Time, Duplex to {side}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--transcriber", default=WHISPER)
    parser.add_argument("--language", help="for Duplex; without it, both sides find the language")
    parser.add_argument("--faster-whisper", metavar="DIR", help="the model for CTranslate2: then that is the peer")
    arguments = parser.parse_args()
    model, hints = load(arguments.transcriber), Hints(arguments.language)
    sides = {"Duplex": lambda pcm: model.hear(pcm, hints).text}
    if arguments.faster_whisper:
        sides["faster-whisper"] = faster_whisper(arguments.faster_whisper)
    else:
        sides["transformers"] = peer(arguments.transcriber)
    for folder in arguments.folders:
        compare(folder, sides)
