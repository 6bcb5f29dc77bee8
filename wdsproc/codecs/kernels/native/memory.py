"""Tensors in the form in which `native.c` reads them."""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

FLOAT_BYTES = 4
CACHE_LINE_FLOATS = 16


def empty_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def address_of(tensor: Tensor | None) -> int:
    """Return the address of the tensor's values, or the null pointer for None."""
    if tensor is None:
        return 0
    return tensor.data_ptr()


def require_rows(x: Tensor, channels: int) -> Tensor:
    """Return `x` in contiguous memory, or raise ValueError if it is not float32 `[rows, channels]`.

    C trusts its pointers, so a wrong shape or type has to stop here.
    """
    if x.shape[1] != channels or x.dtype != torch.float32:
        raise ValueError(f"expected float32 [rows, {channels}], got {x.dtype} {list(x.shape)}")
    return x.contiguous()


def require_shape(x: Tensor, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `x` is contiguous float32 of this shape."""
    if x.shape != shape or x.dtype != torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 {list(shape)}, got {x.dtype} {list(x.shape)}")


def pack_panels(library: ctypes.CDLL, *matrices: Tensor) -> Tensor:
    """Copy `[depth, width]` matrices into the order in which the products of products.h read them.

    Each matrix is cut into blocks of `library.depth_block()` rows. A block is stored panel by panel, and a
    panel is `library.panel()` columns of all the block's rows. The last panel is as wide as what is left,
    once zeros have filled its last vector. The result has room for `[matrices, depth, padded width]`.
    """
    depth, width = matrices[0].shape
    panel_width = library.panel()
    block_depth = library.depth_block()
    padding = -width % library.lanes()
    full_panels = (width + padding) // panel_width
    full_columns = full_panels * panel_width

    packed = _allocate_on_huge_pages(len(matrices), depth, width + padding)
    for matrix, packed_matrix in zip(matrices, packed, strict=True):
        for block, packed_block in zip(
            matrix.split(block_depth), packed_matrix.split(block_depth), strict=True
        ):
            if padding:
                block = pad(block, (0, padding))
            panels = block[:, :full_columns].unflatten(1, (full_panels, panel_width)).transpose(0, 1)
            last_panel = block[:, full_columns:]
            packed_panels, packed_last_panel = packed_block.view(-1).tensor_split([full_columns * len(block)])
            packed_panels.view(full_panels, len(block), panel_width).copy_(panels)
            packed_last_panel.view_as(last_panel).copy_(last_panel)
    return packed


def _allocate_on_huge_pages(*shape: int) -> Tensor:
    """Allocate floats through numpy, which asks for huge pages and so spares page faults and TLB misses.

    numpy does not align to cache lines, so the tensor begins at the first one within the array.
    """
    count = math.prod(shape)
    array = np.empty(count + CACHE_LINE_FLOATS, np.float32)
    bytes_to_next_line = -array.ctypes.data % (CACHE_LINE_FLOATS * FLOAT_BYTES)
    start = bytes_to_next_line // FLOAT_BYTES
    return torch.from_numpy(array[start : start + count]).view(shape)
