"""What corpora cost: cutting at pauses, and the memory of `--metadata` at ten times the rows."""

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from benchmarks import jobs
from benchmarks.common import Table, measure
from benchmarks.packing import TEXT, TOY_FLAGS
from wdsproc.audio.destinations import DiskRecording
from wdsproc.audio.recordings import decode_audio
from wdsproc.codecs.resample import resample
from wdsproc.tokenizing.vad import Silero


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=50_000, help="in the smaller table")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    speech = np.concatenate(jobs.speech_clips(arguments))
    yield cutting(speech)
    yield tables(speech[:160], arguments.rows, scratch)


def cutting(speech: np.ndarray) -> Table:
    torch.set_num_threads(1)
    silero, seconds = Silero(30, torch.device("cpu")), len(speech) / jobs.RATE
    theirs = torch.jit.load(
        Path(importlib.util.find_spec("silero_vad").origin).parent / "data/silero_vad.jit"
    )
    began = time.process_time()
    with torch.inference_mode():
        theirs.audio_forward(torch.from_numpy(speech[: 120 * jobs.RATE]), jobs.RATE)
    rows = [["Silero's own loop", "16 kHz", f"{120 / (time.process_time() - began):,.0f}"]]
    for rate in (16000, 48000):
        data = jobs.encoded(resample(torch.from_numpy(speech), jobs.RATE, rate).numpy(), rate)
        with closing(DiskRecording([None])) as tape:
            began = time.process_time()
            decode_audio(data, tape)
            decoded = time.process_time()
            silero(tape, rate)
            ended = time.process_time()
        rows.append(["Decoding FLAC to disk", f"{rate // 1000} kHz", f"{seconds / (decoded - began):,.0f}"])
        rows.append(["`--cut vad`", f"{rate // 1000} kHz", f"{seconds / (ended - decoded):,.0f}"])
    return ["Step", "Source", "Speed on one core"], rows


def tables(clip: np.ndarray, fewest: int, scratch: Path) -> Table:
    shard = jobs.write_shard(scratch / "in" / "0.tar", [jobs.encoded(clip)])
    found = []
    for rows in (fewest, 10 * fewest):
        table = scratch / f"{rows}.jsonl"
        with table.open("w") as file:
            file.writelines(json.dumps({"id": f"{n:06d}", "text": TEXT}) + "\n" for n in range(rows))
        words = ["tokenize", shard, "--metadata", table, *TOY_FLAGS, "-o", scratch / f"tokens-{rows}"]
        job = measure([sys.executable, "-m", "wdsproc", *words])
        found.append([f"{rows:,}", f"{job.ended - job.launched:.1f}", f"{job.peak_bytes / 1e6:,.0f}"])
    return ["Rows of `--metadata`", "Seconds", "Peak (MB)"], found
