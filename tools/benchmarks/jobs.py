"""What the benchmarks of `tokenize` share: weights, input shards, a timed job, and agreement."""

import argparse
import io
import json
import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from benchmarks.common import measure, members_of, speech_shards
from devkit import seeded
from devkit.shapes import SMALL, codec_of
from wdsproc.inspecting.verifying import Agreement
from wdsproc.tar.writer import ShardWriter

RATE = 16000
MODELS = tuple(SMALL)
USUAL = tuple(name for name in MODELS if name not in ("snac-44", "dac-24"))
SETS = ("short", "long")
_REAL_WEIGHTS = {"mimi": "kyutai/mimi", "hubert": "facebook/wav2vec2-base-960h"}


class Timing(NamedTuple):
    startup: float
    seconds: float
    peak_bytes: int


def add_codecs_flag(parser: argparse.ArgumentParser, choices: Sequence[str] = MODELS) -> None:
    usual = [name for name in choices if name in USUAL]
    parser.add_argument("--codecs", nargs="+", choices=choices, default=usual, help="default: %(default)s")


def add_sets_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sets", nargs="+", choices=SETS, default=SETS, help="as they are, or joined to 10-30 s"
    )


def weights_for(model: str, scratch: Path) -> str:
    """Seeded ones are kept from run to run."""
    folder = scratch.parent / f"{model}-weights"
    return _REAL_WEIGHTS.get(model) or (str(folder) if folder.exists() else seeded.make(model, folder))


def codec_flags(model: str, weights: str) -> list[str]:
    return ["--codec", codec_of(model), "--weights", weights, "--device", "cpu"]


def speech_clips(arguments: argparse.Namespace) -> list[np.ndarray]:
    files = (
        data
        for shard in speech_shards(arguments)
        for name, data in members_of(shard).items()
        if name.endswith(".flac")
    )
    clips = [soundfile.read(io.BytesIO(data), dtype="float32") for data in files]
    if {(wave.ndim, rate) for wave, rate in clips} != {(1, RATE)}:
        raise SystemExit(f"{arguments.speech} must hold mono FLAC at {RATE} Hz")
    return [wave for wave, _ in clips]


def made_long(clips: list[np.ndarray], draw: random.Random) -> list[np.ndarray]:
    joined = np.concatenate(clips)
    cuts = np.cumsum([draw.randint(10 * RATE, 30 * RATE) for _ in clips])
    return np.split(joined, cuts[cuts < len(joined)])[:-1]


def encoded(wave: np.ndarray, rate: int = RATE, extension: str = "flac") -> bytes:
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", rate, 1, format=extension) as file:
        for start in range(0, len(wave), 1 << 20):
            file.write(wave[start : start + (1 << 20)].clip(-1, 1))
    return buffer.getvalue()


def write_shard(path: Path, recordings: Iterable[bytes], extension: str = "flac") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = ShardWriter(file)
        for number, data in enumerate(recordings):
            caption = json.dumps({"text": f"Please hold while we play recording number {number}."})
            writer.add({f"{number:06d}.{extension}": data, f"{number:06d}.json": caption.encode()})
        writer.finish()
    return path


def run_wdsproc(
    shards: Iterable[object], out: Path, *flags: object, env: Mapping[str, str] | None = None
) -> Timing:
    """Start-up lasts until the run's record is written, and the work until the last receipt is."""
    run = measure([sys.executable, "-m", "wdsproc", "tokenize", *shards, "-o", out, *flags], env)
    (record,) = (out / "__wdsproc__" / "runs").iterdir()
    ready = json.loads(record.read_text())["started"]
    done = max(path.stat().st_mtime for path in (out / "__wdsproc__" / "receipts").iterdir())
    return Timing(ready - run.launched, done - ready, run.peak_bytes)


def agreement(out: Path, reference: Path, codec: str) -> Agreement:
    """Over all samples of the tars in `reference`."""
    found = Agreement()
    for shard in sorted(reference.glob("*.tar")):
        ours = members_of(out / shard.name)
        for name, data in members_of(shard).items():
            if name.endswith(f".{codec_of(codec)}.npy"):
                found.add(np.load(io.BytesIO(ours[name])), np.load(io.BytesIO(data)))
    return found


def in_words(found: Agreement) -> str:
    if found.wrong_shapes:
        return f"{found.wrong_shapes} wrong shapes"
    return f"error {found.relative_error:.0e}" if found.share is None else f"{found.share:.3%}"
