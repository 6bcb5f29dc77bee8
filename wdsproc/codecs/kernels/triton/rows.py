"""A layer's input where it lies: a table of the rows' addresses stands for a copy of the rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.runs import ZERO_ROW, Runs
from wdsproc.codecs.kernels.triton.launcher import Launcher, fit_side

_FLOAT_BYTES = 4
_VECTOR_FLOATS = 4  # A thread can load so many floats at once, if they are aligned.
_MAX_COPIED_COLUMNS = 128


class Rows(NamedTuple):
    """A `[rows, channels]` input, which need not lie in one tensor.

    Attributes:
        base: A tensor with the input's channels. Without a table, `base` is the input.
        table: The int64 `[rows]` offsets. Row `i` begins `table[i]` floats after the start of `base`.
        tiles: The other tensors into which the table points, kept alive until the kernel is launched.
    """

    base: Tensor
    table: Tensor | None = None
    tiles: tuple[Tensor, ...] = ()

    @property
    def length(self) -> int:
        if self.table is None:
            return len(self.base)
        return len(self.table)

    def narrow(self, first: int, count: int) -> "Rows":
        """Return `count` rows from the row `first` on, without copying them."""
        if self.table is None:
            return Rows(self.base[first : first + count])
        return self._replace(table=self.table[first : first + count])


class RowsLayer(ABC):
    """A layer that can read its input through a table."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward_rows(Rows(x))

    @abstractmethod
    def forward_rows(self, x: Rows) -> Tensor:
        """Map `[rows, channels]` to `[output rows, width]`."""


class FunctionLayer(RowsLayer):
    """Makes one layer of a function that launches several kernels."""

    def __init__(self, function: Callable[[Rows], Tensor]) -> None:
        self.function = function

    def forward_rows(self, x: Rows) -> Tensor:
        return self.function(x)


def find_alignment(*inputs: Rows | None) -> int:
    """Return a kernel's `ALIGNMENT`: 4 if each row that these inputs' tables name begins on 16 bytes, else 1.

    Such rows can be read 4 floats at a time.
    """
    for rows in inputs:
        if rows is None or rows.table is None:
            continue
        if rows.base.shape[1] % _VECTOR_FLOATS:
            return 1
        for tensor in (rows.base, *rows.tiles):
            if tensor.data_ptr() % (_VECTOR_FLOATS * _FLOAT_BYTES):
                return 1
    return _VECTOR_FLOATS


def require_rows(x: Tensor, channels: int) -> Tensor:
    """Return `x` in contiguous memory, or raise ValueError if it is not float32 `[rows, channels]`.

    A kernel trusts its pointers, so a wrong shape or type has to stop here.
    """
    if x.ndim != 2 or x.shape[1] != channels or x.dtype != torch.float32:
        raise ValueError(f"expected float32 [rows, {channels}], got {x.dtype} {list(x.shape)}")
    return x.contiguous()


def unpack_optional_rows(rows: Rows | None, channels: int) -> tuple[Tensor | None, Tensor | None]:
    """Return the checked base and the table as a kernel takes them. Without rows, both are None."""
    if rows is None:
        return None, None
    return require_rows(rows.base, channels), rows.table


def count_output_rows(x: Rows, reach: int, stride: int = 1, add: Rows | None = None) -> int:
    """Count the rows that an unpadded convolution makes, if each output takes `reach` rows of `x`.

    Raise ValueError if there are none, or if the rows to `add` are not as many.
    """
    rows = (x.length - reach) // stride + 1
    if rows < 1 or (add and add.length != rows):
        raise ValueError(f"{x.length} rows give {rows}, to add to {add.length if add else 'none'}")
    return rows


def build_table(runs: Runs, launcher: Launcher) -> Rows:
    """Turn runs into `Rows` with a table. The base is a row of zeros, so that padding has the offset 0."""
    channels = runs.any_tile.shape[1]
    tiles = {number: require_rows(tile, channels) for number, tile in runs.tiles.items()}
    zero_row = runs.any_tile.new_zeros(1, channels)
    tile_offsets = np.zeros(max(tiles) + 1, np.int64)
    for number, tile in tiles.items():
        tile_offsets[number] = (tile.data_ptr() - zero_row.data_ptr()) // _FLOAT_BYTES

    # The host describes only the runs, and the device works out the offset of each row.
    first_rows = np.cumsum(runs.counts) - runs.counts
    run_offsets = np.where(runs.offsets == ZERO_ROW, 0, tile_offsets[runs.sources] + runs.offsets * channels)
    run_table = upload(np.stack([first_rows, run_offsets - first_rows * channels]), launcher.device)
    rows = int(runs.counts.sum())
    table = run_table.new_empty(rows)
    block_rows = launcher.sizes.choose_side(rows, launcher.sizes.values)
    grid = (triton.cdiv(rows, block_rows),)
    launcher.launch(locate_rows, grid, run_table, len(first_rows), channels, table, rows, ROWS=block_rows)
    return Rows(base=zero_row, table=table, tiles=tuple(tiles.values()))


def copy_to_tensor(x: Rows, launcher: Launcher) -> Tensor:
    """Copy the rows that a table names into one `[rows, channels]` tensor."""
    rows = x.length
    channels = x.base.shape[1]
    out = x.base.new_empty(rows, channels)
    columns = 1 if channels == 1 else fit_side(channels, _MAX_COPIED_COLUMNS)
    block_rows = launcher.sizes.choose_side(rows, launcher.sizes.values // columns)
    grid = (triton.cdiv(rows, block_rows), triton.cdiv(channels, columns))
    launcher.launch(copy_rows, grid, x.base, x.table, out, rows, channels, ROWS=block_rows, COLUMNS=columns)
    return out


@triton.jit(do_not_specialize=["runs", "channels", "rows"])
def locate_rows(
    run_table: tl.tensor, runs: int, channels: int, table: tl.tensor, rows: int, ROWS: tl.constexpr
) -> None:
    """Fill the `[rows]` table of a `Rows`. One program finds the offsets of `ROWS` rows.

    `run_table` is `[2, runs]`. It has each run's first row, and then the offset at which row 0 would lie if
    the run reached back that far.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)  # `[ROWS]`
    # A binary search finds each row's run, which is the last that begins at the row or before it.
    run = tl.zeros([ROWS], tl.int32)
    candidates = runs
    while candidates > 1:
        middle = run + candidates // 2
        run = tl.where(tl.load(run_table + middle) <= row, middle, run)
        candidates -= candidates // 2
    destination = table + row
    offset = tl.load(run_table + runs + run) + row * channels  # `[ROWS]`
    tl.store(destination, offset, row < rows)


@triton.jit(do_not_specialize=["rows"])
def copy_rows(
    base: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,  # `[rows, channels]`
    rows: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy the rows that a table names. One program copies a `[ROWS, COLUMNS]` block."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]  # `[ROWS, 1]`
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
    mask = (row < rows) & (column < channels)
    offset = tl.load(table + row, row < rows)  # `[ROWS, 1]`
    values = tl.load(base + offset + column, mask)  # `[ROWS, COLUMNS]`
    tl.store(out + row * channels + column, values, mask)
