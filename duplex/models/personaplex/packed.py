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


class PackedCursor(Cursor):
    """Lays out the frames of `segments`. `order` gives each row's index among those frames, taken end to end.

    A stream's ring of keys has room for `state.max_frames` new frames, so attention alone works in rounds of that
    many. Rows are sorted by round, which makes each round one slice of the batch.
    """

    def __init__(self, state: CodecState, segments: Sequence[Segment]) -> None:
        self._segments = segments
        slots, starts, counts = np.array(segments).T
        owners = np.repeat(np.arange(len(segments)), counts)
        ends = np.cumsum(counts)
        offsets = np.arange(ends[-1]) - (ends - counts)[owners]  # of each frame in its segment

        self.order = np.argsort(offsets // state.max_frames, kind="stable")
        self.rows = np.argsort(self.order)  # the inverse: each frame's row
        previous = np.where(offsets > 0, np.roll(self.rows, 1), -1)
        by_row = np.stack([slots[owners], starts[owners] + offsets, previous])[:, self.order]
        row_slots, row_frames, self._previous = torch.as_tensor(by_row, device=state.kept.device)
        self._last_rows = torch.as_tensor(self.rows[ends - 1], device=state.kept.device)
        super().__init__(state, row_slots, row_frames)

    def carry(self) -> Carry:
        return PackedCarry(self.state.kept[self.slots], self.frames == 0, self._previous)

    def keep(self, carry: Carry) -> None:
        self.state.kept[self.slots[self._last_rows]] = carry.kept()[self._last_rows]

    def places(self, steps: int) -> list[Placement]:
        rows, places = 0, []
        for segments in self._rounds():
            slots, starts, counts = torch.tensor(segments, device=self.slots.device).T
            own = slice(rows, rows := rows + sum(segment.frames for segment in segments))
            positions, cache_slots = self.state.locate(self.slots[own], self.frames[own], steps)
            tables, spans = self.state.describe(slots, starts, counts * STEPS)
            # Even the shortest round takes the prefill kernel: any other would be compiled in the middle of a call.
            longest = max(PAGE, *(segment.frames * STEPS for segment in segments))
            places.append(Placement(positions, cache_slots, tables, spans, longest))
        return places

    def _rounds(self) -> Iterator[list[Segment]]:
        most = self.state.max_frames
        for done in range(0, max(segment.frames for segment in self._segments), most):
            yield [Segment(slot, start + done, min(most, n - done)) for slot, start, n in self._segments if n > done]
