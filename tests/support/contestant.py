"""A codec for the trial. `weights` says how it behaves on Triton's kernels."""

import ctypes
import itertools
import time

import torch

from devkit.toy import Toy
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.designs import find_forced_designs
from wdsproc.codecs.packed import PackedClips

SECONDS = {"hang": 1000, "slow": 0.6, "torch": 0.3, "designs": 0.15}
DESIGNED = {
    "narrow_blocks": "fault",
    "first_stage": "wrong",
    "depthwise_units": "fast",
    "wide_products": "torch",
    "split_attention": "crash",
}
"""With the manner `designs`, the manner that each of these gives it."""


class Contestant(FastCodec):
    def __init__(self, manner):
        self.toy, self.calls = Toy(4), itertools.count()
        self.info, self.kernels, self.manner = self.toy.info, Kernels(torch.device("cpu")), manner
        if manner == "designs":
            self.kernels.applicable_designs.update(DESIGNED)
            self.manner = DESIGNED[find_forced_designs()[-1]] if find_forced_designs() else manner

    def _encode(self, clips):
        if self.manner == "crash":
            ctypes.string_at(0)
        if self.manner == "fault":
            print("the code that did not compile")
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider")
        time.sleep(SECONDS.get(self.manner, 0))
        codes = self.toy.encode(list(clips))
        shift = {"wrong": 1, "racy": next(self.calls)}.get(self.manner, 0)
        return PackedClips(torch.cat(codes, 1) + shift, [each.shape[1] for each in codes], 1)


def load(settings):
    return Contestant(settings.weights if settings.kernels == "triton" else "torch")
