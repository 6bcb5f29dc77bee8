"""What a table, a mix, pairs and turns add to the time and the memory of an export, at two sizes.

The shards are made up, in the shape of Mimi's output for clips of 1 to 10 s. The table corrects and scores
every sample. Speakers and conversations are scattered over all shards, which is the costly case.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import Ratio, Table, measure
from devkit.folders import Made, byte_tokenizer, random_codes, write_folder

_TEXT = "Please enter your password, followed by the pound key."
_SAMPLES_PER_GROUP = 20
_CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "table": {},
    "mix": {"mix": [3, 1]},
    "pairs": {"prompt_from": "speaker"},
    "turns": {"turns_of": "call", "length": 4096},
}
# This prints the seconds of the export, and how much it has raised the process's peak memory, in MB.
_TIMED = """
import json, resource, sys, time, pyarrow.parquet, transformers, wdsproc.exporting.job
transformers.AutoTokenizer, transformers.PreTrainedTokenizerFast
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
began = time.perf_counter()
wdsproc.export(**json.loads(sys.argv[1]))
print(time.perf_counter() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shards", type=int, default=10, help="in each of two folders, and ten times as many"
    )
    parser.add_argument("--samples", type=int, default=1000, help="in each shard")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    tokenizer = byte_tokenizer(scratch / "tokenizer")
    rows = []
    for shards in (arguments.shards, 10 * arguments.shards):
        corpus = scratch.parent / f"corpus-{shards}"
        if not corpus.exists():
            _write_corpus(corpus, shards, arguments.samples)
        common = {"tokens": [str(corpus / "a"), str(corpus / "b")], "template": "tts", "tokenizer": tokenizer}
        plain_seconds = 0.0
        for case in arguments.cases:
            options = _CASES[case]
            if case == "table":
                options = {"metadata": str(corpus / "table.jsonl")}
            seconds, megabytes = _time_export(common | options, scratch)
            if case == "plain":
                plain_seconds = seconds
            ratio = Ratio(seconds, plain_seconds) if plain_seconds else ""
            samples = f"{2 * shards * arguments.samples:,}"
            rows.append([case, samples, f"{seconds:.1f}", ratio, f"{megabytes:.0f}"])
    yield ("Export", "Samples", "Seconds", "Over plain", "Memory beyond the imports (MB)"), rows


def _time_export(options: dict[str, Any], scratch: Path) -> tuple[float, float]:
    """Run one export in one process with an empty cache, and return its seconds and megabytes."""
    work = scratch / "work"
    options = options | {"out": str(work / "rows"), "workers": 0}
    command = ["env", f"XDG_CACHE_HOME={work}/cache", sys.executable, "-c", _TIMED, json.dumps(options)]
    seconds, megabytes = map(float, measure(command).output.split())
    shutil.rmtree(work)
    return seconds, megabytes


def _write_corpus(corpus: Path, shards: int, samples: int) -> None:
    """Write the folders `a` and `b`, and a table with a row for each of their samples."""
    random = np.random.default_rng(0)
    groups = shards * samples // _SAMPLES_PER_GROUP
    corpus.mkdir()
    with (corpus / "table.jsonl").open("w") as table:

        def make_samples(prefix: str) -> Iterator[Made]:
            for number, seconds in enumerate(random.uniform(1, 10, samples)):
                key = f"{prefix}-{number}"
                print(json.dumps({"key": key, "text": _TEXT.upper(), "score": seconds}), file=table)
                speaker, call = random.integers(groups, size=2).tolist()
                metadata = {"text": _TEXT, "speaker": speaker, "call": call, "start": random.uniform(0, 600)}
                yield key, metadata, random_codes("mimi", seconds, random)

        for folder in ("a", "b"):
            made = {f"{shard:04d}": make_samples(f"{folder}{shard}") for shard in range(shards)}
            write_folder(corpus / folder, "mimi", made)
