"""The published codec, recorded speech for it, and a seeded model that speaks that speech."""

import functools
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import duplex_clients.harness
from duplex import Engine
from duplex.frames import FRAME_SAMPLES
from duplex.kernels.ops import PLAIN
from duplex.models.base import Directive
from duplex.models.personaplex.mimi import Cursor
from duplex.models.personaplex.stream import fill_rows
from duplex.prefill.columns import PAD, SILENCE, UNKNOWN
from duplex.streaming.files import AudioFile
from tests.support.checkpoints import load

MIMI = "kyutai/mimi"
WORD = 100  # any text token that is a word


@functools.cache
def real_codec_model():
    return load("seeded:tiny", mimi_weights=MIMI, max_sessions=4)


@functools.cache
def recording(name):
    """One of the harness's recordings, padded to whole frames."""
    pcm = AudioFile(Path(duplex_clients.harness.__file__).with_name("speech") / f"{name}.wav").read()
    return np.pad(pcm, (0, -len(pcm) % FRAME_SAMPLES))


@torch.inference_mode()
def _streamed(work, state, batch, chunks):
    slots, done, results = torch.arange(batch), 0, []
    for chunk, frames in chunks:
        results.append(work(PLAIN, chunk, Cursor(state, slots, torch.full_like(slots, done))))
        done += frames
    return torch.cat(results, 1).numpy()


def encoded(mimi, pcm, at_once):
    """[batch, samples] -> [batch, frames, codes], `at_once` frames to a pass."""
    chunks = [(chunk, at_once) for chunk in torch.as_tensor(pcm).split(at_once * FRAME_SAMPLES, 1)]
    return _streamed(mimi.encode, mimi.state(mimi.encoder, len(pcm), at_once), len(pcm), chunks)


def decoded(mimi, codes, at_once):
    """[batch, frames, codes] -> [batch, samples], `at_once` frames to a pass."""
    chunks = [(chunk, at_once) for chunk in torch.as_tensor(codes).split(at_once, 1)]
    return _streamed(mimi.decode, mimi.state(mimi.decoder, len(codes), at_once), len(codes), chunks)


def dub(model, codes, monkeypatch):
    """Make the agent say `codes` whenever it is not held, from their start after every hold.

    Only the choice of tokens is replaced. Holding, the codec's state and the output gain are the engine's own.
    """
    spoken = Counter()

    def fill_dubbed(inputs, rows):
        fill_rows(inputs, rows)
        for i, (stream, _, _, directive) in enumerate(rows):
            if stream.tape.pending[2] == UNKNOWN:  # the previous step began a frame, which this one completes
                inputs.forced[i, 2:] = codes[min(spoken[stream], len(codes)) - 1, 1:]
            else:
                spoken[stream] = 0
            if directive is not Directive.HOLD:
                has_more = spoken[stream] < len(codes)
                inputs.forced[i, :2] = WORD if has_more else PAD, codes[min(spoken[stream], len(codes) - 1), 0]
                spoken[stream] += 1

    monkeypatch.setattr("duplex.models.personaplex.model.fill_rows", fill_dubbed)


def engine_saying(name, monkeypatch):
    """An engine whose agent says that recording whenever it may speak."""
    model = real_codec_model()
    dub(model, np.concatenate([model.encode_clip(recording(name)), [SILENCE]]), monkeypatch)
    return Engine(model, detector="energy")
