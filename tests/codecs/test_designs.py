"""Each design against float64, in the interpreter, with the blocks that a GPU gets but shorter strands."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import elu, pad

interpreter = pytest.importorskip("triton.runtime.interpreter")

from devkit.models import snake_unit_of  # noqa: E402
from tests.support.exact import affine, assert_close, convolved, scattered  # noqa: E402
from tests.support.guard import guarded  # noqa: E402
from wdsproc import CodecSettings, UsageError  # noqa: E402
from wdsproc.codecs.kernels.base import SeanetBlock  # noqa: E402
from wdsproc.codecs.kernels.choice import choose_kernels  # noqa: E402
from wdsproc.codecs.kernels.designs import DESIGNS  # noqa: E402

GAINS = (1.0, 1e-7, 7e4, 1e9)


def with_designs(capability=(9, 0)):
    torch.manual_seed(0)
    kernels = guarded(capability, designs=DESIGNS)
    kernels.launcher.sizes = replace(kernels.launcher.sizes, strand_rows=3)
    return kernels


@pytest.fixture(params=[(9, 0), (8, 9)], ids=["sm_90", "sm_89"])
def kernels(request):
    return with_designs(request.param)


@pytest.fixture
def steady_products(monkeypatch):
    """numpy's float32 product rounds a row by its place in the block, which a tensor core does not."""

    def dot(_, a, b, total, *options):
        exact = a.data.astype("f8") @ b.data.astype("f8") + total.data
        return interpreter.TensorHandle(exact.astype("f4"), total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def block_of(channels, shortcut=False, centre=2, inputs=None):
    """Returns the weights, and the block in float64."""
    first = None if inputs is None else torch.randn(channels, inputs) / inputs**0.5
    passing = affine(channels, inputs or channels, 1) if shortcut else None
    narrow, widen = affine(channels // 2, channels, 3), affine(channels, channels // 2, 1)

    def exact(x):
        y = x.double() if first is None else x.double() @ first.double().T
        skip = convolved(x, *passing) if passing else y
        return elu(convolved(elu(convolved(elu(y), *narrow)), *widen) + skip[centre:][: len(x) - 2])

    return SeanetBlock(first, narrow, widen, passing, centre), exact


@pytest.mark.parametrize(
    ("kernel", "rows", "shape"),
    [
        ("walk", 1, {"channels": 6}),
        ("walk", 200, {"channels": 64, "shortcut": True, "centre": 1}),
        ("walk", 20, {"channels": 32, "shortcut": True, "inputs": 8}),
        ("walk", 20, {"channels": 40, "centre": 1, "inputs": 6}),
        ("paired_products", 67, {"channels": 128}),
        ("paired_products", 5, {"channels": 70, "shortcut": True, "centre": 1}),
    ],
)
def test_a_seanet_block_is_one_kernel(kernels, kernel, rows, shape):
    block, exact = block_of(**shape)
    x = torch.randn(rows + 2, shape.get("inputs", shape["channels"]))
    runs = scattered(x, kernels)
    assert_close(kernels.apply_to_runs(kernels.seanet_block(block)[0], runs), exact(x))
    assert kernels.launcher.launched == ["locate_rows", kernel]


def stage_of(kernels, channels, stride):
    """Returns the stage, and in float64 its two layers, each with its own padding."""
    (block, exact), down = block_of(channels, inputs=8), affine(2 * channels, channels, 2 * stride)

    def of_clip(patches):
        made = exact(pad(patches, (0, 0, 2, 0)))
        return convolved(pad(made, (0, 0, stride, -len(made) % stride)), *down, stride)

    return kernels.seanet_stage(block, down, stride), of_clip


@pytest.mark.parametrize(("channels", "stride", "length"), [(40, 3, 31), (8, 2, 401)])
def test_the_first_stage_pads_as_its_two_layers_would(kernels, channels, stride, length):
    stage, exact = stage_of(kernels, channels, stride)
    patches = pad(torch.randn(length, 7), (0, 1), value=1.0)
    assert_close(stage(pad(patches, (0, 0, stride + 2, -length % stride))), exact(patches))
    assert kernels.launcher.launched == ["walk"]


@pytest.mark.parametrize(
    ("channels", "depthwise", "dilation", "after", "launched"),
    [
        (48, True, 9, True, ["depthwise_unit"]),
        (5, True, 1, False, ["depthwise_unit"]),
        (160, True, 3, False, ["depthwise_unit"]),
        (20, False, 3, True, ["filter_channels", "paired_products"]),
        (256, False, 1, False, ["split_rows", "wide_product", "product"]),
    ],
)
def test_snake_unit(channels, depthwise, dilation, after, launched):
    kernels = with_designs()
    unit, exact = snake_unit_of(channels, depthwise, dilation, after)
    x = torch.randn((70 if channels < 100 else 10) + 6 * dilation, channels)
    runs = scattered(x, kernels)
    assert_close(kernels.apply_to_runs(kernels.snake_unit(unit)[0], runs), exact(x), 3e-6)
    assert kernels.launcher.launched[1:] == launched


@pytest.mark.parametrize(
    ("rows", "channels", "width", "taps", "stride"), [(130, 64, 1536, 1, 1), (3, 192, 256, 12, 2)]
)
def test_wide_product(rows, channels, width, taps, stride):
    kernels = with_designs((9, 0) if taps > 1 else (8, 9))
    weight, bias = affine(width, channels, taps)
    conv = kernels.conv(weight, bias, stride, "gelu")
    x, add = torch.randn((rows - 1) * stride + taps, channels), torch.randn(rows, width)
    exact = functional.gelu(convolved(x, weight, bias, stride) + add)
    assert_close(conv(x, add), exact)
    assert kernels.launcher.launched == ["split_rows", "wide_product"]


@pytest.mark.parametrize("design", ["narrow_blocks", "paired_products", "depthwise_units", "wide_products"])
@pytest.mark.filterwarnings("ignore:overflow")  # in the branch of ELU that is not chosen
def test_no_loudness_overflows_or_touches_its_neighbours(design, steady_products):
    kernels, channels, reach = with_designs(), 64, 3
    if design == "depthwise_units":
        unit, exact = snake_unit_of(16, True, 1, False)
        run, channels, reach = kernels.snake_unit(unit)[0], 16, 7
    elif design == "wide_products":
        weight, _ = affine(512, channels, reach)
        run, exact = kernels.conv(weight, None), lambda x: convolved(x, weight, None)
    else:
        channels = 16 if design == "narrow_blocks" else 80
        block, exact = block_of(channels, shortcut=True)
        run = kernels.seanet_block(block)[0]
    clips = [torch.randn(11, channels) * gain for gain in GAINS]
    together = run(torch.cat(clips))
    assert_close(together, exact(torch.cat(clips)), 3e-6)
    assert torch.equal(together[11 : 23 - reach], run(clips[1]))
    assert kernels.applicable_designs == {design}


@pytest.mark.parametrize(
    ("lengths", "width", "gain"), [([1], 4, 1), ([65, 2, 64], 64, 1e6), ([3, 70], 12, 1e-6), ([18], 80, 1)]
)
def test_attention(kernels, lengths, width, gain):
    qkv = torch.randn(sum(lengths), 3, 2, width) * torch.tensor([gain, 1 / gain, gain])[:, None, None]
    clips = [clip.permute(1, 2, 0, 3) for clip in qkv.double().split(lengths)]
    exact = [functional.scaled_dot_product_attention(*clip).transpose(0, 1) for clip in clips]
    out = torch.empty(sum(lengths), 2, width)
    kernels.attention(lengths, None)(qkv, out)
    assert_close(out, torch.cat(exact), 1.5e-6)
    assert kernels.launcher.launched == ["split_keys", "attend_to_split"]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
def test_the_best_score_is_the_first_of_equals_and_always_in_the_codebook(kernels, steady_products):
    entries, bias, x = torch.randn(300, 40), torch.randn(300) - 50, torch.randn(70, 40)
    entries[[7, 9, 290]], bias[[7, 9, 290]] = 5 * x[0], -50
    x[1] = torch.nan
    codes = kernels.best_score(entries, bias)(x)
    exact = ((x.double()[:, None] * entries).sum(2) + bias).argmax(1)
    assert codes[0] == 7 and 0 <= codes[1] < 300 and torch.equal(codes[2:], exact[2:])


def test_the_environment_can_name_the_designs(monkeypatch):
    settings = CodecSettings("mimi", device="cpu", kernels="triton")
    monkeypatch.setenv("WDSPROC_DESIGNS", "best_scores, wide_products")
    assert choose_kernels(settings).designs == ["best_scores", "wide_products"]
    monkeypatch.setenv("WDSPROC_DESIGNS", "")
    assert choose_kernels(settings).designs == []
    monkeypatch.setenv("WDSPROC_DESIGNS", "quick")
    with pytest.raises(UsageError, match="WDSPROC_DESIGNS names quick"):
        choose_kernels(settings)
