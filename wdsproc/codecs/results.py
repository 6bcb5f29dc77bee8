"""What a codec returns, checked and brought to the host. No value may change on the way to its type."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs import devices
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.samples.arrays import PackedTokens


def checked_tokens(
    results: Any, clips: Sequence[Tensor], info: StreamInfo, settings: CodecSettings, foreign: bool
) -> PackedTokens:
    """Only a `foreign` codec is suspected of swapping its axes: ours may pad by several frames."""

    def refuse(fault: str) -> NoReturn:
        raise UsageError(f"the codec {settings.name} ({info.name}) {fault}")

    listed = list(results) if isinstance(results, (Sequence, Tensor)) else []
    shapes = [list(each.shape) for each in listed if isinstance(each, Tensor)]
    if not len(listed) == len(shapes) == len(clips) or any(len(shape) != len(info.axes) for shape in shapes):
        found = (
            f"{len(shapes)} like {shapes[0]}" if shapes else f"a {type((listed or [results])[0]).__name__}"
        )
        refuse(
            f"must return one tensor with axes {info.axes} for each clip, but for {len(clips)} gave {found}"
        )
    time = info.axes.index("frames")
    frames = [len(clip) * info.frame_rate / info.sample_rate for clip in clips]
    swapped = all(abs(s[time] - n) > 2 >= abs(s[time - 1] - n) for s, n in zip(shapes, frames, strict=True))
    if (swapped and foreign) or len({(*shape[:time], *shape[time + 1 :]) for shape in shapes}) > 1:
        refuse(f"gave shapes such as {shapes[:3]}, which do not have the axes {info.axes}")
    books = shapes[0][info.axes.index("codebooks")] if "codebooks" in info.axes else 1
    if settings.codebooks not in (None, books):
        refuse(f"gave {books} codebooks, so it does not obey --codebooks {settings.codebooks}")
    whole, kind = torch.cat(listed, time), getattr(torch, info.dtype)
    if kind.is_floating_point or kind.is_complex:
        values = devices.download(whole.to(kind))
        if not np.isfinite(values).all():
            refuse(f"gave values that are not finite in {info.dtype}")
    else:
        wide = devices.download(whole.double() if whole.is_floating_point() else whole)
        with np.errstate(invalid="ignore"):
            values = wide.astype(info.dtype)
        if info.codebook_size and (outside := wide[(wide < 0) | (wide >= info.codebook_size)]).size:
            refuse(f"gave the code {outside[0]:.10g}, outside its codebook of {info.codebook_size}")
        if (changed := wide[values != wide]).size:
            refuse(
                f"gave {changed[0]:.10g}, which {info.dtype} cannot hold: state its codebook_size or dtype"
            )
    return PackedTokens(values, [shape[time] for shape in shapes], time)
