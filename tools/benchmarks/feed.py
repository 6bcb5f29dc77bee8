"""How much audio the host can feed a GPU: the whole job with a codec that does nothing.

The figure is seconds of audio for each second of processor time, that of `aws` included and that of
start-up and of the S3 server not. The server is moto, on loopback, from the test extra.
"""

import argparse
import multiprocessing
import os
import resource
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import wdsproc
from benchmarks import jobs
from benchmarks.common import print_table
from wdsproc.codecs.resample import resample
from wdsproc.samples.captions import clip_tokenizer

GPU_SPEED = 3000
FORMS = ((16000, "flac", "local"), (24000, "mp3", "aws s3 cp"), (48000, "flac", "aws s3 cp"))


class Nothing:
    """It takes the source's own rate, as resampling is the GPU's work, and writes EnCodec's amount."""

    def __init__(self, settings: wdsproc.CodecSettings) -> None:
        self.info = wdsproc.StreamInfo("nothing", int(settings.weights or 0), 75.0)

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        return [
            torch.zeros(8, len(clip) * 75 // self.info.sample_rate + 1, dtype=torch.int16) for clip in clips
        ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=6, help="of the speech in each of two shards")


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.support import s3

    os.environ.update(s3.environment())
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    clip_tokenizer()
    clips, rows = [torch.from_numpy(clip) for clip in jobs.speech_clips(arguments)], []
    for rate, extension, transport in FORMS:
        recordings = [
            jobs.encoded(resample(clip, jobs.RATE, rate).numpy(), rate, extension) for clip in clips
        ]
        folder, bucket = scratch / f"{rate}-{extension}", s3.Bucket()
        paths = [
            jobs.write_shard(folder / f"{n}.tar", recordings * arguments.repeats, extension) for n in range(2)
        ]
        urls = [
            str(path) if transport == "local" else bucket.put(path.name, path.read_bytes()) for path in paths
        ]
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            speed = pool.submit(_speed, urls, folder / "out", rate).result()
        rows.append(
            (f"{rate // 1000} kHz {extension.upper()}", transport, f"{speed:.0f}", f"{GPU_SPEED / speed:.1f}")
        )
    print_table(("Audio", "Read through", "Speed for each core", f"Cores for a GPU at {GPU_SPEED:,}"), rows)


def _speed(urls: list[str], out: Path, rate: int) -> float:
    """In a process of its own, whose count of processor time starts at 0."""
    codec = wdsproc.CodecSettings("benchmarks.feed:Nothing", weights=str(rate), device="cpu")
    summary = wdsproc.tokenize(urls, out, codec)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return summary.audio_seconds / sum(usage.ru_utime + usage.ru_stime for usage in usages)
