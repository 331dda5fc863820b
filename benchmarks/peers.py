"""Duplex against the `moshi` package on the CPU: the same weights, float32, one thread, timed in turn.

`--full-size` adds the 7B step on all cores. Those rows compare different precisions: `moshi` in bfloat16, and Duplex
with 4-bit or 8-bit weights. They need 18 GB of memory, and each side runs alone, one after the other.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.codec import CALLS, time_codec
from benchmarks.moshi_peer import against_peer, age, in_turn, moshi_lm, moshi_mimi
from duplex import Engine
from duplex.frames import FRAME_SAMPLES, SILENT_FRAME
from duplex.models.personaplex.linear import lm_bytes
from duplex.models.personaplex.load import load_plain
from duplex.models.personaplex.seeded import GEOMETRIES, SeededSource
from duplex.models.personaplex.shapes import lm_layout
from duplex.models.personaplex.stepper import Stepper
from duplex.options import EngineOptions
from duplex.prefill.persona import Persona, voice_from_codes
from tests.support.adapters import write_adapter

CALL_FRAMES = 300  # the age of a call whose step is timed
PERSONA_FRAMES = 200
SCORED_FRAMES = 250
TARGETS = {
    "step_ratio_b1": "at least 2.2",
    "step_ratio_b8": "at least 2",
    "step_ratio_full": "at least 1.2",
    "prefill_ratio": "at least 40",
    "score_ratio": "none",
    "score_ratio_audio": "none",
    "invariant_ratio": "none",
    "lora_ratio": "at most 1.25",
    "codec_ratio": "at least 1.6",
    "codec_ratio_b1": "none",
    "host_ratio": "at least 1.3",
    "step_ratio_7b_4bit": "at least 4",
    "step_over_read_7b_4bit": "at most 1.6",
    "step_ratio_7b_8bit": "at least 2.3",
    "step_over_read_7b_8bit": "none",
}


class Comparison(NamedTuple):
    key: str
    rounds: list[tuple[float, float]]  # the seconds that each side took
    sides: tuple[str, str] = ("moshi", "duplex")  # the ratio is the first over the second


class NoCodec:
    """Takes Mimi's place, so that a step is the language model alone, as the peer's is."""

    def encode(self, ops, pcm, cursor):
        return torch.zeros(len(pcm), 1, 8, dtype=torch.int64)

    def decode(self, ops, codes, cursor):
        return torch.zeros(len(codes), FRAME_SAMPLES)


def our_stepper(name, **options):
    model = load_plain(name, EngineOptions(device="cpu", dtype="float32", **options)).model
    model.network.mimi = NoCodec()
    stepper = Stepper(model)
    stepper.fill_with_noise()
    return stepper


def moshi_generator(name, dtype):
    from moshi.models import LMGen

    return LMGen(moshi_lm(name, dtype))


def time_step(generator, stepper, batch, frames, rounds):
    calls, codes = stepper.aged(batch, frames), torch.zeros(batch, 8, 1, dtype=torch.int64)
    with generator.streaming(batch):
        age(generator.lm_model.transformer, frames)
        times = against_peer(rounds, lambda: generator.step(codes), lambda: stepper.step(calls, [SILENT_FRAME] * batch))
    stepper.close(*calls)
    return times


def time_prefill(generator, stepper, rounds):
    """In each round the peer steps one share of a persona, which is scaled to the whole, and we prefill a new one."""
    rng, codes = np.random.default_rng(0), torch.zeros(1, 8, 1, dtype=torch.int64)

    def step_share():
        for _ in range(PERSONA_FRAMES // rounds):
            generator.step(codes)

    def prefill():
        frames = voice_from_codes(rng.integers(0, 2048, (PERSONA_FRAMES, 8))).frames
        call = stepper.open(Persona(frames), mode="turn")  # it has no prefix keys, so nothing is cached
        stepper.prefill([call])
        assert call.job.table.length == PERSONA_FRAMES
        stepper.close(call)

    with generator.streaming(1):
        return [(peer * rounds, own) for peer, own in against_peer(rounds, step_share, prefill)]


def steps(quick):
    stepper, generator = our_stepper("seeded:small", max_sessions=8), moshi_generator("seeded:small", torch.float32)
    rounds, window = 5 if quick else 25, stepper.model.capacity.context
    yield Comparison("step_ratio_b1", time_step(generator, stepper, 1, CALL_FRAMES, rounds))
    yield Comparison("step_ratio_b8", time_step(generator, stepper, 8, CALL_FRAMES, rounds))
    yield Comparison("step_ratio_full", time_step(generator, stepper, 8, window, rounds))
    yield Comparison("prefill_ratio", time_prefill(generator, stepper, 5 if quick else 10))


def lora(quick):
    """8 calls on 4 adapters of rank 32, against the same calls on a model that has no adapters."""
    with tempfile.TemporaryDirectory() as folder:
        geometry = GEOMETRIES["seeded:small"]
        adapters = {name: str(write_adapter(Path(folder, name), 32, geometry=geometry)) for name in "abcd"}
        tuned = our_stepper("seeded:small", max_sessions=8, lora=adapters)
    plain = our_stepper("seeded:small", max_sessions=8)
    mixed, same = tuned.aged(8, CALL_FRAMES), plain.aged(8, CALL_FRAMES)
    for index, call in enumerate(mixed):
        call.stream.adapter = 1 + index % len(adapters)
    steps = partial(tuned.step, mixed, [SILENT_FRAME] * 8), partial(plain.step, same, [SILENT_FRAME] * 8)
    yield Comparison("lora_ratio", in_turn(10 if quick else 40, *steps), ("adapters", "plain"))


def invariant(quick):
    """8 calls with `batch_invariant`, against the same calls without."""
    fixed, plain = (our_stepper("seeded:small", max_sessions=8) for _ in range(2))
    fixed.model.make_invariant()
    steps = [partial(each.step, each.aged(8, CALL_FRAMES), [SILENT_FRAME] * 8) for each in (fixed, plain)]
    yield Comparison("invariant_ratio", in_turn(5 if quick else 20, *steps), ("invariant", "plain"))


def score(quick):
    """`Engine.score` on 20 s of new conversation, against the peer's one-pass `forward` and its log-probabilities.

    The first row starts from codes. In the second, each side also encodes both speakers.
    """
    lm, mimi = moshi_lm("seeded:small"), moshi_mimi(GEOMETRIES["seeded:small"].mimi)
    rng = np.random.default_rng(0)
    engine = Engine("seeded:small", device="cpu", dtype="float32", max_sessions=1, detector="energy")

    def theirs(encodes):
        codes = torch.randint(4, min(lm.text_card, lm.card), (1, 17, SCORED_FRAMES))
        if encodes:
            codes[0, 1:] = mimi.encode(torch.randn(2, 1, SCORED_FRAMES * FRAME_SAMPLES))[:, :8].flatten(0, 1)
        predicted = lm(codes)
        return predicted.logits.log_softmax(-1), predicted.text_logits.log_softmax(-1)

    def side(encodes):
        if encodes:
            return rng.normal(0, 0.1, SCORED_FRAMES * FRAME_SAMPLES)
        return rng.integers(0, 2048, (SCORED_FRAMES, 8)).tolist()

    def ours(encodes):
        runner.run(engine.score(side(encodes), side(encodes), prompt=""))

    with asyncio.Runner() as runner:
        runner.run(engine.__aenter__())
        for key, encodes in (("score_ratio", False), ("score_ratio_audio", True)):
            yield Comparison(key, against_peer(3 if quick else 10, partial(theirs, encodes), partial(ours, encodes)))
        runner.run(engine.__aexit__())


def codec(quick):
    for key, calls in CALLS.items():
        yield Comparison(key, time_codec(calls, 5 if quick else 25))


def host(quick, baseline):
    """The server's CPU time for a frame, against that of another checkout."""
    from benchmarks.host import time_host  # only this row needs httpx and psutil

    yield Comparison(
        "host_ratio", list(zip(*time_host(baseline, 2 if quick else 5), strict=True)), ("baseline", "duplex")
    )


def repeat_seeded_rows():
    """Draw one row in 64 and repeat them. Drawing all would take a minute for each side, and change no timing."""
    draw = SeededSource.read

    def read(source, name, stored, dtype, device):
        if len(stored.shape) != 2 or stored.rows % 64:
            return draw(source, name, stored, dtype, device)
        return draw(source, name, stored._replace(rows=stored.rows // 64), dtype, device).repeat(64, 1)

    SeededSource.read = read


@torch.inference_mode()
def time_moshi_7b(rounds):
    generator, codes = moshi_generator("seeded:7b", torch.bfloat16), torch.zeros(1, 8, 1, dtype=torch.int64)
    with generator.streaming(1):
        age(generator.lm_model.transformer, CALL_FRAMES)
        return [step for step, _ in against_peer(rounds, lambda: generator.step(codes), lambda: None)]


@torch.inference_mode()
def time_our_7b(bits, rounds):
    """In each round, the seconds for a step, and for a plain read of as many bytes as its packed matrices take."""
    stepper = our_stepper("seeded:7b", max_sessions=1, weight_bits=bits, cache_bits=16, cache_gb=4)
    geometry, calls = stepper.model.network.geometry, stepper.aged(1, CALL_FRAMES)
    embeddings = sum(stored.used_size for name, stored in lm_layout(geometry).items() if "emb." in name)
    matrix_bytes = lm_bytes(geometry, torch.float32, bits, on_gpu=True) - 4 * embeddings  # with no library's extras
    passes = 4  # over a buffer that is still far larger than any cache
    buffer = torch.ones(matrix_bytes // passes // 4)
    return in_turn(rounds, lambda: stepper.step(calls, [SILENT_FRAME]), lambda: [buffer.sum() for _ in range(passes)])


def full_size(quick):
    rounds = 5 if quick else 15
    # A process for each side, so that its memory is returned when it ends.
    with ProcessPoolExecutor(1, initializer=repeat_seeded_rows, max_tasks_per_child=1) as processes:
        peer = processes.submit(time_moshi_7b, rounds).result()
        for bits in (4, 8):
            ours = processes.submit(time_our_7b, bits, rounds).result()
            paired = [(theirs, step) for theirs, (step, _) in zip(peer, ours, strict=True)]
            yield Comparison(f"step_ratio_7b_{bits}bit", paired, ("moshi_bfloat16", f"duplex_{bits}bit"))
            yield Comparison(f"step_over_read_7b_{bits}bit", ours, (f"duplex_{bits}bit", "read"))


def record(results, comparison):
    """The ratio is of the two medians, and its spread is the quartiles of the rounds' own ratios."""
    key, rounds, sides = comparison
    first, second = (statistics.median(side) * 1000 for side in zip(*rounds, strict=True))
    low, _, high = statistics.quantiles([a / b for a, b in rounds], method="inclusive")
    results[key] = first / second
    results["milliseconds"][key] = dict(zip(sides, (first, second), strict=True))
    results["quartiles"][key] = [low, high]
    print(
        f"{key:22} {sides[0]} {first:.1f} ms / {sides[1]} {second:.1f} ms = {first / second:.2f} "
        f"(quartiles {low:.2f} to {high:.2f}; target: {TARGETS[key]})",
        flush=True,
    )


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds")
    parser.add_argument("--full-size", action="store_true", help="also time the 7B model, which takes minutes")
    names = "steps", "lora", "invariant", "score", "codec", "host", "full-size"
    parser.add_argument("--only", nargs="+", choices=names, help="run just these")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a checkout of 1466903, for host_ratio")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    groups = {
        "steps": steps,
        "lora": lora,
        "invariant": invariant,
        "score": score,
        "codec": codec,
        "host": partial(host, baseline=arguments.baseline),
        "full-size": full_size,
    }
    wanted = {"host": arguments.baseline, "full-size": arguments.full_size}
    names = arguments.only or [name for name in groups if wanted.get(name, True)]
    if "host" in names and not arguments.baseline:
        parser.error("the host row needs --baseline")

    torch.set_num_threads(1)  # the full-size sides have processes of their own, with every core
    results = {"milliseconds": {}, "quartiles": {}}
    for name in names:
        for comparison in groups[name](arguments.quick):
            record(results, comparison)
            if arguments.json:  # after each row, so that running out of memory later loses nothing
                arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
