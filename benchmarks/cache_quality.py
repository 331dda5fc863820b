"""What a narrow cache costs, on trained weights: a text model's perplexity, and the published codec's output.

Seeded weights have no outliers, so they say nothing about quality. Both models here go through the engine's own cache
formats. They are stand-ins: neither is PersonaPlex's language model, and the engine keeps the codec's cache in float32.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.quality import MODEL, load_model, perplexity_change, text_windows, window_losses
from duplex.cache.formats import CacheFormat, Int4
from duplex.cache.store import PageStore
from duplex.frames import FRAME_SAMPLES, SAMPLE_RATE
from duplex.kernels.ops import PLAIN
from duplex.models.personaplex.mimi import Cursor
from duplex.streaming.files import AudioFile
from tests.support.real_codec import real_codec_model, recording

RECORDINGS = ("question-1", "question-2", "question-3", "interruption", "first-half", "second-half")
CHUNK_FRAMES = 16


class Unrotated(Int4):
    """Shows what the rotation is worth."""

    def rotate(self, rows):
        return rows


FORMATS = {f"{bits}bit": CacheFormat.for_bits(bits, torch.float32) for bits in (8, 4)} | {"4bit_unrotated": Unrotated()}


def attention_through(cache_format):
    """A `transformers` attention function that stores every key and value, the newest too, as the engine does."""

    def stored(rows):  # [1, heads, tokens, head_dim]
        return cache_format.read(*cache_format.encode(rows[0]), slice(None), rows.dtype)[None]

    def attend(module, queries, keys, values, mask, scaling=None, **_):
        arguments = cache_format.rotate(queries), stored(keys), stored(values)
        mixed = F.scaled_dot_product_attention(*arguments, is_causal=True, scale=scaling, enable_gqa=True)
        return cache_format.rotate(mixed).transpose(1, 2), None

    return attend


def text_model(arguments):
    from transformers import AttentionInterface

    model, tokenizer = load_model(arguments.model)
    windows = text_windows(tokenizer, arguments.text, arguments.windows, arguments.length)
    baseline = window_losses(model, windows)
    results = {"model": arguments.model, "tokens": windows.numel(), "perplexity": math.exp(baseline.mean())}
    print(f"{arguments.model} on {windows.numel()} tokens: perplexity {results['perplexity']:.3f} in float32")
    for name, cache_format in FORMATS.items():
        AttentionInterface.register(name, attention_through(cache_format))
        model.set_attn_implementation(name)
        change = perplexity_change(window_losses(model, windows), baseline)
        results[name] = change._asdict()
        print(f"  {name:15} {change}", flush=True)
    return results


def streamed(mimi, side, work, chunks, bits):
    """One stream through one side of the codec, with its cache at `bits`."""
    state = mimi.state(side, 1, CHUNK_FRAMES)
    (heads, _, head_dim), layers = state.store.layers[0].keys.shape, len(state.store.layers)
    cache_format = CacheFormat.for_bits(bits, torch.float32)
    state.store = PageStore(layers, heads, head_dim, state.store.pages, cache_format, torch.device("cpu"))
    cursors = (Cursor(state, torch.tensor([0]), torch.tensor([i * CHUNK_FRAMES])) for i in range(len(chunks)))
    return torch.cat([work(PLAIN, chunk, cursor) for chunk, cursor in zip(chunks, cursors, strict=True)], 1)


@torch.inference_mode()
def codec(arguments):
    """A codec has no perplexity, so this gives the codes that stay the same, and the noise added to decoded speech."""
    mimi = real_codec_model().network.mimi
    pcm = AudioFile(arguments.speech).read() if arguments.speech else np.concatenate(list(map(recording, RECORDINGS)))
    audio = torch.as_tensor(pcm[: len(pcm) - len(pcm) % FRAME_SAMPLES])[None].split(CHUNK_FRAMES * FRAME_SAMPLES, 1)
    codes = streamed(mimi, mimi.encoder, mimi.encode, audio, 16)
    exact = streamed(mimi, mimi.decoder, mimi.decode, codes.split(CHUNK_FRAMES, 1), 16)
    results = {"seconds": len(pcm) / SAMPLE_RATE}
    print(f"kyutai/mimi on {results['seconds']:.1f} s of speech")
    for bits in (8, 4):
        same = (streamed(mimi, mimi.encoder, mimi.encode, audio, bits) == codes).float()
        noise = streamed(mimi, mimi.decoder, mimi.decode, codes.split(CHUNK_FRAMES, 1), bits) - exact
        snr = 20 * math.log10(exact.norm() / noise.norm())
        first, every = float(same[..., 0].mean()), float(same.mean())
        results[f"{bits}bit"] = {"first_codes_equal": first, "codes_equal": every, "decoded_snr_db": snr}
        print(f"  {bits}bit: {first:.1%} of first codes and {every:.1%} of all are equal; decoded at {snr:.1f} dB SNR")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("text", "codec"))
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text; default: Python's language reference")
    parser.add_argument("--windows", type=int, default=16, help="how many windows of text to score")
    parser.add_argument("--length", type=int, default=512, help="the tokens in a window")
    parser.add_argument("--speech", type=Path, metavar="FILE", help="a recording; default: the harness's own")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    parts = {"text": text_model, "codec": codec}
    results = {name: measure(arguments) for name, measure in parts.items() if arguments.only in (None, name)}
    if arguments.json:
        arguments.json.write_text(json.dumps({"schema_version": 1, **results}, indent=2))


if __name__ == "__main__":
    main()
