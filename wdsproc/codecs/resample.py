"""Resampling with the taps of `torchaudio.functional.resample`, in bounded memory at any rate.

torchaudio applies a dense `[phases, period]` kernel, which is gigabytes for a rate that shares no
factor with the target. Nearly all of it is zero, so we keep the band around its diagonal.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

ZERO_CROSSINGS = 6
ROLLOFF = 0.99
_PHASES_PER_BAND = 64
_VALUES_PER_STEP = 1 << 22


def resampled_length(samples: int, rate: int, target: int) -> int:
    if rate == target:
        return samples
    period, phases = _reduced(rate, target)
    # torchaudio rounds the quotient to float32 first, which shows on long clips.
    return min(math.ceil(np.float32(phases * samples / period)), (samples // period + 1) * phases)


def resample(clip: Tensor, rate: int, target: int) -> Tensor:
    """`[samples]` at `rate` to `[samples]` at `target`, on the clip's device."""
    if rate == target:
        return clip
    period, phases = _reduced(rate, target)
    reach, bands = _bands(period, phases, clip.device)
    frames = pad(clip, (reach, reach + period)).unfold(0, 2 * reach + period, period)
    out = clip.new_empty(len(frames), phases)
    step = max(1, _VALUES_PER_STEP // len(bands[0][2]))
    for start in range(0, len(frames), step):
        rows = slice(start, start + step)
        for phase, first, taps in bands:
            inputs = frames[rows, first : first + len(taps)].contiguous()
            out[rows, phase : phase + taps.shape[1]] = inputs @ taps
    return out.view(-1)[: resampled_length(len(clip), rate, target)]


def resample_with_torchaudio(clip: Tensor, rate: int, target: int) -> Tensor:
    """The reference engine's resampler, except where its kernel or its buffers would be huge."""
    from torchaudio.functional import resample as upstream

    if math.prod(_reduced(rate, target)) > _VALUES_PER_STEP:
        return resample(clip, rate, target)
    return upstream(clip, rate, target)


def _reduced(rate: int, target: int) -> tuple[int, int]:
    common = math.gcd(rate, target)
    return rate // common, target // common


@lru_cache(maxsize=32)
def _bands(period: int, phases: int, device: torch.device) -> tuple[int, list[tuple[int, int, Tensor]]]:
    """How far the filter reaches, and for each band its first phase, first input and `[inputs, phases]`.

    The operations are in float32 and in torchaudio's order, as its rounding is part of the result.
    """
    cutoff = min(period, phases) * ROLLOFF
    reach = math.ceil(ZERO_CROSSINGS * period / cutoff)
    bands = []
    for phase in range(0, phases, _PHASES_PER_BAND):
        stop = min(phase + _PHASES_PER_BAND, phases)
        first = max(0, phase * period // phases - 1)
        last = min(stop * period // phases + 2 * reach + 2, 2 * reach + period)
        inputs = torch.arange(first - reach, last - reach, dtype=torch.float32) / period
        outputs = torch.arange(-phase, -stop, -1, dtype=torch.float32) / phases
        distance = ((inputs[:, None] + outputs) * cutoff).clamp(-ZERO_CROSSINGS, ZERO_CROSSINGS)
        hann = torch.cos(distance * math.pi / ZERO_CROSSINGS / 2) ** 2
        angle = distance * math.pi
        sinc = torch.where(angle == 0, 1.0, angle.sin() / angle)
        bands.append((phase, first, (sinc * (hann * (cutoff / period))).to(device)))
    return reach, bands
