"""What a corpus costs: `pack` on one core and on two, a rerun, `tokenize` without `pack`, and memory."""

import argparse
import os
import random
import resource
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks import jobs
from benchmarks.common import Measured, Ratio, Table, measure

TEXT = "Please enter your password, followed by the pound key."
TOY_FLAGS = ("--codec", "devkit.toy:load")
_FILES_IN_A_FOLDER = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clips", type=int, default=30_000, help="short ones; of the long there are a fifth")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    short = jobs.speech_clips(arguments)
    long = jobs.made_long(short, random.Random(0))
    yield packing({"short": (short, arguments.clips), "long": (long, arguments.clips // 5)}, scratch)
    yield tokenizing(short, arguments.clips // 10, scratch)
    yield memory(short[0][:160], arguments.clips // 3, scratch)


def write_corpus(folder: Path, clips: Sequence[np.ndarray], size: int) -> Path:
    """Make a tree of FLAC files with a text beside each. They are links, so the page cache holds them."""
    originals = folder.with_name(f"{folder.name}-originals")
    originals.mkdir()
    (originals / "text").write_text(TEXT)
    for number, clip in enumerate(clips):
        (originals / str(number)).write_bytes(jobs.encoded(clip))
    for number, original in enumerate(islice(cycle(range(len(clips))), size)):
        stem = folder / f"{number // _FILES_IN_A_FOLDER:05d}" / f"{number:08d}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        os.symlink(originals / str(original), f"{stem}.flac")
        os.symlink(originals / "text", f"{stem}.txt")
    return folder


def wdsproc(*words: object, cores: int = 2) -> Measured:
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    return measure(["taskset", "-c", allowed, sys.executable, "-m", "wdsproc", *words])


def seconds(*words: object, cores: int = 2) -> float:
    job = wdsproc(*words, cores=cores)
    return job.ended - job.launched


def packing(sets: dict[str, tuple[list[np.ndarray], int]], scratch: Path) -> Table:
    """All times are less that of packing one clip, which is the start of the program."""
    one_clip = write_corpus(scratch / "one", sets["short"][0][:1], 1)
    start = seconds("pack", one_clip, "-o", scratch / "one-packed")
    out = scratch / "packed"
    rows = []
    for name, (clips, size) in sets.items():
        words = ("pack", write_corpus(scratch / name, clips, size), "-o", out, "--shard-samples", size // 30)
        one_core = seconds(*words, cores=1) - start
        shutil.rmtree(out)
        two_cores = seconds(*words) - start
        rerun = seconds(*words) - start
        shutil.rmtree(out)
        times = [f"{each:.1f}" for each in (start, one_core, two_cores, rerun)]
        rows.append([f"{size:,} {name}", *times, Ratio(one_core, two_cores), Ratio(rerun, two_cores)])
    header = [
        "Clips",
        "Start (s)",
        "One core (s)",
        "Two cores (s)",
        "Idle rerun (s)",
        "Speed-up",
        "Rerun's share",
    ]
    return header, rows


def tokenizing(clips: list[np.ndarray], size: int, scratch: Path) -> Table:
    """The codec is one that does next to nothing, so reading weighs as much as it ever can."""
    corpus = write_corpus(scratch / "corpus", clips, size)
    wdsproc("pack", corpus, "-o", scratch / "shards")
    of_shards = processor_seconds("tokenize", scratch / "shards", "-o", scratch / "two", *TOY_FLAGS)
    of_folder = processor_seconds("tokenize", corpus, "-o", scratch / "direct", *TOY_FLAGS)
    row = [f"{size:,} short", f"{of_shards:.1f}", f"{of_folder:.1f}", Ratio(of_folder, of_shards)]
    return ["Clips", "Shards (processor s)", "Their folder (processor s)", "Ratio"], [row]


def processor_seconds(*words: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    wdsproc(*words)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def memory(clip: np.ndarray, fewest: int, scratch: Path) -> Table:
    rows = []
    for size in (fewest, 10 * fewest):
        job = wdsproc(
            "pack", write_corpus(scratch / f"{size}", [clip], size), "-o", scratch / f"{size}-packed"
        )
        rows.append([f"{size:,} tiny", f"{job.ended - job.launched:.1f}", f"{job.peak_bytes / 1e6:,.0f}"])
    return ["Clips", "`pack` (s)", "Peak (MB)"], rows
