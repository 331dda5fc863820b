"""Other calls' frames in a step's own pass: users' audio to encode, and spans to prefill. Its shapes are fixed."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from duplex.cache.pages import PAGE, PageTable, pages_for
from duplex.frames import FRAME_SAMPLES, Pcm
from duplex.models.personaplex.attention import Placement
from duplex.models.personaplex.packed import Segment
from duplex.prefill.columns import STREAMS
from duplex.prefill.packing import lay_out
from duplex.scheduler.costs import Piggyback

T = TypeVar("T")


class PiggybackInputs(NamedTuple, Generic[T]):
    """What is not used is padding, which goes to the scratch page and the scratch codec slot."""

    columns: T  # [frames, 17]
    tokens: T  # [5, frames]: each one's position, slot in the cache, context, adapter, and whether it is `embedded`
    tables: T  # [spans + 1, width]. The padding is a span too
    spans: T  # [spans + 1, 6]
    heard: T  # [3, heard]: each frame's codec slot, its number in that stream, and the row before it or -1
    segments: T  # [3, heard]: each one's codec slot, first frame and length. Each frame of padding is one
    pcm: T  # [heard, 1920]
    embedded: Tensor  # [frames, dim], always on the device: a `.pt` voice's first columns


def shapes(size: Piggyback, width: int) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Of the integer fields and of the float ones, in order."""
    frames, spans, heard = size.frames, size.spans + 1, size.heard
    return [(frames, STREAMS), (5, frames), (spans, width), (spans, 6), (3, heard), (3, heard)], [
        (heard, FRAME_SAMPLES)
    ]


def placement(inputs: PiggybackInputs[Tensor]) -> Placement:
    positions, slots, contexts = inputs.tokens[:3]
    return Placement(positions, slots, inputs.tables, inputs.spans, max(PAGE, len(positions)), contexts)


def fill_spans(inputs: PiggybackInputs[NDArray[Any]], spans: Sequence[tuple[PageTable, int]], context: int) -> None:
    padding = len(inputs.columns) - sum(count for _, count in spans)
    scratch = PageTable(context, pages=[0] * pages_for(padding))
    layout = lay_out([*spans, (scratch, padding)] if padding else spans)
    inputs.tokens[:3] = layout.positions, layout.slots, layout.contexts
    inputs.tables[: len(layout.tables), : layout.tables.shape[1]] = layout.tables
    inputs.spans[: len(layout.spans)] = layout.spans


def fill_heard(inputs: PiggybackInputs[NDArray[Any]], segments: Sequence[Segment], pcm: Sequence[Pcm]) -> None:
    frames = sum(segment.frames for segment in segments)
    segments = [*segments, *[Segment(0, 0, 1)] * (len(inputs.pcm) - frames)]
    inputs.segments[:, : len(segments)] = np.array(segments).T
    within = [(slot, start, offset) for slot, start, count in segments for offset in range(count)]
    slots, starts, offsets = np.array(within).T
    inputs.heard[:] = slots, starts + offsets, np.where(offsets > 0, np.arange(len(offsets)) - 1, -1)
    if pcm:
        np.concatenate(pcm, out=inputs.pcm[:frames].reshape(-1))
