"""Streams of different lengths in one pass through the codec, with no padding: every frame is a row of the batch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duplex.cache.pages import PAGE
from duplex.models.personaplex.attention import Placement
from duplex.models.personaplex.conv import Carry
from duplex.models.personaplex.mimi import STEPS, CodecState, Cursor


class Segment(NamedTuple):
    """Consecutive frames of one stream."""

    slot: int
    start: int  # how many frames the stream has been through
    frames: int


class PackedCarry(Carry):
    """A row continues the row that holds its stream's previous frame. Only a stream's first row reads stored state."""

    def __init__(self, kept: Tensor, fresh: Tensor, previous: Tensor) -> None:
        super().__init__(kept, fresh)
        self._previous, self._is_first = previous.clamp(min=0), (previous < 0)[:, None, None]

    def _inputs_before(self, x: Tensor, stored: Tensor) -> Tensor:
        before, steps = stored, stored.shape[1]
        for _ in range(-(-steps // x.shape[1])):  # once for each frame that the kernel reaches back
            tails = torch.cat([before, x[:, -steps:]], 1)[:, -steps:]
            before = torch.where(self._is_first, stored, tails[self._previous])
        return before


class RoundCursor(Cursor):
    """For segments that each fit in their stream's ring of keys. It reads nothing on the host, so it can be captured.

    `rows` has each frame's slot, number and previous row. `segments` has each one's slot, start and length, maybe 0.
    """

    def __init__(self, state: CodecState, rows: Tensor, segments: Tensor) -> None:
        super().__init__(state, rows[0], rows[1])
        self._previous, self._segments = rows[2], segments
        self._last_rows = segments[2].cumsum(0) - 1

    def carry(self) -> Carry:
        return PackedCarry(self.state.kept[self.slots], self.frames == 0, self._previous)

    def keep(self, carry: Carry) -> None:
        self.state.kept[self.slots[self._last_rows]] = carry.kept()[self._last_rows]

    def places(self, steps: int) -> list[Placement]:
        return [self._place(slice(None), self._segments, steps)]

    def _place(self, rows: slice, segments: Tensor, steps: int) -> Placement:
        positions, cache_slots = self.state.locate(self.slots[rows], self.frames[rows], steps)
        tables, spans = self.state.describe(segments[0], segments[1], segments[2] * STEPS)
        # Even the shortest round takes the prefill kernel: any other would be compiled in the middle of a call.
        return Placement(positions, cache_slots, tables, spans, max(PAGE, self.state.max_frames * STEPS))


class PackedCursor(RoundCursor):
    """Lays out the frames of `segments`. `order` gives each row's index among those frames, taken end to end.

    A stream's ring of keys has room for `state.max_frames` new frames, so attention alone works in rounds of that
    many. Rows are sorted by round, which makes each round one slice of the batch.
    """

    def __init__(self, state: CodecState, segments: Sequence[Segment]) -> None:
        self._whole = segments
        slots, starts, counts = table = np.array(segments).T
        owners = np.repeat(np.arange(len(segments)), counts)
        ends = np.cumsum(counts)
        offsets = np.arange(ends[-1]) - (ends - counts)[owners]  # of each frame in its segment

        self.order = np.argsort(offsets // state.max_frames, kind="stable")
        self.rows = np.argsort(self.order)  # the inverse: each frame's row
        previous = np.where(offsets > 0, np.roll(self.rows, 1), -1)
        by_row = np.stack([slots[owners], starts[owners] + offsets, previous])[:, self.order]
        super().__init__(state, *(torch.as_tensor(each, device=state.kept.device) for each in (by_row, table)))
        self._last_rows = torch.as_tensor(self.rows[ends - 1], device=state.kept.device)

    def places(self, steps: int) -> list[Placement]:
        rows, places = 0, []
        for segments in self._rounds():
            own = slice(rows, rows := rows + sum(segment.frames for segment in segments))
            places.append(self._place(own, torch.tensor(segments, device=self.slots.device).T, steps))
        return places

    def _rounds(self) -> Iterator[list[Segment]]:
        most = self.state.max_frames
        for done in range(0, max(segment.frames for segment in self._whole), most):
            yield [Segment(slot, start + done, min(most, n - done)) for slot, start, n in self._whole if n > done]
