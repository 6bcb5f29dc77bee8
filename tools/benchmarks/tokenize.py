"""The whole job on the CPU beside its peers, tar to tar, in seconds of audio per second."""

import argparse
import json
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import jobs, peers
from benchmarks.common import Ratio, Table, measure
from devkit.shapes import codec_of
from wdsproc import CodecSettings
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.registry import find_codec
from wdsproc.core.ranks import cores_per_rank

# Two operations for each multiplication in the publisher's encoder, for one second of audio.
GFLOP = {
    "mimi": 5.5,
    "encodec": 3.1,
    "speechtokenizer": 11.8,
    "hubert": 11.8,
    "snac": 4.8,
    "snac-44": 19.1,
    "dac": 61,
    "dac-24": 37,
    "wavtokenizer": 1.8,
    "encodec-32": 7.8,
    "qwen3tts": 5.6,
    "s3": 6.5,
    "higgs": 32,
    "neucodec": 75,
    "xcodec2": 75,
}
PEERS = ("loop", "padded", "onnx")
_PEERS_PATH = os.pathsep.join(str(Path(__file__).parents[n]) for n in (1, 2))
HEADER = ("Codec", "Clips", "Tool", "Speed", "Of the limit", "Start-up (s)", "Peak (GB)", "Agreement")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_codecs_flag(parser, jobs.MODELS)
    jobs.add_sets_flag(parser)
    parser.add_argument("--peers", nargs="+", choices=PEERS[1:], default=PEERS[1:], help="beside the loop")
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=(), help="only the loop")
    parser.add_argument("--one-process", action="store_true", help="run no peer in a process for each core")
    parser.add_argument("--seconds", type=float, help="of audio for each core (default: all of the speech)")
    parser.add_argument("--whole", action="store_true", help="also run wdsproc alone on all of the speech")
    parser.add_argument("--precision", choices=["bf16"], help="also run wdsproc at this precision")


def run(arguments: argparse.Namespace, scratch: Path) -> Iterator[Table]:
    cores, clips = cores_per_rank(), jobs.speech_clips(arguments)
    limits = dict.fromkeys(arguments.sets, arguments.seconds)
    limits |= {f"{name}, all": None for name in arguments.sets if arguments.whole}
    inputs = {name: _shards(clips, name, seconds, cores, scratch) for name, seconds in limits.items()}
    rates, rows = _matrix_rates(cores), []
    for codec in arguments.codecs:
        weights = jobs.weights_for(codec, scratch)
        for name, (shards, seconds) in inputs.items():
            folder, alone = scratch / f"{codec}-{name}", name not in jobs.SETS
            for tool, out, timing in _contestants(codec, weights, shards, cores, folder, alone, arguments):
                same = "" if alone else jobs.in_words(jobs.agreement(out, folder / "loop-1", codec))
                rows.append((codec, name, tool, seconds / timing.seconds, timing, same))
                print(*rows[-1], file=sys.stderr)
            rates += _matrix_rates(cores)
    best, sizes = max(rates), "; ".join(f"{name}: {seconds:.0f} s" for name, (_, seconds) in inputs.items())
    print(f"{cores} cores. Audio in {sizes}.")
    print(
        f"fp32 matrix rate in {len(rates)} trials, GFLOP/s: best {best:.0f}, median {np.median(rates):.0f}\n"
    )
    yield (
        HEADER,
        [
            (
                *row,
                f"{speed:.1f}",
                Ratio(speed * GFLOP[row[0]], best, "{:.0%}"),
                f"{timing.startup:.1f}",
                f"{timing.peak_bytes / 1e9:.1f}",
                same,
            )
            for *row, speed, timing, same in rows
        ],
    )


def _contestants(
    codec: str,
    weights: str,
    shards: list[Path],
    cores: int,
    folder: Path,
    alone: bool,
    arguments: argparse.Namespace,
) -> Iterator[tuple[str, Path, jobs.Timing]]:
    """The loop comes first, as the others are compared with it, and wdsproc right after it."""

    def peer(name: str, files: object) -> Iterator[tuple[str, Path, jobs.Timing]]:
        for processes in sorted({1, 1 if arguments.one_process else cores}):
            out = folder / f"{name}-{processes}"
            command = [
                sys.executable,
                "-m",
                "benchmarks.peers",
                name,
                codec,
                files,
                processes,
                cores // processes,
            ]
            run = measure([*command, out, *shards], os.environ | {"PYTHONPATH": _PEERS_PATH})
            ready, done = zip(*map(json.loads, run.output.splitlines()), strict=True)
            timing = jobs.Timing(min(ready) - run.launched, max(done) - min(ready), run.peak_bytes)
            yield f"{name}, {processes} process{'es' * (processes > 1)}", out, timing

    def ours(precision: str) -> tuple[str, Path, jobs.Timing]:
        flags = [*jobs.codec_flags(codec, weights), "--precision", precision]
        out = folder / precision
        return f"wdsproc {precision}", out, jobs.run_wdsproc(shards, out, *flags)

    if alone:
        yield ours("fp32")
        return
    yield from peer("loop", weights)
    yield ours("fp32")
    if arguments.precision in find_codec(codec_of(codec)).precisions:
        yield ours(arguments.precision)
    if "onnx" in arguments.peers and codec in ("mimi", "encodec"):
        if not (exported := folder.with_name(f"{codec}.onnx")).exists():
            peers.export_onnx(codec, weights, exported)
        yield from peer("onnx", exported)
    if "padded" in arguments.peers and codec not in peers.WITHOUT_BATCHES:
        yield from peer("padded", weights)


def _shards(
    clips: list[np.ndarray], name: str, seconds: float | None, cores: int, scratch: Path
) -> tuple[list[Path], float]:
    """One shard for each core, of about equal length, so that no tool waits for its last process."""
    draw = random.Random(0)
    if name.startswith("long"):
        clips = jobs.made_long(clips, draw)
    room = seconds * jobs.RATE if seconds else float("inf")
    shares: list[list[np.ndarray]] = [[] for _ in range(cores)]
    for clip in draw.sample(clips, len(clips)):
        share = min(shares, key=lambda share: sum(map(len, share)))
        if sum(map(len, share)) + len(clip) <= room and len(clip) <= room / 2:
            share.append(clip)
    paths = [
        jobs.write_shard(scratch / name / f"{n}.tar", map(jobs.encoded, share))
        for n, share in enumerate(shares)
    ]
    return paths, sum(len(clip) for share in shares for clip in share) / jobs.RATE


def _matrix_rates(cores: int) -> list[float]:
    """GFLOP/s with a product on every core, three times: the best of torch's, oneDNN's and our own."""
    x, weight = torch.randn(2, 1024, 1024)
    products: list[Callable[[Tensor], object]] = [weight.mm, choose_kernels(CodecSettings()).linear(weight)]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        products.append(lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    together = threading.Barrier(cores)

    def span(product: Callable[[Tensor], object]) -> tuple[float, float]:
        torch.set_num_threads(1)
        product(x)
        together.wait()
        began = time.perf_counter()
        for _ in range(10):
            product(x)
        return began, time.perf_counter()

    def rate(product: Callable[[Tensor], object]) -> float:
        began, ended = zip(*pool.map(span, [product] * cores), strict=True)
        return cores * 10 * 2 * 1024**3 / (max(ended) - min(began)) / 1e9

    with ThreadPoolExecutor(cores) as pool:
        rates = [max(map(rate, products)) for _ in range(3)]
    torch.set_num_threads(cores)
    return rates
