"""What the report says about a folder's content, gathered in memory that does not grow with it."""

import heapq
import math
import random
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.choosing import find_repeats
from wdsproc.folder.members import StoredSample
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.samples.captions import (
    CLIP_FIELD,
    END_TOKEN,
    captions_of,
    clip_rows,
    find_captions,
    main_caption,
    recording_name,
)
from wdsproc.samples.choosing import chars_per_second
from wdsproc.samples.metadata import SPEAKER, known_as

MAX_NAMED = 500
SILENT_DB, CLIPPED_SHARE = -60, 0.001
_ODD_SPEED, _ENOUGH_CAPTIONS = 3, 5
_WHO = {"Speaker": (SPEAKER,), "Language": ("language", "lang", "locale")}
_CODES_AT_ONCE = 1 << 22


@dataclass
class Named:
    """A count of samples, and the shard, key and a remark for the first of them."""

    count: int = 0
    first: list[tuple[str, str, str]] = field(default_factory=list)

    def add(self, shard: str, key: str, remark: str) -> None:
        self.count += 1
        if len(self.first) < MAX_NAMED:
            self.first.append((shard, key, remark[:600] + "…" * (len(remark) > 600)))


class CodeCounts:
    """How often each code of each codebook of one stream occurs."""

    def __init__(self) -> None:
        self._counts: dict[int, Counter[int]] = defaultdict(Counter)
        self._waiting: dict[int, list[np.ndarray]] = defaultdict(list)
        self._size = 0

    def add(self, codes: np.ndarray) -> None:
        """`[codebooks, frames]`."""
        self._waiting[len(codes)].append(codes)
        self._size += codes.size
        if self._size > _CODES_AT_ONCE:
            self._count()

    def codebooks(self) -> list[dict[str, Any]]:
        """For each: its `frames`, codes `used`, `entropy` in bits, and the `commonest` code's share."""
        self._count()
        found = []
        for _, counts in sorted(self._counts.items()):
            if frames := counts.total():
                entropy = sum(n / frames * math.log2(frames / n) for n in counts.values())
                commonest = max(counts.values()) / frames
                found.append(
                    {"frames": frames, "used": len(counts), "entropy": entropy, "commonest": commonest}
                )
        return found

    def _count(self) -> None:
        for arrays in self._waiting.values():
            for number, row in enumerate(np.concatenate(arrays, 1)):
                codes, counts = np.unique(row, return_counts=True)
                self._counts[number].update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
        self._waiting.clear()
        self._size = 0


@dataclass
class Facts:
    """Down to `across_splits` these cover all shards, and from there on the `shards_read`.

    `seconds` counts recordings by length, and `frames` counts samples by their longest stream.
    `levels` counts them by decibels below full scale.
    `speakers` has the seconds of each speaker, and of each language.
    """

    seconds: Counter[float] = field(default_factory=Counter)
    frames: Counter[float] = field(default_factory=Counter)
    rates: Counter[int] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    token_fields: set[str] = field(default_factory=set)
    left_out: dict[tuple[str, str], Named] = field(default_factory=lambda: defaultdict(Named))
    levels: Counter[float] = field(default_factory=Counter)
    silent: Named = field(default_factory=Named)
    clipped: Named = field(default_factory=Named)
    repeated: Named = field(default_factory=Named)
    across_splits: int = 0
    shards_read: int = 0
    samples_read: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    codes: dict[str, CodeCounts] = field(default_factory=lambda: defaultdict(CodeCounts))
    captions: int = 0
    uncaptioned: int = 0
    cut: Named = field(default_factory=Named)
    speakers: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    speeds: Counter[float] = field(default_factory=Counter)
    too_slow: list[tuple[float, str, str, str]] = field(default_factory=list)
    too_fast: list[tuple[float, str, str, str]] = field(default_factory=list)

    @cached_property
    def usual_speeds(self) -> tuple[float, float]:
        """Characters a second. Scripts differ too much for fixed bounds, so these go by the median."""
        speeds = sorted(self.speeds)
        middle = speeds[
            bisect_left(list(accumulate(map(self.speeds.__getitem__, speeds))), self.speeds.total() / 2)
        ]
        return round(middle / _ODD_SPEED, 1), round(middle * _ODD_SPEED, 1)

    @cached_property
    def odd_speeds(self) -> Named:
        if self.speeds.total() < _ENOUGH_CAPTIONS:
            return Named()
        low, high = self.usual_speeds
        ends = sorted(
            {(abs(speed), shard, key, text) for speed, shard, key, text in (*self.too_slow, *self.too_fast)}
        )
        odd = [
            (shard, key, f"{speed:g} a second: {text}")
            for speed, shard, key, text in ends
            if not low <= speed <= high
        ]
        return Named(sum(n for speed, n in self.speeds.items() if not low <= speed <= high), odd)


def gather(folder_state: FolderState, max_shards: int, seed: int) -> Facts:
    facts, finished = Facts(), folder_state.finished
    facts.unreadable = {
        name: harm
        for name in folder_state.planned
        if (harm := folder_state.find_damage(name, missing_too=False))
    }
    for name, rows in folder_state.indexes(finished, IndexRow):
        facts.splits[folder_state.split_of(name)] += len(rows)
        for row in rows:
            _add_row(facts, name, row)
    _add_repeats(facts, folder_state)
    for name, receipt in folder_state.receipts(
        n for n, each in finished.items() if each.counts.read != each.counts.written
    ):
        for problem in receipt.problems:
            if problem.outcome:
                facts.left_out[problem.outcome, problem.code].add(name, problem.key or "", problem.detail)
    names = [name for name, brief in finished.items() if brief.counts.written]
    chosen = set(random.Random(seed).sample(names, min(len(names), max_shards)))
    for name in filter(chosen.__contains__, names):
        try:
            ((_, rows),) = folder_state.indexes([name], IndexRow)
            for row, sample in zip(rows, folder_state.samples(name), strict=False):
                _add_sample(facts, folder_state, name, sample, row)
            facts.shards_read += 1
        except (DataError, TransferError) as error:
            facts.unreadable[name] = str(error)
    return facts


def _add_repeats(facts: Facts, folder_state: FolderState) -> None:
    """Those across splits are named first."""
    split_of = cache(folder_state.split_of)
    found = [
        (split_of(name) == split_of(of), name, number, of, n)
        for name, each in find_repeats(folder_state).items()
        for number, of, n in each
    ]
    first = heapq.nsmallest(MAX_NAMED, found)
    shards = sorted({name for each in first for name in (each[1], each[3])})
    keys = {name: [row.key for row in rows] for name, rows in folder_state.indexes(shards, IndexRow)}
    named = [(name, keys[name][number], f"{keys[of][n]} in {of}") for _, name, number, of, n in first]
    facts.repeated, facts.across_splits = Named(len(found), named), sum(not each[0] for each in found)


def _add_row(facts: Facts, shard: str, row: IndexRow) -> None:
    measured = [(clip.rms_db, clip.clipped or 0) for clip in row.source.values() if clip.rms_db is not None]
    facts.levels.update(min(max(round(-level), 0), 100) for level, _ in measured)
    if measured and (level := min(level for level, _ in measured)) <= SILENT_DB:
        facts.silent.add(shard, row.key, f"{level:g} dB")
    if (share := max((share for _, share in measured), default=0)) > CLIPPED_SHARE:
        facts.clipped.add(shard, row.key, f"{share:.1%} of its samples")
    for clip in row.source.values():
        facts.seconds[round(clip.samples / clip.rate, 2)] += 1
        facts.rates[clip.rate] += 1
        facts.channels[clip.channels] += 1
    if row.frames:
        facts.frames[max(row.frames.values())] += 1
        facts.token_fields.update(row.frames)


def _add_sample(
    facts: Facts, folder_state: FolderState, shard: str, sample: StoredSample, row: IndexRow
) -> None:
    for name in sorted(facts.token_fields.intersection(sample.members)):
        stream = folder_state.axes.stream(name, is_codes=True)
        if (array := stream.array(sample)).dtype.kind in "iu" and array.ndim in (1, 2):
            # The recordings of a sample share their codebooks.
            facts.codes[stream.kind if stream.facts else name.removesuffix(".npy")].add(
                stream.by_frame(sample).T
            )
    names = folder_state.recipe.caption_fields
    documents = sample.documents(names)
    captions = find_captions(documents, names)
    facts.samples_read += 1
    facts.captions += len(captions)
    facts.uncaptioned += not captions
    lengths, metadata = [clip.samples / clip.rate for clip in row.source.values()], sample.metadata()
    for title, keys in _WHO.items() if lengths else ():
        if values := [value for key in keys if (value := known_as(metadata, key)) is not None]:
            facts.speakers[title][str(values[0])[:60]] += sum(lengths)  # type: ignore[assignment]
    if captions and len(lengths) == 1:
        (audio_field,) = row.source
        caption = main_caption(captions_of(documents, names, recording_name(audio_field)))
        speed = chars_per_second(caption, lengths[0])
        facts.speeds[speed] += 1
        for heap, order in ((facts.too_slow, -speed), (facts.too_fast, speed)):
            (heapq.heappush if len(heap) < MAX_NAMED // 2 else heapq.heappushpop)(
                heap, (order, shard, sample.key, caption[:300])
            )
    # A full row can also be a caption that just fits between the start and end tokens.
    if folder_state.recipe.clip and END_TOKEN in sample.array(CLIP_FIELD)[:, -1]:
        for caption in clip_rows(captions)[1]:
            facts.cut.add(shard, sample.key, caption)
