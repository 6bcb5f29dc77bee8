"""Whisper's log-mel spectrogram, which has a frame of 128 bins for each 10 ms of sound at 16 kHz."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.clipwise import spread_clip_maxima
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_wave_flow
from wdsproc.codecs.packed import PackedClips

SAMPLE_RATE = 16000
MEL_BINS = 128
HOP = 160
FFT_SIZE = 400
MIN_SAMPLES = FFT_SIZE // 2 + 1  # A shorter clip cannot be reflected by half a window.
_MIN_POWER = 1e-10
_DYNAMIC_RANGE = 8.0  # A clip's spectrum is cut off this many powers of ten below its maximum.
# Slaney's mel scale is linear up to 1 kHz, and logarithmic above that.
_BREAK_HZ = 1000.0
_BREAK_MEL = 15.0
_LOG_HZ_PER_MEL = math.log(6.4) / 27


class MelFilters(NamedTuple):
    """The constants of the spectrogram."""

    window: Tensor  # [FFT_SIZE]
    bank: Tensor  # [MEL_BINS, FFT_SIZE / 2 + 1]


def make_mel_filters() -> MelFilters:
    """Return a Hann window, and triangles of equal area that are evenly spaced on Slaney's scale."""
    top_mel = _BREAK_MEL + math.log(SAMPLE_RATE / 2 / _BREAK_HZ) / _LOG_HZ_PER_MEL
    mels = np.linspace(0, top_mel, MEL_BINS + 2)
    linear_hz = mels * _BREAK_HZ / _BREAK_MEL
    logarithmic_hz = _BREAK_HZ * np.exp((mels - _BREAK_MEL) * _LOG_HZ_PER_MEL)
    corners = np.where(mels < _BREAK_MEL, linear_hz, logarithmic_hz)
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)

    bank = []
    for index in range(MEL_BINS):
        low, centre, high = corners[index : index + 3]
        bank.append(np.interp(frequencies, [low, centre, high], [0, 2 / (high - low), 0]))
    return MelFilters(window=torch.hann_window(FFT_SIZE), bank=torch.from_numpy(np.stack(bank)).float())


def compute_log_mel(clip: Tensor, filters: MelFilters) -> Tensor:
    """Map one clip, `[samples]`, to `[MEL_BINS, samples // HOP]`, for the reference engine."""
    spectrum = torch.stft(clip, FFT_SIZE, HOP, window=filters.window.to(clip.device), return_complex=True)
    power = spectrum[:, :-1].abs().square()
    log_mel = (filters.bank.to(clip.device) @ power).clamp(min=_MIN_POWER).log10()
    return _limit_and_scale(log_mel, log_mel.max())


class LogMel:
    """The spectrogram of many clips at once, with float32's accuracy at any precision."""

    def __init__(self, filters: MelFilters, kernels: Kernels) -> None:
        self.kernels = kernels.with_fp32()
        self.window = self.kernels.to_device(filters.window)
        self.bank = self.kernels.to_device(filters.bank.T)
        # Whisper reflects half a window on either side and drops the last frame, whose hop is left out here.
        padding = (FFT_SIZE // 2, FFT_SIZE // 2 - HOP)
        self.layer = Layer(
            self._transform, in_channels=1, taps=FFT_SIZE, stride=HOP, pad_mode="reflect", padding=padding
        )

    def __call__(self, clips: Sequence[Tensor]) -> PackedClips:
        """Map clips of `[samples]` to `[samples // HOP, MEL_BINS]` each."""
        kernels = self.kernels
        with kernels.active():
            flow = apply_layers(make_wave_flow(clips, kernels), [self.layer], kernels)
            log_mel = collect(flow, MEL_BINS, kernels)
        maxima = spread_clip_maxima(log_mel.amax(1), flow.lengths)
        return PackedClips(_limit_and_scale(log_mel, maxima[:, None]), flow.lengths)

    def _transform(self, samples: Tensor) -> Tensor:
        """Map `[samples, 1]` to the logarithms of `[frames, MEL_BINS]`, without padding."""
        frames = samples[:, 0].unfold(0, FFT_SIZE, HOP) * self.window
        parts = torch.view_as_real(torch.fft.rfft(frames)).square()  # [frames, frequencies, 2]
        power = parts[:, :, 0] + parts[:, :, 1]
        return (power @ self.bank).clamp_(min=_MIN_POWER).log10_()


def _limit_and_scale(log_mel: Tensor, maximum: Tensor) -> Tensor:
    """Raise the values that lie far below their clip's `maximum`, and bring all to about -1 to 1."""
    return (torch.maximum(log_mel, maximum - _DYNAMIC_RANGE) + 4.0) / 4.0
