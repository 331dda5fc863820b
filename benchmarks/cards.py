"""GPUs as the simulator has them: a datasheet, and what is assumed of the kernels. None of it was measured on one."""

import math
from functools import partial
from typing import NamedTuple

from duplex.cache.pages import PAGE
from duplex.frames import FRAME_SAMPLES
from duplex.models.personaplex.budget import GB, Machine
from duplex.models.personaplex.formats import choose_formats
from duplex.models.personaplex.geometry import Geometry
from duplex.models.personaplex.runner import bucket_sizes, piggyback_sizes
from duplex.scheduler.measure import measure_costs
from tests.support.scripted import ScriptedModel


class Card(NamedTuple):
    free_gb: float
    gb_per_s: float
    tensor_tflops: float  # dense, in 16 bits
    float32_tflops: float
    multiprocessors: int
    gigahertz: float
    link_gb_per_s: float = 25


CARDS = {
    "H100": Card(84.4, 3350, 990, 67, 132, 1.755),
    "A100": Card(84.4, 2039, 312, 19.5, 108, 1.41),
    "L40S": Card(47.2, 864, 362, 91.6, 142, 2.52),
    "L4": Card(23.3, 300, 121, 30.3, 58, 2.04),
    "A10": Card(23.3, 600, 125, 31.2, 72, 1.695),
    "RTX 4090": Card(24.8, 1008, 165, 82.6, 128, 2.52),
    "RTX 4060 Ti": Card(16.5, 288, 44, 22, 34, 2.535, link_gb_per_s=12),
    "RTX 4060 Ti 8 GB": Card(7.9, 288, 44, 22, 34, 2.535, link_gb_per_s=12),
}
HOST_GB = 128

# The shares of the datasheet that are reached: by a plain read, by kernels, and in arithmetic or instructions.
PLAIN_READ, KERNEL_READ, ARITHMETIC = 0.9, 0.8, 0.5
# From benchmarks.kernel_counts: instructions for 64 keys of one head, and for 8192 narrow weights and 64 tokens.
KEY_INSTRUCTIONS, WEIGHT_INSTRUCTIONS = {16: 1334, 8: 2308, 4: 1890}, 1084
WEIGHTS, HEADS_IN_ALL_LAYERS = 7.2e9, 32 * 32
CODEC_FLOP, CODEC_BYTES = 0.6e9, 12.5e6  # for one frame, one way
SMALL_KERNELS_S, PIGGYBACK_KERNELS_S = 0.003, 0.001
SPAN_S_PER_PAGE = 8e-6  # the longest span sets a floor, since one program reads all of a head's keys
ENCODE_LAUNCHES_S, PREFILL_LAUNCHES_S, COPY_LAUNCH_S = 0.004, 0.011, 40e-6
PIN_BYTES_PER_S, PINNED_AHEAD = 1e9, 2**31
NOISE, WAKING_S = 0.03, 0.0005  # of a step's time, and the most that the host takes to notice its end


class SimulatedCard(ScriptedModel):
    """The 7B model in the formats that the engine would choose. Only `learn_costs` tells the scheduler anything."""

    slowdown = 1.0

    def __init__(self, card, options, rng, row_s=0.0):
        """`row_s` is the core's time for each row that the device waits for, half before its step and half after."""
        machine = Machine(True, int(card.free_gb * GB), HOST_GB * GB, card.gb_per_s * GB * PLAIN_READ)
        self.card, self.rng, self._row_s = card, rng, row_s
        choose = partial(choose_formats, "7b", Geometry(), options, machine)
        self.sizes, capacity, self.expected_calls = choose(loaded=choose().budget.formats).budget
        super().__init__(capacity=capacity)
        self.batch_sizes, self.piggybacks = tuple(bucket_sizes(capacity.sessions)), piggyback_sizes(capacity)
        self.work = self.spend  # the host's own time. A rig replaces both
        self._pinned_bytes, self._pinned_at, self._pin_to, self._copied_at = PINNED_AHEAD, 0.0, 0, 0.0

    def learn_costs(self):
        self.costs = measure_costs(workload := Probe(self), self.capacity, lambda: workload.now)

    # How long things take

    def _read_s(self, size):
        return size / (self.card.gb_per_s * GB * KERNEL_READ)

    def _instructions_s(self, count):
        return count / (4 * self.card.multiprocessors * self.card.gigahertz * 1e9 * ARITHMETIC)

    def _weights_s(self, tokens):
        products_s = 2 * WEIGHTS * tokens / (self.card.tensor_tflops * 1e12 * ARITHMETIC)
        widening = WEIGHTS / 8192 * WEIGHT_INSTRUCTIONS * math.ceil(tokens / 64) * (self.sizes.formats.weight_bits < 16)
        return max(self._read_s(self.sizes.read_by_step), products_s, self._instructions_s(widening))

    def _pages_s(self, pages):
        instructions = HEADS_IN_ALL_LAYERS * PAGE / 64 * KEY_INSTRUCTIONS[self.sizes.formats.cache_bits]
        return pages * max(self._read_s(self.sizes.page), self._instructions_s(instructions))

    def _spans_s(self, spans):
        """Each is its pages and its frames. Every 64 frames read the pages again."""
        floor = SPAN_S_PER_PAGE * max((pages for pages, _ in spans), default=0)
        return max(floor, self._pages_s(sum(pages * math.ceil(frames / 64) for pages, frames in spans)))

    def _codec_s(self, frames):
        return frames * (CODEC_FLOP / (self.card.float32_tflops * 1e12 * ARITHMETIC) + self._read_s(CODEC_BYTES))

    def step_s(self, rows, pages, room=None, spans=()):
        rows = next(size for size in self.batch_sizes if size >= rows)
        seconds = SMALL_KERNELS_S + self._weights_s(rows + (room.frames if room else 0)) + self._codec_s(2 * rows)
        if room:
            seconds += PIGGYBACK_KERNELS_S + self._codec_s(room.heard) + self._spans_s(spans)
        return self._varied(seconds + self._pages_s(pages))

    def encode_s(self, frames):
        return self._varied(max(ENCODE_LAUNCHES_S, PIGGYBACK_KERNELS_S + self._codec_s(frames)))

    def prefill_s(self, spans):
        weights_s = self._weights_s(sum(frames for _, frames in spans))
        return self._varied(max(PREFILL_LAUNCHES_S, 0.001 + weights_s + self._spans_s(spans)))

    def move_s(self, pages):
        return pages * max(COPY_LAUNCH_S, self.sizes.page / (self.card.link_gb_per_s * GB))

    def _varied(self, seconds):
        return seconds * self.slowdown * self.rng.lognormvariate(0, NOISE)

    # The model

    def start_step(self, rows):
        return self.start_piggybacked_step(rows, None, (), ())

    def start_piggybacked_step(self, rows, room, heard, spans):
        self.work(len(rows) * self._row_s / 2)
        pages = sum(len(row.table.pages) for row in rows)
        ends = self.clock() + self.step_s(len(rows), pages, room, _sizes(spans)) + self.rng.uniform(0, WAKING_S)

        def finish():
            self.spend(max(0, ends - self.clock()))
            self.work(len(rows) * self._row_s / 2)
            self.hear(heard)
            self.read(spans)
            return self.outputs(rows)

        return finish

    def encode(self, heard):
        self.spend(self.encode_s(sum(len(pcm) for _, pcm in heard) // FRAME_SAMPLES))
        self.hear(heard)

    def prefill(self, spans):
        self.spend(self.prefill_s(_sizes(spans)))
        self.read(spans)

    def pinned_pages(self, used):
        elapsed, self._pinned_at = self.clock() - self._pinned_at, self.clock()
        self._pinned_bytes = max(self._pinned_bytes, min(self._pin_to, self._pinned_bytes + elapsed * PIN_BYTES_PER_S))
        self._pin_to = max(self._pin_to, used * self.sizes.page + PINNED_AHEAD)
        return min(self.capacity.host_pages, int(self._pinned_bytes // self.sizes.page))

    def start_moves(self, moves):
        unpinned = max(move.host_page for move in moves) * self.sizes.page - self._pinned_bytes
        self.spend(max(0, unpinned) / PIN_BYTES_PER_S)
        self._copied_at = self.clock() + self.move_s(len(moves))
        self.work(len(moves) * COPY_LAUNCH_S)

    def finish_moves(self):
        self.spend(max(0, self._copied_at - self.clock()))


def _sizes(spans):
    return [(len(span.table.pages), span.count) for span in spans]


class Probe:
    """What start-up times."""

    asynchronous, chunk = True, 1

    def __init__(self, card):
        self._card, self.batch_sizes, self.piggybacks, self.now = card, card.batch_sizes, card.piggybacks, 0.0

    def step(self, rows, pages=0, piggyback=None):
        self.now += self._card.step_s(rows, rows * pages, piggyback)

    def encode(self, frames):
        self.now += self._card.encode_s(frames)

    def prefill(self, frames):
        self.now += self._card.prefill_s([(frames // PAGE, frames)])

    def move(self, pages):
        self.now += self._card.move_s(pages)
