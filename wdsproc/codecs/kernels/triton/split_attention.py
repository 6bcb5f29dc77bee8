"""Attention over whole clips, with the keys and values scaled and split once, in a pass of their own.

This is the design `split_attention`. The plain kernel splits the keys and values again for each block of
queries, which takes more of its time than the softmax.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.triton.activations import LOG2_E
from wdsproc.codecs.kernels.triton.arithmetic import (
    UNIT_SCALE,
    multiply_halves,
    scale_and_split,
    split_halves,
)
from wdsproc.codecs.kernels.triton.attention import (
    ANY_HEAD_WIDTH,
    MAX_NARROW_HEAD_WIDTH,
    check_attention_shapes,
)
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fit_side
from wdsproc.codecs.packed import cut_into_blocks


class SplitAttention:
    """An `Attention` without a sliding window, on the kernels `split_keys` and `attend_to_split`.

    Keys and queries come in blocks, which are counted from their clip's first row.
    """

    def __init__(self, launcher: Launcher, exact: bool, lengths: Sequence[int]) -> None:
        self.launcher = launcher
        self.exact = exact
        self.lengths = np.array(lengths)
        self.block_queries = launcher.sizes.choose_side(max(lengths), launcher.sizes.queries)
        # The tables of key blocks and of query blocks depend on the keys in a block, and so on the heads.
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, qkv: Tensor, out: Tensor) -> None:
        """Attend over `[rows, 3, heads, width]`, and write into `[rows, heads, width]`."""
        _, heads, width = out.shape
        check_attention_shapes(qkv, out, int(self.lengths.sum()))
        padded_width = fit_side(width, ANY_HEAD_WIDTH)
        block_keys = self.launcher.sizes.keys
        if padded_width > MAX_NARROW_HEAD_WIDTH:
            block_keys = max(block_keys // 4, 16)
        if block_keys not in self._tables:
            self._tables[block_keys] = (
                self._build_table(block_keys, block_keys),
                self._build_table(self.block_queries, block_keys),
            )
        key_table, query_table = self._tables[block_keys]

        key_blocks = len(key_table)
        halves = qkv.new_empty(heads, key_blocks, 4, block_keys, padded_width, dtype=torch.float16)
        unscales = qkv.new_empty(heads, key_blocks, block_keys + padded_width)
        self.launcher.launch(
            split_keys,
            (key_blocks, heads),
            qkv,
            key_table,
            halves,
            unscales,
            heads,
            width,
            KEYS=block_keys,
            WIDTH=padded_width,
        )
        self.launcher.launch(
            attend_to_split,
            (len(query_table), heads),
            qkv,
            query_table,
            halves,
            unscales,
            out,
            key_blocks,
            heads,
            width,
            width**-0.5 * LOG2_E.value,
            EXACT=self.exact,
            QUERIES=self.block_queries,
            KEYS=block_keys,
            WIDTH=padded_width,
            num_warps=4,
            num_stages=2,
            maxnreg=ALL_REGISTERS,
        )

    def _build_table(self, block_rows: int, block_keys: int) -> Tensor:
        """Describe each block of `block_rows` rows, in a `[blocks, 4]` table.

        The columns are the first row, the length and the first key block of the block's clip, and then the
        block's own first row within that clip.
        """
        lengths = self.lengths
        key_blocks = -(-lengths // block_keys)
        clip_starts = np.cumsum(lengths) - lengths
        first_key_blocks = np.cumsum(key_blocks) - key_blocks
        clip_table = np.stack([clip_starts, lengths, first_key_blocks], 1)
        clip_of_block, first_row = cut_into_blocks(lengths, block_rows)
        block_table = np.column_stack([clip_table[clip_of_block], first_row])
        return upload(block_table.astype(np.int32), self.launcher.device)


@triton.jit(do_not_specialize=["heads"])
def split_keys(
    qkv: tl.tensor,  # `[rows, 3, heads, width]`
    block_table: tl.tensor,  # `[key blocks, 4]`, from `_build_table`
    halves: tl.tensor,  # the `[heads, key blocks, 4, KEYS, WIDTH]` output
    unscales: tl.tensor,  # the `[heads, key blocks, KEYS + WIDTH]` output
    heads: int,
    width: int,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Scale and split the keys and values. One program takes one block of `KEYS` rows of one head.

    It stores both halves of the keys, and then both halves of the values. Each key has a scale, and each
    column of the values has one.
    """
    block_table += 4 * tl.program_id(0)
    key = tl.arange(0, KEYS)
    column = tl.arange(0, WIDTH)
    clip_start = tl.load(block_table).to(tl.int64)
    row_in_clip = tl.load(block_table + 3) + key  # `[KEYS]`
    clip_length = tl.load(block_table + 1)
    row = clip_start + tl.minimum(row_in_clip, clip_length - 1)
    all_heads = heads * width
    qkv += row[:, None] * 3 * all_heads + tl.program_id(1) * width + column[None, :]
    k = tl.load(qkv + all_heads, column[None, :] < width, 0.0)  # `[KEYS, WIDTH]`
    k_high, k_low, k_unscale = scale_and_split(k, 1)
    v = tl.load(qkv + 2 * all_heads, column[None, :] < width, 0.0)  # `[KEYS, WIDTH]`
    v_high, v_low, v_unscale = scale_and_split(v, 0)

    block = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    halves += block * 4 * KEYS * WIDTH + key[:, None] * WIDTH + column[None, :]
    tl.store(halves, k_high)
    tl.store(halves + KEYS * WIDTH, k_low)
    tl.store(halves + 2 * KEYS * WIDTH, v_high)
    tl.store(halves + 3 * KEYS * WIDTH, v_low)
    unscales += block * (KEYS + WIDTH)
    tl.store(unscales + key, k_unscale)
    tl.store(unscales + KEYS + column, v_unscale)


@triton.jit(do_not_specialize=["key_blocks", "heads"])
def attend_to_split(
    qkv: tl.tensor,  # `[rows, 3, heads, width]`, of which only the queries are read
    block_table: tl.tensor,  # `[query blocks, 4]`, from `_build_table`
    halves: tl.tensor,  # `[heads, key_blocks, 4, KEYS, WIDTH]`
    unscales: tl.tensor,  # `[heads, key_blocks, KEYS + WIDTH]`
    out: tl.tensor,  # `[rows, heads, width]`
    key_blocks: int,
    heads: int,
    width: int,
    score_scale: float,
    EXACT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Attend to what `split_keys` has stored. One program makes `[QUERIES, WIDTH]` outputs of one head.

    The running softmax is that of `attention.attend`, but `score_scale` makes the scores exponents of 2.
    """
    block_table += 4 * tl.program_id(0)
    clip_length = tl.load(block_table + 1)
    query = tl.load(block_table + 3) + tl.arange(0, QUERIES)  # `[QUERIES]`
    clip_start = tl.load(block_table).to(tl.int64)
    row = (clip_start + tl.minimum(query, clip_length - 1))[:, None]  # `[QUERIES, 1]`
    key = tl.arange(0, KEYS)
    column = tl.arange(0, WIDTH)[None, :]
    column_in_row = tl.program_id(1) * width + column  # `[1, WIDTH]`
    q = tl.load(qkv + row * 3 * heads * width + column_in_row, column < width, 0.0)  # `[QUERIES, WIDTH]`
    q_high, q_low, q_unscale = scale_and_split(q, 1)
    q_factor = (q_unscale * score_scale)[:, None]
    first_block = tl.program_id(1).to(tl.int64) * key_blocks + tl.load(block_table + 2)
    halves += first_block * 4 * KEYS * WIDTH
    unscales += first_block * (KEYS + WIDTH)
    offsets = key[:, None] * WIDTH + column  # `[KEYS, WIDTH]`

    max_score = tl.full([QUERIES], float("-inf"), tl.float32)
    share_sum = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, WIDTH], tl.float32)
    for first_key in range(0, clip_length, KEYS):
        k_high = tl.trans(tl.load(halves + offsets))  # `[WIDTH, KEYS]`
        k_low = tl.trans(tl.load(halves + KEYS * WIDTH + offsets))
        scores = multiply_halves(q_high, q_low, k_high, k_low, EXACT) * q_factor  # `[QUERIES, KEYS]`
        scores *= tl.load(unscales + key)[None, :]
        scores = tl.where(key[None, :] < clip_length - first_key, scores, float("-inf"))

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        shares = tl.exp2(scores - new_max_score[:, None]) * UNIT_SCALE  # `[QUERIES, KEYS]`
        rescale = tl.exp2(max_score - new_max_score)  # `[QUERIES]`
        shares_high, shares_low = split_halves(shares)
        v_high = tl.load(halves + 2 * KEYS * WIDTH + offsets)  # `[KEYS, WIDTH]`
        v_low = tl.load(halves + 3 * KEYS * WIDTH + offsets)
        total *= rescale[:, None]
        weighted_values = multiply_halves(shares_high, shares_low, v_high, v_low, EXACT)
        total += weighted_values * tl.load(unscales + KEYS + column)
        share_sum = share_sum * rescale + tl.sum(shares, 1)
        max_score = new_max_score
        halves += 4 * KEYS * WIDTH
        unscales += KEYS + WIDTH

    mask = (query < clip_length)[:, None] & (column < width)
    destination = out + row * heads * width + column_in_row
    tl.store(destination, total / share_sum[:, None], mask)
