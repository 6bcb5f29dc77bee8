"""The real command in a process of its own, with an eye on the GPU and on the cores."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from wdsproc import CodecSettings

_SAMPLE_SECONDS = 0.1


class Reading(NamedTuple):
    """One look at the machine: seconds of processor time so far, and the share of a GPU that is busy now."""

    time: float
    all_cores: float
    rank: float
    gpu: float


class Job(NamedTuple):
    """All but `summary` leave out the start-up. `gpu_busy` is NVIDIA's figure, and None on a CPU."""

    summary: dict
    seconds: float
    gpu_busy: float | None
    cores: float
    rank_cores: float


def run_job(shards: Sequence[Path], out: Path, settings: CodecSettings) -> Job:
    """Run `wdsproc tokenize`. Raise RuntimeError unless it has written every sample."""
    device = torch.device(settings.device or "cpu")
    command = [sys.executable, "-m", "wdsproc", "tokenize", *shards, "-o", out, "--json"]
    command += ["--codec", settings.name, "--device", device]
    command += ["--kernels", settings.kernels, "--precision", settings.precision]
    if settings.weights:
        command += ["--weights", settings.weights]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        readings = _watch(child, device)
        if child.returncode:
            errors.seek(0)
            last_line = "".join(errors.read().splitlines()[-1:])
            raise RuntimeError(f"the command exited with {child.returncode}: {last_line}")
        output.seek(0)
        summary = json.load(output)
    if summary["samples"]["written"] != summary["samples"]["read"]:
        raise RuntimeError(f"samples were lost: {summary['samples']}")

    (record,) = (out / "__wdsproc__" / "runs").iterdir()
    began = json.loads(record.read_text())["started"]
    ended = max(rank["last_finished"] for rank in summary["ranks"])
    times, all_cores, rank, gpu = np.array(readings).T

    def cores_used(processor_seconds: np.ndarray) -> float:
        before, after = np.interp([began, ended], times, processor_seconds)
        return float(after - before) / (ended - began)

    gpu_busy = float(np.interp(np.linspace(began, ended, 1000), times, gpu).mean())
    return Job(
        summary=summary,
        seconds=ended - began,
        gpu_busy=gpu_busy if device.type == "cuda" else None,
        cores=cores_used(all_cores),
        rank_cores=cores_used(rank),
    )


def _watch(child: subprocess.Popen, device: torch.device) -> list[Reading]:
    """Take readings until the child ends. Its times can be read until `poll` has seen that."""
    process = psutil.Process(child.pid)
    readings = []
    while not readings or child.poll() is None:
        machine = psutil.cpu_times()
        own = process.cpu_times()
        reading = Reading(
            time=time.time(),
            all_cores=machine.user + machine.nice + machine.system,
            rank=own.user + own.system,
            gpu=torch.cuda.utilization(device) / 100 if device.type == "cuda" else 0.0,
        )
        readings.append(reading)
        time.sleep(_SAMPLE_SECONDS)
    return readings
