"""How the work of many calls is packed into passes, with no padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from duplex.cache.pages import PageTable
from duplex.frames import FRAME_SAMPLES, Pcm, Tokens

S = TypeVar("S")


def in_batches(audio: Sequence[tuple[S, Pcm]], most_frames: int) -> Iterator[list[tuple[S, Pcm]]]:
    """The same streams and audio in as few batches as hold them. A stream may be split between batches."""
    batch: list[tuple[S, Pcm]] = []
    room = most_frames * FRAME_SAMPLES
    for stream, pcm in audio:
        while len(pcm):
            part, pcm = pcm[:room], pcm[room:]
            batch.append((stream, part))
            room -= len(part)
            if not room:
                yield batch
                batch, room = [], most_frames * FRAME_SAMPLES
    if batch:
        yield batch


class Layout(NamedTuple):
    """Where the frames of one prefill pass go in the cache. They lie end to end, a span for each call."""

    positions: Tokens  # of each frame in its call
    slots: Tokens  # of each frame in the cache
    tables: Tokens  # each span's pages
    spans: Tokens  # each span's start in the pass and length, then its table's length, pinned, skipped and context
    contexts: Tokens  # of each frame's call


def lay_out(spans: Sequence[tuple[PageTable, int]]) -> Layout:
    """Each span is a call's table, and how many frames it gains."""
    tables = np.zeros((len(spans), max(len(table.pages) for table, _ in spans)), np.int64)
    descriptions, start = [], 0
    for row, (table, count) in zip(tables, spans, strict=True):
        row[: len(table.pages)] = table.pages
        descriptions.append([start, count, table.length, table.pinned, table.skipped, table.context])
        start += count
    positions = np.concatenate([table.length + np.arange(count) for table, count in spans])
    slots = np.concatenate([table.slots(count) for table, count in spans])
    described = np.array(descriptions, np.int64)
    return Layout(positions, slots, tables, described, np.repeat(described[:, 5], described[:, 1]))
