"""SEANet's LSTM with its skip connection, stepped over many clips at once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import Kernels, Lstm, LstmWeights
from wdsproc.codecs.layers.flows import Flow, collect
from wdsproc.codecs.packed import join_tensors

_MAX_STEPS = 1 << 15  # cuDNN refuses sequences of 65,536 steps.
_GATES = 4
_DIRECTION_SUFFIXES = ("", "_reverse")  # These end the keys of torch's LSTM.


class BlockOutput(NamedTuple):
    """What one direction of an LSTM layer has made of one block of steps."""

    direction: int  # This is 0 for forward and 1 for backward.
    rows: Tensor  # `[visits]`, the row of the input to which each output belongs.
    values: Tensor  # [visits, width]


class Schedule:
    """The order in which an LSTM visits the rows of packed clips.

    It goes step by step, and within a step it takes the longest clip first, as in torch's `PackedSequence`.
    The backward direction walks each clip from its own last row, so it sees the clip as if alone. For a clip
    in rows 0 and 1, and another in rows 2, 3 and 4:

        step        0       1       2
        forward     2 0     3 1     4
        backward    4 1     3 0     2

    Attributes:
        batch_sizes: `[steps]`, how many clips have not ended at each step.
        first_visits: `[steps + 1]`, how many rows have been visited before each step.
        orders: `[2, rows]`, the rows in the order of their visits, forward and backward.
        block_bounds: The first step of each block of about `rows_per_block` rows, and then the last step + 1.
    """

    def __init__(self, lengths: Sequence[int], kernels: Kernels, rows_per_block: int) -> None:
        clip_lengths = np.array(lengths)
        ended_clips = np.cumsum(np.bincount(clip_lengths))[:-1]
        self.batch_sizes = len(clip_lengths) - ended_clips
        self.first_visits = np.concatenate([[0], np.cumsum(self.batch_sizes)])
        step_count = len(self.batch_sizes)

        step_of_visit = np.repeat(np.arange(step_count), self.batch_sizes)
        place_in_batch = np.arange(len(step_of_visit)) - self.first_visits[step_of_visit]
        longest_first = np.argsort(-clip_lengths, kind="stable")
        clip_of_visit = longest_first[place_in_batch]

        clip_stops = np.cumsum(clip_lengths)
        clip_starts = clip_stops - clip_lengths
        forward = clip_starts[clip_of_visit] + step_of_visit
        backward = clip_stops[clip_of_visit] - 1 - step_of_visit
        self.orders = upload(np.stack([forward, backward]), kernels.device)

        block_of_step = self.first_visits[:-1] // min(rows_per_block, _MAX_STEPS)
        later_block_starts = np.flatnonzero(np.diff(block_of_step)) + 1
        self.block_bounds = [0, *later_block_starts, step_count]

    def run(self, lstm: Lstm, x: Tensor, width: int, directions: int) -> Iterator[BlockOutput]:
        """Run one layer over `x`, `[rows, channels]`, and yield its outputs a block of steps at a time."""
        clip_count = int(self.batch_sizes[0])
        # The layer updates the hidden state and the cell of each clip in place, from block to block.
        states = x.new_zeros(directions, 2, clip_count, width)
        for first_step, stop_step in pairwise(self.block_bounds):
            visits = slice(int(self.first_visits[first_step]), int(self.first_visits[stop_step]))
            orders = self.orders[:directions, visits]
            outputs = lstm(x, orders, self.batch_sizes[first_step:stop_step], states)
            for direction in range(directions):
                yield BlockOutput(direction=direction, rows=orders[direction], values=outputs[direction])


class SkipLstm:
    """An LSTM of `depth` layers with a skip connection and an ELU after it: `elu(lstm(x) + x)`.

    With two directions, `x` is added to the output of each.
    """

    def __init__(
        self, checkpoint: Checkpoint, name: str, *, width: int, depth: int, directions: int, kernels: Kernels
    ) -> None:
        self.width = width
        self.directions = directions
        self.kernels = kernels
        self.layers = [self._build_layer(checkpoint, name, index) for index in range(depth)]

    def _build_layer(self, checkpoint: Checkpoint, name: str, index: int) -> Lstm:
        """Build one layer, with all its directions, from the tensors of torch's LSTM module `name`."""
        gate_rows = _GATES * self.width
        in_channels = self.width if index == 0 else self.width * self.directions
        weights = []
        for suffix in _DIRECTION_SUFFIXES[: self.directions]:
            layer = f"l{index}{suffix}"
            weights.append(
                LstmWeights(
                    w_in=checkpoint.take(f"{name}.weight_ih_{layer}", gate_rows, in_channels),
                    w_hidden=checkpoint.take(f"{name}.weight_hh_{layer}", gate_rows, self.width),
                    b_in=checkpoint.take(f"{name}.bias_ih_{layer}", gate_rows),
                    b_hidden=checkpoint.take(f"{name}.bias_hh_{layer}", gate_rows),
                )
            )
        return self.kernels.lstm(weights)

    def __call__(self, flow: Flow) -> Flow:
        """Map a flow of `[rows, width]` to a flow of `[rows, directions * width]`."""
        width = self.width
        directions = self.directions
        kernels = self.kernels
        skip = collect(flow, width, kernels)
        schedule = Schedule(flow.lengths, kernels, rows_per_block=kernels.tile_rows(_GATES * width))

        x = skip
        for layer in self.layers[:-1]:
            output = x.new_empty(len(x), directions, width)
            for direction, rows, values in schedule.run(layer, x, width, directions):
                output[:, direction].index_copy_(0, rows, values)
            x = output.flatten(1)

        # The last layer adds onto the skip in place, as an hour of audio takes 0.7 GB in each such array.
        # Every direction but the last needs a copy of its own.
        results = [skip.clone() for _ in range(directions - 1)]
        results.append(skip)
        for direction, rows, values in schedule.run(self.layers[-1], x, width, directions):
            result = results[direction]
            result.index_copy_(0, rows, kernels.activate(result.index_select(0, rows) + values, "elu"))

        def join_directions(first: int, stop: int) -> Tensor:
            return join_tensors([result[first:stop] for result in results], axis=1)

        return Flow(flow.lengths, join_directions, kernels.tile_rows(directions * width))
