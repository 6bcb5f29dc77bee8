"""Attention over all clips in one launch, with the scores never stored, and the rotation before it."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.triton.arithmetic import PEAK, halves, multiply, scaled_halves
from wdsproc.codecs.kernels.triton.launcher import Launcher, fitted
from wdsproc.codecs.packed import in_blocks


class ClipAttention:
    """A program takes one head of one block of queries. Blocks are counted from their clip's first row."""

    def __init__(self, launch: Launcher, exact: bool, lengths: Sequence[int], window: int | None) -> None:
        self.launch, self.exact, self.window, self.rows = launch, exact, window, sum(lengths)
        sizes = np.array(lengths)
        self.queries = launch.blocks.for_count(max(lengths), launch.blocks.queries)
        clip, first = in_blocks(sizes, self.queries)
        table = np.stack([(np.cumsum(sizes) - sizes)[clip], sizes[clip], first], 1)
        self.table = upload(table.astype(np.int32), launch.device)

    def __call__(self, qkv: Tensor, out: Tensor) -> None:
        _, heads, width = out.shape
        check_shapes(qkv, out, self.rows)
        blocks, padded = self.launch.blocks, fitted(width, 1 << 16)
        self.launch(
            attend,
            (len(self.table), heads),
            *(qkv, self.table, out, heads, width, self.window or 0, width**-0.5),
            WINDOWED=bool(self.window),
            EXACT=self.exact,
            QUERIES=self.queries,
            KEYS=blocks.keys if padded <= 64 else blocks.keys // 4,
            WIDTH=padded,
            num_warps=4,
            num_stages=2,
        )


def rotate(launch: Launcher, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    rows, _, heads, width = qkv.shape
    _check(qkv, (rows, 3, heads, width))
    for each in (cos, sin):
        _check(each, (rows, width // 2))
    half = fitted(width // 2, 1 << 16)
    size = launch.blocks.for_count(rows, max(launch.blocks.values // half, 1))
    launch(
        turn,
        (triton.cdiv(rows, size), 2 * heads),
        qkv,
        cos,
        sin,
        rows,
        heads,
        width // 2,
        ROWS=size,
        HALF=half,
    )


def check_shapes(qkv: Tensor, out: Tensor, rows: int) -> None:
    """A kernel trusts its pointers, so the wrong arguments of an `Attention` have to stop here."""
    _check(qkv, (rows, 3, *out.shape[1:]))
    _check(out, (rows, *out.shape[1:]))


def _check(x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape or x.dtype != torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 {list(shape)}, got {x.dtype} {list(x.shape)}")


@triton.jit(do_not_specialize=["heads", "window"])
def attend(
    qkv: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    heads: int,
    width: int,
    window: int,
    temperature: float,
    WINDOWED: tl.constexpr,
    EXACT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`table` is `[blocks, 3]`: the clip's first row, its length, and the block's first row within it."""
    table += 3 * tl.program_id(0)
    start, length, first = tl.load(table).to(tl.int64), tl.load(table + 1), tl.load(table + 2)
    column = tl.arange(0, WIDTH)[None, :]
    part, wanted = heads * width, column < width
    qkv += start * 3 * part + tl.program_id(1) * width
    query = tl.minimum(first + tl.arange(0, QUERIES), length - 1)[:, None]
    q, q_low, q_undo = scaled_halves(tl.load(qkv + query.to(tl.int64) * 3 * part + column, wanted, 0.0), 1)
    q_undo = (q_undo * temperature)[:, None]
    first_key, stop = 0, length
    if WINDOWED:
        first_key, stop = tl.maximum(first + 1 - window, 0), tl.minimum(first + QUERIES, length)

    # The lowest finite number, as a row may see no key of the first blocks.
    peak = tl.full([QUERIES], -3.4e38, tl.float32)
    weight, total = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
    for at in range(first_key, stop, KEYS):
        key = at + tl.arange(0, KEYS)
        rows = qkv + tl.minimum(key, stop - 1)[:, None].to(tl.int64) * 3 * part + column
        k, k_low, k_undo = scaled_halves(tl.load(rows + part, wanted, 0.0), 1)
        scores = multiply(q, q_low, tl.trans(k), tl.trans(k_low), EXACT) * q_undo * k_undo[None, :]
        seen = key[None, :] < stop
        if WINDOWED:
            seen = (key[None, :] <= query) & (key[None, :] > query - window)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]) * PEAK, tl.exp(peak - higher)
        p, p_low = halves(shares)
        v, v_low, v_undo = scaled_halves(tl.load(rows + 2 * part, wanted, 0.0), 0)
        total = total * fade[:, None] + multiply(p, p_low, v, v_low, EXACT) * v_undo[None, :]
        weight, peak = weight * fade + tl.sum(shares, 1), higher

    out += (start + query) * part + tl.program_id(1) * width + column
    tl.store(out, total / weight[:, None], wanted & (first + tl.arange(0, QUERIES) < length)[:, None])


@triton.jit(do_not_specialize=["rows", "heads"])
def turn(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: int,
    heads: int,
    half: int,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """The second axis of the grid runs over the heads of the queries, and on over those of the keys."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, HALF)[None, :]
    live = (row < rows) & (column < half)
    c, s = tl.load(cos + row * half + column, live), tl.load(sin + row * half + column, live)
    qkv += (row * 3 * heads + tl.program_id(1)) * 2 * half + column
    first, second = tl.load(qkv, live), tl.load(qkv + half, live)
    tl.store(qkv, first * c - second * s, live)
    tl.store(qkv + half, second * c + first * s, live)
