"""Resamples all clips of one rate in one launch, in plain float32."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.triton.launcher import Launcher
from wdsproc.codecs.kernels.triton.rows import require_rows
from wdsproc.codecs.packed import PackedClips, cut_into_blocks
from wdsproc.codecs.resample import resampled_length, taps_by_phase


def resample_packed(launcher: Launcher, clips: PackedClips, rates: Sequence[int], target: int) -> PackedClips:
    """Resample `[samples]` clips, each from its own rate, to the rate `target`."""
    out_lengths = [
        resampled_length(length, rate, target) for length, rate in zip(clips.lengths, rates, strict=True)
    ]
    waves = require_rows(clips.whole[:, None], 1)
    out = PackedClips(clips.whole.new_empty(sum(out_lengths)), out_lengths)
    block_samples = launcher.sizes.choose_side(max(out_lengths), launcher.sizes.values)
    clip, first_output = cut_into_blocks(np.array(out_lengths), block_samples)  # Both are `[blocks]`.
    block_table = np.stack(
        [clips.starts[clip], clips.starts[clip + 1], out.starts[clip], out.starts[clip + 1], first_output], 1
    )
    rate_of_block = np.array(rates)[clip]
    for rate in set(rates):
        period, reach, taps = taps_by_phase(rate, target)
        phases = taps.shape[1]
        blocks_at_rate = upload(block_table[rate_of_block == rate], launcher.device)
        launcher.launch(
            resample_block,
            (len(blocks_at_rate),),
            waves,
            blocks_at_rate,
            upload(taps, launcher.device),
            out.whole,
            period,
            phases,
            reach,
            SAMPLES=block_samples,
        )
    return out


@triton.jit(do_not_specialize=["period", "phases", "reach"], do_not_specialize_on_alignment=["waves"])
def resample_block(
    waves: tl.tensor,  # `[input samples]`
    block_table: tl.tensor,  # `[blocks, 5]`
    taps: tl.tensor,  # `[2 * reach + 1, phases]`
    out: tl.tensor,  # `[output samples]`
    period: int,
    phases: int,
    reach: int,
    SAMPLES: tl.constexpr,
) -> None:
    """Apply the filter of `taps_by_phase`. One program makes `SAMPLES` consecutive outputs of one clip.

    A row of `block_table` has the clip's start and stop in `waves`, its start and stop in `out`, and the
    block's first output within the clip. Each `period` inputs give `phases` outputs.
    """
    block_table += 5 * tl.program_id(0)
    in_start = tl.load(block_table)
    out_start = tl.load(block_table + 2)
    first_output = tl.load(block_table + 4)
    in_length = tl.load(block_table + 1) - in_start
    out_length = tl.load(block_table + 3) - out_start
    output = first_output + tl.arange(0, SAMPLES)  # `[SAMPLES]`, as are the blocks below
    first_input = output * period // phases - reach
    phase_taps = taps + output % phases
    total = tl.zeros([SAMPLES], tl.float32)
    for tap in range(2 * reach + 1):
        in_clip = (first_input + tap >= 0) & (first_input + tap < in_length)
        values = tl.load(waves + in_start + first_input + tap, in_clip, 0.0)
        total += values * tl.load(phase_taps + tap * phases)
    tl.store(out + out_start + output, total, output < out_length)
