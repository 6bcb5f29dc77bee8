"""An LSTM layer as one launch a step, for all clips and both directions.

A kernel that stayed on the device for all steps would need a barrier across its grid, which can deadlock
beside another stream.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import LstmWeights
from wdsproc.codecs.kernels.triton.activations import sigmoid, tanh
from wdsproc.codecs.kernels.triton.arithmetic import (
    UNIT_SCALE,
    load_weights,
    multiply_halves,
    split_halves,
    split_weights,
)
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fit_side
from wdsproc.codecs.kernels.triton.product import Product
from wdsproc.codecs.kernels.triton.rows import Rows


class SteppedLstm:
    """An `Lstm` that takes the input products of all steps at once, then launches `lstm_step` for each."""

    def __init__(self, launcher: Launcher, exact: bool, directions: Sequence[LstmWeights]) -> None:
        self.launcher = launcher
        self.exact = exact
        self.width = directions[0].w_hidden.shape[1]
        self.input_products = []
        for direction in directions:
            weight = _interleave_gates(direction.w_in)[:, :, None]
            bias = _interleave_gates(direction.b_in + direction.b_hidden)
            self.input_products.append(Product(launcher, exact, weight, bias))
        self.block_gates = fit_side(4 * self.width, launcher.sizes.gates)
        self.depth = fit_side(self.width, launcher.sizes.depth)
        # The directions stand where `split_weights` expects the groups of a convolution with one tap.
        recurrent = torch.stack([_interleave_gates(direction.w_hidden) for direction in directions])
        recurrent = recurrent.to(launcher.device)[..., None]  # `[directions, 4 * width, width, 1]`
        self.weights, self.scales = split_weights(recurrent, self.block_gates, self.depth)

    def __call__(
        self, x: Tensor, row_orders: Tensor, batch_sizes: np.ndarray, states: Tensor
    ) -> list[Tensor]:
        """Run the steps and return `[rows, width]` for each direction. `base.Lstm` gives the shapes."""
        self._check_shapes(row_orders, batch_sizes, states)
        directions, rows = row_orders.shape
        clips = states.shape[2]
        width = self.width

        input_gates = x.new_empty(directions, rows, 4 * width)
        tables = row_orders * x.shape[1]
        for product, table, gates in zip(self.input_products, tables, input_gates, strict=True):
            product.forward_rows(Rows(x, table), out=gates)

        # `hidden` has the initial state in its first rows, and then the outputs of each step in turn.
        hidden = x.new_empty(directions, clips + rows, width)
        hidden[:, :clips] = states[:, 0]
        batches = batch_sizes.tolist()
        starts = [0, *accumulate(batches, initial=clips)]  # A step reads at one start and writes at the next.

        sizes = self.launcher.sizes
        block_clips = sizes.choose_side(rows // len(batches), sizes.clips)
        gate_blocks = self.weights.shape[1]
        common = (input_gates, self.weights, self.scales, hidden, states, width, rows, clips)
        launches = (
            ((gate_blocks, -(-batch // block_clips), directions), (*common, read_start, write_start, batch))
            for read_start, write_start, batch in zip(starts, starts[1:], batches, strict=False)
        )
        self.launcher.repeat(
            lstm_step,
            launches,
            EXACT=self.exact,
            CLIPS=block_clips,
            GATES=self.block_gates,
            DEPTH=self.depth,
            maxnreg=ALL_REGISTERS,
        )
        last_step_start = starts[-2]
        states[:, 0, : batches[-1]] = hidden[:, last_step_start:]
        return list(hidden[:, clips:])

    def _check_shapes(self, row_orders: Tensor, batch_sizes: np.ndarray, states: Tensor) -> None:
        """Raise ValueError if the arguments do not fit each other, because the kernel trusts its pointers."""
        directions, rows = row_orders.shape
        clips = states.shape[2]
        expected_shape = (len(self.input_products), 2, clips, self.width)
        states_fit = states.shape == expected_shape and states.is_contiguous() and len(states) == directions
        if not states_fit or batch_sizes.sum() != rows or batch_sizes[0] > clips:
            raise ValueError(
                f"the states {list(states.shape)} or the batches do not fit {list(row_orders.shape)}"
            )


def _interleave_gates(weight: Tensor) -> Tensor:
    """Reorder `[4 * width, ...]` so that each hidden unit's four gates lie side by side.

    One program then has all that a hidden unit needs.
    """
    return weight.unflatten(0, (4, -1)).transpose(0, 1).flatten(0, 1)


@triton.jit(do_not_specialize=["rows", "clips", "read_start", "write_start", "batch"])
def lstm_step(
    input_gates: tl.tensor,  # `[directions, rows, 4 * width]`
    weights: tl.tensor,  # the recurrent weights, from `split_weights`
    scales: tl.tensor,  # `[directions, 4 * width]`
    hidden: tl.tensor,  # `[directions, clips + rows, width]`
    states: tl.tensor,  # `[directions, 2, clips, width]`, of which only the cells are used here
    width: int,
    rows: int,
    clips: int,
    read_start: tl.tensor,
    write_start: tl.tensor,
    batch: int,
    EXACT: tl.constexpr,
    CLIPS: tl.constexpr,
    GATES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Take one step, from the `batch` rows of `hidden` at `read_start` to those at `write_start`.

    One program updates `GATES // 4` hidden units of `CLIPS` clips in one direction. The axes of the grid are
    the blocks of gates, the blocks of clips, and the directions.
    """
    direction = tl.program_id(2).to(tl.int64)
    depth_blocks = tl.cdiv(width, DEPTH)
    clip = (tl.program_id(1) * CLIPS + tl.arange(0, CLIPS))[:, None]  # `[CLIPS, 1]`
    hidden += (direction * (clips + rows) + clip) * width
    weights += (direction * tl.num_programs(0) + tl.program_id(0)) * depth_blocks * (2 * GATES * DEPTH)

    total = tl.zeros([CLIPS, GATES], tl.float32)
    for depth_block in range(depth_blocks):
        term = (depth_block * DEPTH + tl.arange(0, DEPTH))[None, :]  # `[1, DEPTH]`
        source = hidden + read_start.to(tl.int64) * width + term
        previous = tl.load(source, (clip < batch) & (term < width), 0.0)  # `[CLIPS, DEPTH]`
        high, low = split_halves(previous * UNIT_SCALE)  # A hidden state is never above 1.
        weights_high, weights_low = load_weights(weights + depth_block * (2 * GATES * DEPTH), GATES, DEPTH)
        # Unscaling each product here keeps the compiler from folding this sum into the tensor cores' own.
        total += multiply_halves(high, low, weights_high, weights_low, EXACT) * (1 / UNIT_SCALE)

    gate = (tl.program_id(0) * GATES + tl.arange(0, GATES))[None, :]  # `[1, GATES]`
    input_gates += (direction * rows + write_start - clips + clip) * 4 * width + gate
    total *= tl.load(scales + direction * 4 * width + gate, gate < 4 * width, 0.0)
    total += tl.load(input_gates, (clip < batch) & (gate < 4 * width), 0.0)

    # A unit's gates are in torch's order: input, forget, candidate, output. Each is `[CLIPS, GATES // 4]`.
    even_gates, odd_gates = tl.split(tl.reshape(total, [CLIPS, GATES // 4, 2, 2]))
    input_gate, candidate = tl.split(even_gates)
    forget_gate, output_gate = tl.split(odd_gates)
    unit = (tl.program_id(0) * (GATES // 4) + tl.arange(0, GATES // 4))[None, :]  # `[1, GATES // 4]`
    mask = (clip < batch) & (unit < width)
    cells = states + ((2 * direction + 1) * clips + clip) * width + unit
    cell = sigmoid(forget_gate) * tl.load(cells, mask, 0.0) + sigmoid(input_gate) * tanh(candidate)
    tl.store(cells, cell, mask)
    destination = hidden + write_start.to(tl.int64) * width + unit
    tl.store(destination, sigmoid(output_gate) * tanh(cell), mask)
