"""Steps that treat each packed clip by itself, in a few calls however many the clips."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.packed import PackedClips, ceil_div, cut_into_blocks


def spread_clip_maxima(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Replace each of `[rows]` values by the largest value of its clip."""
    counts = upload(np.array(lengths), values.device)
    # `unsafe` leaves out a check of the lengths, for which the host would wait.
    maxima = torch.segment_reduce(values, "max", lengths=counts, unsafe=True)
    return maxima.repeat_interleave(counts, output_size=len(values))


def pad_clips(
    clips: Sequence[Tensor], before: np.ndarray, after: np.ndarray, kernels: Kernels
) -> Sequence[Tensor]:
    """Put zeros around each clip of `[samples]`. `before` and `after` are `[clips]`, and count the zeros."""
    if not kernels.on_gpu:
        paddings = zip(before.tolist(), after.tolist(), strict=True)
        return [pad(clip, padding) for clip, padding in zip(clips, paddings, strict=True)]

    packed = PackedClips.of(clips)
    samples = packed.whole
    added = before + after
    shift_by_clip = np.cumsum(added) - after
    shifts, counts = upload(np.stack([shift_by_clip, packed.lengths]), samples.device)
    places = torch.arange(len(samples), device=samples.device)
    places += shifts.repeat_interleave(counts, output_size=len(samples))
    padded = samples.new_zeros(len(samples) + int(added.sum()))
    return PackedClips(padded.index_copy_(0, places, samples), (added + packed.lengths).tolist())


def subsample_clips(clips: PackedClips, step: int) -> PackedClips:
    """Keep the first row of each `[rows, width]` clip, and every `step`-th row after it."""
    lengths = np.array(clips.lengths)
    clip_of_row, rows_in_clip = cut_into_blocks(lengths, step)
    rows = upload(clips.starts[clip_of_row] + rows_in_clip, clips.whole.device)
    return PackedClips(clips.whole.index_select(0, rows), ceil_div(lengths, step).tolist())
