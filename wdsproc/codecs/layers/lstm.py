"""SEANet's LSTM with its skip connection, stepped over many clips at once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import Kernels, Lstm, LstmWeights
from wdsproc.codecs.layers.flows import Flow, collect
from wdsproc.codecs.packed import join

_MAX_STEPS = 1 << 15  # cuDNN refuses sequences of 65,536 steps


class Schedule:
    """The order in which to visit rows: step by step, and within a step the longest clip first.

    The backward direction walks each clip from its own last row, so it sees the clip as if alone.
    """

    def __init__(self, lengths: Sequence[int], kernels: Kernels, rows_per_block: int) -> None:
        sizes = np.array(lengths)
        longest_first = np.argsort(-sizes, kind="stable")
        self.batches = len(sizes) - np.cumsum(np.bincount(sizes))[:-1]
        self.row_of_step = np.concatenate([[0], np.cumsum(self.batches)])
        step = np.repeat(np.arange(len(self.batches)), self.batches)
        clip, stops = longest_first[np.arange(len(step)) - self.row_of_step[step]], np.cumsum(sizes)
        self.orders = upload(np.stack([(stops - sizes)[clip] + step, stops[clip] - 1 - step]), kernels.device)
        block_of_step = self.row_of_step[:-1] // min(rows_per_block, _MAX_STEPS)
        self.cuts = [0, *(np.flatnonzero(np.diff(block_of_step)) + 1), len(self.batches)]

    def run(self, lstm: Lstm, x: Tensor, width: int, directions: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """A direction, row numbers and their `[rows, width]` outputs, a block at a time."""
        states = x.new_zeros(directions, 2, int(self.batches[0]), width)
        for first, stop in pairwise(self.cuts):
            orders = self.orders[:directions, int(self.row_of_step[first]) : int(self.row_of_step[stop])]
            outputs = lstm(x, orders, self.batches[first:stop], states)
            yield from zip(range(directions), orders, outputs, strict=True)


class SkipLstm:
    """`elu(lstm(x) + x)`; with two directions, `x` is added to each half."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, width: int, depth: int, directions: int, kernels: Kernels
    ) -> None:
        self.width, self.directions, self.kernels = width, directions, kernels

        def weights(at: str, channels: int) -> LstmWeights:
            return LstmWeights(
                checkpoint.take(f"{name}.weight_ih_{at}", 4 * width, channels),
                checkpoint.take(f"{name}.weight_hh_{at}", 4 * width, width),
                checkpoint.take(f"{name}.bias_ih_{at}", 4 * width),
                checkpoint.take(f"{name}.bias_hh_{at}", 4 * width),
            )

        self.layers = [
            kernels.lstm(
                [
                    weights(at, width * (directions if n else 1))
                    for at in (f"l{n}", f"l{n}_reverse")[:directions]
                ]
            )
            for n in range(depth)
        ]

    def __call__(self, flow: Flow) -> Flow:
        width, directions, kernels = self.width, self.directions, self.kernels
        skip = x = collect(flow, width, kernels)
        schedule = Schedule(flow.lengths, kernels, kernels.tile_rows(4 * width))
        for layer in self.layers[:-1]:
            out = x.new_empty(len(x), directions, width)
            for direction, rows, values in schedule.run(layer, x, width, directions):
                out[:, direction].index_copy_(0, rows, values)
            x = out.flatten(1)
        # The last layer adds onto the skip in place: an hour of audio is 0.7 GB for each such array.
        halves = [*(skip.clone() for _ in range(directions - 1)), skip]
        for direction, rows, values in schedule.run(self.layers[-1], x, width, directions):
            half = halves[direction]
            half.index_copy_(0, rows, kernels.activate(half.index_select(0, rows) + values, "elu"))

        def rows_of(first: int, stop: int) -> Tensor:
            return join([half[first:stop] for half in halves], 1)

        return Flow(flow.lengths, rows_of, kernels.tile_rows(directions * width))
