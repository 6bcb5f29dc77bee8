"""Each plain Triton kernel against float64, in the interpreter, with the blocks that a GPU gets."""

from unittest import mock

import pytest
import torch
import torchaudio
from torch.nn import functional

triton = pytest.importorskip("triton")

from devkit.models import clips_of, exact_snake, snake_cases, snake_unit_of  # noqa: E402
from tests.support.exact import affine, assert_close, convolved, scattered  # noqa: E402
from tests.support.guard import guarded  # noqa: E402
from wdsproc.codecs.kernels.base import Kernels, LstmWeights, SeanetBlock  # noqa: E402
from wdsproc.codecs.kernels.triton.launcher import BlockSizes, Launcher  # noqa: E402
from wdsproc.codecs.kernels.triton.rows import copy_rows  # noqa: E402
from wdsproc.codecs.layers.lstm import Schedule  # noqa: E402
from wdsproc.codecs.layers.quantizer import ResidualQuantizer  # noqa: E402
from wdsproc.codecs.packed import PackedClips  # noqa: E402

PLAIN = Kernels(torch.device("cpu"))


@pytest.fixture(params=[(9, 0), (8, 9)], ids=["sm_90", "sm_89"])
def kernels(request):
    torch.manual_seed(0)
    return guarded(request.param)


@pytest.mark.parametrize(
    ("rows", "channels", "width", "taps", "stride", "activation"),
    [
        (1, 5, 3, 1, 1, "identity"),
        (65, 1, 20, 7, 1, "identity"),
        (33, 1, 130, 10, 5, "gelu"),
        (129, 12, 17, 3, 1, "elu"),
        (3, 65, 129, 4, 2, "elu"),
        (130, 64, 70, 5, 4, "gelu"),
    ],
)
def test_convolution(kernels, rows, channels, width, taps, stride, activation):
    weight, bias = affine(width, channels, taps)
    conv = kernels.conv(weight, bias, stride, activation)
    x, add = torch.randn((rows - 1) * stride + taps, channels), torch.randn(rows, width)
    runs, exact = scattered(x, kernels), convolved(x, weight, bias, stride)
    assert_close(kernels.apply_to_runs(conv, runs), PLAIN.activate(exact, activation))
    assert_close(conv(x, add), PLAIN.activate(exact + add, activation))


@pytest.mark.parametrize(
    ("channels", "depthwise", "dilation", "after"),
    [(48, True, 9, True), (5, True, 1, False), (20, False, 3, True)],
)
def test_snake_unit(kernels, channels, depthwise, dilation, after):
    (unit, exact), x = (
        snake_unit_of(channels, depthwise, dilation, after),
        torch.randn(70 + 6 * dilation, channels),
    )
    runs = scattered(x, kernels)
    assert_close(kernels.apply_to_runs(kernels.snake_unit(unit)[0], runs), exact(x), 3e-6)


def test_depthwise_convolution(kernels):
    (weight, bias), x = affine(130, 1, 7), torch.randn(40, 130)
    assert_close(
        kernels.depthwise_conv(weight, bias, 3)(x), convolved(x, weight, bias, dilation=3, groups=130)
    )


def test_snake_is_as_close_as_float32_allows():
    x, alpha = snake_cases()
    assert ((guarded().snake(alpha)(x) - exact_snake(x, alpha)).abs() <= 4e-7 * x.abs()).all()


def test_no_loudness_overflows_or_touches_its_neighbours(kernels):
    weight, _ = affine(20, 70, 1)
    gains = torch.tensor([1, 1e3, 65520, 1e-7, 1e20, 1e-20, 0, 1e36])[:, None]
    linear, x = kernels.conv(weight, None), torch.randn(8, 70) * gains
    out = linear(x)
    assert_close(out, convolved(x, weight, None))
    assert torch.equal(linear(x[3:4]), out[3:4])


def test_weights_of_any_size_keep_their_bits(kernels):
    weight = affine(5, 40, 1)[0] * torch.tensor([1e-12, 1e12, 0, 1, 7e4])[:, None, None]
    x = torch.randn(9, 40)
    assert_close(kernels.conv(weight, None)(x).T, convolved(x, weight, None).T)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("activation", ["identity", "elu", "gelu"])
def test_what_is_not_finite_stays_so_and_stays_in_its_row(activation):
    x = torch.ones(3, 8)
    x[0, 1], x[2, 5] = torch.inf, torch.nan
    out = guarded().conv(torch.ones(4, 8, 1), None, 1, activation)(x)
    assert out.isfinite().any(1).tolist() == [False, True, False]


@pytest.mark.filterwarnings("ignore:overflow")  # in the branch of ELU that is not chosen
@pytest.mark.parametrize("activation", ["elu", "gelu"])
def test_activations_are_as_close_as_float32_allows(activation):
    x = torch.cat([torch.arange(-160, 160) / 16, -(2.0 ** torch.arange(-40, 40, 4)), torch.tensor([0, 1024])])
    out = guarded().conv(torch.ones(1, 1, 1), None, 1, activation)(x[:, None])[:, 0]
    slack = 0 if activation == "elu" else 2e-7  # 1 + erf cancels in torch's float32 too
    torch.testing.assert_close(out.double(), PLAIN.activate(x.double(), activation), rtol=4e-7, atol=slack)


@pytest.mark.parametrize(("rows", "channels", "shortcut", "centre"), [(1, 6, False, 2), (67, 32, True, 1)])
def test_residual_block(kernels, rows, channels, shortcut, centre):
    first, second, skip = affine(channels // 2, channels, 3), affine(channels, channels // 2, 1), None
    x = torch.randn(rows + 2, channels)
    runs, passed = scattered(x, kernels), x[centre : centre + rows].double()
    if shortcut:
        skip = affine(channels, channels, 1)
        passed = convolved(passed, *skip)
    block = SeanetBlock(None, first, second, skip, centre)
    inner = functional.elu(convolved(functional.elu(x.double()), *first))
    exact = functional.elu(convolved(inner, *second) + passed)
    assert_close(kernels.apply_to_runs(kernels.seanet_block(block)[0], runs), exact)


@pytest.mark.parametrize("shape", [(1, 1), (1030, 1), (9, 130), (70, 3)])
def test_rows_are_copied_for_any_other_layer(shape):
    x, kernels = torch.randn(shape), guarded()
    assert torch.equal(kernels.apply_to_runs(lambda rows: rows, scattered(x, kernels)), x)


@pytest.mark.parametrize(("taps", "lengths"), [(2, [1]), (8, [3, 66, 1])])
def test_grouped_convolution_pads_each_clip_alone(kernels, taps, lengths):
    (weight, bias), clips = affine(12, 6, taps), [torch.randn(length, 12) for length in lengths]
    alone = [convolved(x, weight, bias, padding=taps // 2, groups=2)[: len(x)] for x in clips]
    assert_close(kernels.grouped_conv(weight, bias, 2)(PackedClips.of(clips)), torch.cat(alone))


def test_each_block_has_its_own_scales_and_biases(kernels):
    weight, x, (scales, biases) = torch.randn(20, 10), torch.randn(2, 128, 10), torch.randn(2, 2, 20)
    exact = functional.gelu(x.double() @ weight.double().T * scales[:, None] + biases[:, None])
    assert_close(kernels.blockwise_linear(weight, "gelu")(x, scales, biases), exact.flatten(0, 1))


@pytest.mark.parametrize(
    ("lengths", "window", "width", "gain"),
    [([1], None, 4, 1), ([65, 2, 64], None, 64, 1e6), ([3, 140], 70, 12, 1e-6), ([66], 1, 80, 1)],
)
def test_attention(kernels, lengths, window, width, gain):
    qkv, exact = (
        torch.randn(sum(lengths), 3, 2, width) * torch.tensor([gain, 1 / gain, gain])[:, None, None],
        [],
    )
    for clip in qkv.double().split(lengths):
        mask = torch.ones(len(clip), len(clip), dtype=torch.bool).tril().triu(1 - window) if window else None
        exact.append(functional.scaled_dot_product_attention(*clip.permute(1, 2, 0, 3), mask).transpose(0, 1))
    out = torch.empty(sum(lengths), 2, width)
    kernels.attention(lengths, window)(qkv, out)
    assert_close(out, torch.cat(exact), 1.5e-6)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (70, 12), (33, 64)])
def test_rotation(rows, width):
    qkv, angles = torch.randn(rows, 3, 2, width), torch.randn(rows, width // 2)
    exact = qkv.double()
    PLAIN.rotate(exact, angles.cos().double(), angles.sin().double())
    guarded().rotate(qkv, angles.cos(), angles.sin())
    assert_close(qkv, exact)


@pytest.mark.parametrize(("lengths", "width", "directions"), [([1], 70, 1), ([3, 1, 4] + [1] * 63, 20, 2)])
def test_lstm_across_blocks_of_steps(kernels, lengths, width, directions):
    model = torch.nn.LSTM(9, width, bidirectional=directions == 2).requires_grad_(False)
    lstm = kernels.lstm([LstmWeights(*(part.mul_(4).clone() for part in each)) for each in model.all_weights])
    x, out = torch.randn(sum(lengths), 9), torch.empty(sum(lengths), directions, width)
    for direction, rows, values in Schedule(lengths, kernels, 69).run(lstm, x, width, directions):
        out[rows, direction] = values
    assert_close(
        out.flatten(1), torch.cat([model.double()(clip)[0] for clip in x.double().split(lengths)]), 2e-6
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resampling_is_torchaudios_at_any_precision(precision):
    lengths, rates = [1, 2000, 441, 5, 700, 300, 2], [44100, 44100, 16000, 24000, 16000, 48000, 8000]
    clips = [clip * 1e4 ** (n % 2) for n, clip in enumerate(clips_of(lengths, 16000))]
    for clip, rate, ours in zip(
        clips, rates, guarded(precision=precision).resample(clips, rates, 24000), strict=True
    ):
        expected = torchaudio.functional.resample(clip, rate, 24000)
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6 * clip.abs().max())


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_lower_precision_reaches_the_layers_but_not_the_quantizer(precision):
    torch.manual_seed(0)
    kernels, (weight, bias), x = guarded(precision=precision), affine(16, 16, 1), torch.randn(64, 16)
    assert 1e-5 < (kernels.conv(weight, bias)(x) - convolved(x, weight, bias)).abs().max() < 5e-3
    entries = x[:1] + 0.02 * torch.randn(128, 16)  # too close together for 11 bits to tell apart
    frames = x[:1] + 0.02 * x
    nearest = torch.cdist(frames.double(), entries.double()).argmin(1)
    assert torch.equal(ResidualQuantizer([entries], kernels)(frames)[0].long(), nearest)
    rough = kernels.linear(entries, entries.square().sum(1) / -2)(frames).argmax(1)
    assert not torch.equal(rough, nearest)


def test_a_wrong_shape_never_reaches_a_kernel():
    kernels = guarded()
    with pytest.raises(ValueError, match="expected float32"):
        kernels.linear(torch.ones(32, 32))(torch.ones(4, 16))
    with pytest.raises(ValueError, match="to add to 3"):
        kernels.linear(torch.ones(8, 8))(torch.ones(4, 8), torch.ones(3, 8))
    with pytest.raises(ValueError, match="expected contiguous float32"):
        kernels.attention([4], None)(torch.ones(4, 3, 2, 8), torch.ones(4, 2, 16))


@pytest.mark.parametrize(("table", "fault"), [([0] * 31 + [32], "illegal load"), ([31] * 32, "a race")])
def test_the_guard_notices(table, fault):
    x = torch.zeros(64)[:32]
    with pytest.raises((AssertionError, triton.runtime.errors.InterpreterError), match=fault):
        guarded().launcher.launch(copy_rows, (2, 1), x, torch.tensor(table), x, 32, 1, ROWS=16, COLUMNS=1)


@pytest.mark.parametrize(("signature", "rest"), [("x at SIZE", (16,)), ("x at", ())], ids=["3.3 on", "3.2"])
def test_later_steps_call_the_compiled_kernel_as_its_triton_expects(signature, rest):
    kernel, compiled = mock.MagicMock(arg_names=["x", "at", "SIZE"]), mock.MagicMock()
    kernel.__getitem__.return_value.return_value = compiled
    compiled.src.signature = signature.split()
    launches = [((n, 1, 1), ("x", n)) for n in (3, 2)]
    Launcher(PLAIN.device, BlockSizes()).repeat(kernel, launches, SIZE=16, maxnreg=255)
    kernel.__getitem__.return_value.assert_called_once_with("x", 3, SIZE=16, maxnreg=255)
    compiled.__getitem__.assert_called_once_with((2, 1, 1))
    compiled.__getitem__.return_value.assert_called_once_with("x", 2, *rest)
