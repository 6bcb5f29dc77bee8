"""What one corrected transcript costs a rerun of `tokenize`: in a tar, in a side table, and in a corpus."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import wdsproc
from benchmarks.common import Ratio, Table
from benchmarks.packing import TEXT
from devkit.shards import audio, write_tar
from devkit.toy import TOY

_CLIP_SECONDS = 0.5
_CORRECTED = "Please enter your passcode, followed by the hash key."

Recordings = dict[str, bytes]
"""The FLAC files of one shard, by key."""


class _Case(NamedTuple):
    """The options with which `tokenize` reads one kind of input, and a function that corrects one text."""

    options: dict[str, Any]
    correct: Callable[[], None]


class _Run(NamedTuple):
    seconds: float
    bytes_read: int
    encoded: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shards", type=int, default=1000, help="of which one gets the correction")
    parser.add_argument("--samples", type=int, default=4, help="in each shard")
    parser.add_argument("--codec", default=TOY, help="the default costs nothing, which favours the first run")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    shards = []
    for shard in range(arguments.shards):
        numbers = range(shard * arguments.samples, (shard + 1) * arguments.samples)
        shards.append({f"s{number:07d}": audio(_CLIP_SECONDS, seed=number) for number in numbers})
    makers = {"A tar": _in_tars, "One side table": _in_side_table, "A corpus's table": _in_corpus}
    rows = []
    for number, (title, make_case) in enumerate(makers.items()):
        folder = scratch / str(number)
        case = make_case(folder, shards)
        rows.append([title, f"{len(shards):,}", *_measure_case(case, folder / "out", arguments.codec)])
    header = [
        "The text is in",
        "Shards",
        "Shards rewritten",
        "Samples encoded",
        "First run (s)",
        "Rerun (s)",
        "Rerun's share of the time",
        "Of the bytes read",
    ]
    yield header, rows


def _measure_case(case: _Case, out: Path, codec: str) -> list[object]:
    """Tokenize, correct one text and tokenize again. Return the table's cells that compare the two runs."""
    first = _tokenize(case, out, codec)
    times_before = _stat_tars(out)
    case.correct()
    rerun = _tokenize(case, out, codec)
    rewritten = [path for path, changed in _stat_tars(out).items() if changed != times_before[path]]
    if not any(_CORRECTED.encode() in path.read_bytes() for path in rewritten):
        raise SystemExit(f"the correction has not reached {out}")
    return [
        len(rewritten),
        rerun.encoded,
        f"{first.seconds:.1f}",
        f"{rerun.seconds:.1f}",
        Ratio(rerun.seconds, first.seconds),
        Ratio(rerun.bytes_read, first.bytes_read),
    ]


def _tokenize(case: _Case, out: Path, codec: str) -> _Run:
    """Run the job without workers, so that this process does all of its reading."""
    process = psutil.Process()
    bytes_before = process.io_counters().read_chars
    began = time.monotonic()
    summary = wdsproc.tokenize(out=out, codecs=codec, run=wdsproc.RunSettings(workers=0), **case.options)
    return _Run(
        seconds=time.monotonic() - began,
        bytes_read=process.io_counters().read_chars - bytes_before,
        encoded=summary.run["samples"] - summary.run["kept_tokens"],
    )


def _stat_tars(out: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in out.glob("*.tar")}


def _in_tars(folder: Path, shards: list[Recordings]) -> _Case:
    def write_shard(number: int, first_text: str) -> None:
        members = {}
        for position, (key, flac) in enumerate(shards[number].items()):
            members[f"{key}.flac"] = flac
            members[f"{key}.json"] = json.dumps({"text": TEXT if position else first_text}).encode()
        write_tar(folder / "in" / f"{number:06d}.tar", members)

    for number in range(len(shards)):
        write_shard(number, TEXT)
    return _Case({"shards": folder / "in"}, correct=lambda: write_shard(len(shards) // 2, _CORRECTED))


def _in_side_table(folder: Path, shards: list[Recordings]) -> _Case:
    for number, recordings in enumerate(shards):
        members = {f"{key}.flac": flac for key, flac in recordings.items()}
        write_tar(folder / "in" / f"{number:06d}.tar", members)
    table = _write_table(folder / "table.jsonl", shards)
    return _Case({"shards": folder / "in", "metadata": table}, correct=lambda: _correct_table(table))


def _in_corpus(folder: Path, shards: list[Recordings]) -> _Case:
    corpus = folder / "in"
    corpus.mkdir(parents=True)
    for recordings in shards:
        for key, flac in recordings.items():
            (corpus / f"{key}.flac").write_bytes(flac)
    table = _write_table(corpus / "metadata.jsonl", shards)
    settings = wdsproc.CorpusSettings(shard_samples=len(shards[0]))
    return _Case({"shards": corpus, "corpus": settings}, correct=lambda: _correct_table(table))


def _write_table(path: Path, shards: list[Recordings]) -> Path:
    rows = [{"file_name": f"{key}.flac", "text": TEXT} for recordings in shards for key in recordings]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _correct_table(path: Path) -> None:
    lines = path.read_text().splitlines(keepends=True)
    middle = len(lines) // 2
    lines[middle] = lines[middle].replace(TEXT, _CORRECTED)
    path.write_text("".join(lines))
