"""Launches kernels, and holds the sizes of their blocks."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

Grid = tuple[int, ...]

ALL_REGISTERS = 255
"""A value for `maxnreg`. Without it, ptxas spills a few bytes of some kernels, in order to fit one more
program on a multiprocessor."""
_MIN_BLOCK_SIDE = 16  # Tensor cores take no shorter side.
_HOPPER_AND_BLACKWELL = ((9, 0), (10, 0))


@dataclass(frozen=True)
class BlockSizes:
    """The most that one program takes. On a GPU the sizes never follow the input, so nothing compiles twice.

    Attributes:
        rows: The output rows of a product.
        columns: The output channels of a product.
        depth: The terms that one turn of a product's loop adds to each sum.
        stages: How many turns of that loop have their loads in flight at once.
        fused_rows: The rows of the kernels that fuse several layers, or in walk.py the strands.
        stage_strands: The strands of a whole stage in walk.py. A stage fetches weights at every step, so
            more strands share them.
        strand_rows: The output rows that one strand of walk.py makes.
        walk_stages: The `stages` of walk.py.
        queries: The queries of an attention.
        keys: The keys that one turn of an attention's loop takes.
        clips: The clips of an LSTM's step.
        gates: The gates of an LSTM's step, of which each hidden unit has four.
        values: The values of a kernel that multiplies no matrices.
        fit_to_input: Whether blocks shrink to fit a small input, which pays only in the interpreter.
    """

    rows: int = 128
    columns: int = 128
    depth: int = 64
    stages: int = 3
    fused_rows: int = 64
    stage_strands: int = 128
    strand_rows: int = 32
    walk_stages: int = 2
    queries: int = 64
    keys: int = 64
    clips: int = 64
    gates: int = 64
    values: int = 1024
    fit_to_input: bool = False

    @classmethod
    def for_gpu(cls, capability: tuple[int, int]) -> "BlockSizes":
        """Return the sizes for a GPU of this compute capability.

        Other tensor cores than Hopper's and Blackwell's read both operands from registers, and most GPUs
        with such cores have only 99 kB of shared memory. So they get smaller blocks.
        """
        if capability in _HOPPER_AND_BLACKWELL:
            return cls()
        return cls(rows=64, depth=32, keys=32, fused_rows=32, stage_strands=32, walk_stages=1)

    def choose_side(self, count: int, max_side: int) -> int:
        """Choose the side of a block along an axis whose length, `count`, the input decides."""
        if self.fit_to_input:
            return fit_side(count, max_side)
        return max_side

    def choose_channel_side(self, channels: int, max_side: int) -> int:
        """Choose the side of a block along the channels. On a GPU it divides them if it can."""
        if self.fit_to_input:
            return fit_side(channels, max_side)
        largest_dividing_power_of_two = channels & -channels
        return fit_side(largest_dividing_power_of_two, max_side)


INTERPRETER_SIZES = BlockSizes(
    rows=16384,
    columns=512,
    fused_rows=8192,
    stage_strands=8192,
    strand_rows=4,
    queries=128,
    clips=256,
    gates=4096,
    values=1 << 17,
    fit_to_input=True,
)
"""The interpreter pays much for each operation, so its blocks are large. It pays for each value too, so they
shrink to fit."""


class Launcher:
    """Launches kernels on one device, and lets only one thread compile at a time.

    Lanes launch side by side, but Triton's compiler is not made for threads. Every launch passes through
    here, so tests and tools can also watch them all.
    """

    _compile_lock = threading.Lock()

    def __init__(self, device: torch.device, sizes: BlockSizes) -> None:
        self.device = device
        self.sizes = sizes
        self._compiled_variants: set[tuple[Any, ...]] = set()

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **constants: Any) -> Any:
        """Launch a kernel and return its compiled form, which is None in the interpreter.

        Only constants and compiler options may go by keyword, because the keywords' values tell one compiled
        variant from another.
        """
        variant = (kernel.fn, *constants.values(), *(argument is None for argument in arguments))
        if variant in self._compiled_variants:
            return kernel[grid](*arguments, **constants)
        with self._compile_lock:
            compiled = kernel[grid](*arguments, **constants)
        self._compiled_variants.add(variant)
        return compiled

    def repeat(self, kernel: Any, launches: Iterable[tuple[Grid, tuple[Any, ...]]], **constants: Any) -> None:
        """Launch a kernel once for each grid and its arguments.

        Triton then has to find the variant only once, which takes the host longer than a launch does. Each
        grid must have three axes, and the arguments may differ only in what the kernel is not specialized on.
        """
        constant_values = [constants[name] for name in kernel.arg_names if name in constants]
        compiled = None
        for grid, arguments in launches:
            if compiled is None:
                compiled = self.launch(kernel, grid, *arguments, **constants)
            elif len(compiled.src.signature) == len(arguments):  # Triton 3.2 takes no constants here.
                compiled[grid](*arguments)
            else:
                compiled[grid](*arguments, *constant_values)


def fit_side(size: int, max_side: int) -> int:
    """Return the shortest side of a block that holds `size`, but at most `max_side`."""
    power_of_two = 1 << (size - 1).bit_length()
    return min(max(power_of_two, _MIN_BLOCK_SIDE), max_side)
