"""`check` beside the usual webdataset and soundfile loop and beside `tar tf`, and its memory.

Start-up is the imports, and then the time of the same call on shards of one sample each.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import soundfile
import webdataset as wds
from torch.utils.data import DataLoader

from benchmarks.common import Ratio, Table, measure, members_of, speech_shards
from wdsproc import check
from wdsproc.core.ranks import cores_per_rank
from wdsproc.tar.writer import ShardWriter

SHARDS = 8
Members = dict[str, bytes]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gigabytes", type=float, default=1.0, help="to time; the large shard has twice this"
    )
    parser.add_argument("--only", choices=("speed", "memory"))


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    samples: dict[str, Members] = {}
    for shard in speech_shards(arguments):
        for name, data in members_of(shard).items():
            key, _, field = name.rpartition(".")
            samples.setdefault(key, {})[field] = data
    speech = list(samples.values())
    if arguments.only != "memory":
        yield from _speed(speech, arguments.gigabytes * 1e9, scratch)
    if arguments.only != "speed":
        yield from _memory(speech, arguments.gigabytes, scratch)


def _write(path: Path, samples: Iterable[Members], size: float = float("inf")) -> int:
    """Samples until `size` bytes are reached. Returns how many."""
    numbers = count()
    with path.open("wb") as file:
        writer = ShardWriter(file)
        for sample in samples:
            key = next(numbers)
            writer.add({f"{key:09d}.{field}": data for field, data in sample.items()})
            if writer.size >= size:
                break
        writer.finish()
    return next(numbers)


def _usual_check(paths: list[str], workers: int) -> int:
    def decode(sample: dict[str, Any]) -> int:
        json.loads(sample["json"])
        return len(soundfile.read(io.BytesIO(sample["flac"]))[0])

    def total(lengths: Iterable[int]) -> Iterator[int]:
        yield sum(1 for _ in lengths)  # one message a worker, so that the loader costs it nothing

    handler = wds.warn_and_continue
    dataset = wds.WebDataset(paths, handler=handler, shardshuffle=False).map(decode, handler).compose(total)
    return sum(DataLoader(dataset, batch_size=None, num_workers=workers) if workers else dataset)


def _tar_list(paths: list[str]) -> int:
    listings = (subprocess.run(["tar", "tf", path], capture_output=True, check=True).stdout for path in paths)
    return sum(listing.count(b".flac\n") for listing in listings)


def _our_check(paths: list[str], level: str) -> int:
    return sum(shard.samples for shard in check(paths, level=level).shards if not shard.problems)


def _seconds(way: Callable[[list[str]], int], paths: list[str], samples: int, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        if (found := way(paths)) != samples:
            raise SystemExit(f"{way} passed {found} samples of {samples}")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _speed(speech: list[Members], size: float, scratch: Path) -> Iterator[Table]:
    full, tiny = ([str(scratch / f"{kind}-{n}.tar") for n in range(SHARDS)] for kind in ("full", "tiny"))
    source, cores = cycle(speech), cores_per_rank()
    samples = sum(_write(Path(path), source, size / SHARDS) for path in full)
    for path in tiny:
        _write(Path(path), speech[:1])
    gigabytes = sum(Path(path).stat().st_size for path in full) / 1e9
    print(
        f"{gigabytes:.2f} GB in {SHARDS} shards, {samples:,} FLAC samples, in the page cache; {cores} cores\n"
    )
    comparisons: list[tuple[int, dict[str, Callable[[list[str]], int]]]] = [
        (5, {"`tar tf`": _tar_list, "`check --level structure`": partial(_our_check, level="structure")}),
        (
            1,
            {
                "webdataset and soundfile": partial(_usual_check, workers=0),
                f"the same in {cores} loader workers": partial(_usual_check, workers=cores),
                "`check --level decode`": partial(_our_check, level="decode"),
            },
        ),
    ]
    for repeats, ways in comparisons:
        rows, first = [], 0.0
        for name, way in ways.items():
            start_up = _seconds(way, tiny, SHARDS, max(repeats, 3))
            seconds = _seconds(way, full, samples, repeats) - start_up
            first = first or seconds
            speeds = [f"{gigabytes * 1000 / seconds:,.0f}", Ratio(first, seconds)]
            rows.append([name, f"{start_up:.3f}", f"{seconds:.3f}", *speeds])
        yield (["Way", "Start-up after imports, s", "Work, s", "MB/s", "Speed-up"], rows)
    for path in full:
        Path(path).unlink()


def _memory(speech: list[Members], gigabytes: float, scratch: Path) -> Iterator[Table]:
    # Ten seconds of WAV decode quickly, which keeps the run short.
    wave, rate = soundfile.read(io.BytesIO(max((sample["flac"] for sample in speech), key=len)))
    soundfile.write(wav := io.BytesIO(), wave[: 10 * rate], rate, format="WAV")
    heavy, light = {"wav": wav.getvalue(), "json": b"{}"}, {"txt": b"a caption", "json": b"{}"}
    members = round(100_000 * gigabytes) * 2
    shards: dict[str, tuple[Iterable[Members], float]] = {
        f"{20 * gigabytes:g} MB": (cycle([heavy]), 2e7 * gigabytes),
        f"{2 * gigabytes:g} GB": (cycle([heavy]), 2e9 * gigabytes),
        f"{members:,} members": (islice(cycle([light]), members // 2), float("inf")),
    }
    rows, path = [], scratch / "one.tar"
    for name, (samples, size) in shards.items():
        _write(path, samples, size)
        peak, imports, seconds = _one_process(path)
        rows.append([name, f"{peak / 1e6:,.0f}", f"{imports:.1f}", f"{seconds:.1f}"])
    yield (["One shard, both levels in one process", "Peak memory, MB", "Imports, s", "Work, s"], rows)


_CHILD = """
import sys, time
began = time.perf_counter()
from wdsproc import RunSettings, check
imported = time.perf_counter()
failed = [check(sys.argv[1], level=n, run=RunSettings(workers=0)).exit_code for n in ("structure", "decode")]
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(1024 * int(peak), imported - began, time.perf_counter() - imported)
sys.exit(any(failed))
"""


def _one_process(path: Path) -> list[float]:
    """The kernel's own high-water mark, which unlike sampling misses no peak."""
    return [float(word) for word in measure([sys.executable, "-c", _CHILD, path]).output.split()]
