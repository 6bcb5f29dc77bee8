"""Convolutions and residual blocks, prepared for `native.c`."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.kernels.base import Activation, ResidualLayers
from wdsproc.codecs.kernels.native.library import ACTIVATION_CODES, call_with_scratch
from wdsproc.codecs.kernels.native.memory import (
    FLOAT_BYTES,
    address_of,
    empty_floats,
    pack_panels,
    require_rows,
)
from wdsproc.codecs.kernels.native.winograd import WinogradForm, transform_to_four_points
from wdsproc.codecs.kernels.runs import ZERO_ROW, Runs
from wdsproc.codecs.kernels.weights import to_tap_major

_MIN_WIDTH_FOR_SIX_POINTS = 64  # With fewer output channels, mixing the points costs more than it saves.


class _ConvPlan(ctypes.Structure):
    """The struct `conv` of native.c, which explains the fields."""

    _fields_ = [
        ("step", ctypes.c_int64),
        ("reach", ctypes.c_int64),
        ("depth", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("activation", ctypes.c_int64),
        ("winograd_taps", ctypes.c_int64),
        ("weights", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("odd_weights", ctypes.c_void_p),
        ("form", ctypes.c_void_p),
    ]


class RunsLayer(ABC):
    """A layer that can read its input where the runs lie, so that they need not be joined first."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward_runs(Runs.from_tensor(x))

    @abstractmethod
    def forward_runs(self, runs: Runs) -> Tensor:
        """Map the `[rows, channels]` that `runs` describes to `[output rows, width]`."""


class NativeConv(RunsLayer):
    """A `Conv` that native.c computes, in Winograd's form where that applies.

    `stride` input rows side by side make one wide row, so `stride` taps make one wide tap. The number of
    wide taps decides how the convolution runs:

    - With 7 wide taps, or with 3 and many output channels, it runs in a `WinogradForm`.
    - With 2 or 3 wide taps, it runs in Winograd's form at 4 points.
    - Three taps at stride 2 are two taps on the even rows, at 4 points, and a product on the odd rows.
    - Any other convolution is one product, as is any whose input channels do not fill whole vectors.

    Only 7 taps at stride 1, on a whole number of vectors, may have a `dilation`.

    Attributes:
        reach: The number of input rows from an output's first tap to its last.
        spare_columns: The number of output channels that C computes only to fill its last vector.
        zero_row: The `[channels]` zeros from which rows of padding are read.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        activation: Activation = "identity",
        dilation: int = 1,
    ) -> None:
        self.library = library
        self.stride = stride
        self.width, self.channels, taps = weight.shape
        self.reach = taps
        self.spare_columns = -self.width % library.lanes()
        self.zero_row = empty_floats(self.channels).zero_()
        self.odd_weights: Tensor | None = None
        wide_taps = self._cut_into_wide_taps(weight)

        self.form: WinogradForm | None = None
        form_address = 0
        winograd_taps = 0
        if len(wide_taps) == 7 or (len(wide_taps) == 3 and self.width >= _MIN_WIDTH_FOR_SIX_POINTS):
            self.form = WinogradForm(library, wide_taps, dilation)
            form_address = ctypes.addressof(self.form.plan)
            self.weights = self.form.weights
            self.group = self.form.group
            self.reach = (taps - 1) * dilation + 1
        elif len(wide_taps) > 1:
            winograd_taps = len(wide_taps)
            self.weights = pack_panels(library, *transform_to_four_points(wide_taps))
            self.group = 5 - winograd_taps  # Four wide rows give so many outputs.
        else:
            self.weights = pack_panels(library, wide_taps[0])
            self.group = 1

        self.bias: Tensor | None = None
        if bias is not None:
            self.bias = pad(bias, (0, self.spare_columns)).contiguous()
        self.plan = _ConvPlan(
            step=stride * self.channels,
            reach=self.reach * self.channels,
            depth=len(wide_taps[0]),
            width=self.width + self.spare_columns,
            activation=ACTIVATION_CODES[activation],
            winograd_taps=winograd_taps,
            weights=self.weights.data_ptr(),
            bias=address_of(self.bias),
            odd_weights=address_of(self.odd_weights),
            form=form_address,
        )
        self.plan_address = ctypes.addressof(self.plan)

    def _cut_into_wide_taps(self, weight: Tensor) -> Sequence[Tensor]:
        """Return a `[depth, width]` matrix for each wide tap, or a single matrix for a plain product.

        For three taps at stride 2, set `odd_weights` to the middle tap and return the other two.
        """
        taps = weight.shape[2]
        stride = self.stride
        fills_vectors = self.channels % self.library.lanes() == 0
        if fills_vectors and taps == 3 and stride == 2:
            self.odd_weights = pack_panels(self.library, weight[:, :, 1].T)
            return to_tap_major(weight[:, :, ::2]).chunk(2)
        if fills_vectors and taps in (2 * stride, 3 * stride, 7 * stride):
            return to_tap_major(weight).chunk(taps // stride)
        return [to_tap_major(weight)]

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self.forward_runs(Runs.from_tensor(x), add)

    def forward_runs(self, runs: Runs, add: Tensor | None = None) -> Tensor:
        """Return `activation(conv(runs) + add)`, where `add` is `[output rows, width]` like the result."""
        segments = SegmentTable(runs, reader=self, reach=self.reach, stride=self.stride, group=self.group)
        rows = segments.output_rows
        padded_width = self.width + self.spare_columns
        if add is not None:
            if self.spare_columns:
                add = pad(add, (0, self.spare_columns))
            add = require_rows(add, padded_width).view(rows, padded_width)
        out = empty_floats(rows, padded_width)
        call_with_scratch(
            self.library.convolve, self.plan_address, segments.packed, rows, address_of(add), out.data_ptr()
        )
        if self.spare_columns:
            return out[:, : self.width]
        return out


class NativeResidual(RunsLayer):
    """SEANet's residual block as one call of native.c. None of its convolutions may have spare columns."""

    def __init__(self, block: ResidualLayers) -> None:
        self.block = block  # The plan points into the block's convolutions.
        self.narrow = cast(NativeConv, block.narrow)
        self.reader = cast(NativeConv, block.first or block.narrow)
        self.width = cast(NativeConv, block.widen).width
        addresses = []
        for conv in (block.first, block.narrow, block.widen, block.shortcut):
            addresses.append(cast(NativeConv, conv).plan_address if conv else 0)
        self.plan = struct.pack("5q", *addresses, block.centre)  # the struct `residual_block`

    def forward_runs(self, runs: Runs) -> Tensor:
        narrow = self.narrow
        segments = SegmentTable(runs, reader=self.reader, reach=narrow.reach, stride=1, group=narrow.group)
        rows = segments.output_rows
        out = empty_floats(rows, self.width)
        call_with_scratch(narrow.library.residual, self.plan, segments.packed, rows, out.data_ptr())
        return out


class SegmentTable:
    """A layer's input as native.c takes it: an array of the struct `segment`, with one for each run.

    The rows must have the channels of the convolution `reader`, which also lends its row of zeros. `reach`,
    `stride` and `group` are the whole layer's.

    Attributes:
        packed: The bytes of the array.
        output_rows: The number of rows that the layer makes of this input.
    """

    def __init__(self, runs: Runs, reader: NativeConv, reach: int, stride: int, group: int) -> None:
        channels = reader.channels
        # A tile that was not contiguous has been copied, and the copy must live as long as the table.
        self.tiles = {number: require_rows(tile, channels) for number, tile in runs.tiles.items()}
        tile_addresses = {number: tile.data_ptr() for number, tile in self.tiles.items()}
        zeros_address = reader.zero_row.data_ptr()
        row_bytes = FLOAT_BYTES * channels

        fields: list[int] = []
        input_rows = 0
        for source, offset, count in runs.iterate():
            if offset == ZERO_ROW:
                fields += [zeros_address, count * channels]
            else:
                fields += [tile_addresses[source] + offset * row_bytes, count * channels]
            input_rows += count
        self.packed = struct.pack(f"{len(fields)}q", *fields)
        self.output_rows = (input_rows - reach) // stride + 1
        if self.output_rows % group:
            raise ValueError(f"{self.output_rows} rows are not whole groups of {group}")
