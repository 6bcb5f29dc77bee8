"""Resampling all clips of one rate in one launch, in plain float32."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.triton.launcher import Launcher
from wdsproc.codecs.kernels.triton.rows import checked_rows
from wdsproc.codecs.packed import PackedClips, in_blocks
from wdsproc.codecs.resample import resampled_length, taps_by_phase


def resample_packed(launch: Launcher, clips: PackedClips, rates: Sequence[int], target: int) -> PackedClips:
    sizes = [
        resampled_length(length, rate, target) for length, rate in zip(clips.lengths, rates, strict=True)
    ]
    waves, size = (
        checked_rows(clips.whole[:, None], 1),
        launch.blocks.for_count(max(sizes), launch.blocks.values),
    )
    out = PackedClips(clips.whole.new_empty(sum(sizes)), sizes)
    clip, first = in_blocks(np.array(sizes), size)
    table = np.stack(
        [clips.starts[clip], clips.starts[clip + 1], out.starts[clip], out.starts[clip + 1], first], 1
    )
    for rate in set(rates):
        period, reach, taps = taps_by_phase(rate, target)
        chosen = upload(table[np.array(rates)[clip] == rate], launch.device)
        arguments = (waves, chosen, upload(taps, launch.device), out.whole, period, taps.shape[1], reach)
        launch(filter_block, (len(chosen),), *arguments, SAMPLES=size)
    return out


@triton.jit(do_not_specialize=["period", "phases", "reach"], do_not_specialize_on_alignment=["waves"])
def filter_block(
    waves: tl.tensor,
    table: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    period: int,
    phases: int,
    reach: int,
    SAMPLES: tl.constexpr,
) -> None:
    """`table` is `[blocks, 5]`: the clip's bounds in `waves` and in `out`, and the block's first output."""
    table += 5 * tl.program_id(0)
    start, out_start, first = tl.load(table), tl.load(table + 2), tl.load(table + 4)
    length, size = tl.load(table + 1) - start, tl.load(table + 3) - out_start
    output = first + tl.arange(0, SAMPLES)
    sample, taps = output * period // phases - reach, taps + output % phases
    total = tl.zeros([SAMPLES], tl.float32)
    for tap in range(2 * reach + 1):
        inside = (sample + tap >= 0) & (sample + tap < length)
        total += tl.load(waves + start + sample + tap, inside, 0.0) * tl.load(taps + tap * phases)
    tl.store(out + out_start + output, total, output < size)
