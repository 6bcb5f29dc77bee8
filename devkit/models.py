"""Small shapes of the real models, and ways to compare two engines."""

import json
import shutil
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import conv1d

from devkit.seeded import sound
from devkit.shapes import SMALL, codec_of
from wdsproc import CodecSettings, load_codec
from wdsproc.codecs.kernels.base import SnakeUnit

LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
TINY = SMALL | {"hubert-large": SMALL["hubert"] | LARGE}
# The slowest tests leave out the models that have the very layers of another.
DISTINCT = [name for name in TINY if name not in ("neucodec", "dac-24", "qwen3tts", "wavtokenizer")]


def clips_of(lengths, rate, seed=0):
    return [torch.from_numpy(sound(length, rate, seed + n)) for n, length in enumerate(lengths)]


def loaded(name, weights, **settings):
    return load_codec(CodecSettings(codec_of(name), weights and str(weights), device="cpu", **settings))


def changed_copy(folder, target, tensors=None, **config):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.th"))
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if tensors:
        save_file(tensors(load_file(Path(folder, "model.safetensors"))), target / "model.safetensors")
    return target


@cache
def engines(name, weights, **settings):
    """The fast engine and the reference, loaded once for all tests."""
    fast = CodecSettings(codec_of(name), weights, device="cpu", **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_codec(fast), load_codec(replace(fast, engine="reference"))


def assert_same(ours, theirs):
    """The promise: 99.9% of codes with last frames no worse, or features within 1e-3."""
    assert [a.shape for a in ours] == [b.shape for b in theirs]
    pairs = list(zip(ours, theirs, strict=True))
    if ours[0].is_floating_point():
        assert max(float((a - b).norm() / b.norm()) for a, b in pairs) < 1e-3
        return
    same = torch.cat([a == b for a, b in pairs], 1)
    # A near-tie changes the rest of its frame, so a small test has to allow for one frame.
    assert same.float().mean() >= 0.999 or (~same.all(0)).sum() <= 1
    assert sum(not torch.equal(a[:, -1], b[:, -1]) for a, b in pairs) <= len(pairs) // 100


def snake_unit_of(channels, depthwise, dilation, after=True):
    """A seeded unit, and the same written out in float64."""
    torch.manual_seed(0)
    alphas, terms = torch.rand(3, channels) * 3 - 0.5, 1 if depthwise else channels
    wide = torch.randn(channels, terms, 7) / (7 * terms) ** 0.5, torch.randn(channels)
    mix = torch.randn(channels, channels, 1) / channels**0.5, torch.randn(channels)

    def exact(x):
        inner = exact_snake(x.double(), alphas[0]).T
        inner = conv1d(inner, *(part.double() for part in wide), dilation=dilation, groups=channels // terms)
        out = conv1d(exact_snake(inner.T, alphas[1]).T, *(part.double() for part in mix)).T
        out += x[3 * dilation : -3 * dilation]
        return exact_snake(out, alphas[2]) if after else out

    return SnakeUnit(alphas[0], wide, dilation, alphas[1], mix, alphas[2] if after else None), exact


def exact_snake(x, alpha):
    return x.double() + (x * alpha).double().sin().square() / (alpha.double() + 1e-9)


def snake_cases():
    """Values from tiny to huge, for alphas from 0 to large."""
    sizes = torch.cat([torch.linspace(0, 30, 500), torch.logspace(-20, 14, 100)])
    alpha = torch.tensor([0, 1e-6, 1e-3, 0.05, -0.3, 1, 2.5, 40] * 2)
    return torch.cat([sizes, -sizes])[:, None].repeat(1, 16), alpha
