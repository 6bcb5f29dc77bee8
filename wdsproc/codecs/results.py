"""The checks on what a plug-in or a reference codec returns, before it is stored.

The arrays must have the axes that the codec states, and no value may change on the way to the stated type.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs import devices
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.samples.arrays import PackedTokens

_FRAME_TOLERANCE = 2  # An axis may differ by this much from the frames that a clip's length implies.


def check_and_download(
    results: object, clips: Sequence[Tensor], info: StreamInfo, settings: CodecSettings, *, is_plugin: bool
) -> PackedTokens:
    """Check what a codec's `encode` returned for clips of `[samples]`, and pack it on the host.

    Each result must have the axes `info.axes`. Only a plug-in is suspected of swapping its axes, because a
    built-in codec may pad a clip by several frames.
    """
    culprit = f"the codec {settings.name} ({info.name})"
    arrays = _list_arrays(results, len(clips), info, culprit)
    shapes = [list(array.shape) for array in arrays]

    time_axis = info.axes.index("frames")
    shapes_without_time = {(*shape[:time_axis], *shape[time_axis + 1 :]) for shape in shapes}
    if (is_plugin and _has_swapped_axes(shapes, clips, info)) or len(shapes_without_time) > 1:
        raise UsageError(
            f"{culprit} gave shapes such as {shapes[:3]}, which do not have the axes {info.axes}"
        )

    codebooks = 1
    if "codebooks" in info.axes:
        codebooks = shapes[0][info.axes.index("codebooks")]
    if settings.codebooks not in (None, codebooks):
        raise UsageError(
            f"{culprit} gave {codebooks} codebooks, so it does not obey --codebooks {settings.codebooks}"
        )

    packed = torch.cat(arrays, time_axis)
    dtype = getattr(torch, info.dtype)
    if dtype.is_floating_point or dtype.is_complex:
        values = devices.download(packed.to(dtype))
        if not np.isfinite(values).all():
            raise UsageError(f"{culprit} gave values that are not finite in {info.dtype}")
    else:
        values = _download_codes(packed, info, culprit)
    return PackedTokens(values, [shape[time_axis] for shape in shapes], time_axis)


def _list_arrays(results: object, clip_count: int, info: StreamInfo, culprit: str) -> list[Tensor]:
    """Return the results as a list, if they are one tensor for each clip with as many axes as stated."""
    items = []
    if isinstance(results, (Sequence, Tensor)):
        items = list(results)
    arrays = [item for item in items if isinstance(item, Tensor)]
    if len(items) == len(arrays) == clip_count and all(array.ndim == len(info.axes) for array in arrays):
        return arrays

    if arrays:
        description = f"{len(arrays)} like {list(arrays[0].shape)}"
    elif items:
        description = f"a {type(items[0]).__name__}"
    else:
        description = f"a {type(results).__name__}"
    raise UsageError(
        f"{culprit} must return one tensor with axes {info.axes} for each clip, "
        f"but for {clip_count} gave {description}"
    )


def _has_swapped_axes(shapes: Sequence[list[int]], clips: Sequence[Tensor], info: StreamInfo) -> bool:
    """Tell whether every clip's frames lie along the axis beside the stated one, and not along that one."""
    time_axis = info.axes.index("frames")
    for shape, clip in zip(shapes, clips, strict=True):
        expected_frames = len(clip) * info.frame_rate / info.sample_rate
        time_axis_fits = abs(shape[time_axis] - expected_frames) <= _FRAME_TOLERANCE
        other_axis_fits = abs(shape[time_axis - 1] - expected_frames) <= _FRAME_TOLERANCE
        if time_axis_fits or not other_axis_fits:
            return False
    return True


def _download_codes(codes: Tensor, info: StreamInfo, culprit: str) -> np.ndarray:
    """Return codes with the axes `info.axes` on the host, in the integer type `info.dtype`."""
    if codes.is_floating_point():
        codes = codes.double()
    original = devices.download(codes)
    with np.errstate(invalid="ignore"):
        converted = original.astype(info.dtype)

    if info.codebook_size:
        outside = original[(original < 0) | (original >= info.codebook_size)]
        if outside.size:
            raise UsageError(
                f"{culprit} gave the code {outside[0]:.10g}, outside its codebook of {info.codebook_size}"
            )
    changed = original[converted != original]
    if changed.size:
        raise UsageError(
            f"{culprit} gave {changed[0]:.10g}, which {info.dtype} cannot hold: "
            "state its codebook_size or dtype"
        )
    return converted
