"""Time and memory with ten times the shards, and the time from launch to the first sample written."""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks import jobs
from benchmarks.common import Table
from devkit.shapes import codec_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--codec", choices=jobs.MODELS, default="mimi")
    parser.add_argument("--shards", type=int, default=2, help="in the smaller job")
    parser.add_argument("--clips", type=int, default=40, help="in a shard")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    clips = jobs.speech_clips(arguments)[-arguments.clips :]
    shards = [jobs.write_shard(scratch / "in" / "0.tar", map(jobs.encoded, clips))]
    for number in range(1, 10 * arguments.shards):
        shards.append(shards[0].with_name(f"{number}.tar"))
        os.link(shards[0], shards[-1])
    flags, rows = (
        ["--codec", codec_of(arguments.codec), "--weights", jobs.weights_for(arguments.codec, scratch)],
        [],
    )
    for count in (arguments.shards, len(shards)):
        out = scratch / str(count)
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(jobs.run_wdsproc, shards[:count], out, *flags)
            first, timing = _until_first_sample(out, job), job.result()
        audio = count * sum(map(len, clips)) / jobs.RATE
        rows.append(
            (count, f"{audio:.0f}", f"{first:.1f}", f"{timing.seconds:.1f}", f"{timing.peak_bytes / 1e9:.2f}")
        )
    yield (("Shards", "Audio (s)", "First sample (s)", "Work (s)", "Peak (GB)"), rows)


def _until_first_sample(out: Path, job: Future[jobs.Timing]) -> float:
    launched = time.time()
    while not job.done() and not any(out.glob("*.tar")):
        for path in out.glob("__wdsproc__/tmp/.*"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                if file.read(262).endswith(b"ustar"):
                    return time.time() - launched
        time.sleep(0.05)
    return time.time() - launched
