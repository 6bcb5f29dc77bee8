"""Samples a second from `wdsproc.load` in one process, beside webdataset's reader, and the cost of opening.

The shards are made up, in the shape of Mimi's output for short clips, and are read from the page cache.
"""

import argparse
import json
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset as wds

import wdsproc
from benchmarks.common import Ratio, Table
from devkit.folders import Made, byte_tokenizer, random_codes, write_folder
from devkit.forked import LOOPBACK, Job, rank_variables
from wdsproc.runtime.store_connection import host_store
from wdsproc.samples.captions import make_clip_ids

CAPTION = "Please enter your password, followed by the pound key."
CASES: dict[str, dict[str, Any]] = {
    "shuffled samples": {},
    "batches of 32": {"batch_size": 32},
    "batches of 4,000 frames": {"batch_frames": 4000},
    "the same, cropped, 4 codebooks": {"batch_frames": 4000, "crop_frames": 50, "codebooks": 4},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--samples", type=int, default=1000, help="in each shard")
    parser.add_argument("--opened", type=int, default=500, help="shards in the folder that is only opened")
    parser.add_argument("--large", type=int, default=10000, help="samples in each of 10 large shards")


def make_folder(out: Path, shards: int, samples: int, codec: str = "mimi") -> None:
    """Clips of 1 to 10 s, through the writer that `tokenize` uses."""
    random, (ids, _) = np.random.default_rng(0), make_clip_ids([CAPTION])

    def made(shard: int) -> Iterator[Made]:
        for number, seconds in enumerate(random.uniform(1, 10, samples)):
            metadata = {"text": CAPTION, "speaker": number % 50, "lang": "en"}
            yield f"{shard}-{number}", metadata, random_codes(codec, seconds, random)

    write_folder(out, codec, {str(shard): made(shard) for shard in range(shards)}, ids)


def timed(name: str, make: Callable[[], Iterable[dict[str, Any]]]) -> list[str]:
    began = time.perf_counter()
    items = make()
    ready, cpu = time.perf_counter(), time.process_time()
    samples = sum(len(key) if isinstance(key := item["__key__"], list) else 1 for item in items)
    seconds, cpu = time.perf_counter() - ready, time.process_time() - cpu
    return [
        name,
        f"{samples:,}",
        f"{ready - began:.2f}",
        f"{samples / seconds:,.0f}",
        f"{samples / cpu:,.0f}",
    ]


def opening(folder: Path, ranks: int) -> Table:
    """Until a rank knows its epoch's length, beside parsing a line of JSON for each sample."""
    began = time.perf_counter()
    lines = (line for index in folder.glob("__wdsproc__/index/*") for line in index.read_text().splitlines())
    samples = sum("key" in json.loads(line) for line in lines)
    parsing = time.perf_counter() - began
    rows = [[f"`json.loads` on {samples:,} lines", f"{parsing:.3f}", "100%", ""]]
    for name, case in list(CASES.items())[1:3]:
        began = time.perf_counter()
        len(wdsproc.load(folder, rank=0, world_size=ranks, **case))
        seconds = time.perf_counter() - began
        tracemalloc.start()
        len(wdsproc.load(folder, rank=0, world_size=ranks, **case))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            [f"`load`: {name}", f"{seconds:.3f}", Ratio(seconds, parsing, "{:.1%}"), f"{peak / 1e6:.1f}"]
        )
    title = f"Opening {len(list(folder.glob('*.tar')))} shards, as one of {ranks} ranks"
    return [title, "Seconds", "Share", "Peak (MB)"], rows


def open_as_rank(words: list[str]) -> None:
    """Open a reader in this process, and print how long that took and how many of the tars it opened."""
    folder, case = words
    options = json.loads(case)
    if "tokenizer" in options:  # Importing transformers takes seconds, and a trainer has done it already.
        import transformers

        options["tokenizer"] = transformers.AutoTokenizer.from_pretrained(options["tokenizer"])
    load = wdsproc.load
    tars = set()

    def note_tar(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and str(details[0]).endswith(".tar"):
            tars.add(str(details[0]))

    sys.addaudithook(note_tar)
    began = time.perf_counter()
    len(load(folder, batch_size=32, **options))
    print(json.dumps({"seconds": time.perf_counter() - began, "tars": len(tars)}))


def open_on_nodes(folder: Path, case: dict[str, str], caches: list[Path]) -> list[str]:
    """Open the folder on one rank for each cache. Return the longest time, and the shards read in all."""
    store = host_store(LOOPBACK, 0)
    jobs = []
    for rank, cache in enumerate(caches):
        variables = rank_variables(rank, len(caches), store.port) | {"XDG_CACHE_HOME": cache}
        jobs.append(Job([folder, json.dumps(case)], variables, main=open_as_rank))
    for job in jobs:
        if job.wait():
            raise SystemExit(job.err)
    seconds = max(job.json["seconds"] for job in jobs)
    return [f"{seconds:.2f}", str(sum(job.json["tars"] for job in jobs))]


def opening_with_a_pass(arguments: argparse.Namespace, scratch: Path) -> Table:
    """Time the openings that must look at every sample. The two ranks share a store, but no cache."""
    folder = scratch / "passed"
    make_folder(folder, 4 * arguments.shards, arguments.samples, codec="snac")
    cases = {
        "`where`": {"where": "speaker < 25"},
        "a template": {"template": "orpheus", "tokenizer": byte_tokenizer(scratch / "tokenizer")},
    }
    rows = []
    for number, (name, case) in enumerate(cases.items()):
        lone, first, second = (scratch / f"cache-{number}-{node}" for node in range(3))
        rows.append([f"`load` with {name}: cold, one rank", *open_on_nodes(folder, case, [lone])])
        rows.append([f"`load` with {name}: cold, two ranks", *open_on_nodes(folder, case, [first, second])])
        rows.append([f"`load` with {name}: warm", *open_on_nodes(folder, case, [lone])])
    title = f"Opening {4 * arguments.shards} shards of {arguments.samples:,}"
    return [title, "Seconds", "Shards read in all"], rows


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    torch.set_num_threads(1)
    make_folder(read := scratch / "read", arguments.shards, arguments.samples)
    load = wdsproc.load
    rows = [timed(f"`load`: {name}", lambda c=case: load(read, **c)) for name, case in CASES.items()]
    some = [str(path) for path in sorted(read.glob("*.tar"))[:4]]
    rows.append(
        timed("`wds.WebDataset(...).decode()`", lambda: wds.WebDataset(some, shardshuffle=False).decode())
    )
    yield ["Reader", "Samples", "Setting up (s)", "Samples a second", "Per second of CPU"], rows
    make_folder(scratch / "opened", arguments.opened, arguments.samples)
    yield opening(scratch / "opened", 8)
    make_folder(scratch / "large", 10, arguments.large)
    yield opening(scratch / "large", 8)
    yield opening_with_a_pass(arguments, scratch)
