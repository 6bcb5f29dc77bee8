"""Attention over whole clips, with the keys and values scaled and split once, in a pass of their own.

The plain kernel splits them again for each block of queries, which takes more of its time than the softmax.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.triton.arithmetic import LOG2_E, PEAK, halves, multiply, scaled_halves
from wdsproc.codecs.kernels.triton.attention import check_shapes
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fitted
from wdsproc.codecs.packed import in_blocks


class SplitAttention:
    """Keys and queries come in blocks, which are counted from their clip's first row."""

    def __init__(self, launch: Launcher, exact: bool, lengths: Sequence[int]) -> None:
        self.launch = launch
        self.exact = exact
        self.lengths = np.array(lengths)
        self.queries = launch.blocks.for_count(max(lengths), launch.blocks.queries)
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, qkv: Tensor, out: Tensor) -> None:
        _, heads, width = out.shape
        check_shapes(qkv, out, int(self.lengths.sum()))
        padded = fitted(width, 1 << 16)
        keys = self.launch.blocks.keys if padded <= 64 else max(self.launch.blocks.keys // 4, 16)
        if keys not in self._tables:
            self._tables[keys] = (self._table(keys, keys), self._table(self.queries, keys))
        key_table, query_table = self._tables[keys]
        split = qkv.new_empty(heads, len(key_table), 4, keys, padded, dtype=torch.float16)
        undo = qkv.new_empty(heads, len(key_table), keys + padded)
        self.launch(
            split_keys,
            (len(key_table), heads),
            *(qkv, key_table, split, undo, heads, width),
            KEYS=keys,
            WIDTH=padded,
        )
        self.launch(
            attend_to_split,
            (len(query_table), heads),
            *(qkv, query_table, split, undo, out, len(key_table), heads, width, width**-0.5 * LOG2_E.value),
            EXACT=self.exact,
            QUERIES=self.queries,
            KEYS=keys,
            WIDTH=padded,
            num_warps=4,
            num_stages=2,
            maxnreg=ALL_REGISTERS,
        )

    def _table(self, size: int, keys: int) -> Tensor:
        """Describe each block of `size` rows, in `[blocks, 4]`.

        That is its clip's first row, length and first block of keys, and its own first row within the clip.
        """
        lengths = self.lengths
        clip, first = in_blocks(lengths, size)
        key_blocks = -(-lengths // keys)
        of_clips = np.stack([np.cumsum(lengths) - lengths, lengths, np.cumsum(key_blocks) - key_blocks], 1)
        return upload(np.column_stack([of_clips[clip], first]).astype(np.int32), self.launch.device)


@triton.jit(do_not_specialize=["heads"])
def split_keys(
    qkv: tl.tensor,
    table: tl.tensor,
    split: tl.tensor,
    undo: tl.tensor,
    heads: int,
    width: int,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For one block of one head, store the halves of its keys and values, and what undoes their scales."""
    table += 4 * tl.program_id(0)
    key = tl.arange(0, KEYS)
    column = tl.arange(0, WIDTH)
    row = tl.load(table).to(tl.int64) + tl.minimum(tl.load(table + 3) + key, tl.load(table + 1) - 1)
    part = heads * width
    qkv += row[:, None] * 3 * part + tl.program_id(1) * width + column[None, :]
    k, k_low, k_undo = scaled_halves(tl.load(qkv + part, column[None, :] < width, 0.0), 1)
    v, v_low, v_undo = scaled_halves(tl.load(qkv + 2 * part, column[None, :] < width, 0.0), 0)

    block = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    split += block * 4 * KEYS * WIDTH + key[:, None] * WIDTH + column[None, :]
    tl.store(split, k)
    tl.store(split + KEYS * WIDTH, k_low)
    tl.store(split + 2 * KEYS * WIDTH, v)
    tl.store(split + 3 * KEYS * WIDTH, v_low)
    undo += block * (KEYS + WIDTH)
    tl.store(undo + key, k_undo)
    tl.store(undo + KEYS + column, v_undo)


@triton.jit(do_not_specialize=["key_blocks", "heads"])
def attend_to_split(
    qkv: tl.tensor,
    table: tl.tensor,
    split: tl.tensor,
    undo: tl.tensor,
    out: tl.tensor,
    key_blocks: int,
    heads: int,
    width: int,
    temperature: float,
    EXACT: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`temperature` makes the scores exponents of 2."""
    table += 4 * tl.program_id(0)
    length = tl.load(table + 1)
    query = tl.load(table + 3) + tl.arange(0, QUERIES)
    row = (tl.load(table).to(tl.int64) + tl.minimum(query, length - 1))[:, None]
    key = tl.arange(0, KEYS)
    column = tl.arange(0, WIDTH)[None, :]
    in_row = tl.program_id(1) * width + column
    q, q_low, q_undo = scaled_halves(tl.load(qkv + row * 3 * heads * width + in_row, column < width, 0.0), 1)
    q_undo = (q_undo * temperature)[:, None]
    first_block = tl.program_id(1).to(tl.int64) * key_blocks + tl.load(table + 2)
    split += first_block * 4 * KEYS * WIDTH
    undo += first_block * (KEYS + WIDTH)
    in_block = key[:, None] * WIDTH + column

    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    weight = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, WIDTH], tl.float32)
    for at in range(0, length, KEYS):
        k = tl.trans(tl.load(split + in_block))
        k_low = tl.trans(tl.load(split + KEYS * WIDTH + in_block))
        scores = multiply(q, q_low, k, k_low, EXACT) * q_undo * tl.load(undo + key)[None, :]
        scores = tl.where(key[None, :] < length - at, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares = tl.exp2(scores - higher[:, None]) * PEAK
        fade = tl.exp2(peak - higher)
        p, p_low = halves(shares)
        v = tl.load(split + 2 * KEYS * WIDTH + in_block)
        v_low = tl.load(split + 3 * KEYS * WIDTH + in_block)
        total = total * fade[:, None] + multiply(p, p_low, v, v_low, EXACT) * tl.load(undo + KEYS + column)
        weight = weight * fade + tl.sum(shares, 1)
        peak = higher
        split += 4 * KEYS * WIDTH
        undo += KEYS + WIDTH

    wanted = (query < length)[:, None] & (column < width)
    tl.store(out + row * heads * width + in_row, total / weight[:, None], wanted)
