"""The matrices and weights of Winograd's form at 6 or 7 points, for `points.h`."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.kernels.native.library import in_panels

# Infinity comes last. These are short binary fractions, so that the matrices are exact in float32.
_POINTS = (0, 1, -1, 0.5, -2, -0.5)
_MADE = 4
_TILES = 72


class WinogradForm:
    """4 outputs from 6 products for 3 taps, or from 13 for 7 taps, which are two kernels of 4 at 7 points.

    Each of the `taps` is `[depth, width]`.
    """

    def __init__(self, library: ctypes.CDLL, taps: Sequence[Tensor], dilation: int) -> None:
        span = min(len(taps), _MADE)
        finite = np.array(_POINTS[: _MADE + span - 2])
        others = [np.delete(finite, n) for n in range(len(finite))]
        into = np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(finite)[::-1]])
        back = np.column_stack([np.vander(finite, _MADE, True).T, np.eye(_MADE)[-1]])
        gains = np.array([np.prod(point - rest) for point, rest in zip(finite, others, strict=True)])
        spread = np.vstack([np.vander(finite, span, True) / gains[:, None], np.eye(span)[-1]])
        if len(taps) > span:  # the second kernel lacks the last tap, which is all that infinity sees
            spread = np.einsum("pt,ab->pabt", spread, np.eye(2)).reshape(2 * len(into), -1)[:-1, :-1]
        planes = torch.tensordot(torch.from_numpy(spread), torch.stack(list(taps)).double(), 1)
        self.weights = in_panels(library, *planes)
        self.group, self.block = _MADE * dilation, _MADE * _TILES
        self._matrices = [np.ascontiguousarray(matrix, np.float32) for matrix in (into, back)]
        sizes = (len(into), dilation, len(spread) - len(into), self.block)
        self.plan = ctypes.create_string_buffer(
            struct.pack("6q", *sizes, *(matrix.ctypes.data for matrix in self._matrices))
        )
