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
from wdsproc.codecs.kernels.runs import ZEROS, Runs
from wdsproc.codecs.packed import PackedClips, lengths_of

PadMode = Literal["zeros", "reflect", "replicate", "none"]


class Flow:
    """One long `[rows, channels]` array, of which `compute(first, stop)` makes a tile at a time.

    Clip `i` is the `lengths[i]` rows from `starts[i]` on. By default the clips lie end to end.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        compute: Callable[[int, int], Tensor],
        tile_rows: int,
        starts: np.ndarray | None = None,
    ) -> None:
        self.lengths, self.compute = list(lengths), compute
        self.starts = np.cumsum([0, *lengths]) if starts is None else starts
        self.cuts = np.append(np.arange(0, self.starts[-1], tile_rows), self.starts[-1])
        self._tiles: dict[int, Tensor] = {}

    def tile(self, number: int) -> Tensor:
        if number not in self._tiles:
            self._tiles[number] = self.compute(int(self.cuts[number]), int(self.cuts[number + 1]))
        return self._tiles[number]

    def release(self, first_kept: int) -> None:
        self._tiles = {number: tile for number, tile in self._tiles.items() if number >= first_kept}


def flow_of(x: Tensor, lengths: Sequence[int]) -> Flow:
    return Flow(lengths, lambda first, stop: x, len(x))


def clip_by_clip(lengths: Sequence[int], compute: Callable[[int, int, int], Tensor], tile_rows: int) -> Flow:
    """A flow in which no tile spans two clips. `compute` takes a clip's number and rows of that clip."""
    starts = np.cumsum([0, *lengths])

    def of_clip(first: int, stop: int) -> Tensor:
        clip = int(starts.searchsorted(first, "right")) - 1
        return compute(clip, first - int(starts[clip]), stop - int(starts[clip]))

    flow = Flow(lengths, of_clip, tile_rows)
    flow.cuts = np.union1d(flow.cuts, starts)
    return flow


def flow_of_waves(clips: Sequence[Tensor], kernels: Kernels, multiple: int = 1) -> Flow:
    """Each is filled up with zeros to a `multiple`.

    A GPU wants few calls, and the host no second copy of a long clip.
    """
    lengths = [length + -length % multiple for length in lengths_of(clips)]
    if kernels.on_gpu:
        packed = PackedClips.of(clips)
        whole = packed.whole.to(kernels.dtype)[:, None]
        return flow_of(
            whole if lengths == packed.lengths else _filled(whole, packed, lengths, kernels), lengths
        )

    def compute(clip: int, first: int, stop: int) -> Tensor:
        part = clips[clip][first:stop, None].to(kernels.dtype)
        return pad(part, (0, 0, 0, missing)) if (missing := stop - first - len(part)) else part

    return clip_by_clip(lengths, compute, 1 << 20)


def _filled(whole: Tensor, clips: PackedClips, lengths: Sequence[int], kernels: Kernels) -> Tensor:
    missing = np.subtract(lengths, clips.lengths)
    offsets = np.stack([clips.starts[:-1], np.full_like(missing, len(whole))], 1).ravel()
    counts = np.stack([clips.lengths, missing], 1).ravel()
    offsets, counts = offsets[counts > 0], counts[counts > 0]
    tiles = {0: pad(whole, (0, 0, 0, int(missing.max())))}
    return kernels.on_runs(lambda x: x, Runs(tiles, np.zeros_like(counts), offsets, counts))


@dataclass(frozen=True)
class Layer:
    """Anything that maps each `taps` input rows, `stride` apart, to one output row."""

    run: Callable[[Tensor], Tensor]
    channels: int
    taps: int
    stride: int = 1
    group: int = 1
    mode: PadMode = "none"
    causal: bool = True
    then: Callable[[Tensor], Tensor] = lambda x: x
    """Follows `run`, row by row. Kernels can fuse a bare convolution with the layout of its input."""

    def padding(self, lengths: np.ndarray) -> tuple[int, np.ndarray]:
        """SEANet's rule: `taps - stride` rows in all, plus what completes the last stride."""
        if self.mode == "none":
            return 0, np.zeros_like(lengths)
        total = self.taps - self.stride
        right = 0 if self.causal else total // 2
        return total - right, right + -lengths % self.stride

    def padded_rows(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """For rows before, in or after their clips: the row of the clip that each shows, or ZEROS."""
        left, right = self.padding(lengths)
        shown = rows
        if self.mode == "replicate":
            shown = rows.clip(0, lengths - 1)
        elif self.mode == "reflect":
            # If a clip is too short to reflect, upstream appends zeros to it first.
            last = np.maximum(lengths - 1, np.maximum(left, right))
            shown = last - abs(last - abs(rows))
        return np.where((shown >= 0) & (shown < lengths) & (rows < lengths + right), shown, ZEROS)


class _Layout:
    """The clips of `source` as `layer` needs them, in runs that each lie within one tile of `source`."""

    def __init__(self, source: Flow, layer: Layer) -> None:
        self.source, stride, lengths = source, layer.stride, np.array(source.lengths)
        left, right = layer.padding(lengths)
        self.output_lengths = (left + lengths + right - layer.taps) // stride + 1
        # Whole groups for each clip: a group mixes its rows, and a loud clip must not touch a quiet one.
        # Its last group may read past it only in the last stride, which no earlier output depends on.
        read = self.output_lengths + -self.output_lengths % layer.group + (layer.taps - 1) // stride - 1
        groups = -(-np.maximum(left + lengths + right, read * stride) // (stride * layer.group))
        self.output_starts = np.append(0, np.cumsum(groups * layer.group))
        places = self.output_starts * stride
        places[-1] += max(layer.taps - stride, 0)
        bodies = places[:-1] + left
        # A run begins at each row of padding, at each clip, and where a clip enters a tile of `source`.
        before = places[:-1, None] + np.arange(left + 1)
        after = (bodies + lengths)[:, None] + np.arange((places[1:] - bodies - lengths).max() + 1)
        clip = source.starts.searchsorted(source.cuts[:-1], "right") - 1
        entries = bodies[clip] + np.minimum(source.cuts[:-1] - source.starts[clip], lengths[clip])
        self.bounds = np.unique(np.concatenate([before.ravel(), after[after <= places[1:, None]], entries]))

        clip = places.searchsorted(self.bounds[:-1], "right") - 1
        within, lengths = self.bounds[:-1] - bodies[clip], lengths[clip]
        shown = layer.padded_rows(within, lengths)
        # A row of zeros counts to a tile that its neighbours need anyway.
        rows = source.starts[clip] + np.where(shown == ZEROS, within.clip(0, lengths - 1), shown)
        self.sources = source.cuts.searchsorted(rows, "right") - 1
        self.offsets = np.where(shown == ZEROS, ZEROS, rows - source.cuts[self.sources])
        self.counts = np.diff(self.bounds)
        # Reflection looks back, so the tiles that are needed later can begin before the present one.
        self.first_needed = np.append(np.minimum.accumulate(self.sources[::-1])[::-1], len(source.cuts))

    def read(self, first: int, stop: int, following: int) -> Runs:
        """Those rows of the layout. No row before `following` will be asked for again."""
        start, last, kept = (self.bounds.searchsorted((first, stop - 1, following), "right") - 1).tolist()
        part, skipped = slice(start, last + 1), first - self.bounds[start]
        sources, offsets, counts = self.sources[part], self.offsets[part].copy(), self.counts[part].copy()
        offsets[0] += skipped
        counts[0] -= skipped
        counts[-1] -= self.bounds[last + 1] - stop
        tiles = {number: self.source.tile(number) for number in sorted(set(sources.tolist()))}
        self.source.release(int(self.first_needed[kept]))
        return Runs(tiles, sources, offsets, counts)


def _apply(source: Flow, layer: Layer, kernels: Kernels, tile_rows: int) -> Flow:
    layout, stride = _Layout(source, layer), layer.stride

    def compute(first: int, stop: int) -> Tensor:
        runs = layout.read(first * stride, (stop - 1) * stride + layer.taps, stop * stride)
        return layer.then(kernels.on_runs(layer.run, runs))

    tile_rows = -(-tile_rows // layer.group) * layer.group
    return Flow(layout.output_lengths.tolist(), compute, tile_rows, layout.output_starts)


def through(flow: Flow, layers: Sequence[Layer], kernels: Kernels) -> Flow:
    for layer in layers:
        # A waveform's rows are narrow, but the first layers' outputs are not.
        flow = _apply(flow, layer, kernels, kernels.tile_rows(max(layer.stride * layer.channels, 64)))
    return flow


def blocks(flow: Flow, size: int, kernels: Kernels) -> Iterator[Tensor]:
    """All rows of all clips with nothing between them, `size` at a time."""
    packed = _apply(flow, Layer(lambda x: x, channels=0, taps=1), kernels, size)
    return (packed.compute(first, stop) for first, stop in pairwise(packed.cuts.tolist()))


def collect(flow: Flow, channels: int, kernels: Kernels) -> Tensor:
    """The whole flow as one `[rows, channels]` array."""
    out = torch.empty(sum(flow.lengths), channels, device=kernels.device, dtype=kernels.dtype)
    size = kernels.tile_rows(channels)
    for part, block in zip(out.split(size), blocks(flow, size, kernels), strict=True):
        part.copy_(block)
    return out
