"""The weights and matrices of Winograd's form, which computes a convolution with fewer multiplications.

The form treats a few taps and a few rows as polynomials. Their values at a few points are multiplied, in one
matrix product for each point, and the results are mixed into the outputs. native.c does that at 4 points,
where mixing only adds and subtracts. points.h does it at 6 or 7 points, with the matrices from this module.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.kernels.native.memory import pack_panels

# The last point is always infinity, which is not listed. These points are short binary fractions, so that
# the matrices are exact in float32.
_FINITE_POINTS = (0, 1, -1, 0.5, -2, -0.5)
_PATCH_OUTPUTS = 4  # `PATCH_OUTPUTS` in points.h
_PATCHES_PER_BLOCK = 72


def transform_to_four_points(taps: Sequence[Tensor]) -> list[Tensor]:
    """Turn 2 or 3 `[depth, width]` taps into the weights for the points 0, 1, -1 and infinity."""
    even = taps[0]
    if len(taps) == 3:
        even = taps[0] + taps[2]
    odd = taps[1]
    return [taps[0], (even + odd) / 2, (even - odd) / 2, taps[-1]]


class WinogradForm:
    """A convolution of 3 or 7 taps, each `[depth, width]`, prepared for points.h.

    Four outputs take 6 products for 3 taps. Seven taps are cut into two parts of up to 4 taps, each at 7
    points, so four outputs take 13 products.

    Attributes:
        weights: The packed `[products, depth, width]` weights.
        group: The `Conv.group`.
        block_rows: The number of output rows that C computes at a time.
    """

    def __init__(self, library: ctypes.CDLL, taps: Sequence[Tensor], dilation: int) -> None:
        part_taps = min(len(taps), _PATCH_OUTPUTS)
        matrices = _make_matrices(part_taps)
        points = len(matrices.rows_to_points)
        taps_to_products = matrices.taps_to_points
        if len(taps) > part_taps:
            # Each point gets one product for each part, so the matrix becomes `[points * 2, 2 * part_taps]`.
            both_parts = np.einsum("pt,ab->pabt", matrices.taps_to_points, np.eye(2)).reshape(2 * points, -1)
            # The second part lacks its last tap, and that tap is all that the point at infinity sees.
            taps_to_products = both_parts[:-1, :-1]
        weights = torch.tensordot(torch.from_numpy(taps_to_products), torch.stack(list(taps)).double(), 1)
        self.weights = pack_panels(library, *weights)
        self.group = _PATCH_OUTPUTS * dilation
        self.block_rows = _PATCH_OUTPUTS * _PATCHES_PER_BLOCK

        self._rows_to_points = np.ascontiguousarray(matrices.rows_to_points, np.float32)
        self._points_to_outputs = np.ascontiguousarray(matrices.points_to_outputs, np.float32)
        second_part_points = len(taps_to_products) - points
        fields = struct.pack(  # the struct `winograd_form`
            "6q",
            points,
            dilation,
            second_part_points,
            self.block_rows,
            self._rows_to_points.ctypes.data,
            self._points_to_outputs.ctypes.data,
        )
        self.plan = ctypes.create_string_buffer(fields)


class _Matrices(NamedTuple):
    """The three transforms of Winograd's form, in float64. The last point is infinity."""

    rows_to_points: np.ndarray  # `[points, points]`
    taps_to_points: np.ndarray  # `[points, taps]`
    points_to_outputs: np.ndarray  # `[outputs, points]`


def _make_matrices(taps: int) -> _Matrices:
    """Work out the transforms for a convolution of so many taps, by Lagrange's interpolation."""
    points = _PATCH_OUTPUTS + taps - 1
    finite_points = np.array(_FINITE_POINTS[: points - 1])
    polynomials = []  # Each is zero at all finite points but one, and has its constant term first.
    gains = []  # Each is its polynomial's value at that one point.
    for index, point in enumerate(finite_points):
        other_points = np.delete(finite_points, index)
        polynomials.append(np.append(np.poly(other_points)[::-1], 0))
        gains.append(np.prod(point - other_points))
    polynomial_for_infinity = np.poly(finite_points)[::-1]

    # At infinity, the value of a polynomial is its last coefficient.
    tap_powers = np.vander(finite_points, taps, increasing=True)
    output_powers = np.vander(finite_points, _PATCH_OUTPUTS, increasing=True)
    return _Matrices(
        rows_to_points=np.array([*polynomials, polynomial_for_infinity]),
        taps_to_points=np.vstack([tap_powers / np.array(gains)[:, None], np.eye(taps)[-1]]),
        points_to_outputs=np.column_stack([output_powers.T, np.eye(_PATCH_OUTPUTS)[-1]]),
    )
