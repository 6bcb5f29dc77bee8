"""Launching kernels, and the shapes of their blocks."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

Grid = tuple[int, ...]

ALL_REGISTERS = 255
"""As `maxnreg`. Without it, ptxas spills a few bytes of some kernels to fit one more on a multiprocessor."""


@dataclass(frozen=True)
class Blocks:
    """The most that one program takes. On a GPU they never follow the input, so nothing compiles twice."""

    rows: int = 128
    columns: int = 128
    depth: int = 64
    stages: int = 3
    fused_rows: int = 64  # of the kernels that fuse several layers, or strands that walk side by side
    stage_strands: int = 128  # a whole stage fetches weights at every step, so more strands share them
    strand_rows: int = 32
    walk_stages: int = 2
    queries: int = 64
    keys: int = 64
    clips: int = 64
    gates: int = 64
    values: int = 1024
    shrink: bool = False

    @classmethod
    def for_gpu(cls, capability: tuple[int, int]) -> "Blocks":
        """Other tensor cores than Hopper's and Blackwell's read both operands from registers, and most of
        those GPUs have only 99 kB of shared memory."""
        return (
            cls()
            if capability in ((9, 0), (10, 0))
            else cls(rows=64, depth=32, keys=32, fused_rows=32, stage_strands=32, walk_stages=1)
        )

    def for_count(self, count: int, most: int) -> int:
        """The side of a block along an axis whose length the input decides."""
        return fitted(count, most) if self.shrink else most


INTERPRETED = Blocks(
    rows=16384,
    columns=512,
    fused_rows=8192,
    stage_strands=8192,
    strand_rows=4,
    queries=128,
    clips=256,
    gates=4096,
    values=1 << 17,
    shrink=True,
)
"""The interpreter pays much for each operation, and for each value too."""


class Launcher:
    """Lanes launch side by side, but Triton's compiler is not made for threads."""

    _compiling = threading.Lock()

    def __init__(self, device: torch.device, blocks: Blocks) -> None:
        self.device, self.blocks = device, blocks
        self._known: set[tuple[Any, ...]] = set()

    def __call__(self, kernel: Any, grid: Grid, *arguments: Any, **constants: Any) -> Any:
        """Returns the compiled kernel, of which the interpreter has none."""
        variant = (kernel.fn, *constants.values(), *(argument is None for argument in arguments))
        if variant in self._known:
            return kernel[grid](*arguments, **constants)
        with self._compiling:
            compiled = kernel[grid](*arguments, **constants)
        self._known.add(variant)
        return compiled

    def repeat(self, kernel: Any, launches: Iterable[tuple[Grid, tuple[Any, ...]]], **constants: Any) -> None:
        """For three-axis grids, and arguments that differ only in what the kernel is not specialized on.

        Triton then has to find the variant only once, which takes the host longer than a launch does.
        """
        compiled, last = None, [constants[name] for name in kernel.arg_names if name in constants]
        for grid, arguments in launches:
            if compiled is None:
                compiled = self(kernel, grid, *arguments, **constants)
            elif len(compiled.src.signature) == len(arguments):  # Triton 3.2 takes no constants here
                compiled[grid](*arguments)
            else:
                compiled[grid](*arguments, *last)


def fitted(size: int, most: int) -> int:
    """The side of a block that holds `size`, if one can. Tensor cores take no side under 16."""
    return min(max(1 << (size - 1).bit_length(), 16), most)
