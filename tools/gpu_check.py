"""Agreement and whole-job speed on the device at hand, and recovery from running out of memory.

Each codec runs on short clips, on clips of 10 to 30 s and on 20-minute recordings: the publisher's model,
then torch's kernels and Triton's. Each job is made as long as `--minutes` allows. It needs no network and no
data: the weights are seeded and the sound is generated. It exits 1 if fp32 breaks the promise or a job fails.
Without a GPU it runs on the CPU, where `--small` keeps it short.

    pip install '.[bench]' && python tools/gpu_check.py
"""

import argparse
import contextlib
import functools
import gc
import math
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import checkout  # noqa: F401
import numpy as np
import torch
from benchmarks import jobs
from benchmarks.common import print_table

import wdsproc
from devkit import seeded, shapes
from wdsproc.codecs import devices, encoder
from wdsproc.codecs.kernels import trial
from wdsproc.codecs.precision import arithmetic
from wdsproc.codecs.registry import find_codec
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import KERNELS, PRECISIONS
from wdsproc.core.errors import first_line, require

HEADER = ("Codec", "Clips", "Tool", "Audio (s)", "Time (s)", "Speed", "Agreement")
FAILED = "FAILED"
_COMPARED = "0.tar"
_TELLING_SECONDS = 2  # a shorter job is mostly its start and its end


class Clips(NamedTuple):
    """All in seconds. Every job has the shard that is compared, and as many others as there is time for."""

    shortest: float
    longest: float
    compared: float
    shard: float

    def __str__(self) -> str:
        return (
            f"{self.shortest:g} to {self.longest:g} s"
            if self.shortest < self.longest
            else f"{self.longest:g} s"
        )


ON_GPU = (Clips(0.025, 3, 150, 1200), Clips(10, 30, 300, 1200), Clips(1200, 1200, 1200, 1200))
ON_CPU = (Clips(0.025, 3, 20, 20), Clips(10, 30, 30, 30), Clips(110, 110, 110, 110))
SMALL = (Clips(0.025, 0.3, 1, 1), Clips(0.3, 0.5, 1.5, 1), Clips(1.5, 1.5, 1.5, 1.5))


class Corpus:
    def __init__(self, folder: Path, clips: Clips, sound: np.ndarray) -> None:
        self.folder, self.clips, draw = folder, clips, random.Random(0)
        for name, seconds in (("1.tar", clips.shard), (_COMPARED, clips.compared)):
            lengths: list[int] = []
            while sum(lengths) < seconds * jobs.RATE:
                lengths.append(round(draw.uniform(clips.shortest, clips.longest) * jobs.RATE))
            waves = (sound.take(draw.randrange(len(sound)) + np.arange(n), mode="wrap") for n in lengths)
            jobs.write_shard(folder / name, map(jobs.encoded, waves))
        self.compared_seconds = sum(lengths) / jobs.RATE

    def shards(self, count: int) -> list[Path]:
        paths = [self.folder / f"{number}.tar" for number in range(count)]
        for path in paths[2:]:
            if not path.exists():
                os.link(paths[1], path)
        return paths


@dataclass
class Clock:
    """Shares the time that is left among the jobs that are."""

    deadline: float
    jobs_left: int

    def next_job(self) -> float:
        self.jobs_left -= 1
        # A job's turn also holds the shorter runs that find its size, and its share of all else.
        return (self.deadline - time.monotonic()) / (self.jobs_left + 1) / 3


@contextlib.contextmanager
def short_of_memory(device: torch.device) -> Iterator[list[int]]:
    """Yields the size of each attempt that failed. A GPU is really limited; on a CPU, batches are refused."""
    failures: list[int] = []
    run = encoder.Encoder._run

    def limited(self: Any, codec: Any, on: torch.device, sounds: Sequence[encoder.Sound], *rest: Any) -> Any:
        clips = sum(map(len, sounds))
        try:
            if device.type == "cpu" and clips > 2:
                raise MemoryError
            return run(self, codec, on, sounds, *rest)
        except (MemoryError, RuntimeError):
            failures.append(clips)
            raise

    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved(device) + 3e8) / torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(share, device)
            stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
        stack.enter_context(mock.patch.object(encoder.Encoder, "_run", limited))
        yield failures


class Check:
    """One codec on one length of clips. The first tool to come through is what the others must agree with."""

    def __init__(self, name: str, settings: wdsproc.CodecSettings, corpus: Corpus, out: Path) -> None:
        self.name, self.settings, self.corpus, self.out = name, settings, corpus, out
        self.device, self.oracle = torch.device(settings.device or "cpu"), ""

    def upstream(self, peers: Any, model: Any, batch_size: int, warm_up: bool) -> tuple[str, ...]:
        tool = "upstream padded" if batch_size > 1 else "upstream loop"
        (shard,) = self.corpus.shards(1)
        try:
            with arithmetic("fp32", self.device, foreign=True):
                for _ in range(1 + warm_up):  # a GPU's libraries choose their kernels on first use
                    began = time.perf_counter()
                    peers.tokenize(self.name, model, shard, self.out, batch_size, str(self.device))
        except RuntimeError as error:  # on a long clip it runs out of memory, or cuDNN refuses the LSTM
            return self._cells(tool, "", "", "", f"cannot: {first_line(error)[:80]}")
        return self._row(tool, self.corpus.compared_seconds, time.perf_counter() - began, exact=False)

    def ours(self, kernels: str, precision: str, wanted_seconds: float) -> tuple[str, ...]:
        settings, tool = (
            replace(self.settings, kernels=kernels, precision=precision),
            f"{kernels} {precision}",
        )
        try:
            count, (audio, took) = 1, self._job(settings, 1)  # which may have had to compile
            while wanted_seconds > 0 and (count == 1 or took < 0.75 * wanted_seconds):
                count = math.ceil(count * min(max(wanted_seconds / took, 1.5), 16))
                audio, took = self._job(settings, count)
        except Exception as error:  # whatever it is, the other rows are worth having
            return self._cells(tool, "", "", "", f"{type(error).__name__}: {first_line(error)}: {FAILED}")
        *cells, speed, said = self._row(tool, audio, took, exact=precision == "fp32")
        return (*cells, speed if took >= _TELLING_SECONDS else f"{speed} (too short a run)", said)

    def out_of_memory(self, kernels: str) -> tuple[str, ...]:
        with short_of_memory(self.device) as failures:
            *cells, said = self.ours(kernels, "fp32", 0)
        cells[2] += f", out of memory {len(failures)} times"
        return (*cells, said if failures else f"{said}: {FAILED}")

    def _job(self, settings: wdsproc.CodecSettings, shards: int) -> tuple[float, float]:
        shutil.rmtree(self.out, ignore_errors=True)
        summary = wdsproc.tokenize(self.corpus.shards(shards), self.out, settings)
        if summary.exit_code or summary.samples["written"] != summary.samples["read"]:
            raise RuntimeError(f"samples were lost: {summary.samples}")
        return summary.audio_seconds, summary.run["seconds"]

    def _row(self, tool: str, audio: float, took: float, exact: bool) -> tuple[str, ...]:
        kept, said = self.corpus.folder / self.name, ""
        if self.oracle:
            found = jobs.agreement(self.out, kept, self.name)
            said = jobs.in_words(found) + ("" if self.oracle == "upstream loop" else f" with {self.oracle}")
            said += f": {FAILED}" if exact and not found.passes else ""
        else:
            self.oracle = tool
            kept.mkdir()
            shutil.copy(self.out / _COMPARED, kept)
        return self._cells(tool, f"{audio:,.0f}", f"{took:.1f}", f"{audio / took:,.1f}", said)

    def _cells(self, *cells: str) -> tuple[str, ...]:
        return (self.name, str(self.corpus.clips), *cells)


def precisions_of(name: str, wanted: Sequence[str]) -> list[str]:
    """Return the wanted precisions, without those that this model's codec refuses."""
    allowed = find_codec(shapes.codec_of(name)).precisions
    return [precision for precision in wanted if precision in allowed]


def rows_of(
    name: str,
    settings: wdsproc.CodecSettings,
    corpora: Sequence[Corpus],
    arguments: argparse.Namespace,
    clock: Clock,
) -> Iterator[tuple[str, ...]]:
    peers = require("benchmarks.peers", "bench", "gpu_check.py")
    checks = [Check(name, settings, corpus, corpus.folder.parent / "out") for corpus in corpora]
    chosen = encoder.Encoder([settings]).kernel_names()[0]  # on a GPU, by the trial
    yield name, "", f"auto chooses {chosen}", "", "", "", ""
    tried = list(arguments.kernels)
    verdict = trial.verdict_on(settings) if "triton" in tried and settings.device != "cpu" else ""
    if verdict.startswith(trial.FAULTS):  # in this process, the same fault could cost all later rows
        tried.remove("triton")
        yield name, "", "triton", "", "", "", f"{verdict}: {FAILED}"
    model = peers.upstream(name, settings.weights, settings.device)
    for check in checks:
        one_clip = check is checks[-1]
        for batch_size in (1,) if one_clip else (1, 16):
            yield check.upstream(peers, model, batch_size, warm_up=settings.device != "cpu" and not one_clip)
        for precision in precisions_of(name, arguments.precisions):
            for kernels in tried:
                gc.collect()
                torch.cuda.empty_cache()
                yield check.ours(kernels, precision, clock.next_job())
    for kernels in tried:
        yield checks[1].out_of_memory(kernels)


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    began, device, good = time.monotonic(), devices.choose(arguments.device), []
    require_torchaudio()
    arguments.kernels = arguments.kernels or (["torch", "triton"] if device.type == "cuda" else ["auto"])
    lengths = SMALL if arguments.small else ON_GPU if device.type == "cuda" else ON_CPU
    print(f"{devices.describe(device)}, torch {torch.__version__}, {os.cpu_count()} cores\n", flush=True)
    sound = seeded.sound(round(min(lengths[-1].longest, 60) * jobs.RATE), jobs.RATE)
    corpora = [Corpus(scratch / str(number), clips, sound) for number, clips in enumerate(lengths)]
    models = sum(len(precisions_of(name, arguments.precisions)) for name in arguments.codecs)
    count = models * len(corpora) * len(arguments.kernels)
    clock = Clock(began + (0 if arguments.small else 60 * arguments.minutes), count)

    def rows() -> Iterator[tuple[str, ...]]:
        for name in arguments.codecs:
            weights = seeded.make(name, scratch / name, **(shapes.SMALL[name] if arguments.small else {}))
            settings = wdsproc.CodecSettings(shapes.codec_of(name), weights, device=str(device))
            # Loading is start-up, and would take much of the time if each job did it again.
            with mock.patch.object(encoder, "load_codec", functools.cache(encoder.load_codec)):
                for row in rows_of(name, settings, corpora, arguments, clock):
                    good.append(not row[-1].endswith(FAILED))
                    yield row

    print_table(HEADER, rows())
    print(f"Speed is seconds of audio a second. It all took {time.monotonic() - began:.0f} s.")
    return all(good)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--small", action="store_true", help="small models, and a few seconds of sound")
    parser.add_argument("--minutes", type=float, default=7, help="to aim for in all (default: 7)")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, help="default on a GPU: torch triton")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["fp32"])
    jobs.add_codecs_flag(parser)
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="wdsproc-check-") as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            return 0 if run(arguments, Path(scratch)) else 1
        except wdsproc.WdsprocError as error:
            print(f"gpu_check.py: {error}", file=sys.stderr)
            return error.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
