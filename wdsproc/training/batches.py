"""Decide which samples share a batch, and pad them into one."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

# Lengths are blurred by this share before they are sorted, so that each epoch has other batches.
_BLUR = 0.05


def batch_by_length(
    frames: np.ndarray, max_frames: int, max_samples: int | None, random: np.random.Generator | None
) -> tuple[np.ndarray, list[int]]:
    """Sort samples from long to short, and return that order and the sizes of the batches it is cut into.

    `frames` is `[samples]`. A batch's size times its longest sample is within `max_frames`, unless that
    sample alone is above it.
    """
    if random is None:
        order = np.argsort(-frames, kind="stable")
    else:
        sort_keys = -(frames * random.uniform(1 - _BLUR, 1 + _BLUR, len(frames)))
        # The default sort is several times quicker, but leaves the order of equal keys to the processor.
        order = np.argsort(sort_keys)
        if not np.diff(sort_keys[order]).all():
            order = np.argsort(sort_keys, kind="stable")

    # After blurring, a batch's first sample need not be its longest. So take the longest from each place on.
    longest_from = np.maximum.accumulate(frames[order][::-1])[::-1]
    size_from = np.clip(max_frames // np.maximum(longest_from, 1).astype(np.int64), 1, max_samples)
    sizes = []
    start = 0
    while start < len(order):
        size = min(size_from.item(start), len(order) - start)
        sizes.append(size)
        start += size
    return order, sizes


def split_largest_batches(sizes: list[int], extra_batches: int) -> list[int]:
    """Return the sizes that put the same samples in `extra_batches` more batches, by dividing the largest."""
    if not extra_batches:
        return sizes
    share_counts = [1] * len(sizes)
    # Both numbers are negated, so the top of the heap is the batch with the largest shares, or the last such.
    heap = [(-float(size), -batch) for batch, size in enumerate(sizes)]
    heapq.heapify(heap)
    for _ in range(extra_batches):
        batch = -heap[0][1]
        share_counts[batch] += 1
        heapq.heapreplace(heap, (-sizes[batch] / share_counts[batch], -batch))

    new_sizes = []
    for size, shares in zip(sizes, share_counts, strict=True):
        for share in reversed(range(shares)):  # The shares differ by 1 at most, and the larger come first.
            new_sizes.append((size + share) // shares)
    return new_sizes


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Copy an array to a contiguous tensor. Integers become int64."""
    return torch.from_numpy(array.astype(_choose_dtype(array), order="C"))


def collate(samples: Sequence[dict[str, Any]], padded_axes: Mapping[str, int], pad: int) -> dict[str, Any]:
    """Make one batch of some samples.

    The arrays that `padded_axes` names are padded, integers with `pad` and others with 0. Each gets
    `NAME.lengths` as `[samples]` and `NAME.mask` as `[samples, longest]`, along the given axis. Other arrays
    are stacked where their shapes agree. All else becomes a list, with None where a sample lacks the name.
    """
    batch: dict[str, Any] = {}
    names = dict.fromkeys(name for sample in samples for name in sample)
    for name in names:
        values: list[Any] = [sample.get(name) for sample in samples]
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        if not arrays:
            batch[name] = values
        elif name in padded_axes and len({array.ndim for array in arrays}) == 1:
            padded, lengths = _pad_and_stack(values, arrays, padded_axes[name], pad)
            batch[name] = padded
            batch[f"{name}.lengths"] = torch.from_numpy(lengths)
            batch[f"{name}.mask"] = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
        elif len(arrays) == len(values) and len({array.shape for array in arrays}) == 1:
            batch[name] = as_tensor(np.stack(arrays))
        else:
            batch[name] = [as_tensor(value) if isinstance(value, np.ndarray) else value for value in values]
    return batch


def _pad_and_stack(
    values: list[np.ndarray | None], arrays: list[np.ndarray], axis: int, pad: int
) -> tuple[torch.Tensor, np.ndarray]:
    """Stack `values`, padded on every axis to the largest, and return that with their lengths on `axis`.

    `arrays` are the values that are not None. A None becomes nothing but padding, and has the length 0.
    """
    shapes = [array.shape for array in arrays]
    largest_shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    dtype = np.result_type(*{_choose_dtype(array) for array in arrays})
    padding_value = pad if dtype.kind == "i" else 0
    stacked = np.full((len(values), *largest_shape), padding_value, dtype)
    lengths = np.zeros(len(values), np.int64)
    for number, array in enumerate(values):
        if array is not None:
            corner = tuple(map(slice, array.shape))
            stacked[number][corner] = array
            lengths[number] = array.shape[max(axis, -array.ndim)]  # An array may have frames alone.
    return torch.from_numpy(stacked), lengths


def _choose_dtype(array: np.ndarray) -> np.dtype:
    """Return int64 for integers, as embeddings and losses take that, and else the type in native order."""
    if array.dtype.kind in "iu":
        return np.dtype(np.int64)
    return array.dtype.newbyteorder("=")
