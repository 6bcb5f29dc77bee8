"""Attention with torch's operations, over clips that are packed end to end."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from wdsproc.codecs.devices import upload

# The most queries in one span. On a CPU, the limit applies only where a span needs a mask or a bias.
_CPU_QUERIES = 96
_GPU_QUERIES = 512


class _Span(NamedTuple):
    """The rows that one call of torch's attention covers."""

    queries: slice
    keys: slice
    mask: Tensor | None  # `[queries, keys]`, or None if every query sees every key


class _Spans:
    """The queries cut into spans, each with the range of keys that it can see.

    A CPU does least work with spans that stay inside a clip. A GPU wants few calls, so its spans are
    of one size whatever the clips, and a mask keeps the clips apart.
    """

    def __init__(
        self, lengths: Sequence[int], window: int | None, device: torch.device, on_gpu: bool, has_bias: bool
    ) -> None:
        # Each of these arrays is `[rows]`. A row sees the keys from `key_start` to before `key_stop`.
        clip_stop = np.repeat(np.cumsum(lengths), lengths)
        clip_start = clip_stop - np.repeat(lengths, lengths)
        row = np.arange(len(clip_start))
        if window:
            key_start = np.maximum(clip_start, row + 1 - window)
            key_stop = row + 1
        else:
            key_start = clip_start
            key_stop = clip_stop

        if on_gpu:
            starts_span = row % _GPU_QUERIES == 0
        elif window or has_bias:
            starts_span = (row - clip_start) % _CPU_QUERIES == 0
        else:
            starts_span = row == clip_start
        span_bounds = [*np.flatnonzero(starts_span).tolist(), len(row)]

        device_row, device_key_start, device_key_stop = upload(np.stack([row, key_start, key_stop]), device)
        self.spans: list[_Span] = []
        for first, stop in pairwise(span_bounds):
            last = stop - 1
            queries = slice(first, stop)
            keys = slice(int(key_start[first]), int(key_stop[last]))
            mask = None
            if key_start[first] < key_start[last] or key_stop[first] < key_stop[last]:
                key = device_row[keys]
                mask = (key >= device_key_start[queries, None]) & (key < device_key_stop[queries, None])
            self.spans.append(_Span(queries=queries, keys=keys, mask=mask))


class SpanAttention(_Spans):
    """An `Attention` that calls torch's once for each span."""

    def __init__(
        self, lengths: Sequence[int], window: int | None, device: torch.device, on_gpu: bool
    ) -> None:
        super().__init__(lengths, window, device, on_gpu, has_bias=False)

    def __call__(self, qkv: Tensor, out: Tensor) -> None:
        """Attend over `[rows, 3, heads, head_width]`, and write into `[rows, heads, head_width]`."""
        query, key, value = qkv.permute(1, 2, 0, 3)[:, None]  # each `[1, heads, rows, head_width]`
        for queries, keys, mask in self.spans:
            attended = scaled_dot_product_attention(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], mask
            )
            out[queries] = attended[0].transpose(0, 1)


class RelativeSpanAttention(_Spans):
    """A `RelativeAttention` that holds only one span's bias at a time, and never a whole clip's."""

    def __init__(self, lengths: Sequence[int], max_left: int, device: torch.device, on_gpu: bool) -> None:
        super().__init__(lengths, None, device, on_gpu, has_bias=True)
        self.max_left = max_left

    def __call__(self, qkv: Tensor, distance_scores: Tensor, out: Tensor) -> None:
        rows, heads, distances = distance_scores.shape
        query, key, value = qkv.permute(1, 2, 0, 3)[:, None]  # each `[1, heads, rows, head_width]`
        row = torch.arange(rows, device=qkv.device)
        for queries, keys, mask in self.spans:
            distance = (row[keys] - row[queries, None] + self.max_left).clamp_(0, distances - 1)
            scores_by_head = distance_scores[queries].transpose(0, 1)
            bias = scores_by_head.gather(2, distance.expand(heads, -1, -1))  # `[heads, queries, keys]`
            if mask is not None:
                bias.masked_fill_(~mask, -math.inf)
            attended = scaled_dot_product_attention(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], bias[None]
            )
            out[queries] = attended[0].transpose(0, 1)
