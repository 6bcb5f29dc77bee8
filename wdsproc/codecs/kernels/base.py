"""The few operations that the layers are made of, written with torch for any device and precision.

Activations are time-major, `[rows, channels]`, so a row is one step of time. No convolution pads its input
unless it says so: the layers lay out the padding, and hand over a tile, a stretch of rows, at a time.

Most methods of `Kernels` take a layer's weights and return the layer as a callable. The types of those
callables, and the records in which the weights arrive, come first in this module.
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
from wdsproc.codecs.kernels.attention import RelativeSpanAttention, SpanAttention
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.kernels.smooth_snake import SmoothSnake, SmoothSnakeWeights, TorchSmoothSnake
from wdsproc.codecs.kernels.weights import snake_factors, to_tap_major
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.precision import use_precision
from wdsproc.codecs.resample import resample, resample_by_rate

Activation = Literal["identity", "elu", "gelu"]

WeightAndBias = tuple[Tensor, Tensor | None]
"""A convolution's `[out, in, taps]` weight, and its `[out]` bias if it has one."""

RowMap = Callable[[Tensor], Tensor]
"""A layer that maps `[rows, channels]` to other rows."""

LstmDirection = Callable[[Tensor, np.ndarray, Tensor, Tensor], Tensor]
"""One direction of an LSTM layer, called as `(x, batch_sizes, hidden, cell)`.

`x` is `[rows, in]`, ordered step by step, and `batch_sizes` is `[steps]`. It updates the `[clips, width]`
states `hidden` and `cell` in place, and returns `[rows, width]`.
"""

Lstm = Callable[[Tensor, Tensor, np.ndarray, Tensor], Sequence[Tensor]]
"""An LSTM layer, called as `(x, row_orders, batch_sizes, states)`.

`x` is `[all rows, in]`. `row_orders` is `[directions, rows]`, and lists the rows of `x` that each direction
visits, step by step. `batch_sizes` is `[steps]`. It updates the hidden and cell `states`, which are
`[directions, 2, clips, width]`, in place, and returns `[rows, width]` for each direction.
"""

GroupedConv = Callable[[PackedClips], Tensor]
"""A convolution that pads each `[rows, width]` clip with `taps // 2` rows of zeros on both sides.

It returns as many rows for each clip as the clip has, joined end to end.
"""

BlockwiseLinear = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A linear layer whose outputs get other scales and biases in each block, called as `(x, scales, biases)`.

`x` is `[blocks, rows, in]`, and the other two are `[blocks, out]`. It returns `[blocks * rows, out]`.
"""

Attention = Callable[[Tensor, Tensor], None]
"""Attention that reads `[rows, 3, heads, head_width]` and writes into `[rows, heads, head_width]`."""

RelativeAttention = Callable[[Tensor, Tensor, Tensor], None]
"""Attention over whole clips, with a score for each distance, called as `(qkv, distance_scores, out)`.

`qkv` and `out` are as for `Attention`. `distance_scores` is `[rows, heads, distances]`, and holds what each
query adds to its score for a key at each distance. Keys that are further away get the first or the last.
"""

MEMORY_PER_TILE_VALUE = 512
"""A tile on a GPU has at most one value for each so many bytes of the GPU's memory."""
_MIN_TILE_VALUES = 1 << 16
_tile_divisor: ContextVar[int] = ContextVar("tile_divisor", default=1)


@contextmanager
def smaller_tiles() -> Iterator[None]:
    """Cut tiles to a quarter of their size inside the block, for this thread only."""
    token = _tile_divisor.set(4 * _tile_divisor.get())
    try:
        yield
    finally:
        _tile_divisor.reset(token)


class Conv(Protocol):
    """A convolution or linear layer, with its weights prepared for one implementation."""

    group: int
    """Outputs are computed in groups of this many rows. A call must make a whole number of groups."""

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """Return `activation(conv(x) + add)`, for `[rows, in]` and `[output rows, out]`, without padding."""
        ...


class SeanetBlock(NamedTuple):
    """The weights of SEANet's residual block and of the ELU after it.

    The block computes `elu(widen(elu(narrow(elu(y)))) + shortcut(x))`, where `y = first(x)`.

    Attributes:
        first: The model's first convolution as a `[channels, in]` matrix, if it runs inside this block. `x`
            then holds patches of the waveform. Without `first`, `y` is `x`.
        narrow: The convolution to fewer channels, whose weight is `[hidden, channels, taps]`.
        widen: The convolution back, whose weight is `[channels, hidden, 1]`.
        shortcut: The 1 × 1 convolution of the skip connection, with `first` folded in. Without a shortcut,
            `y` is added.
        centre: The tap of `narrow` whose input row the skip connection adds.
    """

    first: Tensor | None
    narrow: WeightAndBias
    widen: WeightAndBias
    shortcut: WeightAndBias | None
    centre: int


class ResidualLayers(NamedTuple):
    """A `SeanetBlock` whose weights have been made into layers. `narrow` and `widen` end with their ELU."""

    first: Conv | None
    narrow: Conv
    widen: Conv
    shortcut: Conv | None
    centre: int


class SnakeUnit(NamedTuple):
    """The weights of the residual unit of SNAC and DAC: `after(x + mix(between(wide(before(x)))))`.

    Attributes:
        before: The `[channels]` alphas of the first Snake.
        wide: The dilated convolution's weight and bias. The weight is `[channels, channels, taps]`, or
            `[channels, 1, taps]` if the convolution is depthwise. There is no padding.
        dilation: The dilation of `wide`.
        between: The alphas of the Snake between the two convolutions.
        mix: The 1 × 1 convolution's `[channels, channels, 1]` weight and its bias.
        after: The alphas of a Snake that follows the unit, if there is one.
    """

    before: Tensor
    wide: tuple[Tensor, Tensor]
    dilation: int
    between: Tensor
    mix: tuple[Tensor, Tensor]
    after: Tensor | None

    @property
    def is_depthwise(self) -> bool:
        weight, _ = self.wide
        return weight.shape[1] == 1

    @property
    def taps(self) -> int:
        weight, _ = self.wide
        return weight.shape[2]

    @property
    def reach(self) -> int:
        """Count the input rows from an output's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1


class LstmWeights(NamedTuple):
    """The weights of one direction of an LSTM layer, with the four gates in torch's order."""

    w_in: Tensor  # `[4 * width, in]`
    w_hidden: Tensor  # `[4 * width, width]`
    b_in: Tensor  # `[4 * width]`
    b_hidden: Tensor  # `[4 * width]`


class Kernels:
    """The operations in torch's implementation, and the base class of the other implementations.

    Attributes:
        name: The implementation's name, as `--kernels` takes it.
        designs: The optional kernels of `designs.DESIGNS` that are used wherever they apply.
        applicable_designs: The designs that apply to the layers built so far, whether used or not.
        pool_seconds: How much sound a recurrent codec may take at once from several windows, and so from
            several shards. Only kernels that give a clip the same bits in any batch may allow any.
        on_gpu: Whether the layers should prefer a few large calls to a loop over clips.
        tile_values: How many values a tile's input should have.
        min_tile_rows: The fewest rows of a tile, so that a wide layer pays for reading its weights.
    """

    name = "torch"
    designs: Sequence[str] = ()
    pool_seconds = 0.0

    def __init__(self, device: torch.device, precision: str = "fp32") -> None:
        self.device = device
        self.precision = precision
        self.applicable_designs: set[str] = set()
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:  # A GPU wants few, large launches.
            memory = torch.cuda.get_device_properties(device).total_memory
            self.tile_values = min(1 << 26, memory // MEMORY_PER_TILE_VALUE)
            self.min_tile_rows = 1
        else:  # On a CPU, a tile's input should stay in cache.
            self.tile_values = 1 << 18
            self.min_tile_rows = 864

    def active(self) -> AbstractContextManager[None]:
        """Return the context inside which the operations must run."""
        return use_precision(self.precision, self.device)

    def with_fp32(self) -> "Kernels":
        """Return the same kernels with float32's accuracy."""
        if self.precision == "fp32":
            return self
        kernels = copy(self)
        kernels.precision = "fp32"
        kernels.dtype = torch.float32
        return kernels

    def tile_rows(self, values_per_row: int) -> int:
        """Return how many rows a tile should have, which is fewer inside `smaller_tiles`."""
        rows = max(self.min_tile_rows, self.tile_values // values_per_row)
        max_divisor = max(self.tile_values // _MIN_TILE_VALUES, 1)
        divisor = min(_tile_divisor.get(), max_divisor)
        return max(rows // divisor, 1)

    def can_shrink(self) -> bool:
        """Tell whether `smaller_tiles` would make the tiles any smaller."""
        return self.tile_values // _tile_divisor.get() > _MIN_TILE_VALUES

    def resample(self, clips: Sequence[Tensor], rates: Sequence[int], target: int) -> Sequence[Tensor]:
        """Resample `[samples]` clips to the rate `target`, with float32's accuracy at any precision."""
        with self.with_fp32().active():
            if self.on_gpu:
                return resample_by_rate(list(clips), rates, target)
            return [resample(clip, rate, target) for clip, rate in zip(clips, rates, strict=True)]

    def to_device(self, weight: Tensor) -> Tensor:
        """Return the weight on the kernels' device, contiguous and in their dtype."""
        return weight.to(self.device, self.dtype).contiguous()

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "identity":
            return x
        return getattr(functional, activation)(x)

    def argmax(self, scores: Tensor) -> Tensor:
        """Return the `[rows]` indices of the largest of `[rows, entries]` scores."""
        return scores.argmax(1)

    def best_score(self, weight: Tensor, bias: Tensor | None = None) -> RowMap:
        """Build a linear layer, `[entries, in]`, that returns only the index of each row's largest output."""
        score = self.linear(weight, bias)
        return lambda x: self.argmax(score(x))

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "identity") -> Conv:
        """Build a linear layer from an `[out, in]` weight, as a convolution with one tap."""
        return self.conv(weight[:, :, None], bias, activation=activation)

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        """Build a convolution from an `[out, in, taps]` weight."""
        return _MatmulConv(self, weight, bias, stride=stride, activation=activation)

    def dilated_conv(self, weight: Tensor, bias: Tensor, dilation: int) -> Conv:
        """Build a convolution from an `[out, in, taps]` weight, whose taps lie `dilation` rows apart."""
        return _MatmulConv(self, weight, bias, dilation=dilation)

    def blockwise_linear(self, weight: Tensor, activation: Activation) -> BlockwiseLinear:
        """Build a linear layer, `[out, in]`, whose scales and biases differ from block to block."""
        weight = self.to_device(weight.T)

        def run(x: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
            scaled_weights = (weight * scales[:, None]).to(self.dtype)  # `[blocks, in, out]`
            out = torch.baddbmm(biases[:, None].to(self.dtype), x, scaled_weights)
            return self.activate(out.flatten(0, 1), activation)

        return run

    def folds_first_layer(self, channels: int, first_taps: int, block_taps: int) -> bool:
        """Tell whether SEANet's first convolution is best run inside its first residual block."""
        return True

    def seanet_stage(self, block: SeanetBlock, down: WeightAndBias, stride: int) -> RowMap | None:
        """Build the first block and the strided convolution after it as one layer, if that is faster.

        The layer is for a causal model that pads with zeros: the block gives zeros for a row of padding.
        """
        return None

    def seanet_block(self, block: SeanetBlock) -> tuple[RowMap, int]:
        """Build the block with the ELU after it. Return that layer and its `Conv.group`."""
        narrow = self.conv(*block.narrow, activation="elu")
        first = None
        if block.first is not None:
            first = self.linear(block.first)
        widen = self.conv(*block.widen, activation="elu")
        shortcut = None
        if block.shortcut:
            shortcut = self.conv(*block.shortcut)
        layers = ResidualLayers(
            first=first, narrow=narrow, widen=widen, shortcut=shortcut, centre=block.centre
        )
        return self.residual(layers), narrow.group

    def residual(self, block: ResidualLayers) -> RowMap:
        """Join a block's layers into one, from `[rows, in]` to `[rows - taps + 1, channels]`."""

        def run(x: Tensor) -> Tensor:
            y = block.first(x) if block.first else x
            hidden = block.narrow(self.activate(y, "elu"))
            skipped_rows = slice(block.centre, block.centre + len(hidden))
            if block.shortcut:
                return block.widen(hidden, add=block.shortcut(x[skipped_rows]))
            return block.widen(hidden, add=y[skipped_rows])

        return run

    def snake(self, alpha: Tensor) -> RowMap:
        """Build the activation `x + sin(alpha * x)² / alpha` from `[channels]` alphas."""
        alpha, inverse = self.to_device(snake_factors(alpha))

        def run(x: Tensor) -> Tensor:
            sine_squared = (x * alpha).sin_().square_()
            return torch.addcmul(x, sine_squared, inverse)

        return run

    def smooth_snake(self, weights: SmoothSnakeWeights) -> SmoothSnake:
        """Build an anti-aliased Snake."""
        return TorchSmoothSnake(weights, self.to_device)

    def depthwise_conv(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        """Build a depthwise convolution from a `[channels, 1, taps]` weight."""
        tap_weights = self.to_device(weight[:, 0].T)  # `[taps, channels]`
        bias = self.to_device(bias)

        def run(x: Tensor) -> Tensor:
            rows = len(x) - (len(tap_weights) - 1) * dilation
            out = torch.addcmul(bias, x[:rows], tap_weights[0])
            for tap in range(1, len(tap_weights)):
                out.addcmul_(x[tap * dilation :][:rows], tap_weights[tap])
            return out

        return run

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        """Build the unit. Return that layer and its `Conv.group`.

        The layer maps `[rows, channels]` to `[rows - unit.reach + 1, channels]`.
        """
        before = self.snake(unit.before)
        between = self.snake(unit.between)
        mix = self.conv(*unit.mix)
        after = None
        if unit.after is not None:
            after = self.snake(unit.after)
        wide: RowMap
        if unit.is_depthwise:
            wide = self.depthwise_conv(*unit.wide, dilation=unit.dilation)
        else:
            wide = _MatmulConv(self, *unit.wide, dilation=unit.dilation)

        def run(x: Tensor) -> Tensor:
            hidden = between(wide(before(x)))
            skip = x[unit.reach // 2 :][: len(hidden)]
            out = mix(hidden, add=skip)
            if after:
                return after(out)
            return out

        return run, 1

    def apply_to_runs(self, run: RowMap, runs: Runs) -> Tensor:
        """Apply the layer `run` to the rows that `runs` describes.

        torch needs the rows in one tensor. The other implementations can read them where they lie.
        """
        if self.on_gpu:
            return run(runs.gather())
        return run(runs.join())

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        """Build a grouped convolution from a `[width, width / groups, taps]` weight."""
        weight = self.to_device(weight)
        bias = self.to_device(bias)

        def run(clips: PackedClips) -> Tensor:
            # The clips are moved apart by gaps of zeros. One gap pads the clips on both its sides.
            x = clips.whole
            gap = weight.shape[2] // 2
            clip_of_row = np.repeat(np.arange(len(clips)), clips.lengths)
            spaced_rows = upload(np.arange(len(x)) + gap * clip_of_row, self.device)
            spaced = x.new_zeros(len(x) + gap * (len(clips) + 1), len(weight))
            spaced[gap:].index_copy_(0, spaced_rows, x)
            out = functional.conv1d(spaced.T[None], weight, bias, groups=groups)  # `[1, width, rows]`
            return out[0].T.index_select(0, spaced_rows)

        return run

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        """Build the attention for clips of these lengths, which lie end to end.

        With a sliding `window`, a row sees that many rows up to itself. Without one, it sees its whole clip.
        """
        return SpanAttention(lengths, window, self.device, self.on_gpu)

    def relative_attention(self, lengths: Sequence[int], max_left: int) -> RelativeAttention:
        """Build the attention for clips of these lengths. Its first distance is `max_left` rows back."""
        return RelativeSpanAttention(lengths, max_left, self.device, self.on_gpu)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Apply the rotary embedding, in place, to the queries and keys of `[rows, 3, heads, head_width]`.

        `cos` and `sin` are `[rows, head_width / 2]`.
        """
        cos = cos[:, None, None]
        sin = sin[:, None, None]
        first_half, second_half = qkv[:, :2].chunk(2, -1)
        first_times_sin = first_half * sin
        first_half.mul_(cos).sub_(second_half * sin)
        second_half.mul_(cos).add_(first_times_sin)

    def lstm(self, directions: Sequence[LstmWeights]) -> Lstm:
        """Build one LSTM layer from the weights of its one or two directions."""
        layers = [self.lstm_direction(*weights) for weights in directions]

        def run(x: Tensor, row_orders: Tensor, batch_sizes: np.ndarray, states: Tensor) -> list[Tensor]:
            active_clips = int(batch_sizes[0])
            outputs = []
            for layer, row_order, state in zip(layers, row_orders, states, strict=True):
                hidden, cell = state[:, :active_clips]
                outputs.append(layer(x.index_select(0, row_order), batch_sizes, hidden, cell))
            return outputs

        return run

    def lstm_direction(self, w_in: Tensor, w_hidden: Tensor, b_in: Tensor, b_hidden: Tensor) -> LstmDirection:
        """Build one direction of an LSTM layer from the fields of its `LstmWeights`."""
        # cuDNN copies the weights at every call, unless they are views of one buffer in its own order.
        parameters = (w_in, w_hidden, b_in, b_hidden)
        buffer = self.to_device(torch.cat([parameter.flatten() for parameter in parameters]))
        flat_views = buffer.split([parameter.numel() for parameter in parameters])
        weights = [flat.view(parameter.shape) for flat, parameter in zip(flat_views, parameters, strict=True)]

        def run(x: Tensor, batch_sizes: np.ndarray, hidden: Tensor, cell: Tensor) -> Tensor:
            out, new_hidden, new_cell = torch.lstm(
                x,
                torch.from_numpy(batch_sizes),
                [hidden[None], cell[None]],
                weights,
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=False,
                bidirectional=False,
            )
            hidden.copy_(new_hidden[0])
            cell.copy_(new_cell[0])
            return out

        return run


class _MatmulConv:
    """A `Conv` that takes one matrix product for each `stride` taps, on views of the input.

    In a time-major input, `stride` consecutive rows can be viewed as one wide row, so nothing is copied.
    """

    group = 1

    def __init__(
        self,
        kernels: Kernels,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        activation: Activation = "identity",
        dilation: int = 1,
    ) -> None:
        self.kernels = kernels
        self.stride = stride
        self.activation = activation
        self.dilation = dilation
        width, channels, self.taps = weight.shape
        # A waveform's rows are too narrow for such products, so its few taps are copied side by side.
        self.taps_per_product = self.taps if channels == 1 and dilation == 1 else stride
        # Each of these is `[taps_per_product * channels, width]`, and the last may be shorter.
        self.weights = kernels.to_device(to_tap_major(weight)).split(self.taps_per_product * channels)
        if bias is None:
            bias = weight.new_zeros(width)
        self.bias = kernels.to_device(bias)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        channels = x.shape[1]
        rows = (len(x) - (self.taps - 1) * self.dilation - 1) // self.stride + 1
        rows_between_views = self.taps_per_product * self.dilation
        views = []
        for index, weight in enumerate(self.weights):
            shifted = x[index * rows_between_views :]
            views.append(shifted.as_strided((rows, len(weight)), (self.stride * channels, 1)))

        if channels == 1:
            out = torch.addmm(self.bias, views[0].contiguous(), self.weights[0])
        else:
            out = torch.addmm(self.bias, views[0], self.weights[0])
        for view, weight in zip(views[1:], self.weights[1:], strict=True):
            out.addmm_(view, weight)
        if add is not None:
            out.add_(add)
        return self.kernels.activate(out, self.activation)
