"""Triton's kernels in the interpreter with a GPU's blocks, watched for what only a GPU would punish."""

from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from wdsproc.codecs.kernels.triton.kernels import TritonKernels
from wdsproc.codecs.kernels.triton.launcher import BlockSizes, Launcher


class Guard(Launcher):
    """Fails on an access outside the arguments and `tiles`, and on a race between two programs."""

    def __init__(self, capability):
        super().__init__(torch.device("cpu"), BlockSizes.for_gpu(capability))
        self.tiles, self.launched = [], []

    def launch(self, kernel, grid, *arguments, **constants):
        self.launched.append(kernel.fn.__name__)
        named, touched = dict(zip(kernel.arg_names, arguments, strict=False)), {"load": [], "store": []}
        for base, table in (("x", "table"), ("add", "add_table")):
            if constants.get("ALIGNMENT") == 4 and named.get(table) is not None:
                assert not ((named[base].data_ptr() + 4 * named[table]) % 16).any()

        def watched(kind, mask_at):
            method = getattr(InterpreterBuilder, f"create_masked_{kind}")

            def access(builder, *given):
                places = np.unique(given[0].data[given[mask_at].data.astype(bool)]).astype(np.int64)
                inside = [(places >= x.data_ptr()) & (places < x.data_ptr() + x.nbytes) for x in tensors]
                assert np.any(inside, 0).all(), f"an illegal {kind}"
                touched[kind].append((builder.grid_idx, places))
                return method(builder, *given)

            return mock.patch.object(InterpreterBuilder, method.__name__, access)

        tensors = [x for x in tree_leaves((arguments, self.tiles)) if torch.is_tensor(x)]
        with watched("load", 1), watched("store", 2):
            super().launch(kernel, grid, *arguments, **constants)
        written = np.concatenate([places for _, places in touched["store"]])
        assert len(np.unique(written)) == len(written), "a place was written twice"
        for program, places in touched["load"]:
            if not len(places) or places[-1] < written.min() or places[0] > written.max():
                continue
            if len(also_written := places[np.isin(places, written)]):
                own = np.concatenate([stored for writer, stored in touched["store"] if writer == program])
                assert np.isin(also_written, own).all(), "a race"


def guarded(capability=(9, 0), precision="fp32", designs=()):
    return TritonKernels(Guard(capability), precision, 1 << 30, designs)
