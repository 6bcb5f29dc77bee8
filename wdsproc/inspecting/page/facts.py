"""The records of what the report says about a folder's content. They keep counts, and only a few examples."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

MAX_NAMED = 500  # The page names at most this many samples, shards or speakers in one list.
SILENT_DB = -60  # A recording is silent at this RMS level or below.
CLIPPED_SHARE = 0.001  # A recording is clipped if more than this share of its samples is at full scale.

_MAX_REMARK_LENGTH = 600
_MAX_PENDING_CODES = 1 << 22
# A caption's speed is odd if it is this many times above or below the median, once there are enough captions.
_ODD_SPEED_FACTOR = 3
_MIN_CAPTIONS_FOR_MEDIAN = 5


class Example(NamedTuple):
    """A sample that the page names, with a remark on why it does so."""

    shard: str
    key: str
    remark: str


@dataclass
class Tally:
    """The number of samples of some kind, such as silent ones, and the first few of them as examples."""

    count: int = 0
    examples: list[Example] = field(default_factory=list)

    def add(self, shard: str, key: str, remark: str) -> None:
        self.count += 1
        if len(self.examples) < MAX_NAMED:
            if len(remark) > _MAX_REMARK_LENGTH:
                remark = remark[:_MAX_REMARK_LENGTH] + "…"
            self.examples.append(Example(shard, key, remark))


class CodebookUse(NamedTuple):
    """How one codebook is used. `report --json` prints these fields.

    Attributes:
        frames: The frames that were counted.
        used: The number of different codes in those frames.
        entropy: The entropy of the codes, in bits.
        commonest: The share of the frames that have the commonest code.
    """

    frames: int
    used: int
    entropy: float
    commonest: float


class CodeCounts:
    """How often each code of each codebook of one stream occurs.

    Arrays wait until there are many, because counting them together is much faster than one by one.
    """

    def __init__(self) -> None:
        self._counts_by_codebook: dict[int, Counter[int]] = defaultdict(Counter)
        # The arrays wait by their number of codebooks, as only arrays that agree in that can be joined.
        self._pending_arrays: dict[int, list[np.ndarray]] = defaultdict(list)
        self._pending_codes = 0

    def add(self, codes: np.ndarray) -> None:
        """Take one sample's codes, as `[codebooks, frames]`."""
        self._pending_arrays[len(codes)].append(codes)
        self._pending_codes += codes.size
        if self._pending_codes > _MAX_PENDING_CODES:
            self._count_pending()

    def summarize(self) -> list[CodebookUse]:
        """Return the use of each codebook that has any frames, in order."""
        self._count_pending()
        codebooks = []
        for _, counts in sorted(self._counts_by_codebook.items()):
            frames = counts.total()
            if not frames:
                continue
            entropy = sum(count / frames * math.log2(frames / count) for count in counts.values())
            commonest = max(counts.values()) / frames
            codebooks.append(
                CodebookUse(frames=frames, used=len(counts), entropy=entropy, commonest=commonest)
            )
        return codebooks

    def _count_pending(self) -> None:
        """Add the waiting arrays to the counts, and let go of them."""
        for arrays in self._pending_arrays.values():
            for codebook, row in enumerate(np.concatenate(arrays, axis=1)):
                codes, counts = np.unique(row, return_counts=True)
                count_by_code = dict(zip(codes.tolist(), counts.tolist(), strict=True))
                self._counts_by_codebook[codebook].update(count_by_code)
        self._pending_arrays.clear()
        self._pending_codes = 0


class RankedCaption(NamedTuple):
    """An entry of a heap that keeps the captions with the highest `score`.

    The score is the caption's speed in the heap of the fastest, and its negated speed in that of the slowest.
    """

    score: float
    shard: str
    key: str
    caption: str


@dataclass
class Facts:
    """All that the page shows about a folder's content. A caption's speed is in characters a second.

    These come from the indexes and the receipts, and cover every shard:
        seconds: The number of recordings of each length, to a hundredth of a second.
        frames: The number of samples by the frames of their longest stream.
        rates: The number of recordings at each rate.
        channels: The number of recordings by their channels.
        levels: The number of recordings by their RMS level, in decibels below full scale.
        splits: The number of samples in each split.
        token_fields: The fields that hold streams.
        left_out: The samples that were left out, by their outcome (rejected or filtered) and problem code.
        silent: The samples with a silent recording.
        clipped: The samples with a clipped recording.
        repeated: The samples that have the same sound as another.
        repeats_across_splits: How many of those are in another split than their original.

    These come from the tars, and cover only the `shards_read`, with their `samples_read`:
        code_counts: The counts of the codes of each stream.
        captions: The number of captions.
        uncaptioned_samples: The number of samples without a caption.
        cut_captions: The captions that are too long for CLIP.
        seconds_by_label: Under "Speaker", the seconds of each speaker, and likewise under "Language".
        speeds: The number of captions at each speed.
        slowest: A heap of the slowest captions.
        fastest: A heap of the fastest captions.

    `unreadable` gives the cause for each shard that the folder's listing, or reading it, shows to be damaged.
    """

    seconds: Counter[float] = field(default_factory=Counter)
    frames: Counter[float] = field(default_factory=Counter)
    rates: Counter[int] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    levels: Counter[float] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)
    token_fields: set[str] = field(default_factory=set)
    left_out: dict[tuple[str, str], Tally] = field(default_factory=lambda: defaultdict(Tally))
    silent: Tally = field(default_factory=Tally)
    clipped: Tally = field(default_factory=Tally)
    repeated: Tally = field(default_factory=Tally)
    repeats_across_splits: int = 0

    shards_read: int = 0
    samples_read: int = 0
    code_counts: dict[str, CodeCounts] = field(default_factory=lambda: defaultdict(CodeCounts))
    captions: int = 0
    uncaptioned_samples: int = 0
    cut_captions: Tally = field(default_factory=Tally)
    seconds_by_label: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    speeds: Counter[float] = field(default_factory=Counter)
    slowest: list[RankedCaption] = field(default_factory=list)
    fastest: list[RankedCaption] = field(default_factory=list)

    unreadable: dict[str, str] = field(default_factory=dict)

    @cached_property
    def usual_speeds(self) -> tuple[float, float]:
        """Return the lowest and the highest speed that are not odd.

        Scripts differ too much for fixed bounds, so the bounds follow from the median.
        """
        speeds = sorted(self.speeds)
        running_counts = list(accumulate(self.speeds[speed] for speed in speeds))
        median = speeds[bisect_left(running_counts, self.speeds.total() / 2)]
        return round(median / _ODD_SPEED_FACTOR, 1), round(median * _ODD_SPEED_FACTOR, 1)

    @cached_property
    def odd_speeds(self) -> Tally:
        """Return the captions that are unusually long or short for their sound, slowest first."""
        if self.speeds.total() < _MIN_CAPTIONS_FOR_MEDIAN:
            return Tally()
        low, high = self.usual_speeds
        # In a small folder a caption is in both heaps, and the set keeps it once.
        extremes = {entry._replace(score=abs(entry.score)) for entry in (*self.slowest, *self.fastest)}
        examples = []
        for speed, shard, key, caption in sorted(extremes):
            if not low <= speed <= high:
                examples.append(Example(shard, key, f"{speed:g} a second: {caption}"))
        odd_count = sum(count for speed, count in self.speeds.items() if not low <= speed <= high)
        return Tally(odd_count, examples)
