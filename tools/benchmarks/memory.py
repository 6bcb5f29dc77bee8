"""One very long clip: the whole job's peak memory, and its processor time for each minute of audio."""

import argparse
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import jobs
from benchmarks.common import Table
from devkit.shapes import MAX_SECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_codecs_flag(parser, [name for name in jobs.MODELS if name not in ("hubert", *MAX_SECONDS)])
    parser.add_argument("--minutes", type=int, nargs="+", default=[20, 60])


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    speech, rows = np.concatenate(jobs.speech_clips(arguments)), []
    for codec in arguments.codecs:
        flags = jobs.codec_flags(codec, jobs.weights_for(codec, scratch))
        for minutes in arguments.minutes:
            shard = jobs.write_shard(
                scratch / "long.tar", [jobs.encoded(np.resize(speech, minutes * 60 * jobs.RATE))]
            )
            before = _processor_seconds()
            peak = jobs.run_wdsproc([shard], scratch / f"{codec}-{minutes}", *flags).peak_bytes
            rows.append(
                (codec, minutes, f"{peak / 1e9:.2f}", f"{(_processor_seconds() - before) / minutes:.1f}")
            )
            print(*rows[-1], file=sys.stderr)
    yield (("Codec", "Minutes", "Peak (GB)", "Processor seconds a minute"), rows)


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
