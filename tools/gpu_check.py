"""Agreement and speed on the device at hand, where its time goes, and recovery from running out of memory.

For each codec it holds the trial, and times the encoder alone and each of its layers. Then it runs the
publisher's model and `wdsproc tokenize` on short clips, on clips of 10 to 30 s and on 20-minute recordings.
It needs no network and no data: the weights are seeded and the sound is generated. It exits 1 if fp32 breaks
the promise or a job fails. Without a GPU it runs on the CPU, where `--small` keeps it short.

    pip install '.[bench]' && python tools/gpu_check.py
"""

import argparse
import gc
import math
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import checkout  # noqa: F401
import torch
from benchmarks import jobs
from benchmarks.common import print_table
from gpu.check import FAILED, HEADER, Check, Row
from gpu.corpus import ON_CPU, ON_GPU, SMALL, Clips, Corpus
from gpu.layers import time_encoder

import wdsproc
from devkit import seeded, shapes
from wdsproc.codecs import devices
from wdsproc.codecs.encoder import GPU_WINDOW_SECONDS, Encoder
from wdsproc.codecs.kernels import trial
from wdsproc.codecs.registry import find_codec
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import KERNELS, PRECISIONS
from wdsproc.core.errors import require
from wdsproc.core.ranks import cores_per_rank

_USUAL = 1  # among the corpora, the place of the one with clips of 10 to 30 s


def precisions_of(name: str, wanted: Sequence[str]) -> list[str]:
    """Return the wanted precisions, without those that this model's codec refuses."""
    allowed = find_codec(shapes.codec_of(name)).precisions
    return [precision for precision in wanted if precision in allowed]


def trial_went_well(settings: wdsproc.CodecSettings) -> bool:
    """Print the trial's verdict. Kernels that are merely slower are no fault."""
    verdict = trial.obtain_verdict(settings)
    print("The trial of Triton's kernels:", *verdict.text.splitlines(), sep="\n- ", end="\n\n", flush=True)
    return verdict.fault is None


def encoder_speed(settings: wdsproc.CodecSettings, corpus: Corpus) -> float:
    """Print the speed of the encoder alone and the time of its layers, and return that speed."""
    encoder = Encoder([settings])
    clips = corpus.clips.cut_from(
        corpus.sound, GPU_WINDOW_SECONDS if encoder.on_gpu else corpus.clips.compared
    )
    audio = sum(map(len, clips)) / jobs.RATE
    seconds, layers = time_encoder(encoder, [(clip, jobs.RATE) for clip in clips])
    kernels = encoder.list_kernels()[0].name
    print(f"The encoder alone, on {kernels} kernels and {audio:,.0f} s of clips: {audio / seconds:,.1f}\n")
    if layers:
        rows = [(layer.name, layer.launches or "", f"{1000 * layer.seconds:.2f}") for layer in layers]
        print_table(("Layer", "Launches", "ms"), rows)
    return audio / seconds


def shards_for(corpus: Corpus, audio_seconds: float, device: torch.device) -> int:
    """Count the shards for a job of about that much sound. A GPU needs some for each of its workers."""
    least = 2 * cores_per_rank() if device.type == "cuda" else 1
    return max(math.ceil(audio_seconds / corpus.clips.shard), least)


def rows_of(
    name: str,
    choices: Sequence[wdsproc.CodecSettings],
    corpora: Sequence[Corpus],
    precisions: Sequence[str],
    audio_seconds: float,
) -> Iterator[Row]:
    """`choices` differ in their kernels. Each of their jobs has about `audio_seconds` of sound."""
    peers = require("benchmarks.peers", "bench", "gpu_check.py")
    device = torch.device(choices[0].device or "cpu")
    checks = [Check(name, corpus, corpus.folder.parent / "out", device) for corpus in corpora]
    model = peers.upstream(name, choices[0].weights, str(device))
    for check in checks:
        one_clip = check is checks[-1]
        takes_batches = not one_clip and name not in peers.WITHOUT_BATCHES
        for batch_size in (1, 16) if takes_batches else (1,):
            yield check.upstream(peers, model, batch_size, warm_up=device.type == "cuda" and not one_clip)
        gc.collect()
        torch.cuda.empty_cache()
        shards = shards_for(check.corpus, audio_seconds, device)
        for precision in precisions_of(name, precisions):
            for settings in choices:
                yield check.command(replace(settings, precision=precision), shards)
    for settings in choices:
        yield checks[_USUAL].out_of_memory(settings)


def check_codec(name: str, weights: str, corpora: Sequence[Corpus], arguments: argparse.Namespace) -> bool:
    """Print all about one codec, and tell whether it has passed."""
    device = devices.choose_device(arguments.device)
    settings = wdsproc.CodecSettings(shapes.codec_of(name), weights, device=str(device))
    print(f"## {name}\n", flush=True)
    kernels = arguments.kernels
    good = device.type == "cpu" or trial_went_well(settings)
    if not good:  # in this process, the same fault could cost all later rows
        kernels = [each for each in kernels if each != "triton"] or ["auto"]
    choices = [replace(settings, kernels=each) for each in kernels]
    speed = encoder_speed(choices[0], corpora[_USUAL])
    audio_seconds = 0 if arguments.small else speed * arguments.seconds
    rows = list(rows_of(name, choices, corpora, arguments.precisions, audio_seconds))
    print_table(HEADER, rows)
    return good and not any(row.agreement.endswith(FAILED) for row in rows)


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    began = time.monotonic()
    device = devices.choose_device(arguments.device)
    require_torchaudio()
    if device.type == "cuda":
        require("pynvml", "bench", "gpu_check.py")
    lengths = ON_GPU if device.type == "cuda" else ON_CPU
    if arguments.small:
        lengths = SMALL
    print(
        f"{devices.describe_device(device)}, torch {torch.__version__}, {cores_per_rank()} cores\n",
        flush=True,
    )
    sound = seeded.sound(round(min(lengths[-1].longest, 60) * jobs.RATE), jobs.RATE)

    @cache
    def make_corpus(clips: Clips) -> Corpus:
        return Corpus(scratch / f"{clips.shortest}-{clips.longest}", clips, sound)

    passed = []
    for name in arguments.codecs:
        weights = seeded.make(name, scratch / name, **(shapes.SMALL[name] if arguments.small else {}))
        corpora = [make_corpus(clips.within(shapes.MAX_SECONDS.get(name, math.inf))) for clips in lengths]
        passed.append(check_codec(name, weights, corpora, arguments))
    print(f"Speed is seconds of audio a second. It all took {time.monotonic() - began:.0f} s.")
    return all(passed)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument("--small", action="store_true", help="small models, and a few seconds of sound")
    parser.add_argument("--seconds", type=float, default=10, help="to aim for in each job (default: 10)")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=["auto"], help="default: auto")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["fp32"])
    jobs.add_codecs_flag(parser)
    arguments = parser.parse_args(argv)
    with (
        tempfile.TemporaryDirectory(prefix="wdsproc-check-") as scratch,
        warnings.catch_warnings(),
        # The rows make their own comparisons, and the first-use check would be timed as a part of a job.
        mock.patch.dict(os.environ, WDSPROC_CHECK_WEIGHTS="no"),
    ):
        warnings.simplefilter("ignore", FutureWarning)
        try:
            return 0 if run(arguments, Path(scratch)) else 1
        except wdsproc.WdsprocError as error:
            print(f"gpu_check.py: {error}", file=sys.stderr)
            return error.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
