"""Pad rows to one length, and stack them into a batch of tensors.

A model of transformers lets the samples of a packed row attend to each other while its cache is on, as it is
by default. So a batch of packed rows has a `use_cache` that is false.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wdsproc.sequences.rows import IGNORED_LABEL

if TYPE_CHECKING:
    import torch


class CacheOff(dict[str, Any]):
    """A false value for `use_cache` that survives whatever a training loop does to a batch.

    Accelerate joins and slices batches along their rows, and refuses any value that is not a tensor with
    rows or a container. An empty container passes, and is false. Like a tensor, it can be moved to a device.
    """

    def to(self, *args: Any, **kwargs: Any) -> "CacheOff":
        return self

    cuda = to


def stack_arrays(
    rows: Sequence[Mapping[str, Any]],
    padding_values: Mapping[str, int],
    length: int | None,
    steps_last: Collection[str] = (),
) -> "dict[str, torch.Tensor]":
    """Stack those arrays of the rows that have a padding value, as int64 `[rows, steps, ...]`.

    Each is padded at its end, to `length` or else to the longest of its name. Those named in `steps_last` are
    `[codebooks, steps]`, and stay so. A row's arrays may be tensors, as the reader gives them, or lists, as
    `datasets` does.
    """
    import torch

    batch = {}
    for name, padding_value in padding_values.items():
        if name not in rows[0]:
            continue
        tensors = [torch.as_tensor(row[name]) for row in rows]
        if name in steps_last:
            tensors = [tensor.T for tensor in tensors]
        steps = length or max(map(len, tensors))
        stacked = torch.full((len(rows), steps, *tensors[0].shape[1:]), padding_value, dtype=torch.int64)
        for number, tensor in enumerate(tensors):
            stacked[number, : len(tensor)] = tensor
        if name in steps_last:
            stacked = stacked.transpose(1, 2).contiguous()
        batch[name] = stacked
    return batch


def stack_id_rows(
    rows: Sequence[Mapping[str, Any]], pad_id: int, length: int | None
) -> "dict[str, torch.Tensor]":
    """Stack rows that are a single line of ids as `[rows, ids]`."""
    padding_values = {"input_ids": pad_id, "labels": IGNORED_LABEL, "attention_mask": 0, "position_ids": 0}
    return stack_arrays(rows, padding_values, length)
