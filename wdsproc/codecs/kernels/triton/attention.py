"""Attention over all clips in one launch, with the scores never stored, and the rotation before it."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.triton.arithmetic import (
    UNIT_SCALE,
    multiply_halves,
    scale_and_split,
    split_halves,
)
from wdsproc.codecs.kernels.triton.launcher import Launcher, fit_side
from wdsproc.codecs.packed import cut_into_blocks

ANY_HEAD_WIDTH = 1 << 16
"""A block always holds a whole head, so this limit on its side is never reached."""
MAX_NARROW_HEAD_WIDTH = 64
"""Wider heads get smaller blocks of keys."""


class ClipAttention:
    """An `Attention` on the kernel `attend`. Blocks of queries are counted from their clip's first row."""

    def __init__(self, launcher: Launcher, exact: bool, lengths: Sequence[int], window: int | None) -> None:
        self.launcher = launcher
        self.exact = exact
        self.window = window
        self.rows = sum(lengths)
        self.block_queries = launcher.sizes.choose_side(max(lengths), launcher.sizes.queries)
        clip_lengths = np.array(lengths)
        clip_starts = np.cumsum(clip_lengths) - clip_lengths
        clip_of_block, first_query = cut_into_blocks(clip_lengths, self.block_queries)
        block_table = np.stack([clip_starts[clip_of_block], clip_lengths[clip_of_block], first_query], 1)
        self.block_table = upload(block_table.astype(np.int32), launcher.device)

    def __call__(self, qkv: Tensor, out: Tensor) -> None:
        """Attend over `[rows, 3, heads, width]`, and write into `[rows, heads, width]`."""
        self.attend(qkv, None, out, max_left=0)

    def attend(self, qkv: Tensor, distance_scores: Tensor | None, out: Tensor, max_left: int) -> None:
        """Do the same, and with `[rows, heads, distances]` scores do it as a `RelativeAttention`."""
        _, heads, width = out.shape
        check_attention_shapes(qkv, out, self.rows)
        distances = 0
        if distance_scores is not None:
            distances = distance_scores.shape[-1]
            _check_shape(distance_scores, (self.rows, heads, distances))
        padded_width = fit_side(width, ANY_HEAD_WIDTH)
        block_keys = self.launcher.sizes.keys
        if padded_width > MAX_NARROW_HEAD_WIDTH:
            block_keys //= 4
        elif distance_scores is not None:  # Each score's address takes registers too.
            block_keys //= 2
        self.launcher.launch(
            attend,
            (len(self.block_table), heads),
            qkv,
            self.block_table,
            distance_scores,
            out,
            heads,
            width,
            self.window or 0,
            distances,
            max_left,
            width**-0.5,
            RELATIVE=distance_scores is not None,
            WINDOWED=bool(self.window),
            EXACT=self.exact,
            QUERIES=self.block_queries,
            KEYS=block_keys,
            WIDTH=padded_width,
            num_warps=4,
            num_stages=2,
        )


def rotate(launcher: Launcher, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotate the queries and keys of `[rows, 3, heads, width]` in place, by `[rows, width / 2]` angles."""
    rows, _, heads, width = qkv.shape
    half_width = width // 2
    _check_shape(qkv, (rows, 3, heads, width))
    _check_shape(cos, (rows, half_width))
    _check_shape(sin, (rows, half_width))
    columns = fit_side(half_width, ANY_HEAD_WIDTH)
    block_rows = launcher.sizes.choose_side(rows, max(launcher.sizes.values // columns, 1))
    grid = (triton.cdiv(rows, block_rows), 2 * heads)
    launcher.launch(
        rotate_heads, grid, qkv, cos, sin, rows, heads, half_width, ROWS=block_rows, COLUMNS=columns
    )


def check_attention_shapes(qkv: Tensor, out: Tensor, rows: int) -> None:
    """Raise ValueError for the wrong arguments of an `Attention`, because a kernel trusts its pointers."""
    _check_shape(qkv, (rows, 3, *out.shape[1:]))
    _check_shape(out, (rows, *out.shape[1:]))


def _check_shape(x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape or x.dtype != torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 {list(shape)}, got {x.dtype} {list(x.shape)}")


@triton.jit(do_not_specialize=["heads", "window", "distances", "max_left"])
def attend(
    qkv: tl.tensor,  # `[rows, 3, heads, width]`
    block_table: tl.tensor,  # `[blocks, 3]`: the clip's first row, its length, and the first query within it
    distance_scores: tl.tensor,  # `[rows, heads, distances]`, with `RELATIVE`
    out: tl.tensor,  # `[rows, heads, width]`
    heads: int,
    width: int,
    window: int,
    distances: int,
    max_left: int,
    score_scale: float,
    RELATIVE: tl.constexpr,
    WINDOWED: tl.constexpr,
    EXACT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Compute attention. One program makes the `[QUERIES, WIDTH]` outputs of one head for one block.

    It passes over the keys `KEYS` at a time, with a running softmax: whenever a query's highest score rises,
    that query's sums so far are scaled down to match.
    """
    block_table += 3 * tl.program_id(0)
    clip_start = tl.load(block_table).to(tl.int64)
    clip_length = tl.load(block_table + 1)
    first_query = tl.load(block_table + 2)
    column = tl.arange(0, WIDTH)[None, :]  # `[1, WIDTH]`
    all_heads = heads * width
    column_mask = column < width
    qkv += clip_start * 3 * all_heads + tl.program_id(1) * width
    query = tl.minimum(first_query + tl.arange(0, QUERIES), clip_length - 1)[:, None]  # `[QUERIES, 1]`
    q = tl.load(qkv + query.to(tl.int64) * 3 * all_heads + column, column_mask, 0.0)  # `[QUERIES, WIDTH]`
    q_high, q_low, q_unscale = scale_and_split(q, 1)
    q_factor = (q_unscale * score_scale)[:, None]
    if RELATIVE:
        distance_scores += ((clip_start + query) * heads + tl.program_id(1)) * distances  # `[QUERIES, 1]`
    key_start = 0
    key_stop = clip_length
    if WINDOWED:
        key_start = tl.maximum(first_query + 1 - window, 0)
        key_stop = tl.minimum(first_query + QUERIES, clip_length)

    # The maximum starts as the lowest finite number, because a query may see no key of the first blocks.
    max_score = tl.full([QUERIES], -3.4e38, tl.float32)
    share_sum = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, WIDTH], tl.float32)
    for first_key in range(key_start, key_stop, KEYS):
        key = first_key + tl.arange(0, KEYS)  # `[KEYS]`
        key_rows = qkv + tl.minimum(key, key_stop - 1)[:, None].to(tl.int64) * 3 * all_heads + column
        k = tl.load(key_rows + all_heads, column_mask, 0.0)  # `[KEYS, WIDTH]`
        k_high, k_low, k_unscale = scale_and_split(k, 1)
        scores = multiply_halves(q_high, q_low, tl.trans(k_high), tl.trans(k_low), EXACT)  # `[QUERIES, KEYS]`
        scores = scores * q_factor * k_unscale[None, :]
        if RELATIVE:
            distance = tl.minimum(tl.maximum(key[None, :] - query + max_left, 0), distances - 1)
            scores += tl.load(distance_scores + distance)
        visible = key[None, :] < key_stop
        if WINDOWED:
            visible = (key[None, :] <= query) & (key[None, :] > query - window)
        scores = tl.where(visible, scores, float("-inf"))

        # `UNIT_SCALE` is in both the total and the sum of the shares, so the last division removes it.
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        shares = tl.exp(scores - new_max_score[:, None]) * UNIT_SCALE  # `[QUERIES, KEYS]`
        rescale = tl.exp(max_score - new_max_score)  # `[QUERIES]`
        shares_high, shares_low = split_halves(shares)
        v = tl.load(key_rows + 2 * all_heads, column_mask, 0.0)  # `[KEYS, WIDTH]`
        v_high, v_low, v_unscale = scale_and_split(v, 0)  # The sum runs over the keys, so columns are scaled.
        total *= rescale[:, None]
        total += multiply_halves(shares_high, shares_low, v_high, v_low, EXACT) * v_unscale[None, :]
        share_sum = share_sum * rescale + tl.sum(shares, 1)
        max_score = new_max_score

    out += (clip_start + query) * all_heads + tl.program_id(1) * width + column
    attended = total / share_sum[:, None]
    query_mask = first_query + tl.arange(0, QUERIES) < clip_length
    tl.store(out, attended, column_mask & query_mask[:, None])


@triton.jit(do_not_specialize=["rows", "heads"])
def rotate_heads(
    qkv: tl.tensor,  # `[rows, 3, heads, 2 * half_width]`
    cos: tl.tensor,  # `[rows, half_width]`
    sin: tl.tensor,  # `[rows, half_width]`
    rows: int,
    heads: int,
    half_width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply the rotary embedding in place. One program rotates `ROWS` rows of one head.

    The second axis of the grid runs over the heads of the queries, and on over the heads of the keys.
    """
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]  # `[ROWS, 1]`
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < half_width)
    cosine = tl.load(cos + row * half_width + column, mask)  # `[ROWS, COLUMNS]`, as are the blocks below
    sine = tl.load(sin + row * half_width + column, mask)
    qkv += (row * 3 * heads + tl.program_id(1)) * 2 * half_width + column
    first_half = tl.load(qkv, mask)
    second_half = tl.load(qkv + half_width, mask)
    tl.store(qkv, first_half * cosine - second_half * sine, mask)
    tl.store(qkv + half_width, second_half * cosine + first_half * sine, mask)
