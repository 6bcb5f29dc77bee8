"""What it costs to feed a GPU: the whole job, as a GPU's rank runs it, with a codec that does nothing.

The rank has torch's default number of threads, a GPU's windows, lanes and workers, and copies each window as
it would for the upload. Each figure is processor time over that of `soundfile.read` on the same recordings.
That and the workers take turns on one core, as a shared machine's speed drifts by half within seconds.
The job's time includes that of its workers and of `aws`, but not that of imports or of the S3 server,
which is moto on loopback. The copy has its own column, and counts towards the cores.
"""

import argparse
import gc
import io
import itertools
import mmap
import multiprocessing
import os
import random
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch
from torch import Tensor

import wdsproc
from benchmarks import jobs
from benchmarks.common import Ratio, Table
from devkit import s3
from wdsproc.codecs import devices
from wdsproc.codecs.encoder import GPU_WINDOW_SECONDS, Encoder
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.packed import PackedClips, lengths_of
from wdsproc.codecs.registry import CODECS, CodecEntry
from wdsproc.codecs.resample import resample
from wdsproc.samples.captions import get_clip_tokenizer
from wdsproc.tokenizing.job import tokenize

GPU_SPEED = 25_000
FORMS = {"mp3-24": (24000, "mp3"), "flac-48": (48000, "flac"), "flac-16": (16000, "flac")}
TRANSPORTS = ("local", "aws")
SHARDS = 2


class Nothing(FastCodec):
    """It takes the source's own rate, as resampling is the GPU's work, and writes EnCodec's amount."""

    def __init__(self, settings: wdsproc.CodecSettings) -> None:
        self.info = wdsproc.StreamInfo("nothing", int(settings.weights or 0), 75.0)
        self.kernels = Kernels(torch.device("cpu"))

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        frames = [length * 75 // self.info.sample_rate + 1 for length in lengths_of(clips)]
        return PackedClips(torch.zeros(8, sum(frames), dtype=torch.int16), frames, axis=1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=12, help="of the speech in each of two shards")
    jobs.add_sets_flag(parser)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    os.environ.update(s3.environment())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # until the job has its own process: a thread pool would not survive the fork
    get_clip_tokenizer()
    gc.freeze()  # as the command does after its imports
    CODECS["nothing"] = CodecEntry("benchmarks.feed:Nothing")
    speech, rows = jobs.speech_clips(arguments), []
    for form, length in itertools.product(arguments.forms, arguments.sets):
        rate, extension = FORMS[form]
        clips = map(
            torch.from_numpy, jobs.made_long(speech, random.Random(0)) if length == "long" else speech
        )
        once = [jobs.encoded(resample(clip, jobs.RATE, rate).numpy(), rate, extension) for clip in clips]
        folder, bucket, recordings = scratch / form / length, s3.Bucket(), once * arguments.repeats
        paths = [jobs.write_shard(folder / f"{n}.tar", recordings, extension) for n in range(SHARDS)]
        for path in paths if "aws" in arguments.transports else ():
            bucket.put(path.name, path.read_bytes())
        for transport in arguments.transports:
            shards = str(folder / "*.tar") if transport == "local" else bucket / "*.tar"
            job = partial(_job, shards, folder / transport, rate, threads)
            plain, whole, rank, copy = _side_by_side(once, job)
            figures = f"{plain:,.0f}", f"{whole:.2f}", f"{rank:.3f}", f"{copy:.3f}"
            name = f"{rate // 1000} kHz {extension.upper()}"
            cores = Ratio(GPU_SPEED * (whole + copy), plain, "{:.1f}")
            rows.append((name, length, transport, *figures, cores))
    header = "Audio", "Clips", "Shards", "Speed of soundfile.read", "Whole job", "The rank's own process"
    yield ((*header, "Copy for the GPU, on top", f"Cores for a GPU at {GPU_SPEED:,}"), rows)


def _side_by_side(recordings: list[bytes], run_job: Callable[[], tuple[float, ...]]) -> tuple[float, ...]:
    """Return soundfile's speed, and the times of the job, the rank and the copy over soundfile's time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        job = pool.submit(run_job)
        cores = os.sched_getaffinity(0)
        _keep_to_one_core()
        speed = _plain_speed(recordings, job.done)
        os.sched_setaffinity(0, cores)
        audio, rank, copy, others = job.result()
    plain = audio / speed
    return speed, (rank + others) / plain, rank / plain, copy / plain


def _keep_to_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _plain_speed(recordings: list[bytes], enough: Callable[[], bool]) -> float:
    """Over whole rounds, as short recordings cost more for each second."""
    began, seconds = time.thread_time(), 0.0
    while not seconds or not enough():
        for data in recordings:
            wave, rate = soundfile.read(io.BytesIO(data), dtype="float32")
            seconds += len(wave) / rate
    return seconds / (time.thread_time() - began)


def _job(shards: str, out: Path, rate: int, threads: int) -> tuple[float, float, float, float]:
    """Return the seconds of audio; of this process without the copy; of the copy; and of its children."""
    torch.set_num_threads(threads)
    os.register_at_fork(after_in_child=_keep_to_one_core)
    with _as_on_a_gpu(rate) as copies:
        began = time.process_time()
        summary = tokenize(shards, out, wdsproc.CodecSettings("nothing", weights=str(rate), device="cpu"))
        rank = time.process_time() - began
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return summary.audio_seconds, rank - sum(copies), sum(copies), children.ru_utime + children.ru_stime


@contextmanager
def _as_on_a_gpu(rate: int) -> Iterator[list[float]]:
    """Have the rank take a GPU's way. The list gets the time of each copy, on the thread that asks for it."""
    # Shared, so that the fork does not make its pages fault again: pinned ones never do.
    memory = mmap.mmap(-1, 4 * 2 * int(GPU_WINDOW_SECONDS) * rate)
    np.frombuffer(memory, np.uint8).fill(0)
    pinned = torch.frombuffer(memory, dtype=torch.float32)
    copy_for_upload = devices.copy_for_upload
    copies = []

    def timed_copy(samples: np.ndarray, device: torch.device) -> Tensor:
        began = time.thread_time()
        copy = copy_for_upload(samples, device)
        copies.append(time.thread_time() - began)
        return copy

    with (
        mock.patch.object(Encoder, "on_gpu", True),
        mock.patch.object(devices, "memory_for_upload", lambda samples, _: pinned[:samples]),
        mock.patch.object(devices, "copy_for_upload", timed_copy),
    ):
        yield copies
