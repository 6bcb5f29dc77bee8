"""Whether HuBERT would gain on this CPU from products of bfloat16 parts, as it does on a GPU from float16's.

The features come from real weights, with each convolution and linear layer worked out from the parts' exact
products and float32 sums, as AMX does it. Units are by 500 of the float32 frames as centroids. The speed is a
bound: that of a plain bfloat16 product of HuBERT's size, with no time for splitting or for float32 sums.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks import jobs
from benchmarks.common import Table
from wdsproc import CodecSettings
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.kernels.choice import choose_kernels

PRODUCTS = {1: 1, 2: 3, 3: 6}
"""By the number of parts of each value: the products that are large enough to matter."""
_CENTROIDS = 500


class SplitProducts(TorchFunctionMode):
    """Replaces the matrix products of torch's kernels."""

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.parts = parts

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function not in (torch.addmm, Tensor.addmm_):
            return function(*arguments, **(options or {}))
        total, x, weight = arguments
        weights = self._split(weight)
        product = sum(part @ sum(weights[: self.parts - n]) for n, part in enumerate(self._split(x)))
        return total.add_(product) if function is Tensor.addmm_ else total + product

    def _split(self, x: Tensor) -> list[Tensor]:
        parts: list[Tensor] = []
        for _ in range(self.parts):
            parts.append((x - sum(parts)).bfloat16().float())
        return parts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clips", type=int, default=30, help="of the speech")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    torch.set_num_threads(1)
    gain = _gain_of_bfloat16()
    settings = CodecSettings("hubert", jobs.weights_for("hubert", scratch), device="cpu", kernels="torch")
    encoder = Encoder([settings])
    waves = [(clip, jobs.RATE) for clip in jobs.speech_clips(arguments)[: arguments.clips]]
    (exact,) = encoder(waves)
    frames = np.concatenate(exact).astype(np.float64)
    centroids = frames[:: max(len(frames) // _CENTROIDS, 1)][:_CENTROIDS]

    def units(features: np.ndarray) -> np.ndarray:
        return (features @ centroids.T - (centroids**2).sum(1) / 2).argmax(1)

    rows = []
    for parts, products in PRODUCTS.items():
        with SplitProducts(parts):
            (ours,) = encoder(waves)
        error = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, exact, strict=True))
        equal = np.mean(units(np.concatenate(ours)) == units(frames))
        rows.append((products, f"{error:.0e}", f"{equal:.2%} of {len(frames):,}", f"{gain / products:.2f}"))
    yield ("Products", "The worst clip's error", "Equal units", "Speed over float32's, at most"), rows


def _gain_of_bfloat16() -> float:
    """Compare torch's bfloat16 product with the float32 one that a job uses."""
    x = torch.randn(1024, 768)
    weight = torch.randn(3072, 768)
    in_float32 = choose_kernels(CodecSettings("hubert", device="cpu")).linear(weight)
    in_bfloat16 = partial(torch.nn.functional.linear, x.bfloat16(), weight.bfloat16())
    return min(repeat(partial(in_float32, x), number=10)) / min(repeat(in_bfloat16, number=10))
