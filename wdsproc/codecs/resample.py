"""Resampling with the taps of `torchaudio.functional.resample`, in bounded memory at any rate.

With the ratio of the two rates in lowest terms, each `period` input samples give `phases` output samples.
From 44,100 Hz to 24,000 Hz, the period is 147 and there are 80 phases. Each phase has its own taps, which
span `reach` input samples on either side of the output.

torchaudio applies all taps as one dense matrix, which takes gigabytes for a rate that shares no factor with
the target. Nearly all of that matrix is zero, so this module keeps only bands along its diagonal:

               phases
            +----+ .    .
            | 0  +----+ .        Each band is a dense `[inputs, phases]` block
    inputs  +----+ 1  +----+     of 64 phases at most.
              .  +----+ 2  |
              .    .  +----+
"""

import importlib
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.devices import upload
from wdsproc.core.errors import UsageError, first_line

ZERO_CROSSINGS = 6
ROLLOFF = 0.99
_PHASES_PER_BAND = 64
_VALUES_PER_STEP = 1 << 22  # This bounds the input of one matrix product.


class _Band(NamedTuple):
    """The place of one band in the matrix of all taps."""

    first_phase: int
    first_input: int
    inputs: int
    phases: int


class PhaseTaps(NamedTuple):
    """A filter for kernels that work out one output at a time.

    Output `n` uses column `n % phases` of the taps, and its first input is `n * period // phases - reach`.
    """

    period: int
    reach: int
    taps: Tensor  # [2 * reach + 1, phases]


def resampled_length(samples: int, rate: int, target: int) -> int:
    """Return how many samples torchaudio makes of a clip of `samples`, from `rate` to `target`."""
    if rate == target:
        return samples
    period, phases = _reduce_ratio(rate, target)
    # torchaudio rounds the quotient to float32 first, which shows on long clips.
    rounded_length = math.ceil(np.float32(phases * samples / period))
    filter_outputs = (samples // period + 1) * phases
    return min(rounded_length, filter_outputs)


def resample(clip: Tensor, rate: int, target: int) -> Tensor:
    """Resample `[samples]` at `rate` to `[samples]` at `target`, on the clip's device."""
    if rate == target:
        return clip
    period, phases = _reduce_ratio(rate, target)
    return _apply_filter(clip, period, phases)[: resampled_length(len(clip), rate, target)]


def resample_by_rate(clips: Sequence[Tensor], rates: Sequence[int], target: int) -> list[Tensor]:
    """Resample many clips of `[samples]`, each from its own rate, in a few calls for each distinct rate."""
    results_by_rate = {}
    for rate in set(rates):
        group = [clip for clip, clip_rate in zip(clips, rates, strict=True) if clip_rate == rate]
        results_by_rate[rate] = iter(_resample_together(group, rate, target))
    return [next(results_by_rate[rate]) for rate in rates]


def _resample_together(clips: Sequence[Tensor], rate: int, target: int) -> list[Tensor]:
    """Resample clips of `[samples]` that have the same rate, as one long signal.

    Each clip begins on a whole period, and is followed by more silence than the filter reaches across. So
    it gets the result that it would get alone.
    """
    if rate == target or len(clips) == 1:
        return [resample(clip, rate, target) for clip in clips]
    period, phases = _reduce_ratio(rate, target)
    reach = _count_reach(period, phases)
    lengths = [len(clip) for clip in clips]
    period_counts = [(length + reach) // period + 2 for length in lengths]  # These include the silence.

    silence = clips[0].new_zeros(reach + 2 * period)
    pieces = []
    for clip, length, period_count in zip(clips, lengths, period_counts, strict=True):
        pieces.append(clip)
        pieces.append(silence[: period_count * period - length])
    signal = torch.cat(pieces)
    output = _apply_filter(signal, period, phases)

    starts = np.cumsum([0, *period_counts[:-1]]) * phases
    sizes = [resampled_length(length, rate, target) for length in lengths]
    return [output[start : start + size] for start, size in zip(starts.tolist(), sizes, strict=True)]


def _apply_filter(clip: Tensor, period: int, phases: int) -> Tensor:
    """Filter `[samples]` to `[(samples // period + 1) * phases]`, of which the caller cuts off the end."""
    reach = _count_reach(period, phases)
    bands, flat_taps = _make_bands(period, phases)
    # The taps are uploaded for each use. In a cache, they could be freed while another stream reads them.
    pieces = upload(flat_taps, clip.device).split([band.inputs * band.phases for band in bands])
    band_taps = [piece.view(band.inputs, band.phases) for band, piece in zip(bands, pieces, strict=True)]

    # A frame holds all inputs that one period's outputs depend on: [periods, 2 * reach + period].
    frames = pad(clip, (reach, reach + period)).unfold(0, 2 * reach + period, period)
    output = clip.new_empty(len(frames), phases)
    frames_per_step = max(1, _VALUES_PER_STEP // bands[0].inputs)
    for start in range(0, len(frames), frames_per_step):
        rows = slice(start, start + frames_per_step)
        for band, taps in zip(bands, band_taps, strict=True):
            inputs = frames[rows, band.first_input : band.first_input + band.inputs].contiguous()
            output[rows, band.first_phase : band.first_phase + band.phases] = inputs @ taps
    return output.view(-1)


def require_torchaudio() -> None:
    """Raise UsageError unless torchaudio loads. pip may pick one that does not fit the installed torch."""
    try:
        importlib.import_module("torchaudio.functional")
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"the reference engine needs torchaudio, which does not load ({first_line(error)}); "
            f"install the torchaudio that was built for torch {torch.__version__}"
        ) from error


def resample_with_torchaudio(clip: Tensor, rate: int, target: int) -> Tensor:
    """Resample `[samples]` for the reference engine.

    torchaudio does the work, except at rates for which its matrix or its buffers would be huge.
    """
    from torchaudio.functional import resample as torchaudio_resample

    period, phases = _reduce_ratio(rate, target)
    if period * phases > _VALUES_PER_STEP:
        return resample(clip, rate, target)
    return torchaudio_resample(clip, rate, target)


def _reduce_ratio(rate: int, target: int) -> tuple[int, int]:
    """Return the period and the number of phases, which are the two rates in lowest terms."""
    divisor = math.gcd(rate, target)
    return rate // divisor, target // divisor


def _count_reach(period: int, phases: int) -> int:
    """Return how many input samples the filter spans on either side."""
    return math.ceil(ZERO_CROSSINGS * period / (min(period, phases) * ROLLOFF))


@lru_cache(maxsize=32)
def _make_bands(period: int, phases: int) -> tuple[list[_Band], Tensor]:
    """Return the bands, and the `[inputs, phases]` taps of all of them, flattened and end to end."""
    reach = _count_reach(period, phases)
    bands = []
    flat_taps = []
    for first_phase in range(0, phases, _PHASES_PER_BAND):
        stop_phase = min(first_phase + _PHASES_PER_BAND, phases)
        first_input = max(0, first_phase * period // phases - 1)
        stop_input = min(stop_phase * period // phases + 2 * reach + 2, 2 * reach + period)
        bands.append(
            _Band(
                first_phase=first_phase,
                first_input=first_input,
                inputs=stop_input - first_input,
                phases=stop_phase - first_phase,
            )
        )
        positions = torch.arange(first_input - reach, stop_input - reach)[:, None]
        taps = _compute_taps(positions, torch.arange(first_phase, stop_phase), period, phases)
        flat_taps.append(taps.flatten())
    return bands, torch.cat(flat_taps)


@lru_cache(maxsize=32)
def taps_by_phase(rate: int, target: int) -> PhaseTaps:
    """Return the filter from `rate` to `target`, with only the taps within each phase's own reach."""
    if rate == target:
        return PhaseTaps(period=1, reach=0, taps=torch.ones(1, 1))
    period, phases = _reduce_ratio(rate, target)
    reach = _count_reach(period, phases)
    phase = torch.arange(phases)
    positions = phase * period // phases + torch.arange(-reach, reach + 1)[:, None]
    return PhaseTaps(period=period, reach=reach, taps=_compute_taps(positions, phase, period, phases))


def _compute_taps(positions: Tensor, phase: Tensor, period: int, phases: int) -> Tensor:
    """Return a Hann-windowed sinc, `[inputs, columns]`, with a column for each of the `[columns]` phases.

    `positions` is `[inputs, 1]` or `[inputs, columns]`, and counts input samples from the period's start.
    The operations are in float32 and in torchaudio's order, as its rounding is part of the result.
    """
    cutoff = min(period, phases) * ROLLOFF
    distance = (positions.float() / period + -phase.float() / phases) * cutoff
    distance = distance.clamp(-ZERO_CROSSINGS, ZERO_CROSSINGS)
    hann = torch.cos(distance * math.pi / ZERO_CROSSINGS / 2) ** 2
    angle = distance * math.pi
    sinc = torch.where(angle == 0, 1.0, angle.sin() / angle)
    return sinc * (hann * (cutoff / period))
