"""The C kernels against torch's, in every build that this CPU can run."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from devkit.models import exact_snake, snake_cases, snake_unit_of
from wdsproc.codecs.kernels.base import Kernels, ResidualLayers
from wdsproc.codecs.kernels.native import library as native_library
from wdsproc.codecs.kernels.native.kernels import NativeKernels
from wdsproc.codecs.kernels.native.library import open_library
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.packed import PackedClips

PLAIN = Kernels(torch.device("cpu"))
WIDTHS = st.sampled_from([1, 5, 16, 32, 48, 160, 544])
ACTIVATIONS = st.sampled_from(["identity", "elu", "gelu"])


@pytest.fixture(scope="module", params=["avx2", "avx512"])
def native(request):
    spec = find_spec(f"wdsproc.codecs.kernels.native._native_{request.param}")
    if not spec or torch.backends.cpu.get_cpu_capability().lower() not in (request.param, "avx512"):
        pytest.skip(f"the {request.param} kernels were not built, or this CPU cannot run them")
    return NativeKernels(open_library(spec.origin))


def affine(width, channels, taps):
    return torch.randn(width, channels, taps) / (channels * taps) ** 0.5, torch.randn(width)


def in_pieces(x, cuts):
    pieces = [piece.clone() for piece in x.tensor_split(sorted(cut % len(x) for cut in cuts))]
    counts = np.array([len(piece) for piece in pieces])
    return Runs(dict(enumerate(pieces)), np.arange(len(pieces)), np.zeros_like(counts), counts)


@settings(max_examples=60)
@given(
    shape=st.sampled_from([(1, 1), (3, 1), (5, 1), (7, 1), (2, 2), (3, 2), (4, 2), (10, 5)]),
    channels=WIDTHS,
    width=WIDTHS,
    groups=st.integers(1, 120),
    activation=ACTIVATIONS,
    cuts=st.lists(st.integers(0, 1000), max_size=4),
)
def test_convolution(native, shape, channels, width, groups, activation, cuts):
    torch.manual_seed(0)
    (taps, stride), (weight, bias) = shape, affine(width, channels, shape[0])
    conv = native.conv(weight, bias, stride, activation)
    rows = groups * conv.group
    x, add = torch.randn((rows - 1) * stride + taps, channels), torch.randn(rows, width)
    plain = functional.conv1d(x.T[None], weight, bias, stride)[0].T
    torch.testing.assert_close(conv(x, add), PLAIN.activate(plain + add, activation), rtol=1e-5, atol=2e-5)
    assert torch.equal(native.apply_to_runs(conv, in_pieces(x, cuts)), conv(x))
    assert torch.equal(conv(x[: (conv.group - 1) * stride + taps]), conv(x)[: conv.group])


@settings(max_examples=40)
@given(
    channels=st.sampled_from([8, 32, 64, 96, 256, 288]),
    patch=st.sampled_from([None, 8, 11]),
    groups=st.integers(1, 300),
    shortcut=st.booleans(),
    centre=st.integers(1, 2),
    cuts=st.lists(st.integers(0, 1000), max_size=4),
)
def test_residual_block(native, channels, patch, groups, shortcut, centre, cuts):
    def block(kernels):
        torch.manual_seed(0)
        first = kernels.conv(*affine(channels, patch, 1)) if patch else None
        narrow = kernels.conv(*affine(channels // 2, channels, 3), 1, "elu")
        widen = kernels.conv(*affine(channels, channels // 2, 1), 1, "elu")
        skip = kernels.conv(*affine(channels, patch or channels, 1)) if shortcut else None
        return kernels.residual(ResidualLayers(first, narrow, widen, skip, centre))

    ours, plain, x = block(native), block(PLAIN), torch.randn(4 * groups + 2, patch or channels)
    torch.testing.assert_close(native.apply_to_runs(ours, in_pieces(x, cuts)), plain(x), rtol=1e-5, atol=2e-5)


@settings(max_examples=40)
@given(
    channels=st.sampled_from([5, 16, 48, 64, 192]),
    depthwise=st.booleans(),
    dilation=st.sampled_from([1, 3, 9]),
    after=st.booleans(),
    rows=st.integers(1, 700),
    cuts=st.lists(st.integers(0, 1000), max_size=4),
)
def test_snake_unit(native, channels, depthwise, dilation, after, rows, cuts):
    unit, exact = snake_unit_of(channels, depthwise, dilation, after)
    for kernels in (native, PLAIN):
        run, group = kernels.snake_unit(unit)
        x = torch.randn(-(-rows // group) * group + 6 * dilation, channels)
        torch.testing.assert_close(
            kernels.apply_to_runs(run, in_pieces(x, cuts)).double(), exact(x), rtol=0, atol=4e-5
        )


@pytest.mark.parametrize(("channels", "rows"), [(5, 3), (32, 1), (48, 103)])
def test_depthwise_convolution(native, channels, rows):
    (weight, bias), x = affine(channels, 1, 7), torch.randn(rows + 18, channels)
    for kernels in (native, PLAIN):
        exact = functional.conv1d(x.T, weight, bias, dilation=3, groups=channels).T
        torch.testing.assert_close(kernels.depthwise_conv(weight, bias, 3)(x), exact)


def test_snake_is_as_close_as_float32_allows(native):
    x, alpha = snake_cases()
    for kernels in (native, PLAIN):
        assert ((kernels.snake(alpha)(x) - exact_snake(x, alpha)).abs() <= 4e-7 * x.abs()).all()


@settings(max_examples=25)
@given(taps=st.sampled_from([2, 5, 16, 128]), lengths=st.lists(st.integers(1, 300), min_size=1, max_size=4))
def test_grouped_convolution_pads_each_clip_alone(native, taps, lengths):
    torch.manual_seed(0)
    (weight, bias), clips = affine(24, 6, taps), [torch.randn(length, 24) for length in lengths]
    alone = [functional.conv1d(x.T, weight, bias, padding=taps // 2, groups=4).T[: len(x)] for x in clips]
    for kernels in (native, PLAIN):
        ours = kernels.grouped_conv(weight, bias, 4)(PackedClips.of(clips))
        torch.testing.assert_close(ours, torch.cat(alone), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("activation", ["elu", "gelu"])
def test_activations_are_as_close_as_float32_allows(native, activation):
    x = torch.cat(
        [torch.linspace(-20, 20, 1 << 16), torch.tensor([-1e30, -200, -1e-30, 0, 1e-9, 90, 1e5, 1e30] * 2)]
    )
    exact = getattr(functional, activation)(x.double())
    torch.testing.assert_close(native.activate(x, activation).double(), exact, rtol=2e-7, atol=2e-7)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 150) | st.sampled_from([64, 513, 600]), min_size=1, max_size=3),
    window=st.sampled_from([None, 1, 7, 64, 250]),
    width=st.sampled_from([1, 12, 64, 80]),
    loudness=st.sampled_from([1, 6]),
)
def test_attention(native, lengths, window, width, loudness):
    torch.manual_seed(0)
    qkv, exact = loudness * torch.randn(sum(lengths), 3, 2, width), []
    for clip in qkv.double().split(lengths):
        mask = torch.ones(len(clip), len(clip), dtype=torch.bool).tril().triu(1 - window) if window else None
        exact.append(functional.scaled_dot_product_attention(*clip.permute(1, 2, 0, 3), mask).transpose(0, 1))
    for kernels in (PLAIN, native):
        out = torch.empty(sum(lengths), 2, width)
        kernels.attention(lengths, window)(qkv, out)
        torch.testing.assert_close(out.double(), torch.cat(exact), rtol=0, atol=5e-6 * loudness**3)
    alone = torch.empty(lengths[-1], 2, width)
    native.attention(lengths[-1:], window)(qkv[-len(alone) :], alone)
    assert torch.equal(alone, out[-len(alone) :])


def test_lstm(native):
    torch.manual_seed(0)
    weights = [parameter.detach() * 8 for parameter in torch.nn.LSTM(20, 272).parameters()]
    batches = np.array([15, 15, 13, 7, 1, 1])
    x, start = torch.randn(batches.sum(), 20), torch.randn(2, 15, 272)
    ours, plain = start.clone(), start.clone()
    out = native.lstm_direction(*weights)(x, batches, *ours)
    torch.testing.assert_close(out, PLAIN.lstm_direction(*weights)(x, batches, *plain), rtol=0, atol=2e-4)
    torch.testing.assert_close(ours, plain, rtol=0, atol=2e-4)


def test_a_build_of_other_sources_is_not_called(native, monkeypatch):
    monkeypatch.setattr(native_library, "_REVISION", 0)
    with pytest.warns(RuntimeWarning, match="install wdsproc again"):
        assert open_library(native.library._name) is None


def test_a_wrong_shape_never_reaches_c(native):
    with pytest.raises(ValueError, match="expected float32"):
        native.linear(torch.ones(32, 32))(torch.ones(4, 16))
    with pytest.raises(ValueError, match="expected contiguous float32"):
        native.attention([4], None)(torch.ones(4, 3, 2, 8), torch.ones(4, 2, 16))
