"""Many clips through a stack of convolutions, packed end to end and a tile at a time.

Upstream pads a clip at every layer. So each layer here lays out its own input, giving every clip
the padding it would get alone, and runs an unpadded convolution over tiles of that layout:

    layout    |pad| clip 0 ........ |pad|0|pad| clip 1 .. |pad|pad| clip 2 .....................
    tiles     [-------- 0 --------)
                               [-------- 1 --------)         (overlapping by taps - stride rows)
                                                [-------- 2 --------)

The few outputs that straddle two clips are never read. A layer asks the one before it for rows only
when a tile needs them and then releases them, so memory does not depend on a clip's length.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, Protocol

import torch
from torch import Tensor

from wdsproc.codecs.layers.kernels import Kernels, join

PadMode = Literal["zeros", "reflect", "replicate", "none"]


class Stream(Protocol):
    """A `[length, channels]` array for each clip, to be read roughly in order."""

    @property
    def lengths(self) -> Sequence[int]: ...

    def rows(self, clip: int, start: int, stop: int) -> list[Tensor]:
        """Pieces that, joined, are those rows of the clip."""
        ...

    def release(self, clip: int, start: int) -> None:
        """Nothing before this row will be asked for again."""
        ...


@dataclass(frozen=True)
class Computed:
    """A stream whose rows come from a function of clip, start and stop."""

    lengths: Sequence[int]
    compute: Callable[[int, int, int], Tensor]

    def rows(self, clip: int, start: int, stop: int) -> list[Tensor]:
        return [self.compute(clip, start, stop)]

    def release(self, clip: int, start: int) -> None:
        pass


def stream_of(clips: Sequence[Tensor]) -> Stream:
    return Computed([len(clip) for clip in clips], lambda clip, start, stop: clips[clip][start:stop])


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

    def padding(self, length: int) -> tuple[int, int]:
        """SEANet's rule: `taps - stride` rows in all, plus what completes the last stride."""
        if self.mode == "none":
            return 0, 0
        total = self.taps - self.stride
        right = 0 if self.causal else total // 2
        return total - right, right + -length % self.stride


class Tiled:
    """The stream of `layer` applied to each clip of `source`."""

    def __init__(self, source: Stream, layer: Layer, kernels: Kernels) -> None:
        self.source, self.layer, self.kernels = source, layer, kernels
        stride, group = layer.stride, layer.group
        padded = [length + sum(layer.padding(length)) for length in source.lengths]
        self.lengths: Sequence[int] = [(length - layer.taps) // stride + 1 for length in padded]
        # Whole groups for each clip: a group mixes its rows, and a loud clip must not touch a quiet one.
        self.starts = [0, *accumulate(-(-length // (stride * group)) * group for length in padded)]
        # A waveform's rows are narrow, but the first layer's outputs are not.
        self.tile = -(-kernels.tile_rows(max(stride * layer.channels, 64)) // group) * group
        filler = layer.taps + stride * group
        self.zeros = torch.zeros(filler, layer.channels, device=kernels.device, dtype=kernels.dtype)
        self.tiles: dict[int, Tensor] = {}

    def rows(self, clip: int, start: int, stop: int) -> list[Tensor]:
        start, stop = start + self.starts[clip], stop + self.starts[clip]
        pieces = []
        for index in range(start // self.tile, (stop - 1) // self.tile + 1):
            if index not in self.tiles:
                self.tiles[index] = self._compute(index)
            base = index * self.tile
            pieces.append(self.tiles[index][max(start - base, 0) : stop - base])
        return pieces

    def release(self, clip: int, start: int) -> None:
        first_kept = (self.starts[clip] + start) // self.tile
        for index in [index for index in self.tiles if index < first_kept]:
            del self.tiles[index]

    def _compute(self, index: int) -> Tensor:
        stride, taps, last_clip = self.layer.stride, self.layer.taps, len(self.lengths) - 1
        first, stop = index * self.tile, min((index + 1) * self.tile, self.starts[-1])
        position, end = first * stride, (stop - 1) * stride + taps
        clip = bisect_right(self.starts, first) - 1
        pieces = []
        while position < end:
            until = end if clip == last_clip else min(end, self.starts[clip + 1] * stride)
            base = self.starts[clip] * stride
            pieces += self._padded(clip, position - base, until - base)
            position, clip = until, clip + 1
        out = self.kernels.on_pieces(self.layer.run, pieces)
        # Reflection looks back, so keep a margin behind where the next tile begins.
        clip = min(bisect_right(self.starts, stop) - 1, last_clip)
        row = min((stop - self.starts[clip]) * stride, self.source.lengths[clip])
        self.source.release(clip, max(0, row - 2 * (taps + stride)))
        return out

    def _padded(self, clip: int, start: int, stop: int) -> list[Tensor]:
        """Rows of the clip's place in the layout: left padding, clip, right padding, zeros."""
        length = self.source.lengths[clip]
        left, right = self.layer.padding(length)
        body_end, pad_end = left + length, left + length + right
        pieces = []
        if start < left:
            pieces.append(self._edge(clip, left, right, at_start=True)[start:stop])
        if max(start, left) < min(stop, body_end):
            pieces += self.source.rows(clip, max(start - left, 0), min(stop - left, length))
        if max(start, body_end) < min(stop, pad_end):
            edge = self._edge(clip, left, right, at_start=False)
            pieces.append(edge[max(start - body_end, 0) : stop - body_end])
        if stop > pad_end:
            pieces.append(self.zeros[: stop - max(start, pad_end)])
        return pieces

    def _edge(self, clip: int, left: int, right: int, at_start: bool) -> Tensor:
        length, size = self.source.lengths[clip], left if at_start else right
        if self.layer.mode == "zeros":
            return self.zeros[:size]
        if self.layer.mode == "replicate":
            row = 0 if at_start else length - 1
            return self.source.rows(clip, row, row + 1)[0].expand(size, -1)
        if length > max(left, right):
            first = 1 if at_start else length - 1 - size
            return join(self.source.rows(clip, first, first + size)).flip(0)
        # Too short to reflect: upstream appends zeros, reflects that, and cuts as many rows off the end.
        extra = self.zeros[: max(left, right) - length + 1]
        grown = torch.cat([*self.source.rows(clip, 0, length), extra])
        if at_start:
            return grown[1 : size + 1].flip(0)
        return torch.cat([extra, grown[:-1].flip(0)])[:size]


def through(stream: Stream, layers: Sequence[Layer], kernels: Kernels) -> Stream:
    for layer in layers:
        stream = Tiled(stream, layer, kernels)
    return stream


def blocks(stream: Stream, size: int) -> Iterator[Tensor]:
    """All rows of all clips with nothing between them, `size` at a time."""
    pieces: list[Tensor] = []
    room = size
    for clip, length in enumerate(stream.lengths):
        start = 0
        while start < length:
            stop = min(length, start + room)
            pieces += stream.rows(clip, start, stop)
            stream.release(clip, stop)
            room, start = room - (stop - start), stop
            if room == 0:
                yield join(pieces)
                pieces, room = [], size
    if pieces:
        yield join(pieces)


def collect(stream: Stream, channels: int, kernels: Kernels) -> Tensor:
    """The whole stream as one `[rows, channels]` array."""
    out = torch.empty(sum(stream.lengths), channels, device=kernels.device, dtype=kernels.dtype)
    size = kernels.tile_rows(channels)
    for part, block in zip(out.split(size), blocks(stream, size), strict=True):
        part.copy_(block)
    return out
