"""Agreement and whole-job speed on the device at hand, and recovery from running out of memory.

It needs no network and no data: the weights are seeded and the sound is generated. It exits 1 if fp32
breaks the promise. Without a GPU it runs on the CPU, where `--small` keeps it short.

    pip install '.[bench]' && python tools/gpu_check.py
"""

import argparse
import contextlib
import functools
import gc
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import seeded
import torch
from benchmarks import jobs, peers
from benchmarks.common import print_table

import wdsproc
from wdsproc.codecs import devices
from wdsproc.codecs.encoder import Encoder

Row = tuple[str, str, str, str]


def make_shards(folder: Path, count: int, seconds: float, longest: float) -> float:
    """Returns the seconds of audio in each. They share their clips, and `0.tar` is the one compared."""
    draw, lengths = random.Random(0), [400]
    while sum(lengths) < seconds * jobs.RATE:
        lengths.append(round(draw.uniform(0.02, 1) * longest * jobs.RATE))
    recordings = [jobs.encoded(seeded.sound(length, jobs.RATE, length)) for length in lengths]
    for number in range(count):
        jobs.write_shard(folder / f"{number}.tar", recordings)
    return sum(lengths) / jobs.RATE


@contextlib.contextmanager
def short_of_memory(device: torch.device) -> Iterator[list[int]]:
    """Yields the size of each attempt that failed. A GPU is really limited; on a CPU, batches are refused."""
    failures: list[int] = []
    run = Encoder._run

    def limited(
        encoder: Encoder, codec: object, on: torch.device, waves: list[object], *rest: object
    ) -> object:
        if device.type == "cuda" and not failures:
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(
                (torch.cuda.memory_reserved(device) + 2e8) / total, device
            )
        try:
            if device.type == "cpu" and len(waves) > 2:
                raise MemoryError
            return run(encoder, codec, on, waves, *rest)
        except (MemoryError, RuntimeError):
            failures.append(len(waves))
            raise

    try:
        with mock.patch.object(Encoder, "_run", limited):
            yield failures
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def check(
    codec: str, weights: str, device: torch.device, folder: Path, seconds: float
) -> Iterator[tuple[Row, bool]]:
    """Rows of the table, each with whether it is as it must be."""
    source, first, out = folder / "in", folder / "in" / "0.tar", folder / codec

    def row(tool: str, name: str, speed: float, exact: bool) -> tuple[Row, bool]:
        found = jobs.agreement(out / name, out / "loop", codec)
        return (codec, tool, f"{speed:,.1f}", jobs.in_words(found)), found.passes or not exact

    def ours(shards: Path, name: str, precision: str = "fp32") -> float:
        gc.collect()
        settings = wdsproc.CodecSettings(codec, weights, precision=precision, device=str(device))
        summary = wdsproc.tokenize(shards, out / name, settings)
        if summary.exit_code or summary.samples["written"] != summary.samples["read"]:
            raise SystemExit(f"{codec}, {name}: samples were lost: {summary.to_json()}")
        return summary.audio_seconds / summary.run["seconds"]

    devices.set_precision("fp32", device)
    model = peers.upstream(codec, weights, str(device))
    for name, batch_size in (("loop", 1), ("padded", 16)):
        job = functools.partial(peers.tokenize, codec, model, first, out / name, batch_size, str(device))
        yield row(f"upstream {name}", name, seconds / warm_seconds(job, device), exact=False)
    del model, job
    for precision in ("fp32", "tf32", "bf16") if device.type == "cuda" else ("fp32", "bf16"):
        if device.type == "cuda":
            ours(first, f"warm-{precision}", precision)
        yield row(f"wdsproc {precision}", precision, ours(source, precision, precision), precision == "fp32")
    with short_of_memory(device) as failures:
        speed = ours(first, "short")
    cells, exact = row(f"wdsproc fp32, out of memory {len(failures)} times", "short", speed, exact=True)
    yield cells, exact and bool(failures)


def warm_seconds(job: Callable[[], None], device: torch.device) -> float:
    """A GPU's libraries load and choose their kernels on first use, which is start-up."""
    if device.type == "cuda":
        job()
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--small", action="store_true", help="small models, and a few seconds of sound")
    jobs.add_codecs_flag(parser)
    arguments = parser.parse_args(argv)
    device, results = devices.choose(arguments.device), []
    size = (1, 3, 1) if arguments.small else (12, 1200, 20) if device.type == "cuda" else (2, 20, 10)
    print(f"{devices.describe(device)}, torch {torch.__version__}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="wdsproc-check-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        seconds = make_shards(Path(scratch, "in"), *size)

        def rows() -> Iterator[Row]:
            for codec in arguments.codecs:
                config = seeded.SMALL[codec] if arguments.small else {}
                weights = seeded.make(codec, Path(scratch, f"{codec}-weights"), **config)
                for cells, good in check(codec, weights, device, Path(scratch), seconds):
                    results.append(good)
                    yield cells if good else (*cells[:3], f"{cells[3]}: FAILED")

        print_table(("Codec", "Tool", "Seconds of audio a second", "Agreement with the loop"), rows())
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
