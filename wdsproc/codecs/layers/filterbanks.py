"""Kaldi's log mel filterbanks as w2v-BERT takes them: scaled by each clip's own statistics, and in pairs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_wave_flow
from wdsproc.codecs.packed import PackedClips

HOP_SAMPLES = 160
BINS = 80
_SAMPLE_RATE = 16000
_WINDOW_SAMPLES = 400
_FFT_SAMPLES = 512
_LOWEST_HERTZ = 20
_PREEMPHASIS = 0.97
_FULL_SCALE = 1 << 15  # Kaldi works on 16-bit samples.
_MIN_ENERGY = torch.finfo(torch.float32).eps
_VARIANCE_EPS = 1e-7
_VALUES_PER_SAMPLE = (
    16  # About so many values are made of each sample, and the size of a tile allows for them.
)


class Filterbanks:
    """A layer that maps clips of `[samples]` at 16 kHz to `[windows / 2, 2 * BINS]`, always in fp32.

    No window reaches past its clip, and each clip must have an even number of windows.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        povey_window = torch.hann_window(_WINDOW_SAMPLES, periodic=False, dtype=torch.float32).pow(0.85)
        self.window = povey_window.to(kernels.device)
        # A spectrum spans more orders of magnitude than a product on tensor cores keeps, hence float64.
        self.triangles = _make_triangles().to(kernels.device, torch.float64)

    def __call__(self, clips: Sequence[Tensor]) -> PackedClips:
        kernels = self.kernels.with_fp32()
        layer = Layer(
            self._compute_energies, in_channels=_VALUES_PER_SAMPLE, taps=_WINDOW_SAMPLES, stride=HOP_SAMPLES
        )
        flow = apply_layers(make_wave_flow(clips, kernels), [layer], kernels)
        normalized = _normalize_logarithms(collect(flow, BINS, kernels), flow.lengths)
        pairs = normalized.view(-1, 2 * BINS).to(self.kernels.dtype)
        return PackedClips(pairs, [windows // 2 for windows in flow.lengths])

    def _compute_energies(self, wave: Tensor) -> Tensor:
        """Map `[samples, 1]` to `[windows, BINS]`.

        The steps before the FFT are rounded as torchaudio's are, because an empty band holds only rounding.
        """
        windows = (wave[:, 0] * _FULL_SCALE).unfold(0, _WINDOW_SAMPLES, HOP_SAMPLES)
        windows = windows - windows.mean(1, keepdim=True)
        previous = torch.cat([windows[:, :1], windows[:, :-1]], 1)
        windows -= previous.mul_(_PREEMPHASIS)
        windows *= self.window
        spectrum = torch.fft.rfft(windows, _FFT_SAMPLES)[:, :-1]  # No triangle covers the highest frequency.
        return (spectrum.abs().square_().double() @ self.triangles).float()


def _make_triangles() -> Tensor:
    """Return the `[frequencies, BINS]` weights of triangles that are evenly spaced on the mel scale."""
    lowest = 1127 * math.log(1 + _LOWEST_HERTZ / 700)
    highest = 1127 * math.log(1 + _SAMPLE_RATE / 2 / 700)
    corners = lowest + torch.arange(BINS + 2, dtype=torch.float32) * ((highest - lowest) / (BINS + 1))
    hertz = torch.arange(_FFT_SAMPLES // 2, dtype=torch.float32) * (_SAMPLE_RATE / _FFT_SAMPLES)
    mels = 1127 * (1 + hertz[:, None] / 700).log()
    widths = corners.diff()
    rising = (mels - corners[:-2]) / widths[:-1]
    falling = (corners[2:] - mels) / widths[1:]
    return torch.minimum(rising, falling).clamp(min=0)


def _normalize_logarithms(energies: Tensor, lengths: list[int]) -> Tensor:
    """Take the logarithms of `[windows, BINS]`, and give each bin of each clip mean 0 and variance 1."""
    device = energies.device
    counts = upload(np.array(lengths), device)
    clip_of_row = upload(np.repeat(np.arange(len(lengths)), lengths), device)

    def reduce_clips(x: Tensor, reduction: str) -> Tensor:
        """Return `[clips, BINS]`. With `unsafe`, torch does not wait for a GPU to check the lengths."""
        return torch.segment_reduce(x, reduction, lengths=counts, unsafe=True)

    logarithms = energies.clamp(min=_MIN_ENERGY).log().double()
    centred = logarithms - reduce_clips(logarithms, "mean").index_select(0, clip_of_row)
    variance = reduce_clips(centred.square(), "sum") / (counts[:, None] - 1)

    is_silent = reduce_clips(energies, "max") <= _MIN_ENERGY
    distinct_lengths, index_of_clip = np.unique(lengths, return_inverse=True)
    residues = torch.stack([_find_residue_of_silence(length) for length in distinct_lengths.tolist()])
    residues = upload(residues, device).index_select(0, upload(index_of_clip, device))  # `[clips, BINS]`
    centred += (residues * is_silent).index_select(0, clip_of_row)
    return (centred * (variance + _VARIANCE_EPS).rsqrt().index_select(0, clip_of_row)).float()


def _find_residue_of_silence(windows: int) -> Tensor:
    """Return the `[BINS]` that upstream has left of digital silence, once it has subtracted the mean.

    That is only the rounding of its mean, which it takes on the CPU in fp32. But silence has no variance, so
    upstream magnifies this residue until it decides the tokens.
    """
    floor = torch.tensor(_MIN_ENERGY, dtype=torch.float32, device="cpu").log()
    return floor - floor.repeat(windows, BINS).mean(0)
