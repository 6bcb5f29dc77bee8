"""What the benchmarks share: their input, a table, and a measured child process."""

import argparse
import contextlib
import re
import statistics
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import psutil

SPEECH = Path(__file__).parents[3] / "shared" / "speech"

Table = tuple[Sequence[str], Sequence[Sequence[object]]]


class Ratio(NamedTuple):
    """A table cell that is printed as the ratio of two medians, so that it follows from the other cells."""

    numerator: float
    denominator: float
    form: str = "{:.2f}"


class Measured(NamedTuple):
    launched: float
    ended: float
    peak_bytes: int
    output: str


def speech_shards(arguments: argparse.Namespace) -> list[Path]:
    shards = sorted(arguments.speech.glob("en-*.tar"))
    if not shards:
        raise SystemExit(f"{arguments.speech} has no en-*.tar: name a folder of FLAC shards with --speech")
    return shards


def members_of(shard: Path) -> dict[str, bytes]:
    with tarfile.open(shard) as tar:
        return {member.name: file.read() for member in tar if (file := tar.extractfile(member))}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def print_medians(runs: Sequence[Table]) -> None:
    """Print one table from the same table of several runs."""
    header = runs[0][0]
    rows = []
    for same_row in zip(*(rows_of_run for _, rows_of_run in runs), strict=True):
        rows.append([_median_cell(cells) for cells in zip(*same_row, strict=True)])
    print_table(header, rows)


def _median_cell(cells: Sequence[object]) -> object:
    """Return the cell whose first number is the median, or for a `Ratio` the ratio of the medians."""
    ratios = [cell for cell in cells if isinstance(cell, Ratio)]
    if not ratios:
        return sorted(cells, key=_first_number)[len(cells) // 2]
    numerator = statistics.median_high(ratio.numerator for ratio in ratios)
    denominator = statistics.median_high(ratio.denominator for ratio in ratios)
    return ratios[0].form.format(numerator / denominator)


def _first_number(cell: object) -> float:
    match = re.search(r"-?\d[\d,]*(\.\d+)?(e[-+]\d+)?", str(cell))
    if match is None:
        return 0.0
    return float(match[0].replace(",", ""))


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Measured:
    """Run a command. Its memory is that of its whole process tree, with shared pages counted once."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        launched, peak = time.time(), 0
        child = psutil.Popen(list(map(str, command)), stdout=output, stderr=errors, env=env)
        while True:
            with contextlib.suppress(psutil.Error):
                tree = [child, *child.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                status = child.wait(1.5)  # reading a process's pages is costly
                break
        ended = time.time()
        for file in (output, errors):
            file.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} exited with {status}:\n{errors.read()[-3000:]}")
        return Measured(launched, ended, peak, output.read())
