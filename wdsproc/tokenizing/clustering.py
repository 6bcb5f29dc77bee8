"""Fitting k-means centroids to a codec's features, straight from audio shards."""

import hashlib
import heapq
import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.registry import FEATURE_CODECS, find_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.units import MAX_CLUSTERS, dump_centroids, fitted_on
from wdsproc.core.errors import UsageError, WdsprocError, require
from wdsproc.core.problems import Problem
from wdsproc.core.ranks import cores_per_rank
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.windows import Window
from wdsproc.samples.events import Clip, Event, Sample, ShardBegin, ShardEnd, problem_of
from wdsproc.samples.selection import Selection
from wdsproc.storage.lists import Shards, expand
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import Source
from wdsproc.tokenizing.pipeline import DECODING, pipeline, with_tokens
from wdsproc.tokenizing.settings import KMeansDefaults
from wdsproc.tokenizing.vad import finder_for

_PIECE_SECONDS = 100  # fairseq's chunk: a longer clip is drawn from in pieces


def kmeans(
    shards: Shards,
    path: str | os.PathLike[str],
    clusters: int,
    *,
    codec: CodecSettings = CodecSettings(FEATURE_CODECS[0]),
    frames: int = KMeansDefaults.frames,
    max_shards: int = KMeansDefaults.max_shards,
    seed: int = KMeansDefaults.seed,
    selection: Selection = Selection(),
    run: RunSettings = RunSettings(),
) -> dict[str, Any]:
    """Write centroids fitted on at most `frames` frames of clips drawn from at most `max_shards` shards.

    Returns what is stored with them, the `problems` met on the way and an `exit_code`.
    """
    if not 1 <= clusters <= min(MAX_CLUSTERS, frames) or max_shards < 1 or seed < 0:
        raise UsageError(
            f"--clusters must be 1 to {MAX_CLUSTERS} and at most --frames, --max-shards at least 1, "
            "and --seed at least 0"
        )
    if codec.name not in FEATURE_CODECS or codec.kmeans:
        raise UsageError(f"centroids are fitted on the features of the codec {' or '.join(FEATURE_CODECS)}")
    library = require("sklearn.cluster", "kmeans", "wdsproc kmeans")
    sources = expand(shards, run.transfer)
    if os.path.isdir(path) or os.path.realpath(path) in (os.path.realpath(source.url) for source in sources):
        raise UsageError(f"{os.fspath(path)} is a folder or one of the inputs: choose another file with -o")
    encoder = Encoder([replace(codec, float16=None)])
    (info,) = encoder.infos
    sources = random.Random(seed).sample(sources, min(len(sources), max_shards))
    workers = min(cores_per_rank(), len(sources)) if run.workers is None else run.workers
    stages, draw = (
        pipeline(selection, run.transfer, encoder, workers, find_speech=finder_for(selection)),
        _Draw(seed, frames / info.frame_rate),
    )
    named = (replace(source, name=str(number)) for number, source in enumerate(sources))
    loading = "split_by_worker", "scan_and_group", *DECODING, "fit", "windows", "receive"
    for window in filter(None, stages.only(named, *loading)):
        draw.consider(window)
    drawn = (Sample("", 0, {}, clips={"wav": clip}) for clip in draw.clips())
    features = _features(
        with_tokens(chain([ShardBegin(Source(""))], drawn, [ShardEnd(None)]), encoder), frames
    )
    problems = [(url, problem) for url, found in sorted(draw.problems.items()) for problem in found]
    if len(features) < clusters:
        why = f"; {problems[0][0]}: {problems[0][1]}" if problems else ""
        raise WdsprocError(f"the shards gave {len(features)} frames, too few for {clusters} clusters{why}")
    model = library.MiniBatchKMeans(
        clusters,
        batch_size=10_000,
        n_init=3,
        max_no_improvement=100,
        reassignment_ratio=0.0,
        random_state=seed,
    ).fit(features)
    about = fitted_on(info) | {"weights": codec.weights or find_codec(codec.name).weights, "seed": seed}
    about |= {"clusters": clusters, "frames": len(features)}
    write_atomically(Path(path), dump_centroids(model.cluster_centers_, about))
    unread = any(problem.code == "transfer_failed" for _, problem in problems)
    return about | {
        "path": os.fspath(path),
        "mean_squared_distance": float(model.inertia_) / len(features),
        "problems": [{"url": url, **problem.to_json()} for url, problem in problems],
        "exit_code": 1 if unread else 3 if any(problem.is_damage for _, problem in problems) else 0,
    }


class _Draw:
    """Keeps the clips whose seeded hashes are lowest, up to a total length, whatever order they come in."""

    def __init__(self, seed: int, seconds: float) -> None:
        self.seed, self.room = seed, seconds
        self.problems: dict[str, list[Problem]] = {}
        self._heap: list[int] = []  # negated, so the highest hash is on top
        self._kept: dict[int, Clip] = {}

    def consider(self, window: Window) -> None:
        for event in window.events:
            problem = problem_of(event)
            if isinstance(event, ShardBegin):
                self.problems[window.source.shown] = []
            elif problem and problem.severity == "error":
                self.problems[window.source.shown].append(problem)
            elif isinstance(event, Sample):
                for field, clip in event.clips.items():
                    for number, piece in enumerate(
                        np.array_split(clip.wave, -int(-clip.seconds // _PIECE_SECONDS))
                    ):
                        label = repr((self.seed, window.source.name, event.key, field, number))
                        self._offer(label, Clip(piece.copy(), len(piece), clip.rate, clip.channels))

    def clips(self) -> Iterator[Clip]:
        return (self._kept.pop(priority) for priority in sorted(self._kept))

    def _offer(self, label: str, clip: Clip) -> None:
        priority = int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "big")
        if priority in self._kept:  # from a transfer that was retried
            return
        self._kept[priority] = clip
        heapq.heappush(self._heap, -priority)
        self.room -= clip.seconds
        while self.room + self._kept[-self._heap[0]].seconds < 0:
            self.room += self._kept.pop(-heapq.heappop(self._heap)).seconds


def _features(encoded: Iterable[Event], most: int) -> np.ndarray:
    """float32 `[frames, width]`."""
    features, filled = np.empty((0, 0), np.float32), 0
    samples = (event for event in encoded if isinstance(event, Sample))
    for array in (array for sample in samples for array in sample.arrays.values()):
        features = features if features.size else np.empty((most, array.shape[1]), np.float32)
        part = array[: most - filled]
        features[filled : filled + len(part)] = part
        filled += len(part)
    return features[:filled]
