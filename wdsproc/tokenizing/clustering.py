"""Fitting k-means centroids to a codec's features, straight from audio shards.

The workers decode some of the shards, and a seeded random draw keeps just enough of their clips. Only those
clips are encoded, and scikit-learn fits the centroids to their frames.
"""

import hashlib
import heapq
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.registry import FEATURE_CODECS, find_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.units import MAX_CLUSTERS, describe_features, dump_centroids
from wdsproc.core.errors import UsageError, WdsprocError, require
from wdsproc.core.problems import Problem
from wdsproc.core.ranks import cores_per_rank
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.windows import Window
from wdsproc.samples.events import Clip, Event, Sample, ShardBegin, ShardEnd, get_problem
from wdsproc.samples.selection import Selection
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import Source
from wdsproc.tokenizing.pipeline import DECODING, build_pipeline, encode_samples
from wdsproc.tokenizing.settings import KMeansDefaults
from wdsproc.tokenizing.vad import load_speech_finder

_PIECE_SECONDS = 100  # A longer clip is drawn from in pieces. This is the length of fairseq's chunks.
_LOADING = ("split_by_worker", "read_samples", *DECODING, "reject_unfit", "cut_windows", "receive")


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

    Returns the facts that are stored with the centroids, the `problems` met on the way, and an `exit_code`.
    """
    _check_arguments(clusters=clusters, frames=frames, max_shards=max_shards, seed=seed, codec=codec)
    sklearn_cluster = require("sklearn.cluster", "kmeans", "wdsproc kmeans")
    sources = expand_shards(shards, run.transfer)
    if os.path.isdir(path) or os.path.realpath(path) in (os.path.realpath(source.url) for source in sources):
        raise UsageError(f"{os.fspath(path)} is a folder or one of the inputs: choose another file with -o")
    encoder = Encoder([replace(codec, float16=None)], check_weights=True)
    (info,) = encoder.infos

    sources = random.Random(seed).sample(sources, min(len(sources), max_shards))
    draw = _ClipDraw(seed, max_seconds=frames / info.frame_rate)
    for window in _decode_windows(sources, selection, run, encoder):
        draw.consider(window)
    features = _compute_features(draw.pop_clips(), encoder, max_frames=frames)
    problems = draw.list_problems()
    if len(features) < clusters:
        message = f"the shards gave {len(features)} frames, too few for {clusters} clusters"
        if problems:
            url, problem = problems[0]
            message += f"; {url}: {problem}"
        raise WdsprocError(message)

    model = sklearn_cluster.MiniBatchKMeans(
        n_clusters=clusters,
        batch_size=10_000,
        n_init=3,
        max_no_improvement=100,
        reassignment_ratio=0.0,
        random_state=seed,
    )
    model.fit(features)
    stored_facts = describe_features(info) | {
        "weights": codec.weights or find_codec(codec.name).weights,
        "seed": seed,
        "clusters": clusters,
        "frames": len(features),
    }
    write_atomically(Path(path), dump_centroids(model.cluster_centers_, stored_facts))
    return stored_facts | {
        "path": os.fspath(path),
        "mean_squared_distance": float(model.inertia_) / len(features),
        "problems": [{"url": url, **problem.to_json()} for url, problem in problems],
        "exit_code": _choose_exit_code([problem for _, problem in problems]),
    }


def _check_arguments(clusters: int, frames: int, max_shards: int, seed: int, codec: CodecSettings) -> None:
    """Raise UsageError for a number that is out of range, or a codec that gives no features."""
    if not 1 <= clusters <= min(MAX_CLUSTERS, frames) or max_shards < 1 or seed < 0:
        raise UsageError(
            f"--clusters must be 1 to {MAX_CLUSTERS} and at most --frames, --max-shards at least 1, "
            "and --seed at least 0"
        )
    if codec.name not in FEATURE_CODECS or codec.kmeans:
        raise UsageError(f"centroids are fitted on the features of the codec {' or '.join(FEATURE_CODECS)}")


def _decode_windows(
    sources: Sequence[Source], selection: Selection, run: RunSettings, encoder: Encoder
) -> Iterator[Window]:
    """Yield windows of decoded samples, in whatever order the workers finish them."""
    workers = run.workers
    if workers is None:
        workers = min(cores_per_rank(), len(sources))
    pipeline = build_pipeline(
        selection=selection,
        transfer=run.transfer,
        find_speech=load_speech_finder(selection),
        workers=workers,
        encoder=encoder,
    )
    # The draw hashes each source's name. With numbers for names, it does not depend on where the shards lie.
    numbered = (replace(source, name=str(number)) for number, source in enumerate(sources))
    return filter(None, pipeline.select(numbered, _LOADING))


def _compute_features(clips: Iterable[Clip], encoder: Encoder, max_frames: int) -> np.ndarray:
    """Encode the clips, and return their first `max_frames` frames as float32 `[frames, width]`."""
    samples = (Sample(key="", offset=0, members={}, clips={"wav": clip}) for clip in clips)
    events: Iterable[Event] = chain([ShardBegin(Source(""))], samples, [ShardEnd(None)])
    features = np.empty((0, 0), np.float32)
    filled = 0
    for event in encode_samples(events, encoder):
        if not isinstance(event, Sample):
            continue
        for array in event.arrays.values():
            if not features.size:  # The first array shows the width.
                features = np.empty((max_frames, array.shape[1]), np.float32)
            fitting = array[: max_frames - filled]
            features[filled : filled + len(fitting)] = fitting
            filled += len(fitting)
    return features[:filled]


def _choose_exit_code(problems: Sequence[Problem]) -> int:
    """Return 1 if a shard could not be read, 3 if one was damaged, and otherwise 0."""
    if any(problem.code == "transfer_failed" for problem in problems):
        return 1
    if any(problem.is_damage for problem in problems):
        return 3
    return 0


class _ClipDraw:
    """A random draw of clips that does not depend on the order in which they come.

    Each clip has a seeded hash. The draw keeps the clips with the lowest hashes, just enough of them to last
    `max_seconds`.
    """

    def __init__(self, seed: int, max_seconds: float) -> None:
        self._seed = seed
        self._seconds_left = max_seconds  # This is negative once the kept clips last longer than needed.
        self._problems: dict[str, list[Problem]] = {}  # by a shard's address, the errors of its last attempt
        self._clips: dict[int, Clip] = {}  # by hash
        self._negated_hashes: list[int] = []  # This is a heap, which has the highest hash on top.

    def consider(self, window: Window) -> None:
        """Enter the window's clips in the draw, and note its errors."""
        source = window.source
        for event in window.events:
            problem = get_problem(event)
            if isinstance(event, ShardBegin):
                self._problems[source.shown] = []
            elif problem and problem.severity == "error":
                self._problems[source.shown].append(problem)
            elif isinstance(event, Sample):
                for field, clip in event.clips.items():
                    piece_count = -int(-clip.seconds // _PIECE_SECONDS)  # This rounds up.
                    for number, wave in enumerate(np.array_split(clip.wave, piece_count)):
                        label = repr((self._seed, source.name, event.key, field, number))
                        # The copy does not hold on to the worker's shared memory, as a view would.
                        self._enter(label, Clip(wave.copy(), len(wave), clip.rate, clip.channels))

    def pop_clips(self) -> Iterator[Clip]:
        """Yield the kept clips in the order of their hashes, and let go of each."""
        for clip_hash in sorted(self._clips):
            yield self._clips.pop(clip_hash)

    def list_problems(self) -> list[tuple[str, Problem]]:
        """List each error with its shard's address, in the order of the addresses."""
        return [(url, problem) for url in sorted(self._problems) for problem in self._problems[url]]

    def _enter(self, label: str, clip: Clip) -> None:
        """Keep the clip, and drop the clips with the highest hashes while the others last long enough."""
        clip_hash = int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "big")
        if clip_hash in self._clips:  # A transfer that was retried has given the clip again.
            return
        self._clips[clip_hash] = clip
        heapq.heappush(self._negated_hashes, -clip_hash)
        self._seconds_left -= clip.seconds
        while True:
            highest_hash = -self._negated_hashes[0]
            seconds_left_without = self._seconds_left + self._clips[highest_hash].seconds
            if seconds_left_without >= 0:
                return
            heapq.heappop(self._negated_hashes)
            del self._clips[highest_hash]
            self._seconds_left = seconds_left_without
