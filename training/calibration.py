"""Makes the conversations that 4-bit weights are calibrated on: `python -m training.calibration`.

Piper's voices speak the exchanges in `calibration.txt`, in a new order and at a new pace and pitch each time. The
caller's side also gets noise, and sometimes a telephone's band. Only Mimi's codes and the agent's words are kept.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from scipy.signal import lfilter, resample_poly
from tqdm import tqdm

from duplex.frames import FRAME_SAMPLES, Pcm, Tokens
from duplex.models.personaplex.calibration import SPEECH
from training.sounds import VOICES, Studio

CONVERSATIONS, FRAMES = 24, 640
PIECE_FRAMES = 160  # encoded at a time
SCRIPT = Path(__file__).with_name("calibration.txt")  # lines alternate: the caller, then the agent

Words = list[tuple[int, str]]  # each with its first frame


def converse(studio: Studio, exchanges: "itertools.cycle[tuple[str, str]]", rng: Generator) -> tuple[list[Pcm], Words]:
    """The agent's side and the caller's, and the agent's words."""
    length, words, at = FRAMES * FRAME_SAMPLES, Words(), int(rng.integers(12 * FRAME_SAMPLES))
    sides, voices, stretches = np.zeros((2, 2 * length), np.float32), rng.choice(VOICES, 2), rng.integers(17, 24, 2)
    while at < length:
        for side, text in zip((1, 0), next(exchanges), strict=True):
            take = studio.synthesise(voices[side], text, rng.uniform(0.95, 1.25))
            pcm = resample_poly(np.concatenate(take.chunks), stretches[side], 20)  # which changes its pitch too
            sides[side, at : at + len(pcm)] += pcm * 10 ** rng.uniform(-1.6 if side else -1.3, -1.1) / pcm.std()
            if side == 0:
                starts = (at + take.start_of(index) * stretches[side] / 20 for index in itertools.count())
                words += [
                    (int(start // FRAME_SAMPLES), word) for word, start in zip(text.split(), starts, strict=False)
                ]
            at += len(pcm) + int(rng.uniform(-3, 16) * FRAME_SAMPLES)  # they sometimes overlap
    agent, caller = sides[:, :length]
    noise = lfilter([1], [1, -rng.choice([0, 0.8, 0.97])], rng.normal(size=length))
    caller = caller + noise / noise.std() * 10 ** rng.uniform(-4.5, -2.2)
    caller = resample_poly(resample_poly(caller, 1, 3), 3, 1) if rng.random() < 0.4 else caller
    return [agent, caller], [(frame, word) for frame, word in words if frame < FRAMES]


def main() -> None:
    rng, lines = np.random.default_rng(0), SCRIPT.read_text("utf-8").splitlines()
    studio, pairs = Studio(rng), list(zip(lines[::2], lines[1::2], strict=True))
    exchanges = itertools.cycle([pairs[index] for _ in range(8) for index in rng.permutation(len(pairs))])
    made = [converse(studio, exchanges, rng) for _ in tqdm(range(CONVERSATIONS), "Speaking")]

    def encode(pcm: Pcm) -> Tokens:
        return np.concatenate([studio.encode(piece) for piece in np.split(pcm, FRAMES // PIECE_FRAMES)])

    with ThreadPoolExecutor(torch.get_num_threads(), initializer=torch.set_num_threads, initargs=[1]) as pool:
        codes = [np.hstack(list(pool.map(encode, sides))) for sides, _ in tqdm(made, "Encoding")]
    words = [(number, frame, word) for number, (_, said) in enumerate(made) for frame, word in said]
    np.savez_compressed(
        SPEECH,
        codes=np.array(codes, np.int16),
        words=np.array(words, [("conversation", np.int16), ("frame", np.int16), ("text", "U24")]),
    )


if __name__ == "__main__":
    main()
