"""The few operations that the layers are made of, written with torch for any device and precision.

Activations are time-major, `[rows, channels]`. `native/` and `triton/` override these.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from copy import copy
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.attention import SpanAttention
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.precision import arithmetic
from wdsproc.codecs.resample import resample, resample_by_rate

Activation = Literal["identity", "elu", "gelu"]
Affine = tuple[Tensor, Tensor | None]
"""An `[out, in, taps]` weight, and its bias."""
RowMap = Callable[[Tensor], Tensor]
"""`[rows, channels]` to other rows."""
Direction = Callable[[Tensor, np.ndarray, Tensor, Tensor], Tensor]
"""`[rows, in]` step by step, the batch size of each step, and `[batch, width]` hidden and cell to update."""
Lstm = Callable[[Tensor, Tensor, np.ndarray, Tensor], Sequence[Tensor]]
"""`[all rows, in]`, the `[directions, rows]` of those to visit, the batch size of each step, and
`[directions, 2, clips, width]` hidden and cell to update. Gives `[rows, width]` for each direction."""
GroupedConv = Callable[[PackedClips], Tensor]
"""Clips of `[rows, width]`, each with `taps // 2` rows of zeros around it, to as many rows, joined."""
Blockwise = Callable[[Tensor, Tensor, Tensor], Tensor]
"""`[blocks, rows, in]`, and `[blocks, out]` scales and biases for its products, to `[blocks * rows, out]`."""
Attention = Callable[[Tensor, Tensor], None]
"""`[rows, 3, heads, head_width]` into `[rows, heads, head_width]`."""

_SMALLEST_TILE = 1 << 16
_shrunk: ContextVar[int] = ContextVar("shrunk", default=1)


@contextmanager
def smaller_tiles() -> Iterator[None]:
    """Inside, and for this thread only, tiles are a quarter of their size."""
    token = _shrunk.set(4 * _shrunk.get())
    try:
        yield
    finally:
        _shrunk.reset(token)


class Conv(Protocol):
    group: int
    """Outputs are computed in groups of this many rows. A call must make a whole number of them."""

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """`activation(conv(x) + add)`, without padding."""
        ...


class Residual(NamedTuple):
    """SEANet's block: `widen(narrow(elu(y)), add=shortcut(x))`, where `y = first(x)`.

    Without `first`, y is x. Without `shortcut`, y is added. It passes under the tap `centre` of `narrow`.
    """

    first: Conv | None
    narrow: Conv
    widen: Conv
    shortcut: Conv | None
    centre: int


class SeanetBlock(NamedTuple):
    """The weights of a `Residual`. `first` is a `[channels, in]` matrix, and `shortcut` has it folded in."""

    first: Tensor | None
    narrow: Affine
    widen: Affine
    shortcut: Affine | None
    centre: int


class SnakeUnit(NamedTuple):
    """The unit of SNAC and DAC: `after(x + mix(between(wide(before(x)))))`, unpadded.

    `before`, `between` and `after` are Snakes, given by their alphas. The others are a weight and a bias.
    """

    before: Tensor
    wide: tuple[Tensor, Tensor]
    dilation: int
    between: Tensor
    mix: tuple[Tensor, Tensor]
    after: Tensor | None

    @property
    def is_depthwise(self) -> bool:
        return self.wide[0].shape[1] == 1

    @property
    def reach(self) -> int:
        return (self.wide[0].shape[2] - 1) * self.dilation + 1


class LstmWeights(NamedTuple):
    w_in: Tensor
    w_hidden: Tensor
    b_in: Tensor
    b_hidden: Tensor


class Kernels:
    name = "torch"
    designs: Sequence[str] = ()
    """Those of `designs.DESIGNS` that it uses where they fit."""
    pool_seconds = 0.0
    """How much sound a recurrent codec may take at once from several windows, and so from several shards.
    Only kernels that give a clip the same bits in any batch may allow that."""

    def __init__(self, device: torch.device, precision: str = "fp32") -> None:
        self.device, self.precision = device, precision
        self.fitting: set[str] = set()  # the designs that the layers so far have had a use for
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.on_gpu = device.type == "cuda"
        # On a CPU a tile's input should stay in cache; a GPU wants few, large launches.
        self.tile_values = 1 << 18
        self.min_tile_rows = 864
        if self.on_gpu:
            self.tile_values = min(1 << 26, torch.cuda.get_device_properties(device).total_memory // 512)
            self.min_tile_rows = 1

    def active(self) -> AbstractContextManager[None]:
        """The operations must run inside this."""
        return arithmetic(self.precision, self.device)

    def exact(self) -> "Kernels":
        """The same kernels with float32's accuracy."""
        if self.precision == "fp32":
            return self
        exact = copy(self)
        exact.precision, exact.dtype = "fp32", torch.float32
        return exact

    def tile_rows(self, values_per_row: int) -> int:
        """Wide layers get at least `min_tile_rows`, to pay for reading their weights."""
        return max(max(self.min_tile_rows, self.tile_values // values_per_row) // self._divisor(), 1)

    def can_shrink(self) -> bool:
        """Whether `smaller_tiles` would be of use."""
        return self.tile_values // _shrunk.get() > _SMALLEST_TILE

    def _divisor(self) -> int:
        return min(_shrunk.get(), max(self.tile_values // _SMALLEST_TILE, 1))

    def resample(self, clips: Sequence[Tensor], rates: Sequence[int], target: int) -> Sequence[Tensor]:
        """With float32's accuracy at any precision."""
        with self.exact().active():
            if self.on_gpu:
                return resample_by_rate(list(clips), rates, target)
            return [resample(clip, rate, target) for clip, rate in zip(clips, rates, strict=True)]

    def put(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype).contiguous()

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return x if activation == "identity" else getattr(functional, activation)(x)

    def argmax(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def best_score(self, weight: Tensor, bias: Tensor | None = None) -> RowMap:
        """A linear layer, `[entries, in]`, that gives only the number of each row's largest output."""
        score = self.linear(weight, bias)
        return lambda x: self.argmax(score(x))

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "identity") -> Conv:
        return self.conv(weight[:, :, None], bias, 1, activation)

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        """`weight` is `[out, in, taps]`."""
        return _ProductConv(self, weight, bias, stride, activation)

    def blockwise(self, weight: Tensor, activation: Activation) -> Blockwise:
        """A linear layer, `[out, in]`, whose scales and biases differ from block to block."""
        weight = self.put(weight.T)

        def run(x: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
            folded = (weight * scales[:, None]).to(self.dtype)
            out = torch.baddbmm(biases[:, None].to(self.dtype), x, folded)
            return self.activate(out.flatten(0, 1), activation)

        return run

    def folds_first_layer(self, channels: int, first_taps: int, block_taps: int) -> bool:
        """Tell whether SEANet's first convolution is best run inside its first residual block."""
        return True

    def seanet_stage(self, block: SeanetBlock, down: Affine, stride: int) -> RowMap | None:
        """Return the first block and the strided convolution after it as one layer, if that is faster.

        It is for a causal model that pads with zeros: the block gives zeros for a row of padding.
        """
        return None

    def seanet_block(self, block: SeanetBlock) -> tuple[RowMap, int]:
        """Return the block with its ELU after it, and its `Conv.group`."""
        narrow = self.conv(*block.narrow, 1, "elu")
        layers = Residual(
            first=None if block.first is None else self.linear(block.first),
            narrow=narrow,
            widen=self.conv(*block.widen, 1, "elu"),
            shortcut=self.conv(*block.shortcut) if block.shortcut else None,
            centre=block.centre,
        )
        return self.residual(layers), narrow.group

    def residual(self, block: Residual) -> RowMap:
        def run(x: Tensor) -> Tensor:
            y = block.first(x) if block.first else x
            inner = block.narrow(self.activate(y, "elu"))
            rows = slice(block.centre, block.centre + len(inner))
            return block.widen(inner, add=block.shortcut(x[rows]) if block.shortcut else y[rows])

        return run

    def snake(self, alpha: Tensor) -> RowMap:
        """`x + sin(alpha * x)² / alpha`, with an alpha for each channel."""
        alpha, inverse = self.put(snake_factors(alpha))
        return lambda x: torch.addcmul(x, (x * alpha).sin_().square_(), inverse)

    def depthwise(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        """`weight` is `[channels, 1, taps]`. There is no padding."""
        taps, bias = self.put(weight[:, 0].T), self.put(bias)

        def run(x: Tensor) -> Tensor:
            rows = len(x) - (len(taps) - 1) * dilation
            out = torch.addcmul(bias, x[:rows], taps[0])
            for tap in range(1, len(taps)):
                out.addcmul_(x[tap * dilation :][:rows], taps[tap])
            return out

        return run

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        """The unit, and its `Conv.group`."""
        before, between, mix = self.snake(unit.before), self.snake(unit.between), self.conv(*unit.mix)
        after = None if unit.after is None else self.snake(unit.after)
        wide: RowMap = (
            self.depthwise(*unit.wide, unit.dilation)
            if unit.is_depthwise
            else _ProductConv(self, *unit.wide, 1, "identity", unit.dilation)
        )

        def run(x: Tensor) -> Tensor:
            inner = between(wide(before(x)))
            out = mix(inner, add=x[unit.reach // 2 :][: len(inner)])
            return after(out) if after else out

        return run, 1

    def on_runs(self, run: RowMap, runs: Runs) -> Tensor:
        return run(runs.gathered() if self.on_gpu else runs.joined())

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        weight, bias = self.put(weight), self.put(bias)

        def run(clips: PackedClips) -> Tensor:
            x, gap = clips.whole, weight.shape[2] // 2  # a gap pads the clips on both its sides
            places = np.arange(len(x)) + gap * np.repeat(np.arange(len(clips)), clips.lengths)
            rows = upload(places, self.device)
            spaced = x.new_zeros(len(x) + gap * (len(clips) + 1), len(weight))
            spaced[gap:].index_copy_(0, rows, x)
            return functional.conv1d(spaced.T[None], weight, bias, groups=groups)[0].T.index_select(0, rows)

        return run

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        """With a `window`, a row sees that many rows up to itself; without, its whole clip."""
        return SpanAttention(lengths, window, self.device, self.on_gpu)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Turn the queries and keys in place, by `[rows, head_width / 2]` angles."""
        cos, sin = cos[:, None, None], sin[:, None, None]
        first, second = qkv[:, :2].chunk(2, -1)
        carried = first * sin
        first.mul_(cos).sub_(second * sin)
        second.mul_(cos).add_(carried)

    def lstm(self, directions: Sequence[LstmWeights]) -> Lstm:
        """One layer."""
        each = [self.lstm_direction(*weights) for weights in directions]

        def run(x: Tensor, orders: Tensor, batches: np.ndarray, states: Tensor) -> list[Tensor]:
            return [
                direction(x.index_select(0, order), batches, *state[:, : int(batches[0])])
                for direction, order, state in zip(each, orders, states, strict=True)
            ]

        return run

    def lstm_direction(self, w_in: Tensor, w_hidden: Tensor, b_in: Tensor, b_hidden: Tensor) -> Direction:
        # Views of one buffer, in cuDNN's order: otherwise it copies the weights at every call.
        parts = (w_in, w_hidden, b_in, b_hidden)
        flat = self.put(torch.cat([part.flatten() for part in parts])).split([p.numel() for p in parts])
        weights = [piece.view(part.shape) for piece, part in zip(flat, parts, strict=True)]

        def run(x: Tensor, batches: np.ndarray, hidden: Tensor, cell: Tensor) -> Tensor:
            state = [hidden[None], cell[None]]
            sizes = torch.from_numpy(batches)
            out, new_hidden, new_cell = torch.lstm(x, sizes, state, weights, True, 1, 0.0, False, False)
            hidden.copy_(new_hidden[0])
            cell.copy_(new_cell[0])
            return out

        return run


def snake_factors(alpha: Tensor) -> Tensor:
    """`[2, channels]`: the alphas, and their inverses as upstream rounds them."""
    return torch.stack([alpha, (alpha + 1e-9).reciprocal()])


def tap_major(weight: Tensor) -> Tensor:
    """`[out, in, taps]` to `[taps * in, out]`: the order in which a time-major input lies in memory."""
    return weight.permute(2, 1, 0).reshape(-1, len(weight))


class _ProductConv:
    """A convolution as one matrix product for each `stride` taps, on views of the input."""

    group = 1

    def __init__(
        self,
        kernels: Kernels,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        activation: Activation,
        dilation: int = 1,
    ) -> None:
        self.kernels, self.stride, self.activation, self.dilation = kernels, stride, activation, dilation
        _, channels, self.taps = weight.shape
        # A waveform's rows are too narrow for that; its few taps are copied side by side instead.
        self.taps_at_once = self.taps if channels == 1 else stride
        self.weights = kernels.put(tap_major(weight)).split(self.taps_at_once * channels)
        self.bias = kernels.put(weight.new_zeros(len(weight)) if bias is None else bias)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        channels, apart = x.shape[1], self.taps_at_once * self.dilation
        rows = (len(x) - (self.taps - 1) * self.dilation - 1) // self.stride + 1
        inputs = [
            x[index * apart :].as_strided((rows, len(weight)), (self.stride * channels, 1))
            for index, weight in enumerate(self.weights)
        ]
        out = torch.addmm(self.bias, inputs[0].contiguous() if channels == 1 else inputs[0], self.weights[0])
        for part, weight in zip(inputs[1:], self.weights[1:], strict=True):
            out.addmm_(part, weight)
        return self.kernels.activate(out if add is None else out.add_(add), self.activation)
