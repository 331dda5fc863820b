"""Our codec against the `moshi` package's on the CPU: the same weights, float32, one thread, timed in turn."""

import argparse
import statistics
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.moshi_peer import against_peer, moshi_mimi
from duplex.frames import FRAME_SAMPLES
from duplex.kernels.ops import fast_kernels
from duplex.models.personaplex.geometry import MimiGeometry
from duplex.models.personaplex.mimi import STEPS, Cursor, Mimi
from duplex.models.personaplex.seeded import SeededSource
from duplex.models.personaplex.shapes import mimi_layout
from duplex.models.personaplex.weights import Weights

CPU = torch.device("cpu")
CALLS = {"codec_ratio": 8, "codec_ratio_b1": 1}


def our_frame(calls):
    """A function that encodes and decodes one frame for each call. The window is full, as the peer's always is."""
    geometry, ops = MimiGeometry(), fast_kernels(CPU)
    mimi = Mimi(geometry, Weights(SeededSource(), mimi_layout(geometry), torch.float32, CPU))
    encoder, decoder = mimi.state(mimi.encoder, calls, 1), mimi.state(mimi.decoder, calls, 1)
    pcm, slots = torch.randn(calls, FRAME_SAMPLES) / 10, torch.arange(calls)
    frames = torch.zeros(calls, dtype=torch.int64)

    def frame():
        mimi.decode(ops, mimi.encode(ops, pcm, Cursor(encoder, slots, frames)), Cursor(decoder, slots, frames))
        frames.add_(1)

    for _ in range(geometry.transformer.context // STEPS):
        frame()
    return frame


@torch.inference_mode()
def time_codec(calls, rounds):
    """Seconds for a frame of `calls` calls, as (moshi, ours) for each round."""
    peer, ours = moshi_mimi(MimiGeometry()), our_frame(calls)
    pcm = torch.randn(calls, 1, FRAME_SAMPLES) / 10
    with peer.streaming(calls):
        return against_peer(rounds, lambda: peer.decode(peer.encode(pcm)), ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    for key, calls in CALLS.items():
        times = time_codec(calls, rounds)
        peer, ours = (statistics.median(side) * 1000 for side in zip(*times, strict=True))
        low, _, high = statistics.quantiles([theirs / own for theirs, own in times])
        print(f"{key:15} {peer:6.1f} ms / {ours:5.1f} ms = {peer / ours:4.2f} (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
