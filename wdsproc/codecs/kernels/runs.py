"""A layer's input, described and not yet copied.

A run, here, is a stretch of consecutive rows in one of the tiles that the layer before has made. A layer's
input is a list of such runs, with rows of padding between the clips.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.packed import join_tensors

ZERO_ROW = -1
"""A run with this offset is one row of zeros."""


class Runs(NamedTuple):
    """A `[rows, channels]` input whose run `i` is `counts[i]` rows of `tiles[sources[i]]`, from `offsets[i]`.

    Attributes:
        tiles: The `[tile rows, channels]` tensors in which the rows lie, by their numbers.
        sources: The `[runs]` numbers of the runs' tiles.
        offsets: The `[runs]` first rows within those tiles, or `ZERO_ROW`.
        counts: The `[runs]` numbers of rows.
    """

    tiles: Mapping[int, Tensor]
    sources: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_tensor(cls, x: Tensor) -> "Runs":
        """Describe all of `[rows, channels]` as one run."""
        return cls(tiles={0: x}, sources=np.array([0]), offsets=np.array([0]), counts=np.array([len(x)]))

    @property
    def any_tile(self) -> Tensor:
        """Return one of the tiles, which all have the same channels, dtype and device."""
        return next(iter(self.tiles.values()))

    def iterate(self) -> Iterator[tuple[int, int, int]]:
        """Yield each run's source, offset and count."""
        return zip(self.sources.tolist(), self.offsets.tolist(), self.counts.tolist(), strict=True)

    def join(self) -> Tensor:
        """Return the `[rows, channels]` input by joining a slice for each run. It may be a view of a tile."""
        zero_row = self.any_tile.new_zeros(1, self.any_tile.shape[1])
        slices = []
        for source, offset, count in self.iterate():
            if offset == ZERO_ROW:
                slices.append(zero_row)
            else:
                slices.append(self.tiles[source][offset : offset + count])
        return join_tensors(slices)

    def gather(self) -> Tensor:
        """Return the `[rows, channels]` input by indexing, in a few calls however many runs there are."""
        device = self.any_tile.device
        run_stops = np.cumsum(self.counts)
        run_starts = run_stops - self.counts

        # A row's number plus its run's shift is the row's number within its tile.
        shifts = np.maximum(self.offsets, 0) - run_starts
        device_stops, device_shifts = upload(np.stack([run_stops, shifts]), device)
        index = torch.arange(int(run_stops[-1]), device=device)
        index += device_shifts.index_select(0, torch.searchsorted(device_stops, index, right=True))

        # Consecutive runs from one tile are copied in one call.
        out = self.any_tile.new_empty(len(index), self.any_tile.shape[1])
        tile_changes = np.flatnonzero(np.diff(self.sources)) + 1
        for first_run, stop_run in pairwise([0, *tile_changes, len(run_stops)]):
            tile = self.tiles[int(self.sources[first_run])]
            rows = slice(int(run_starts[first_run]), int(run_stops[stop_run - 1]))
            torch.index_select(tile, 0, index[rows], out=out[rows])

        zero_rows = run_starts[self.offsets == ZERO_ROW]
        if len(zero_rows):
            out.index_fill_(0, upload(zero_rows, device), 0)
        return out
