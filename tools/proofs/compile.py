"""Compile every kernel that the codecs launch, for GPUs that are not here, and read the machine code.

Each must fit the GPU's shared memory and spill no register, and each that multiplies matrices must do so on
tensor cores.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from benchmarks.common import print_table
from benchmarks.jobs import add_codecs_flag
from triton.backends.compiler import GPUTarget

from proofs.tracing import Recorder, clip_lengths, encode, shapes_only
from wdsproc.codecs.kernels.designs import DESIGNS

SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_TENSOR_CORES = re.compile(r"\b(HGMMA|HMMA|UTCHMMA)\b")
_MULTIPLY = (
    "product",
    "attend",
    "lstm_step",
    "walk",
    "paired_products",
    "depthwise_unit",
    "wide_product",
    "attend_to_split",
    "best_in_blocks",
)
_CHOICES = ((), ["narrow_blocks"], ["paired_products"], ["wide_products"], DESIGNS)
"""Between them, these launch all that any choice of the trial can."""
_DUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


class Built(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared_kb: float
    instructions: set[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_codecs_flag(parser)
    parser.add_argument("--targets", nargs="+", type=int, choices=SHARED_KB, default=[80, 89, 90])
    parser.add_argument("--precision", choices=["fp32", "tf32"], default="fp32", help="bf16 is as tf32")
    parser.add_argument("--quick", action="store_true", help="with all designs, and one variant of `product`")


def run(arguments: argparse.Namespace) -> bool:
    rows = []
    for target in arguments.targets:
        built = [
            inspect(kernel)
            for kernel in compiled(arguments.codecs, target, arguments.precision, arguments.quick)
        ]
        for name in dict.fromkeys(each.name for each in built):
            variants = [each for each in built if each.name == name]
            _, registers, spilled, shared, used = zip(*variants, strict=True)
            good = (
                not max(spilled) and max(shared) <= SHARED_KB[target] and (name not in _MULTIPLY or all(used))
            )
            figures = (
                max(registers),
                max(spilled),
                f"{max(shared):.0f}",
                ", ".join(sorted(set().union(*used))),
            )
            rows.append((f"sm_{target}", name, len(variants), *figures, "ok" if good else "FAILED"))
    print(f"Triton {triton.__version__}; each figure is that of the kernel's worst variant\n")
    header = "GPU", "Kernel", "Variants", "Registers", "Spilled bytes", "Shared kB", "Tensor cores", "Result"
    print_table(header, rows)
    return all(row[-1] == "ok" for row in rows)


def compiled(codecs: list[str], target: int, precision: str, quick: bool) -> Iterator[Any]:
    """Through Triton's own dispatch, so that each is specialized as its launch would be."""
    driver = SimpleNamespace(
        get_current_device=lambda: target,  # Triton keeps a cache for each device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", target, 32),
    )
    triton.runtime.driver.set_active(driver)
    recorder, seen = Recorder(divmod(target, 10)), set()
    for name in codecs:
        for designs in [DESIGNS] if quick else _CHOICES:
            encode(shapes_only(name, recorder.kernels(precision, designs)), clip_lengths(20, 0.1, 3))
    launches = recorder.launches
    if quick:
        products = [launch for launch in launches if launch.name == "product"]
        launches = products[:1] + [launch for launch in launches if launch.name != "product"]
    for launch in launches:
        kernel = launch.kernel.run(*launch.arguments, grid=(1,), warmup=True, **launch.constants)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            yield kernel


def inspect(kernel: Any) -> Built:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        text = subprocess.check_output(
            [_DUMP, "-res-usage", "-sass", file.name], text=True, stderr=subprocess.PIPE
        )
    usage = {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", text)}
    spilled, shared = usage["STACK"] + usage["LOCAL"], kernel.metadata.shared / 1024
    return Built(kernel.name, usage["REG"], spilled, shared, set(_TENSOR_CORES.findall(text)))
