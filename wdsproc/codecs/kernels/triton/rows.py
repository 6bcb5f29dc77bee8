"""A layer's input where it lies: a table of its rows' addresses stands for a copy of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.runs import ZEROS, Runs
from wdsproc.codecs.kernels.triton.launcher import Launcher, fitted


class Rows(NamedTuple):
    """Row `i` begins `table[i]` floats after `base`, or without a table is `base[i]`.

    A table can point into other tensors than `base`. They are `held` until the kernel is launched.
    """

    base: Tensor
    table: Tensor | None = None
    held: tuple[Tensor, ...] = ()

    @property
    def length(self) -> int:
        return len(self.base if self.table is None else self.table)

    def part(self, first: int, count: int) -> "Rows":
        if self.table is None:
            return Rows(self.base[first : first + count])
        return self._replace(table=self.table[first : first + count])


class RowsKernel(ABC):
    """What can read its input through a table."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.on_rows(Rows(x))

    @abstractmethod
    def on_rows(self, x: Rows) -> Tensor: ...


class OnRows(RowsKernel):
    """Several launches as one layer, the first of which read their input through a table."""

    def __init__(self, run: Callable[[Rows], Tensor]) -> None:
        self.run = run

    def on_rows(self, x: Rows) -> Tensor:
        return self.run(x)


def aligned_rows(rows: Rows) -> bool:
    """Whether each row that a table names begins on 16 bytes, so that it can be read 4 floats at a time."""
    if rows.table is None:
        return True
    return rows.base.shape[1] % 4 == 0 and all(x.data_ptr() % 16 == 0 for x in (rows.base, *rows.held))


def checked_rows(x: Tensor, channels: int) -> Tensor:
    """A kernel trusts its pointers, so a wrong shape or type has to stop here."""
    if x.ndim != 2 or x.shape[1] != channels or x.dtype != torch.float32:
        raise ValueError(f"expected float32 [rows, {channels}], got {x.dtype} {list(x.shape)}")
    return x.contiguous()


def output_rows(x: Rows, span: int, stride: int = 1, add: Rows | None = None) -> int:
    """Count the rows that an unpadded convolution makes, if each output takes `span` rows of `x`.

    Raise ValueError if there are none, or if the rows to `add` are not as many.
    """
    rows = (x.length - span) // stride + 1
    if rows < 1 or (add and add.length != rows):
        raise ValueError(f"{x.length} rows give {rows}, to add to {add.length if add else 'none'}")
    return rows


def located(runs: Runs, launch: Launcher) -> Rows:
    channels = runs.any_tile.shape[1]
    tiles = {number: checked_rows(tile, channels) for number, tile in runs.tiles.items()}
    zeros = runs.any_tile.new_zeros(1, channels)
    places = np.zeros(max(tiles) + 1, np.int64)
    places[list(tiles)] = [(tile.data_ptr() - zeros.data_ptr()) // 4 for tile in tiles.values()]
    firsts, count = np.cumsum(runs.counts) - runs.counts, int(runs.counts.sum())
    starts = np.where(runs.offsets == ZEROS, 0, places[runs.sources] + runs.offsets * channels)
    described = upload(np.stack([firsts, starts - firsts * channels]), launch.device)
    table, size = described.new_empty(count), launch.blocks.for_count(count, launch.blocks.values)
    launch(
        locate_rows, (triton.cdiv(count, size),), described, len(firsts), channels, table, count, ROWS=size
    )
    return Rows(zeros, table, tuple(tiles.values()))


def copied(rows: Rows, launch: Launcher) -> Tensor:
    count, channels = rows.length, rows.base.shape[1]
    out = rows.base.new_empty(count, channels)
    columns = 1 if channels == 1 else fitted(channels, 128)
    size = launch.blocks.for_count(count, launch.blocks.values // columns)
    grid = (triton.cdiv(count, size), triton.cdiv(channels, columns))
    launch(copy_rows, grid, rows.base, rows.table, out, count, channels, ROWS=size, COLUMNS=columns)
    return out


@triton.jit(do_not_specialize=["runs", "channels", "rows"])
def locate_rows(
    described: tl.tensor, runs: int, channels: int, table: tl.tensor, rows: int, ROWS: tl.constexpr
) -> None:
    """`described` is `[2, runs]`: each run's first row, and where row 0 would lie if the run began there."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    run, left = tl.zeros([ROWS], tl.int32), runs
    while left > 1:
        middle = run + left // 2
        run = tl.where(tl.load(described + middle) <= row, middle, run)
        left -= left // 2
    tl.store(table + row, tl.load(described + runs + run) + row * channels, row < rows)


@triton.jit(do_not_specialize=["rows"])
def copy_rows(
    base: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    rows: int,
    channels: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = (row < rows) & (column < channels)
    values = tl.load(base + tl.load(table + row, row < rows) + column, live)
    tl.store(out + row * channels + column, values, live)
