"""Many clips through a stack of convolutions, packed end to end and a tile at a time.

Upstream pads a clip at every layer. So each layer here lays out its own input, giving every clip
the padding it would get alone, and runs an unpadded convolution over tiles of that layout:

    layout    |pad| clip 0 ........ |pad|0|pad| clip 1 .. |pad|pad| clip 2 .....................
    tiles     [-------- 0 --------)
                               [-------- 1 --------)         (overlapping by taps - stride rows)
                                                [-------- 2 --------)

The few outputs that straddle two clips are never read. A layer asks the one before it for rows only
when a tile needs them and then releases them, so memory does not depend on a clip's length. The
layout is worked out for all clips at once, as a loop over them would keep a GPU waiting.

A model makes a `Flow` of its clips with `make_wave_flow`, and passes it through its layers with
`apply_layers`. No layer runs until the model reads the last flow, with `iter_blocks` or `collect`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.runs import ZERO_ROW, Runs
from wdsproc.codecs.packed import PackedClips, ceil_div, lengths_of, round_up

PadMode = Literal["zeros", "reflect", "replicate", "none"]

_WAVE_TILE_SAMPLES = 1 << 20
# A waveform's rows are narrow, but the first layers' outputs are not. So a tile's size is chosen as if each
# row had at least this many values.
_MIN_VALUES_PER_ROW = 64


class Flow:
    """One long `[rows, channels]` array that is computed a tile at a time, when a tile is asked for.

    Attributes:
        lengths: The rows of each clip.
        compute: Returns the rows from `first` up to `stop`, as `[stop - first, channels]`.
        starts: `[clips + 1]`, the first row of each clip, and then the end of the array. By default the
            clips lie end to end. A layer's output has unused rows between them.
        tile_bounds: `[tiles + 1]`, the first row of each tile, and then the end of the array.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        compute: Callable[[int, int], Tensor],
        tile_rows: int,
        starts: np.ndarray | None = None,
    ) -> None:
        self.lengths = list(lengths)
        self.compute = compute
        if starts is None:
            starts = np.cumsum([0, *lengths])
        self.starts = starts
        total_rows = starts[-1]
        self.tile_bounds = np.append(np.arange(0, total_rows, tile_rows), total_rows)
        self._tiles: dict[int, Tensor] = {}

    def get_tile(self, index: int) -> Tensor:
        """Return a tile, `[rows, channels]`. It is computed once, and kept until it is released."""
        if index not in self._tiles:
            self._tiles[index] = self.compute(int(self.tile_bounds[index]), int(self.tile_bounds[index + 1]))
        return self._tiles[index]

    def release_before(self, first_kept: int) -> None:
        self._tiles = {index: tile for index, tile in self._tiles.items() if index >= first_kept}


@dataclass(frozen=True)
class Layer:
    """A convolution, or anything else that makes one output row of `taps` input rows, every `stride` rows.

    Attributes:
        run: Maps `[rows, in_channels]` to `[(rows - taps) // stride + 1, out_channels]`, without padding.
        in_channels: The width of an input row, by which the size of a tile is chosen.
        group: `run` computes its output rows in groups of this many, so each call must make whole groups.
        pad_mode: What each clip is padded with.
        causal: Whether the padding goes before a clip, and not on both sides of it.
        then: Follows `run`, row by row. It is kept apart because kernels can fuse a bare convolution with
            the layout of its input.
        padding: The rows before and after every clip, for a model that does not follow SEANet's rule.
    """

    run: Callable[[Tensor], Tensor]
    in_channels: int
    taps: int
    stride: int = 1
    group: int = 1
    pad_mode: PadMode = "none"
    causal: bool = True
    then: Callable[[Tensor], Tensor] = lambda x: x
    padding: tuple[int, int] | None = None

    def count_padding(self, lengths: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the rows of padding before every clip, and the `[clips]` rows after clips of these lengths.

        The default is SEANet's rule: `taps - stride` rows in all, plus those that complete the last stride.
        With 4 taps, a stride of 2 and a clip of 5 rows, where `p` is padding and `c` completes the stride:

            causal        p p 0 1 2 3 4 c
            not causal      p 0 1 2 3 4 p c
        """
        if self.pad_mode == "none":
            return 0, np.zeros_like(lengths)
        if self.padding is not None:
            left, right = self.padding
            return left, np.full_like(lengths, right)
        total = self.taps - self.stride
        right = 0 if self.causal else total // 2
        left = total - right
        to_complete_stride = -lengths % self.stride
        return left, right + to_complete_stride

    def resolve_padding(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the row of its clip that each of `rows` is a copy of, or `ZERO_ROW` for a row of zeros.

        All three arrays are `[rows]`. `rows` counts from the start of a clip, whose length is in `lengths`.
        For a clip of 4 rows, with 2 rows of padding on either side:

            rows         -2 -1 | 0 1 2 3 | 4 5
            zeros         Z  Z | 0 1 2 3 | Z Z
            replicate     0  0 | 0 1 2 3 | 3 3
            reflect       2  1 | 0 1 2 3 | 2 1
        """
        left, right = self.count_padding(lengths)
        if self.pad_mode == "replicate":
            copied = rows.clip(0, lengths - 1)
        elif self.pad_mode == "reflect":
            # If a clip is too short to reflect, upstream appends zeros to it first.
            last_row = np.maximum(lengths - 1, np.maximum(left, right))
            copied = last_row - abs(last_row - abs(rows))
        else:
            copied = rows
        is_in_clip = (copied >= 0) & (copied < lengths)
        is_within_padding = rows < lengths + right
        return np.where(is_in_clip & is_within_padding, copied, ZERO_ROW)


def make_tensor_flow(x: Tensor, lengths: Sequence[int]) -> Flow:
    """Return a flow whose only tile is `x`, `[rows, channels]`, in which the clips lie end to end."""
    return Flow(lengths, lambda first, stop: x, tile_rows=len(x))


def make_per_clip_flow(
    lengths: Sequence[int], compute: Callable[[int, int, int], Tensor], tile_rows: int
) -> Flow:
    """Return a flow in which no tile spans two clips.

    `compute(clip, first, stop)` returns `[stop - first, channels]`, with rows counted from that clip's start.
    """
    starts = np.cumsum([0, *lengths])

    def compute_tile(first: int, stop: int) -> Tensor:
        clip = int(starts.searchsorted(first, "right")) - 1
        clip_start = int(starts[clip])
        return compute(clip, first - clip_start, stop - clip_start)

    flow = Flow(lengths, compute_tile, tile_rows)
    flow.tile_bounds = np.union1d(flow.tile_bounds, starts)
    return flow


def make_wave_flow(clips: Sequence[Tensor], kernels: Kernels, multiple: int = 1) -> Flow:
    """Return clips of `[samples]` as a flow of `[samples, 1]`, each filled with zeros up to a `multiple`.

    A GPU gets all clips as one tile, because it wants few calls. A CPU gets a part of a clip at a time, so
    that a long clip is not in memory twice.
    """
    lengths = [length + -length % multiple for length in lengths_of(clips)]
    if kernels.on_gpu:
        packed = PackedClips.of(clips)
        samples = packed.whole.to(kernels.dtype)[:, None]
        if lengths != packed.lengths:
            samples = _fill_with_zeros(samples, packed, lengths, kernels)
        return make_tensor_flow(samples, lengths)

    def compute(clip: int, first: int, stop: int) -> Tensor:
        part = clips[clip][first:stop, None].to(kernels.dtype)
        missing = stop - first - len(part)
        if missing:
            return pad(part, (0, 0, 0, missing))
        return part

    return make_per_clip_flow(lengths, compute, _WAVE_TILE_SAMPLES)


def _fill_with_zeros(samples: Tensor, clips: PackedClips, lengths: Sequence[int], kernels: Kernels) -> Tensor:
    """Return `[sum(lengths), 1]`: each clip of `samples`, `[samples, 1]`, and then zeros up to its length."""
    missing = np.subtract(lengths, clips.lengths)
    # Each clip takes two runs of one tile: its own samples, and some of the zeros at the tile's end.
    zeros_offsets = np.full_like(missing, len(samples))
    offsets = np.stack([clips.starts[:-1], zeros_offsets], 1).ravel()
    counts = np.stack([clips.lengths, missing], 1).ravel()
    is_needed = counts > 0
    offsets = offsets[is_needed]
    counts = counts[is_needed]
    tile = pad(samples, (0, 0, 0, int(missing.max())))
    runs = Runs(tiles={0: tile}, sources=np.zeros_like(counts), offsets=offsets, counts=counts)
    return kernels.apply_to_runs(lambda x: x, runs)


class _Layout:
    """The input of one layer: the clips of the flow `source`, each in a slot with its padding.

        | left padding | body: the clip's own rows | right padding | zeros | left padding | body ...
        ^ slot start   ^ body start                                        ^ next slot start

    The layout is not stored as an array. It is described as runs, each of which is one row of padding, or
    rows of a body that lie within one tile of `source`.

    Attributes:
        output_lengths: `[clips]`, the rows that the layer makes of each clip.
        output_starts: `[clips + 1]`, where each clip's slot begins in the layer's output, and then the end.
        run_bounds: `[runs + 1]`, the row of the layout at which each run begins, and then the end.
        run_tiles: `[runs]`, the tile of `source` from which each run is read.
        run_offsets: `[runs]`, the row of that tile at which each run begins, or `ZERO_ROW`.
        run_lengths: `[runs]`, the rows of each run.
        first_needed_tile: `[runs + 1]`, the earliest tile that this run or any later run reads.
    """

    def __init__(self, source: Flow, layer: Layer) -> None:
        self.source = source
        lengths = np.array(source.lengths)
        left, right = layer.count_padding(lengths)
        padded_lengths = left + lengths + right
        self.output_lengths = (padded_lengths - layer.taps) // layer.stride + 1
        self.output_starts = self._place_outputs(layer, padded_lengths)

        slot_starts = self.output_starts * layer.stride
        slot_starts[-1] += max(layer.taps - layer.stride, 0)  # The very last output needs all its taps too.
        body_starts = slot_starts[:-1] + left
        self.run_bounds = self._find_run_bounds(slot_starts, body_starts, lengths, left)
        self.run_lengths = np.diff(self.run_bounds)

        clip_of_run = slot_starts.searchsorted(self.run_bounds[:-1], "right") - 1
        rows_in_clip = self.run_bounds[:-1] - body_starts[clip_of_run]  # These are negative before a body.
        clip_lengths = lengths[clip_of_run]
        copied_rows = layer.resolve_padding(rows_in_clip, clip_lengths)
        is_zeros = copied_rows == ZERO_ROW
        # A row of zeros is assigned to the tile of the clip's nearest row, which is needed anyway.
        nearest_rows = rows_in_clip.clip(0, clip_lengths - 1)
        source_rows = source.starts[clip_of_run] + np.where(is_zeros, nearest_rows, copied_rows)
        self.run_tiles = source.tile_bounds.searchsorted(source_rows, "right") - 1
        self.run_offsets = np.where(is_zeros, ZERO_ROW, source_rows - source.tile_bounds[self.run_tiles])

        # Reflection looks back, so a later run can need an earlier tile. After the last run, none is needed.
        earliest_from_here = np.minimum.accumulate(self.run_tiles[::-1])[::-1]
        self.first_needed_tile = np.append(earliest_from_here, len(source.tile_bounds))

    def _place_outputs(self, layer: Layer, padded_lengths: np.ndarray) -> np.ndarray:
        """Return `output_starts` for clips with these `[clips]` lengths, padding included.

        Each slot is a whole number of groups, because a group mixes its rows, and a loud clip must not touch
        a quiet one. A clip's last group may read past the slot only in the last stride that it reads, on
        which no earlier output depends.
        """
        strides_read = round_up(self.output_lengths, layer.group) + (layer.taps - 1) // layer.stride
        min_slot_rows = np.maximum(padded_lengths, (strides_read - 1) * layer.stride)
        group_counts = ceil_div(min_slot_rows, layer.stride * layer.group)
        return np.append(0, np.cumsum(group_counts * layer.group))

    def _find_run_bounds(
        self, slot_starts: np.ndarray, body_starts: np.ndarray, lengths: np.ndarray, left: int
    ) -> np.ndarray:
        """Return `run_bounds`. `slot_starts` is `[clips + 1]`, and the other two arrays are `[clips]`."""
        source = self.source
        # A run begins at each row of the left padding, and at the body.
        up_to_body = slot_starts[:-1, None] + np.arange(left + 1)

        # A run begins at each row from the end of the body to the end of the slot.
        body_stops = body_starts + lengths
        slot_stops = slot_starts[1:]
        after_body = body_stops[:, None] + np.arange((slot_stops - body_stops).max() + 1)
        after_body = after_body[after_body <= slot_stops[:, None]]

        # A run begins where a body enters another tile of the source. A tile may begin in the unused rows
        # after a clip, and then counts as beginning at that clip's end.
        tile_starts = source.tile_bounds[:-1]
        clip_of_tile = source.starts.searchsorted(tile_starts, "right") - 1
        rows_in_clip = np.minimum(tile_starts - source.starts[clip_of_tile], lengths[clip_of_tile])
        tile_entries = body_starts[clip_of_tile] + rows_in_clip

        return np.unique(np.concatenate([up_to_body.ravel(), after_body, tile_entries]))

    def read(self, first: int, stop: int, next_first: int) -> Runs:
        """Return the layout's rows from `first` up to `stop`.

        The caller will not ask for a row before `next_first` again, so the source releases those tiles.
        """
        run_indices = self.run_bounds.searchsorted((first, stop - 1, next_first), "right") - 1
        first_run, last_run, next_run = run_indices.tolist()
        selected = slice(first_run, last_run + 1)
        sources = self.run_tiles[selected]
        offsets = self.run_offsets[selected].copy()
        counts = self.run_lengths[selected].copy()

        # The first run may begin before `first`, and the last run may end after `stop`.
        skipped = first - self.run_bounds[first_run]
        offsets[0] += skipped
        counts[0] -= skipped
        counts[-1] -= self.run_bounds[last_run + 1] - stop

        tiles = {index: self.source.get_tile(index) for index in sorted(set(sources.tolist()))}
        self.source.release_before(int(self.first_needed_tile[next_run]))
        return Runs(tiles=tiles, sources=sources, offsets=offsets, counts=counts)


def _apply_layer(source: Flow, layer: Layer, kernels: Kernels, tile_rows: int) -> Flow:
    """Return the flow of the layer's output, in tiles of `tile_rows` rounded up to whole groups."""
    layout = _Layout(source, layer)
    stride = layer.stride

    def compute(first: int, stop: int) -> Tensor:
        runs = layout.read(first * stride, (stop - 1) * stride + layer.taps, next_first=stop * stride)
        return layer.then(kernels.apply_to_runs(layer.run, runs))

    return Flow(
        lengths=layout.output_lengths.tolist(),
        compute=compute,
        tile_rows=round_up(tile_rows, layer.group),
        starts=layout.output_starts,
    )


def apply_layers(flow: Flow, layers: Sequence[Layer], kernels: Kernels) -> Flow:
    """Return the flow of the last layer's output. Its rows can be read once, from first to last."""
    for layer in layers:
        values_per_row = max(layer.stride * layer.in_channels, _MIN_VALUES_PER_ROW)
        flow = _apply_layer(flow, layer, kernels, kernels.tile_rows(values_per_row))
    return flow


def iter_blocks(flow: Flow, block_rows: int, kernels: Kernels) -> Iterator[Tensor]:
    """Iterate over the rows of all clips, with nothing between the clips, as `[block_rows, channels]`.

    The last block may be shorter.
    """
    # A layer of one tap needs no padding, so its layout leaves out the unused rows between the clips.
    identity = Layer(lambda x: x, in_channels=0, taps=1)
    packed = _apply_layer(flow, identity, kernels, block_rows)
    return (packed.compute(first, stop) for first, stop in pairwise(packed.tile_bounds.tolist()))


def collect(flow: Flow, channels: int, kernels: Kernels) -> Tensor:
    """Compute the whole flow, and return it as `[rows, channels]` with the clips end to end."""
    output = torch.empty(sum(flow.lengths), channels, device=kernels.device, dtype=kernels.dtype)
    block_rows = kernels.tile_rows(channels)
    for part, block in zip(output.split(block_rows), iter_blocks(flow, block_rows, kernels), strict=True):
        part.copy_(block)
    return output
